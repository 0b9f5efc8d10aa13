"""DWI preprocessing: align and mask the volumes of a raw series to form a network input.

The transforms are composed, so each volume is interpolated once, trilinearly. For a grid coarser
than the scan's, it is first smoothed to that grid's resolution. The coil's bias is removed for
masking and registration, but stays in the channels.
"""

from collections.abc import Sequence
from dataclasses import replace
from functools import cached_property
from pathlib import Path

import numpy as np
import pandas as pd
from nibabel import Nifti1Image, as_closest_canonical
from nibabel.affines import apply_affine, from_matvec
from scipy import ndimage

from bids_xai.core.input_spec import InputSpec, Preprocessing
from bids_xai.core.modality import DWI
from bids_xai.preprocess.bias import estimate_bias_field, standardise_intensities
from bids_xai.preprocess.check import check_registration, resample_anatomy
from bids_xai.preprocess.dwi import brain_mask, with_fsl
from bids_xai.preprocess.dwi.gradients import (
    build_acquired_table,
    build_channel_table,
    extract_rotation,
)
from bids_xai.preprocess.dwi.motion import describe_motion, estimate_motion
from bids_xai.preprocess.dwi.reading import MIN_ATTENUATION, Series, read_series
from bids_xai.preprocess.dwi.tensor import fit_tensor
from bids_xai.preprocess.interface import (
    Alignment,
    Channels,
    Inspection,
    NetworkInput,
    QcResult,
    TensorMaps,
)
from bids_xai.preprocess.masks import compute_foreground_mask, is_stripped
from bids_xai.preprocess.precomputed import PrecomputedAlignment
from bids_xai.preprocess.registration.affine import build_template_target, register_affine
from bids_xai.space.grid import Grid, compute_bounding_box, get_voxels
from bids_xai.space.resample import resample_image
from bids_xai.space.templates import make_network_grid
from bids_xai.space.transforms import Affine

FWHM_PER_SIGMA = 2.355


class DwiPipeline:
    """The `SeriesPipeline` of a diffusion series. `files` are ordered as for `read_series`."""

    def __init__(
        self,
        files: Sequence[Path],
        preprocessing: Preprocessing,
        *,
        device: str,
        scratch: Path,
        precomputed: PrecomputedAlignment | None = None,
    ) -> None:
        self.preprocessing = preprocessing
        self.device = device
        self.scratch = scratch
        self.precomputed = precomputed
        preprocessor = preprocessing.preprocessor
        series = read_series(*files)
        self.is_motion_corrected = preprocessing.correct_motion and preprocessor != "none"
        if self.is_motion_corrected:
            series = correct_motion(series, preprocessor, device=device, scratch=scratch)
        self.series = series
        gradients = series.gradients
        unused = ~series.unweighted & ~gradients.weighted
        self.is_repaired = bool((unused & ~gradients.ambiguous).any())

    @cached_property
    def alignment(self) -> Alignment:
        if self.precomputed:
            template_to_scan = self.precomputed.template_to_scan
        else:
            template_to_scan = _register_to_template(
                self._brain, self.preprocessing, self.scratch, self.device
            )
        return Alignment(self.series.grid.make_image(self._mask), Affine(template_to_scan))

    def reuse_alignment(self, alignment: Alignment) -> bool:
        """Use a previous run's `alignment`. Always returns True."""
        self.alignment = alignment
        self._mask = get_voxels(alignment.mask) > 0
        return True

    def inspect_scan(self) -> Inspection:
        """Check the registration and the diffusion weighting, and tabulate the motion."""
        mask = self.alignment.mask
        template_to_scan = self.alignment.transform.template_to_scan
        anatomy = resample_anatomy(self._brain, template_to_scan)
        grid = self.series.grid
        qc_result = check_registration(
            anatomy, mask, template_to_scan, space=self.preprocessing.space, limits=DWI.limits
        )
        motion = pd.DataFrame(
            describe_motion(self.series.motion, _sample_brain_points(self._mask, grid))
        )
        qc_result = _check_weighting(qc_result, *self._mean_volumes)
        return Inspection(qc_result, anatomy, grid.make_image(self._mean_volumes[0]), motion)

    def build_network_input(self, spec: InputSpec) -> NetworkInput:
        """Return the channels on the grid of `spec`, with their gradient tables."""
        if spec.is_native:
            grid = Grid.from_image(as_closest_canonical(self.alignment.mask))
            grid_to_scan = np.eye(4)
        else:
            grid = make_network_grid(spec.field_of_view, spec.resolution_mm)
            grid_to_scan = self.alignment.transform.template_to_scan
        image = grid.make_image(_resample_channels(self.series, self._mask, grid, grid_to_scan))
        return NetworkInput(
            image, _describe_channels(self.series, grid_to_scan, self.is_motion_corrected)
        )

    def fit_tensor(self) -> TensorMaps | None:
        """Return FA and MD of the motion-corrected series, on its own grid."""
        series = self.series
        channels = _resample_channels(series, self._mask, series.grid, np.eye(4))
        gradients = _describe_channels(series, np.eye(4), self.is_motion_corrected)
        return fit_tensor(channels, gradients.rotated_gradients, series.grid)

    @cached_property
    def _mean_volumes(self) -> tuple[np.ndarray, np.ndarray]:
        """The mean b=0 volume and the mean weighted volume."""
        series = self.series
        return series.compute_mean(series.unweighted), series.compute_mean(
            series.gradients.weighted
        )

    @cached_property
    def _mask(self) -> np.ndarray:
        return _compute_mask(
            self.series, *self._mean_volumes, self.preprocessing.preprocessor, self.scratch
        )

    @cached_property
    def _brain(self) -> Nifti1Image:
        b0 = self._mean_volumes[0]
        mask = self._mask
        return self.series.grid.make_image(
            standardise_intensities(b0 / estimate_bias_field(b0, mask), mask)
        )


def correct_motion(series: Series, preprocessor: str, *, device: str, scratch: Path) -> Series:
    """Return `series` with its `motion` estimated by `preprocessor`; unchanged if it is empty."""
    volumes = series.volumes
    weighted = series.gradients.weighted
    if is_stripped(series.get_first_b0()):
        region = compute_foreground_mask(series.get_first_b0())
    else:
        b0 = volumes[series.unweighted].mean(axis=0)
        region = brain_mask.estimate_coarse_mask(b0, volumes[weighted].mean(axis=0), series.grid)
    if not region.any():
        return series
    # A NaN b-value excludes an unused volume from all shells.
    bvals = np.select([weighted, series.unweighted], [series.gradients.bvals, 0], np.nan)
    if preprocessor == "fsl":
        motion = with_fsl.estimate_motion(volumes, series.grid, bvals, region, scratch=scratch)
    else:
        motion = estimate_motion(volumes, series.grid, bvals, region, device=device)
    return replace(series, motion=motion)


def _compute_mask(
    series: Series, b0: np.ndarray, weighted: np.ndarray, preprocessor: str, scratch: Path
) -> np.ndarray:
    if preprocessor == "none" or is_stripped(series.get_first_b0()):
        return compute_foreground_mask(series.get_first_b0())
    if preprocessor == "fsl":
        return with_fsl.compute_brain_mask(b0, weighted, series.grid, scratch=scratch)
    return brain_mask.compute_brain_mask(b0, weighted, series.grid)


def _register_to_template(
    brain: Nifti1Image, preprocessing: Preprocessing, scratch: Path, device: str
) -> np.ndarray:
    if preprocessing.preprocessor == "none" or not get_voxels(brain).any():
        return np.eye(4)
    if preprocessing.preprocessor == "fsl":
        return with_fsl.register_affine(brain, preprocessing.space, scratch=scratch)
    return register_affine(brain, build_template_target(preprocessing.space), device=device)


def _check_weighting(qc_result: QcResult, b0: np.ndarray, weighted: np.ndarray) -> QcResult:
    """Extend `qc_result` with the check that voxels bright in `b0` are attenuated in `weighted`."""
    bright = b0 > max(b0.mean(), 0)
    if not bright.any():
        return qc_result
    attenuation = 1 - float(weighted[bright].sum() / b0[bright].sum())
    measures = qc_result.measures | {"Attenuation": round(attenuation, 3)}
    if attenuation < MIN_ATTENUATION:
        reason = (
            "The weighted volumes are about as bright as those at b=0, or brighter: see whether "
            "this is a diffusion series, and whether the b-values are its own and in its order."
        )
        return QcResult(False, reason, measures)
    return replace(qc_result, measures=measures)


def _resample_channels(
    series: Series, mask: np.ndarray, grid: Grid, grid_to_scan: np.ndarray
) -> np.ndarray:
    """Return (X, Y, Z, channels): the mean b=0, then each weighted volume, interpolated once."""
    grid_mask = resample_image(series.grid.make_image(mask), grid, grid_to_scan, order=1) > 0.5
    box = compute_bounding_box(grid_mask)

    def resample_volume(index: np.integer) -> np.ndarray:
        source = _smooth_and_pad(series.volumes[index], series.grid, grid)
        return resample_image(
            source, grid.crop_to_box(box), series.motion[index] @ grid_to_scan, order=1
        )

    weighted = np.flatnonzero(series.gradients.weighted)
    channels = np.zeros((*grid.shape, 1 + len(weighted)), np.float32, "F")
    channels[box][..., 0] = np.mean(
        [resample_volume(b0_index) for b0_index in np.flatnonzero(series.unweighted)], axis=0
    )
    for channel, index in enumerate(weighted, start=1):
        channels[box][..., channel] = resample_volume(index)
    channels[~grid_mask] = 0
    # Normalise by b=0 only, so that no information leaks between the weighted channels.
    if (total := channels[..., 0].sum(dtype=float)) > 0:
        channels *= grid_mask.sum() / total
    return channels.clip(0, out=channels)


def _smooth_and_pad(volume: np.ndarray, source: Grid, target: Grid) -> Nifti1Image:
    """Anti-alias `volume` for a coarser `target`, and edge-pad it for motion out of the volume."""
    if (min_spacing_mm := target.spacing_mm.min()) > 1.01 * source.spacing_mm.min():
        excess_mm = np.sqrt((min_spacing_mm**2 - source.spacing_mm**2).clip(0))
        sigmas = excess_mm / FWHM_PER_SIGMA / source.spacing_mm
        volume = ndimage.gaussian_filter(volume.T, sigmas[::-1], mode="nearest", truncate=3).T
    padded = np.pad(volume, 4, mode="edge")
    return Grid(padded.shape, source.affine @ from_matvec(np.eye(3), [-4] * 3)).make_image(padded)


def _sample_brain_points(mask: np.ndarray, grid: Grid) -> np.ndarray:
    voxels = np.argwhere(mask)[::7] if mask.any() else np.array([grid.shape]) / 2
    return apply_affine(grid.affine, voxels)


def _describe_channels(
    series: Series, grid_to_scan: np.ndarray, is_motion_corrected: bool
) -> Channels:
    gradients = series.gradients
    weighted = series.gradients.weighted
    axes = np.array([extract_rotation(motion) for motion in series.motion]) @ extract_rotation(
        grid_to_scan
    )
    rotated = np.einsum("vi,vij->vj", gradients.directions, axes)
    return Channels(
        acquired_gradients=build_acquired_table(gradients, series.grid.affine),
        rotated_gradients=build_channel_table(gradients.bvals[weighted], rotated[weighted]),
        b0_volumes=np.flatnonzero(series.unweighted).tolist(),
        unused_volumes=np.flatnonzero(~series.unweighted & ~weighted).tolist(),
        motion_corrected=is_motion_corrected,
    )
