"""The field of view "mtl" contains the medial temporal lobes and fits every T1w architecture."""

import numpy as np
import pytest
import torch

from bids_xai.core.modality import T1W
from bids_xai.models.network import build_model
from bids_xai.models.spec import SLICE_AXES
from bids_xai.space.atlas import load_atlas
from bids_xai.space.resample import resample_image
from bids_xai.space.template_cache import DEFAULT_SPACE
from bids_xai.space.templates import make_network_grid

GRID = make_network_grid("mtl", 1)
REGION_NAMES = ("Hippocampus", "Amygdala", "Entorhinal", "Parahippocampal")


def test_grid_contains_medial_temporal_regions(data):
    atlas = load_atlas(DEFAULT_SPACE)
    labels = resample_image(atlas.labels, GRID, np.eye(4), order=0)
    regions = atlas.regions[atlas.regions.name.isin(REGION_NAMES)]
    assert len(regions) == 2 * len(REGION_NAMES)
    for label in regions.label:
        assert (labels == label).sum() >= 0.99 * (np.asarray(atlas.labels.dataobj) == label).sum()


@pytest.mark.parametrize("architecture", T1W.architectures)
def test_architecture_accepts_grid(architecture):
    shape = (1, *GRID.shape)
    for plane in SLICE_AXES if architecture.endswith("-2dc") else ["sagittal"]:
        model = build_model(architecture, input_shape=shape, slice_plane=plane, width=0.05)
        assert model.to("meta")(torch.empty(2, *shape, device="meta")).shape == (2, 2)
