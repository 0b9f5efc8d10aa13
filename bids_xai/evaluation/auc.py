"""The area under the ROC curve, for many sets of weights at once."""

from collections.abc import Callable

import numpy as np


def divide_or_nan(numerator: np.ndarray, denominator: np.ndarray) -> np.ndarray:
    """Return `numerator / denominator`, with NaN and no warning for 0 / 0."""
    with np.errstate(invalid="ignore"):
        return numerator / denominator


def sum_weights_by_score(
    labels: np.ndarray, scores: np.ndarray, weights: np.ndarray
) -> list[np.ndarray]:
    """Sum the `weights` of negative and of positive scans at each distinct score, ascending."""
    order = np.argsort(scores, kind="stable")
    _, starts = np.unique(scores[order], return_index=True)
    sorted_weights = weights[..., order]
    return [
        np.add.reduceat(sorted_weights * (labels[order] == label), starts, axis=-1)
        for label in (0, 1)
    ]


def compute_auc(
    labels: np.ndarray, scores: np.ndarray, weights: np.ndarray, strata: np.ndarray | None = None
) -> np.ndarray:
    """Return the probability that a positive scan scores higher than a negative one.

    Args:
        labels: Each scan's class, 0 or 1.
        scores: Each scan's score.
        weights: Scan weights (..., scans). The result has shape (...).
        strata: If given, only pairs from the same stratum count.

    >>> labels, scores, ones = np.array([0, 1, 0, 1]), np.array([1, 2, 3, 4]), np.ones(4)
    >>> float(compute_auc(labels, scores, ones))
    0.75
    >>> float(compute_auc(labels, scores, ones, np.array([0, 0, 1, 1])))
    1.0
    """
    strata = np.zeros(len(labels)) if strata is None else strata
    concordant_weight = pair_weight = np.zeros(())
    for stratum in np.unique(strata):
        in_stratum = strata == stratum
        negative, positive = sum_weights_by_score(
            labels[in_stratum], scores[in_stratum], weights[..., in_stratum]
        )
        negative_below = negative.cumsum(axis=-1) - negative / 2  # a tie counts as 0.5
        concordant_weight = concordant_weight + (positive * negative_below).sum(axis=-1)
        pair_weight = pair_weight + positive.sum(axis=-1) * negative.sum(axis=-1)
    return np.minimum(divide_or_nan(concordant_weight, pair_weight), 1)


def compute_mean_auc(
    labels: np.ndarray, scores: np.ndarray, weights: np.ndarray, strata: np.ndarray | None = None
) -> np.ndarray:
    """Return the mean over the classes in `labels` of each one's AUC against the rest.

    `scores` has a column for each class, and the other arguments are as in `compute_auc`.
    """
    aucs = np.array(
        [
            compute_auc(labels == label, scores[:, label], weights, strata)
            for label in np.unique(labels)
        ]
    )
    return compute_defined_mean(aucs)


def compute_defined_mean(values: np.ndarray) -> np.ndarray:
    """Return the mean of `values` along the first axis without NaNs; NaN if all are."""
    return divide_or_nan(np.nansum(values, axis=0), np.isfinite(values).sum(axis=0))


def make_auc_sample_size(
    labels: np.ndarray, weights: np.ndarray, strata: np.ndarray
) -> Callable[[np.ndarray], np.ndarray]:
    """Return a function from the true AUC to its effective sample size in a Wilson interval.

    It uses Hanley and McNeil's variance, with the mean class size for both classes. Participants in
    few pairs are down-weighted by Kish's effective sample size.
    """
    counts = np.array([np.bincount(strata, weights * (labels == label)) for label in (0, 1)])
    sizes = divide_or_nan((counts[0] @ counts[1]) ** 2, (counts * counts[::-1] ** 2).sum(axis=1))

    def compute_sample_size(true_auc: np.ndarray) -> np.ndarray:
        covariance_term = (1 - true_auc) / (2 - true_auc) + true_auc / (1 + true_auc)
        return sizes.prod() / (1 + (sizes.mean() - 1) * covariance_term)

    return compute_sample_size
