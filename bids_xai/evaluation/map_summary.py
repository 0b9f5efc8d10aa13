"""Map quality over a cohort, with 95% confidence intervals over participants."""

from collections.abc import Callable, Sequence
from functools import partial

import numpy as np
import pandas as pd
import torch
from scipy.special import stdtr, stdtrit
from torch import Tensor

from bids_xai.evaluation.auc import divide_or_nan
from bids_xai.evaluation.confounds import SIGNIFICANCE_LEVEL
from bids_xai.evaluation.deletion import FRACTIONS
from bids_xai.evaluation.intervals import (
    Estimate,
    compute_bootstrap_estimates,
    compute_wilson_interval,
)
from bids_xai.evaluation.map_quality import MapQuality, ScanQuality
from bids_xai.evaluation.results import ClassDeletion, DeletionCurves, MapSummary
from bids_xai.evaluation.scorers import compute_weighted_correlation
from bids_xai.explain.regions import COLUMNS

METRIC_NAMES = (
    *("selectivity", "selectivity_random_weights", "continuity", "continuity_ratio"),
    *("deletion_gain", "random_weights_correlation"),
    *("outside_brain", "outside_brain_volume", "mask_edge", "mask_edge_volume"),
    *("pathology_hit_rate", "pathology_hit_chance"),
    *("fold_agreement", "repeat_agreement", "lead_agreement"),
)
MIN_JOINT_SAMPLE_SIZE = 5


def summarise_map_quality(scans: Sequence[ScanQuality], *, seed: int) -> dict[str, MapSummary]:
    """Summarise `scans` (one per participant) by explainer, bootstrapping with `seed`."""
    names = dict.fromkeys(name for scan in scans for name in scan.maps)
    return {
        name: _summarise_explainer(name, [scan for scan in scans if name in scan.maps], seed)
        for name in names
    }


def compute_mean_map(
    scans: Sequence[ScanQuality], name: str, *, log_odds: bool = False
) -> Tensor | None:
    """Return the mean map (X, Y, Z) of explainer `name` over `scans`, or None if none has it.

    With `log_odds`, it is the mean of `MapQuality.log_odds_blocks`.
    """
    qualities = [scan.maps[name] for scan in scans if name in scan.maps]
    candidates = [quality.log_odds_blocks if log_odds else quality.blocks for quality in qualities]
    if not (maps := [blocks for blocks in candidates if blocks is not None]):
        return None
    return sum((blocks.to_voxel_map() for blocks in maps[1:]), maps[0].to_voxel_map()) / len(maps)


def average_region_tables(
    tables: Sequence[pd.DataFrame], *, column: str, is_interpretable: bool
) -> pd.DataFrame:
    """Average the participants' region tables, and test each region's mean against zero.

    Args:
        tables: One for each participant, labelled by that participant's anatomy.
        column: The column to test and to rank by: "evidence" or "log_odds".
        is_interpretable: False if the model or the explainer failed its assessment. No region is
            then marked `clear`.

    Returns:
        A table by descending magnitude of `column`, with standard errors over participants. It adds
        `people`, the 95% interval (`{column}_low`, `{column}_high`), and `p_corrected`: that of a
        two-sided t-test, with Bonferroni's correction for the number of regions tested.
    """
    groups = pd.concat(tables).groupby(["label", "name", "side"])
    table = groups.mean(numeric_only=True)
    table["standard_error"] = groups.evidence.sem()
    table["log_odds_standard_error"] = groups.log_odds.sem()
    table["people"] = groups[column].count()
    standard_error = groups[column].sem()
    degrees_of_freedom = table.people - 1
    half_width = stdtrit(degrees_of_freedom, 0.975) * standard_error
    table[f"{column}_low"] = table[column] - half_width
    table[f"{column}_high"] = table[column] + half_width
    p_values = 2 * stdtr(degrees_of_freedom, -(table[column] / standard_error).abs())
    table = table.round(6)
    table["p_corrected"] = (p_values * p_values.count()).clip(upper=1)
    table["clear"] = is_interpretable & (table.p_corrected < SIGNIFICANCE_LEVEL)
    table = table.sort_values(column, key=abs, ascending=False, kind="stable").reset_index()
    test_columns = ["people", f"{column}_low", f"{column}_high", "p_corrected"]
    return table.reindex(columns=[*COLUMNS, *test_columns])


def _compute_gain_fraction(
    gains: np.ndarray, max_gains: np.ndarray, weights: np.ndarray
) -> np.ndarray:
    """Return the ratio of the weighted sums of `gains` and `max_gains`, or NaN if undefined."""
    total = weights @ max_gains
    return divide_or_nan(weights @ gains, np.where(total > 0, total, np.nan))


def _compute_deletion_fraction(
    gains: np.ndarray, max_gains: np.ndarray, is_positive: np.ndarray, weights: np.ndarray
) -> np.ndarray:
    """Return the lower of the two predicted classes' ratios of `gains` to `max_gains`.

    Occlusion can score well on healthy scans while it misses lesions, so the classes are not
    pooled.
    """
    fractions = [
        _compute_gain_fraction(gains, max_gains, weights * in_class)
        for in_class in (is_positive, 1 - is_positive)
    ]
    return np.fmin(*fractions)


def _average_deletion_curves(maps: Sequence[MapQuality]) -> DeletionCurves:
    curves = np.mean([quality.deletion for quality in maps if quality.deletion is not None], 0)
    return DeletionCurves(list(FRACTIONS), *curves.tolist())


def _summarise_deletion_by_class(maps: Sequence[MapQuality]) -> dict[str, ClassDeletion]:
    """Return the deletion test of each predicted class that occurs in `maps`."""
    summaries = {}
    for key, is_positive in (("positive", True), ("negative", False)):
        class_maps = [quality for quality in maps if quality.metrics["is_positive"] == is_positive]
        if not class_maps:
            continue
        gains = np.array([quality.metrics["deletion_gain"] for quality in class_maps])
        max_gains = np.array([quality.metrics["deletion_room"] for quality in class_maps])
        fraction = float(_compute_gain_fraction(gains, max_gains, np.ones(len(class_maps))))
        summaries[key] = ClassDeletion(
            scans=len(class_maps),
            gain=float(gains.mean()),
            share=fraction if np.isfinite(fraction) else None,
            curves=_average_deletion_curves(class_maps),
        )
    return summaries


JOINT_METRICS: dict[str, tuple[Callable[..., np.ndarray], tuple[str, ...]]] = {
    "deletion_share": (
        _compute_deletion_fraction,
        ("deletion_gain", "deletion_room", "is_positive"),
    ),
    "hippocampus_correlation": (
        compute_weighted_correlation,
        ("hippocampus_evidence", "hippocampus_volume"),
    ),
}
"""Cohort-level metrics, each with its function and the per-scan metrics that it takes."""


def _summarise_explainer(name: str, scans: Sequence[ScanQuality], seed: int) -> MapSummary:
    maps = [scan.maps[name] for scan in scans]
    values = {
        key: np.array([quality.metrics.get(key, np.nan) for quality in maps])
        for key in METRIC_NAMES
    }
    values = {key: samples[np.isfinite(samples)] for key, samples in values.items()}
    estimates = {key: _estimate_mean(samples, seed) for key, samples in values.items()}
    defined = {key: len(samples) for key, samples in values.items()}
    if len(hits := values["pathology_hit_rate"]):
        rate = float(hits.mean())
        estimates["pathology_hit_rate"] = Estimate(rate, compute_wilson_interval(rate, len(hits)))
    for key, distances in _compute_continuity_baselines(name, scans).items():
        estimates[key] = _estimate_pairwise_mean(distances, seed)
        defined[key] = 0 if estimates[key].value is None else len(distances)
    for key, (compute_metric, names) in JOINT_METRICS.items():
        pairs = np.array(
            [[quality.metrics.get(name, np.nan) for name in names] for quality in maps]
        )
        pairs = pairs[np.isfinite(pairs).all(axis=1)]
        estimates[key] = Estimate(None, None)
        defined[key] = len(pairs)
        if len(pairs) >= MIN_JOINT_SAMPLE_SIZE:
            estimates[key] = _bootstrap_participants(
                partial(compute_metric, *pairs.T), len(pairs), seed
            )
    tested_maps = [quality for quality in maps if quality.deletion is not None]
    return MapSummary(
        scans=len(maps),
        **{key: estimate.value for key, estimate in estimates.items()},
        continuity_ratio_max=max(values["continuity_ratio"].tolist(), default=None),
        intervals={key: estimate.interval for key, estimate in estimates.items()},
        defined=defined,
        matched_variables=None,
        deletion=_average_deletion_curves(tested_maps) if tested_maps else None,
        deletion_by_class=_summarise_deletion_by_class(tested_maps),
    )


def _compute_continuity_baselines(name: str, scans: Sequence[ScanQuality]) -> dict[str, np.ndarray]:
    """Return both continuity metrics for each pair of `scans`, with the other scan as the noise."""
    maps = torch.stack([scan.maps[name].blocks.values.flatten() for scan in scans])
    volumes = scans[0].maps[name].blocks.compute_volumes().flatten()
    images = torch.stack([scan.image_sample for scan in scans])
    return {
        "continuity_baseline": _compute_pairwise_distances(maps * volumes.sqrt(), 2).numpy(),
        "continuity_ratio_baseline": (
            _compute_pairwise_distances(maps * volumes, 1) / _compute_pairwise_distances(images, 2)
        ).numpy(),
    }


def _compute_pairwise_distances(rows: Tensor, norm: int) -> Tensor:
    distances = torch.cdist(rows, rows, norm, compute_mode="donot_use_mm_for_euclid_dist")
    return distances.double().fill_diagonal_(torch.nan)


def _estimate_mean(values: np.ndarray, seed: int) -> Estimate:
    if len(values) < 2:
        return Estimate(float(values[0]) if len(values) else None, None)
    return _bootstrap_participants(
        lambda weights: weights @ values / len(values), len(values), seed
    )


def _estimate_pairwise_mean(distances: np.ndarray, seed: int) -> Estimate:
    """Estimate the mean of `distances`, resampling participants since pairs are not independent."""
    valid = np.isfinite(distances)
    if not valid.any():
        return Estimate(None, None)
    if len(distances) < 3:
        return Estimate(float(distances[valid].mean()), None)

    def compute_mean(weights: np.ndarray) -> np.ndarray:
        total, pair_weight = (
            (weights @ matrix * weights).sum(-1)
            for matrix in (np.where(valid, distances, 0), valid)
        )
        return total / np.where(pair_weight > 0, pair_weight, np.nan)

    return _bootstrap_participants(compute_mean, len(distances), seed)


def _bootstrap_participants(
    compute_metric: Callable[[np.ndarray], np.ndarray], participant_count: int, seed: int
) -> Estimate:
    participants = np.arange(participant_count)
    labels = np.zeros(participant_count, int)
    return compute_bootstrap_estimates(
        lambda weights: {"": compute_metric(weights)}, participants, labels, seed
    )[""]
