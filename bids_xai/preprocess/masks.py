"""Modality-independent operations on brain masks."""

import numpy as np
from nibabel import Nifti1Image
from nibabel.affines import apply_affine, from_matvec
from scipy import ndimage

from bids_xai.space.grid import Grid, compute_bounding_box, get_voxels
from bids_xai.space.resample import resample_image

VENTRICLES_BOX_MM = ((-35, -54, 5), (35, 32, 35))
# The upper limit exceeds any intracranial volume and is below any whole-head volume.
STRIPPED_VOLUMES_MM3 = (0.6e6, 2.3e6)
MARGIN_GRID_SHAPE = (96, 112, 96)
MARGIN_GRID_VOXEL_MM = 2.0
MARGIN_VOXELS = 3


def dilate_mask(mask: np.ndarray, grid: Grid, margin_mm: float) -> np.ndarray:
    """Dilate `mask`, which is on `grid`, by `margin_mm` along each axis."""
    return ndimage.maximum_filter(mask, 2 * np.rint(margin_mm / grid.spacing_mm).astype(int) + 1)


def build_ventricle_mask(template: Nifti1Image, margin_mm: float) -> np.ndarray:
    """Return the lateral ventricles of an MNI T1w `template`, dilated by `margin_mm`.

    The mask is computed by thresholding, so no atlas is required.
    """
    grid = Grid.from_image(template)
    voxels = get_voxels(template)
    low, high = np.sort(apply_affine(np.linalg.inv(grid.affine), VENTRICLES_BOX_MM), 0).astype(int)
    box = tuple(map(slice, low, high + 1))
    ventricles = np.zeros(grid.shape, bool)
    ventricles[box] = voxels[box] < np.percentile(voxels[box], 90) / 2
    return dilate_mask(ventricles, grid, margin_mm)


def compute_foreground_mask(image: Nifti1Image) -> np.ndarray:
    """Return the brain mask of a skull-stripped `image` that has a constant background."""
    return fill_largest_component(_find_non_background(get_voxels(image)))


def is_stripped(head: Nifti1Image) -> bool:
    """Return whether the non-background voxels of `head` have about the volume of a brain."""
    foreground_mask = _find_non_background(get_voxels(head))
    fraction = int(np.count_nonzero(foreground_mask)) / foreground_mask.size
    volume_mm3 = fraction * foreground_mask.size * Grid.from_image(head).voxel_volume_mm3
    return fraction < 0.75 and STRIPPED_VOLUMES_MM3[0] < volume_mm3 < STRIPPED_VOLUMES_MM3[1]


def _find_non_background(voxels: np.ndarray) -> np.ndarray:
    return voxels != np.median(voxels[np.ix_(*[(0, -1)] * 3)])


def fill_largest_component(mask: np.ndarray) -> np.ndarray:
    """Return the largest connected component of `mask`, with its holes filled."""
    box = compute_bounding_box(mask)
    filled = np.zeros_like(mask)
    if mask.any():
        component = _find_largest_component(mask[box].T)
        background_labels, _ = ndimage.label(np.pad(~component, 1, constant_values=True))
        filled[box] = (background_labels != background_labels[0, 0, 0])[1:-1, 1:-1, 1:-1].T
    return filled


def _find_largest_component(mask: np.ndarray) -> np.ndarray:
    labels, component_count = ndimage.label(mask)
    return mask if component_count == 1 else labels == np.bincount(labels[mask]).argmax()


def extract_brain_with_margin(head: Nifti1Image, mask: Nifti1Image) -> Nifti1Image:
    """Crop `head` to `mask` plus a margin that allows visual QC but excludes the face.

    Returns:
        A uint8 image on an axis-aligned grid centred on `mask`, in the scan's world coordinates.
    """
    mask_indices = np.argwhere(np.asarray(mask.dataobj)[::4, ::4, ::4]) * 4
    centre = (
        (mask_indices.min(axis=0) + mask_indices.max(axis=0)) / 2
        if len(mask_indices)
        else np.divide(mask.shape, 2)
    )
    corner = apply_affine(mask.affine, centre) - MARGIN_GRID_VOXEL_MM * np.divide(
        MARGIN_GRID_SHAPE, 2
    )
    grid = Grid(MARGIN_GRID_SHAPE, from_matvec(MARGIN_GRID_VOXEL_MM * np.eye(3), corner))
    brain = resample_image(mask, grid, np.eye(4), order=0) > 0
    dilated_mask = ndimage.binary_dilation(brain, iterations=MARGIN_VOXELS)
    voxels = resample_image(head, grid, np.eye(4), order=1) * dilated_mask
    max_intensity = np.percentile(voxels[brain], 99.5) if brain.any() else 0
    scaled = (
        np.clip(voxels / max_intensity, 0, 1) if max_intensity > 0 else np.zeros(MARGIN_GRID_SHAPE)
    )
    return Nifti1Image((255 * scaled).astype(np.uint8), grid.affine)
