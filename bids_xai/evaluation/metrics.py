"""A model's test metrics with confidence intervals. Each participant has the same weight."""

from typing import Any

import numpy as np
import pandas as pd
from msgspec.structs import asdict, replace

from bids_xai.core.task import BinaryTask, Task, get_class_column
from bids_xai.evaluation.comparison import compare_with_baselines
from bids_xai.evaluation.confounds import find_confounds
from bids_xai.evaluation.estimation import (
    estimate_metrics,
    prepare_rows,
    split_estimates,
    summarise_rows,
)
from bids_xai.evaluation.intervals import Estimate
from bids_xai.evaluation.results import (
    Accuracy,
    AgeGap,
    CalibrationCurve,
    Confound,
    QuantityFit,
    Summary,
)
from bids_xai.evaluation.scorers import (
    THRESHOLD,
    Scorer,
    compute_weighted_correlation,
    create_scorer,
    encode_bins,
    get_participant_ids,
    sum_bin_errors,
)
from bids_xai.evaluation.weights import (
    compute_participant_weights,
    compute_prevalence,
    encode_sites,
)

AGE_BANDS = {"under 60": 0, "60 to 69": 60, "70 to 79": 70, "80 and over": 80}
AGE_GAP_COLUMNS = {"raw": "age_gap", "corrected": "corrected_age_gap"}
MIN_REGRESSION_PARTICIPANTS = 3


def compute_overall_metrics(
    test_rows: pd.DataFrame, participants: pd.DataFrame, task: Task, *, seed: int
) -> Accuracy:
    """Return the overall and within-site metrics. See `evaluate_predictions` for arguments."""
    rows = prepare_rows(test_rows)
    scorer = create_scorer(task)
    fields = asdict(summarise_rows(rows, scorer, seed))
    confounds = find_confounds(participants, task)
    within_site = Estimate(None, None)
    if encode_sites(participants).any():
        name = scorer.within_site_metric
        within_site = estimate_metrics(
            lambda weights: {name: scorer.compute_within_site(rows, weights)}, rows, scorer, seed
        )[name]
        fields[name] = within_site.value
        fields["intervals"][name] = within_site.interval
    return Accuracy(
        **fields,
        pooled_folds=rows.pool.nunique() == 1,
        confounds=confounds,
        site_warning=_format_site_warning(confounds, within_site, scorer),
        **TASK_FIELDS[task.kind](rows, scorer, seed),
    )


def evaluate_predictions(
    test_rows: pd.DataFrame,
    *,
    seed: int,
    participants: pd.DataFrame | None = None,
    task: Task | None = None,
) -> Accuracy:
    """Measure how well scores agree with the true labels or values.

    Args:
        test_rows: A row for each test scan, with participant_id, label, age, sex and the task's
            `get_score_columns`; for a regression also value; and optionally site, fold,
            uncalibrated, the age gaps and each baseline's scores.
        seed: The seed of the bootstrap.
        participants: The cohort to test for confounds; by default the test participants.
        task: What is predicted; by default AD against CN.

    Returns:
        The overall metrics, with those of the subgroups, folds and baselines.
    """
    if test_rows.empty:
        return Accuracy()
    rows = prepare_rows(test_rows)
    scorer = create_scorer(task or BinaryTask())
    participants = rows.drop_duplicates("participant_id") if participants is None else participants
    folds = rows.groupby("fold") if "fold" in rows else []
    return replace(
        compute_overall_metrics(rows, participants, scorer.task, seed=seed),
        subgroups=_summarise_subgroups(rows, scorer, seed),
        folds={str(fold): summarise_rows(fold_rows, scorer, seed) for fold, fold_rows in folds},
        baselines=compare_with_baselines(rows, scorer, seed),
    )


def _summarise_subgroups(
    rows: pd.DataFrame, scorer: Scorer, seed: int
) -> dict[str, dict[str, Summary]]:
    edges = [*AGE_BANDS.values(), np.inf]
    groupings = {
        "sex": rows.sex.map({0: "female", 1: "male"}),
        "age": pd.cut(rows.age.astype(float), edges, right=False, labels=list(AGE_BANDS)),
    }
    if "site" in rows:
        groupings["site"] = rows.site
    return {
        name: {
            str(key): summarise_rows(subgroup_rows, scorer, seed, with_roc=False)
            for key, subgroup_rows in rows.groupby(keys, observed=True)
        }
        for name, keys in groupings.items()
        if keys.notna().any()
    }


def _format_site_warning(
    confounds: list[Confound], within_site: Estimate, scorer: Scorer
) -> str | None:
    """Return a warning if site is in `confounds` and `within_site` is not above chance."""
    value, interval = within_site
    if all(confound.name != "site" for confound in confounds) or (
        interval and interval[0] > scorer.chance_level
    ):
        return None
    evidence = "no site has test people of both classes"
    if len(scorer.task.classes) != 2:
        evidence = "no site has test people with different labels"
    if interval:
        evidence = (
            f"{scorer.within_site_title} {value:.2f}, 95% interval {interval[0]:.2f} to "
            f"{interval[1]:.2f}"
        )
    return (
        f"The result does not survive within sites. The site predicts the label, and the model "
        f"has not been shown to {scorer.describe_skill()} among people of one site "
        f"({evidence}). Its scores and maps may show the scanner."
    )


def _describe_classes(rows: pd.DataFrame, scorer: Scorer) -> dict[str, Any]:
    class_count = len(scorer.task.classes)
    matrix = np.zeros((class_count, class_count), int)
    np.add.at(matrix, (rows.label, scorer.predict_labels(rows)), 1)
    is_target = rows.label.to_numpy() == scorer.task.target_index
    return {
        "confusion_matrix": matrix.tolist(),
        "test_prevalence": compute_prevalence(get_participant_ids(rows), is_target),
    }


def _describe_two_classes(rows: pd.DataFrame, scorer: Scorer, seed: int) -> dict[str, Any]:
    curves = {
        stage: _compute_calibration_curve(rows, column) if column in rows else None
        for stage, column in (("after", "probability"), ("before", "uncalibrated"))
    }
    return _describe_classes(rows, scorer) | {"calibration": curves, "threshold": THRESHOLD}


def _describe_several_classes(rows: pd.DataFrame, scorer: Scorer, seed: int) -> dict[str, Any]:
    """Evaluate each class against the rest. A scan is positive if that class is the likeliest."""
    binary_scorer = create_scorer(BinaryTask())
    predicted_labels = scorer.predict_labels(rows)
    summaries = {}
    curves = {}
    for label, name in enumerate(scorer.task.classes):
        binary_rows = rows.assign(
            label=(rows.label == label).astype(int), probability=rows[get_class_column(name)]
        )
        by_score = summarise_rows(binary_rows, binary_scorer, seed)
        decision_rows = binary_rows.assign(probability=predicted_labels == label)
        by_decision = summarise_rows(decision_rows, binary_scorer, seed, with_roc=False)
        recalls = ("balanced_accuracy", "sensitivity", "specificity")
        summaries[name] = replace(
            by_score,
            **{recall: getattr(by_decision, recall) for recall in recalls},
            intervals=by_score.intervals
            | {recall: by_decision.intervals[recall] for recall in recalls},
        )
        curves[name] = _compute_calibration_curve(binary_rows, "probability")
    return _describe_classes(rows, scorer) | {"one_against_rest": summaries, "calibration": curves}


def _describe_quantity(rows: pd.DataFrame, scorer: Scorer, seed: int) -> dict[str, Any]:
    if (participant_count := rows.participant_id.nunique()) < MIN_REGRESSION_PARTICIPANTS:
        return {}
    compute_own_metrics = scorer.make_metrics(rows)
    compute_constant_metrics = scorer.make_metrics(rows.assign(score=rows.value.median()))

    def compute_metrics(weights: np.ndarray) -> dict[str, np.ndarray]:
        metrics = compute_own_metrics(weights)
        constant_error = compute_constant_metrics(weights)["mean_absolute_error"]
        lead = constant_error - metrics["mean_absolute_error"]
        return metrics | {"constant_error": constant_error, "lead": lead}

    estimates = estimate_metrics(compute_metrics, rows, scorer, seed)
    return {
        "quantity": QuantityFit(**split_estimates(estimates), n_people=participant_count),
        "age_gaps": {
            name: _summarise_age_gap(rows, column, scorer, seed)
            for name, column in AGE_GAP_COLUMNS.items()
            if column in rows and rows[column].notna().all()
        },
    }


def _summarise_age_gap(rows: pd.DataFrame, column: str, scorer: Scorer, seed: int) -> AgeGap:
    gaps = rows[column].to_numpy(dtype=float)
    ages = rows.value.to_numpy(dtype=float)

    def compute_metrics(weights: np.ndarray) -> dict[str, np.ndarray]:
        return {
            "mean": weights @ gaps / weights.sum(axis=-1),
            "age_correlation": compute_weighted_correlation(gaps, ages, weights),
        }

    return AgeGap(**split_estimates(estimate_metrics(compute_metrics, rows, scorer, seed)))


def _compute_calibration_curve(rows: pd.DataFrame, column: str) -> CalibrationCurve:
    labels = rows.label.to_numpy()
    scores = rows[column].to_numpy(dtype=float)
    weights = compute_participant_weights(get_participant_ids(rows))
    bin_weights = encode_bins(scores).T * weights
    bin_weights = bin_weights[bin_weights.any(axis=1)]
    bin_sizes = bin_weights.sum(axis=1)
    return CalibrationCurve(
        predicted=(bin_weights @ scores / bin_sizes).tolist(),
        observed=(bin_weights @ labels / bin_sizes).tolist(),
        people=bin_sizes.tolist(),
        calibration_error=float(sum_bin_errors(labels, scores, weights) / weights.sum()),
    )


TASK_FIELDS = {
    "binary": _describe_two_classes,
    "multiclass": _describe_several_classes,
    "regression": _describe_quantity,
}
"""For each kind of task, the function that returns its own fields of `Accuracy`."""
