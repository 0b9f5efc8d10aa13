"""Head motion and eddy current estimation: one affine per volume of a diffusion series.

Fluid around the brain is bright at b=0 and dark in weighted volumes. Intensity-based registration
to b=0 would therefore enlarge a weighted volume and shift it upwards by millimetres. Instead, each
volume is registered to the other volumes of its shell, and only the shell mean is registered to
b=0: rigidly, by the orientation of the image gradients.
"""

import numpy as np
import torch
from nibabel.affines import apply_affine, from_matvec
from scipy.spatial.transform import Rotation
from torch import Tensor
from torch.nn import functional

from bids_xai.preprocess.dwi.gradients import extract_rotation
from bids_xai.preprocess.dwi.protocol import find_shells
from bids_xai.preprocess.dwi.series import MIN_WEIGHT, Level, SmoothedSeries, compute_aligned_mean
from bids_xai.space.grid import Grid, compute_bounding_box
from bids_xai.space.matrices import (
    SCALINGS,
    SHEARS,
    TRANSLATIONS,
    build_generators,
    make_rotations,
)

RIGID_DOF = 6
AFFINE_DOF = 12
SHELL_LEVELS = Level(sigma_mm=5, point_count=3_000), Level(sigma_mm=2, point_count=12_000)
EDGE_LEVELS = Level(6, 4_000), Level(3, 10_000), Level(1, 50_000)
MARGIN_MM = 25
MAX_STEPS = 25
TOLERANCE_MM = 0.02
RADIUS_MM = 60
"""Rotations, scales and shears are parameterised by the displacement at this radius."""
STRAIN_PRIOR_MM = 0.02 * RADIUS_MM
"""Prior standard deviation of scales and shears. Regularises volumes with low SNR."""
COLUMNS = (
    *(f"trans_{axis}_mm" for axis in "xyz"),
    *(f"rot_{axis}_degrees" for axis in "xyz"),
    "displacement_mm",
)


def estimate_motion(
    series: np.ndarray, grid: Grid, bvals: np.ndarray, region: np.ndarray, *, device: str
) -> np.ndarray:
    """Estimate the affine of each volume relative to the first b=0 volume.

    Args:
        series: The intensities, with shape (volumes, X, Y, Z).
        grid: The grid of the volumes.
        bvals: One b-value per volume; exactly 0 for unweighted volumes, NaN to skip a volume.
        region: An approximate brain mask.
        device: The torch device.

    Returns:
        Matrices (volumes, 4, 4) from the first b=0 volume's coordinates in mm to each volume's.
    """
    centre = from_matvec(np.eye(3), apply_affine(grid.affine, np.argwhere(region).mean(axis=0)))
    box = compute_bounding_box(region, margin=MARGIN_MM / grid.spacing_mm)
    grid = Grid(grid.shape, np.linalg.inv(centre) @ grid.affine).crop_to_box(box)
    region = region[box]
    motion = np.tile(np.eye(4), (len(series), 1, 1))
    reference = None
    shells = [np.flatnonzero(bvals == 0), *find_shells(bvals)]
    for shell_index, shell in enumerate(shells):
        volumes = series[:, box[0], box[1], box[2]][shell]
        coarse, fine = (
            SmoothedSeries(volumes, grid, region, level, device) for level in SHELL_LEVELS
        )
        shell_transforms = _register_to_shell_mean(
            fine, _register_to_median_volume(coarse), AFFINE_DOF if shell_index else RIGID_DOF
        )
        motion[shell] = shell_transforms.cpu().numpy()
        if reference is None:
            motion[shell] @= np.linalg.inv(motion[shell[0]])
        else:
            mean = compute_aligned_mean(volumes, grid, motion[shell])
            motion[shell] @= _align_edges(mean, reference, grid, region, device)
        # Higher shells are more similar to the lowest shell than to b=0.
        if shell_index < min(2, len(shells) - 1):
            reference = compute_aligned_mean(volumes, grid, motion[shell])
    return centre @ motion @ np.linalg.inv(centre)


def describe_motion(motion: np.ndarray, brain_mm: np.ndarray) -> list[dict[str, float]]:
    """Return one row of COLUMNS per `motion` matrix, averaged over the points `brain_mm` (N, 3)."""
    rows = []
    for transform in motion:
        displacements = apply_affine(transform, brain_mm) - brain_mm
        rotation_degrees = Rotation.from_matrix(extract_rotation(transform)).as_rotvec(degrees=True)
        values = np.r_[
            displacements.mean(axis=0),
            rotation_degrees,
            np.linalg.norm(displacements, axis=1).mean(),
        ]
        rows.append(dict(zip(COLUMNS, values.round(3).tolist(), strict=True)))
    return rows


def _register_to_median_volume(series: SmoothedSeries) -> Tensor:
    """Register rigidly to the volume nearest the median; an unaligned mean may be ghosted."""
    transforms = series.create_identity_transforms()
    values, _, coverage = series.sample_volumes(transforms)
    reference_index = (values - values.median(dim=0).values).abs().sum(dim=1).argmin()
    target = values[reference_index].expand_as(values)
    target_coverage = coverage[reference_index]
    for _ in range(MAX_STEPS):
        values, gradients, coverage = series.sample_volumes(transforms)
        system = _build_normal_equations(
            series, values, gradients, target, coverage * target_coverage
        )
        steps = _solve_gauss_newton_step(system, series, transforms, RIGID_DOF)
        transforms = transforms @ _convert_to_matrices(steps)
        if steps.abs().max() < TOLERANCE_MM:
            break
    return transforms


def _register_to_shell_mean(series: SmoothedSeries, transforms: Tensor, dof: int) -> Tensor:
    """Register each volume to the mean of all other volumes, with `dof` degrees of freedom."""
    volume_count = len(transforms)
    for _ in range(MAX_STEPS if volume_count > 1 else 0):
        values, gradients, coverage = series.sample_volumes(transforms)
        mean_weights = coverage + MIN_WEIGHT
        leave_one_out_mean = ((values * mean_weights).sum(dim=0) - values * mean_weights) / (
            mean_weights.sum(dim=0) - mean_weights
        )
        # Down-weight points whose signal depends on the gradient direction, as in white matter.
        variance = ((values - leave_one_out_mean).square() * mean_weights).sum(
            dim=0
        ) / mean_weights.sum(dim=0)
        weights = coverage * coverage.mean(dim=0) / (variance + variance.mean() + 1e-9)
        system = _build_normal_equations(series, values, gradients, leave_one_out_mean, weights)
        # Damp the step, because the other volumes are updated at the same time.
        steps = _solve_gauss_newton_step(system, series, transforms, dof) * (1 - 1 / volume_count)
        transforms = transforms @ _convert_to_matrices(steps)
        # Constrain the median scale and shear to zero.
        transforms = transforms @ _convert_to_matrices(
            -_compute_strains(transforms).quantile(0.5, dim=0)
        )
        if (steps - steps.mean(dim=0)).abs().max() < TOLERANCE_MM:
            break
    return transforms


def _align_edges(
    moving: np.ndarray, fixed: np.ndarray, grid: Grid, region: np.ndarray, device: str
) -> np.ndarray:
    """Return the rigid transform that aligns normalised gradient fields (Haber and Modersitzki)."""
    transform = torch.eye(4, device=device)[None]
    for level in EDGE_LEVELS:
        pair = (
            SmoothedSeries(volume[None], grid, region, level, device) for volume in (moving, fixed)
        )
        transform = _refine_edge_alignment(*pair, start=transform)
    return transform[0].cpu().numpy()


def _refine_edge_alignment(
    moving: SmoothedSeries, fixed: SmoothedSeries, *, start: Tensor
) -> Tensor:
    _, fixed_gradients, fixed_coverage = fixed.sample_volumes(fixed.create_identity_transforms())
    _, gradients, coverage = moving.sample_volumes(start)
    # Gradients below the median magnitude are treated as noise.
    fixed_floor, floor = (
        field.square().sum(-1).median() + 1e-9 for field in (fixed_gradients, gradients)
    )
    weights = coverage * fixed_coverage / (fixed_gradients.square().sum(-1) + fixed_floor)
    step = start.new_zeros(1, RIGID_DOF, requires_grad=True)
    optimiser = torch.optim.LBFGS(
        [step], max_iter=MAX_STEPS, tolerance_change=1e-4, line_search_fn="strong_wolfe"
    )

    def compute_cost() -> Tensor:
        optimiser.zero_grad()
        gradients = moving.sample_volumes(start @ _convert_to_matrices(step))[1]
        similarity = (gradients * fixed_gradients).sum(-1).square() / (
            gradients.square().sum(-1) + floor
        )
        loss = -100 * (weights * similarity).mean()
        loss.backward()
        return loss.detach()

    optimiser.step(compute_cost)
    return start @ _convert_to_matrices(step.detach())


def _build_normal_equations(
    series: SmoothedSeries, values: Tensor, gradients: Tensor, target: Tensor, weights: Tensor
) -> Tensor:
    """Return the weighted Gram matrices (V, 15, 15) of 12 derivatives, target, 1 and values."""
    generators = _build_affine_generators(values.device)[:, :3].flatten(1)
    derivatives = (gradients[..., None] * series.points[:, None]).flatten(2) @ generators.T
    intensity_columns = torch.stack([target, torch.ones_like(target), values], dim=-1)
    columns = torch.cat([derivatives, intensity_columns], dim=-1)
    return ((columns * weights[..., None]).mT @ columns).double()


def _solve_gauss_newton_step(
    system: Tensor, series: SmoothedSeries, transforms: Tensor, dof: int
) -> Tensor:
    """Return a Gauss-Newton step (V, dof), with a free intensity gain and offset per volume."""
    free_indices = [*range(dof), AFFINE_DOF, AFFINE_DOF + 1]
    normal_matrix = system[:, free_indices][:, :, free_indices]
    rhs = -system[:, free_indices, -1]
    normal_matrix += torch.diag_embed(1e-6 * normal_matrix.diagonal(dim1=1, dim2=2) + 1e-6)
    residual = system[:, -1, -1] - (torch.linalg.solve(normal_matrix, rhs) * rhs).sum(dim=1)
    noise = residual.clamp(min=0) / len(series.points) * series.redundancy
    prior = torch.zeros_like(rhs)
    prior[:, RIGID_DOF:dof] = noise[:, None] / STRAIN_PRIOR_MM**2
    rhs[:, :dof] -= prior[:, :dof] * _compute_strains(transforms)[:, :dof]
    steps = torch.linalg.solve(normal_matrix + torch.diag_embed(prior), rhs)[:, :dof].float()
    # Limit the step length so that a pure-noise volume does not diverge.
    return steps / (steps.norm(dim=1, keepdim=True) / 5).clamp(min=1)


def _build_affine_generators(device: torch.device) -> Tensor:
    """Return (12, 4, 4) generators of translation, rotation, scale and shear, in units of 1 mm."""
    rotations = make_rotations((2, 1), (0, 2), (1, 0))
    generators = build_generators([*TRANSLATIONS, *rotations, *SCALINGS, *SHEARS], torch.float32)
    generators[3:] /= RADIUS_MM
    return generators.to(device)


def _convert_to_matrices(steps: Tensor) -> Tensor:
    return torch.matrix_exp(
        torch.tensordot(steps, _build_affine_generators(steps.device)[: steps.shape[-1]], 1)
    )


def _compute_strains(transforms: Tensor) -> Tensor:
    """Return (V, 12) parameters: zeros for the rigid part, then the scales and shears."""
    linear = transforms[:, :3, :3]
    strain = (linear.mT @ linear - torch.eye(3, device=linear.device)) / 2 * RADIUS_MM
    return functional.pad(strain[:, [0, 1, 2, 1, 2, 0], [0, 1, 2, 2, 0, 1]], (RIGID_DOF, 0))
