"""Motion correction against DIPY's `motion_correction`: CPU time, and known motion recovered."""

import logging
import time
from dataclasses import replace
from pathlib import Path

import numpy as np
import torch
from dipy.align import motion_correction
from dipy.core.gradients import gradient_table
from nibabel.affines import apply_affine, from_matvec
from scipy import ndimage
from threadpoolctl import threadpool_limits
from timing import get_data_directory, print_table

from bids_xai.preprocess.dwi.brain_mask import compute_brain_mask
from bids_xai.preprocess.dwi.pipeline import Series, correct_motion, read_series
from bids_xai.simulate.scanner import sample_pose

PEER_VOLUMES = 2


def add_motion(series: Series, brain_mm: np.ndarray) -> tuple[Series, np.ndarray]:
    """Move every volume but the first by about 2 degrees and 2 mm on each axis."""
    generator = np.random.default_rng(1)
    affine = series.grid.affine
    centre = from_matvec(np.eye(3), brain_mm.mean(axis=0))
    poses = [
        np.eye(4),
        *(sample_pose(generator, degrees=2, shift_mm=2) for _ in series.volumes[1:]),
    ]
    added = centre @ np.array(poses) @ np.linalg.inv(centre)
    volumes = np.empty_like(series.volumes)
    for before, after, pose in zip(series.volumes, volumes, added, strict=True):
        matrix = np.linalg.inv(pose @ affine) @ affine
        ndimage.affine_transform(before, matrix, output=after, order=1, mode="nearest")
    return replace(series, volumes=volumes), added


def run_builtin_correction(series: Series) -> tuple[np.ndarray, float]:
    """Return the transforms and the seconds per volume, including one resampling as in DIPY."""
    start = time.process_time()
    corrected = correct_motion(series, "builtin", device="cpu", scratch=Path())
    corrected.compute_mean(np.ones(len(series.volumes), bool))
    return corrected.motion, (time.process_time() - start) / len(series.volumes)


def run_dipy_correction(series: Series, volume_indices: np.ndarray) -> tuple[np.ndarray, float]:
    rows = [0, *volume_indices]
    table = gradient_table(series.gradients.bvals[rows], bvecs=series.gradients.directions[rows])
    voxels = np.moveaxis(series.volumes[rows], 0, -1)
    start = time.process_time()
    _, transforms = motion_correction(voxels, table, affine=series.grid.affine)
    return np.moveaxis(transforms, -1, 0)[1:], (time.process_time() - start) / len(volume_indices)


def compute_errors_mm(actual: np.ndarray, expected: np.ndarray, brain_mm: np.ndarray) -> np.ndarray:
    offsets = np.c_[brain_mm, np.ones(len(brain_mm))] @ (actual - expected).mT
    return np.linalg.norm(offsets, axis=-1).mean(axis=-1)


def compare_methods(path: Path) -> list[object]:
    stem = path.with_suffix("")
    series = read_series(path, stem.with_suffix(".bval"), stem.with_suffix(".bvec"))
    weighted = np.flatnonzero(series.gradients.weighted)
    mask = compute_brain_mask(series.volumes[0], series.volumes[weighted].mean(axis=0), series.grid)
    brain_mm = apply_affine(series.grid.affine, np.argwhere(mask)[::20])
    moved, added = add_motion(series, brain_mm)
    volume_indices = weighted[:PEER_VOLUMES]
    (before, _) = run_builtin_correction(series)
    (after, seconds) = run_builtin_correction(moved)
    (peer_before, _) = run_dipy_correction(series, volume_indices)
    (peer_after, peer_seconds) = run_dipy_correction(moved, volume_indices)
    errors = compute_errors_mm(after, added @ before, brain_mm)[1:]
    peer_errors = compute_errors_mm(peer_after, added[volume_indices] @ peer_before, brain_mm)
    scales = (
        100 * (np.linalg.det(transforms).mean() ** (1 / 3) - 1)
        for transforms in (before[volume_indices], peer_before)
    )
    timings = seconds, peer_seconds, peer_seconds / seconds
    return [
        path.name.split("_")[0],
        *timings,
        errors.mean(),
        errors.max(),
        peer_errors.mean(),
        *scales,
    ]


def main() -> None:
    torch.set_num_threads(1)
    logging.disable(logging.WARNING)  # DIPY logs into the table
    header = ["Series", "CPU s a volume", "DIPY", "Ratio", "Mean error (mm)", "Worst"]
    header += ["DIPY, mean", "Scale found in the raw series (%)", "DIPY"]
    paths = sorted((get_data_directory() / "scanners").glob("sub-*/dwi/*_dwi.nii.gz"))
    with threadpool_limits(1):
        print_table(header, map(compare_methods, paths))
    print(f"\nDIPY's columns and both scales are of the first {PEER_VOLUMES} weighted volumes.")


if __name__ == "__main__":
    main()
