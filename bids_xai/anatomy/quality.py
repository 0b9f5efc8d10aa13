"""Checks that apply to every region. A region that fails one gets no volume."""

import numpy as np
from nibabel.affines import apply_affine

from bids_xai.anatomy.label_maps import GRID
from bids_xai.anatomy.tissue import MAX_FLUID_LEVEL
from bids_xai.core.anatomy import VENTRICLE_LABELS
from bids_xai.space.grid import Grid
from bids_xai.space.transforms import Affine

SAMPLE_STEP = 3
MAX_OUTSIDE_FRACTION = 0.05
MAX_BRAIN_OUTSIDE_FRACTION = 0.01
"""Beyond this, the mask is no measure of the intracranial volume."""
ATLAS_RATIO_RANGE = (0.2, 3.0)
"""Of a region's volume to the atlas's, both in template space. Ventricles vary more."""
MIN_CHECKED_VOLUME_MM3 = 1000
"""In the atlas. Smaller regions leave that range in sound scans."""


def count_outside_voxels(
    atlas_labels: np.ndarray, affine: Affine, scan_grid: Grid
) -> tuple[np.ndarray, np.ndarray]:
    """Count, by label, a sample of the atlas's voxels: those outside `scan_grid`, and all."""
    sample = atlas_labels[::SAMPLE_STEP, ::SAMPLE_STEP, ::SAMPLE_STEP]
    to_voxels = np.linalg.inv(scan_grid.affine) @ affine.template_to_scan @ GRID.affine
    voxels = apply_affine(to_voxels, SAMPLE_STEP * np.argwhere(sample))
    is_outside = ((voxels < -0.5) | (voxels > np.subtract(scan_grid.shape, 0.5))).any(axis=1)
    labels = sample[sample > 0]
    return np.bincount(labels, is_outside, 256), np.bincount(labels, minlength=256)


def check_region(
    label: int,
    *,
    volume_mm3: float,
    atlas_volume_mm3: float,
    outside_fraction: float,
    fluid_level: float,
) -> str | None:
    """Return why a region's volume cannot be trusted, or None if it can.

    Args:
        label: The region's number.
        volume_mm3: Its volume in template space.
        atlas_volume_mm3: Its volume in the atlas.
        outside_fraction: How much of it lies outside the scan's field of view.
        fluid_level: The intensity of the scan's ventricles, with white matter at 1.
    """
    if outside_fraction > MAX_OUTSIDE_FRACTION:
        return f"{outside_fraction:.0%} of the region lies outside the scan's field of view."
    if fluid_level >= MAX_FLUID_LEVEL:
        return "The ventricles are as bright as grey matter, so fluid cannot be told from tissue."
    low, high = ATLAS_RATIO_RANGE
    ratio = volume_mm3 / atlas_volume_mm3
    is_checked = label not in VENTRICLE_LABELS and atlas_volume_mm3 >= MIN_CHECKED_VOLUME_MM3
    if is_checked and not low <= ratio <= high:
        return (
            f"The outline disagrees with the atlas: it holds {ratio:.2f} times the atlas's volume, "
            f"where {low} to {high} is allowed."
        )
    return None
