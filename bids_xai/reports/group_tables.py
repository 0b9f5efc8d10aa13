"""Builds the group report's tables from a model's scan table and metrics."""

from typing import Any

import numpy as np
import pandas as pd

from bids_xai.core.limits import NEAR_LIMIT_MARGIN
from bids_xai.core.task import Task, get_class_column
from bids_xai.evaluation.confounds import SIGNIFICANCE_LEVEL
from bids_xai.evaluation.map_assessment import assess_maps
from bids_xai.evaluation.results import Interval, MapSummary, Summary
from bids_xai.evaluation.scorers import create_scorer
from bids_xai.explain.methods import METHODS
from bids_xai.outputs.records import TRAINED_ON, Evaluation
from bids_xai.reports.content import Row
from bids_xai.reports.formatting import format_significant, strip_directories

SPLITS = ("train", "validation", "test")
NEAR_THRESHOLD_MARGIN = 0.1
MAX_GROUP_COUNT = 8
MIN_SHOWN_P_VALUE = 0.001
AGE_GAP_TITLES = {
    "corrected_age_gap": "Corrected brain-age gap (years)",
    "age_gap": "Brain-age gap (years)",
}
QC_OUTCOMES = {
    "fail": "failed the registration or image check",
    "error": "could not be read or preprocessed",
    "skipped": "skipped",
}


def build_comparison_table(
    evaluations: list[Evaluation], best_model_by_runner_up: dict[str, str]
) -> pd.DataFrame:
    """Return a table with one row for each of `evaluations`.

    `best_model_by_runner_up` maps each model that lost a comparison to the model that won it.
    """
    model_names = {evaluation.name for evaluation in evaluations}
    rows = [
        {
            "model": evaluation.name,
            "modality": evaluation.model.modality,
            "architecture": evaluation.architecture,
            "channels": evaluation.model.network.input_shape[0],
            "channel_subset": evaluation.model.channel_subset,
            "validation_loss": evaluation.get_validation_mean("loss"),
            "validation_auc": evaluation.get_validation_mean("auc"),
            "auc": evaluation.auc,
            **_get_interval_columns("auc", evaluation.intervals.get("auc")),
            "mean_absolute_error": evaluation.mean_absolute_error,
            **_get_interval_columns(
                "mean_absolute_error", evaluation.intervals.get("mean_absolute_error")
            ),
            "simulated": evaluation.simulated,
            "default": bool(evaluation.training)
            and best_model_by_runner_up.get(evaluation.name) not in model_names,
        }
        for evaluation in evaluations
    ]
    return pd.DataFrame(rows) if rows else pd.DataFrame({"model": [], "default": np.zeros(0, bool)})


def build_summary_tables(scans: pd.DataFrame, evaluation: Evaluation) -> dict[str, pd.DataFrame]:
    """Return the tables of `ModelSection.tables` by name, from `scans` and their `evaluation`."""
    groupings = evaluation.subgroups | (
        {"fold": evaluation.folds} if len(evaluation.folds) > 1 else {}
    )
    subgroups = [
        {"by": grouping, "subgroup": name}
        | _get_count_columns(summary, evaluation.task)
        | _get_metric_columns(summary)
        for grouping, groups in groupings.items()
        for name, summary in groups.items()
    ]
    explanations = [
        {
            "explainer": name,
            "scans": summary.scans,
            "believable": assess_maps(summary, model_works=evaluation.is_shown_to_work).outcome,
        }
        | _get_metric_columns(summary)
        | _get_class_deletion_columns(summary)
        for name, summary in sorted(
            evaluation.explanations.items(), key=lambda item: list(METHODS).index(item[0])
        )
    ]
    return {
        "inclusion": _build_inclusion_table(scans, evaluation),
        "cohort": _build_demographics_table(scans[scans.left_out.isna()]),
        "performance": pd.DataFrame(_build_performance_rows(evaluation)),
        "confusion": _build_confusion_table(evaluation),
        "classes": pd.DataFrame(
            {"diagnosis": name, "n_people": summary.n_positive} | _get_metric_columns(summary)
            for name, summary in evaluation.one_against_rest.items()
        ),
        "subgroups": pd.DataFrame(subgroups),
        "explanations": pd.DataFrame(explanations),
    }


def _build_confusion_table(evaluation: Evaluation) -> pd.DataFrame:
    """Return the test scans of each true class by their predicted class; empty for a quantity."""
    if evaluation.confusion_matrix is None:
        return pd.DataFrame()
    classes = evaluation.task.classes
    columns = [get_class_column(name, "predicted") for name in classes]
    table = pd.DataFrame(evaluation.confusion_matrix, pd.Index(classes, name="diagnosis"), columns)
    return table.reset_index()


def _get_count_columns(summary: Summary, task: Task) -> Row:
    """Return the participant and scan counts of `summary`, and the size of its smallest class."""
    two_classes = {"n_positive": summary.n_positive, "n_negative": summary.n_negative}
    class_counts = two_classes if len(task.classes) == 2 else {}
    smallest_group = min(class_counts.values() or summary.class_sizes or [summary.n_people])
    return {
        "n_people": summary.n_people,
        **class_counts,
        "n_scans": summary.n_scans,
        "smallest_group": smallest_group,
    }


def _get_interval_columns(name: str, interval: Interval | None) -> Row:
    """Return the columns `{name}_low` and `{name}_high` of `interval`."""
    low, high = interval or (None, None)
    return {f"{name}_low": low, f"{name}_high": high}


def _get_metric_columns(summary: Summary | MapSummary) -> Row:
    """Return each metric of `summary` that has an interval, with the interval's bounds."""
    row: Row = {}
    for name, interval in summary.intervals.items():
        row |= {name: getattr(summary, name)} | _get_interval_columns(name, interval)
    return row


def _get_class_deletion_columns(summary: MapSummary) -> Row:
    """Return the deletion share and gain of each predicted class in `summary`."""
    row: Row = {}
    for key, deletion in summary.deletion_by_class.items():
        row |= {f"deletion_share_{key}": deletion.share, f"deletion_gain_{key}": deletion.gain}
    return row


def _build_performance_rows(evaluation: Evaluation) -> list[Row]:
    """Return a row for the network and for each baseline; no rows without test scans."""
    metric = create_scorer(evaluation.task).metric
    if metric not in evaluation.intervals:
        return []
    empty_difference_columns = {"network_lead": None} | _get_interval_columns("network_lead", None)
    return [
        {"classifier": "the network"} | _get_metric_columns(evaluation) | empty_difference_columns
    ] + [
        {"classifier": baseline.name, metric: getattr(baseline, metric)}
        | _get_interval_columns(metric, baseline.interval)
        | ({} if baseline.accuracy is None else {"accuracy": baseline.accuracy})
        | {"network_lead": baseline.difference}
        | _get_interval_columns("network_lead", baseline.difference_interval)
        for baseline in filter(None, evaluation.baselines.values())
    ]


def _describe_inclusion(scan: Any, evaluation: Evaluation) -> str:
    """Return whether the table row `scan` was included in `evaluation`, or why it was not."""
    if pd.isna(scan.left_out):
        trained_on = evaluation.external and scan.split != "test"
        return "Left out: the model was trained on this person" if trained_on else "Included"
    if scan.qc in QC_OUTCOMES and pd.isna(scan.split):
        return f"Left out: {QC_OUTCOMES[scan.qc]}"
    if pd.isna(getattr(scan, "value", 0)):
        return f"Left out: no {evaluation.task}"
    if evaluation.task.classes and scan.diagnosis not in evaluation.task.classes:
        label = "no diagnosis" if pd.isna(scan.diagnosis) else f"diagnosis {scan.diagnosis}"
        return f"Left out: {label}"
    return "Left out: for a reason given in the table of scans"


def _build_inclusion_table(scans: pd.DataFrame, evaluation: Evaluation) -> pd.DataFrame:
    """Return the participant and scan counts of each inclusion outcome."""
    outcomes = [_describe_inclusion(scan, evaluation) for scan in scans.itertuples()]
    groups = scans.assign(outcome=outcomes).groupby("outcome", as_index=False)
    return groups.agg(people=("participant_id", "nunique"), scans=("scan", "size"))


def _build_demographics_table(scans: pd.DataFrame) -> pd.DataFrame:
    """Return demographics by split and diagnosis. A participant's age is the mean over scans."""
    rows = []
    for split in SPLITS:
        for diagnosis, group_scans in scans[scans.split == split].groupby(
            "diagnosis", dropna=False
        ):
            participants = group_scans.groupby("participant_id").agg(
                age=("age", "mean"), sex=("sex", "first")
            )
            ages = participants.age.agg(["mean", "std", "min", "max"]).round(1).add_prefix("age_")
            rows.append(
                {
                    "split": split,
                    "diagnosis": diagnosis,
                    "people": len(participants),
                    "scans": len(group_scans),
                }
                | ages.to_dict()
                | {
                    "female": (participants.sex == "F").sum(),
                    "male": (participants.sex == "M").sum(),
                }
            )
    return pd.DataFrame(rows)


def build_review_table(scans: pd.DataFrame, task: Task, threshold: float) -> pd.DataFrame:
    """Return all `scans` with their reasons for manual review, flagged scans first.

    With two classes in `task`, a probability of at least `threshold` predicts the positive one.
    """
    scans = scans.reindex(columns=scans.columns.union(["qc_margin", "qc_closest"], sort=False))
    predicted_class, distance = _get_decisions(scans, task, threshold)
    is_labelled = scans.diagnosis.isin(task.classes)
    is_evaluated = is_labelled & distance.notna()
    is_misclassified = is_evaluated & (predicted_class != scans.diagnosis)
    exclusion_reason = (
        scans.left_out.astype("string").fillna("").astype(object).map(strip_directories)
    )
    is_near_limit = (scans.qc == "pass") & (scans.qc_margin.astype(float) < NEAR_LIMIT_MARGIN)
    close_note = "The score is close to the threshold."
    if len(task.classes) > 2:
        close_note = "Two classes are about as likely."
    flag_rules = [
        ((exclusion_reason != "") & (is_labelled | scans.split.isna()), exclusion_reason),
        (scans["flags"].notna(), scans["flags"]),
        (is_misclassified, ""),
        (is_near_limit, "Near a limit of the check. " + scans.qc_closest.astype(str) + "."),
        (distance.abs() < NEAR_THRESHOLD_MARGIN, close_note),
    ]
    rank = np.select(
        [condition for condition, _ in flag_rules], range(len(flag_rules)), len(flag_rules)
    )
    notes = zip(*(np.where(condition, note, "") for condition, note in flag_rules), strict=True)
    table = scans.drop(columns=["left_out"]).assign(
        call=np.select([is_misclassified, is_evaluated], ["wrong", "right"], ""),
        note=[" ".join(filter(None, scan_notes)) for scan_notes in notes],
        doubtful=rank < len(flag_rules),
    )
    # Within a rank, sort errors by descending and other scans by ascending confidence.
    order = np.lexsort((distance.abs().where(~is_misclassified, -distance.abs()), rank))
    return table.iloc[order].replace({"note": {"": None}, "call": {"": None}})


def _get_decisions(
    scans: pd.DataFrame, task: Task, threshold: float
) -> tuple[pd.Series, pd.Series]:
    """Return each scan's predicted class, and its distance in probability from another."""
    if len(task.classes) > 2:
        ranked = np.sort(scans[task.get_score_columns()].to_numpy(dtype=float))
        return scans.prediction, pd.Series((ranked[:, -1] - ranked[:, -2]) / 2, scans.index)
    distance = scans.probability.astype(float) - threshold
    return (distance >= 0).map({True: task.positive, False: task.negative}), distance


def choose_grouped_score(scans: pd.DataFrame, task: Task) -> tuple[str, str]:
    """Return the column of `scans` that is compared between diagnoses, and its title."""
    for column, title in AGE_GAP_TITLES.items():
        if column in scans and scans[column].notna().any():
            return column, title
    if task.quantity:
        return "score", task.unit or "Score"
    return "probability", f"Probability of {task.positive}"


def compute_scores_by_group(scans: pd.DataFrame, column: str) -> dict[str, list[float]]:
    """Return each participant's mean of `column` by diagnosis, without the training cohort.

    The groups are sorted by median. Diagnoses beyond `MAX_GROUP_COUNT` are pooled as "Others".
    """
    if column not in scans:
        return {}
    rows = scans[scans.split.notna() & ~scans.split.isin(TRAINED_ON) & scans[column].notna()]
    diagnoses = rows.diagnosis.fillna(
        "No diagnosis" if rows.diagnosis.notna().any() else "Everyone"
    )
    group_names = diagnoses.where(
        diagnoses.isin(diagnoses.value_counts().index[:MAX_GROUP_COUNT]), "Others"
    )
    means = rows.groupby([group_names, "participant_id"])[column].mean()
    groups = {str(name): group_means.tolist() for name, group_means in means.groupby(level=0)}
    return dict(sorted(groups.items(), key=lambda item: float(np.median(item[1]))))


def build_quartile_table(groups: dict[str, list[float]]) -> pd.DataFrame:
    """Return the size and the score quartiles of each of `groups`."""
    rows = [
        (name, len(scores), *np.percentile(scores, [25, 50, 75])) for name, scores in groups.items()
    ]
    return pd.DataFrame(
        rows, columns=["diagnosis", "people", "lower_quartile", "median", "upper_quartile"]
    )


def format_p_value(p_value: float | None) -> str:
    """Return `p_value` with two significant digits, never rounded up to `SIGNIFICANCE_LEVEL`.

    >>> [format_p_value(p_value) for p_value in (2e-5, 0.0263, 0.04999, 0.05, 1.0)]
    ['<0.001', '0.026', '<0.05', '0.05', '1']
    """
    text = format_significant(p_value)
    if p_value is None:
        return text
    if p_value < MIN_SHOWN_P_VALUE:
        return f"<{MIN_SHOWN_P_VALUE}"
    return f"<{text}" if p_value < SIGNIFICANCE_LEVEL <= float(text) else text
