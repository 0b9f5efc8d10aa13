"""Evaluate a model on a cohort: the prediction table, the metrics and the baselines."""

import logging
from dataclasses import replace

import numpy as np
import pandas as pd
from msgspec.structs import asdict
from scipy.special import expit

from bids_xai.core.task import Task
from bids_xai.dataset.description import is_simulated
from bids_xai.errors import BadDataError
from bids_xai.evaluation.metrics import evaluate_predictions
from bids_xai.evaluation.results import FoldTraining
from bids_xai.execution.context import Context, JobError
from bids_xai.explain.methods import METHODS
from bids_xai.files import get_sidecar_path, write_json
from bids_xai.models.card import ModelCard
from bids_xai.outputs.names import GroupFiles
from bids_xai.outputs.records import TRAINED_ON, Evaluation, ModelInfo
from bids_xai.outputs.steps import REVISIONS, Step, compute_step_key
from bids_xai.outputs.tables import list_task_columns, read_output_table, write_table
from bids_xai.settings import Settings
from bids_xai.space.template_source import find_atlas_files
from bids_xai.training.baselines import compute_block_means, fit_baselines
from bids_xai.training.cohort import Cohort
from bids_xai.training.splits import PAPER_FOLDS, split_participants
from bids_xai.workflows.cohort.measure_maps import get_map_options, measure_maps
from bids_xai.workflows.cohort.reference_directory import write_reference_directory
from bids_xai.workflows.cohort.sample import Sample, build_participant_table
from bids_xai.workflows.planning.models import SelectedModel, open_model
from bids_xai.workflows.scan.inputs import read_input
from bids_xai.workflows.scan.job import KeyedPrediction

logger = logging.getLogger(__name__)

Scores = dict[str, KeyedPrediction | JobError]
"""The prediction or error of each scan, by scan name."""
IDENTITY_COLUMNS = ["participant_id", "session_id", "scan", "split", "fold", "diagnosis"]


def evaluate_model(
    model: SelectedModel, sample: Sample, scores: Scores, context: Context, *, evaluate_maps: bool
) -> Evaluation:
    """Evaluate `model` and write its files under group/, unless they are up to date.

    Args:
        model: The model to evaluate.
        sample: The cohort's scans of the model's modality.
        scores: The model's prediction or error, by scan name.
        context: The run's settings and resources.
        evaluate_maps: Whether to also measure the quality of the model's maps.

    Returns:
        The new or cached evaluation.
    """
    settings = context.settings
    card = model.card
    files = GroupFiles(settings.output_dir, card.name)
    is_external = bool(settings.model)
    table = _build_result_table(
        sample, {scan: scores[scan] for scan in sample.usable if scan in scores}, card.task
    )
    options = get_map_options(card, settings) if evaluate_maps else None
    key = compute_step_key(
        "evaluate",
        (table.to_csv(), sample.task, is_external, settings.random_seed),
        (
            options,
            REVISIONS["explain"],
            REVISIONS["segment"],
            [method.revision for method in METHODS.values()],
        ),
        model.references.digest if settings.references and model.references else None,
        upstream_keys=[
            score.key for score in scores.values() if isinstance(score, KeyedPrediction)
        ],
        input_paths=[
            *find_atlas_files(sample.preprocessing.space),
            *filter(None, [settings.pathology_mask]),
        ],
    )
    step = Step(files.metrics, Evaluation, key)
    if (cached_evaluation := step.read_if_current()) and (
        model.references or not cached_evaluation.n_scans
    ):
        return cached_evaluation
    step.discard(files.list_files())

    test_table = table[table.split == "test"]
    training = None
    if is_external and len(test_table) and not (model.training or settings.references):
        model = _attach_cohort_references(model, sample, test_table, settings)
    if model.training and not is_external:
        training = model.training.info.folds or []
        write_table(
            files.get_table_path("splits"),
            read_output_table(model.training.get_table_path("splits")),
        )
        baselines = read_output_table(model.training.get_table_path("baselines"))
        test_table = test_table.merge(baselines, on="scan", how="left")
        if len(card.task.classes) == 2:
            test_table = _add_uncalibrated_probabilities(test_table, training)
    elif len(test_table):
        test_table = _add_local_baselines(test_table, sample, card, context)
    model_info = ModelInfo.from_card(card)
    participants = build_participant_table(test_table if is_external else sample.included)
    accuracy = evaluate_predictions(
        test_table, seed=settings.random_seed, participants=participants, task=sample.task
    )
    evaluation = Evaluation(
        **asdict(accuracy),
        explanations=measure_maps(
            model,
            sample,
            test_table,
            scores,
            options,
            context,
            is_validated=accuracy.is_shown_to_work,
        )
        if options
        else {},
        explanation_options=options,
        external=is_external,
        overlap_checked=model.training is not None,
        simulated_cohort=is_simulated(settings.bids_dir),
        model=card,
        training=training,
        preprocessing=sample.preprocessing,
        model_in_output=model.in_output,
        task=sample.task,
        name=model_info.model,
        architecture=model_info.architecture,
        simulated=model_info.simulated,
        warning=model_info.warning,
    )
    _write_tables(table, files, card, sample.task)
    return step.finish(evaluation, files.list_files())


def _build_result_table(sample: Sample, scores: Scores, task: Task) -> pd.DataFrame:
    """Return `sample.table` with the `scores` of a model for `task`.

    Only rows with split "test" enter the metrics.
    """
    table = sample.table.copy()
    results = [scores.get(scan) for scan in table.scan]
    predictions = [
        result.prediction if isinstance(result, KeyedPrediction) else None for result in results
    ]
    for name in ("probability", "log_odds", "score"):
        table[name] = np.array(
            [prediction and getattr(prediction, name) for prediction in predictions], float
        )
    task_columns = pd.DataFrame(
        [prediction.get_task_columns() if prediction else {} for prediction in predictions],
        index=table.index,
    )
    for name in list_task_columns(task):
        table[name] = task_columns.get(name, np.nan)
    table["fold"] = pd.array(
        [prediction and prediction.fold for prediction in predictions], dtype="Int64"
    )
    table["flags"] = [
        " ".join(prediction.flags.values()) if prediction else "" for prediction in predictions
    ]
    model_split = pd.Series(
        [prediction.split if prediction else "" for prediction in predictions], index=table.index
    )
    # If one scan of a participant was used in training, exclude all their scans from the test.
    training_split = table.participant_id.map(
        model_split[model_split.isin(TRAINED_ON)].groupby(table.participant_id).first()
    )
    error_messages = [result.message if isinstance(result, JobError) else "" for result in results]
    table["left_out"] = table.left_out.where(table.left_out != "", error_messages)
    table["split"] = np.where(table.left_out == "", "test", "unscored")
    table["split"] = table.split.where(training_split.isna(), training_split).where(
        model_split != ""
    )
    return table


def _add_uncalibrated_probabilities(
    test_table: pd.DataFrame, folds: list[FoldTraining]
) -> pd.DataFrame:
    by_fold = pd.DataFrame(map(asdict, folds), index=range(1, len(folds) + 1))
    by_fold = by_fold.reindex(test_table.fold.astype(float))
    raw_log_odds = (
        test_table.log_odds - by_fold.intercept.to_numpy()
    ) * by_fold.temperature.to_numpy()
    return test_table.assign(uncalibrated=expit(raw_log_odds).fillna(test_table.probability))


def _add_local_baselines(
    test_table: pd.DataFrame, sample: Sample, card: ModelCard, context: Context
) -> pd.DataFrame:
    """Cross-validate the baselines on `test_table`, since an external model has none."""
    seed = context.settings.random_seed
    try:
        split = split_participants(
            build_participant_table(test_table), sample.task, folds=PAPER_FOLDS, seed=seed
        )
    except BadDataError:
        logger.info("Too few participants to fit the baselines on this cohort.")
        return test_table

    def read_block_means(index: int) -> np.ndarray:
        scan = sample.usable[test_table.scan.iloc[index]]
        image, _ = read_input(scan.inputs[card.input].path, card.gradients, name=str(scan))
        return compute_block_means(image)

    baselines = fit_baselines(
        Cohort(test_table, read_block_means, scratch=context.scratch, task=sample.task),
        split,
        sample.get_volume_features(test_table.scan),
        sample.read_tensor_maps(test_table.scan),
    )
    return test_table.merge(baselines, on="scan", how="left")


def _attach_cohort_references(
    model: SelectedModel, sample: Sample, test_table: pd.DataFrame, settings: Settings
) -> SelectedModel:
    write_reference_directory(
        sample, model.card, settings, members=test_table, candidates={None: test_table}
    )
    return replace(model, references=open_model(model.directory, model.card, settings).references)


def _write_tables(table: pd.DataFrame, files: GroupFiles, card: ModelCard, task: Task) -> None:
    table = table.assign(sex=table.sex.map({0.0: "F", 1.0: "M"})).replace("", None)
    columns = [*IDENTITY_COLUMNS, "probability", *["score"] * bool(card.task.quantity)]
    columns += [*["value"] * (not task.classes), *list_task_columns(card.task)]
    for name, rows in (
        ("predictions", table.loc[table.split.notna(), [*columns, "flags"]]),
        ("scans", table[[*columns, "age", "sex", "site", "qc", "flags", "left_out"]]),
    ):
        path = write_table(files.get_table_path(name), rows, task=task, simulated=card.simulated)
        write_json(get_sidecar_path(path), ModelInfo.from_card(card))
