"""Group level: check, preprocess, train, predict, evaluate and report."""

import logging
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from bids_xai.core.modality import MODALITIES
from bids_xai.core.task import Task
from bids_xai.dataset.scans import Scan
from bids_xai.dataset.task_options import build_task
from bids_xai.errors import BadDataError, NoInputError
from bids_xai.execution.context import Context, JobError
from bids_xai.outputs.description import prepare_output
from bids_xai.outputs.inventory import Inventory
from bids_xai.outputs.names import GroupFiles, ParticipantFiles
from bids_xai.outputs.records import Check
from bids_xai.outputs.sources import get_source_status
from bids_xai.outputs.storage import read_record
from bids_xai.preprocess.dwi.protocol import choose_channels
from bids_xai.settings import Settings
from bids_xai.workflows.cohort.compare import (
    choose_default_models,
    log_confounds,
    log_metrics,
)
from bids_xai.workflows.cohort.controls import write_controls
from bids_xai.workflows.cohort.evaluate import evaluate_model
from bids_xai.workflows.cohort.plan import (
    GroupPlan,
    TooFewParticipantsError,
    filter_by_modality,
    make_split,
    plan_group,
)
from bids_xai.workflows.cohort.refresh import refresh_stale_scans
from bids_xai.workflows.cohort.sample import Sample
from bids_xai.workflows.cohort.train import check_source_overlap, train_model
from bids_xai.workflows.group_summary import report_cohort, summarise_untrainable
from bids_xai.workflows.locks import lock_group
from bids_xai.workflows.messages import (
    log_flag_counts,
    log_orphaned_files,
    log_unscored_participants,
)
from bids_xai.workflows.planning import training as planning
from bids_xai.workflows.planning.models import (
    SelectedModel,
    attach_healthy_references,
    fetch_weights,
    open_model,
)
from bids_xai.workflows.planning.scans import (
    attach_phenotypes,
    make_empty_selection_error,
    select_scans,
)
from bids_xai.workflows.planning.space import claim_space
from bids_xai.workflows.scan.dispatch import process_participants
from bids_xai.workflows.scan.job import JobOptions, KeyedPrediction, Outcome, PreprocessedScan
from bids_xai.workflows.scan.preprocess import find_preprocessed
from bids_xai.workflows.scan.segment import find_segmented

logger = logging.getLogger(__name__)


class WarningLog:
    """Logs each error and warning of the jobs once, as it arrives."""

    def __init__(self) -> None:
        self.logged_messages: set[str] = set()

    def log_outcome(self, outcome: Outcome) -> None:
        messages = outcome.errors + outcome.warnings
        for message in messages:
            if message not in self.logged_messages:
                logger.warning("%s", message)
        self.logged_messages.update(messages)


class PreprocessedCohort:
    """The preprocessed scans of a plan, and their `Sample` for each task and modality.

    Training and evaluation share each sample, because training can exclude scans from it.
    """

    def __init__(
        self, plan: GroupPlan, scans: dict[str, PreprocessedScan], settings: Settings
    ) -> None:
        self.scans = scans
        self._selected_scans = list(plan.selected_scans)
        self._settings = settings
        self._labelled_scans = {plan.task: plan.labelled_scans}
        self._samples: dict[tuple[Task, str], Sample] = {}

    def get_sample(self, task: Task, modality: str) -> Sample:
        if task not in self._labelled_scans:
            self._labelled_scans[task] = attach_phenotypes(
                self._selected_scans, self._settings, task
            )
        if (task, modality) not in self._samples:
            scans = filter_by_modality(self._labelled_scans[task], modality)
            self._samples[task, modality] = Sample.from_scans(
                scans, self.scans, task, self._settings
            )
        return self._samples[task, modality]


def run_group_level(
    participants: list[str],
    requested_models: list[SelectedModel],
    settings: Settings,
    scratch_directory: Path,
) -> bool:
    """Evaluate `requested_models`, or train new models if there are none.

    Args:
        participants: The selected participants.
        requested_models: The models of `--model`.
        settings: The run's settings.
        scratch_directory: The directory for temporary files.

    Returns:
        Whether every scan was processed without an error.
    """
    context = Context(settings, scratch_directory)
    if not (selected_scans := select_scans(participants, context)):
        raise make_empty_selection_error(settings)
    try:
        plan = plan_group(selected_scans, requested_models, settings)
    except TooFewParticipantsError as error:
        summarise_untrainable(selected_scans, error, context)
        return True
    plan = download_public_files(plan)
    prepare_output(settings.output_dir, source=settings.bids_dir)
    with lock_group(settings.output_dir):
        spaces = (scan_plan.preprocessing.space for scan_plan in plan.scan_plans.values())
        claim_space(spaces, list(plan.requested_models), settings)
        return _execute_plan(plan, context)


def _execute_plan(plan: GroupPlan, context: Context) -> bool:
    log = WarningLog()
    cohort = preprocess_cohort(plan, context, log)
    models = list(plan.requested_models) or train_models(plan, cohort, context, log)
    # An existing model can have a different input spec than a newly trained one.
    scan_plans = {
        name: scan_plan.with_model_inputs(models) for name, scan_plan in plan.scan_plans.items()
    }
    scoring_plan = replace(plan, scan_plans=scan_plans)
    has_several_inputs = any(len(scan_plan.inputs) > 1 for scan_plan in scan_plans.values())
    if has_several_inputs and not plan.requested_models:
        cohort = preprocess_cohort(scoring_plan, context, log)
    return evaluate_models(models, scoring_plan, cohort, context, log)


def download_public_files(plan: GroupPlan) -> GroupPlan:
    """Download the weights and healthy references of `plan`, and return a plan that uses them."""
    if plan.source:
        fetch_weights(plan.source)
    return replace(
        plan, requested_models=[_fetch_model_files(model) for model in plan.requested_models]
    )


def _fetch_model_files(model: SelectedModel) -> SelectedModel:
    fetch_weights(model)
    try:
        # The cohort provides references, but may have none of one class.
        return attach_healthy_references(model) if model.card.always_needs_public_heads else model
    except NoInputError as error:
        logger.warning("%s", error)
        return model


def preprocess_cohort(plan: GroupPlan, context: Context, log: WarningLog) -> PreprocessedCohort:
    """Preprocess the scans of `plan` that have no current derivatives, and return all of them."""
    settings = context.settings
    finished_scans = []
    pending_scans = []
    for scan in plan.planned_scans:
        result = find_preprocessed(scan, plan.scan_plans[scan.modality], settings)
        if result and result.is_usable(settings):
            result = find_segmented(result)
        if result:
            finished_scans.append(result)
        else:
            pending_scans.append(scan)
    options = JobOptions(plans=plan.scan_plans, write_report=False)
    outcomes = process_participants(
        pending_scans, options, context, title="Preprocessing", on_outcome=log.log_outcome
    )
    finished_scans += [result for outcome in outcomes.values() for result in outcome.scans]
    scans_by_name = {result.scan.name: result for result in finished_scans}
    return PreprocessedCohort(plan, scans_by_name, settings)


def train_models(
    plan: GroupPlan, cohort: PreprocessedCohort, context: Context, log: WarningLog
) -> list[SelectedModel]:
    """Train the untrained candidates of `plan`, and return the models of all its candidates."""
    settings = context.settings
    models = []
    for modality, candidates in plan.candidates.items():
        _train_candidates(plan, modality, cohort.get_sample(plan.task, modality), context, log)
        for candidate in candidates:
            directory = GroupFiles(settings.output_dir, candidate.name).model_dir
            card = planning.record_task(directory, plan.task)
            models.append(open_model(directory, card, settings))
    return models


def _train_candidates(
    plan: GroupPlan, modality: str, sample: Sample, context: Context, log: WarningLog
) -> None:
    settings = context.settings
    scan_plan = plan.scan_plans[modality]
    gradients = None
    if MODALITIES[modality].is_series:
        source_gradients = plan.source.card.gradients if plan.source else None
        gradients = sample.select_protocol(scan_plan.input, source_gradients)
    if plan.source:
        check_source_overlap(plan.source, sample)
    table = sample.table
    for reason in table.left_out[table.labelled & (table.left_out != "")]:
        if reason not in log.logged_messages:
            logger.warning("Left out: %s", reason)
    untrained = [
        candidate for candidate in plan.candidates[modality] if candidate in plan.untrained
    ]
    if untrained:
        log_confounds(sample)
    # Select all channel subsets first, so that an oversized one raises before any training.
    gradients_by_candidate = {
        candidate: choose_channels(gradients, candidate.channels, seed=settings.random_seed)
        if gradients and candidate.channels
        else gradients
        for candidate in untrained
    }
    error_prefix = f"After leaving out {modality} scans"
    for candidate, candidate_gradients in gradients_by_candidate.items():
        split = make_split(
            sample.included, modality, plan.task, settings, error_prefix=error_prefix
        )
        train_model(
            candidate,
            sample,
            split,
            scan_plan,
            candidate_gradients,
            plan.untrained[candidate],
            context,
        )


def evaluate_models(
    models: list[SelectedModel],
    plan: GroupPlan,
    cohort: PreprocessedCohort,
    context: Context,
    log: WarningLog,
) -> bool:
    """Score the scans of `plan` with `models`, and write the metrics and the group report.

    Returns:
        Whether every scan was processed without an error.

    Raises:
        BadDataError: If no scan could be scored.
    """
    settings = context.settings
    output_directory = settings.output_dir
    is_evaluation_only = bool(plan.requested_models)
    inventory = Inventory(output_directory, settings.bids_dir)
    current_scans = _get_current_scans(plan.labelled_scans, cohort.scans, context)
    write_controls(current_scans, inventory)
    outcomes = _score_scans(models, plan, context, log)
    scores = {key: score for outcome in outcomes.values() for key, score in outcome.scores.items()}
    log_unscored_participants(list(plan.selected_scans), outcomes)
    log_flag_counts(
        score.prediction for score in scores.values() if isinstance(score, KeyedPrediction)
    )
    for model in models:
        card = model.card
        task = build_task(settings, card.task) if is_evaluation_only else plan.task
        model_scores = {scan: score for (name, scan), score in scores.items() if name == card.name}
        # The channel subset experiment only needs the AUC.
        evaluate_maps = is_evaluation_only or not card.channel_subset
        sample = cohort.get_sample(task, card.modality)
        log_metrics(
            evaluate_model(model, sample, model_scores, context, evaluate_maps=evaluate_maps),
            output_directory,
        )
    choose_default_models(
        inventory, [] if is_evaluation_only else [model.card.name for model in models]
    )
    report_cohort(current_scans, plan.task, inventory, settings)
    orphaned_files = [name for outcome in outcomes.values() for name in outcome.orphaned_files]
    log_orphaned_files(
        inventory.describe_removed_participants()
        + inventory.describe_orphaned_group_files()
        + orphaned_files,
        output_directory,
    )
    if all(isinstance(score, JobError) for score in scores.values()):
        raise BadDataError("No scan could be classified; the reasons are listed above.")
    return not any(outcome.errors for outcome in outcomes.values())


def _get_current_scans(
    scans: Sequence[Scan], preprocessed: dict[str, PreprocessedScan], context: Context
) -> list[Scan]:
    """Return the `scans` without stale results, refreshing those of other modalities."""
    unprocessed = [scan for scan in scans if scan.name not in preprocessed]
    current_names = {scan.name for scan in refresh_stale_scans(unprocessed, context)}
    for name, result in preprocessed.items():
        # A scan that could not be read keeps its earlier derivatives.
        check = read_record(result.files.qc, Check)
        if not (check and get_source_status(result.files, check, result.scan.root).is_stale):
            current_names.add(name)
    return [scan for scan in scans if scan.name in current_names]


def _score_scans(
    models: list[SelectedModel], plan: GroupPlan, context: Context, log: WarningLog
) -> dict[str, Outcome]:
    """Score the scans of `plan` with `models`, and return the outcomes by participant ID.

    Also regenerate the reports of unselected participants who have results of a removed model.
    """
    settings = context.settings
    scans = plan.planned_scans
    inventory = Inventory(settings.output_dir, settings.bids_dir)
    selected_ids = {scan.participant_id for scan in scans}
    participant_ids = (
        files.participant_id for files in ParticipantFiles.find_all(settings.output_dir)
    )
    outdated_ids = [
        name for name in participant_ids if name not in selected_ids and inventory.is_outdated(name)
    ]
    options = JobOptions(plans=plan.scan_plans, models=models)
    return process_participants(
        scans,
        options,
        context,
        title="Scoring",
        extra_participant_ids=outdated_ids,
        on_outcome=log.log_outcome,
    )
