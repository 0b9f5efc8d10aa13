"""Helpers that compare the engine with full forward passes."""

import torch
from torch import nn

from bids_xai.explain.input_validation import Reference
from bids_xai.explain.patch_evaluator import PatchEvaluator
from bids_xai.explain.patches import Patches


def randomize_weights(model):
    """Initialise `model` so that patches affect the output and no normalisation is an identity."""
    with torch.no_grad():
        for layer in model.modules():
            if isinstance(layer, nn.Conv2d | nn.Conv3d | nn.Linear):
                nn.init.kaiming_normal_(layer.weight, nonlinearity="linear")
            elif isinstance(layer, nn.BatchNorm2d | nn.BatchNorm3d):
                layer.running_mean.normal_(0, 0.1)
                layer.running_var.uniform_(0.6, 1.2)
                layer.weight.uniform_(0.8, 1.2)[::3].neg_()
                layer.bias.normal_(0.1, 0.1)
    return model.eval()


@torch.no_grad()
def assert_matches_full_forward(
    model,
    shape,
    size,
    stride=None,
    *,
    reference_model=None,
    background_count=2,
    require_nonzero_effect=True,
):
    """Compare every trial with a full pass of `reference_model`; return the evaluator."""
    source_image, *images = torch.randn(1 + background_count, *shape)
    patches = Patches(shape[1:], size, stride)
    evaluator = PatchEvaluator(model)
    trials = evaluator.run_trials(
        [Reference(None, background_image) for background_image in images],
        [source_image],
        patches,
        removes=False,
    )
    expected = torch.empty(background_count, 1 + len(patches))
    for row, image in zip(expected, images, strict=True):
        for column, box in enumerate([(slice(0),), *patches]):
            swapped_image = image.clone()
            swapped_image[:, *box] = source_image[:, *box]
            logits = (reference_model or model)(swapped_image[None])[0]
            row[column] = logits[1] - logits[0]
    effects = expected[:, 1:] - expected[:, :1]
    assert not require_nonzero_effect or effects.abs().max() > 1e-3, "too flat to prove anything"
    torch.testing.assert_close(trials.before, expected[:, 0], atol=1e-5, rtol=0)
    torch.testing.assert_close(trials.after.flatten(1), expected[:, 1:], atol=1e-5, rtol=0)
    assert not effects[:, ~trials.in_field_of_view.flatten()].any()
    actual = evaluator.compute_log_odds(torch.stack(images))
    torch.testing.assert_close(actual, expected[:, 0], atol=1e-5, rtol=0)
    return evaluator


def get_backend(evaluator):
    (backend,) = evaluator.backends.values()
    return backend


class Apply(nn.Module):
    """A function of the features and of some layers."""

    def __init__(self, function, *layers):
        super().__init__()
        self.function = function
        self.layers = nn.ModuleList(layers)

    def forward(self, features):
        return self.function(features, *self.layers)
