"""Write a heatmap in template space, in scan space, and as a region table."""

from collections.abc import Callable
from functools import cached_property, partial, reduce
from pathlib import Path

import numpy as np
import pandas as pd
from msgspec.structs import replace
from nibabel import Nifti1Image
from nibabel.affines import apply_affine
from torch import Tensor

from bids_xai.core.input_spec import InputSpec
from bids_xai.execution.context import Context
from bids_xai.explain.headline import NEGLIGIBLE_LOG_ODDS, select_headline_labels
from bids_xai.explain.heatmap import Heatmap
from bids_xai.explain.methods import METHODS
from bids_xai.explain.partition import Regions
from bids_xai.explain.regions import build_region_table
from bids_xai.files import get_sidecar_path, write_json
from bids_xai.models.card import ModelCard
from bids_xai.outputs.records import ImageInfo, MapInfo, Prediction
from bids_xai.outputs.steps import Step, compute_step_key
from bids_xai.outputs.tables import write_table
from bids_xai.space.atlas import load_atlas
from bids_xai.space.grid import Grid, get_voxels
from bids_xai.space.nifti import read_derivative, write_image
from bids_xai.space.resample import NearestSampler
from bids_xai.space.templates import make_network_grid
from bids_xai.space.transforms import IDENTITY, Affine
from bids_xai.workflows.scan.evidence_norms import apply_evidence_norms
from bids_xai.workflows.scan.job import PreprocessedScan


def read_grid(path: Path) -> Grid:
    """Return the voxel grid of the NIfTI file at `path`."""
    return Grid.from_image(Nifti1Image.from_filename(path))


class InputSpace:
    """The grid of a scan's network input, with resampling to and from other grids.

    All resampling is nearest-neighbour: a value applies to its whole patch, and interpolation would
    add detail that the heatmap does not have.
    """

    def __init__(self, scan: PreprocessedScan, spec: InputSpec) -> None:
        self.scan = scan
        self.spec = spec
        self.grid = read_grid(scan.inputs[spec].path)
        transform = Affine.read(scan.files.get_transform_path(scan.space))
        # A native input is in scan space; any other is in template space.
        self._template_transform, self._scan_transform = (
            (transform, IDENTITY) if spec.is_native else (IDENTITY, transform)
        )

    def resample_to_template(self, values: Tensor) -> Nifti1Image:
        """Return `values`, which are on the input grid, as an image in template space."""
        image = self.grid.make_image(values.numpy())
        if not self.spec.is_native:
            return image
        grid = make_network_grid("brain", self.spec.resolution_mm)
        return self._template_transform.to_template(image, grid, order=0)

    def resample_to_scan(self, values: Tensor) -> Nifti1Image:
        """Return `values`, which are on the input grid, as an image on the raw scan's grid."""
        return self._scan_sampler.resample_voxels(values.numpy())

    @cached_property
    def _scan_sampler(self) -> NearestSampler:
        scan_to_input = np.linalg.inv(self._scan_transform.template_to_scan)
        return NearestSampler(self.grid, read_grid(self.scan.files.mask), scan_to_input)

    def resample_from_template(self, labels: Nifti1Image) -> np.ndarray:
        """Return the template-space image `labels` as an array on the input grid."""
        return get_voxels(self._template_transform.to_scan(labels, self.grid, order=0))

    def resample_from_scan(self, labels: Nifti1Image) -> np.ndarray:
        """Return the scan-space image `labels` as an array on the input grid."""
        return get_voxels(self._scan_transform.to_template(labels, self.grid, order=0))

    @property
    def voxels_to_template(self) -> np.ndarray:
        return np.linalg.inv(self._template_transform.template_to_scan) @ self.grid.affine

    def tabulate_regions(self, heatmap: Heatmap, info: MapInfo) -> pd.DataFrame:
        """Return the evidence of `heatmap` by region; `info` sets what stands out."""
        labels, regions = self._atlas
        table = build_region_table(
            heatmap,
            self.voxels_to_template,
            atlas_on_grid=labels,
            regions=regions,
            negligible_log_odds=info.healthy_log_odds or NEGLIGIBLE_LOG_ODDS,
        ).round(6)
        return apply_evidence_norms(table, info)

    @cached_property
    def atlas_regions(self) -> Regions | None:
        """The regions that the Region Swap Test swaps; None without an atlas."""
        labels, _ = self._atlas
        return None if labels is None else Regions(labels)

    @cached_property
    def _atlas(self) -> tuple[np.ndarray | None, pd.DataFrame | None]:
        """The labels and region table of the scan's segmentation, else of the affine atlas."""
        if (atlas := load_atlas(self.scan.space)) is None:
            return None, None
        if not self.scan.segmentation_key:
            return self.resample_from_template(atlas.labels), atlas.regions
        segmentation = read_derivative(self.scan.files.segmentation)
        # Count the voxels that the labels are sampled from. The measured volumes and the
        # template-space segmentation are finer, so a thin region would seem to be out of view.
        voxel_counts = np.bincount(get_voxels(segmentation).ravel("K"), minlength=256)
        template_to_scan = (
            self._template_transform.template_to_scan @ self._scan_transform.template_to_scan
        )
        template_voxel_mm3 = Grid.from_image(segmentation).voxel_volume_mm3 / abs(
            np.linalg.det(template_to_scan)
        )
        volumes_mm3 = voxel_counts[atlas.regions.label].clip(1) * template_voxel_mm3
        return self.resample_from_scan(segmentation), atlas.regions.assign(volume_mm3=volumes_mm3)


def write_map(
    heatmap: Heatmap, info: MapInfo, prediction: Prediction, space: InputSpace, context: Context
) -> tuple[MapInfo, list[Path]]:
    """Write a heatmap with its mask, standard error, log-odds and region table.

    Args:
        heatmap: The heatmap on the input grid.
        info: The sidecar fields that are known in advance.
        prediction: The prediction that the heatmap explains.
        space: The scan's input grid.
        context: Provides the threads that write the files.

    Returns:
        The step's record, which is the template-space sidecar, and the written paths.
    """
    files = space.scan.files
    x, y, z = apply_affine(space.voxels_to_template, heatmap.peak).round(1).tolist()
    info = replace(
        info,
        sources=_list_source_uris(space.scan),
        note=heatmap.note,
        peak_template_coordinates=(x, y, z),
        is_mostly_negative=bool(info.task.unit and heatmap.values.sum() < 0),
    )
    table = space.tabulate_regions(heatmap, info)
    if METHODS[info.explainer].needs_references:
        labels = select_headline_labels(table, positive=info.targets_positive_class(prediction))
        info = replace(info, headline_regions=labels)
    mask_info = ImageInfo(sources=info.sources, type="ROI", description="What this map covers.")
    standard_error_info = replace(info, description="Standard error over the trials.")
    log_odds_info = replace(info, units="log-odds", scale="log-odds")
    to_scan, to_template = space.resample_to_scan, space.resample_to_template
    scan_entities = (info.model, info.explainer, None)
    entities = (info.model, info.explainer, space.scan.space)
    error_path = files.get_standard_error_path(*entities)
    volumes = (
        (files.get_heatmap_path(*scan_entities), to_scan, heatmap.values, info),
        (files.get_field_of_view_path(*scan_entities), to_scan, heatmap.seen, mask_info),
        (files.get_heatmap_path(*entities), to_template, heatmap.values, None),
        (files.get_field_of_view_path(*entities), to_template, heatmap.seen, mask_info),
        (error_path, to_template, heatmap.standard_error, standard_error_info),
        (files.get_log_odds_path(*entities), to_template, heatmap.log_odds, log_odds_info),
    )

    def write_volume(path: Path, resample: Callable, values: Tensor, metadata: object) -> Path:
        return write_image(path, resample(values), metadata)

    return info, context.run_concurrently(
        partial(write_regions, files.get_regions_path(info.model, info.explainer), table, info),
        *(
            partial(write_volume, path, resample, values, metadata)
            for path, resample, values, metadata in volumes
            if values is not None
        ),
    )


def write_regions(path: Path, table: pd.DataFrame, info: MapInfo) -> Path:
    """Write the region `table` to `path`, with `info` as its sidecar, and return `path`."""
    write_json(get_sidecar_path(path), info)
    return write_table(path, table, simulated=info.simulated)


def write_model_field_of_view(scan: PreprocessedScan, card: ModelCard) -> None:
    """Write the union of a model's field-of-view masks, in template space and in scan space."""
    mask_info = ImageInfo(
        sources=_list_source_uris(scan), type="ROI", description="What any map covers."
    )
    for space in (scan.space, None):
        candidate_paths = (
            scan.files.get_field_of_view_path(card.name, explainer_name, space)
            for explainer_name in METHODS
        )
        if not (mask_paths := [path for path in candidate_paths if path.exists()]):
            continue
        union_path = scan.files.get_field_of_view_path(card.name, None, space)
        step = Step(
            get_sidecar_path(union_path),
            ImageInfo,
            compute_step_key("field-of-view", input_paths=mask_paths),
        )
        if not step.read_if_current():
            step.discard()
            images = [read_derivative(path) for path in mask_paths]
            voxels = reduce(np.maximum, map(get_voxels, images))
            step.finish(
                mask_info,
                [write_image(union_path, Grid.from_image(images[0]).make_image(voxels), None)],
            )


def _list_source_uris(scan: PreprocessedScan) -> list[str]:
    return [f"bids:raw:{scan.scan.name}"]
