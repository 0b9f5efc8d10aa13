"""Detect a field of view that truncates the brain, even if resampling has zero-padded it."""

import numpy as np
from scipy import ndimage
from scipy.spatial import ConvexHull, QhullError

from bids_xai.core.finding import Finding
from bids_xai.core.limits import MAX_MISSING_BRAIN_FRACTION
from bids_xai.preprocess.t1w.artefacts.findings import ImageCheck
from bids_xai.preprocess.t1w.artefacts.priors import Priors
from bids_xai.preprocess.t1w.artefacts.tissue import Tissue

MIN_SIGNAL = 0.25  # white matter is 1
SIDE_NAMES = (("left", "right"), ("posterior", "anterior"), ("inferior", "superior"))


def check_field_of_view(tissue: Tissue, priors: Priors) -> ImageCheck:
    """Measure the fraction of the template's whole brain for which the scan has no data."""
    brain = priors.depth_mm > 0
    missing = brain & ~tissue.in_view
    missing |= _find_padding(brain, tissue.in_view & (tissue.intensity > MIN_SIGNAL))
    fraction = float(np.count_nonzero(missing) / np.count_nonzero(brain))
    measures = {"MissingBrainFraction": fraction}
    if fraction <= MAX_MISSING_BRAIN_FRACTION:
        return ImageCheck(measures, ())
    reason = (
        f"The field of view ends inside the brain, mainly on the {_get_side_name(missing, brain)} "
        f"side ({fraction:.2%} of the brain is missing, limit {MAX_MISSING_BRAIN_FRACTION:.2%}): "
        "use an uncropped scan of the whole head."
    )
    return ImageCheck(measures, (Finding("field of view", reason),))


def _find_padding(brain: np.ndarray, has_signal: np.ndarray) -> np.ndarray:
    """The largest part of `brain` that one plane separates from all of `has_signal`.

    A skull-stripped scan lacks a thin shell of the template's brain, and a cavity is concave. Only
    a planar cut leaves much of the brain beyond a single facet of the signal's convex hull.
    """
    padding = np.zeros_like(brain)
    filled = _fill_between_signal(has_signal)
    indices = np.argwhere(brain & ~filled)
    if not len(indices):
        return padding
    surface = filled & ~ndimage.minimum_filter(filled, 3, mode="constant")
    try:
        facets = np.unique(ConvexHull(np.argwhere(surface)).equations, axis=0).astype(np.float32)
    except (QhullError, ValueError):  # no signal, or all of it in one plane
        return padding
    is_beyond = facets[:, :3] @ indices.T.astype(np.float32) > 0.5 - facets[:, 3:]
    largest = np.count_nonzero(is_beyond, axis=1).argmax()
    padding[*indices[is_beyond[largest]].T] = True
    return padding


def _fill_between_signal(has_signal: np.ndarray) -> np.ndarray:
    """Fill each row between its first and last signal voxel. The convex hull is unchanged."""
    filled = has_signal
    for axis in range(3):
        forward = np.logical_or.accumulate(filled, axis)
        backward = np.logical_or.accumulate(np.flip(filled, axis), axis)
        filled = forward & np.flip(backward, axis)
    return filled


def _get_side_name(missing: np.ndarray, brain: np.ndarray) -> str:
    """Return the side of `brain` that contains the largest connected component of `missing`."""
    labels, _ = ndimage.label(missing)
    largest = labels == np.bincount(labels[missing]).argmax()
    brain_indices = np.argwhere(brain)
    offset = np.argwhere(largest).mean(axis=0) - brain_indices.mean(axis=0)
    axis = np.abs(offset / brain_indices.std(axis=0)).argmax()
    return SIDE_NAMES[axis][int(offset[axis] > 0)]
