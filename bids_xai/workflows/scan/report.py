"""Write the participant report, the last step of a participant job."""

import datetime

from bids_xai.core.version import VERSION
from bids_xai.execution.context import Context
from bids_xai.files import is_intact
from bids_xai.outputs.inventory import Inventory, ParticipantResults, get_group_state
from bids_xai.outputs.names import ParticipantFiles
from bids_xai.outputs.records import ReportInfo, Visit
from bids_xai.outputs.steps import Step, compute_step_key
from bids_xai.outputs.storage import read_record
from bids_xai.reports.participant_report import build_participant_report
from bids_xai.space.template_cache import TEMPLATE_FILES
from bids_xai.space.template_source import find_cached_files
from bids_xai.workflows.locks import lock_participant


def write_participant_report(
    results: ParticipantResults,
    messages: list[str],
    *,
    draw_figures: bool,
    visits: dict[str, Visit],
    force: bool = False,
) -> None:
    """Write the participant report, unless it is up to date.

    The caller must hold the participant's lock.

    Args:
        results: The participant's current results.
        messages: The errors and notes to show.
        draw_figures: Whether to draw figures. If False, the previous report's figures are kept, and
            so are its messages if `messages` is empty.
        visits: The phenotypes by scan name.
        force: Write the report even if it is up to date.
    """
    files = results.files
    record_paths = [path for scan in results.scans for path in scan.list_record_paths()]
    spaces = sorted({scan.check.preprocessing.space for scan in results.scans})
    template_paths = [path for space in spaces for path in find_cached_files(space, TEMPLATE_FILES)]
    record_names = [path.name for path in record_paths]
    key_options = (
        VERSION,
        record_names,
        results.removed_scans,
        visits,
        get_group_state(files.output_dir),
    )
    step = Step(
        files.report_record,
        ReportInfo,
        compute_step_key("page", *key_options, input_paths=[*record_paths, *template_paths]),
    )
    previous_info = read_record(files.report_record, ReportInfo)
    current_info = step.read_if_current()
    # A group-level run keeps the messages and figures of the participant-level run.
    if previous_info and not draw_figures:
        messages = messages or previous_info.messages
        draw_figures = previous_info.figures
    draw_figures = draw_figures or any("_heatmap" in name for name in record_names)
    date = (current_info and current_info.date) or datetime.date.today().isoformat()
    info = ReportInfo(
        messages=messages,
        figures=draw_figures,
        date=date,
        visits=visits,
        gone=results.removed_scans,
    )
    if info != current_info or force or not is_intact(files.report):
        step.discard()
        # The temporary file is in the participant's directory, so that cleanup after a killed run
        # need not search the whole output directory.
        build_participant_report(results, info).save(
            files.report, temporary_path=files.report_record.with_suffix(".html")
        )
        step.finish(info)


def regenerate_participant_report(participant_id: str, context: Context) -> list[str]:
    """Rewrite a participant's report with its stored messages.

    Args:
        participant_id: The ID, with its `sub-` prefix.
        context: The run's settings.

    Returns:
        A description of each set of orphaned files, which the report omits.
    """
    inventory = Inventory(context.settings.output_dir, context.settings.bids_dir)
    with lock_participant(ParticipantFiles(inventory.output_dir, participant_id)):
        results = inventory.collect_results(participant_id)
        previous_info = read_record(results.files.report_record, ReportInfo)
        messages, visits = (
            (previous_info.messages, previous_info.visits) if previous_info else ([], {})
        )
        write_participant_report(results, messages, draw_figures=True, visits=visits, force=True)
    return results.orphaned_files
