"""Simulated acquisitions of a real head: thick slices, blur, cropping, saturation and a grey mass.

Every function takes an image with RAS voxel axes and returns a new image.
"""

import numpy as np
from nibabel import Nifti1Image
from nibabel.affines import apply_affine
from scipy import ndimage

from bids_xai.space.grid import Grid, get_voxels
from bids_xai.space.resample import resample_image

FWHM_PER_SIGMA = 2.355


def thicken_slices(
    head: Nifti1Image, axis: int, thickness_mm: float, gap_mm: float = 0
) -> Nifti1Image:
    """Average over a rectangular slice profile along `axis`."""
    spacing_mm = Grid.from_image(head).spacing_mm[axis]
    step = (thickness_mm + gap_mm) / spacing_mm
    centres = np.arange(0, head.shape[axis] - 1, step)
    distances = np.abs(np.arange(head.shape[axis]) - centres[:, None])
    weights = np.clip(thickness_mm / spacing_mm / 2 + 0.5 - distances, 0, 1).astype(np.float32)
    weights /= weights.sum(axis=1, keepdims=True)
    voxels = np.moveaxis(np.tensordot(weights, get_voxels(head), (1, axis)), 0, axis)
    scaling = np.eye(4)
    scaling[axis, axis] = step
    return Nifti1Image(voxels, head.affine @ scaling)


def resample_like(variant: Nifti1Image, head: Nifti1Image) -> Nifti1Image:
    """Interpolate `variant` onto the grid of `head`, so that its header hides the acquisition."""
    grid = Grid.from_image(head)
    return grid.make_image(resample_image(variant, grid, np.eye(4), order=1))


def blur_head(head: Nifti1Image, fwhm_mm: float) -> Nifti1Image:
    """Apply an isotropic Gaussian filter."""
    grid = Grid.from_image(head)
    sigma = fwhm_mm / FWHM_PER_SIGMA / grid.spacing_mm
    return grid.make_image(ndimage.gaussian_filter(get_voxels(head), sigma))


def crop_brain(head: Nifti1Image, mask: np.ndarray, side: str, depth_mm: float) -> Nifti1Image:
    """End the field of view `depth_mm` inside `mask`, at `side` (one of L, R, P, A, I, S)."""
    axis, is_upper_end = divmod("LRPAIS".index(side), 2)
    indices = np.nonzero(mask)[axis]
    depth = round(depth_mm / Grid.from_image(head).spacing_mm[axis])
    extent = (
        slice(indices.max() + 1 - depth) if is_upper_end else slice(indices.min() + depth, None)
    )
    return head.slicer[(*[slice(None)] * axis, extent)]


def saturate_head(head: Nifti1Image, mask: np.ndarray, ceiling: float) -> Nifti1Image:
    """Clip at `ceiling` times the brain's 80th percentile, which lies in white matter."""
    voxels = get_voxels(head)
    maximum = np.float32(ceiling * np.percentile(voxels[mask], 80))
    return Grid.from_image(head).make_image(voxels.clip(max=maximum))


def insert_grey_mass(
    head: Nifti1Image, mask: np.ndarray, centre_mm: np.ndarray, radius_mm: float
) -> Nifti1Image:
    """Fill a ball within `mask` with the brain's 40th percentile, which lies in grey matter."""
    voxels = get_voxels(head).copy()
    offsets_mm = apply_affine(head.affine, np.argwhere(mask)) - centre_mm
    weights = np.clip((radius_mm - np.linalg.norm(offsets_mm, axis=1)) / 2 + 0.5, 0, 1)
    texture = np.random.default_rng(0).normal(1, 0.03, len(weights))
    voxels[mask] += weights * (np.percentile(voxels[mask], 40) * texture - voxels[mask])
    return Grid.from_image(head).make_image(voxels)
