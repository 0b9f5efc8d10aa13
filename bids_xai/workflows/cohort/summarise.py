"""Write the cohort's tables for statistical analysis, from the results in the output directory."""

import datetime
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

import pandas as pd

from bids_xai.anatomy.norms import load_norms
from bids_xai.anatomy.volumes import RATIO_MEASURES
from bids_xai.core.version import VERSION
from bids_xai.dataset.scans import Scan
from bids_xai.explain.methods import METHODS
from bids_xai.files import get_sidecar_path
from bids_xai.outputs.inventory import Inventory, ScanResults
from bids_xai.outputs.names import get_cohort_table_path
from bids_xai.outputs.records import (
    CohortSummary,
    MapInfo,
    Prediction,
    SegmentationInfo,
    VolumesInfo,
)
from bids_xai.outputs.storage import read_record, write_record
from bids_xai.outputs.tables import read_output_table, write_table
from bids_xai.reports.formatting import strip_directories
from bids_xai.workflows.cohort.differences import MappedScan, find_differences

SCORE_COLUMNS = ("model", "split", "fold", "probability", "log_odds", "score", "prediction")
IDENTITY_COLUMNS = ["participant_id", "session_id", "scan"]


@dataclass(frozen=True)
class _ScanEntry:
    scan: Scan
    results: ScanResults
    current_scan_names: set[str]
    """The names of all current scans of the same participant."""


def has_results(scans: list[Scan], inventory: Inventory) -> bool:
    """Return whether `inventory` has current results for any of `scans`."""
    return next(_iter_scan_entries(scans, inventory), None) is not None


def summarise_cohort(scans: list[Scan], inventory: Inventory, *, seed: int) -> None:
    """Write scans.tsv, evidence.tsv and the class difference tests of each model's maps.

    Args:
        scans: The selected scans, with their phenotypes.
        inventory: The results in the output directory.
        seed: The random seed of the permutation tests.
    """
    output_directory = inventory.output_dir
    entries = list(_iter_scan_entries(scans, inventory))
    predictions = {
        prediction.model: prediction
        for entry in entries
        for prediction in entry.results.predictions
    }
    table = pd.DataFrame(row for entry in entries for row in _iter_table_rows(entry))
    write_table(
        path := get_cohort_table_path(output_directory, "scans"),
        table.astype({"fold": "Int64", "visit": "Int64"}),
    )
    mapped_scans = [mapped_scan for entry in entries for mapped_scan in _iter_mapped_scans(entry)]
    _write_evidence(mapped_scans, get_cohort_table_path(output_directory, "evidence"))
    summary = CohortSummary(
        version=VERSION,
        date=datetime.date.today().isoformat(),
        tasks={name: prediction.task for name, prediction in sorted(predictions.items())},
        simulated=sorted(name for name, prediction in predictions.items() if prediction.simulated),
        differences=find_differences(mapped_scans, output_directory, seed=seed),
    )
    write_record(get_sidecar_path(path), summary, key=None)


def _iter_scan_entries(scans: list[Scan], inventory: Inventory) -> Iterator[_ScanEntry]:
    scans_by_name = {scan.name: scan for scan in scans}
    for participant_id in dict.fromkeys(scan.participant_id for scan in scans):
        current_scans = inventory.collect_results(participant_id).scans
        current_scan_names = {results.check.scan for results in current_scans}
        for results in current_scans:
            if scan := scans_by_name.get(results.check.scan):
                yield _ScanEntry(scan, results, current_scan_names)


def _iter_table_rows(entry: _ScanEntry) -> Iterator[dict[str, object]]:
    """Yield one row per model that scored the scan, or a single row without a score."""
    scan = entry.scan
    phenotype = entry.scan.phenotype
    check = entry.results.check
    closest = check.closest
    scan_columns = dict(
        zip(IDENTITY_COLUMNS, (scan.participant_id, scan.session_id, scan.name), strict=True)
    ) | {
        "modality": scan.modality,
        **{
            name: getattr(phenotype, name)
            for name in ("visit", "days", "age", "sex", "site", "diagnosis")
        },
        "qc": check.status,
        "qc_reason": None if check.status == "pass" else strip_directories(check.reason),
        "qc_margin": closest and round(closest.margin, 3),
        "qc_closest": closest
        and f"{closest.title}: {closest.value:g}, {closest.bound} {closest.limit:g}",
    }
    volume_columns = _collect_volume_columns(entry.results)
    predictions: list[Prediction | None] = [*entry.results.predictions]
    for prediction in predictions or [None]:
        score_columns = {name: getattr(prediction, name, None) for name in SCORE_COLUMNS}
        flags = " ".join(prediction.flags.values()) if prediction else ""
        extra_columns = {
            "flags": flags or None,
            "simulated": prediction and prediction.simulated,
            "age_centile": prediction and prediction.age_centile,
        }
        task_columns = prediction.get_task_columns() if prediction else {}
        yield scan_columns | score_columns | extra_columns | volume_columns | task_columns


def _collect_volume_columns(results: ScanResults) -> dict[str, object]:
    """Return the volume columns. Those of release 0.2.0 are not comparable, and are omitted."""
    info = read_record(get_sidecar_path(results.files.volumes), VolumesInfo)
    segmentation = read_record(get_sidecar_path(results.files.segmentation), SegmentationInfo)
    if info is None or segmentation is None:
        return {}
    measurements = info.assessment.measurements
    columns: dict[str, object] = {
        name if name in RATIO_MEASURES else f"{name}_mm3": measurement.value
        for name, measurement in measurements.items()
    }
    columns["intracranial_mm3"] = segmentation.volumetry.intracranial_mm3
    columns["hippocampus_method"] = info.hippocampus_method
    for name in load_norms().volumes:
        columns[f"{name}_z_score"] = measurements[name].z_score
        columns[f"{name}_centile"] = measurements[name].centile
    return columns


def _iter_mapped_scans(entry: _ScanEntry) -> Iterator[MappedScan]:
    files = entry.results.files
    space = entry.results.check.preprocessing.space
    for prediction in entry.results.predictions:
        for name in METHODS:
            info = read_record(
                get_sidecar_path(files.get_heatmap_path(prediction.model, name, space)), MapInfo
            )
            # A change map is stale if its reference scan (the first visit) was removed.
            if info and (
                info.reference_scan is None or info.reference_scan in entry.current_scan_names
            ):
                regions = read_output_table(files.get_regions_path(prediction.model, name))
                yield MappedScan(
                    entry.scan, entry.results, prediction, name, regions.dropna(subset="evidence")
                )


def _write_evidence(mapped_scans: list[MappedScan], path: Path) -> None:
    path.unlink(missing_ok=True)
    if mapped_scans:
        tables = {
            (
                mapped_scan.scan.participant_id,
                mapped_scan.scan.session_id or "n/a",
                mapped_scan.scan.name,
                mapped_scan.prediction.model,
                mapped_scan.explainer,
            ): mapped_scan.regions
            for mapped_scan in mapped_scans
        }
        names = [*IDENTITY_COLUMNS, "model", "explainer"]
        write_table(path, pd.concat(tables, names=names).reset_index(names))
