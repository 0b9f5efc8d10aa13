"""Batched sampling of the volumes of a series, with one transform per volume."""

from dataclasses import dataclass

import numpy as np
import torch
from nibabel.affines import apply_affine
from scipy import ndimage
from torch import Tensor
from torch.nn import functional

from bids_xai.space.grid import Grid
from bids_xai.space.matrices import (
    build_gaussian_matrix,
)
from bids_xai.space.resample import as_tensor, compute_unit_transform, is_inside, sample_volume

# Minimum weight per volume, so that the mean is defined outside every field of view.
MIN_WEIGHT = 1e-3


@dataclass(frozen=True)
class Level:
    sigma_mm: float
    point_count: int


class SmoothedSeries:
    """Smoothed volumes (V, X, Y, Z), their gradients, and sample points in and near `region`."""

    def __init__(
        self, volumes: np.ndarray, grid: Grid, region: np.ndarray, level: Level, device: str
    ) -> None:
        def to_tensor(array: np.ndarray) -> Tensor:
            return torch.tensor(array, dtype=torch.float32, device=device)

        shape = np.array(grid.shape)
        sigmas = level.sigma_mm / grid.spacing_mm
        candidate_voxels = np.argwhere(ndimage.maximum_filter(region, 2 * np.ceil(2 * sigmas) + 1))
        rng = np.random.default_rng(0)
        voxels = candidate_voxels[np.sort(rng.choice(len(candidate_voxels), level.point_count))]
        # Jitter the points: at voxel centres, interpolation would blur an unmoved volume least.
        positions = apply_affine(grid.affine, voxels + rng.uniform(-0.5, 0.5, voxels.shape))
        self.points = functional.pad(to_tensor(positions), (0, 1), value=1)
        independent_count = (
            len(candidate_voxels) * grid.voxel_volume_mm3 / (4 * np.pi * level.sigma_mm**2) ** 1.5
        )
        self.redundancy = max(1, level.point_count / independent_count)
        """The number of points per independent sample of the smoothed noise."""

        coarse_shape = np.ceil(shape / np.maximum(1, 1.25 * sigmas)).astype(int).clip(2)
        x, y, z = (
            to_tensor(_build_downsampling_matrix(*axis))
            for axis in zip(shape, coarse_shape, sigmas, strict=True)
        )
        smoothed = y @ (as_tensor(volumes).to(device).permute(0, 3, 2, 1) @ x.T)
        smoothed = (z @ smoothed.flatten(2)).unflatten(2, smoothed.shape[2:]).permute(0, 3, 2, 1)
        smoothed /= smoothed.abs().mean().clamp(min=1e-20)
        gradients = torch.gradient(smoothed, spacing=(2 / coarse_shape).tolist(), dim=(1, 2, 3))
        self.fields = torch.stack([smoothed, *gradients], dim=1)
        self.to_unit = to_tensor(compute_unit_transform(grid)[:3])
        self.margin = to_tensor(2 * np.maximum(sigmas, 1) / shape)

    def create_identity_transforms(self) -> Tensor:
        return torch.eye(4, device=self.points.device).repeat(len(self.fields), 1, 1)

    def sample_volumes(self, transforms: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """Return values (V, N), gradients (V, N, 3) and coverage in [0, 1] under `transforms`."""
        matrices = self.to_unit @ transforms
        coordinates = self.points @ matrices.mT
        grid = coordinates.flip(-1)[:, None, None]
        fields = functional.grid_sample(self.fields, grid, "bilinear", "border", False)[:, :, 0, 0]
        # Down-weight points near the volume boundary, where the smoothing kernel is truncated.
        coverage = ((1 - coordinates.abs()) / self.margin - 1).amin(dim=-1).clamp(0, 1)
        return fields[:, 0], fields[:, 1:].mT @ matrices[..., :3], coverage


def compute_aligned_mean(volumes: np.ndarray, grid: Grid, transforms: np.ndarray) -> np.ndarray:
    """Average `volumes` on `grid` under `transforms`, ignoring out-of-bounds samples."""
    # The first axis varies fastest, matching the memory order of a NIfTI array.
    voxels = torch.cartesian_prod(*(torch.arange(float(size)) for size in grid.shape[::-1])).flip(1)
    total, weights = torch.zeros(2, len(voxels))
    for volume, transform in zip(volumes, transforms, strict=True):
        matrix = as_tensor(compute_unit_transform(grid) @ transform @ grid.affine)
        coordinates = torch.addmm(matrix[:3, 3], voxels, matrix[:3, :3].T)
        weight = is_inside(coordinates) + MIN_WEIGHT
        total += weight * sample_volume(as_tensor(volume)[None], coordinates)[0]
        weights += weight
    return (total / weights).reshape(grid.shape[::-1]).numpy().T


def _build_downsampling_matrix(size: int, coarse_size: int, sigma: float) -> np.ndarray:
    """Return the (coarse_size, size) matrix that smooths and subsamples one axis."""
    centres = (np.arange(coarse_size) + 0.5) * size / coarse_size - 0.5
    return build_gaussian_matrix(centres, np.arange(size), sigma, min_weight=1e-6)
