"""Integrated Gradients (Sundararajan et al. 2017), through Captum."""

from captum.attr import IntegratedGradients
from torch import Tensor

from bids_xai.explain.gradients import Score

INTEGRATION_STEPS = 50


def compute_integrated_gradients(score: Score, images: Tensor) -> Tensor:
    """Return the attribution (X, Y, Z) of `score` at `images`, from an all-zero baseline."""
    attributions = IntegratedGradients(score).attribute(
        images,
        n_steps=INTEGRATION_STEPS,
        internal_batch_size=score.classifier.get_batch_size(images),
    )
    return attributions[0].sum(dim=0)
