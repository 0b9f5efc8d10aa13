"""Compare the built-in architectures with their papers' specifications."""

from itertools import pairwise

import pytest
import torch
from torch import nn

from bids_xai.errors import UsageError
from bids_xai.models.architectures import Residual
from bids_xai.models.network import Ensemble, build_model

ALEXNET = "C11/4,32 P C5,64 P C3,128 C3,128 C3,128 P"
HEAD = " FC512 D0.5 FC512 D0.5 FC2"


def format_blocks(*stages):
    return " ".join(f"C3,{filters} " * repeats + "P" for filters, repeats in stages)


EXPECTED_LAYERS = {
    "alexnet-2dc": ALEXNET + HEAD,
    "alexnet-3d": ALEXNET + HEAD,
    "vgg16-2dc": format_blocks((32, 2), (64, 2), (64, 3), (128, 3), (128, 3)) + HEAD,
    "vgg16-3d": format_blocks((16, 2), (32, 2), (32, 3), (64, 3), (64, 3)) + HEAD,
    "vggnet-3d": format_blocks((8, 2), (16, 2), (32, 3), (64, 3)) + " FC128 BN D0.7 FC64 FC2",
    "qdl": "C3,128 P C3,256 P C3,512 FC2000 FC1",
}


def format_layer(layer):
    match layer:
        case nn.Conv2d() | nn.Conv3d():
            stride = f"/{layer.stride[0]}" if layer.stride[0] > 1 else ""
            return f"C{layer.kernel_size[0]}{stride},{layer.out_channels}"
        case nn.MaxPool2d(kernel_size=2, stride=2) | nn.MaxPool3d(kernel_size=2, stride=2):
            return "P"
        case nn.Linear():
            return f"FC{layer.out_features}"
        case nn.Dropout():
            return f"D{layer.p}"
        case nn.BatchNorm1d() | nn.BatchNorm3d():
            return "BN"
    return type(layer).__name__


@pytest.mark.parametrize("name", EXPECTED_LAYERS)
def test_layers_match_paper(name):
    network = build_model(name)
    layers = [format_layer(layer) for layer in (*network.features, *network.dense)]
    assert " ".join(layer for layer in layers if layer != "ReLU") == EXPECTED_LAYERS[name]
    for layer, next_layer in pairwise(layers):
        assert (next_layer == "ReLU") == layer.startswith(("C", "FC"))
    assert isinstance(network.features[0], nn.Conv2d if name.endswith("2dc") else nn.Conv3d)


def test_resnet_has_six_residual_blocks_of_two_convolutions():
    residuals = [
        layer for layer in build_model("resnet-3d").features if isinstance(layer, Residual)
    ]
    assert [" ".join(map(format_layer, block)) for block in residuals] == [
        f"BN ReLU C3,{filters} BN ReLU C3,{filters}" for filters in (64, 64, 64, 64, 128, 128)
    ]


@pytest.mark.parametrize("name", [*EXPECTED_LAYERS, "resnet-3d"])
def test_logits_depend_on_image_and_supported_covariates(name):
    torch.manual_seed(0)
    network = build_model(name, input_shape=(2, 33, 36, 40), width=0.25)
    images = torch.rand(2, 2, 33, 36, 40)
    logits = network(images)
    assert logits.shape == (2, 2)
    assert not torch.allclose(logits[0], logits[1])
    assert torch.equal(logits, network(images, torch.full((2, 2), torch.nan)))
    assert torch.equal(logits, network(images, torch.tensor([[90.0, 1]] * 2))) == (name == "qdl")


@pytest.mark.parametrize(("plane", "axis"), [("sagittal", 0), ("coronal", 1), ("axial", 2)])
def test_every_fifth_slice_becomes_channel(plane, axis):
    image = torch.rand(1, 1, 100, 100, 100)
    selected = build_model("alexnet-2dc", slice_plane=plane).select_input(image)
    assert selected.shape == (1, 20, 100, 100)
    assert torch.equal(selected[0, 3], image[0, 0].select(axis, 17))


def test_q_space_scaling_is_invariant_to_brightness():
    network = build_model("qdl", input_shape=(3, 8, 8, 8), width=0.05)
    network.channel_means.copy_(torch.tensor([900.0, 300, 200]).view(3, 1, 1, 1))
    images = torch.rand(2, 3, 8, 8, 8) * 1000
    scaled = network.scale_scans(images)
    torch.testing.assert_close((scaled / network.channel_means).mean((1, 2, 3, 4)), torch.ones(2))
    torch.testing.assert_close(network.scale_scans(7 * images), scaled)
    torch.testing.assert_close(Ensemble([network, network]).scale_scans(images), scaled)
    assert not network.scale_scans(0 * images).any()
    assert not network(scaled)[:, 0].any()
    assert build_model("alexnet-2dc").scale_scans(images) is images


def test_invalid_input_shape_is_rejected():
    with pytest.raises(UsageError, match="too small"):
        build_model("vgg16-3d", input_shape=(1, 20, 100, 100))
    with pytest.raises(UsageError, match=r"got \(1, 100, 100, 100\)"):
        build_model("alexnet-2dc")(torch.zeros(1, 100, 100, 100))
