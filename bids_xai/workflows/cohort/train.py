"""Train one model, and store it with its references. Both directories are private."""

import logging
import math
import platform
from contextlib import suppress
from dataclasses import asdict, replace

import numpy as np
import pandas as pd
import torch

from bids_xai.core.input_spec import GradientTable
from bids_xai.core.task import Task
from bids_xai.core.version import VERSION
from bids_xai.dataset.description import is_simulated
from bids_xai.dataset.phenotypes import format_names
from bids_xai.errors import BadDataError, UserError
from bids_xai.evaluation.metrics import compute_overall_metrics
from bids_xai.evaluation.results import Accuracy
from bids_xai.evaluation.scorers import THRESHOLD
from bids_xai.execution.context import Context
from bids_xai.files import remove_path, write_atomically
from bids_xai.models.card import (
    AgeBias,
    Imported,
    ModelCard,
    Provenance,
    ScoreHistogram,
    TrainingInputs,
    read_card,
    write_private_notice,
)
from bids_xai.models.imported import ImportedNetwork
from bids_xai.models.published import find_published
from bids_xai.models.storage import AnyNetwork, save_model
from bids_xai.outputs.inventory import Inventory
from bids_xai.outputs.names import GroupFiles
from bids_xai.outputs.records import TRAINED_ON
from bids_xai.training.baselines import fit_baselines
from bids_xai.training.calibration import Prevalence, fit_age_bias
from bids_xai.training.cohort import MIN_AGGREGATE_SIZE
from bids_xai.training.objectives import create_objective
from bids_xai.training.scaling import resample_template
from bids_xai.workflows.cohort.fit import TrainingJob, fit_folds
from bids_xai.workflows.cohort.reference_directory import write_reference_directory
from bids_xai.workflows.cohort.sample import Sample, build_participant_table
from bids_xai.workflows.planning.models import SelectedModel
from bids_xai.workflows.planning.preprocessing import ScanPlan
from bids_xai.workflows.planning.training import Candidate
from bids_xai.workflows.scan.training_membership import find_cohort_member

logger = logging.getLogger(__name__)

HISTOGRAM_EDGES = np.linspace(0, 1, 11)
AGE_STEP = 5
"""The age range is rounded outward to multiples of this, so that it reveals no individual age."""


def check_source_overlap(source: SelectedModel, sample: Sample) -> None:
    """Check that the model `source` was not trained on participants of `sample`.

    Their labels would leak into the test set. If the source's cohort is unknown, log a warning.

    Raises:
        BadDataError: If the cohorts overlap.
    """
    name = source.card.name
    if source.training is None:
        published = find_published(source.card.published)
        cohort = published.trained_on if published else "a cohort that is not available"
        logger.warning(
            "%s was trained on %s. We cannot tell whether any of these scans were among those; if "
            "so, the test metrics will be inflated.",
            name,
            cohort,
        )
        return
    scans = (sample.usable[scan] for scan in sample.included.scan)
    overlapping_ids = {
        scan.scan.participant_id
        for scan in scans
        if (member := find_cohort_member(scan, source.training))
        and (member.split in TRAINED_ON or source.card.folds > 1)
    }
    if overlapping_ids:
        raise BadDataError(
            f"{name} was trained on {format_names(sorted(overlapping_ids))}, who would be no "
            "fair test. Select the other participants with --participant-label, or fine-tune "
            "another model."
        )


def train_model(
    candidate: Candidate,
    sample: Sample,
    split: pd.DataFrame,
    plan: ScanPlan,
    gradients: GradientTable | None,
    inputs: TrainingInputs,
    context: Context,
) -> None:
    """Train `candidate`, and write its model directory and its reference directory.

    Args:
        candidate: The model's name and architecture, and the model to fine-tune, if any.
        sample: The cohort. Only its included scans are used.
        split: Each fold's assignment of the participants.
        plan: The preprocessing and input spec.
        gradients: The gradient table of a diffusion model, otherwise None.
        inputs: The training inputs to record in the model's provenance.
        context: The run's settings and resources.
    """
    settings = context.settings
    task = sample.task.with_target(None)  # --target-class holds for one run, and is not stored.
    table = sample.included
    files = GroupFiles(settings.output_dir, candidate.name)
    table["input"] = [sample.usable[name].inputs[plan.input].path for name in table.scan]
    source = candidate.source
    template = (
        None if gradients or source else resample_template(plan.preprocessing.space, plan.input)
    )
    job = TrainingJob(
        candidate.architecture, task, table, split, gradients, template, files.checkpoints, source
    )
    logger.info("Training %s on %d scans.", candidate.name, len(table))
    cohort, fit_results = fit_folds(job, context)

    # For each fold: every scan's split there, and its score from that fold's network.
    objective = create_objective(cohort, np.arange(len(cohort)))
    tables_by_fold = {}
    age_bias = []
    for (fold, rows), result in zip(split.groupby("fold"), fit_results, strict=True):
        fold_table = table.merge(rows, on="participant_id")
        fold_table[task.get_score_columns()] = objective.convert_scores(result.scores)
        tables_by_fold[fold] = fold_table
        validation_table = fold_table[fold_table.split == "validation"]
        age_bias += list_age_bias(validation_table, result.validation_scores, task)
    test_table = pd.concat(rows[rows.split == "test"] for rows in tables_by_fold.values())
    accuracy = compute_overall_metrics(
        test_table, build_participant_table(table), task, seed=settings.random_seed
    )
    shares = _list_class_shares(fit_results[0].summary.prevalence)
    card = ModelCard(
        name=candidate.name,
        modality=plan.preprocessing.modality,
        task=task,
        network=fit_results[0].network.spec,
        folds=len(fit_results),
        preprocessing=replace(plan.preprocessing, preprocessor=sample.most_common_preprocessor),
        input=plan.input,
        gradients=gradients,
        covariates=tuple(
            sorted({name for result in fit_results for name in result.summary.covariates})
        ),
        threshold=THRESHOLD,
        prevalence=shares[-1],
        class_prevalences=shares if len(shares) > 2 else (),
        age_bias=tuple(age_bias),
        simulated=is_simulated(settings.bids_dir),
        ages=_compute_age_range(table),
        test_scores=_build_score_histogram(test_table, accuracy, task),
        site_warning=accuracy.site_warning,
        imported=_build_import_info(source.card, fit_results[0].network) if source else None,
        tuned_from=source.card.name if source else None,
        source_is_private=source.card.is_private if source else None,
        provenance=Provenance(
            inputs=inputs,
            recipe=asdict(job.get_recipe(settings)),
            people=table.participant_id.nunique(),
            scans=len(table),
            software={
                "bids_xai": VERSION,
                "torch": str(torch.__version__),
                "python": platform.python_version(),
            },
        ),
    )
    _log_missing_covariates(card, table, supports_covariates=not (source or gradients))

    with suppress(UserError):  # There is no previous model, or it is unreadable.
        previous_card = read_card(files.model_dir, verify=False)
        Inventory(settings.output_dir, settings.bids_dir).invalidate_model_results(previous_card)
    with write_atomically(files.model_dir) as directory:
        card = save_model(directory, card, [result.network for result in fit_results])
        write_private_notice(directory)
        write_reference_directory(
            sample,
            card,
            settings,
            members=_build_member_table(tables_by_fold, test_table),
            candidates={fold: rows[rows.split == "train"] for fold, rows in tables_by_fold.items()},
            training=[result.summary for result in fit_results],
            tables={
                "splits": split,
                "baselines": fit_baselines(
                    cohort,
                    split,
                    sample.get_volume_features(table.scan),
                    sample.read_tensor_maps(table.scan),
                ),
            },
        )
    remove_path(files.checkpoints)


def list_age_bias(rows: pd.DataFrame, estimates: np.ndarray, task: Task) -> list[AgeBias]:
    """Return the bias of the `estimates` of the scans in `rows`; nothing unless `task` is age."""
    if task.covariate != "age":
        return []
    participants = rows.participant_id.to_numpy(dtype=str)
    return [fit_age_bias(estimates, rows.value.to_numpy(dtype=float), participants)]


def summarise_test_result(accuracy: Accuracy, *, digits: int) -> ScoreHistogram:
    """Return the headline figures of `accuracy`, rounded to `digits`, without a histogram."""

    def round_value(value: float | None) -> float | None:
        return value and round(value, digits)

    def round_interval(name: str) -> tuple[float, float] | None:
        interval = accuracy.intervals.get(name)
        return interval and (round(interval[0], digits), round(interval[1], digits))

    return ScoreHistogram(
        people=accuracy.n_people,
        auc=round_value(accuracy.auc),
        auc_within_site=round_value(accuracy.auc_within_site),
        auc_interval=round_interval("auc"),
        mean_absolute_error=round_value(accuracy.mean_absolute_error),
        error_interval=round_interval("mean_absolute_error"),
        constant_error=round_value(accuracy.quantity.constant_error if accuracy.quantity else None),
        beats_a_constant=accuracy.quantity.beats_a_constant if accuracy.quantity else None,
        edges=[],
        counts={},
    )


def _list_class_shares(prevalence: Prevalence) -> tuple[float, ...]:
    """Return the share of every class, rounded. A regression has one group."""
    shares = np.atleast_1d(prevalence).tolist()
    return tuple(round(share, 3) for share in (1.0 - sum(shares), *shares))


def _build_import_info(source: ModelCard, network: AnyNetwork) -> Imported | None:
    if not (source.imported and isinstance(network, ImportedNetwork)):
        return None
    return replace(source.imported, has_feature_maps=network.graph.last_feature_map is not None)


def _log_missing_covariates(
    card: ModelCard, table: pd.DataFrame, *, supports_covariates: bool
) -> None:
    for name in ("age", "sex") if supports_covariates else ():
        if name == card.task.covariate:
            continue
        missing_ids = list(table.participant_id[table[name].isna()].unique())
        if name not in card.covariates:
            logger.info(
                "%s is trained without %s: most scans lack it, or it does not vary.",
                card.name,
                name,
            )
        elif missing_ids:
            logger.warning(
                "No %s is known for %s. The cohort mean is imputed, and their scores are flagged.",
                name,
                format_names(missing_ids),
            )


def _build_member_table(
    tables_by_fold: dict[int, pd.DataFrame], test_table: pd.DataFrame
) -> pd.DataFrame:
    """Return each scan with its test fold. A scan without one keeps its split in fold 1."""
    untested = tables_by_fold[1][~tables_by_fold[1].scan.isin(test_table.scan)]
    return pd.concat(
        [test_table, untested if len(tables_by_fold) == 1 else untested.assign(fold=None)]
    )


def _compute_age_range(table: pd.DataFrame) -> tuple[float, float] | None:
    rows_with_age = table.dropna(subset="age")
    if rows_with_age.participant_id.nunique() < MIN_AGGREGATE_SIZE:
        return None
    low = rows_with_age.age.min() / AGE_STEP
    high = rows_with_age.age.max() / AGE_STEP
    return AGE_STEP * float(math.floor(low)), AGE_STEP * float(math.ceil(high))


def _build_score_histogram(
    test_table: pd.DataFrame, accuracy: Accuracy, task: Task
) -> ScoreHistogram | None:
    """Count one score per participant: by class if all reach `MIN_AGGREGATE_SIZE`, else pooled."""
    participants = test_table.drop_duplicates("participant_id")
    if len(participants) < MIN_AGGREGATE_SIZE or not (
        accuracy.auc is not None or accuracy.quantity
    ):
        return None
    result = summarise_test_result(accuracy, digits=3)
    if not task.classes:
        return result
    groups = dict(list(participants.groupby("diagnosis")))
    if min(map(len, groups.values())) < MIN_AGGREGATE_SIZE:
        groups = {"all": participants}
    column = task.get_score_columns()[-1]
    counts = {
        name: np.histogram(rows[column], HISTOGRAM_EDGES)[0].tolist()
        for name, rows in groups.items()
    }
    return replace(result, edges=HISTOGRAM_EDGES.round(1).tolist(), counts=counts)
