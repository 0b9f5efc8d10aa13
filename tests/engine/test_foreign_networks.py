"""The DenseNet and ResNet of the tests and benchmarks compute the same function as MONAI's."""

import pytest
import torch
from foreign_networks import DenseNet, ResNet
from optional_libraries import import_monai_networks


@pytest.mark.parametrize(
    ("build_network", "monai_name", "options"),
    [
        (DenseNet, "DenseNet121", {"in_channels": 1, "out_channels": 2}),
        (ResNet, "resnet18", {"n_input_channels": 1, "num_classes": 2, "bias_downsample": False}),
    ],
)
@torch.no_grad()
def test_network_matches_monai(build_network, monai_name, options):
    torch.manual_seed(0)
    expected = getattr(import_monai_networks(), monai_name)(spatial_dims=3, **options).eval()
    actual = build_network().eval()
    weights = zip(actual.state_dict(), expected.state_dict().values(), strict=True)
    actual.load_state_dict(dict(weights))
    image = torch.randn(1, 1, 32, 34, 36)
    torch.testing.assert_close(actual(image), expected(image))
