"""Voxel grids and bounding boxes."""

from dataclasses import dataclass
from itertools import product
from typing import Self

import numpy as np
from nibabel import Nifti1Image
from nibabel.affines import apply_affine, from_matvec, voxel_sizes
from numpy.typing import ArrayLike

Box = tuple[slice, ...]


@dataclass(frozen=True, eq=False)
class Grid:
    shape: tuple[int, ...]
    affine: np.ndarray
    """The 4 x 4 matrix from voxel indices to RAS millimetres."""

    @classmethod
    def from_image(cls, image: Nifti1Image) -> Self:
        """Return the grid of the first three axes of `image`."""
        return cls(tuple(image.shape[:3]), image.affine)

    @classmethod
    def from_bounds(cls, low_mm: ArrayLike, high_mm: ArrayLike, shape: tuple[int, ...]) -> Self:
        """Return the RAS grid of `shape` whose voxels fill the box from `low_mm` to `high_mm`."""
        spacing_mm = (np.asarray(high_mm) - np.asarray(low_mm)) / shape
        return cls(shape, from_matvec(np.diag(spacing_mm), np.add(low_mm, spacing_mm / 2)))

    @property
    def spacing_mm(self) -> np.ndarray:
        return voxel_sizes(self.affine)

    @property
    def voxel_volume_mm3(self) -> float:
        return abs(float(np.linalg.det(self.affine)))

    def compute_corners_mm(self) -> np.ndarray:
        """Return the coordinates (8, 3) of the grid's outer corners."""
        return apply_affine(self.affine, list(product(*[(-0.5, n - 0.5) for n in self.shape])))

    def crop_to_box(self, box: Box) -> "Grid":
        """Return the subgrid that the voxel slices `box` select."""
        shift = from_matvec(np.eye(3), [axis_slice.start for axis_slice in box])
        return Grid(
            tuple(axis_slice.stop - axis_slice.start for axis_slice in box), self.affine @ shift
        )

    def make_image(self, voxels: np.ndarray) -> Nifti1Image:
        """Return `voxels` as an image on this grid. A boolean array is stored as uint8."""
        if voxels.dtype == bool:
            voxels = voxels.view(np.uint8)
        image = Nifti1Image(voxels, self.affine, dtype=voxels.dtype)
        image.header.set_xyzt_units("mm")
        return image


def get_voxels(image: Nifti1Image) -> np.ndarray:
    """Return the array of `image` in its own dtype, without a copy if it is in memory."""
    return np.asanyarray(image.dataobj)


def compute_bounding_box(mask: np.ndarray, *, margin: ArrayLike = 0) -> Box:
    """Return the bounding box of `mask` plus `margin` voxels; the full array if `mask` is empty."""
    box = []
    for axis, axis_margin in enumerate(np.broadcast_to(np.ceil(np.asarray(margin)).astype(int), 3)):
        is_occupied = np.asarray(mask.any(axis=tuple({0, 1, 2} - {axis})))
        start = is_occupied.argmax()
        stop = len(is_occupied) - is_occupied[::-1].argmax()
        box.append(
            slice(int(max(start - axis_margin, 0)), int(min(stop + axis_margin, len(is_occupied))))
        )
    return tuple(box)


def crop_image(image: Nifti1Image, box: Box) -> Nifti1Image:
    """Return the voxels of `image` in `box`, at unchanged world coordinates."""
    return Grid.from_image(image).crop_to_box(box).make_image(get_voxels(image)[box])
