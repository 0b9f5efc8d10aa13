"""The plan of a group-level run. Making it downloads, preprocesses and writes nothing."""

import logging
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, replace

import pandas as pd

from bids_xai.core.task import RegressionTask, Task
from bids_xai.dataset.phenotypes import Phenotypes, require_readable
from bids_xai.dataset.scans import Scan
from bids_xai.dataset.tables import read_table
from bids_xai.dataset.task_options import build_task
from bids_xai.errors import BadDataError, NothingSelectedError
from bids_xai.models.card import TrainingInputs
from bids_xai.outputs.model_names import require_model_name
from bids_xai.settings import Settings
from bids_xai.training.splits import check_counts, complete_split, split_participants, split_sites
from bids_xai.workflows.cohort.measure_scan import read_pathology_mask
from bids_xai.workflows.cohort.sample import (
    build_participant_table,
    build_scan_table,
    format_label_counts,
)
from bids_xai.workflows.planning import training as planning
from bids_xai.workflows.planning.explainers import choose_explainers, get_applicable_explainers
from bids_xai.workflows.planning.models import (
    SelectedModel,
    find_fine_tune_source,
)
from bids_xai.workflows.planning.preprocessing import ScanPlan, plan_preprocessing
from bids_xai.workflows.planning.scans import attach_phenotypes
from bids_xai.workflows.planning.training import Candidate

logger = logging.getLogger(__name__)


class TooFewParticipantsError(BadDataError):
    """The labels do not suffice for training."""


@dataclass(frozen=True, kw_only=True)
class GroupPlan:
    """What a group-level run trains or evaluates. Every mapping by string is by modality."""

    task: Task
    selected_scans: Sequence[Scan]
    """Without phenotypes."""
    labelled_scans: Sequence[Scan]
    """The selected scans, with their phenotypes for `task`."""
    scan_plans: Mapping[str, ScanPlan]
    requested_models: Sequence[SelectedModel]
    """The models to evaluate. Empty if the run trains."""
    source: SelectedModel | None
    """The model to fine-tune."""
    candidates: Mapping[str, Sequence[Candidate]]
    untrained: Mapping[Candidate, TrainingInputs]
    """The candidates that have no finished model."""

    @property
    def planned_scans(self) -> list[Scan]:
        """The labelled scans of the modalities in `scan_plans`."""
        return [
            scan
            for modality in self.scan_plans
            for scan in filter_by_modality(self.labelled_scans, modality)
        ]


def plan_group(
    scans: list[Scan], requested_models: list[SelectedModel], settings: Settings
) -> GroupPlan:
    """Plan the run, raising every error that is known before preprocessing.

    Args:
        scans: The selected scans, without phenotypes.
        requested_models: The models of `--model`. If there are none, the run trains.
        settings: The run's options.

    Raises:
        TooFewParticipantsError: If the run trains, and the labels do not suffice.
    """
    modalities = sorted({scan.modality for scan in scans})
    evaluated_models = _select_evaluable_models(requested_models, modalities, settings)
    task = build_task(settings, evaluated_models[0].card.task if evaluated_models else None)
    source = find_fine_tune_source(settings)
    if source:
        modalities = [
            model.card.modality for model in _select_models([source], modalities, settings)
        ]
    if evaluated_models:
        modalities = sorted({model.card.modality for model in evaluated_models})
    else:
        modalities = planning.select_training_modalities(settings, modalities)
    labelled_scans = attach_phenotypes(scans, settings, task)
    if not evaluated_models:
        if isinstance(task, RegressionTask) and not task.covariate:
            unit = Phenotypes(settings, task).find_unit(labelled_scans)
            task = replace(task, unit=unit or task.unit)
        modalities = _select_trainable_modalities(modalities, labelled_scans, task, settings)
    input_models = [source] if source else evaluated_models
    scan_plans = {
        modality: plan_preprocessing(modality, input_models, settings) for modality in modalities
    }
    if settings.pathology_mask:
        read_pathology_mask(settings.pathology_mask)
    candidates = {} if evaluated_models else planning.plan_candidates(modalities, settings, source)
    untrained: dict[Candidate, TrainingInputs] = {}
    for modality, modality_candidates in candidates.items():
        training_plan = scan_plans[modality].with_training_input(settings, source)
        modality_scans = filter_by_modality(labelled_scans, modality)
        get_applicable_explainers(modality, training_plan.input, settings)
        for candidate in modality_candidates:
            inputs = planning.collect_training_inputs(
                candidate, modality_scans, training_plan, settings
            )
            if planning.needs_training(candidate, inputs, settings):
                require_model_name(settings.output_dir, candidate.name, None)
                untrained[candidate] = inputs
                scan_plans[modality] = training_plan
    return GroupPlan(
        task=task,
        selected_scans=scans,
        labelled_scans=labelled_scans,
        scan_plans=scan_plans,
        requested_models=evaluated_models,
        source=source,
        candidates=candidates,
        untrained=untrained,
    )


def filter_by_modality(scans: Iterable[Scan], modality: str) -> list[Scan]:
    """Return those of `scans` whose BIDS suffix is `modality`."""
    return [scan for scan in scans if scan.modality == modality]


def make_split(
    table: pd.DataFrame, modality: str, task: Task, settings: Settings, *, error_prefix: str
) -> pd.DataFrame:
    """Return each fold's assignment of the participants in the scan table `table`.

    Raises:
        TooFewParticipantsError: If a class is too small. Its message starts with `error_prefix`.
    """
    folds = planning.get_fold_count(modality, settings)
    seed = settings.random_seed
    participants = build_participant_table(table)
    try:
        check_counts(participants, task, folds=folds)
    except BadDataError as error:
        labels = format_label_counts(table)
        raise TooFewParticipantsError(
            f"{error_prefix}: {error} Participants by label: {labels}."
        ) from None
    if settings.leave_one_site_out:
        return split_sites(participants, task, folds=settings.folds, seed=seed)
    if (path := settings.split_file) is None:
        return split_participants(participants, task, folds=folds, seed=seed)
    rows = read_table(path, key="participant_id", columns=("split", "fold"))
    requested_split = pd.DataFrame(row.cells for row in rows)
    return complete_split(requested_split, participants, task, seed=seed, name=str(path))


def _select_models(
    models: list[SelectedModel], modalities: list[str], settings: Settings
) -> list[SelectedModel]:
    matches = [model for model in models if model.card.modality in modalities]
    if not matches:
        raise NothingSelectedError(
            f"{settings.model or settings.fine_tune} has no model for "
            f"{' or '.join(modalities)} scans, and no others are selected."
        )
    return matches


def _select_evaluable_models(
    models: list[SelectedModel], modalities: list[str], settings: Settings
) -> list[SelectedModel]:
    matches = _select_models(models, modalities, settings) if models else []
    for model in matches:
        choose_explainers(model.card, settings)
        require_model_name(settings.output_dir, model.card.name, model.card)
    return matches


def _select_trainable_modalities(
    modalities: list[str], labelled_scans: list[Scan], task: Task, settings: Settings
) -> list[str]:
    """Skip a modality with too few participants, unless the options name it."""
    trainable_modalities = []
    errors = []
    for modality in modalities:
        scans = filter_by_modality(labelled_scans, modality)
        table = build_scan_table(scans)
        require_readable(scan for scan in scans if scan.phenotype.labelled)
        error_prefix = f"{settings.bids_dir}, {modality} scans"
        try:
            make_split(table, modality, task, settings, error_prefix=error_prefix)
        except BadDataError as error:
            errors.append(error)
        else:
            logger.info("%s: participants by label: %s.", modality, format_label_counts(table))
            trainable_modalities.append(modality)
    if errors and (not trainable_modalities or settings.modality or settings.architecture):
        raise errors[0]
    for skipped_error in errors:
        logger.warning("Skipped: %s", skipped_error)
    return trainable_modalities
