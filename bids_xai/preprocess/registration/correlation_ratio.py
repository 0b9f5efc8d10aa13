"""The correlation ratio (Roche et al. 1998) at sampled points, with Gauss-Newton optimisation.

The cost is the fraction of the scan's variance that the target intensity does not explain. It is a
sum of squares, so a step requires only the image gradient and one 12 x 12 solve. All methods take a
batch of poses (B, 4, 4), each from target to scan coordinates in mm.

The work for each point runs on the metric's device. Poses, costs and the solve stay on the CPU,
where such small matrices are faster, so a step transfers two 13 x 13 matrices for each pose.
"""

from dataclasses import dataclass
from typing import Self

import numpy as np
import torch
from nibabel import Nifti1Image
from nibabel.affines import apply_affine
from scipy import ndimage
from torch import Tensor

from bids_xai.space.grid import Grid, get_voxels
from bids_xai.space.matrices import (
    TRANSLATIONS,
    UNIFORM_SCALING,
    build_generators,
    make_rotations,
)
from bids_xai.space.resample import as_tensor, compute_unit_transform, is_inside, sample_volume

BIN_COUNT = 32
MIN_OVERLAP = 0.25
MAX_STEP_MM = 8.0
EPSILON = 1e-12

AFFINE = build_generators(
    [{(row, column): 1} for row in range(3) for column in range(4)], torch.float64
)
"""Generators (K, 4, 4) of the permitted pose updates."""
SIMILARITY = build_generators(
    [*TRANSLATIONS, *make_rotations((0, 1), (0, 2), (1, 2)), UNIFORM_SCALING], torch.float64
)


def _smooth_image(image: Nifti1Image, sigma_mm: float) -> np.ndarray:
    sigmas = sigma_mm / Grid.from_image(image).spacing_mm
    return ndimage.gaussian_filter(
        get_voxels(image), sigmas, output="f4", mode="nearest", truncate=3
    )


def _sum_by_bin(values: Tensor, bins: Tensor) -> Tensor:
    """Return the sums (B, BIN_COUNT, C) of `values` (B, N, C) over the points of each bin."""
    if values.is_cpu:
        sums = values.new_zeros(len(values), BIN_COUNT, values.shape[-1])
        return sums.index_add_(1, bins, values)
    # On CUDA, `index_add_` uses atomic additions, whose order changes from run to run.
    membership = torch.arange(BIN_COUNT, device=bins.device)[:, None] == bins
    return membership.float() @ values


@dataclass(frozen=True)
class Points:
    """A fixed random sample of the target."""

    positions_mm: Tensor
    """(N, 4), homogeneous."""
    bins: Tensor
    """(N,): the bin index of the target intensity at each point."""

    @classmethod
    def from_image(
        cls, brain: Nifti1Image, density: np.ndarray, *, sigma_mm: float, count: int
    ) -> Self:
        """Sample `count` points of `brain`, smoothed by `sigma_mm`, in proportion to `density`."""
        grid = Grid.from_image(brain)
        rng = np.random.default_rng(0)
        cumulative = density.cumsum(dtype=float)
        draws = (np.arange(count) + rng.random(count)) * cumulative[-1] / count
        voxel_indices = np.transpose(np.unravel_index(cumulative.searchsorted(draws), grid.shape))
        # Jitter the points: at voxel centres, interpolation would favour coinciding grids.
        positions = voxel_indices + rng.uniform(-0.5, 0.5, voxel_indices.shape)
        values = ndimage.map_coordinates(_smooth_image(brain, sigma_mm), positions.T, order=1)
        bins = np.clip(values / np.percentile(values, 99.8) * BIN_COUNT, 0, BIN_COUNT - 1).astype(
            int
        )
        positions_mm = np.c_[apply_affine(grid.affine, positions), np.ones(count)]
        return cls(torch.from_numpy(positions_mm).float(), torch.from_numpy(bins))


class CorrelationRatio:
    """The cost of a smoothed scan at the target's points; ignores those outside `field_of_view`."""

    def __init__(
        self,
        brain: Nifti1Image,
        field_of_view: Grid,
        points: Points,
        *,
        sigma_mm: float,
        device: str,
    ) -> None:
        voxels = _smooth_image(brain, sigma_mm)
        voxels /= max(voxels.max(), EPSILON)
        # Channels last: a point's value and gradient share a cache line.
        channels = as_tensor(np.stack([voxels, *np.gradient(voxels)], -1))
        self.volume = channels.to(device).permute(3, 0, 1, 2)
        self.to_voxels = torch.from_numpy(np.linalg.inv(brain.affine)[:3, :3])
        self.to_volume = torch.from_numpy(compute_unit_transform(Grid.from_image(brain))[:3])
        self.to_view = torch.from_numpy(compute_unit_transform(field_of_view)[:3])
        self.points = points
        self.positions_mm = points.positions_mm.to(device)
        self.bins = points.bins.to(device)

    def compute_cost(self, poses: Tensor) -> Tensor:
        """Return the cost (B,) of `poses`: the unexplained fraction of variance, from 0 to 1."""
        values, weights = self._sample_channels(self.volume[:1], poses)
        within, total = (
            deviations.square().sum((1, 2))
            for deviations in self._compute_deviations(values, weights)
        )
        is_valid = (weights.mean((1, 2)) > MIN_OVERLAP) & (total > 1e-6)
        return torch.where(is_valid, within / total, 1).cpu()

    def refine_poses(
        self, poses: Tensor, directions: Tensor, *, max_steps: int, tolerance_mm: float
    ) -> Tensor:
        """Optimise `poses` along `directions` for `max_steps`, or until within `tolerance_mm`."""
        positions = self.points.positions_mm.double()
        moments = positions.T @ positions / len(positions)
        for _ in range(max_steps):
            update = self._solve_gauss_newton_step(poses, directions)
            displacement_mm = ((update @ moments) * update).sum((1, 2), keepdim=True).sqrt()
            poses = poses @ torch.matrix_exp(update / (displacement_mm / MAX_STEP_MM).clamp(min=1))
            if displacement_mm.max() < tolerance_mm:
                break
        return poses

    def _solve_gauss_newton_step(self, poses: Tensor, directions: Tensor) -> Tensor:
        """Return the update (B, 4, 4), in target space, that minimises the linearised cost."""
        sampled, weights = self._sample_channels(self.volume, poses)
        gradients = sampled[..., 1:] @ self._to_device(self.to_voxels @ poses[:, :3, :3])
        derivatives = (gradients[..., None] * self.positions_mm[:, None]).flatten(2)
        columns = torch.cat([sampled[..., :1], derivatives], -1)
        scatter_matrices = [
            deviations.mT @ deviations for deviations in self._compute_deviations(columns, weights)
        ]
        within, total = torch.stack(scatter_matrices).cpu().double()
        # The residual is the within-bin deviation over the total one; both depend on the pose.
        variance_gradient = total[:, :1, 1:] / (total[:, :1, :1] + EPSILON)
        basis = directions[:, :3].flatten(1).T
        jacobian = torch.cat([-variance_gradient @ basis, basis.expand(len(poses), -1, -1)], 1)
        normal_matrix = jacobian.mT @ within @ jacobian
        normal_matrix += torch.diag_embed(1e-4 * normal_matrix.diagonal(0, 1, 2) + EPSILON)
        coefficients = torch.linalg.solve(normal_matrix, -jacobian.mT @ within[:, :, :1])
        return torch.tensordot(coefficients[..., 0], directions, 1)

    def _to_device(self, matrices: Tensor) -> Tensor:
        return matrices.float().to(self.volume.device, non_blocking=True)

    def _sample_channels(self, channels: Tensor, poses: Tensor) -> tuple[Tensor, Tensor]:
        """Return values (B, N, C), and weights (B, N, 1) that are 0 outside the field of view."""
        positions = self.positions_mm
        values = sample_volume(channels, positions @ self._to_device(self.to_volume @ poses).mT)
        in_field_of_view = is_inside(positions @ self._to_device(self.to_view @ poses).mT)
        return values.permute(1, 2, 0), in_field_of_view[..., None].float()

    def _compute_deviations(self, columns: Tensor, weights: Tensor) -> tuple[Tensor, Tensor]:
        """Return `columns` (B, N, C) minus their bin means, and minus their overall mean."""
        bins = self.bins
        sums = _sum_by_bin(torch.cat([columns * weights, weights], -1), bins)
        bin_means, mean = (
            totals[..., :-1] / totals[..., -1:].clamp(min=1) for totals in (sums, sums.sum(1, True))
        )
        return (columns - bin_means.index_select(1, bins)) * weights, (columns - mean) * weights
