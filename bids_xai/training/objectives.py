"""What training needs of each task: its loss, its calibration and its linear models' targets.

Scores are as `models.network.compute_scores` defines them.
"""

from abc import ABC, abstractmethod
from typing import ClassVar

import numpy as np
import pandas as pd
import torch
from sklearn.linear_model import LogisticRegression, Ridge
from torch import Tensor
from torch.nn import functional

from bids_xai.errors import BadDataError
from bids_xai.evaluation.auc import compute_mean_auc
from bids_xai.evaluation.weights import compute_participant_weights
from bids_xai.training.calibration import (
    Calibration,
    Prevalence,
    compute_log_probabilities,
    compute_prior_scores,
    fit_calibration,
    fit_line,
)
from bids_xai.training.cohort import Cohort

MIN_SQUARED_ERROR = 0.1
"""Prevents the probabilities of a separable cohort from rounding to 0 and 1."""


class Objective(ABC):
    """A task's loss and calibration for the scans of `cohort`, fitted to its `training_rows`."""

    validation_metric: ClassVar[str]
    """The field of `FoldTraining` that `compute_metric` fills."""
    targets: np.ndarray
    """What the network is trained to return for each scan: a label or a standardised value."""
    score_sd: ClassVar[float]
    """The typical standard deviation of a trained network's uncalibrated scores."""
    scale = 1.0
    """The size of one unit of the network's uncalibrated scores."""
    site_offset_rate: float
    """The step of a site's offset per unit of mean error: Newton's for two sites, and stable."""

    def __init__(self, cohort: Cohort, training_rows: np.ndarray) -> None:
        self.cohort = cohort
        self.training_rows = training_rows
        self.training_weights = compute_participant_weights(cohort.participants[training_rows])

    @abstractmethod
    def compute_loss(
        self, outputs: Tensor, targets: Tensor, label_smoothing: float
    ) -> tuple[Tensor, Tensor]:
        """Return the summed loss of `outputs`, and each score's error: target less prediction."""

    @abstractmethod
    def compute_prevalence(self) -> Prevalence:
        """Return the classes' shares among the training participants; none for a quantity."""

    @abstractmethod
    def fit_calibration(
        self,
        scores: np.ndarray,
        rows: np.ndarray,
        weights: np.ndarray,
        *,
        is_balanced: bool,
        prevalence: Prevalence | None,
    ) -> Calibration:
        """Calibrate the `scores` of the scans at `rows`, which have `weights`.

        `is_balanced` says whether the network was trained on balanced classes. The result assumes
        `prevalence`, or with None equal shares.
        """

    @abstractmethod
    def compute_losses(self, scores: np.ndarray, rows: np.ndarray) -> np.ndarray:
        """Return the loss of each scan at `rows`, from its calibrated `scores`."""

    @abstractmethod
    def compute_metric(self, scores: np.ndarray, rows: np.ndarray, weights: np.ndarray) -> float:
        """Return `validation_metric` for the calibrated `scores` of the scans at `rows`."""

    @abstractmethod
    def encode_responses(self, table: pd.DataFrame) -> np.ndarray:
        """Return what a least-squares model fits for each row of `table`: (rows, responses)."""

    @abstractmethod
    def get_response_decoder(self, squared_error: float) -> np.ndarray:
        """Return the matrix from fitted responses to scores, for a fit with `squared_error`."""

    @abstractmethod
    def get_prior(self, prevalence: Prevalence) -> np.ndarray:
        """Return what is added to the scores of balanced classes to assume `prevalence`."""

    @abstractmethod
    def convert_scores(self, scores: np.ndarray) -> np.ndarray:
        """Return the values of the task's `get_score_columns` for `scores`: (scans, columns)."""

    @abstractmethod
    def get_true_scores(self) -> np.ndarray:
        """Return the values of the task's `get_score_columns` that a perfect model would give."""

    @abstractmethod
    def predict_from_covariates(self, values: np.ndarray, test_rows: np.ndarray) -> np.ndarray:
        """As `convert_scores`, from a linear model on `values` (scans, covariates)."""

    @abstractmethod
    def check_rows(self, rows: np.ndarray, description: str) -> None:
        """Raise BadDataError if the scans at `rows`, named `description`, cannot be learnt from."""


class ClassificationObjective(Objective):
    """Cross-entropy over two or more classes."""

    validation_metric = "validation_auc"
    score_sd = 2.0

    def __init__(self, cohort: Cohort, training_rows: np.ndarray) -> None:
        super().__init__(cohort, training_rows)
        self.class_count = cohort.task.output_count
        self.targets = cohort.labels
        self.site_offset_rate = 16 / self.class_count
        self._column_count = len(cohort.task.get_score_columns())

    def compute_loss(
        self, outputs: Tensor, targets: Tensor, label_smoothing: float
    ) -> tuple[Tensor, Tensor]:
        is_true_class = targets[:, None] == torch.arange(self.class_count, device=targets.device)
        smoothed = is_true_class * (1 - label_smoothing) + label_smoothing / self.class_count
        loss = functional.cross_entropy(
            outputs, targets, reduction="sum", label_smoothing=label_smoothing
        )
        return loss, (smoothed - outputs.softmax(dim=1))[:, 1:]

    def compute_prevalence(self) -> Prevalence:
        return self._compute_shares(self.training_weights)

    def _compute_shares(self, weights: np.ndarray | None) -> Prevalence:
        totals = np.bincount(self.targets[self.training_rows], weights, self.class_count)
        return (totals / totals.sum())[1:].squeeze().tolist()

    def fit_calibration(
        self,
        scores: np.ndarray,
        rows: np.ndarray,
        weights: np.ndarray,
        *,
        is_balanced: bool,
        prevalence: Prevalence | None,
    ) -> Calibration:
        equal_shares = np.full(self.class_count - 1, 1 / self.class_count).squeeze().tolist()
        return fit_calibration(
            scores,
            self.targets[rows],
            self.cohort.participants[rows],
            training_prevalence=equal_shares if is_balanced else self._compute_shares(None),
            prevalence=prevalence or equal_shares,
            weights=weights,
        )

    def compute_losses(self, scores: np.ndarray, rows: np.ndarray) -> np.ndarray:
        return -compute_log_probabilities(scores)[np.arange(len(rows)), self.targets[rows]]

    def compute_metric(self, scores: np.ndarray, rows: np.ndarray, weights: np.ndarray) -> float:
        log_probabilities = compute_log_probabilities(scores)
        return float(compute_mean_auc(self.targets[rows], log_probabilities, weights))

    def encode_responses(self, table: pd.DataFrame) -> np.ndarray:
        return 2 * np.eye(self.class_count)[table.label.to_numpy()] - 1

    def get_response_decoder(self, squared_error: float) -> np.ndarray:
        # As in linear discriminant analysis, a logit is the fit over its residual variance.
        score_count = self.class_count - 1
        gain = 2 * score_count / self.class_count / max(squared_error, MIN_SQUARED_ERROR)
        return gain * np.vstack([-np.ones(score_count), np.eye(score_count)])

    def get_prior(self, prevalence: Prevalence) -> np.ndarray:
        return compute_prior_scores(prevalence)

    def convert_scores(self, scores: np.ndarray) -> np.ndarray:
        return np.exp(compute_log_probabilities(scores))[:, -self._column_count :]

    def get_true_scores(self) -> np.ndarray:
        return np.eye(self.class_count)[self.targets, -self._column_count :]

    def predict_from_covariates(self, values: np.ndarray, test_rows: np.ndarray) -> np.ndarray:
        rows = self.training_rows
        model = LogisticRegression().fit(values[rows], self.targets[rows], self.training_weights)
        return model.predict_proba(values[test_rows])[:, -self._column_count :]

    def check_rows(self, rows: np.ndarray, description: str) -> None:
        labels = sorted(set(self.targets[rows].tolist()))
        participant_count = len(set(self.cohort.participants[rows]))
        if len(labels) < self.class_count or participant_count < 2:
            expected = "both classes" if self.class_count == 2 else "every class"
            raise BadDataError(
                f"{description} need participants of {expected}; got labels {labels} from "
                f"{participant_count} participants. Add participants, or change --split-file."
            )


class RegressionObjective(Objective):
    """Huber's loss on the standardised quantity, so that a few extreme scores do not dominate."""

    validation_metric = "validation_error"
    score_sd = 1.0
    site_offset_rate = 1.0

    def __init__(self, cohort: Cohort, training_rows: np.ndarray) -> None:
        super().__init__(cohort, training_rows)
        values = cohort.values[training_rows]
        self.mean = float(np.average(values, weights=self.training_weights))
        variance = np.average((values - self.mean) ** 2, weights=self.training_weights)
        self.scale = float(np.sqrt(variance)) or 1.0
        self.targets = ((cohort.values - self.mean) / self.scale).astype(np.float32)

    def compute_loss(
        self, outputs: Tensor, targets: Tensor, label_smoothing: float
    ) -> tuple[Tensor, Tensor]:
        loss = functional.huber_loss(outputs[:, 0], targets, reduction="sum")
        return loss, (targets[:, None] - outputs).clamp(-1, 1)

    def compute_prevalence(self) -> Prevalence:
        return []

    def fit_calibration(
        self,
        scores: np.ndarray,
        rows: np.ndarray,
        weights: np.ndarray,
        *,
        is_balanced: bool,
        prevalence: Prevalence | None,
    ) -> Calibration:
        line = fit_line(scores, self.targets[rows], weights)
        assert isinstance(line.intercept, float)
        return Calibration(
            line.temperature / self.scale,
            self.mean + self.scale * line.intercept,
        )

    def compute_losses(self, scores: np.ndarray, rows: np.ndarray) -> np.ndarray:
        return ((scores - self.cohort.values[rows]) / self.scale) ** 2

    def compute_metric(self, scores: np.ndarray, rows: np.ndarray, weights: np.ndarray) -> float:
        return float(np.average(np.abs(scores - self.cohort.values[rows]), weights=weights))

    def encode_responses(self, table: pd.DataFrame) -> np.ndarray:
        return (table[["value"]].to_numpy(dtype=float) - self.mean) / self.scale

    def get_response_decoder(self, squared_error: float) -> np.ndarray:
        return np.array([[self.scale]])

    def get_prior(self, prevalence: Prevalence) -> np.ndarray:
        return np.array(self.mean)

    def convert_scores(self, scores: np.ndarray) -> np.ndarray:
        return scores[:, None]

    def get_true_scores(self) -> np.ndarray:
        return self.cohort.values[:, None]

    def predict_from_covariates(self, values: np.ndarray, test_rows: np.ndarray) -> np.ndarray:
        rows = self.training_rows
        model = Ridge().fit(values[rows], self.cohort.values[rows], self.training_weights)
        return model.predict(values[test_rows])[:, None]

    def check_rows(self, rows: np.ndarray, description: str) -> None:
        if (participant_count := len(set(self.cohort.participants[rows]))) < 2:
            raise BadDataError(
                f"{description} need two participants or more; got {participant_count}. Add "
                "participants, or change --split-file."
            )


def create_objective(cohort: Cohort, training_rows: np.ndarray) -> Objective:
    """Return the objective of `cohort`'s task, for a model that is fitted to `training_rows`."""
    objective_type = ClassificationObjective if cohort.task.classes else RegressionObjective
    return objective_type(cohort, training_rows)
