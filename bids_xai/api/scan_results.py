"""The result types of one scan, and the functions that read them from its derivatives."""

from dataclasses import dataclass, field
from pathlib import Path

import pandas as pd
import torch
from nibabel import Nifti1Image
from torch import Tensor

from bids_xai.core.volumes import Measurement
from bids_xai.errors import BadDataError
from bids_xai.explain.heatmap import Heatmap
from bids_xai.explain.methods import QUANTITY, SCALES, Method
from bids_xai.files import get_sidecar_path
from bids_xai.outputs.records import TENSOR_COLUMNS, MapInfo, TensorInfo, VolumesInfo
from bids_xai.outputs.storage import read_record
from bids_xai.outputs.tables import read_output_table
from bids_xai.space.nifti import read_derivative, to_channels_first
from bids_xai.workflows.scan.job import PreprocessedScan


@dataclass(frozen=True, eq=False)
class Volumes:
    """The regional volumes of a T1w scan, from `measure_volumes` or the `ScanAnalysis` method.

    Centiles use the general norms, without a cohort's controls.

    Attributes:
        table: A row for each region, with the columns of `*_volumes.tsv`.
        measures: By name: the regions, such as `left_amygdala`; and `hippocampi`,
            `hippocampal_occupancy` and `hippocampal_asymmetry`.
        labels: The segmentation, on the scan's grid.

    Examples:
        ```py
        volumes = bids_xai.measure_volumes("sub-01_T1w.nii.gz", age=74, sex="F")
        print(volumes.table.dropna(subset="centile"))
        volumes.labels.to_filename("labels.nii.gz")
        ```
    """

    table: pd.DataFrame = field(repr=False)
    measures: dict[str, Measurement]
    labels: Nifti1Image = field(repr=False)


@dataclass(frozen=True, eq=False)
class DiffusionTensor:
    """The tensor fit of a diffusion series, from `ScanAnalysis.tensor`.

    Attributes:
        fa: The fractional anisotropy, from 0 to 1, on the scan's grid. Zero outside the brain.
        md: The mean diffusivity in µm²/ms, likewise.
        template_fa: `fa` in template space.
        template_md: `md` in template space.
        regions: The mean FA and MD of each region, as in `*_desc-tensor_means.tsv`; None without
            the atlas.
        max_b_value: The highest b-value that the fit used, in s/mm².
        direction_count: The number of gradient directions that the fit used.

    Examples:
        ```py
        tensor = bids_xai.analyse_scan("sub-01_dwi.nii.gz").tensor
        tensor.fa.to_filename("fa.nii.gz")
        ```
    """

    fa: Nifti1Image = field(repr=False)
    md: Nifti1Image = field(repr=False)
    template_fa: Nifti1Image = field(repr=False)
    template_md: Nifti1Image = field(repr=False)
    regions: pd.DataFrame | None = field(repr=False)
    max_b_value: float | None
    direction_count: int | None


@dataclass(frozen=True, eq=False)
class Explanation:
    """One explainer's map of a prediction, from `ScanAnalysis.explain_prediction`.

    Attributes:
        heatmap: The map in template space, with its standard error and field of view.
        scan_image: The map on the raw scan's grid.
        regions: The command's `*_regions.tsv`, in its order. It uses the scan's own segmentation,
            and has `z_score` where norms apply. Prefer it to `region_table(heatmap)`, which has
            neither.
        info: The map's sidecar: its units, patch size and references.

    Examples:
        ```py
        explanation = analysis.explain_prediction("swap")
        print(explanation.headline_regions[["name", "side", "z_score"]])
        bids_xai.plot_map(explanation.heatmap, analysis.anatomy)
        ```
    """

    heatmap: Heatmap = field(repr=False)
    scan_image: Nifti1Image = field(repr=False)
    regions: pd.DataFrame = field(repr=False)
    info: MapInfo

    @property
    def headline_regions(self) -> pd.DataFrame:
        """The rows of `regions` that the report names first for a Swap Test; possibly none."""
        return self.regions.set_index("label").loc[self.info.headline_regions or []].reset_index()


def read_volumes(scan: PreprocessedScan) -> tuple[Volumes, str | None]:
    """Return the volumes of the segmented `scan`, and the reason if they have no centiles."""
    info = read_record(get_sidecar_path(scan.files.volumes), VolumesInfo)
    assert info
    volumes = Volumes(
        read_output_table(scan.files.volumes),
        info.assessment.measurements,
        read_derivative(scan.files.segmentation),
    )
    return volumes, info.assessment.missing_norms_reason


def read_tensor(scan: PreprocessedScan) -> DiffusionTensor:
    """Return the tensor fit of the series `scan`, or raise `BadDataError` if it has none."""
    files = scan.files
    info = read_record(get_sidecar_path(files.tensor_means), TensorInfo)
    assert info
    if info.fa is None:
        raise BadDataError(f"{scan}: {info.description}")
    fa, md, template_fa, template_md = (
        read_derivative(files.get_tensor_map_path(name, space))
        for space in (None, scan.space)
        for name in TENSOR_COLUMNS
    )
    regions = read_output_table(files.tensor_means) if files.tensor_means.exists() else None
    return DiffusionTensor(
        fa, md, template_fa, template_md, regions, info.max_b_value, info.direction_count
    )


def read_explanation(scan: PreprocessedScan, model_name: str, explainer: str) -> Explanation | None:
    """Return the map of `explainer` for `scan` and `model_name`, or None if there is none."""
    files = scan.files
    entities = model_name, explainer, scan.space
    path = files.get_heatmap_path(*entities)
    if (info := read_record(get_sidecar_path(path), MapInfo)) is None:
        return None
    image = read_derivative(path)
    heatmap = Heatmap(
        _to_tensor(image),
        seen=_to_tensor(read_derivative(files.get_field_of_view_path(*entities))) > 0,
        note=info.note,
        scale=info.units if info.units in (*SCALES, Method.units) else QUANTITY,
        standard_error=_read_if_exists(files.get_standard_error_path(*entities)),
        log_odds=_read_if_exists(files.get_log_odds_path(*entities)),
        affine=image.affine,
    )
    return Explanation(
        heatmap,
        read_derivative(files.get_heatmap_path(model_name, explainer, None)),
        read_output_table(files.get_regions_path(model_name, explainer)),
        info,
    )


def _read_if_exists(path: Path) -> Tensor | None:
    return _to_tensor(read_derivative(path)) if path.exists() else None


def _to_tensor(image: Nifti1Image) -> Tensor:
    return torch.from_numpy(to_channels_first(image)[0])
