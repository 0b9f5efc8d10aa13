"""Twelve-parameter affine registration of a skull-stripped brain, of any contrast and pose.

`ROTATION_COUNT` rotations are scored. The best `CANDIDATE_COUNT` and the header's orientation are
refined, and the best of them is optimised at 4 mm and then at 2 mm. The sample points are seeded,
so the result is deterministic on one machine.
"""

from dataclasses import dataclass
from functools import cache

import numpy as np
import torch
from nibabel import Nifti1Image
from nibabel.affines import apply_affine
from nibabel.quaternions import quat2mat

from bids_xai.preprocess.masks import build_ventricle_mask, dilate_mask
from bids_xai.preprocess.registration.correlation_ratio import (
    AFFINE,
    SIMILARITY,
    CorrelationRatio,
    Points,
)
from bids_xai.space.grid import Grid, compute_bounding_box, crop_image, get_voxels
from bids_xai.space.resample import downsample_image
from bids_xai.space.templates import load_template
from bids_xai.torch_compat import FULL_PRECISION


@dataclass(frozen=True)
class Level:
    voxel_mm: float
    sigma_mm: float
    point_count: int
    tolerance_mm: float


SEARCH = Level(voxel_mm=4, sigma_mm=5, point_count=1_000, tolerance_mm=0.5)
COARSE = Level(voxel_mm=4, sigma_mm=3, point_count=5_000, tolerance_mm=0.1)
FINE = Level(voxel_mm=2, sigma_mm=1, point_count=30_000, tolerance_mm=0.03)
ROTATION_COUNT = 600
CANDIDATE_COUNT = 12
MARGIN_MM = 16
EDGE_MM = 6
OUTLINE_WEIGHT = 0.05


@dataclass(frozen=True)
class Target:
    """Precomputed template data, shared by all registrations."""

    points: dict[Level, Points]
    centre_mm: np.ndarray
    volume_mm3: float


@cache
def build_template_target(space: str) -> Target:
    """Return the cached registration target for the template named `space`."""
    brain = downsample_image(_crop_to_brain(load_template(space).brain), FINE.voxel_mm)
    points = {}
    for level in (SEARCH, COARSE, FINE):
        image = downsample_image(brain, level.voxel_mm)
        density = (
            _compute_interior_density(image) if level == FINE else _compute_full_density(image)
        )
        points[level] = Points.from_image(
            image, density, sigma_mm=level.sigma_mm, count=level.point_count
        )
    return Target(points, *_measure_centre_and_volume(brain))


def _compute_full_density(brain: Nifti1Image) -> np.ndarray:
    """Return the brain mask plus a background margin, so that the boundary affects the cost."""
    return dilate_mask(get_voxels(brain) > 0, Grid.from_image(brain), EDGE_MM)


def _compute_interior_density(brain: Nifti1Image) -> np.ndarray:
    """Return the finest level's sampling density, which avoids the two least reliable edges.

    The brain boundary depends on the skull stripper. The ventricles enlarge with age and disease,
    and aligning them would displace the deep structures.
    """
    near_boundary = dilate_mask(get_voxels(brain) == 0, Grid.from_image(brain), EDGE_MM)
    density = np.where(near_boundary, OUTLINE_WEIGHT * _compute_full_density(brain), 1)
    return density * ~build_ventricle_mask(brain, EDGE_MM)


def register_affine(
    brain: Nifti1Image,
    target: Target,
    *,
    initial_pose: np.ndarray | None = None,
    device: str = "cpu",
) -> np.ndarray:
    """Register a skull-stripped brain to the template with 12 degrees of freedom.

    Args:
        brain: The image on the scan's uncropped grid, zero outside the brain. Points outside the
            grid are treated as missing, not as zero.
        target: The output of `build_template_target`.
        initial_pose: The initial affine. If None, all rotations are searched.
        device: The torch device that evaluates the cost.

    Returns:
        The 4 x 4 affine from template to scan coordinates in mm.
    """
    if initial_pose is None:
        initial_pose, _ = find_pose(brain, target, device=device)
    pyramid = _Pyramid(brain, target, device)
    pose = torch.tensor(initial_pose, dtype=torch.float64)[None]
    with FULL_PRECISION:
        for level in (COARSE, FINE):
            pose = pyramid.build_metric(level).refine_poses(
                pose, AFFINE, max_steps=30, tolerance_mm=level.tolerance_mm
            )
    return pose[0].numpy()


def find_pose(brain: Nifti1Image, target: Target, *, device: str) -> tuple[np.ndarray, float]:
    """Search all rotations of `brain`; return a coarse affine from `target` and its cost (0-1)."""
    pyramid = _Pyramid(brain, target, device)
    if not get_voxels(pyramid.brain).any():
        return np.eye(4), 1.0
    centre_mm, volume_mm3 = _measure_centre_and_volume(pyramid.brain)
    # Clip the scale, because a cropped field of view also reduces the brain volume.
    scale = np.clip((volume_mm3 / target.volume_mm3) ** (1 / 3), 0.85, 1.1)
    initial_poses = np.tile(np.eye(4), (ROTATION_COUNT + 1, 1, 1))
    initial_poses[:, :3, :3] = scale * _sample_rotations()
    initial_poses[:, :3, 3] = centre_mm - initial_poses[:, :3, :3] @ target.centre_mm
    with FULL_PRECISION:
        return _select_best_pose(pyramid, torch.from_numpy(initial_poses))


def _select_best_pose(pyramid: "_Pyramid", poses: torch.Tensor) -> tuple[np.ndarray, float]:
    """Refine the most promising of `poses` (B, 4, 4); return the best one and its cost."""
    metric = pyramid.build_metric(SEARCH)
    # The first pose is the header's orientation, which is always a candidate.
    poses = torch.cat(
        [poses[:1], poses[metric.compute_cost(poses).argsort(stable=True)[:CANDIDATE_COUNT]]]
    )
    poses = metric.refine_poses(poses, SIMILARITY, max_steps=10, tolerance_mm=SEARCH.tolerance_mm)
    metric = pyramid.build_metric(COARSE)
    poses = poses[metric.compute_cost(poses).argsort(stable=True)[:3]]
    poses = metric.refine_poses(poses, AFFINE, max_steps=8, tolerance_mm=SEARCH.tolerance_mm)
    cost, best_index = metric.compute_cost(poses).min(0)
    return poses[best_index].numpy(), float(cost)


class _Pyramid:
    def __init__(self, brain: Nifti1Image, target: Target, device: str) -> None:
        self.field_of_view = Grid.from_image(brain)
        self.brain = downsample_image(_crop_to_brain(brain), FINE.voxel_mm)
        self.target = target
        self.device = device

    def build_metric(self, level: Level) -> CorrelationRatio:
        brain = downsample_image(self.brain, level.voxel_mm)
        points = self.target.points[level]
        return CorrelationRatio(
            brain, self.field_of_view, points, sigma_mm=level.sigma_mm, device=self.device
        )


def _crop_to_brain(brain: Nifti1Image) -> Nifti1Image:
    margin = MARGIN_MM / Grid.from_image(brain).spacing_mm
    return crop_image(brain, compute_bounding_box(get_voxels(brain) > 0, margin=margin))


def _measure_centre_and_volume(brain: Nifti1Image) -> tuple[np.ndarray, float]:
    brain_indices = np.argwhere(get_voxels(brain) > 0)
    return apply_affine(brain.affine, brain_indices.mean(0)), len(brain_indices) * Grid.from_image(
        brain
    ).voxel_volume_mm3


@cache
def _sample_rotations() -> np.ndarray:
    """Return the identity, then uniform rotations (super-Fibonacci spiral, Alexa 2022)."""
    steps = np.arange(ROTATION_COUNT) + 0.5
    inner = np.sqrt(steps / ROTATION_COUNT)
    outer = np.sqrt(1 - steps / ROTATION_COUNT)
    alpha = 2 * np.pi * steps / np.sqrt(2)
    beta = 2 * np.pi * steps / 1.533751168755204
    quaternions = np.c_[
        inner * np.sin(alpha), inner * np.cos(alpha), outer * np.sin(beta), outer * np.cos(beta)
    ]
    return np.stack([np.eye(3), *map(quat2mat, quaternions)])
