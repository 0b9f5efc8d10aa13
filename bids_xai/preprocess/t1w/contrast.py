"""Normalise the tissue contrast across scans.

A network misinterprets higher contrast as atrophy. A power-law transform removes the scanner's
contrast difference. Unlike histogram matching, it preserves the volume fraction of each tissue.
"""

from functools import partial
from typing import NamedTuple

import numpy as np
from scipy import ndimage

from bids_xai.preprocess.t1w.local_bias import estimate_local_bias_field
from bids_xai.space.grid import compute_bounding_box

GREY_OVER_WHITE = 0.76
"""The ratio that `estimate_tissue_levels` returns for a 1 mm MPRAGE."""
FLUID_OVER_WHITE = 0.3
"""The typical ratio of ventricular fluid to white matter at that contrast."""
FLUID_DEPTH_MM = 10
"""The minimum distance of a fluid sample from the mask's boundary, where there is bone or air."""
FLUID_BAND = 0.15
"""Search range for fluid in intensity: 0 is the darkest fluid, 1 white matter."""
POWER_LIMITS = (0.4, 2.5)
"""Exponents outside this range more likely indicate an estimation error than a real contrast."""
SAMPLE_MM = 2
EROSION_SAMPLES = 2
GREY_BAND = (0.12, 0.6)
"""Search range for grey matter in log intensity: 0 is white matter, 1 the darkest fluid."""
HOMOGENEOUS_PERCENTILE = 30
MIN_SAMPLE_COUNT = 1000
QIU2022_MAX_INTENSITY = 8


class Correction(NamedTuple):
    white: np.ndarray
    """The intensity of white matter at each voxel."""
    power: float

    def correct_brain(self, brain: np.ndarray) -> np.ndarray:
        """Return `brain` with local bias removed, standard contrast, and white matter at 1."""
        ratio = np.divide(brain, self.white, out=np.zeros_like(brain), where=self.white > 0)
        return ratio.clip(0) ** self.power


def fit_correction(
    voxels: np.ndarray,
    mask: np.ndarray,
    *,
    voxel_mm: float,
    pass_count: int = 1,
    preserves_atrophy: bool = False,
) -> Correction:
    """Fit the bias field and the contrast exponent of a brain.

    Args:
        voxels: The 3D intensities.
        mask: The boolean brain mask.
        voxel_mm: The isotropic voxel size.
        pass_count: A higher count removes more of a spatially narrow bias.
        preserves_atrophy: Fit the field without the fluid, and the exponent to the level of the
            ventricular fluid. Otherwise the exponent is fitted to the grey matter, which is darker
            in an atrophic brain, so such a brain gets less contrast.
    """
    brain = voxels.clip(0) * mask
    estimate_field = partial(
        estimate_local_bias_field, mask=mask, voxel_mm=voxel_mm, ignores_fluid=preserves_atrophy
    )
    field = estimate_field(brain)
    for _ in range(pass_count - 1):
        field *= estimate_field(brain / field)
    corrected = brain / field
    grey, white = estimate_tissue_levels(corrected, mask, voxel_mm=voxel_mm)
    if preserves_atrophy:
        fluid_ratio = estimate_fluid_ratio(corrected / np.float32(white), mask, voxel_mm=voxel_mm)
        power = np.log(FLUID_OVER_WHITE) / np.log(fluid_ratio)
    else:
        power = np.log(GREY_OVER_WHITE) / np.log(grey / white)
    return Correction(field * np.float32(white), float(np.clip(power, *POWER_LIMITS)))


def normalise_contrast(voxels: np.ndarray, mask: np.ndarray, *, voxel_mm: float) -> np.ndarray:
    """Fit a `Correction` to `voxels` (isotropic `voxel_mm`) within `mask`, and apply it."""
    box = compute_bounding_box(mask)
    result = np.zeros(voxels.shape, np.float32)
    brain = voxels[box] * mask[box]
    result[box] = fit_correction(brain, mask[box], voxel_mm=voxel_mm).correct_brain(brain)
    return result


def compute_qiu2022_intensities(
    voxels: np.ndarray, mask: np.ndarray, *, voxel_mm: float
) -> np.ndarray:
    """Apply `normalise_contrast`, then divide by the volume mean and clip, as in Qiu et al."""
    brain = normalise_contrast(voxels, mask, voxel_mm=voxel_mm)
    return (brain / (brain.mean() or 1)).clip(max=QIU2022_MAX_INTENSITY)


def estimate_tissue_levels(
    brain: np.ndarray, mask: np.ndarray, *, voxel_mm: float
) -> tuple[float, float]:
    """Estimate the grey and white matter intensities of `brain` from low-gradient voxels.

    Edge voxels mix two tissues, and atrophy increases their number. A class mean would attribute
    that change to contrast, and the correction would then remove the atrophy signal.
    """
    step = max(round(SAMPLE_MM / voxel_mm), 1)
    x, y, z = np.array(brain.shape) // step
    offsets = np.ndindex(step, step, step)
    coarse = np.mean([brain[i::step, j::step, k::step][:x, :y, :z] for i, j, k in offsets], axis=0)
    interior = mask[::step, ::step, ::step][:x, :y, :z]
    interior = ndimage.minimum_filter(interior, 2 * EROSION_SAMPLES + 1, mode="constant") & (
        coarse > 0
    )
    if np.count_nonzero(interior) < MIN_SAMPLE_COUNT:
        return GREY_OVER_WHITE, 1.0
    log_intensities = np.log(coarse.clip(1e-3 * coarse.max()))
    log_intensities, gradient_norms = (
        log_intensities[interior],
        np.linalg.norm(np.gradient(log_intensities), axis=0)[interior],
    )
    is_bright = log_intensities >= np.median(log_intensities)
    white = _estimate_level(log_intensities[is_bright], gradient_norms[is_bright])
    brightest, darkest = white + np.multiply(GREY_BAND, np.percentile(log_intensities, 0.5) - white)
    band = (darkest < log_intensities) & (log_intensities < brightest)
    grey = (
        _estimate_level(log_intensities[band], gradient_norms[band])
        if band.any()
        else white + np.log(GREY_OVER_WHITE)
    )
    return float(np.exp(grey)), float(np.exp(white))


def estimate_fluid_ratio(brain: np.ndarray, mask: np.ndarray, *, voxel_mm: float) -> float:
    """Estimate the intensity of pure fluid from the dark, low-gradient voxels deep in `mask`.

    Args:
        brain: The 3D intensities, with white matter at 1.
        mask: The boolean brain mask.
        voxel_mm: The isotropic voxel size.

    Returns:
        A value between 0 and 1; `FLUID_OVER_WHITE` if the brain is too small or has no fluid.
    """
    window_size = 2 * round(FLUID_DEPTH_MM / voxel_mm) + 1
    interior = ndimage.minimum_filter(mask, window_size, mode="constant") & (brain > 0)
    if np.count_nonzero(interior) < MIN_SAMPLE_COUNT:
        return FLUID_OVER_WHITE
    intensities = brain[interior]
    darkest = np.percentile(intensities, 0.5)
    if darkest > 1 - FLUID_BAND:
        return FLUID_OVER_WHITE
    is_fluid = intensities < darkest + FLUID_BAND * (1 - darkest)
    gradient_norms = np.linalg.norm(np.gradient(brain), axis=0)[interior]
    return _estimate_level(intensities[is_fluid], gradient_norms[is_fluid])


def _estimate_level(intensities: np.ndarray, gradient_norms: np.ndarray) -> float:
    """Return the median of those `intensities` that have the lowest `gradient_norms`."""
    is_homogeneous = gradient_norms <= np.percentile(gradient_norms, HOMOGENEOUS_PERCENTILE)
    return float(np.median(intensities[is_homogeneous]))
