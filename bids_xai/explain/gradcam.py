"""Grad-CAM and Guided Grad-CAM (Selvaraju et al. 2017), through Captum."""

from captum.attr import LayerGradCam
from torch import Tensor, nn

from bids_xai.explain.gradients import Score
from bids_xai.explain.guided_backprop import compute_guided_backprop


def compute_gradcam(score: Score, images: Tensor) -> Tensor:
    """Return the signed Grad-CAM map (X, Y, Z) of `score` for `images` (1, C, X, Y, Z).

    The published map is the positive part. Negative values are evidence for the negative class.
    """
    network = score.network
    coarse_map = network.to_image_axes(
        LayerGradCam(score, network.last_feature_layer).attribute(images)
    )
    return nn.functional.interpolate(coarse_map, images.shape[2:], mode="trilinear")[0, 0]


def compute_guided_gradcam(score: Score, images: Tensor) -> Tensor:
    """Return the product of the positive Grad-CAM map and guided backpropagation."""
    # Captum's GuidedGradCam cannot upsample a 2D+C network's 2D map to a volume.
    return compute_gradcam(score, images).relu() * compute_guided_backprop(score, images)
