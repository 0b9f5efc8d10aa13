"""Resampling of an image onto another grid."""

import math
from functools import partial
from typing import Literal

import numpy as np
import torch
from nibabel import Nifti1Image
from nibabel.affines import apply_affine, from_matvec
from torch.nn import functional

from bids_xai.space.grid import Box, Grid, compute_bounding_box, get_voxels

POINTS_PER_BATCH = 2**17
GPU_POINTS_PER_BATCH = 2**23
"""Each batch ends with a host synchronisation, so a GPU takes few and large ones."""
EDGE_TOLERANCE = 1e-4
"""Exceeds the rounding error of unit coordinates."""
MAX_FLOAT32_INTEGER = 2**24
"""`resample_image` computes in float32, which holds every integer up to this one."""


def resample_image(
    image: Nifti1Image,
    grid: Grid,
    grid_to_image: np.ndarray,
    *,
    order: Literal[0, 1],
    device: str = "cpu",
) -> np.ndarray:
    """Sample `image` at the voxel centres of `grid`.

    Args:
        image: A 3D or 4D image.
        grid: The output grid.
        grid_to_image: The 4 x 4 matrix from the grid's millimetres to the image's.
        order: 1 is trilinear and gives float32; 0 is nearest neighbour and keeps the dtype.
        device: The torch device to interpolate on.

    Returns:
        The array on `grid`, which is zero outside `image`.
    """
    voxels = get_voxels(image)
    source = Grid.from_image(image)
    channels = as_tensor(voxels.reshape((*source.shape, -1))).to(device).permute(3, 0, 1, 2)
    result = np.zeros((*grid.shape, len(channels)), np.float32 if order else voxels.dtype, "F")

    # Away from the nonzero voxels the result is zero, which for a brain is most of the grid.
    is_nonzero = voxels.any(axis=3) if voxels.ndim == 4 else voxels != 0
    occupied = source.crop_to_box(compute_bounding_box(is_nonzero, margin=1))
    box = _compute_overlap_box(occupied, grid, grid_to_image)
    to_unit = compute_unit_transform(source) @ grid_to_image @ grid.affine
    steps = torch.from_numpy(to_unit[:3].T.astype(np.float32)).to(device, non_blocking=True)
    i, j, k = (torch.arange(span.start, span.stop, device=device) for span in box)
    plane = j[:, None, None] * steps[1] + i[:, None] * steps[0] + steps[3]
    if plane.numel() and len(k):
        batch_size = POINTS_PER_BATCH if channels.is_cpu else GPU_POINTS_PER_BATCH
        start = box[2].start
        for slab in k.split(max(3 * batch_size // plane.numel(), 1)):
            points = plane + slab[:, None, None, None] * steps[2]
            values = sample_volume(channels, points, order=order)
            # The volume is convex, so a slab whose corners are inside it needs no mask.
            corner_steps = (max(size - 1, 1) for size in points.shape[:3])
            corners = points[tuple(slice(None, None, step) for step in corner_steps)]
            if not (channels.is_cpu and corners.abs().max() < 1 - EDGE_TOLERANCE):
                values = values * is_inside(points)
            result[*box[:2], start : start + len(slab)] = values.cpu().permute(3, 2, 1, 0).numpy()
            start += len(slab)
    return result.reshape(grid.shape + voxels.shape[3:])


class NearestSampler:
    """Resamples several 3D arrays like `resample_image` at order 0, but locates the voxels once.

    Args:
        source: The grid of the arrays.
        grid: The output grid.
        grid_to_source: The 4 x 4 matrix from the millimetres of `grid` to those of `source`.
    """

    def __init__(self, source: Grid, grid: Grid, grid_to_source: np.ndarray) -> None:
        self.source = source
        self.grid = grid
        self._resample = partial(resample_image, grid=grid, grid_to_image=grid_to_source, order=0)
        self._indices = None
        if (voxel_count := math.prod(source.shape)) <= MAX_FLOAT32_INTEGER:
            # The indices start at 1, because a voxel outside `source` gets 0.
            indices = np.arange(1, voxel_count + 1, dtype=np.int32).reshape(source.shape)
            self._indices = torch.from_numpy(self._resample(source.make_image(indices)).ravel("F"))

    def resample_voxels(self, voxels: np.ndarray) -> Nifti1Image:
        """Return `voxels`, which are on `source`, as an image on `grid`."""
        if self._indices is None:
            return self.grid.make_image(self._resample(self.source.make_image(voxels)))
        padded = torch.from_numpy(np.pad(voxels.ravel(), (1, 0)))
        values = padded.index_select(0, self._indices).numpy()
        return self.grid.make_image(values.reshape(self.grid.shape, order="F"))


def as_tensor(voxels: np.ndarray) -> torch.Tensor:
    """Return `voxels` as a float32 tensor, which shares their memory if possible."""
    if voxels.dtype != np.float32 or not voxels.flags.writeable or min(voxels.strides) < 0:
        voxels = np.array(voxels, np.float32)
    return torch.from_numpy(voxels)


def compute_unit_transform(grid: Grid) -> np.ndarray:
    """Return the 4 x 4 matrix from millimetres to coordinates in which `grid` spans -1 to 1."""
    shape = np.array(grid.shape)
    return from_matvec(np.diag(2 / shape), 1 / shape - 1) @ np.linalg.inv(grid.affine)


def sample_volume(channels: torch.Tensor, points: torch.Tensor, *, order: int = 1) -> torch.Tensor:
    """Sample `channels` (C, X, Y, Z) at unit coordinates `points` (..., 3), giving (C, ...)."""
    values = functional.grid_sample(
        channels.permute(0, 3, 2, 1)[None],
        points.reshape(1, 1, 1, -1, 3),
        mode="bilinear" if order else "nearest",
        padding_mode="border",
        align_corners=False,
    )
    return values.reshape(len(channels), *points.shape[:-1])


def is_inside(points: torch.Tensor) -> torch.Tensor:
    """Return whether the unit coordinates `points` (..., 3) lie inside the volume."""
    x, y, z = points.abs().unbind(-1)
    return torch.maximum(torch.maximum(x, y), z) <= 1


def downsample_image(image: Nifti1Image, voxel_mm: float) -> Nifti1Image:
    """Average blocks of voxels of `image`, so that the voxel size approaches `voxel_mm`."""
    grid = Grid.from_image(image)
    factors = np.clip((voxel_mm / grid.spacing_mm + 0.4).astype(int), 1, grid.shape)
    if (factors == 1).all():
        return image
    # NIfTI arrays are in Fortran order, so the transpose is the contiguous one.
    blocks = functional.avg_pool3d(as_tensor(get_voxels(image).T)[None], factors[::-1].tolist())
    voxels = blocks[0].numpy().T
    affine = grid.affine @ from_matvec(np.diag(factors.astype(float)), (factors - 1) / 2)
    return Grid(voxels.shape, affine).make_image(voxels)


def _compute_overlap_box(source: Grid, grid: Grid, grid_to_image: np.ndarray) -> Box:
    """Return the bounding box of `source` in the voxel indices of `grid`."""
    corners = apply_affine(np.linalg.inv(grid_to_image @ grid.affine), source.compute_corners_mm())
    starts = np.clip(np.floor(corners.min(0)), 0, grid.shape).astype(int)
    stops = np.clip(np.ceil(corners.max(0)) + 1, 0, grid.shape).astype(int)
    return tuple(map(slice, starts.tolist(), stops.tolist()))
