"""`compute_convolution` against torch's own convolution."""

import pytest
import torch
from torch import nn

from bids_xai.engine.kernels import compute_convolution


@pytest.mark.parametrize("layer_type", [nn.Conv2d, nn.Conv3d])
@pytest.mark.parametrize(
    "options", [{}, {"padding": 1}, {"stride": 2}, {"dilation": 2, "groups": 2}], ids=str
)
@torch.no_grad()
def test_compute_convolution_matches_torch(layer_type, options):
    torch.manual_seed(0)
    layer = layer_type(24, 24, 3, **options)
    features = torch.randn(1, 24, *[18] * len(layer.kernel_size))
    actual = compute_convolution(features, layer.weight, layer.bias, **options)
    expected = layer.double()(features.double()).float()
    torch.testing.assert_close(actual, expected, atol=1e-5, rtol=1e-5)
