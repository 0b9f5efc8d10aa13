"""The public patch test functions, on classifiers with known outputs."""

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import nn

from bids_xai import occlusion_test, swap_test
from bids_xai.errors import UsageError
from bids_xai.explain.explainer import Explainer
from bids_xai.explain.patches import Patches

SHAPE = (1, 6, 6, 6)
ZEROS = torch.zeros(1, *SHAPE)
ONES = torch.ones(SHAPE)


class Corner(nn.Module):
    """Its log-odds of AD are the mean of the first 3 x 3 x 3 voxels, in any form of output."""

    def __init__(self, form=lambda odds: odds):
        super().__init__()
        self.form = form

    def forward(self, images):
        return self.form(images[:, :, :3, :3, :3].mean(dim=(1, 2, 3, 4)))


class CornerTimesAge(Corner):
    def forward(self, images, covariates):
        return super().forward(images) * (1 if covariates is None else covariates[:, 0])


def make_corner_map(value):
    values = torch.zeros(SHAPE[1:])
    values[:3, :3, :3] = value
    return values


@pytest.mark.parametrize(
    "form",
    [
        lambda odds: odds,
        lambda odds: odds[:, None],
        lambda odds: odds.squeeze(),
        lambda odds: torch.stack([1 - odds / 2, 1 + odds / 2], dim=1),
        lambda odds: torch.stack([0 * odds, odds + np.log(2), 0 * odds], dim=1),
    ],
)
def test_all_logit_shapes_give_same_map(form):
    expected = make_corner_map(1 / (1 + np.exp(-1)) - 0.5)
    options = {"patch_size": 3, "target": 1}
    swap = swap_test(Corner(form), ONES, ZEROS, reference_covariates=[[70, 1]], **options)
    torch.testing.assert_close(swap.values, expected)
    torch.testing.assert_close(occlusion_test(Corner(form), ONES, **options).values, expected)
    assert swap.peak == (1, 1, 1)
    assert swap.seen.all()
    assert swap.standard_error is None


def test_trial_uses_covariates_of_background():
    options = {"patch_size": 3, "scale": "log-odds"}
    covariate_options = options | {"covariates": [2, 0], "reference_covariates": [[3, 0]]}
    for arguments, age in (
        (options, 1),
        (covariate_options, 3),
        (covariate_options | {"reverse": True}, 2),
    ):
        heatmap = swap_test(CornerTimesAge(), ONES, ZEROS, **arguments)
        torch.testing.assert_close(heatmap.values, make_corner_map(age))


@pytest.mark.parametrize("offset", [-50, 50])
def test_saturated_probability_gives_nonzero_map(offset):
    heatmap = swap_test(Corner(lambda odds: odds + offset), ONES, ZEROS, patch_size=3)
    assert 0 < heatmap.values.max() < 1e-20
    torch.testing.assert_close(heatmap.log_odds, make_corner_map(1))


def test_swap_test_accepts_arrays_lists_and_integers(build_random_network):
    model = build_random_network("qdl", SHAPE)
    images = torch.randint(0, 4, (3, *SHAPE))
    expected = swap_test(model, images[0].float(), images[1:].float(), patch_size=3).values
    flipped_twice = np.flip(images.flip(2).double().numpy(), 2)
    for inputs in (images, flipped_twice, list(images.numpy())):
        heatmap = swap_test(model, inputs[0], inputs[1:], patch_size=np.array([3, 3, 3]))
        assert torch.equal(heatmap.values, expected)


@pytest.mark.parametrize("name", ["occlusion", "guided-gradcam"])
def test_explainer_uses_evaluation_mode_and_restores_model(build_random_network, name):
    model = build_random_network("vggnet-3d", (1, 16, 16, 16), width=0.5)
    image = torch.rand(1, 16, 16, 16)
    expected = Explainer(model, patch_size=8).explain(name, image, None, []).values
    model.train().features.eval()
    modes = [layer.training for layer in model.modules()]
    state = {key: value.clone() for key, value in model.state_dict().items()}
    heatmap = Explainer(model, patch_size=8).explain(name, image, None, [])
    assert torch.equal(heatmap.values, expected)
    assert [layer.training for layer in model.modules()] == modes
    torch.testing.assert_close(model.state_dict(), state, atol=0, rtol=0)
    assert all(weight.grad is None for weight in model.parameters())
    assert not image.requires_grad


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"image": ONES[0]}, r"shape \(C, X, Y, Z\); got \(6, 6, 6\)"),
        ({"image": ONES * torch.nan}, "NaN"),
        ({"image": {"voxels": 1}}, "tensor or an array"),
        ({"references": ONES}, r"\(R, C, X, Y, Z\)"),
        ({"references": ZEROS[:0]}, "at least one reference"),
        ({"references": ZEROS[..., :5]}, "the image's shape"),
        ({"patch_size": 0}, "patch_size"),
        ({"patch_size": 2.5}, "whole number"),
        ({"patch_size": (2, 2)}, "three of them"),
        ({"patch_size": 2, "patch_stride": 3}, "gaps"),
        ({"covariates": [70]}, "age and sex"),
        ({"reference_covariates": [70, 1]}, r"\(1, 2\)"),
        ({"scale": "percent"}, "probability, log-odds"),
        ({"model": "alexnet-2dc"}, "torch.nn.Module"),
        ({"model": nn.Identity()}, "must return logits"),
    ],
)
def test_invalid_argument_raises_usage_error(arguments, message):
    with pytest.raises(UsageError, match=message):
        swap_test(**{"model": Corner(), "image": ONES, "references": ZEROS} | arguments)


def test_input_shape_mismatch_raises_usage_error(build_random_network):
    with pytest.raises(UsageError, match="vggnet-3d takes images of shape"):
        swap_test(build_random_network("vggnet-3d", (1, 16, 16, 16)), ONES, ZEROS)


@settings(max_examples=40, derandomize=True, deadline=None, database=None)
@given(st.lists(st.tuples(*[st.integers(1, 7)] * 3), min_size=3, max_size=3))
def test_voxel_value_is_mean_of_covering_patches(axes):
    shape, size, stride = zip(*[(n, max(a, b), min(a, b)) for n, a, b in axes], strict=True)
    patches = Patches(shape, size, stride)
    scores = torch.rand(patches.counts, generator=torch.Generator().manual_seed(0))
    total = torch.zeros(shape)
    count = torch.zeros(shape)
    for box, score in zip(patches, scores.flatten(), strict=True):
        total[box] += score
        count[box] += 1
    torch.testing.assert_close(patches.to_voxel_map(scores), total / count)
    means = torch.stack([total[box].mean() for box in patches])
    torch.testing.assert_close(patches.compute_means(total).flatten().float(), means)
