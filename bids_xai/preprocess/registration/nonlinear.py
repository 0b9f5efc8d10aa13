"""Nonlinear registration of a T1w brain to the template, initialised with the affine.

This is a greedy, diffeomorphic demons algorithm (Vercauteren et al. 2009). Each update is a local
least-squares fit of less than half a voxel, composed with the current warp. The scan's local mean
and variance are matched to the template's first, so the result is insensitive to the bias field.

The full brain is registered at 8 and 4 mm, and the deep structures at 2 mm. No voxel shrinks below
half of `MIN_JACOBIAN_DETERMINANT`, so the warp has no folds and is invertible.
"""

from dataclasses import dataclass
from functools import cache

import numpy as np
import torch
from nibabel import Nifti1Image
from torch import Tensor

from bids_xai.space.fields import (
    blur_volume,
    compute_spatial_gradient,
    compute_voxel_centres,
    invert_field,
    regrid_volume,
    sample_at_points,
    unfold_field,
)
from bids_xai.space.grid import Grid, get_voxels
from bids_xai.space.resample import as_tensor, compute_unit_transform, downsample_image
from bids_xai.space.templates import load_template
from bids_xai.space.transforms import Affine
from bids_xai.space.warp import Warp
from bids_xai.torch_compat import FULL_PRECISION

Corners = tuple[tuple[int, int, int], tuple[int, int, int]]
BRAIN_BOX_MM: Corners = ((-80, -112, -80), (80, 80, 88))
DEEP_BOX_MM: Corners = ((-48, -64, -44), (48, 32, 36))
"""The hippocampi, the deep grey matter and most of the ventricles, in MNI millimetres."""


@dataclass(frozen=True)
class Level:
    box: Corners
    voxel_mm: int
    steps: int
    blur_mm: float
    """Smoothing of both images. This and the following fields are Gaussian standard deviations."""
    step_blur_mm: float
    field_blur_mm: float
    window_mm: float
    """Window for local contrast matching. Large ventricles require a wide window."""

    @property
    def grid(self) -> Grid:
        low, high = self.box
        return Grid.from_bounds(
            low, high, tuple((np.subtract(high, low) // self.voxel_mm).tolist())
        )


FULL_BRAIN_LEVELS = (
    Level(BRAIN_BOX_MM, 8, steps=25, blur_mm=3, step_blur_mm=8, field_blur_mm=3, window_mm=12),
    Level(BRAIN_BOX_MM, 4, steps=15, blur_mm=1.5, step_blur_mm=5, field_blur_mm=1.6, window_mm=3),
)
DEEP_LEVEL = Level(
    DEEP_BOX_MM, 2, steps=22, blur_mm=0, step_blur_mm=3, field_blur_mm=0.85, window_mm=3
)
FIELD_GRID = Grid.from_bounds(*BRAIN_BOX_MM, (80, 96, 84))
TEMPLATE_BLUR_MM = 0.6
WHITE_PERCENTILE = 88
MATCH_INTERVAL = 5
MIN_VARIANCE = 0.002
"""Regularises contrast matching in homogeneous regions. White matter intensity is 1."""
OUTLIER_SCALE = 0.3
MIN_STIFFNESS = 1e-4
MOMENTUM = 0.5
MAX_STEP_VOXELS = 0.5
TAPER_MM = 6
MIN_JACOBIAN_DETERMINANT = 0.05
"""The minimum fraction of its volume that a voxel retains."""


@dataclass(frozen=True)
class _Target:
    """The template at one level."""

    points: Tensor
    brain: Tensor
    gradients: Tensor
    taper: Tensor
    """Zero at the box boundary, so that the warp is continuous across it."""


def register_nonlinear(
    brain: Nifti1Image, affine: Affine, space: str, *, device: str = "cpu"
) -> Warp:
    """Estimate the nonlinear warp between a scan and the template.

    Args:
        brain: The skull-stripped image on its native grid, with white matter at 1.
        affine: The scan's affine registration.
        space: The template name.
        device: The torch device to compute on.

    Returns:
        The warp, with its forward and inverse displacement fields on FIELD_GRID, on the CPU.
    """
    with FULL_PRECISION:  # TF32 would round a coordinate by up to 0.06 mm.
        field = _fit_levels(brain, affine, space, device)
        inverse = invert_field(field, FIELD_GRID)
    return Warp(affine, FIELD_GRID, field.cpu(), inverse.cpu())


def _fit_levels(brain: Nifti1Image, affine: Affine, space: str, device: str) -> Tensor:
    """Return the forward displacement field on FIELD_GRID, fitted from coarse to fine."""
    grid = FULL_BRAIN_LEVELS[0].grid
    field = torch.zeros(3, *grid.shape, device=device)
    for level in FULL_BRAIN_LEVELS:
        field = _fit_field(
            brain,
            affine,
            _build_target(space, level, device),
            level,
            regrid_volume(field, grid, level.grid),
        )
        grid = level.grid
    field = regrid_volume(field, grid, FIELD_GRID)
    corners = (np.subtract(DEEP_BOX_MM, BRAIN_BOX_MM[0]) // DEEP_LEVEL.voxel_mm).tolist()
    deep_field = field[:, *map(slice, *corners)]
    deep_target = _build_target(space, DEEP_LEVEL, device)
    deep_field.copy_(_fit_field(brain, affine, deep_target, DEEP_LEVEL, deep_field.contiguous()))
    return unfold_field(field, FIELD_GRID, MIN_JACOBIAN_DETERMINANT / 2)


def _fit_field(
    brain: Nifti1Image, affine: Affine, target: _Target, level: Level, initial_field: Tensor
) -> Tensor:
    voxel_mm = level.voxel_mm
    coarse = downsample_image(brain, level.voxel_mm)
    volume = _blur_image(coarse, level.blur_mm, initial_field.device)
    to_scan = _get_unit_coordinates(coarse) @ affine.template_to_scan
    to_level = compute_unit_transform(level.grid)
    field = initial_field
    velocity = torch.zeros_like(initial_field)
    # The deep level smooths only its increment, to preserve the warp at the box boundary.
    fixed_field = initial_field if level.box == DEEP_BOX_MM else torch.zeros_like(initial_field)
    for step in range(level.steps):
        warped = sample_at_points(volume, to_scan, target.points + field)[0]
        if step % MATCH_INTERVAL == 0:
            gain, offset = _match_local_contrast(warped, target.brain, level.window_mm / voxel_mm)
        update = _compute_demons_update(
            gain * warped + offset, target, level.step_blur_mm / voxel_mm
        )
        velocity = update.add_(velocity, alpha=MOMENTUM)
        step_scale = (1 + velocity.square().sum(dim=0) / MAX_STEP_VOXELS**2).rsqrt_()
        displacement = velocity * (step_scale * target.taper * voxel_mm)
        field = displacement + sample_at_points(field, to_level, target.points + displacement)
        field = fixed_field + blur_volume(field - fixed_field, level.field_blur_mm / voxel_mm)
    return unfold_field(field, level.grid, MIN_JACOBIAN_DETERMINANT)


def _match_local_contrast(warped: Tensor, template: Tensor, sigma: float) -> tuple[Tensor, Tensor]:
    """Return the gain and offset that match the local mean and variance of `template`."""
    images = torch.stack([warped, template])
    means = blur_volume(images, sigma)
    variances = (blur_volume(images.square(), sigma) - means.square()).clamp_(min=0) + MIN_VARIANCE
    gain = (variances[1] / variances[0]).sqrt_()
    return gain, means[1] - gain * means[0]


def _compute_demons_update(warped: Tensor, target: _Target, sigma: float) -> Tensor:
    """Return the update in voxels. Outliers, e.g. tissue absent from the template, weigh less."""
    difference = target.brain - warped
    gradients = compute_spatial_gradient(warped).add_(target.gradients).mul_(0.5)
    squared_difference = difference.square()
    weight = (1 + squared_difference / OUTLIER_SCALE**2).reciprocal_()
    stiffness = (gradients.square().sum(dim=0) + squared_difference) * weight
    force = blur_volume(gradients.mul_(difference * weight), sigma)
    return force.div_(blur_volume(stiffness, sigma) + MIN_STIFFNESS)


def _blur_image(image: Nifti1Image, sigma_mm: float, device: str | torch.device) -> Tensor:
    volume = as_tensor(get_voxels(image)).to(device).contiguous()[None]
    return blur_volume(volume, sigma_mm / Grid.from_image(image).spacing_mm) if sigma_mm else volume


def _get_unit_coordinates(image: Nifti1Image) -> np.ndarray:
    return compute_unit_transform(Grid.from_image(image))


@cache
def _build_target(space: str, level: Level, device: str) -> _Target:
    template = load_template(space).brain
    points = compute_voxel_centres(level.grid, device)
    subsampled = get_voxels(template)[::3, ::3, ::3]
    volume = _blur_image(template, float(np.hypot(level.blur_mm, TEMPLATE_BLUR_MM)), device)
    brain = sample_at_points(volume, _get_unit_coordinates(template), points)[0]
    brain /= float(np.percentile(subsampled[subsampled > 0], WHITE_PERCENTILE))
    low, high = (torch.tensor(corner, device=device).view(3, 1, 1, 1) for corner in level.box)
    depth_mm = torch.minimum(points - low, high - points) - level.voxel_mm / 2
    return _Target(
        points,
        brain,
        compute_spatial_gradient(brain),
        (depth_mm / TAPER_MM).clamp(0, 1).prod(dim=0),
    )
