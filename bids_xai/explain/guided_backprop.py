"""Guided backpropagation (Springenberg et al. 2015), through Captum."""

import warnings

from captum.attr import GuidedBackprop
from torch import Tensor

from bids_xai.explain.gradients import Score


def compute_guided_backprop(score: Score, images: Tensor) -> Tensor:
    """Return the absolute guided gradient of `score` at `images`, summed over channels.

    The sign is dropped: it distinguishes brighter from darker, not one class from the other.
    """
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Setting backward hooks on ReLU")
        return GuidedBackprop(score).attribute(images)[0].abs().sum(dim=0)
