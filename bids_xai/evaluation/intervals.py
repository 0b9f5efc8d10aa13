"""95% confidence intervals whose sampling unit is the participant, not the scan."""

from collections.abc import Callable, Iterator
from typing import NamedTuple

import numpy as np

from bids_xai.evaluation.results import Interval
from bids_xai.evaluation.weights import compute_participant_weights

RESAMPLE_COUNT = 2000
RESAMPLES_PER_BATCH = 100
Z_95 = 1.959964
CANDIDATES = np.linspace(0, 1, 10_001)


class Estimate(NamedTuple):
    value: float | None
    interval: Interval | None


def compute_bootstrap_estimates(
    compute_metrics: Callable[[np.ndarray], dict[str, np.ndarray]],
    participants: np.ndarray,
    labels: np.ndarray,
    seed: int,
) -> dict[str, Estimate]:
    """Estimate metrics with percentile intervals, resampling participants within their class.

    Args:
        compute_metrics: Maps scan weights (..., scans) to each metric (...), NaN if undefined.
        participants: Each scan's participant ID.
        labels: Each scan's class index. A participant counts under the highest.
        seed: The seed of the resamples.

    Returns:
        The estimate of each metric, by name.
    """
    point_estimates = compute_metrics(compute_participant_weights(participants))
    resampled = [
        compute_metrics(weights) for weights in _draw_resampled_weights(participants, labels, seed)
    ]
    estimates = dict.fromkeys(point_estimates, Estimate(None, None))
    for name, point_estimate in point_estimates.items():
        if np.isfinite(point_estimate):
            samples = np.concatenate([batch[name] for batch in resampled])
            low, high = np.nanpercentile(samples, [2.5, 97.5]).tolist()
            estimates[name] = Estimate(float(point_estimate), (low, high))
    return estimates


def _draw_resampled_weights(
    participants: np.ndarray, labels: np.ndarray, seed: int
) -> Iterator[np.ndarray]:
    """Yield scan weights (resamples, scans) for participants drawn with replacement by class."""
    rng = np.random.default_rng(seed)
    _, participant_indices = np.unique(participants, return_inverse=True)
    classes = np.zeros(participant_indices.max() + 1)
    np.maximum.at(classes, participant_indices, labels)
    weights = compute_participant_weights(participant_indices)
    for _ in range(RESAMPLE_COUNT // RESAMPLES_PER_BATCH):
        draws = np.zeros((RESAMPLES_PER_BATCH, len(classes)))
        for label in np.unique(classes)[::-1]:
            members = classes == label
            count = members.sum()
            draws[:, members] = rng.multinomial(count, np.full(count, 1 / count), len(draws))
        yield draws[:, participant_indices] * weights


def compute_wilson_interval(
    value: float, size: float | Callable[[np.ndarray], np.ndarray]
) -> Interval:
    """Return the Wilson score interval, which unlike a bootstrap has nonzero width at 0 and 1.

    Args:
        value: The observed proportion.
        size: The sample size, or the effective size as a function of the true value.

    Examples:
        >>> np.round(compute_wilson_interval(1.0, 8), 2)
        array([0.68, 1.  ])
    """
    true_values = np.append(CANDIDATES, value)
    variance = true_values * (1 - true_values) / (size(true_values) if callable(size) else size)
    plausible = true_values[(true_values - value) ** 2 <= Z_95**2 * variance]
    return float(plausible.min()), float(plausible.max())
