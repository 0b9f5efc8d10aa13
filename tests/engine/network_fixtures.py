"""Small networks with random values for all parameters and buffers, and non-constant output."""

import pytest
import torch
from torch import nn

from bids_xai.models.network import build_model


def _build_random_network(architecture, shape, *, seed=0, width=0.125, **options):
    torch.manual_seed(seed)
    network = build_model(architecture, input_shape=shape, width=width, **options)
    with torch.no_grad():
        for layer in network.modules():
            if isinstance(layer, nn.Conv2d | nn.Conv3d | nn.Linear):
                layer.bias.uniform_(-0.05, 0.15)
            elif isinstance(layer, nn.BatchNorm1d | nn.BatchNorm3d):
                layer.running_mean.normal_(0, 0.2)
                layer.running_var.uniform_(1, 3)
                layer.weight.normal_(0.5, 0.6)
                layer.bias.normal_(0.1, 0.2)
        network.input_offset.uniform_(0.3, 0.7)
        network.input_scale.uniform_(1, 3)
        # Avoid sigmoid saturation, where any two outputs would compare equal.
        logits = network(torch.rand(2, *shape))
        network.temperature.fill_(max(float(logits.abs().max()), 0.5))
        logits = logits / network.temperature
        network.intercept.fill_(float(logits[0, 0] - logits[0, 1]) + 0.1)
    return network


@pytest.fixture(scope="session")
def build_random_network():
    return _build_random_network
