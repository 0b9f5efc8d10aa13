"""Axis-aligned RAS volumes, sampled at positions in millimetres."""

from dataclasses import dataclass
from typing import Self

import numpy as np

SAGITTAL, CORONAL, AXIAL = range(3)


@dataclass(frozen=True, eq=False)
class Volume:
    voxels: np.ndarray
    """(X, Y, Z), along R, A and S."""
    corner_mm: np.ndarray
    """The outer corner of the first voxel."""
    spacing_mm: np.ndarray

    @classmethod
    def from_affine(cls, voxels: np.ndarray, affine: np.ndarray) -> Self:
        """Return a volume of `voxels`. `affine` must be diagonal with positive spacings."""
        spacing_mm = affine.diagonal()[:3]
        if (spacing_mm <= 0).any() or not np.allclose(affine[:3, :3], np.diag(spacing_mm)):
            raise ValueError(f"The axes of `affine` must run along R, A and S; got {affine}.")
        return cls(voxels, affine[:3, 3] - spacing_mm / 2, spacing_mm)

    @property
    def far_corner_mm(self) -> np.ndarray:
        return self.corner_mm + self.spacing_mm * self.voxels.shape

    def with_voxels(self, voxels: np.ndarray) -> "Volume":
        """Return a volume of `voxels` on this volume's grid."""
        return Volume(voxels, self.corner_mm, self.spacing_mm)

    def downsample_by_step(self, step: int) -> "Volume":
        """Return the central voxel of each block of `step` voxels per axis."""
        middle = slice(step // 2, None, step)
        return Volume(self.voxels[middle, middle, middle], self.corner_mm, self.spacing_mm * step)

    def downsample_losslessly(self) -> "Volume":
        """Return the same map on the coarsest grid of constant blocks, such as a map's patches."""
        voxels = self.voxels
        step = 0
        for axis in range(3):
            planes = np.moveaxis(voxels, axis, 0)
            edges = np.flatnonzero((planes[1:] != planes[:-1]).any(axis=(1, 2))) + 1
            if (step := int(np.gcd.reduce([step, len(planes), *edges]))) == 1:
                return self
        return self.downsample_by_step(step)

    def crop_to(self, frame: "Volume") -> "Volume":
        """Return the part of this volume that is within the bounds of `frame`."""
        low, high = (
            np.rint((corner - self.corner_mm) / self.spacing_mm).astype(int).clip(0)
            for corner in (frame.corner_mm, frame.far_corner_mm)
        )
        voxels = self.voxels[*map(slice, low, high)]
        return Volume(voxels, self.corner_mm + low * self.spacing_mm, self.spacing_mm)

    def covers(self, other: "Volume") -> bool:
        """Return whether this volume's bounds contain `other`, to within one voxel of `other`."""
        low_gaps_mm = self.corner_mm - other.corner_mm
        high_gaps_mm = other.far_corner_mm - self.far_corner_mm
        return bool((np.maximum(low_gaps_mm, high_gaps_mm) <= other.spacing_mm).all())

    def get_centres_mm(self, axis: int) -> np.ndarray:
        """Return the positions of the voxel centres along `axis`."""
        offsets = np.arange(self.voxels.shape[axis]) + 0.5
        return self.corner_mm[axis] + self.spacing_mm[axis] * offsets

    def sample_nearest(
        self, positions_mm: list[np.ndarray], *, fill_value: float = 0
    ) -> np.ndarray:
        """Return the nearest voxels on the grid of x, y and z `positions_mm`.

        Positions outside the volume get `fill_value`.
        """
        voxels = self.voxels
        # Index the axis with the fewest positions first, so that a plane needs no 3D copy.
        for axis in np.argsort([len(positions) for positions in positions_mm]):
            index = np.floor((positions_mm[axis] - self.corner_mm[axis]) / self.spacing_mm[axis])
            clipped_index = index.clip(0, voxels.shape[axis] - 1)
            voxels = voxels[(slice(None),) * axis + (clipped_index.astype(int),)]
            np.moveaxis(voxels, axis, 0)[index != clipped_index] = fill_value
        return voxels

    def resample_to(self, other: "Volume") -> np.ndarray:
        """Return the voxels resampled to the grid of `other`, by nearest neighbour."""
        return self.sample_nearest([other.get_centres_mm(axis) for axis in range(3)])

    def find_peak_mm(self) -> tuple[float, ...]:
        """Return the position of the largest magnitude; of ties, the one nearest their centroid."""
        magnitudes = abs(self.voxels)
        peak_indices = np.argwhere(magnitudes == magnitudes.max())
        index = peak_indices[
            np.square(peak_indices - peak_indices.mean(axis=0)).sum(axis=1).argmin()
        ]
        return tuple((self.corner_mm + (index + 0.5) * self.spacing_mm).tolist())

    def find_extent_mm(self, axis: int) -> tuple[float, float]:
        """Return the range of nonzero voxels along `axis`, or the full range if all are zero."""
        is_nonzero = np.asarray(self.voxels.any(axis=tuple({0, 1, 2} - {axis})))
        edge_indices = np.array([is_nonzero.argmax(), len(is_nonzero) - is_nonzero[::-1].argmax()])
        low, high = self.corner_mm[axis] + self.spacing_mm[axis] * edge_indices
        return float(low), float(high)
