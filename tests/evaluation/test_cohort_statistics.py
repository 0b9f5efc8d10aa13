"""Permutation tests, paired AUCs, and the assessment of maps."""

import numpy as np
import pandas as pd
import pytest
import torch
from scipy import stats
from scipy.special import expit
from sklearn.metrics import roc_auc_score

from bids_xai.core.task import BinaryTask
from bids_xai.evaluation.comparison import compute_lead
from bids_xai.evaluation.duplicate_detection import find_duplicate_scans
from bids_xai.evaluation.map_assessment import assess_maps
from bids_xai.evaluation.map_quality import MapQuality, ScanQuality
from bids_xai.evaluation.map_summary import average_region_tables, summarise_map_quality
from bids_xai.evaluation.metrics import evaluate_predictions
from bids_xai.evaluation.results import MapSummary
from bids_xai.evaluation.scorers import create_scorer
from bids_xai.evaluation.statistics import compare_classes, make_design
from bids_xai.explain.patches import Blocks
from bids_xai.workflows.cohort.measure_maps import find_matched_variables


def make_participants(count=60):
    label = np.arange(count) % 2
    names = [f"sub-{n}" for n in range(count)]
    return pd.DataFrame(
        {"participant_id": names, "label": label, "age": None, "sex": None, "site": None}
    )


def test_statistic_matches_t_test_without_covariates():
    table = make_participants()
    values = np.random.default_rng(0).normal(size=(60, 30))
    values[:, 0] += 2 * table.label
    values[:, 1] = 0
    t_values, p_values = compare_classes(values, make_design(table), seed=0)
    expected = stats.ttest_ind(values[1::2, 2:], values[::2, 2:]).statistic
    np.testing.assert_allclose(t_values[2:], expected, rtol=1e-5)
    assert np.flatnonzero(p_values < 0.05).tolist() == [0] and (t_values[1], p_values[1]) == (0, 1)


def test_compare_classes_adjusts_for_site_and_age():
    rng = np.random.default_rng(1)
    table = make_participants()
    is_site_b = (table.label == 1) != (table.index % 5 == 0)
    table = table.assign(
        site=np.where(is_site_b, "B", "A"), age=60 + 8 * table.label + rng.normal(0, 5, 60)
    )
    values = rng.normal(size=(60, 2)) + np.c_[4 * is_site_b, table.age / 2]
    assert (compare_classes(values, make_design(make_participants()), seed=0)[1] < 0.05).all()
    assert (compare_classes(values, make_design(table), seed=0)[1] > 0.05).all()
    assert make_design(table.assign(site=table.label.astype(str))) is None


def test_auc_difference_uses_paired_resamples():
    table = make_participants(200)
    rng = np.random.default_rng(0)
    shared = table.label + rng.normal(size=200)
    table = table.assign(first=shared + 0.3 * table.label, second=shared)
    rows = table.assign(probability=expit(table["first"]), second=expit(table["second"]))
    value, (low, high) = compute_lead(rows, "second", create_scorer(BinaryTask()), seed=0)
    expected_aucs = [roc_auc_score(table.label, table[name]) for name in ("first", "second")]
    assert (
        value == pytest.approx(expected_aucs[0] - expected_aucs[1])
        and 0 < low < value < high < 2 * value
    )


def test_single_participant_subgroup_has_no_zero_width_interval():
    table = make_participants(21).assign(
        sex=[0.0] * 20 + [1.0], age=70.0, probability=np.linspace(0.1, 0.9, 21)
    )
    intervals = evaluate_predictions(table, seed=0).subgroups["sex"]["male"].intervals
    assert all(interval is None or interval[1] > interval[0] for interval in intervals.values())


@pytest.mark.parametrize(
    ("interval", "model_works", "scans", "expected"),
    [
        ((0.6, 0.9), True, 9, "yes"),
        ((0.6, 0.9), False, 9, "no"),
        ((0.1, 0.4), True, 9, "no"),
        ((0.3, 0.6), True, 9, "no"),
        ((0.4, 0.9), True, 9, "unsure"),
        ((0.6, 0.9), True, 3, "unsure"),
    ],
)
def test_assessment_requires_full_interval_and_valid_model(interval, model_works, scans, expected):
    intervals = {
        "deletion_share": interval,
        "random_weights_correlation": (0, 0.2),
        "continuity": (1, 2),
    }
    summary = MapSummary(
        scans=scans,
        continuity_baseline=30,
        intervals=intervals,
        defined=dict.fromkeys(intervals, scans),
        **{name: sum(bounds) / 2 for name, bounds in intervals.items()},
    )
    assert assess_maps(summary, model_works=model_works).outcome == expected


@pytest.mark.parametrize("is_interpretable", [True, False])
def test_group_region_table_matches_scipy_t_test(is_interpretable):
    rng = np.random.default_rng(0)
    # A large noisy mean, a steady negative one, a steady one of 1% of the first, and no effect.
    values = rng.normal([1, -0.5, 0.01, 0], [3, 0.1, 0.001, 0.001], (10, 4))
    regions = pd.DataFrame({"label": range(5), "name": list("abcde"), "side": "left"})
    tables = [regions.assign(evidence=[*row, np.nan], log_odds=np.nan) for row in values]
    table = average_region_tables(tables, column="evidence", is_interpretable=is_interpretable)
    assert table.evidence.dropna().abs().is_monotonic_decreasing
    table = table.sort_values("label")
    expected = stats.ttest_1samp(values, 0)
    np.testing.assert_allclose(table.p_corrected[:4], np.minimum(4 * expected.pvalue, 1))
    np.testing.assert_allclose(
        table[["evidence_low", "evidence_high"]][:4].T, expected.confidence_interval(), atol=1e-6
    )
    assert table.name[table.clear].tolist() == (["b", "c"] if is_interpretable else [])


def test_deletion_share_is_that_of_worse_predicted_class():
    scans = []
    for is_positive, gain in [(True, -0.1), (False, 0.3)] * 3:
        metrics = {"deletion_gain": gain, "deletion_room": 0.4, "is_positive": is_positive}
        quality = MapQuality(
            metrics, np.full((2, 10), gain), Blocks.from_voxels(torch.rand(2, 2, 2))
        )
        scans.append(ScanQuality({"occlusion": quality}, torch.rand(4)))
    summary = summarise_map_quality(scans, seed=0)["occlusion"]
    positive = summary.deletion_by_class["positive"]
    assert summary.deletion_gain == pytest.approx(0.1)
    assert [summary.deletion_share, positive.share] == pytest.approx([-0.25, -0.25])
    assert [positive.scans, positive.gain, positive.curves.random[0]] == pytest.approx(
        [3, -0.1, -0.1]
    )
    assert summary.deletion_by_class["negative"].share == pytest.approx(0.75)


@pytest.mark.parametrize(
    ("scan_changes", "candidate_changes", "reference_count", "expected"),
    [
        ({}, {}, 2, ["site", "age", "sex"]),
        ({"site": None}, {"site": None}, 2, ["age", "sex"]),
        ({}, {"site": "north"}, 2, ["age", "sex"]),
        ({"site": "elsewhere", "age": np.nan}, {}, 2, ["sex"]),
        ({}, {}, 4, []),
    ],
)
def test_matched_variables_are_those_that_affect_selection(
    scan_changes, candidate_changes, reference_count, expected
):
    candidates = pd.DataFrame(
        {"site": ["north", "south"] * 2, "age": [60, 65, 70, 75], "sex": [0, 0, 1, 1]}
    ).assign(fold=np.nan, diagnosis="CN")
    actual = find_matched_variables(
        candidates.head(1).assign(**scan_changes),
        candidates.assign(**candidate_changes),
        reference_count=reference_count,
    )
    assert actual == expected


def test_find_duplicates_recovers_all_pairs_in_large_cohort():
    rng = np.random.default_rng(0)
    anatomies = rng.normal(size=(1500, 2000))
    anatomies[1400:] = 0.65 * anatomies[:100] + np.sqrt(1 - 0.65**2) * anatomies[1400:]
    signatures = (anatomies + rng.normal(size=2000)).astype(np.float32)
    signatures /= np.linalg.norm(signatures, axis=1, keepdims=True)
    expected = {row: (row + 1400) for row in range(100)}
    assert find_duplicate_scans(signatures, np.arange(1500)) == expected | {
        b: a for a, b in expected.items()
    }
