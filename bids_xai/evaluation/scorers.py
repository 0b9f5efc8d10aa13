"""Each task's metrics, as functions of scan weights so that they can be bootstrapped.

A scorer reads a table with a row for each test scan: `participant_id`, `label` or `value`, `pool`,
and the task's `get_score_columns` for the network and for each baseline.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable
from functools import partial
from typing import Any, ClassVar

import numpy as np
import pandas as pd
from scipy.special import log_softmax, logsumexp, softmax

from bids_xai.core.task import Task, join_names
from bids_xai.evaluation.auc import (
    compute_auc,
    compute_defined_mean,
    compute_mean_auc,
    divide_or_nan,
    make_auc_sample_size,
)
from bids_xai.evaluation.weights import compute_participant_weights, encode_sites

THRESHOLD = 0.5
CALIBRATION_BINS = 10
MIN_PROBABILITY = 1e-12

MetricFunction = Callable[[np.ndarray], dict[str, np.ndarray]]
"""Maps scan weights (..., scans) to each metric (...) by name; NaN if it is undefined."""


class Scorer(ABC):
    """Measures scores against the true labels or values of `task`."""

    metric: ClassVar[str]
    """The field of `Summary` by which models are compared."""
    metric_title: ClassVar[str]
    sign: ClassVar[int]
    """1 if a higher `metric` is better, and -1 if a lower one is."""
    within_site_metric: ClassVar[str]
    within_site_title: ClassVar[str]
    chance_level: ClassVar[float]
    """The `within_site_metric` of a model that knows only the site."""

    def __init__(self, task: Task) -> None:
        self.task = task

    def read_scores(self, rows: pd.DataFrame, baseline: str | None = None) -> np.ndarray:
        """Return the scores (scans, columns) of the network in `rows`, or those of `baseline`."""
        return rows[self.task.get_score_columns(baseline)].to_numpy(dtype=float)

    @abstractmethod
    def make_metrics(self, rows: pd.DataFrame, baseline: str | None = None) -> MetricFunction:
        """Return the metrics of the network in `rows`, or those of `baseline`."""

    @abstractmethod
    def compute_within_site(self, rows: pd.DataFrame, weights: np.ndarray) -> np.ndarray:
        """Return `within_site_metric`, which compares only scans of one site."""

    @abstractmethod
    def compute_sample_sizes(self, rows: pd.DataFrame) -> dict[str, Any]:
        """Return the Wilson interval's sample size for each metric that is a proportion."""

    @abstractmethod
    def predict_labels(self, rows: pd.DataFrame, baseline: str | None = None) -> np.ndarray:
        """Return the predicted label of each of `rows`."""

    @abstractmethod
    def combine_scores(self, first: np.ndarray, second: np.ndarray) -> np.ndarray:
        """Return the average of two models' scores. It has no parameter to fit."""

    @abstractmethod
    def convert_outputs(self, outputs: np.ndarray) -> np.ndarray:
        """Return the scores (scans, columns) of a network's `outputs` (scans, outputs)."""

    @abstractmethod
    def encode_truth(self, rows: pd.DataFrame) -> np.ndarray:
        """Return the direction (scans, outputs) in which training moves each scan's outputs."""

    @abstractmethod
    def compute_confidence(self, rows: pd.DataFrame, outputs: np.ndarray) -> np.ndarray:
        """Return how well a network's `outputs` fit the truth in `rows`; higher is better."""

    @abstractmethod
    def describe_skill(self) -> str:
        """Return what a working model does, as a verb phrase."""


class ClassificationScorer(Scorer):
    """AUC, accuracy and Brier score, for two or more classes."""

    metric = "auc"
    metric_title = within_site_title = "AUC"
    sign = 1
    within_site_metric = "auc_within_site"
    chance_level = 0.5

    def _expand(self, scores: np.ndarray) -> np.ndarray:
        """Return the probability of every class, from the task's score columns."""
        return scores

    def _compute_auc(
        self, labels: np.ndarray, scores: np.ndarray, weights: np.ndarray, strata: np.ndarray
    ) -> np.ndarray:
        return compute_mean_auc(labels, scores, weights, strata)

    def make_metrics(self, rows: pd.DataFrame, baseline: str | None = None) -> MetricFunction:
        labels = rows.label.to_numpy()
        scores = self.read_scores(rows, baseline)
        strata = compute_strata(rows)
        is_correct = self.predict_labels(rows, baseline) == labels
        is_true_class = np.eye(len(self.task.classes))[labels]
        squared_errors = ((self._expand(scores) - is_true_class) ** 2).sum(axis=1) / 2

        def compute_metrics(weights: np.ndarray) -> dict[str, np.ndarray]:
            total = weights.sum(axis=-1)
            recalls = divide_or_nan((weights * is_correct) @ is_true_class, weights @ is_true_class)
            return {
                "auc": self._compute_auc(labels, scores, weights, strata),
                **self._summarise_recalls(
                    np.moveaxis(recalls, -1, 0), weights @ is_correct / total
                ),
                "brier_score": weights @ squared_errors / total,
                "calibration_error": self._sum_calibration_errors(labels, scores, weights) / total,
            }

        return compute_metrics

    def _summarise_recalls(
        self, recalls: np.ndarray, accuracy: np.ndarray
    ) -> dict[str, np.ndarray]:
        return {"accuracy": accuracy, "balanced_accuracy": compute_defined_mean(recalls)}

    def _sum_calibration_errors(
        self, labels: np.ndarray, scores: np.ndarray, weights: np.ndarray
    ) -> np.ndarray:
        """That of the predicted class's probability, as Guo et al. 2017 define it."""
        return sum_bin_errors(scores.argmax(axis=1) == labels, scores.max(axis=1), weights)

    def compute_within_site(self, rows: pd.DataFrame, weights: np.ndarray) -> np.ndarray:
        strata = compute_strata(rows, by_site=True)
        return self._compute_auc(rows.label.to_numpy(), self.read_scores(rows), weights, strata)

    def compute_sample_sizes(self, rows: pd.DataFrame) -> dict[str, Any]:
        labels = rows.label.to_numpy()
        sizes = rows.groupby("label").participant_id.nunique()
        weights = compute_participant_weights(get_participant_ids(rows))
        # A mean of AUCs is taken to be as certain as the AUC of the largest class alone.
        make_sample_size = partial(make_auc_sample_size, labels == sizes.idxmax(), weights)
        return {
            "auc": make_sample_size(compute_strata(rows)),
            "auc_within_site": make_sample_size(compute_strata(rows, by_site=True)),
            "accuracy": rows.participant_id.nunique(),
            "balanced_accuracy": len(sizes) ** 2 / (1 / sizes).sum(),
        }

    def predict_labels(self, rows: pd.DataFrame, baseline: str | None = None) -> np.ndarray:
        return self.read_scores(rows, baseline).argmax(axis=1)

    def combine_scores(self, first: np.ndarray, second: np.ndarray) -> np.ndarray:
        logits = [np.log(self._expand(scores).clip(MIN_PROBABILITY)) for scores in (first, second)]
        return self.convert_outputs(np.mean(logits, axis=0))

    def convert_outputs(self, outputs: np.ndarray) -> np.ndarray:
        return softmax(outputs, axis=1)[:, -len(self.task.get_score_columns()) :]

    def encode_truth(self, rows: pd.DataFrame) -> np.ndarray:
        class_count = len(self.task.classes)
        return (class_count * np.eye(class_count)[rows.label.to_numpy()] - 1) / (class_count - 1)

    def compute_confidence(self, rows: pd.DataFrame, outputs: np.ndarray) -> np.ndarray:
        """The log-odds of the true class."""
        is_true_class = np.eye(len(self.task.classes), dtype=bool)[rows.label.to_numpy()]
        log_probabilities = log_softmax(outputs, axis=1)
        others = logsumexp(np.where(is_true_class, -np.inf, log_probabilities), axis=1)
        return log_probabilities[is_true_class] - others

    def describe_skill(self) -> str:
        return f"tell {join_names(self.task.classes, 'and')} apart"


class BinaryScorer(ClassificationScorer):
    """Two classes have one score, a threshold, and a sensitivity and a specificity."""

    def _expand(self, scores: np.ndarray) -> np.ndarray:
        return np.hstack([1 - scores, scores])

    def _compute_auc(
        self, labels: np.ndarray, scores: np.ndarray, weights: np.ndarray, strata: np.ndarray
    ) -> np.ndarray:
        return compute_auc(labels, scores[:, 0], weights, strata)

    def _summarise_recalls(
        self, recalls: np.ndarray, accuracy: np.ndarray
    ) -> dict[str, np.ndarray]:
        return {
            "balanced_accuracy": recalls.mean(axis=0),
            "sensitivity": recalls[1],
            "specificity": recalls[0],
        }

    def _sum_calibration_errors(
        self, labels: np.ndarray, scores: np.ndarray, weights: np.ndarray
    ) -> np.ndarray:
        return sum_bin_errors(labels, scores[:, 0], weights)

    def compute_sample_sizes(self, rows: pd.DataFrame) -> dict[str, Any]:
        sizes = rows.groupby("label").participant_id.nunique()
        class_sizes = {"sensitivity": sizes.get(1, 0), "specificity": sizes.get(0, 0)}
        return super().compute_sample_sizes(rows) | class_sizes

    def predict_labels(self, rows: pd.DataFrame, baseline: str | None = None) -> np.ndarray:
        return (self.read_scores(rows, baseline)[:, 0] >= THRESHOLD).astype(int)

    def describe_skill(self) -> str:
        return f"tell {self.task.positive} from {self.task.negative}"


class RegressionScorer(Scorer):
    """Errors in the quantity's unit, and the correlation."""

    metric = "mean_absolute_error"
    metric_title = "mean absolute error"
    sign = -1
    within_site_metric = "correlation_within_site"
    within_site_title = "correlation"
    chance_level = 0.0

    def make_metrics(self, rows: pd.DataFrame, baseline: str | None = None) -> MetricFunction:
        values = rows.value.to_numpy(dtype=float)
        scores = self.read_scores(rows, baseline)[:, 0]

        def compute_metrics(weights: np.ndarray) -> dict[str, np.ndarray]:
            total = weights.sum(axis=-1)
            return {
                "mean_absolute_error": weights @ np.abs(scores - values) / total,
                "mean_error": weights @ (scores - values) / total,
                "correlation": compute_weighted_correlation(values, scores, weights),
            }

        return compute_metrics

    def compute_within_site(self, rows: pd.DataFrame, weights: np.ndarray) -> np.ndarray:
        table = rows[["value", "score"]].astype(float)
        centred = table - table.groupby(encode_sites(rows)).transform("mean")
        return compute_weighted_correlation(
            centred.value.to_numpy(), centred.score.to_numpy(), weights
        )

    def compute_sample_sizes(self, rows: pd.DataFrame) -> dict[str, Any]:
        return {}

    def predict_labels(self, rows: pd.DataFrame, baseline: str | None = None) -> np.ndarray:
        return np.zeros(len(rows), int)

    def combine_scores(self, first: np.ndarray, second: np.ndarray) -> np.ndarray:
        return (first + second) / 2

    def convert_outputs(self, outputs: np.ndarray) -> np.ndarray:
        return outputs

    def encode_truth(self, rows: pd.DataFrame) -> np.ndarray:
        values = rows[["value"]].to_numpy(dtype=float)
        return values - values.mean()

    def compute_confidence(self, rows: pd.DataFrame, outputs: np.ndarray) -> np.ndarray:
        return -np.abs(outputs[:, 0] - rows.value.to_numpy(dtype=float))

    def describe_skill(self) -> str:
        return f"estimate {self.task}"


SCORERS: dict[str, type[Scorer]] = {
    "binary": BinaryScorer,
    "multiclass": ClassificationScorer,
    "regression": RegressionScorer,
}


def create_scorer(task: Task) -> Scorer:
    """Return the scorer of `task`."""
    return SCORERS[task.kind](task)


def get_participant_ids(rows: pd.DataFrame) -> np.ndarray:
    """Return the participant ID of each of `rows`."""
    return rows.participant_id.to_numpy(dtype=str)


def compute_strata(rows: pd.DataFrame, *, by_site: bool = False) -> np.ndarray:
    """Return a stratum index for each of `rows`. Scores are comparable only within a stratum."""
    pools = rows.pool.to_numpy()
    codes = pools + (pools.max() + 1) * encode_sites(rows) * by_site
    return np.unique(codes, return_inverse=True)[1]


def encode_bins(probabilities: np.ndarray) -> np.ndarray:
    """Return the one-hot calibration bin of each of `probabilities`, (scans, bins)."""
    index = np.minimum(probabilities * CALIBRATION_BINS, CALIBRATION_BINS - 1).astype(int)
    return np.eye(CALIBRATION_BINS)[index]


def sum_bin_errors(
    outcomes: np.ndarray, probabilities: np.ndarray, weights: np.ndarray
) -> np.ndarray:
    """Sum over the bins the absolute weighted difference of `probabilities` and `outcomes`."""
    bin_errors = (weights * (probabilities - outcomes)) @ encode_bins(probabilities)
    return np.abs(bin_errors).sum(axis=-1)


def compute_weighted_correlation(
    first: np.ndarray, second: np.ndarray, weights: np.ndarray
) -> np.ndarray:
    """Return Pearson's r of `first` and `second` for each row of `weights`."""
    normalised_weights = weights / weights.sum(axis=-1, keepdims=True)
    x, y = (values - (normalised_weights @ values)[..., None] for values in (first, second))
    covariance, x_variance, y_variance = (
        (normalised_weights * product).sum(axis=-1) for product in (x * y, x**2, y**2)
    )
    return divide_or_nan(covariance, np.sqrt(x_variance * y_variance))
