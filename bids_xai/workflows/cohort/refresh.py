"""The step before the group tables: stale results are recomputed, or excluded from them."""

import logging
import math
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path
from typing import Any

import pandas as pd

from bids_xai.core.input_spec import OTHER_PIPELINES
from bids_xai.core.task import Task
from bids_xai.dataset.scans import Scan
from bids_xai.errors import BadDataError
from bids_xai.execution.context import Context
from bids_xai.files import get_sidecar_path, is_intact
from bids_xai.outputs.inventory import Inventory, ScanResults
from bids_xai.outputs.names import (
    GroupFiles,
    ParticipantFiles,
    ScanFiles,
    get_cohort_table_path,
    get_stale_directory,
)
from bids_xai.outputs.records import Check, Evaluation, ReportInfo, SegmentationInfo
from bids_xai.outputs.sources import compute_source_digests, get_source_status
from bids_xai.outputs.storage import CacheRecord, find_corrupt_records, read_record
from bids_xai.outputs.tables import escape_formula, read_output_table
from bids_xai.settings import Settings
from bids_xai.workflows.planning.preprocessing import ScanPlan, plan_preprocessing
from bids_xai.workflows.scan.dispatch import process_participants
from bids_xai.workflows.scan.job import JobOptions

logger = logging.getLogger(__name__)

MAX_LISTED_SCANS = 20
RERUN_ADVICE = "Run group level without --reports-only."
PROBABILITY_TOLERANCE = 1e-9
"""For the round trip of a float through a TSV file."""


def refresh_stale_scans(scans: list[Scan], context: Context) -> list[Scan]:
    """Preprocess and segment again the scans whose stored results are stale or corrupt.

    No model is run. `Inventory` hides the scores of these scans until participant level is rerun.

    Args:
        scans: The selected scans, with their phenotypes.
        context: The run's settings and resources.

    Returns:
        `scans` without those whose results are still stale.
    """
    settings = context.settings
    stale_scans = [scan for scan in scans if _is_stale(scan, settings.output_dir)]
    if not stale_scans:
        return scans
    logger.warning(
        "These scans or their phenotypes have changed, or a result is outdated or corrupt: %s. "
        "Stale scores and maps are left out of the group's tables; run participant level to "
        "recompute them.",
        _format_scan_names(stale_scans),
    )
    refreshable = [scan for scan in stale_scans if _can_refresh(scan, settings.output_dir)]
    for plan, planned_scans in _group_by_plan(refreshable, settings).items():
        options = JobOptions(plans={plan.preprocessing.modality: plan})
        outcomes = process_participants(planned_scans, options, context, title="Changed scans")
        for outcome in outcomes.values():
            for message in outcome.errors + outcome.warnings:
                logger.warning("%s", message)
    excluded = {scan.name for scan in stale_scans if _is_stale(scan, settings.output_dir)}
    return [scan for scan in scans if scan.name not in excluded]


def _group_by_plan(scans: list[Scan], settings: Settings) -> dict[ScanPlan, list[Scan]]:
    """Each scan keeps the preprocessing options that it was last processed with."""
    modalities = {scan.modality for scan in scans}
    plans = {modality: plan_preprocessing(modality, [], settings) for modality in modalities}
    groups = defaultdict(list)
    for scan in scans:
        plan = plans[scan.modality]
        if check := read_record(ScanFiles.from_scan(scan, settings.output_dir).qc, Check):
            plan = replace(plan, preprocessing=check.preprocessing)
        groups[plan].append(scan)
    return groups


def _is_stale(scan: Scan, output_dir: Path) -> bool:
    files = ScanFiles.from_scan(scan, output_dir)
    check = read_record(files.qc, Check)
    if check is None:
        return bool(files.list_files())
    if scan.skip_reason:
        return check.status != "skipped"
    if get_source_status(files, check, scan.root).is_stale:
        return True
    if check.source_digests and compute_source_digests(scan).keys() - check.source_digests.keys():
        return True
    if not check.has_images:
        return False
    # The segmentation of release 0.2.0 has no such record either.
    segmentation = read_record(get_sidecar_path(files.segmentation), SegmentationInfo)
    is_segmentation_missing = files.volumes.exists() and segmentation is None
    if is_segmentation_missing or find_corrupt_records(files.list_files()):
        return True
    report_info = read_record(
        ParticipantFiles(output_dir, scan.participant_id).report_record, ReportInfo
    )
    visit = report_info.visits.get(scan.name) if report_info else None
    current = scan.phenotype.age, scan.phenotype.sex, scan.phenotype.site
    return visit is None or (visit.age, visit.sex, visit.site) != current


def _can_refresh(scan: Scan, output_dir: Path) -> bool:
    """Without the `--derivatives` that a scan was processed with, its pipeline would change."""
    check = read_record(ScanFiles.from_scan(scan, output_dir).qc, Check)
    return not (check and check.preprocessing.preprocessor in OTHER_PIPELINES and not scan.prior)


def _format_scan_names(scans: list[Scan]) -> str:
    names = ", ".join(scan.name for scan in scans[:MAX_LISTED_SCANS])
    omitted_count = len(scans) - MAX_LISTED_SCANS
    return f"{names} and {omitted_count} more" if omitted_count > 0 else names


def archive_stale_evaluations(scans: list[Scan], task: Task, inventory: Inventory) -> None:
    """Move the files of each stale or corrupt evaluation from group/ to stale/.

    They are not deleted, since metrics cannot be recomputed once their scans are replaced.

    Args:
        scans: The selected scans, with their phenotypes.
        task: The task for which the phenotypes were read.
        inventory: The results in the output directory.
    """
    output_dir = inventory.output_dir
    scans_by_name = {scan.name: scan for scan in scans}
    evaluations = {
        evaluation.name: evaluation for evaluation in inventory.list_current_evaluations()
    }
    for files in GroupFiles.find_all(output_dir):
        evaluation = evaluations.get(files.model)
        if _is_corrupt(files):
            cause = "a file is corrupt or missing"
        elif evaluation is None:
            continue  # Its model was deleted, so `inventory` hides it.
        else:
            table = read_output_table(files.get_table_path("scans"), task=evaluation.task)
            stale_names = _find_stale_rows(table.assign(model=files.model), inventory)
            stale_names += _find_removed_scans(table, inventory.bids_dir)
            if evaluation.task == task:
                stale_names += _find_relabeled_scans(table, scans_by_name)
            if not stale_names:
                continue
            cause = f"{stale_names[0]} or its phenotype has changed"
        directory = get_stale_directory(output_dir)
        directory.mkdir(exist_ok=True)
        for path in sorted(files.list_files(), key=lambda path: path == files.metrics):
            path.replace(directory / path.name)
        logger.warning(
            "The evaluation of %s is stale (%s), and was moved to %s. To recompute it, run group "
            "level with that model as --model.",
            files.model,
            cause,
            directory,
        )


def require_current_tables(inventory: Inventory) -> None:
    """Raise BadDataError if a group table of `inventory` is stale or corrupt."""
    output_dir = inventory.output_dir
    tables = {}
    for evaluation in inventory.list_current_evaluations():
        path = GroupFiles(output_dir, evaluation.name).get_table_path("scans")
        tables[path] = _read_group_table(path, evaluation.task).assign(model=evaluation.name)
    if (path := get_cohort_table_path(output_dir, "scans")).exists():
        table = _read_group_table(path, None)
        # The report leaves out the rows of a deleted model.
        all_models = {files.model for files in GroupFiles.find_all(output_dir)}
        deleted_models = all_models - {
            evaluation.name for evaluation in inventory.list_current_evaluations()
        }
        tables[path] = table[~table.model.isin(deleted_models)]
    for path, table in tables.items():
        if stale_names := _find_stale_rows(table, inventory):
            raise BadDataError(f"{path}: the row of {stale_names[0]} is stale. {RERUN_ADVICE}")


def _read_group_table(path: Path, task: Task | None) -> pd.DataFrame:
    if not is_intact(path):
        raise BadDataError(f"{path} is corrupt or missing. {RERUN_ADVICE}")
    return read_output_table(path, task=task)


def _find_stale_rows(table: pd.DataFrame, inventory: Inventory) -> list[str]:
    """Return the name of each scan whose row has a score or QC status that is not current."""
    stale_names = []
    for participant_id, rows in table.groupby("participant_id"):
        participant = inventory.collect_results(str(participant_id))
        results_by_name = {results.check.scan: results for results in participant.scans}
        for row in rows.to_dict("records"):
            if not _is_row_current(row, results_by_name.get(row["scan"])):
                stale_names.append(row["scan"])
    return stale_names


def _is_row_current(row: dict[Any, Any], results: ScanResults | None) -> bool:
    if results is None:
        return row["qc"] not in ("pass", "fail")
    column = "score" if pd.isna(row["probability"]) else "probability"
    if pd.isna(row.get(column)):
        # A scan that could not be read has the status "error", but keeps its earlier QC record.
        return row["qc"] in (results.check.status, "error")
    values = [
        getattr(result, column) for result in results.predictions if result.model == row["model"]
    ]
    return any(
        value is not None and abs(value - row[column]) <= PROBABILITY_TOLERANCE for value in values
    )


def _is_corrupt(files: GroupFiles) -> bool:
    cache_record = read_record(files.metrics, CacheRecord)
    if cache_record is None or read_record(files.metrics, Evaluation) is None:
        return True
    return bool(find_corrupt_records([files.metrics]))


def _find_removed_scans(table: pd.DataFrame, bids_dir: Path) -> Iterator[str]:
    """`Inventory` keeps the results of an absent participant, for reports without raw data."""
    for row in table[table.split.notna()].to_dict("records"):
        if not (bids_dir / row["participant_id"]).exists():
            yield row["scan"]


def _find_relabeled_scans(table: pd.DataFrame, scans_by_name: dict[str, Scan]) -> Iterator[str]:
    for row in table.to_dict("records"):
        if scan := scans_by_name.get(row["scan"]):
            recorded = None if pd.isna(row["diagnosis"]) else row["diagnosis"]
            has_new_value = pd.notna(row.get("value")) and not math.isclose(
                row["value"], math.nan if scan.phenotype.value is None else scan.phenotype.value
            )
            has_new_site = pd.notna(row["site"]) and row["site"] != escape_formula(
                scan.phenotype.site
            )
            if (
                has_new_value
                or has_new_site
                or recorded != escape_formula(scan.phenotype.diagnosis)
            ):
                yield scan.name
