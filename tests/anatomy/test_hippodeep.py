"""The fast forward pass, against the network's layers applied one by one to the whole box."""

import pytest
import torch
from torch.nn import functional

from bids_xai.anatomy.hippocampus import MIN_PROBABILITY
from bids_xai.anatomy.hippodeep import INPUT_BOX, INPUT_GRID, load_network
from bids_xai.models.legacy_weights import read_pickle_stream
from bids_xai.space.grid import get_voxels
from bids_xai.space.template_cache import EMBEDDED_SPACE
from bids_xai.space.templates import load_template
from bids_xai.space.transforms import IDENTITY
from bids_xai.torch_compat import FULL_PRECISION

DEVICES = ["cpu", *["cuda"] * torch.cuda.is_available()]


def run_reference(weights, volume):
    def convolve(x, name, padding=1):
        return functional.conv3d(x, weights[f"{name}.weight"], weights[f"{name}.bias"], 1, padding)

    def run_block(x, norm, first, second):
        pooled = functional.max_pool3d(x, 2)
        keys = ("running_mean", "running_var", "weight", "bias")
        x = functional.batch_norm(pooled, *(weights[f"{norm}.{key}"] for key in keys))
        return (pooled + convolve(convolve(x, first).relu(), second)).relu()

    features = volume[None, None]
    for name in ("conv0a_0", "conv0a_1", "conv0a", "convf1"):
        features = convolve(features, name, 0).relu()
    x = run_block(features, "bn1", "convout0", "convout1")
    x = convolve(run_block(x, "bn2", "convout2p", "convout2"), "convlx3").relu()
    for name in ("convlx5", "convlx7"):
        x = convolve(functional.interpolate(x, scale_factor=2), name).relu()
    coarse = convolve(x, "convlx8", 0).sigmoid()
    x = convolve(features * convolve(coarse, "blur", 3).sigmoid(), "conv_extract")
    x = convolve(torch.cat([coarse, functional.leaky_relu(x)], dim=1), "convmix").relu()
    return convolve(x, "convout1x", 0).sigmoid()[0, 0]


@pytest.fixture
def weights_path(data):
    return data / "models/hippodeep/hippodeep.pt"


def test_restricted_reader_matches_torch_load(weights_path):
    expected = torch.load(weights_path, map_location="cpu", weights_only=False)
    torch.testing.assert_close(read_pickle_stream(weights_path), dict(expected), atol=0, rtol=0)


@pytest.mark.parametrize("device", DEVICES)
def test_fast_pass_matches_layer_by_layer_reference(weights_path, device):
    box = IDENTITY.to_template(load_template(EMBEDDED_SPACE).brain, INPUT_GRID, order=1)
    voxels = torch.tensor(get_voxels(box))
    volume = ((voxels - voxels.mean()) / voxels.std())[INPUT_BOX].contiguous()
    expected = run_reference(read_pickle_stream(weights_path), volume)
    with FULL_PRECISION:
        actual = load_network(weights_path, device)(volume.to(device)).cpu()
    assert 4000 < expected.sum() < 6500  # the template's brain is a third larger than most
    is_hippocampus = expected > 0.1
    torch.testing.assert_close(actual[is_hippocampus], expected[is_hippocampus], atol=1e-3, rtol=0)
    # The volume leaves out the faint background, which the fast pass does not compute.
    actual_volume, expected_volume = (
        float(x[x > MIN_PROBABILITY].sum()) for x in (actual, expected)
    )
    assert actual_volume == pytest.approx(expected_volume, rel=0.002)
