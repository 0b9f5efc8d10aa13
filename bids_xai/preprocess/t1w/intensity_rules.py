"""Intensity normalisation rules for T1w network inputs. A released rule must never change."""

from collections.abc import Callable
from functools import partial
from typing import Protocol

import numpy as np
from nibabel import Nifti1Image

from bids_xai.preprocess.interface import Alignment
from bids_xai.preprocess.t1w.contrast import Correction, compute_qiu2022_intensities, fit_correction
from bids_xai.space.grid import Grid, get_voxels
from bids_xai.space.resample import downsample_image, resample_image
from bids_xai.space.templates import make_network_grid
from bids_xai.space.transforms import Affine

CORRECTION_MM = 2
BIAS_PASSES = 3
WHITE_MATTER = 0.8
"""White matter intensity under the rule "even"."""


class AlignedScan(Protocol):
    """The subset of `T1wPipeline` that intensity rules use."""

    grid: Grid
    device: str

    @property
    def alignment(self) -> Alignment: ...
    @property
    def mask(self) -> np.ndarray: ...
    @property
    def bias_corrected(self) -> np.ndarray: ...
    @property
    def brain(self) -> Nifti1Image: ...
    def resample_to_template(self, image: Nifti1Image, grid: Grid) -> np.ndarray: ...


Rule = Callable[[AlignedScan, Grid], np.ndarray]
Scaling = Callable[[np.ndarray], np.ndarray]


def _apply_standard_rule(scan: AlignedScan, grid: Grid) -> np.ndarray:
    # Rounding errors in the interpolation can give values above 1.
    return scan.resample_to_template(scan.brain, grid).clip(0, 1)


def _apply_even_rule(scan: AlignedScan, grid: Grid, *, preserves_atrophy: bool) -> np.ndarray:
    brain = scan.grid.make_image(scan.bias_corrected * scan.mask)
    transform = scan.alignment.transform
    corrected = compute_even_intensities(
        brain,
        scan.alignment.mask,
        transform,
        grid,
        in_template=True,
        device=scan.device,
        preserves_atrophy=preserves_atrophy,
    )
    return (WHITE_MATTER * corrected).clip(max=1)


def compute_even_intensities(
    brain: Nifti1Image,
    mask: Nifti1Image,
    affine: Affine,
    grid: Grid,
    *,
    in_template: bool,
    device: str,
    preserves_atrophy: bool = False,
) -> np.ndarray:
    """Correct the local bias and contrast of a skull-stripped brain.

    Args:
        brain: The skull-stripped image. The `Correction` is always fitted to the entire brain.
        mask: Its brain mask.
        affine: Its registration to the template.
        grid: The output grid.
        in_template: Whether `grid` is in template space; otherwise it is the grid of `brain`.
        device: The torch device that resamples onto `grid`.
        preserves_atrophy: As for `fit_correction`.

    Returns:
        The intensities on `grid`, with white matter at 1.
    """
    fit_grid = make_network_grid("brain", CORRECTION_MM)
    coarse_mask, coarse_brain = (
        resample_image(image, fit_grid, affine.template_to_scan, order=1)
        for image in (mask, downsample_image(brain, CORRECTION_MM))
    )
    white, power = fit_correction(
        coarse_brain,
        coarse_mask > 0.5,
        voxel_mm=CORRECTION_MM,
        pass_count=BIAS_PASSES,
        preserves_atrophy=preserves_atrophy,
    )
    to_fit_grid = np.linalg.inv(affine.template_to_scan)
    voxels = get_voxels(brain)
    if in_template:
        to_fit_grid = np.eye(4)
        voxels = resample_image(brain, grid, affine.template_to_scan, order=1, device=device)
    return Correction(
        resample_image(fit_grid.make_image(white), grid, to_fit_grid, order=1, device=device), power
    ).correct_brain(voxels)


def _apply_qiu2022_rule(scan: AlignedScan, grid: Grid) -> np.ndarray:
    mask = scan.resample_to_template(scan.alignment.mask, grid) > 0.5
    return compute_qiu2022_intensities(
        _resample_head(scan, grid), mask, voxel_mm=grid.spacing_mm[0]
    )


def _resample_head(scan: AlignedScan, grid: Grid) -> np.ndarray:
    return scan.resample_to_template(
        downsample_image(scan.grid.make_image(scan.bias_corrected), grid.spacing_mm[0]), grid
    )


def _apply_scaling_rule(
    scale: Scaling, apply_mask: bool, scan: AlignedScan, grid: Grid
) -> np.ndarray:
    voxels = _resample_head(scan, grid)
    if apply_mask:
        voxels *= scan.resample_to_template(scan.alignment.mask, grid) > 0.5
    return scale(voxels).astype(np.float32) if np.ptp(voxels) else voxels


def _compute_nonzero_z_scores(voxels: np.ndarray) -> np.ndarray:
    nonzero_values = voxels[voxels != 0]
    return np.where(voxels != 0, (voxels - nonzero_values.mean()) / (nonzero_values.std() or 1), 0)


SCALINGS: dict[str, Scaling] = {
    "minmax": lambda voxels: (voxels - voxels.min()) / np.ptp(voxels),
    "mean": lambda voxels: voxels / voxels.mean(),
    "zscore": lambda voxels: (voxels - voxels.mean()) / voxels.std(),
    "zscorenonzero": _compute_nonzero_z_scores,
}
"""Scalings of other pipelines. The rule `name` masks the brain; `head<name>` does not."""

INTENSITY_RULES: dict[tuple[str, int], Rule] = {
    ("standard", 1): _apply_standard_rule,
    ("even", 1): partial(_apply_even_rule, preserves_atrophy=False),
    ("even", 2): partial(_apply_even_rule, preserves_atrophy=True),
    ("qiu2022", 1): _apply_qiu2022_rule,
    **{(name, 1): partial(_apply_scaling_rule, scale, True) for name, scale in SCALINGS.items()},
    **{
        (f"head{name}", 1): partial(_apply_scaling_rule, scale, False)
        for name, scale in SCALINGS.items()
    },
}
"""Keyed by (`InputSpec.intensity`, `InputSpec.revision`)."""
