"""Estimate shading (intensity bias) as the local intensity of white matter.

The bias field from preprocessing is unsuitable, because it adapts to a large lesion and hides it.
"""

import numpy as np
from scipy import ndimage

from bids_xai.preprocess.t1w.artefacts.priors import GRID, Priors
from bids_xai.space.grid import Grid, get_voxels
from bids_xai.space.resample import downsample_image, resample_image

SPACING_MM = 8
MIN_WHITE_FRACTION = 0.15
# Gaussian widths of the successive fits, coarse to fine as in N4.
SIGMAS_MM = (40, 30, 30, 24, 24, 16, 16, 12, 12, 12)
# Residual log intensities beyond both of these are lesions or ventricles, not shading.
OUTLIER_LOG_RATIO = 0.16
OUTLIER_MEDIANS = 4
# A residual steeper than a coil's field can be at the width of the fit is also an outlier.
MAX_LOG_RATIO_PER_MM = 0.016
MAX_DIP_WIDTH_MM = 72


def estimate_white_matter_levels(
    voxels: np.ndarray, brain: np.ndarray, priors: Priors
) -> tuple[np.ndarray, np.ndarray]:
    """Fit a smooth, positive upper envelope to `voxels` within `brain`, on the grid of `priors`.

    Each iteration fits more of a gradual change. A lesion has a sharp edge, so it remains an
    outlier and is not removed by the correction.

    Returns:
        The envelope, and its morphological closing. A local minimum may be extensive white matter
        disease, next to which healthy tissue would appear too bright.
    """
    white_fractions = downsample_image(GRID.make_image(priors.white), SPACING_MM)
    grid = Grid.from_image(white_fractions)
    # Average blocks to reduce noise. The local maximum is white matter even in an atrophic gyrus.
    blocks = downsample_image(
        GRID.make_image(voxels * (brain & (priors.depth_mm > 4))), SPACING_MM / 2
    )
    brightest = ndimage.maximum_filter(get_voxels(blocks), 3)
    envelope = resample_image(
        Grid.from_image(blocks).make_image(brightest), grid, np.eye(4), order=1
    )
    white = (get_voxels(white_fractions) > MIN_WHITE_FRACTION) & (envelope > 0)
    if not white.any():
        return np.ones_like(voxels), np.ones_like(voxels)

    log_envelope = np.log(np.where(white, envelope, 1))
    level = np.full_like(log_envelope, np.median(log_envelope[white]))
    for sigma_mm in SIGMAS_MM:
        residual = log_envelope - level
        bound = max(OUTLIER_LOG_RATIO, OUTLIER_MEDIANS * np.median(np.abs(residual[white])))
        bound = min(bound, MAX_LOG_RATIO_PER_MM * sigma_mm)
        weights = white * (1 - (residual / bound) ** 2).clip(0) ** 2  # Tukey's biweight
        total, weight = (
            ndimage.gaussian_filter(volume, sigma_mm / SPACING_MM, mode="constant")
            for volume in (residual * weights, weights)
        )
        level += total / (weight + 1e-3)
    filled = ndimage.grey_closing(level, MAX_DIP_WIDTH_MM // SPACING_MM)
    both = resample_image(
        grid.make_image(np.exp(np.stack([level, filled], -1))), GRID, np.eye(4), order=1
    )
    return both[..., 0], both[..., 1]
