"""`compute_gradient_map` agrees with Captum on a user's network."""

import nibabel as nib
import numpy as np
import pytest
import torch
from captum import attr
from torch import nn

import bids_xai
from bids_xai.api.orientation import NetworkGrid, set_network_grid
from bids_xai.errors import UsageError
from bids_xai.space.grid import Grid

SHAPE = (8, 10, 12)


@pytest.fixture
def network():
    torch.manual_seed(0)
    return nn.Sequential(
        nn.Conv3d(1, 4, 3, padding=1),
        nn.ReLU(),
        nn.Dropout(),
        nn.Flatten(),
        nn.Linear(4 * np.prod(SHAPE), 2),
    )


@pytest.mark.filterwarnings("ignore:Setting backward hooks")
@pytest.mark.parametrize("inplace", [False, True])
def test_maps_equal_those_of_captum(network, inplace):
    images = torch.rand(1, 1, *SHAPE, requires_grad=True)
    network[1].inplace = inplace
    actual = {
        name: bids_xai.compute_gradient_map(network, images[0], name, layer="1", target=0).values
        for name in ("integrated-gradients", "gradcam", "guided-backprop", "guided-gradcam")
    }
    assert network.training
    assert all(parameter.grad is None for parameter in network.parameters())

    network[1].inplace = False
    difference = nn.Linear(2, 1, bias=False)
    difference.weight.data = torch.tensor([[1.0, -1.0]])
    log_odds = nn.Sequential(network, difference).eval()
    expected = {
        "integrated-gradients": attr.IntegratedGradients(log_odds).attribute(images),
        "gradcam": attr.LayerGradCam(log_odds, network[1]).attribute(images),
        "guided-backprop": attr.GuidedBackprop(log_odds).attribute(images).abs(),
        "guided-gradcam": attr.GuidedGradCam(log_odds, network[1]).attribute(images).abs(),
    }
    for name, values in expected.items():
        assert values.any()
        torch.testing.assert_close(actual[name], values[0, 0].float(), rtol=1e-3, atol=1e-8)


def test_gradcam_is_returned_in_axis_order_of_image(network):
    stored = nib.Nifti1Image(torch.rand(SHAPE).numpy(), np.eye(4)[:, [1, 2, 0, 3]] * [-1, 1, 1, 1])
    expected = bids_xai.compute_gradient_map(network, stored, "gradcam", layer=network[1]).image
    canonical = nib.as_closest_canonical(stored)
    orientation = nib.io_orientation(stored.affine)
    set_network_grid(network, NetworkGrid(Grid.from_image(canonical), orientation))
    actual = bids_xai.compute_gradient_map(network, canonical, "gradcam", layer=network[1]).image
    np.testing.assert_allclose(
        actual.dataobj, nib.as_closest_canonical(expected).dataobj, atol=1e-9
    )


def test_target_0_negates_map_of_builtin_network():
    model = bids_xai.build_model("alexnet-2dc", width=0.1)
    image = torch.rand(1, 100, 100, 100)
    positive, negative = (
        bids_xai.compute_gradient_map(model, image, "gradcam", target=target).values
        for target in (None, 0)
    )
    assert positive.any()
    torch.testing.assert_close(negative, -positive, rtol=1e-3, atol=1e-10)


def test_inapplicable_explainer_is_rejected(network):
    image = torch.rand(1, *SHAPE)
    with pytest.raises(UsageError, match="call swap_test"):
        bids_xai.compute_gradient_map(network, image, "swap")
    with pytest.raises(UsageError, match="needs layer="):
        bids_xai.compute_gradient_map(network, image, "gradcam")
    with pytest.raises(UsageError, match="three spatial axes"):
        bids_xai.compute_gradient_map(network, image, "gradcam", layer="3")
    network[1] = nn.Tanh()
    with pytest.raises(UsageError, match="ReLU modules"):
        bids_xai.compute_gradient_map(network, image, "guided-backprop")
