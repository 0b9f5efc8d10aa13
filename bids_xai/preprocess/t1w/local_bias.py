"""Estimate the bias left after the polynomial fit, as in FSL's FAST (Zhang et al. 2001).

Each voxel's log intensity is compared with the mean of its tissue class. The field is the smoothed
difference, weighted by the class precisions. Classes and field are estimated alternately.
"""

import numpy as np
import torch
from scipy import ndimage

from bids_xai.preprocess.bias import CLASS_COUNT, update_classes

SAMPLE_MM = 3
SIGMA_MM = 10
"""FAST's default smoothing."""
ITERATION_COUNT = 8
CLASS_UPDATES_PER_ITERATION = 3
INITIAL_CLASS_PERCENTILES = (15, 55)
"""Typical boundaries between fluid, grey matter and white matter."""
MIN_SAMPLE_COUNT = 1000


def estimate_local_bias_field(
    voxels: np.ndarray, mask: np.ndarray, *, voxel_mm: float, ignores_fluid: bool = False
) -> np.ndarray:
    """Return the field by which to divide `voxels`; about 1 in `mask`.

    Args:
        voxels: The 3D intensities.
        mask: The boolean brain mask.
        voxel_mm: The isotropic voxel size.
        ignores_fluid: Give the darkest class no weight. It consists mostly of partial volumes, so
            the pure fluid of a large ventricle is darker than its mean and counts as bias.
    """
    step = max(round(SAMPLE_MM / voxel_mm), 1)
    lattice = (slice(step // 2, None, step),) * 3
    valid_mask = mask[lattice] & (voxels[lattice] > 0)
    if np.count_nonzero(valid_mask) < MIN_SAMPLE_COUNT:
        return np.ones_like(voxels)
    class_weights = np.ones(CLASS_COUNT)
    class_weights[0] = 0 if ignores_fluid else 1
    log_field = _fit_log_field(
        voxels[lattice], valid_mask, class_weights, sigma=SIGMA_MM / (step * voxel_mm)
    )
    upsampled = torch.nn.functional.interpolate(
        torch.from_numpy(np.pad(log_field, (0, 1), "edge"))[None, None],
        scale_factor=step,
        mode="trilinear",
    )
    x, y, z = voxels.shape
    return upsampled[0, 0, :x, :y, :z].exp().numpy()


def _fit_log_field(
    voxels: np.ndarray, valid_mask: np.ndarray, class_weights: np.ndarray, *, sigma: float
) -> np.ndarray:
    def smooth_values(values: np.ndarray) -> np.ndarray:
        volume = np.zeros(voxels.shape, np.float32)
        volume[valid_mask] = values
        return ndimage.gaussian_filter(volume, sigma, mode="constant", truncate=2.5)

    corrected = log_intensities = np.log(voxels[valid_mask], dtype=float)
    classes = np.searchsorted(
        np.percentile(log_intensities, INITIAL_CLASS_PERCENTILES), log_intensities
    )
    membership = np.eye(CLASS_COUNT)[:, classes]
    for _ in range(ITERATION_COUNT):
        for _ in range(CLASS_UPDATES_PER_ITERATION):
            membership, means, variances = update_classes(corrected, membership)
        precision = (class_weights / variances) @ membership
        residual = precision * log_intensities - (class_weights * means / variances) @ membership
        # The regularisation term makes the field decay to 1 far from the brain.
        field = smooth_values(residual) / (
            smooth_values(precision) + np.float32(1e-3 * precision.mean())
        )
        field -= field[valid_mask].mean()
        corrected = log_intensities - field[valid_mask]
    return field
