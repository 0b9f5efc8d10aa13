"""Scan weights under which each participant counts once, regardless of their number of scans.

Labels are class indices. In a regression every label is 0, so only the participants are balanced.
"""

import numpy as np
import pandas as pd

MIN_SITE_SIZE = 5
"""Sites with fewer participants are too small to be learnt, and are merged into one stratum."""
MIN_BALANCED_CLASS_SIZE = 4
"""Sites are not balanced if that would leave fewer participants in any class."""


def compute_participant_weights(participants: np.ndarray) -> np.ndarray:
    """Return a weight for each scan's ID in `participants`; each participant's weights sum to 1."""
    _, participant_indices, scan_counts = np.unique(
        participants, return_inverse=True, return_counts=True
    )
    return 1 / scan_counts[participant_indices]


def balance_classes(weights: np.ndarray, labels: np.ndarray) -> np.ndarray:
    """Return `weights` scaled so that each class in `labels` has an equal share of their total."""
    class_totals = np.bincount(labels, weights)
    return weights * weights.sum() / (np.count_nonzero(class_totals) * class_totals[labels])


def compute_prevalence(participants: np.ndarray, labels: np.ndarray) -> float:
    """Return the fraction of positive `labels`, with each of `participants` counted once."""
    return float(np.average(labels, weights=compute_participant_weights(participants)))


def encode_sites(table: pd.DataFrame) -> np.ndarray:
    """Return an integer code for each row's site in `table`. Missing sites share one code."""
    if "site" not in table:
        return np.zeros(len(table), np.int64)
    return pd.factorize(table.site, sort=True, use_na_sentinel=False)[0]


def compute_balancing_strata(
    participants: np.ndarray, labels: np.ndarray, sites: np.ndarray
) -> np.ndarray:
    """Return each scan's stratum for class balancing: its site if feasible, otherwise 0."""
    weights = compute_participant_weights(participants)
    strata = np.where(np.bincount(sites, weights)[sites] > MIN_SITE_SIZE - 0.5, sites + 1, 0)
    usable = _compute_overlap(weights, labels, strata) > 0
    class_sizes = np.bincount(labels, weights * usable)[np.unique(labels)]
    return strata if class_sizes.min() > MIN_BALANCED_CLASS_SIZE - 0.5 else np.zeros_like(strata)


def compute_site_balanced_weights(
    participants: np.ndarray, labels: np.ndarray, sites: np.ndarray
) -> np.ndarray:
    """Return the weights of `participants`, with the classes balanced within each of `sites`.

    These are overlap weights (Li et al. 2018), among the classes that a site has. A site with only
    one of several classes gets weight 0.

    >>> participants, sites = np.arange(20), np.repeat([0, 1], 10)
    >>> labels = np.repeat([0, 1, 0, 1], [8, 2, 2, 8])
    >>> compute_site_balanced_weights(participants, labels, sites)[[0, 9, 10, 19]]
    array([0.625, 2.5  , 2.5  , 0.625])
    """
    weights = compute_participant_weights(participants)
    strata = compute_balancing_strata(participants, labels, sites)
    balanced = weights * _compute_overlap(weights, labels, strata)
    return balanced * weights.sum() / balanced.sum()


def _compute_overlap(weights: np.ndarray, labels: np.ndarray, strata: np.ndarray) -> np.ndarray:
    """Return each scan's inverse class frequency in its stratum, normalised over the classes."""
    totals = np.zeros((strata.max() + 1, labels.max() + 1))
    np.add.at(totals, (strata, labels), weights)
    inverses = np.divide(1, totals, out=np.zeros_like(totals), where=totals > 0)
    is_mixed = np.count_nonzero(totals, axis=1) >= min(2, len(np.unique(labels)))
    return is_mixed[strata] * inverses[strata, labels] / inverses.sum(axis=1)[strata]
