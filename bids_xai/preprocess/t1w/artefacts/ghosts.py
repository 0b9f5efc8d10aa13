"""Detect motion and ghosting, which both produce shifted copies of the head along a voxel axis.

Inconsistent k-space lines displace copies of the head along the phase-encoding axis. Anatomy is not
periodic, so the autocorrelation of a clean high-pass filtered scan is smooth and near zero. A ghost
adds one peak, and motion adds many. The background is not used, so it may be zeroed.
"""

import numpy as np
from nibabel import Nifti1Image
from scipy import fft, ndimage

from bids_xai.core.finding import Finding
from bids_xai.core.limits import MAX_COARSE_MOTION, MAX_FINE_MOTION, MAX_GHOST
from bids_xai.preprocess.t1w.artefacts.findings import ImageCheck
from bids_xai.preprocess.t1w.artefacts.tissue import compute_percentile
from bids_xai.space.grid import Grid, get_voxels

# At shorter shifts, adjacent gyri correlate.
FINE_SHIFTS_MM = (10, 60)
COARSE_SHIFTS_MM = (14, 60)
GHOST_SHIFTS_MM = (20, np.inf)
# The fine index responds even to invisible motion, so the index after smoothing must also fail.
COARSE_SIGMA_MM = 2
# Thicker voxels are 2D slices, which are not phase-encoded and leave too few shifts.
MAX_SPACING_MM = 3


def check_ghosts(head: Nifti1Image, interior: np.ndarray) -> ImageCheck:
    """Measure motion and ghosting in `head` (about 2 mm voxels) within the mask `interior`."""
    voxels = get_voxels(head)
    spacing_mm = Grid.from_image(head).spacing_mm
    detail = _compute_clipped_laplacian(voxels, interior)
    blurred = _compute_clipped_laplacian(
        ndimage.gaussian_filter(voxels, COARSE_SIGMA_MM / spacing_mm), interior
    )
    fine_index = coarse_index = ghost_index = 0.0
    for axis in np.flatnonzero(spacing_mm <= MAX_SPACING_MM).tolist():
        steps = np.arange(voxels.shape[axis])
        shifts_mm = np.minimum(steps, len(steps) - steps) * spacing_mm[axis]
        peaks = _compute_autocorrelation_peaks(detail, interior, axis, width=7)
        axis_index = compute_percentile(peaks[_is_within(shifts_mm, FINE_SHIFTS_MM)], 75)
        # A ghost peak must exceed the peaks caused by slight motion.
        ghost_index = max(
            ghost_index,
            compute_percentile(peaks[_is_within(shifts_mm, GHOST_SHIFTS_MM)], 100) - 3 * axis_index,
        )
        if axis_index > fine_index:
            peaks = _compute_autocorrelation_peaks(blurred, interior, axis, width=11)
            fine_index = axis_index
            coarse_index = compute_percentile(peaks[_is_within(shifts_mm, COARSE_SHIFTS_MM)], 75)

    findings = []
    if fine_index > MAX_FINE_MOTION and coarse_index > MAX_COARSE_MOTION:
        reason = (
            f"The image shows the ringing of head motion (motion index {coarse_index:.3f}, limit "
            f"{MAX_COARSE_MOTION:.3f}): use another run or repeat the scan."
        )
        findings.append(Finding("motion", reason))
    elif ghost_index > MAX_GHOST:
        reason = (
            f"A displaced copy of the head overlaps the brain (ghost index {ghost_index:.2f}, "
            f"limit {MAX_GHOST:.2f}): use another run or repeat the scan."
        )
        findings.append(Finding("ghosting", reason))
    measures = {
        "FineMotionIndex": fine_index,
        "CoarseMotionIndex": coarse_index,
        "GhostIndex": ghost_index,
    }
    return ImageCheck(measures, tuple(findings))


def _compute_clipped_laplacian(voxels: np.ndarray, interior: np.ndarray) -> np.ndarray:
    """Return the Laplacian, clipped so that strong edges such as the scalp do not dominate."""
    laplacian = ndimage.laplace(voxels)
    bound = 2 * compute_percentile(np.abs(laplacian[interior]), 50) or 1
    return np.clip(laplacian / bound, -1, 1)


def _compute_autocorrelation_peaks(
    detail: np.ndarray, interior: np.ndarray, axis: int, *, width: int
) -> np.ndarray:
    """Return the absolute autocorrelation per circular shift, after subtracting a running median.

    The brain is correlated with the full image, because its copies may lie outside the mask.
    """
    crosses_brain = interior.any(axis)
    lines, line_masks = (
        np.moveaxis(volume, axis, -1)[crosses_brain] for volume in (detail, interior)
    )
    spectrum = (fft.rfft(lines * line_masks) * fft.rfft(lines).conj()).sum(0)
    products = fft.irfft(spectrum, detail.shape[axis])
    correlation = products / (products[0] or 1)
    return np.abs(correlation - ndimage.median_filter(correlation, width, mode="wrap"))


def _is_within(values: np.ndarray, bounds: tuple[float, float]) -> np.ndarray:
    return (values >= bounds[0]) & (values <= bounds[1])
