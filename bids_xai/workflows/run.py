"""Entry points of the analysis levels, which return early if the results are up to date.

This module imports no slow dependency. Each level is imported after the scratch directory is
opened, because NumPy and torch read its environment variables on import.
"""

import logging
import os
from contextlib import AbstractContextManager
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING

from bids_xai.dataset.symlink_tree import select_participants
from bids_xai.outputs.model_names import require_model_name
from bids_xai.outputs.names import get_group_report_path
from bids_xai.settings import NO_MODEL, Settings
from bids_xai.workflows.planning.models import SelectedModel, find_fine_tune_source, find_models
from bids_xai.workflows.planning.run_fingerprints import RunFingerprint, RunFingerprinter

if TYPE_CHECKING:
    from bids_xai.workflows.scan.job import ScanRequest
    from bids_xai.workflows.single_scan import ScanOutcome

logger = logging.getLogger(__name__)


def run_participant(settings: Settings) -> None:
    """Run participant level with `settings`, for the participants who are not up to date."""
    participants = select_participants(settings.bids_dir, settings.participant_label)
    models = find_models(settings)
    pending = _find_pending_participants(participants, models, settings)
    if participants and not pending:
        _log_up_to_date(settings)
        return
    for model in models:
        require_model_name(settings.output_dir, model.card.name, model.card, pending)
    with _open_scratch_directory(settings) as scratch_directory:
        from bids_xai.workflows.participant_level import run_participant_level  # noqa: PLC0415

        run_participant_level(
            pending,
            models,
            settings,
            scratch_directory,
            all_pending=len(pending) == len(participants),
        )


def run_group(settings: Settings) -> None:
    """Run group level with `settings`. Under torchrun, ranks other than 0 only train."""
    if "LOCAL_RANK" in os.environ:
        with _open_scratch_directory(settings) as scratch_directory:
            from bids_xai.workflows.cohort.fit import run_torchrun_process  # noqa: PLC0415

            run_torchrun_process(
                settings, scratch_directory, on_rank_0=partial(_run_group, settings)
            )
    else:
        _run_group(settings)


def run_single_scan(request: "ScanRequest", settings: Settings) -> "ScanOutcome":
    """Run the participant job on the scan of `request` with `settings`, and return its results."""
    with _open_scratch_directory(settings) as scratch_directory:
        from bids_xai.workflows.single_scan import process_scan  # noqa: PLC0415

        return process_scan(request, settings, scratch_directory)


def run_reports_only(settings: Settings) -> None:
    """Regenerate the reports in `settings.output_dir` from the existing derivatives."""
    with _open_scratch_directory(settings) as scratch_directory:
        from bids_xai.workflows.reports_only import regenerate_reports  # noqa: PLC0415

        regenerate_reports(settings, scratch_directory)


def run_fetch(*, nprocs: int | None, work_directory: Path | None) -> None:
    """Fill the caches. `nprocs` and `work_directory` are the values of --nprocs and --work-dir."""
    from bids_xai.execution.scratch import THREAD_VARIABLES  # noqa: PLC0415

    # As in a run, one thread makes the results bitwise independent of the core count.
    os.environ.update(dict.fromkeys(THREAD_VARIABLES, "1"))
    from bids_xai.workflows.fetch import fetch_public_files  # noqa: PLC0415

    fetch_public_files(nprocs=nprocs, work_directory=work_directory)


def _open_scratch_directory(settings: Settings) -> AbstractContextManager[Path]:
    # This module imports filelock, which an up-to-date run does not need.
    from bids_xai.execution.scratch import open_scratch_directory  # noqa: PLC0415

    return open_scratch_directory(settings)


def _find_pending_participants(
    participants: list[str], models: list[SelectedModel], settings: Settings
) -> dict[str, RunFingerprint]:
    """Return the fingerprint of each participant who is not up to date, by participant ID."""
    fingerprinter = RunFingerprinter(settings, models)
    return {
        name: fingerprint
        for name in participants
        if not (fingerprint := fingerprinter.fingerprint_participant(name)).is_up_to_date()
    }


def _run_group(settings: Settings) -> None:
    participants = select_participants(settings.bids_dir, settings.participant_label)
    models = find_models(settings) if settings.model else []
    fingerprint = RunFingerprinter(
        settings, [*models, *filter(None, [find_fine_tune_source(settings)])]
    ).fingerprint_group(participants)
    if fingerprint.is_up_to_date():
        _log_up_to_date(settings)
    else:
        with _open_scratch_directory(settings) as scratch_directory:
            if settings.model == NO_MODEL:
                from bids_xai.workflows.group_summary import run_without_model  # noqa: PLC0415

                pending = _find_pending_participants(
                    participants, models, replace(settings, analysis_level="participant")
                )
                is_complete = run_without_model(participants, pending, settings, scratch_directory)
            else:
                from bids_xai.workflows.group_level import run_group_level  # noqa: PLC0415

                is_complete = run_group_level(participants, models, settings, scratch_directory)
        fingerprint.write(complete=is_complete)
    logger.info("The group report is %s", get_group_report_path(settings.output_dir))


def _log_up_to_date(settings: Settings) -> None:
    logger.info("Nothing to do: the results in %s are up to date.", settings.output_dir)
