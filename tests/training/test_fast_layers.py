"""The fast layers match torch's outputs and gradients."""

import copy

import numpy as np
import pytest
import torch
from torch import nn

from bids_xai.engine.kernels import winograd
from bids_xai.models.network import build_model
from bids_xai.training import fast_layers as module
from bids_xai.training.fast_layers import build_fast_layers


@pytest.fixture(autouse=True)
def one_thread():
    before = torch.get_num_threads()
    torch.set_num_threads(1)
    yield
    torch.set_num_threads(before)


def compute_outputs_and_gradients(layers, features):
    outputs = layers(features)
    output_gradients = torch.randn(outputs.shape, generator=torch.Generator().manual_seed(0))
    differentiable = [tensor for tensor in (features, *layers.parameters()) if tensor.requires_grad]
    return outputs.detach(), *torch.autograd.grad(
        outputs, differentiable, output_gradients.to(outputs)
    )


def compute_errors_against_float64(layers, features):
    features_float64 = features.detach().double().requires_grad_(features.requires_grad)
    expected = compute_outputs_and_gradients(copy.deepcopy(layers).double(), features_float64)
    actual = compute_outputs_and_gradients(build_fast_layers(layers), features)
    return [
        (actual_tensor - expected_tensor, expected_tensor)
        for actual_tensor, expected_tensor in zip(actual, expected, strict=True)
    ]


@pytest.mark.parametrize("seed", range(40))
def test_winograd_convolution_gradients_match_torch(seed, monkeypatch):
    rng = np.random.default_rng(seed)
    torch.manual_seed(seed)
    monkeypatch.setattr(module, "MIN_WINOGRAD_CHANNELS", 0)
    monkeypatch.setattr(module, "MIN_WINOGRAD_POSITIONS", 0)
    monkeypatch.setattr(module, "MIN_NESTED_POSITIONS", 0)
    monkeypatch.setattr(module, "MIN_NESTED_PRODUCTS", int(rng.choice([0, 10**9])))
    monkeypatch.setattr(winograd, "GROUP_VALUES", int(rng.choice([1, 500, 10**6])))
    dimensions = 2 + seed % 2
    kernel_size = int(rng.integers(2, 6))
    padding = int(rng.integers(kernel_size))
    (batch_size, channels, filters) = rng.integers(1, 5, 3).tolist()
    layer_class = nn.Conv2d if dimensions == 2 else nn.Conv3d
    layer = layer_class(channels, filters, kernel_size, padding=padding, bias=seed % 3 > 0)
    spatial_shape = rng.integers(max(kernel_size - 2 * padding, 1), 16, dimensions).tolist()
    features = torch.randn(batch_size, channels, *spatial_shape, requires_grad=seed % 5 > 0)

    assert "CustomConvolution" in build_fast_layers(layer)(features).grad_fn.name()
    for error, expected in compute_errors_against_float64(layer, features):
        assert error.abs().max() < 2e-4 * expected.abs().max()


@pytest.mark.parametrize(
    ("batch_size", "kernel_size", "padding"), [(1, 3, 1), (2, 3, 0), (3, 7, 3)]
)
def test_first_layer_gradients_match_torch(batch_size, kernel_size, padding):
    torch.manual_seed(0)
    layer = nn.Conv3d(1, 5, kernel_size, padding=padding)
    for error, expected in compute_errors_against_float64(
        layer, torch.randn(batch_size, 1, 9, 12, 7)
    ):
        assert error.abs().max() < 1e-5 * expected.abs().max()


@pytest.mark.parametrize(
    ("architecture", "shape", "width"),
    [
        ("alexnet-2dc", (1, 20, 61, 66), 0.5),
        ("alexnet-3d", (1, 33, 38, 41), 0.25),
        ("vgg16-2dc", (1, 45, 33, 38), 0.5),
        ("vgg16-3d", (1, 32, 33, 35), 0.5),
        ("vggnet-3d", (1, 16, 19, 21), 1),
        ("resnet-3d", (1, 14, 17, 19), 1),
        ("qdl", (9, 12, 13, 10), 0.125),
    ],
)
def test_network_gradients_match_unoptimised_layers(architecture, shape, width):
    torch.manual_seed(0)
    network = build_model(architecture, input_shape=shape, width=width).train()
    features = network.select_input(torch.randn(2, *shape))
    # Rounding can flip a ReLU or an argmax, so individual values may differ.
    output, *gradients = compute_errors_against_float64(network.features, features)
    assert output[0].norm() < 1e-3 * output[1].norm()
    errors, expected = (torch.cat([pair[i].flatten() for pair in gradients]) for i in (0, 1))
    assert errors.norm() < 0.02 * expected.norm()


def test_build_fast_layers_leaves_network_unchanged():
    network = build_model("vggnet-3d")
    before = repr(network)
    fast = build_fast_layers(network.features)
    assert repr(network) == before
    assert list(map(id, fast.parameters())) == list(map(id, network.features.parameters()))
