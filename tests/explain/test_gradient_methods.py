"""The gradient methods against their definitions, worked out with autograd."""

import pytest
import torch
from torch import nn

from bids_xai.errors import UsageError
from bids_xai.explain import integrated_gradients
from bids_xai.explain.explainer import Explainer
from bids_xai.explain.methods import METHODS
from bids_xai.models.network import Ensemble


def compute_heatmap(model, name, image, covariates=None):
    return Explainer(model, patch_size=8).explain(name, image, covariates, [])


def compute_log_odds(logits):
    return logits[0, 1] - logits[0, 0]


def test_gradcam_weights_feature_maps_by_mean_gradient(build_random_network):
    model = build_random_network("qdl", (3, 12, 8, 16))
    image = torch.rand(3, 12, 8, 16)
    features = model.features(model.standardise_input(image[None]))
    (gradient,) = torch.autograd.grad(
        compute_log_odds(model.compute_logits(model.pool_features(features))), features
    )
    coarse = (gradient.mean(dim=(2, 3, 4), keepdim=True) * features).sum(dim=1, keepdim=True)
    expected = nn.functional.interpolate(coarse, (12, 8, 16), mode="trilinear")[0, 0]
    torch.testing.assert_close(compute_heatmap(model, "gradcam", image).values, expected)
    torch.testing.assert_close(
        compute_heatmap(model, "guided-gradcam", image).values,
        expected.relu() * compute_heatmap(model, "guided-backprop", image).values,
    )


def test_guided_backprop_propagates_only_positive_gradients(build_random_network):
    model = build_random_network("qdl", (3, 8, 8, 8))
    image = torch.rand(3, 8, 8, 8)
    heatmap = compute_heatmap(model, "guided-backprop", image)

    def register_relu_hook(layer, inputs, output):
        output.register_hook(torch.relu)

    for layer in model.modules():
        if isinstance(layer, nn.ReLU):
            layer.register_forward_hook(register_relu_hook)
    (gradient,) = torch.autograd.grad(compute_log_odds(model(image.requires_grad_()[None])), image)
    assert gradient.abs().max() > 1e-3
    torch.testing.assert_close(heatmap.values, gradient.abs().sum(dim=0))


def test_integrated_gradients_sum_to_ensemble_log_odds(build_random_network, monkeypatch):
    # The sum is exact only in the limit, and converges slowly with ReLUs.
    monkeypatch.setattr(integrated_gradients, "INTEGRATION_STEPS", 1024)
    shape = (2, 16, 16, 16)
    covariates = torch.tensor([85.0, 1.0])
    model = Ensemble(
        build_random_network(name, shape) for name in ("vggnet-3d", "resnet-3d")
    ).eval()
    image = 3 * torch.rand(shape)
    with torch.no_grad():
        full, empty = (
            compute_log_odds(model(volume[None], covariates[None])) for volume in (image, 0 * image)
        )
        heatmap = compute_heatmap(model, "integrated-gradients", image, covariates)
    assert abs(full - empty) > 0.05
    assert float(heatmap.values.sum()) == pytest.approx(float(full - empty), rel=0.02)


@pytest.mark.parametrize(("plane", "axis"), [("sagittal", 0), ("axial", 2)])
@pytest.mark.parametrize("name", [name for name in METHODS if not METHODS[name].by_patch])
def test_2dc_heatmap_notes_slice_limitations(build_random_network, name, plane, axis):
    model = build_random_network("vgg16-2dc", (1, 32, 34, 36), slice_plane=plane)
    heatmap = compute_heatmap(model, name, torch.rand(1, 32, 34, 36))
    values = heatmap.values.movedim(axis, 0)
    field_of_view_mask = heatmap.seen.movedim(axis, 0)
    assert heatmap.values.shape == (32, 34, 36)
    assert plane in heatmap.note
    if name == "gradcam":
        torch.testing.assert_close(values, values[:1].expand_as(values))
        assert field_of_view_mask.all()
        assert ("left from right" in heatmap.note) == (plane == "sagittal")
    else:
        assert field_of_view_mask[:, 0, 0].nonzero().flatten().tolist() == list(
            range(2, len(field_of_view_mask), 5)
        )
        assert not values[~field_of_view_mask].any()


def test_unsupported_model_or_method_raises_usage_error():
    with pytest.raises(UsageError, match="import_model"):
        compute_heatmap(nn.Flatten(), "gradcam", torch.ones(1, 2, 2, 2))
    with pytest.raises(UsageError, match=r"one of .*swap, occlusion"):
        compute_heatmap(nn.Flatten(), "lime", torch.ones(1, 2, 2, 2))
