"""Partial volumes of fluid and tissue, from intensities with white matter at 1."""

import numpy as np

from bids_xai.anatomy.label_maps import smooth_volume
from bids_xai.preprocess.t1w.contrast import GREY_OVER_WHITE

DARK_PERCENTILE = 10
MIN_PURE_VOXEL_COUNT = 100
MAX_FLUID_LEVEL = 0.6
"""Brighter ventricles cannot be told from grey matter."""
TISSUE_LEVEL_RANGE = (0.7, 1.0)
DEFAULT_TISSUE_LEVEL = 0.85
NEIGHBOURHOOD_MM = 2.5


def estimate_fluid_level(intensities: np.ndarray, ventricle_mask: np.ndarray) -> float:
    """Return the intensity of pure fluid, given the atlas's lateral ventricles on the scan."""
    samples = intensities[ventricle_mask]
    if not samples.size:
        return MAX_FLUID_LEVEL
    level = float(np.percentile(samples, DARK_PERCENTILE))
    is_pure = ventricle_mask & (smooth_volume(intensities < _get_midpoint(level), 1) > 0.95)
    if np.count_nonzero(is_pure) >= MIN_PURE_VOXEL_COUNT:
        level = float(np.median(intensities[is_pure]))
    return min(level, MAX_FLUID_LEVEL)


def compute_fluid_fractions(intensities: np.ndarray, fluid_level: float) -> np.ndarray:
    """Unmix each voxel linearly into fluid and the tissue that surrounds it.

    A ventricle borders white matter in one place and grey matter in another, so the tissue's
    intensity is the local mean of the voxels that are clear of fluid.
    """
    is_pure_tissue = smooth_volume(intensities < _get_midpoint(fluid_level), 1) < 0.03
    prior_weight = np.float32(0.001)
    sums = smooth_volume(intensities * is_pure_tissue, NEIGHBOURHOOD_MM)
    weights = smooth_volume(is_pure_tissue, NEIGHBOURHOOD_MM)
    tissue_levels = (sums + prior_weight * DEFAULT_TISSUE_LEVEL) / (weights + prior_weight)
    tissue_levels = tissue_levels.clip(*TISSUE_LEVEL_RANGE)
    fractions = (tissue_levels - intensities) / (tissue_levels - fluid_level)
    return fractions.clip(0, 1) * (intensities > 0)


def compute_tissue_fractions(intensities: np.ndarray, fluid_level: float) -> np.ndarray:
    """Return how much of each voxel counts toward a region of grey or white matter.

    The fraction rises over the middle half of the range from fluid to grey matter, so that noise
    and darker grey matter, such as the amygdala's, cost a region no volume.

    >>> compute_tissue_fractions(np.array([0.3, 0.53, 0.7, 1.0]), 0.3).round(2).tolist()
    [0.0, 0.5, 1.0, 1.0]
    """
    slope = 2 / (GREY_OVER_WHITE - fluid_level)
    return ((intensities - _get_midpoint(fluid_level)) * slope + 0.5).clip(0, 1)


def _get_midpoint(fluid_level: float) -> float:
    return (fluid_level + GREY_OVER_WHITE) / 2
