"""The steps of DWI preprocessing with FSL's BET and FLIRT.

FLIRT registers each b=0 volume to the first and each weighted volume to its shell's median with
`normcorr`, each shell's mean to b=0 with `normmi`, and the mean b=0 to the template with
`corratio`. BET masks the mean b=0 with `-f 0.3`.
"""

from pathlib import Path

import numpy as np
from nibabel import Nifti1Image

from bids_xai.preprocess.dwi.brain_mask import estimate_coarse_mask, estimate_noise_floor
from bids_xai.preprocess.dwi.protocol import find_shells
from bids_xai.preprocess.dwi.series import compute_aligned_mean
from bids_xai.preprocess.fsl.programs import run_bet, run_flirt
from bids_xai.space.grid import Grid
from bids_xai.space.templates import load_template


def estimate_motion(
    series: np.ndarray, grid: Grid, bvals: np.ndarray, region: np.ndarray, *, scratch: Path
) -> np.ndarray:
    """Like `motion.estimate_motion`, with FLIRT: volume to shell, then shell rigidly to b=0."""

    def register_volume(moving: np.ndarray, fixed: np.ndarray, dof: int, cost: str) -> np.ndarray:
        images = grid.make_image(moving), grid.make_image(fixed)
        return run_flirt(*images, scratch=scratch, dof=dof, cost=cost, no_search=True)

    series = np.stack([_subtract_noise_floor(volume, region) for volume in series])
    motion = np.tile(np.eye(4), (len(series), 1, 1))
    first_b0, *other_b0s = unweighted = np.flatnonzero(bvals == 0)
    for index in other_b0s:
        motion[index] = register_volume(series[index], series[first_b0], 6, "normcorr")
    b0 = compute_aligned_mean(series[unweighted], grid, motion[unweighted])
    for shell in find_shells(bvals):
        median_volume = np.median(series[shell], axis=0)
        motion[shell] = [
            register_volume(series[index], median_volume, 12, "normcorr") for index in shell
        ]
        motion[shell] @= register_volume(
            compute_aligned_mean(series[shell], grid, motion[shell]), b0, 6, "normmi"
        )
    return motion


def compute_brain_mask(
    b0: np.ndarray, weighted: np.ndarray, grid: Grid, *, scratch: Path
) -> np.ndarray:
    """Return BET's brain mask from the mean `b0` and mean `weighted` volumes on `grid`."""
    region = estimate_coarse_mask(b0, weighted, grid)
    if not region.any():
        return region
    return run_bet(grid.make_image(_subtract_noise_floor(b0, region)), scratch=scratch, frac=0.3)[1]


def register_affine(brain: Nifti1Image, space: str, *, scratch: Path) -> np.ndarray:
    """Return FLIRT's 4 x 4 affine from the template `space` to the skull-stripped `brain`."""
    return run_flirt(brain, load_template(space).brain, scratch=scratch, dof=12, cost="corratio")


def _subtract_noise_floor(volume: np.ndarray, region: np.ndarray) -> np.ndarray:
    """Subtract the noise floor. With zero padding, BET and FLIRT would treat noise as tissue."""
    return (volume - estimate_noise_floor(volume, region)).clip(0)
