"""Ridge regression on high-dimensional features, for the baselines and for a new linear head."""

from dataclasses import dataclass

import numpy as np
import pandas as pd
from scipy.linalg import cholesky, solve_triangular
from sklearn.linear_model import RidgeCV

from bids_xai.evaluation.weights import compute_balancing_strata, compute_site_balanced_weights
from bids_xai.training.cohort import ArrayFile, Cohort
from bids_xai.training.objectives import create_objective

VALUES_PER_BLOCK = 2_000_000
PENALTIES = np.logspace(-3, 2, 11)
"""In units of the mean squared distance of a scan from the mean scan."""
MAX_PARTICIPANTS_PER_CLASS = 2000
"""Larger classes are subsampled at random, since memory is quadratic in the participant count."""
SD_FLOOR_FRACTION = 0.3
"""This fraction of the mean standard deviation is added, so near-constant features stay small."""


@dataclass(frozen=True)
class Ridge:
    """A fitted linear model. It returns scores without their `Objective.get_prior`."""

    weights: np.ndarray
    """(features,), or (features, scores) for three or more classes."""
    intercept: np.ndarray
    leave_one_out_scores: pd.DataFrame
    """Each participant's scores from a fit that excludes that participant."""
    error: float
    """The mean squared error of those fits, for classes at -1 and 1 or standardised values."""

    def __call__(self, features: ArrayFile, rows: np.ndarray) -> np.ndarray:
        return np.array([features[row] @ self.weights for row in rows]) + self.intercept


def fit_ridge(
    cohort: Cohort,
    features: ArrayFile,
    training_rows: np.ndarray,
    *,
    within_sites: bool = False,
    scaled: bool = False,
    targets: pd.DataFrame | None = None,
) -> Ridge:
    """Fit a ridge regression, with the penalty chosen by leave-one-participant-out error.

    Args:
        cohort: The labels, participants and sites of all scans.
        features: A feature vector for each scan of `cohort`.
        training_rows: The indices of the scans to fit.
        within_sites: Balance the classes within each site.
        scaled: Divide each feature by its within-class standard deviation. This uses the labels, so
            the leave-one-out scores become optimistic.
        targets: The scores to fit, by participant ID, instead of the task's responses.
    """
    means, participants = _average_by_participant(cohort, features, training_rows)
    participant_attributes = (
        participants.index.to_numpy(dtype=str),
        participants.label.to_numpy(),
        participants.site.to_numpy() * within_sites,
    )
    sample_weights = compute_site_balanced_weights(*participant_attributes)
    strata = compute_balancing_strata(*participant_attributes)
    participant_count = len(participants)
    sums = np.zeros((strata.max() + 1, *means.shape))
    for index, stratum in enumerate(strata):
        sums[stratum] += sample_weights[index] * means[index]
    centres = sums / np.bincount(strata, sample_weights).clip(1e-9)[:, None]
    standard_deviation = (
        _compute_within_class_sd(means, participant_attributes[1]) if scaled else 1.0
    )
    centred = ArrayFile(cohort.scratch)
    for index, stratum in enumerate(strata):
        centred.append((means[index] - centres[stratum]) / standard_deviation)

    coordinates = _compute_coordinates(centred, participant_count)
    objective = create_objective(cohort, training_rows)
    responses = (
        objective.encode_responses(participants)
        if targets is None
        else targets.loc[participants.index].to_numpy()
    )
    penalties = PENALTIES * max(float(coordinates.var(axis=0).sum()), 1e-6)
    model = RidgeCV(
        penalties, gcv_mode="eigen", store_cv_results=True, scoring="neg_mean_squared_error"
    )
    model.fit(coordinates, responses, sample_weights.clip(1e-6))
    error = -float(model.best_score_)
    response_count = responses.shape[1]
    decoder = objective.get_response_decoder(error) if targets is None else np.eye(response_count)
    coefficients = model.coef_.reshape(response_count, -1).T @ decoder
    weights = np.zeros((decoder.shape[1], *means.shape))
    for index, coefficient in enumerate(solve_triangular(coordinates.T, coefficients)):
        weights += coefficient[:, None] * centred[index].astype(float)
    weights /= standard_deviation
    penalty_index = np.abs(penalties - model.alpha_).argmin()
    leave_one_out_fits = model.cv_results_[..., penalty_index].reshape(participant_count, -1)
    mean_features = sums.sum(axis=0) / sample_weights.sum()
    intercept = np.atleast_1d(model.intercept_) @ decoder - weights @ mean_features
    scores = pd.DataFrame(leave_one_out_fits @ decoder, participants.index)
    weights = weights[0] if len(weights) == 1 else weights.T
    return Ridge(weights, intercept.squeeze(), scores, error)


def _compute_within_class_sd(means: ArrayFile, labels: np.ndarray) -> np.ndarray:
    sum_of_squares = np.zeros(means.shape)
    for rows in (np.flatnonzero(labels == label).tolist() for label in np.unique(labels)):
        centre = sum(means[row].astype(float) for row in rows) / max(len(rows), 1)
        sum_of_squares += sum((means[row] - centre) ** 2 for row in rows)
    standard_deviation = np.sqrt(sum_of_squares / len(labels))
    return standard_deviation + SD_FLOOR_FRACTION * standard_deviation.mean() + 1e-12


def _average_by_participant(
    cohort: Cohort, features: ArrayFile, training_rows: np.ndarray
) -> tuple[ArrayFile, pd.DataFrame]:
    """Return one feature row and label per participant, for a leak-free leave-one-out."""
    table = cohort.table.assign(site=cohort.sites).iloc[training_rows]
    table = table[table.label == table.groupby("participant_id").label.transform("max")]
    participants = table.groupby("participant_id")[["label", "site"]].first().astype(int)
    if not cohort.task.classes:
        participants["value"] = table.value.astype(float).groupby(table.participant_id).mean()
    participants = (
        participants.sample(frac=1, random_state=0)
        .groupby("label")
        .head(MAX_PARTICIPANTS_PER_CLASS)
    )
    rows_by_participant = table.groupby("participant_id").groups
    means = ArrayFile(cohort.scratch)
    for participant_id in participants.index:
        means.append(
            np.mean([features[row] for row in rows_by_participant[participant_id]], axis=0)
        )
    return means, participants


def _compute_coordinates(features: ArrayFile, participant_count: int) -> np.ndarray:
    """Rotate the rows into `participant_count` dimensions, which leaves the ridge fit unchanged.

    `features` is read from disk in blocks.
    """
    block_size = max(8, VALUES_PER_BLOCK // features.shape[0])
    blocks = [
        (start, min(start + block_size, participant_count))
        for start in range(0, participant_count, block_size)
    ]
    gram_matrix = np.zeros((participant_count, participant_count), order="F")
    for index, rows in enumerate(blocks):
        row_block = features.read_rows(*rows).astype(float)
        for columns in blocks[: index + 1]:
            gram_matrix[slice(*rows), slice(*columns)] = (
                row_block @ features.read_rows(*columns).astype(float).T
            )
    gram_matrix[np.diag_indices(participant_count)] += 1e-10 * (1 + gram_matrix.diagonal().max())
    return cholesky(gram_matrix, lower=True, overwrite_a=True)
