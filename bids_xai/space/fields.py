"""Displacement fields: (3, X, Y, Z) tensors of RAS millimetres, on axis-aligned grids.

Each function computes on the device of its tensor arguments.
"""

from functools import lru_cache

import numpy as np
import torch
from torch import Tensor

from bids_xai.space.grid import Grid
from bids_xai.space.matrices import (
    build_gaussian_matrix,
)
from bids_xai.space.resample import compute_unit_transform, sample_volume

INVERSE_TOLERANCE_MM = 0.04
MAX_NEWTON_STEPS = 25
MAX_NEWTON_STEP_MM = 2.0
MAX_UNFOLDING_ITERATIONS = 200


def compute_voxel_centres(grid: Grid, device: str | torch.device = "cpu") -> Tensor:
    """Return the coordinates (3, X, Y, Z) in mm of the voxel centres of `grid`, on `device`."""
    axes = [axis.to(device, non_blocking=True) for axis in _compute_axis_coordinates(grid)]
    return torch.stack(torch.meshgrid(*axes, indexing="ij"))


def _compute_axis_coordinates(grid: Grid) -> list[Tensor]:
    starts = grid.affine[:3, 3].tolist()
    steps = grid.spacing_mm.tolist()
    return [
        start + step * torch.arange(length)
        for start, step, length in zip(starts, steps, grid.shape, strict=True)
    ]


def sample_at_points(
    volume: Tensor, to_unit: np.ndarray, points: Tensor, *, order: int = 1
) -> Tensor:
    """Sample `volume` (C, X, Y, Z) at `points` (3, ...), which `to_unit` maps to [-1, 1]."""
    matrix = torch.from_numpy(to_unit).float().to(points.device, non_blocking=True)
    unit = torch.addmm(matrix[:3, 3], points.flatten(1).T, matrix[:3, :3].T)
    return sample_volume(volume, unit, order=order).view(-1, *points.shape[1:])


def _multiply_along_axes(volume: Tensor, x: Tensor, y: Tensor, z: Tensor) -> Tensor:
    """Multiply `volume` by one matrix per axis: several times faster than a convolution."""
    volume = y @ (volume @ z.T)
    return (x @ volume.flatten(-2)).unflatten(-1, volume.shape[-2:])


def regrid_volume(volume: Tensor, source: Grid, grid: Grid) -> Tensor:
    """Resample `volume` trilinearly from `source` to `grid`, replicating the source's edge."""
    matrices = []
    for source_coordinates, target_coordinates, step in zip(
        _compute_axis_coordinates(source),
        _compute_axis_coordinates(grid),
        source.spacing_mm,
        strict=True,
    ):
        distances = (
            target_coordinates.clamp(source_coordinates[0], source_coordinates[-1])[:, None]
            - source_coordinates
        ).abs() / step
        matrices.append((1 - distances).clamp(min=0).to(volume.device, non_blocking=True))
    return _multiply_along_axes(volume, *matrices)


def blur_volume(volume: Tensor, sigma: float | np.ndarray) -> Tensor:
    """Smooth the last three axes of `volume` with a Gaussian of `sigma` voxels."""
    sigmas = np.broadcast_to(sigma, 3).tolist()
    matrices = map(_get_gaussian_matrix, volume.shape[-3:], sigmas, [volume.device] * 3)
    return _multiply_along_axes(volume, *matrices)


@lru_cache(maxsize=64)
def _get_gaussian_matrix(axis_length: int, sigma: float, device: torch.device) -> Tensor:
    positions = torch.arange(axis_length)
    matrix = build_gaussian_matrix(positions, positions, max(sigma, 1e-3), min_weight=1e-4)
    return matrix.to(device, non_blocking=True)


def compute_spatial_gradient(volume: Tensor) -> Tensor:
    """Return central differences (3, ...) along the last three axes of `volume`; 0 at the edges."""
    derivatives = volume.new_zeros(3, *volume.shape)
    for derivative, axis in zip(derivatives, (-3, -2, -1), strict=True):
        interior_length = volume.shape[axis] - 2
        after = volume.narrow(axis, 2, interior_length)
        before = volume.narrow(axis, 0, interior_length)
        torch.sub(after, before, out=derivative.narrow(axis, 1, interior_length))
    return derivatives.mul_(0.5)


def compute_jacobian(field: Tensor, grid: Grid) -> Tensor:
    """Return the Jacobian (3, 3, X, Y, Z) of x + `field`(x). `grid` must be isotropic."""
    derivatives = compute_spatial_gradient(field).div_(grid.spacing_mm[0])
    derivatives.diagonal().add_(1)
    return derivatives


def compute_determinant(matrices: Tensor) -> Tensor:
    """Return the determinants of `matrices` (3, 3, ...): for a Jacobian, the volume ratios."""
    return (matrices[0] * _compute_cross_product(matrices[1], matrices[2])).sum(dim=0)


def _compute_cross_product(a: Tensor, b: Tensor) -> Tensor:
    """Return the cross product along the first axis, for which `torch.cross` is slow."""
    return torch.stack([a[i - 2] * b[i - 1] - a[i - 1] * b[i - 2] for i in range(3)])


def unfold_field(field: Tensor, grid: Grid, min_determinant: float) -> Tensor:
    """Smooth `field` on `grid` wherever its Jacobian determinant is below `min_determinant`."""
    for _ in range(MAX_UNFOLDING_ITERATIONS):
        if not (
            is_compressed := compute_determinant(compute_jacobian(field, grid)) < min_determinant
        ).any():
            return field
        field = field.lerp(
            blur_volume(field, 0.8), (12 * blur_volume(is_compressed.float(), 1.0)).clamp(max=1)
        )
    raise ValueError(
        f"the warp's Jacobian determinant is still below {min_determinant} after "
        f"{MAX_UNFOLDING_ITERATIONS} smoothing iterations"
    )


def invert_field(field: Tensor, grid: Grid) -> Tensor:
    """Return the inverse of `field` on `grid`, by coarse-to-fine Newton iteration."""
    targets = compute_voxel_centres(grid, field.device)
    to_unit = compute_unit_transform(grid)
    inverse = -field
    if min(grid.shape) > 32:
        corners = grid.compute_corners_mm()
        coarse = Grid.from_bounds(corners.min(0), corners.max(0), tuple(n // 2 for n in grid.shape))
        inverse = regrid_volume(
            invert_field(regrid_volume(field, grid, coarse), coarse), coarse, grid
        )
    targets, solutions = targets.flatten(1), (targets + inverse).flatten(1)
    derivatives = compute_jacobian(field, grid).flatten(0, 1)
    active = torch.arange(solutions.shape[1], device=field.device)
    points = solutions
    active_targets = targets
    for step in range(MAX_NEWTON_STEPS):
        residuals = active_targets - points - sample_at_points(field, to_unit, points)
        unconverged = (residuals.square().sum(dim=0) > INVERSE_TOLERANCE_MM**2).nonzero()[:, 0]
        if not len(active := active[unconverged]):
            break
        points = points[:, unconverged]
        active_targets = active_targets[:, unconverged]
        residuals = residuals[:, unconverged]
        # Cramer's rule. Later steps are damped to prevent oscillation.
        a, b, c = sample_at_points(derivatives, to_unit, points, order=0).view(3, 3, -1)
        rows = torch.stack(
            [
                _compute_cross_product(b, c),
                _compute_cross_product(c, a),
                _compute_cross_product(a, b),
            ]
        )
        updates = (rows * residuals).sum(dim=1) / (a * rows[0]).sum(dim=0).clamp(min=1e-3)
        updates /= (updates.square().sum(dim=0).sqrt() / MAX_NEWTON_STEP_MM).clamp(min=1)
        solutions[:, active] = points = points + updates / (1 + step / 8)
    return (solutions - targets).view_as(field)
