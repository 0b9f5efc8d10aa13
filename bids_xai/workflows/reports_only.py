"""`--reports-only`: regenerate the reports from the existing derivatives."""

import logging
from pathlib import Path

from bids_xai.dataset.symlink_tree import select_participants
from bids_xai.errors import BadDataError, NoInputError
from bids_xai.execution.context import Context, JobError
from bids_xai.execution.jobs import run_jobs
from bids_xai.outputs.inventory import Inventory
from bids_xai.outputs.names import GroupFiles, ParticipantFiles, get_cohort_table_path
from bids_xai.outputs.source_dataset import require_same_dataset
from bids_xai.settings import Settings
from bids_xai.workflows.cohort.refresh import require_current_tables
from bids_xai.workflows.messages import log_orphaned_files
from bids_xai.workflows.scan.report import regenerate_participant_report

logger = logging.getLogger(__name__)


def regenerate_reports(settings: Settings, scratch_directory: Path) -> None:
    """Regenerate the reports of `settings.analysis_level`, with jobs in `scratch_directory`.

    Raises:
        NoInputError: If the output directory has no results.
        BadDataError: If a group table is stale, or a participant's report fails.
    """
    output_directory = settings.output_dir
    is_group_level = settings.analysis_level == "group"
    has_summary = is_group_level and get_cohort_table_path(output_directory, "scans").exists()
    if not (
        has_summary
        or (GroupFiles if is_group_level else ParticipantFiles).find_all(output_directory)
    ):
        raise NoInputError(
            f"{output_directory} has no results to report. Run without --reports-only first."
        )
    require_same_dataset(output_directory, settings.bids_dir)
    if is_group_level:
        # It imports matplotlib, which most participant reports do not need.
        from bids_xai.reports.group_report import write_group_report  # noqa: PLC0415

        inventory = Inventory(output_directory, settings.bids_dir)
        require_current_tables(inventory)
        logger.info("The group report is %s", write_group_report(inventory))
        log_orphaned_files(inventory.describe_orphaned_group_files(), output_directory)
        return
    participants = select_participants(output_directory, settings.participant_label)
    results = run_jobs(
        regenerate_participant_report,
        participants,
        Context(settings, scratch_directory),
        title="Pages",
    )
    log_orphaned_files(
        [name for names in results if isinstance(names, list) for name in names], output_directory
    )
    if error_messages := [result.message for result in results if isinstance(result, JobError)]:
        raise BadDataError("\n".join(error_messages))
    logger.info("Regenerated %d reports in %s", len(participants), output_directory)
