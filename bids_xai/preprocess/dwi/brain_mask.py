"""Brain mask estimation for a diffusion series.

Scalp, eyes, mucosa and fluid retain little signal under diffusion weighting, and background noise
is not attenuated. Only the brain has both a high weighted signal and a high signal loss, so their
product is thresholded.
"""

import numpy as np
from dipy.segment.threshold import otsu
from scipy import ndimage

from bids_xai.preprocess.bias import estimate_bias_field
from bids_xai.preprocess.masks import fill_largest_component
from bids_xai.space.grid import Grid, compute_bounding_box

OPENING_RADIUS_MM = 6
"""Connections to the face up to this radius are removed."""
CLOSING_RADIUS_MM = 12
"""Dark regions up to this radius, such as the brain stem or a cistern, are filled."""


def estimate_coarse_mask(b0: np.ndarray, weighted: np.ndarray, grid: Grid) -> np.ndarray:
    """Return an approximate brain mask from the mean `b0` and mean `weighted` volumes on `grid`."""
    return _threshold_largest_component(_compute_contrast(b0, weighted), grid)


def compute_brain_mask(b0: np.ndarray, weighted: np.ndarray, grid: Grid) -> np.ndarray:
    """Return the brain mask from the mean `b0` and mean `weighted` volumes on `grid`."""
    mask = estimate_coarse_mask(b0, weighted, grid)
    # A magnitude image has a noise floor even where no signal remains, as in the eyes.
    noise = estimate_noise_floor(weighted, mask)
    contrast = _compute_contrast(b0 - noise, weighted - noise)
    floor = np.minimum(contrast, estimate_noise_floor(contrast, mask))
    # Correct the bias: far from the coils, the brain can be darker than the scalp near them. The
    # noise floor is uniform and is excluded, because correcting it would raise it to brain level.
    for _ in range(2):
        corrected = floor + (contrast - floor) / np.sqrt(estimate_bias_field(contrast**2, mask))
        mask = _close_mask(_threshold_largest_component(corrected, grid), grid)
    return mask


def estimate_noise_floor(volume: np.ndarray, brain: np.ndarray) -> float:
    """Return the median of `volume` outside the `brain` mask, ignoring zero padding."""
    background = volume[~brain & (volume > 0)]
    return float(np.median(background)) if len(background) else 0


def _compute_contrast(b0: np.ndarray, weighted: np.ndarray) -> np.ndarray:
    """Return the fourth root of signal loss times signal, which limits the effect of outliers."""
    return np.sqrt(np.sqrt((b0 - weighted).clip(0)) * np.sqrt(weighted.clip(0)))


def _threshold_largest_component(contrast: np.ndarray, grid: Grid) -> np.ndarray:
    """Return the largest component above Otsu's threshold, without thinly connected regions."""
    positive_values = contrast[contrast > 0]
    if len(positive_values) == 0 or np.allclose(
        positive_values, positive_values[0], rtol=1e-3, atol=0
    ):
        return np.zeros_like(contrast, bool)
    thresholded = contrast > otsu(positive_values)
    core = fill_largest_component(
        _erode_mask(fill_largest_component(thresholded), OPENING_RADIUS_MM, grid)
    )
    return fill_largest_component(thresholded & _dilate_mask(core, 1.5 * OPENING_RADIUS_MM, grid))


def _close_mask(mask: np.ndarray, grid: Grid) -> np.ndarray:
    # Without padding, the closing would extend the mask to the volume boundary.
    padding = np.ceil(CLOSING_RADIUS_MM / grid.spacing_mm).astype(int) + 1
    padded = np.pad(mask, np.c_[padding, padding], mode="edge")
    closed = _erode_mask(_dilate_mask(padded, CLOSING_RADIUS_MM, grid), CLOSING_RADIUS_MM, grid)
    return fill_largest_component(closed[tuple(slice(width, -width) for width in padding)])


def _dilate_mask(mask: np.ndarray, radius_mm: float, grid: Grid) -> np.ndarray:
    result = np.zeros_like(mask)
    if mask.any():
        box = compute_bounding_box(mask, margin=radius_mm / grid.spacing_mm)
        result[box] = ndimage.distance_transform_edt(~mask[box], grid.spacing_mm) <= radius_mm
    return result


def _erode_mask(mask: np.ndarray, radius_mm: float, grid: Grid) -> np.ndarray:
    box = compute_bounding_box(mask, margin=1)
    result = np.zeros_like(mask)
    result[box] = ~_dilate_mask(~mask[box], radius_mm, grid)
    return result
