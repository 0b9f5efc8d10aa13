"""Small synthetic cohorts with a known class difference, shared by the training tests."""

import numpy as np
import pandas as pd

from bids_xai.core.task import BinaryTask
from bids_xai.models.spec import NetworkSpec
from bids_xai.training.cohort import Cohort
from bids_xai.training.fit import fit_fold
from bids_xai.training.splits import split_participants

SPEC_2DC = NetworkSpec("alexnet-2dc", (1, 10, 32, 32), width=0.25)
SPEC_QDL = NetworkSpec("qdl", (3, 8, 8, 8), width=0.06)


def make_toy_cohort(
    participant_count=30, *, shape=SPEC_2DC.input_shape, repeats=1, effect=0.5, n_ad=None, seed=0
):
    """Return a table and images. Each participant has a random anatomy; AD darkens one block."""
    rng = np.random.default_rng(seed)
    rows = []
    images = []
    for participant_index in range(participant_count):
        label = int(participant_index < (n_ad or participant_count // 2))
        anatomy = 1 + 0.2 * rng.normal(size=shape)
        anatomy[-1, :, 2 : shape[2] // 2, 2 : shape[3] // 2] -= effect * label
        attributes = {"label": label, "age": rng.uniform(55, 90), "sex": float(rng.integers(2))}
        for run in range(repeats):
            name = f"sub-{participant_index:03}"
            rows.append({"scan": f"{name}_run-{run}", "participant_id": name, **attributes})
            images.append(anatomy + 0.02 * rng.normal(size=shape))
    return pd.DataFrame(rows), np.array(images, dtype=np.float32)


def make_split(table, folds=1):
    participants = table.groupby("participant_id", as_index=False)[["label", "age", "sex"]].max()
    return split_participants(participants, BinaryTask(), folds=folds, seed=0)


def fit_toy_cohort(
    table, images, recipe, directory, *, spec=SPEC_2DC, split=None, seed=0, device="cpu"
):
    cohort = Cohort(table, images.__getitem__, scratch=directory)
    split = make_split(table) if split is None else split
    checkpoint = directory / "checkpoint.safetensors"
    return fit_fold(spec, cohort, split, recipe, seed=seed, device=device, checkpoint=checkpoint)


def get_split_mask(table, split, split_name):
    return table.participant_id.isin(split.participant_id[split.split == split_name]).to_numpy()
