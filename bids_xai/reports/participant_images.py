"""Loads one scan's images and maps for the participant report. Loads no reference scan."""

from dataclasses import replace
from pathlib import Path

import numpy as np
from msgspec import structs
from nibabel.processing import resample_from_to
from scipy.ndimage import gaussian_filter

from bids_xai.core.modality import MODALITIES
from bids_xai.explain.methods import METHODS
from bids_xai.files import get_sidecar_path
from bids_xai.outputs.names import ScanFiles
from bids_xai.outputs.records import MapInfo
from bids_xai.outputs.storage import read_record
from bids_xai.reports.content import Images, Map, Result, ScanSection
from bids_xai.reports.loaders import load_template_image, read_report_table, read_volume
from bids_xai.reports.volume import Volume
from bids_xai.space.nifti import read_derivative

WHITE_PERCENTILE = 99.8
GAIN_SIGMA_MM = 3
"""The smoothing of the gain that matches a network input's brightness to the anatomy's."""
MIN_LOCAL_MEAN = 1e-3


def load_scan_images(scan: ScanSection, files: ScanFiles, output_dir: Path) -> ScanSection:
    """Return a copy of `scan` with the images, maps and motion table read from `files`.

    Links to tables are relative to `output_dir`.
    """
    preprocessing = scan.check.preprocessing
    modality = MODALITIES[scan.modality]
    space = preprocessing.space
    gamma = modality.display_gamma
    results = [
        Result(result.prediction, _read_maps(files, result.prediction.model, space, output_dir))
        for result in scan.results
    ]
    results.sort(key=lambda result: not result.maps)
    margin = read_derivative(files.margin)
    anatomy = read_volume(files.get_anatomy_path(space))
    mask = resample_from_to(read_derivative(files.mask), margin, order=0)
    margin_voxels = margin.get_fdata(dtype=np.float32) / 255
    mask_voxels = np.asarray(mask.dataobj) > 0
    # If registration failed, the mask's outline and the network input may reveal the face.
    is_registered = scan.check.is_registered
    use_fine_anatomy = is_registered and not modality.is_series
    images = Images(
        margin=Volume.from_affine(margin_voxels**gamma, margin.affine),
        mask=Volume.from_affine(
            mask_voxels if is_registered else mask_voxels & (margin_voxels > 0), margin.affine
        ),
        anatomy=anatomy.with_voxels(anatomy.voxels.clip(0) ** gamma),
        fine_anatomy=_read_input(files, results, space, anatomy) if use_fine_anatomy else None,
        template=load_template_image(space),
        labels=read_volume(files.get_segmentation_path(space), np.uint8) if scan.volumes else None,
    )
    has_motion_table = files.motion.exists() and preprocessing.correct_motion
    motion = read_report_table(files.motion, output_dir) if has_motion_table else None
    return replace(scan, images=images, results=results, motion=motion)


def _read_input(
    files: ScanFiles, results: list[Result], space: str, anatomy: Volume
) -> Volume | None:
    """Return the first model's input, or else the default input; None if neither exists.

    The volume is cropped to `anatomy` and scaled to the range 0 to 1. If it covers only a part of
    `anatomy`, it gets the same local brightness, so that its border is not visible.
    """
    # An imported network may take the whole head at any intensity scale, so skip its input.
    names = filter(
        None, (result.prediction.input_file for result in results if not result.prediction.imported)
    )
    paths = [*(files.directory / Path(name).name for name in names), files.get_input_path(space)]
    template_space_paths = (path for path in paths if f"_space-{space}_" in path.name)
    if (path := next(filter(Path.exists, template_space_paths), None)) is None:
        return None
    volume = read_volume(path).crop_to(anatomy)
    if not volume.covers(anatomy):
        return _match_brightness(volume, anatomy)
    if volume.voxels.max() <= 1:
        return volume
    sample = volume.voxels[::2, ::2, ::2]
    return volume.with_voxels(volume.voxels / np.percentile(sample[sample > 0], WHITE_PERCENTILE))


def _match_brightness(volume: Volume, target: Volume) -> Volume:
    """Return `volume` times a smooth gain that gives it the local mean intensity of `target`."""
    voxels = volume.voxels.clip(0)
    sigma = GAIN_SIGMA_MM / volume.spacing_mm
    local_mean = gaussian_filter(voxels, sigma)
    target_local_mean = gaussian_filter(target.resample_to(volume).clip(0, 1), sigma)
    return volume.with_voxels(voxels * target_local_mean / local_mean.clip(MIN_LOCAL_MEAN))


def _read_maps(files: ScanFiles, model: str, space: str, output_dir: Path) -> list[Map]:
    """Return the complete maps of `model` in `space`, in the order of `METHODS`."""
    maps: list[Map] = []
    for explainer in METHODS:
        path = files.get_heatmap_path(model, explainer, space)
        # The sidecar is written last, so a map without one is incomplete.
        if (info := read_record(get_sidecar_path(path), MapInfo)) is None:
            continue
        mask_path = files.get_field_of_view_path(model, explainer, space)
        if not mask_path.exists():  # format 1 has one mask for all of a model's maps
            mask_path = files.get_field_of_view_path(model, None, space)
        maps.append(
            Map(
                info=info,
                values=read_volume(path),
                field_of_view_mask=read_volume(mask_path, bool),
                regions=read_report_table(files.get_regions_path(model, explainer), output_dir),
                standard_error=_read_optional_volume(
                    files.get_standard_error_path(model, explainer, space)
                ),
                log_odds=_read_optional_volume(files.get_log_odds_path(model, explainer, space)),
                is_unsupported=bool(maps)
                and not (maps[0].findings or METHODS[explainer].against_first_visit),
            )
        )
    return [
        _convert_to_log_odds(evidence) if evidence.method.refines else evidence for evidence in maps
    ]


def _convert_to_log_odds(evidence: Map) -> Map:
    """Return `evidence` in log-odds if it is in probability. A density can exceed 1."""
    if evidence.units != "probability" or evidence.log_odds is None:
        return evidence
    standard_error = evidence.standard_error
    if standard_error:
        # Keep each voxel's ratio of value to standard error, which decides its opacity.
        values = evidence.values.voxels
        errors = standard_error.voxels * evidence.log_odds.voxels
        np.divide(errors, values, out=errors, where=values != 0)
        standard_error = standard_error.with_voxels(abs(errors))
    rows = [
        row | {"evidence": row["log_odds"], "standard_error": row["log_odds_standard_error"]}
        for row in evidence.regions.rows
    ]
    return replace(
        evidence,
        info=structs.replace(evidence.info, units="log-odds", scale="log-odds"),
        values=evidence.log_odds,
        standard_error=standard_error,
        regions=replace(evidence.regions, rows=rows),
    )


def _read_optional_volume(path: Path) -> Volume | None:
    return read_volume(path) if path.exists() else None
