"""Participant level: preprocess, classify, explain and report."""

import logging
from pathlib import Path

from bids_xai.dataset.scans import Scan
from bids_xai.errors import BadDataError, NoInputError
from bids_xai.execution.context import Context
from bids_xai.outputs.description import prepare_output
from bids_xai.outputs.inventory import Inventory
from bids_xai.outputs.names import ParticipantFiles
from bids_xai.outputs.records import SIMULATED
from bids_xai.settings import NO_MODEL, Settings
from bids_xai.workflows.locks import lock_participant
from bids_xai.workflows.messages import (
    log_flag_counts,
    log_orphaned_files,
    log_score,
    log_unscored_participants,
)
from bids_xai.workflows.planning.explainers import choose_explainers, uses_references
from bids_xai.workflows.planning.models import (
    SelectedModel,
    attach_healthy_references,
    fetch_weights,
)
from bids_xai.workflows.planning.preprocessing import plan_preprocessing
from bids_xai.workflows.planning.run_fingerprints import RunFingerprint
from bids_xai.workflows.planning.scans import (
    attach_phenotypes,
    make_empty_selection_error,
    select_scans,
)
from bids_xai.workflows.planning.space import SpaceConflictError, claim_space
from bids_xai.workflows.scan.dispatch import process_participants
from bids_xai.workflows.scan.job import JobOptions, KeyedPrediction, Outcome

logger = logging.getLogger(__name__)

MAX_LOGGED_SCORES = 10


def run_participant_level(
    pending: dict[str, RunFingerprint],
    models: list[SelectedModel],
    settings: Settings,
    scratch_directory: Path,
    *,
    all_pending: bool,
) -> None:
    """Process the `pending` participants, and raise `BadDataError` if any scan failed.

    Args:
        pending: The fingerprint of each participant who is not up to date, by participant ID.
        models: The models to apply.
        settings: The run's settings.
        scratch_directory: The directory for temporary files.
        all_pending: Whether all selected participants are pending. If so, an empty selection of
            scans is an error.
    """
    context = Context(settings, scratch_directory)
    scans = attach_phenotypes(select_scans(list(pending), context), settings)
    if not scans and all_pending:
        raise make_empty_selection_error(settings)
    require_no_errors(process_pending(scans, pending, models, context))


def process_pending(
    scans: list[Scan],
    pending: dict[str, RunFingerprint],
    models: list[SelectedModel],
    context: Context,
) -> dict[str, Outcome]:
    """Run every step on `scans` with `models`, and write the fingerprints in `pending`.

    Returns:
        The outcomes by participant ID.
    """
    settings = context.settings
    output_directory = context.settings.output_dir
    modalities = sorted({scan.modality for scan in scans})
    models = [model for model in models if model.card.modality in modalities]
    plans = {modality: plan_preprocessing(modality, models, settings) for modality in modalities}
    for model in models:
        choose_explainers(model.card, settings)
    prepare_output(output_directory, source=settings.bids_dir)
    try:
        claim_space((plan.preprocessing.space for plan in plans.values()), models, settings)
    except SpaceConflictError:
        # Another run has just set the output directory's space. A new plan uses that space.
        plans = {modality: plan_preprocessing(modality, models, settings) for modality in plans}
    models, download_errors = _fetch_model_files(models, settings)
    plans = {modality: plan.with_model_inputs(models) for modality, plan in plans.items()}
    _log_run_plan(scans, models)

    # Also regenerate the report of participants who have no remaining scans.
    ids_with_report = [
        participant_id
        for participant_id in pending
        if ParticipantFiles(output_directory, participant_id).report.exists()
    ]
    options = JobOptions(plans=plans, models=models, compute_maps=True)
    outcomes = process_participants(
        scans,
        options,
        context,
        title="People",
        extra_participant_ids=ids_with_report,
        on_outcome=_log_outcome,
    )
    for participant_id, outcome in outcomes.items():
        # A participant with only skipped scans stays incomplete, so that every run logs them.
        all_skipped = outcome.warnings and len(outcome.warnings) == len(outcome.scans)
        with lock_participant(ParticipantFiles(output_directory, participant_id)):
            is_complete = outcome.scans and not (outcome.errors or all_skipped or download_errors)
            pending[participant_id].write(complete=bool(is_complete))
    _log_summary(outcomes, settings)
    for message in download_errors:
        logger.warning("%s", message)
    if settings.model != NO_MODEL:
        log_unscored_participants(scans, outcomes)
        model_modalities = {model.card.modality for model in models}
        _log_modalities_without_model(
            [modality for modality in modalities if modality not in model_modalities], settings
        )
    return outcomes


def require_no_errors(outcomes: dict[str, Outcome], advice: str = "") -> None:
    """Raise `BadDataError`, with `advice` appended, if any of `outcomes` has an error."""
    if error_count := sum(len(outcome.errors) for outcome in outcomes.values()):
        raise BadDataError(
            f"Errors listed above: {error_count}. All other scans are finished.{advice}"
        )


def _fetch_model_files(
    models: list[SelectedModel], settings: Settings
) -> tuple[list[SelectedModel], list[str]]:
    """Download the files of `models`. Return the usable models and the download error messages."""
    available_models = []
    download_errors = []
    for model in models:
        try:
            fetch_weights(model)
        except NoInputError as error:
            if not model.is_default:
                raise
            download_errors.append(str(error))
            continue
        try:
            if uses_references(choose_explainers(model.card, settings)):
                model = attach_healthy_references(model)
        except NoInputError as error:
            download_errors.append(str(error))
        available_models.append(model)
    return available_models, list(dict.fromkeys(download_errors))


def _log_run_plan(scans: list[Scan], models: list[SelectedModel]) -> None:
    for modality in sorted({scan.modality for scan in scans}):
        model_names = [model.card.name for model in models if model.card.modality == modality]
        scan_count = sum(scan.modality == modality for scan in scans)
        logger.info(
            "%s scans: %d. Models: %s.", modality, scan_count, ", ".join(model_names) or "none"
        )
    for model in models:
        if model.card.simulated:
            logger.warning("%s: %s", model.card.name, SIMULATED)


def _log_outcome(outcome: Outcome) -> None:
    for message in outcome.warnings:
        logger.warning("%s", message)
    for message in outcome.errors:
        logger.error("%s", message)


def _log_summary(outcomes: dict[str, Outcome], settings: Settings) -> None:
    for note in dict.fromkeys(note for outcome in outcomes.values() for note in outcome.notes):
        logger.warning("%s", note)
    scores = [
        (scan, result.prediction)
        for outcome in outcomes.values()
        for (_, scan), result in outcome.scores.items()
        if isinstance(result, KeyedPrediction)
    ]
    if len(scores) <= MAX_LOGGED_SCORES:
        for scan, prediction in scores:
            log_score(scan, prediction)
    log_flag_counts(prediction for _, prediction in scores)
    orphaned_files = [name for outcome in outcomes.values() for name in outcome.orphaned_files]
    if not settings.participant_label:
        inventory = Inventory(settings.output_dir, settings.bids_dir)
        orphaned_files += (
            inventory.describe_removed_participants() + inventory.describe_orphaned_group_files()
        )
    log_orphaned_files(orphaned_files, settings.output_dir)
    if outcomes:
        report_path = ParticipantFiles(settings.output_dir, next(iter(outcomes))).report
        logger.info("Each participant has a report, such as %s", report_path)


def _log_modalities_without_model(modalities: list[str], settings: Settings) -> None:
    if modalities:
        logger.info(
            "There is no model for the %s scans, so they are only "
            "preprocessed. Train one on a labelled cohort with `bids_xai BIDS %s group`, or pass "
            "--model DIR.",
            " and ".join(modalities),
            settings.output_dir,
        )
