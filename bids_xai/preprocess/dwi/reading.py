"""Read a diffusion series: concatenate its parts and separate b=0 volumes from derived maps."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from nibabel import Nifti1Image

from bids_xai.core.input_spec import B0_THRESHOLD
from bids_xai.errors import BadDataError
from bids_xai.preprocess.dwi.gradients import Gradients, OnlyB0Error, read_bvals, read_gradients
from bids_xai.preprocess.dwi.series import compute_aligned_mean
from bids_xai.space.grid import Grid, get_voxels
from bids_xai.space.images import read_image
from bids_xai.space.resample import resample_image

MIN_ATTENUATION = 0.1
"""Minimum signal loss of the weighted volumes relative to b=0; b=200 already gives 0.15."""
MAX_B0_CHANGE = 0.15
"""Maximum relative change of a b=0 volume that is attributed to drift and noise."""


@dataclass(frozen=True)
class Series:
    volumes: np.ndarray
    """(V, X, Y, Z), as acquired."""
    grid: Grid
    gradients: Gradients
    unweighted: np.ndarray
    """(V,): mask of the b=0 volumes. Volumes that are neither b=0 nor weighted are unused."""
    motion: np.ndarray
    """(V, 4, 4): affines from the first b=0 volume's coordinates in mm to each volume's."""

    def get_first_b0(self) -> Nifti1Image:
        return self.grid.make_image(self.volumes[self.unweighted.argmax()])

    def compute_mean(self, selection: np.ndarray) -> np.ndarray:
        """Return the motion-corrected mean of the volumes in the boolean mask `selection`."""
        return compute_aligned_mean(self.volumes[selection], self.grid, self.motion[selection])


def read_series(*files: Path) -> Series:
    """Read a series from `files`: the image, .bval and .bvec paths of each part, in that order."""
    triples = [files[start : start + 3] for start in range(0, len(files), 3)]
    parts = [_read_part(*triple, allow_b0_only=len(triples) > 1) for triple in triples]
    series = parts[0] if len(parts) == 1 else _concatenate_parts(parts)
    if not series.gradients.weighted.any():
        raise OnlyB0Error(f"{files[0]} and its other parts hold only b=0 volumes.")
    if not series.unweighted.any():
        raise BadDataError(
            f"{files[1]} has no b-value of {B0_THRESHOLD} s/mm² or less, and a b=0 volume is "
            "needed. If the scanner saved it apart, give both files the same MultipartID."
        )
    return series


def _read_part(path: Path, bval: Path, bvec: Path, *, allow_b0_only: bool) -> Series:
    image = read_image(path, series=True)
    volumes = np.moveaxis(get_voxels(image), -1, 0)
    try:
        gradients = read_gradients(bval, bvec, volume_count=len(volumes), affine=image.affine)
    except OnlyB0Error:
        if not allow_b0_only:
            raise
        gradients = Gradients(
            read_bvals(bval, volume_count=len(volumes)), np.zeros((len(volumes), 3))
        )
        unweighted = ~gradients.ambiguous
    else:
        unweighted = ~gradients.weighted & ~_find_derived_maps(volumes, gradients)
    identity_transforms = np.tile(np.eye(4), (len(volumes), 1, 1))
    return Series(volumes, Grid.from_image(image), gradients, unweighted, identity_transforms)


def _concatenate_parts(parts: Sequence[Series]) -> Series:
    """Concatenate `parts` on the first part's grid, equalising their gains by the b=0 signal."""
    grid = parts[0].grid
    joined = []
    reference_level = None
    for part in parts:
        volumes = part.volumes
        if part.grid.shape != grid.shape or not np.allclose(
            part.grid.affine, grid.affine, atol=1e-3
        ):
            resampled = (
                resample_image(part.grid.make_image(volume), grid, np.eye(4), order=1)
                for volume in volumes
            )
            volumes = np.stack(list(resampled))
        if (
            part.unweighted.any()
            and (part_level := _compute_signal_level(part.volumes[part.unweighted])) > 0
        ):
            reference_level = reference_level or part_level
            volumes *= reference_level / part_level
        joined.append(volumes)
    gradients = Gradients(
        np.concatenate([part.gradients.bvals for part in parts]),
        np.concatenate([part.gradients.directions for part in parts]),
    )
    unweighted = np.concatenate([part.unweighted for part in parts])
    motion = np.concatenate([part.motion for part in parts])
    return Series(np.concatenate(joined), grid, gradients, unweighted, motion)


def _compute_signal_level(b0: np.ndarray) -> float:
    """Return the intensity-weighted mean of `b0`, which is insensitive to empty background."""
    total = float(b0.sum(dtype=float))
    return float(np.square(b0, dtype=float).sum()) / total if total > 0 else 0.0


def _find_derived_maps(volumes: np.ndarray, gradients: Gradients) -> np.ndarray:
    """Return a mask of the volumes that have no direction and do not resemble b=0.

    Scanners append trace and ADC maps with arbitrary b-values. These must be excluded from the mean
    b=0.
    """
    derived = np.zeros(len(volumes), bool)
    subsampled = volumes[:, ::3, ::3, ::3].reshape(len(volumes), -1)
    weighted = subsampled[gradients.weighted].mean(axis=0)
    is_bright = (1 - MIN_ATTENUATION) * subsampled.sum(axis=1) >= weighted.sum()
    declared_b0 = ~gradients.weighted & ~gradients.ambiguous
    if not (declared_b0 & is_bright).any():
        return gradients.ambiguous & ~is_bright
    # Compare sorted intensities, which are invariant to head motion.
    sorted_b0 = np.sort(subsampled[(declared_b0 & is_bright).argmax()])
    sorted_weighted = np.sort(weighted)
    threshold = max(
        0.5 * abs(sorted_weighted - sorted_b0).sum(), MAX_B0_CHANGE * abs(sorted_b0).sum()
    )
    for index in np.flatnonzero(declared_b0):
        derived[index] = abs(np.sort(subsampled[index]) - sorted_b0).sum() > threshold
    b0 = subsampled[declared_b0 & ~derived].mean(axis=0)
    for index in np.flatnonzero(gradients.ambiguous):
        derived[index] = abs(subsampled[index] - b0).sum() > 0.5 * abs(weighted - b0).sum()
    return derived
