"""Group level without training or scoring: the tables and report of the existing results."""

import logging
from pathlib import Path

from bids_xai.core.task import Task
from bids_xai.dataset.scans import Scan
from bids_xai.dataset.task_options import build_task
from bids_xai.errors import BadDataError
from bids_xai.execution.context import Context
from bids_xai.outputs.description import prepare_output
from bids_xai.outputs.inventory import Inventory
from bids_xai.outputs.names import ParticipantFiles, get_group_report_path
from bids_xai.outputs.phenotype_sources import write_group_sources
from bids_xai.reports.group_report import write_group_report
from bids_xai.settings import Settings
from bids_xai.workflows.cohort.compare import compare_pairs
from bids_xai.workflows.cohort.controls import write_controls
from bids_xai.workflows.cohort.refresh import archive_stale_evaluations, refresh_stale_scans
from bids_xai.workflows.cohort.summarise import has_results, summarise_cohort
from bids_xai.workflows.locks import lock_group
from bids_xai.workflows.messages import log_orphaned_files
from bids_xai.workflows.participant_level import process_pending, require_no_errors
from bids_xai.workflows.planning.run_fingerprints import RunFingerprint
from bids_xai.workflows.planning.scans import (
    attach_phenotypes,
    make_empty_selection_error,
    select_scans,
)
from bids_xai.workflows.scan.dispatch import process_participants
from bids_xai.workflows.scan.job import JobOptions

logger = logging.getLogger(__name__)


def run_without_model(
    participants: list[str],
    pending: dict[str, RunFingerprint],
    settings: Settings,
    scratch_directory: Path,
) -> bool:
    """Preprocess the `pending` participants, and summarise the QC results and volumes of all.

    A failed scan raises `BadDataError` only after the summary is written.

    Args:
        participants: The selected participants.
        pending: The fingerprint of each participant who is not up to date, by participant ID.
        settings: The run's settings.
        scratch_directory: The directory for temporary files.

    Returns:
        Whether there were results to summarise.
    """
    context = Context(settings, scratch_directory)
    if not (scans := attach_phenotypes(select_scans(participants, context), settings)):
        raise make_empty_selection_error(settings)
    pending_scans = [scan for scan in scans if scan.participant_id in pending]
    outcomes = process_pending(pending_scans, pending, [], context) if pending else {}
    is_summarised = _summarise_results(scans, context)
    advice = (
        f" The results so far are in {get_group_report_path(settings.output_dir)}."
        if is_summarised
        else ""
    )
    require_no_errors(outcomes, advice)
    return is_summarised


def summarise_untrainable(
    selected_scans: list[Scan], error: BadDataError, context: Context
) -> None:
    """Write the group tables of `selected_scans`, on which training failed with `error`.

    Raises:
        BadDataError: If there are no results to summarise, if any scan is labelled, or if
            an option such as `--architecture` or `--classes` requests training.
    """
    settings = context.settings
    scans = attach_phenotypes(selected_scans, context.settings)
    if not _summarise_results(scans, context):
        raise error
    if (
        any(scan.phenotype.labelled for scan in scans)
        or settings.architecture
        or settings.fine_tune
        or settings.classes
        or settings.target_column
    ):
        raise BadDataError(
            f"{error} The results so far are in {get_group_report_path(settings.output_dir)}."
        )
    logger.warning("Nothing is trained, and the results so far are summarised. %s", error)


def report_cohort(scans: list[Scan], task: Task, inventory: Inventory, settings: Settings) -> None:
    """Write the group's tables and report: the last step of every group level.

    Args:
        scans: The selected scans that have no stale results, with their phenotypes.
        task: The task for which the phenotypes were read.
        inventory: The results in the output directory.
        settings: The run's settings.
    """
    archive_stale_evaluations(scans, task, inventory)
    # `write_group_report` writes these again, but only for the models that still have scores.
    for table_name in ("review", "groups"):
        for path in inventory.output_dir.glob(f"group/model-*_{table_name}.tsv"):
            path.unlink()
    write_group_sources(scans, inventory.output_dir)
    summarise_cohort(scans, inventory, seed=settings.random_seed)
    compare_pairs(inventory, seed=settings.random_seed)
    write_group_report(inventory)


def _summarise_results(scans: list[Scan], context: Context) -> bool:
    """Write the group tables and report of `scans`, and return whether any scan has results."""
    settings = context.settings
    if not ParticipantFiles.find_all(settings.output_dir):
        return False
    prepare_output(settings.output_dir, source=settings.bids_dir)
    inventory = Inventory(settings.output_dir, settings.bids_dir)
    with lock_group(settings.output_dir):
        scans = refresh_stale_scans(scans, context)
        if not has_results(scans, inventory):
            return False
        write_controls(scans, inventory)
        participant_ids = dict.fromkeys(scan.participant_id for scan in scans)
        ids_with_report = [
            name
            for name in participant_ids
            if ParticipantFiles(settings.output_dir, name).report.exists()
        ]
        outcomes = process_participants(
            [], JobOptions(), context, title="Pages", extra_participant_ids=ids_with_report
        )
        report_cohort(scans, build_task(settings), inventory, settings)
    orphaned_files = [name for outcome in outcomes.values() for name in outcome.orphaned_files]
    log_orphaned_files(orphaned_files, settings.output_dir)
    return True
