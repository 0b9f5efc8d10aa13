"""Small trainers for the placement and agreement tests."""

from dataclasses import replace

import numpy as np
import pandas as pd
import torch

from bids_xai.models.network import Network
from bids_xai.models.spec import NetworkSpec
from bids_xai.training.cohort import Cohort
from bids_xai.training.recipes import get_recipe
from bids_xai.training.trainer import Trainer

SPECS = {
    spec.architecture: spec
    for spec in (
        NetworkSpec("alexnet-2dc", (1, 10, 32, 32), width=0.25),
        NetworkSpec("vggnet-3d", (1, 32, 32, 32), width=0.25),
        NetworkSpec("resnet-3d", (1, 24, 24, 24), width=0.125),
        NetworkSpec("qdl", (3, 8, 8, 8), width=0.06),
    )
}
ROWS = np.arange(8)


def build_trainer(architecture, device, scratch, *, mixed_precision=False):
    """Return a trainer on 8 random images from two sites, with the same weights on any device."""
    spec = SPECS[architecture]
    names = [f"sub-{row}" for row in ROWS]
    table = pd.DataFrame({"scan": names, "participant_id": names, "label": ROWS % 2})
    table = table.assign(age=60.0 + ROWS, sex=0.0, site=np.where(ROWS < 4, "a", "b"))
    images = np.random.default_rng(0).random((len(ROWS), *spec.input_shape), np.float32)
    cohort = Cohort(table, images.__getitem__, scratch=scratch)
    recipe = replace(get_recipe("default", architecture), mixed_precision=mixed_precision)
    torch.manual_seed(0)
    return Trainer(Network(spec), cohort, recipe, device)
