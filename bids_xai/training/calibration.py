"""A temperature and an intercept for a network's scores, regularised for small samples.

For classes this is temperature scaling (Guo et al. 2017), and for a quantity a regression line.
Scores are as `models.network.compute_scores` defines them.
"""

from dataclasses import dataclass

import numpy as np
from scipy.optimize import minimize
from scipy.special import log_softmax
from sklearn.linear_model import LinearRegression

from bids_xai.evaluation.weights import balance_classes, compute_participant_weights
from bids_xai.models.card import AgeBias

TEMPERATURE_BOUNDS = (0.25, 50.0)
LOG_TEMPERATURE_SD = 1.0
OFFSET_SD = 0.5
"""The priors are centred on the identity, and weigh about as much as a dozen participants."""
PRIOR_PARTICIPANTS = 12

Prevalence = float | list[float]
"""The share of each class but the first: one number for two classes."""


@dataclass(frozen=True)
class Calibration:
    temperature: float
    intercept: float | list[float]

    def __call__(self, scores: np.ndarray) -> np.ndarray:
        return scores / self.temperature + np.asarray(self.intercept)


def compute_log_probabilities(scores: np.ndarray) -> np.ndarray:
    """Return the log probability (scans, classes) of each class, from the scans' `scores`."""
    return log_softmax(np.column_stack([np.zeros(len(scores)), scores]), axis=1)


def compute_prior_scores(prevalence: Prevalence) -> np.ndarray:
    """Return the scores that give each class its `prevalence`; for two classes, the logit."""
    return np.log(np.asarray(prevalence) / (1 - np.sum(prevalence)))


def fit_calibration(
    scores: np.ndarray,
    labels: np.ndarray,
    participants: np.ndarray,
    *,
    training_prevalence: Prevalence,
    prevalence: Prevalence,
    weights: np.ndarray | None = None,
) -> Calibration:
    """Fit a classifier's temperature and intercept to validation scans.

    The fit assumes balanced classes, whatever the validation set contains; Bayes' rule then shifts
    it to `prevalence`.

    Args:
        scores: The network's uncalibrated scores for each scan.
        labels: Each scan's class index.
        participants: Each scan's participant ID.
        training_prevalence: The classes' shares in the training batches.
        prevalence: The shares to which the scores are calibrated.
        weights: Scan weights; by default each participant counts once.
    """
    training_prior = compute_prior_scores(training_prevalence)
    balanced_scores = (scores.astype(float) - training_prior).reshape(len(labels), -1)
    class_count = balanced_scores.shape[1] + 1
    weights = compute_participant_weights(participants) if weights is None else weights
    weights = balance_classes(weights, labels)
    # Smooth the targets away from 0 and 1 (Platt), so separable data give a finite temperature.
    class_sizes = [len(set(participants[labels == label])) for label in range(class_count)]
    smoothing = 0.5 / (np.array(class_sizes)[labels, None] + 1)
    is_true_class = np.eye(class_count, dtype=bool)[labels]
    targets = np.where(is_true_class, 1 - smoothing, smoothing / (class_count - 1))
    precision = np.array([LOG_TEMPERATURE_SD, *[OFFSET_SD] * (class_count - 1)]) ** -2

    def compute_loss_and_gradient(parameters: np.ndarray) -> tuple[float, np.ndarray]:
        scaled_scores = balanced_scores / np.exp(parameters[0])
        log_probabilities = compute_log_probabilities(scaled_scores + parameters[1:])
        errors = weights[:, None] * (np.exp(log_probabilities) - targets)[:, 1:]
        loss = -weights @ (targets * log_probabilities).sum(axis=1)
        gradient = np.array([-(errors * scaled_scores).sum(), *errors.sum(axis=0)])
        return loss + precision @ parameters**2 / 2, gradient + precision * parameters

    bounds = [np.log(TEMPERATURE_BOUNDS), *[(None, None)] * (class_count - 1)]
    parameters = minimize(
        compute_loss_and_gradient, np.zeros(class_count), jac=True, bounds=bounds
    ).x
    temperature = float(np.exp(parameters[0]))
    offsets = parameters[1:].squeeze()
    intercept = offsets + compute_prior_scores(prevalence) - training_prior / temperature
    return Calibration(temperature, intercept.tolist())


def fit_line(scores: np.ndarray, targets: np.ndarray, weights: np.ndarray) -> Calibration:
    """Regress `targets` on `scores`, shrunk to the identity by `PRIOR_PARTICIPANTS`.

    Both are standardised, and each participant's `weights` sum to 1.
    """
    data_share = weights.sum() / (weights.sum() + PRIOR_PARTICIPANTS)
    (variance, covariance), _ = np.cov(scores, targets, aweights=weights, bias=True)
    slope = 1 + data_share * (covariance / variance - 1) if variance > 0 else 1
    temperature = 1 / np.clip(slope, *np.reciprocal(TEMPERATURE_BOUNDS[::-1]))
    offset = data_share * np.average(targets - scores / temperature, weights=weights)
    return Calibration(float(temperature), float(offset))


def fit_age_bias(estimates: np.ndarray, ages: np.ndarray, participants: np.ndarray) -> AgeBias:
    """Regress the gap between `estimates` and `ages` on age, weighting `participants` equally.

    This is the usual correction (Beheshti et al. 2019) for estimates that regress to the mean.
    """
    weights = compute_participant_weights(participants)
    line = LinearRegression().fit(ages[:, None], estimates - ages, weights)
    return AgeBias(round(float(line.coef_[0]), 3), round(float(line.intercept_), 2))
