"""A scorer's metrics with their intervals, for one set of test scans."""

from typing import Any

import numpy as np
import pandas as pd

from bids_xai.evaluation.auc import sum_weights_by_score
from bids_xai.evaluation.intervals import (
    Estimate,
    compute_bootstrap_estimates,
    compute_wilson_interval,
)
from bids_xai.evaluation.results import Roc, Summary
from bids_xai.evaluation.scorers import MetricFunction, Scorer, get_participant_ids
from bids_xai.evaluation.weights import compute_participant_weights

FOLD_TOLERANCE_PARTICIPANTS = 1.5
FOLD_TOLERANCE_FRACTION = 0.05
"""The maximum deviation of a fold's class count from its expectation in a stratified split."""


def prepare_rows(test_rows: pd.DataFrame) -> pd.DataFrame:
    """Return `test_rows` with integer labels, and the `pool` within which scores are compared."""
    rows = test_rows.reset_index(drop=True).astype({"label": int})
    return rows.assign(pool=_assign_pools(rows))


def _assign_pools(rows: pd.DataFrame) -> np.ndarray:
    """Return a pool index per row: 0 if the folds have similar prevalence, else the fold's index.

    Each fold's network has its own offset. If prevalence differs between folds, as it does between
    sites, a pooled AUC would measure those offsets.
    """
    folds = pd.factorize(rows.fold, use_na_sentinel=False)[0] if "fold" in rows else 0 * rows.label
    counts = np.zeros((folds.max() + 1, rows.label.max() + 1))
    np.add.at(counts, (folds, rows.label), compute_participant_weights(get_participant_ids(rows)))
    fold_sizes = counts.sum(axis=1, keepdims=True)
    excess = np.abs(counts - fold_sizes * counts.sum(axis=0) / counts.sum())
    tolerance = np.maximum(FOLD_TOLERANCE_PARTICIPANTS, FOLD_TOLERANCE_FRACTION * fold_sizes)
    return np.asarray(folds) * (not (excess <= tolerance).all())


def estimate_metrics(
    compute_metrics: MetricFunction, rows: pd.DataFrame, scorer: Scorer, seed: int
) -> dict[str, Estimate]:
    """Return bootstrap estimates, with intervals widened to include the Wilson interval.

    The bootstrap alone gives the interval [1, 1] for a small, perfectly classified sample.
    """
    estimates = compute_bootstrap_estimates(
        compute_metrics, get_participant_ids(rows), rows.label.to_numpy(), seed
    )
    sizes = scorer.compute_sample_sizes(rows)
    for name, (value, interval) in estimates.items():
        if name in sizes and value is not None and interval:
            bounds = *interval, *compute_wilson_interval(value, sizes[name])
            estimates[name] = Estimate(value, (min(bounds), max(bounds)))
        elif rows.groupby("label").participant_id.nunique().min() < 2:
            estimates[name] = Estimate(value, None)  # a class of one has no sampling variance
    return estimates


def split_estimates(estimates: dict[str, Estimate]) -> dict[str, Any]:
    """Return the fields of a record that has each of `estimates`, and their `intervals`."""
    values = {name: estimate.value for name, estimate in estimates.items()}
    return values | {"intervals": {name: estimate.interval for name, estimate in estimates.items()}}


def summarise_rows(
    rows: pd.DataFrame, scorer: Scorer, seed: int, *, with_roc: bool = True
) -> Summary:
    """Return the metrics and the participant counts of `rows`, from `prepare_rows`."""
    estimates = estimate_metrics(scorer.make_metrics(rows), rows, scorer, seed)
    labels = rows.groupby("participant_id").label.max()
    class_sizes = [int((labels == label).sum()) for label in range(len(scorer.task.classes))]
    positive_count = class_sizes[scorer.task.target_index] if class_sizes else 0
    return Summary(
        **split_estimates(estimates),
        n_people=len(labels),
        n_positive=positive_count,
        n_negative=sum(class_sizes) - positive_count,
        n_scans=len(rows),
        class_sizes=class_sizes,
        roc=compute_roc(rows, scorer) if with_roc else None,
    )


def compute_roc(rows: pd.DataFrame, scorer: Scorer, baseline: str | None = None) -> Roc | None:
    """Return the ROC curve of the network or of `baseline`; None unless two classes have one."""
    if len(scorer.task.classes) != 2 or rows.label.nunique() < 2 or rows.pool.nunique() > 1:
        return None
    weights = compute_participant_weights(get_participant_ids(rows))
    scores = scorer.read_scores(rows, baseline)[:, 0]
    totals = sum_weights_by_score(rows.label.to_numpy(), scores, weights)
    return Roc(
        *([0.0, *(total[::-1].cumsum() / total.sum()).round(4).tolist()] for total in totals)
    )
