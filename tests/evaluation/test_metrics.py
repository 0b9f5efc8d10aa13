import json

import numpy as np
import pandas as pd
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy import stats
from scipy.special import expit
from sklearn import metrics
from sklearn.calibration import calibration_curve

from bids_xai.evaluation.auc import compute_auc
from bids_xai.evaluation.metrics import evaluate_predictions as evaluate_as_record
from bids_xai.files import to_builtins


def evaluate_as_json(rows, *, seed):
    """Return the metrics of `rows` after a round trip through strict JSON."""
    return json.loads(json.dumps(to_builtins(evaluate_as_record(rows, seed=seed)), allow_nan=False))


def make_predictions(count=120):
    rng = np.random.default_rng(0)
    label = (rng.random(count) < 0.4).astype(int)
    return pd.DataFrame(
        {
            "participant_id": [f"sub-{index}" for index in range(count)],
            "label": label,
            "probability": expit(1.5 * label - 1 + rng.normal(size=count)),
            "age": rng.uniform(55, 90, count),
            "sex": rng.integers(2, size=count).astype(float),
        }
    )


@settings(max_examples=50, deadline=None, derandomize=True)
@given(st.lists(st.tuples(st.integers(0, 1), st.integers(0, 5), st.integers(1, 4)), max_size=30))
def test_weighted_auc_with_ties_matches_scikit_learn(rows):
    labels, scores, weights = np.array([(0, 2, 1), (1, 3, 1), *rows]).T
    expected = metrics.roc_auc_score(labels, scores, sample_weight=weights)
    assert compute_auc(labels, scores, weights.astype(float)) == pytest.approx(expected)


def test_metrics_and_curves_match_scikit_learn():
    rows = make_predictions()
    result = evaluate_as_json(rows, seed=0)
    label = rows.label
    score = rows.probability
    observed, predicted = calibration_curve(label, score, n_bins=10, strategy="uniform")
    counts = np.histogram(score, 10, (0, 1))[0]
    expected = {
        "auc": metrics.roc_auc_score(label, score),
        "balanced_accuracy": metrics.balanced_accuracy_score(label, score >= 0.5),
        "sensitivity": metrics.recall_score(label, score >= 0.5),
        "specificity": metrics.recall_score(label, score >= 0.5, pos_label=0),
        "brier_score": metrics.brier_score_loss(label, score),
        "calibration_error": np.average(abs(observed - predicted), weights=counts[counts > 0]),
    }
    assert {name: result[name] for name in expected} == pytest.approx(expected)
    assert result["calibration"]["after"]["observed"] == pytest.approx(observed)
    assert metrics.auc(*result["roc"].values()) == pytest.approx(expected["auc"], abs=1e-3)
    is_male = rows.sex == 1
    assert result["subgroups"]["sex"]["male"]["auc"] == pytest.approx(
        metrics.roc_auc_score(label[is_male], score[is_male])
    )
    assert result["subgroups"]["age"]["60 to 69"]["n_people"] == rows.age.between(60, 70).sum()


def test_auc_interval_matches_scipy_bootstrap():
    rows = make_predictions(400)
    groups = [rows.probability[rows.label == label].to_numpy() for label in (1, 0)]

    def compute_pairwise_auc(ad, cn, axis):
        return (ad[..., None] > cn[..., None, :]).mean(axis=(-1, -2))

    expected = stats.bootstrap(
        groups, compute_pairwise_auc, n_resamples=1000, method="percentile", random_state=0
    )
    interval = evaluate_as_json(rows, seed=0)["intervals"]["auc"]
    assert interval == pytest.approx(expected.confidence_interval, abs=0.01)


def test_repeated_scans_do_not_change_metrics_or_intervals():
    rows = make_predictions()
    original = evaluate_as_json(rows, seed=0)
    repeated = evaluate_as_json(pd.concat([rows, *[rows[:30]] * 9]), seed=0)
    for name, interval in original["intervals"].items():
        assert [repeated[name], *repeated["intervals"][name]] == pytest.approx(
            [original[name], *interval]
        )


def test_baseline_comparison_states_conclusion():
    rows = make_predictions()
    result = evaluate_as_json(rows.assign(covariates=0.5, voxels=rows.probability), seed=0)[
        "baselines"
    ]
    assert result["covariates"]["verdict"] == "The network beats age and sex alone."
    assert "does not beat" in result["voxels"]["verdict"]
    result = evaluate_as_json(rows.assign(covariates=np.nan, voxels=rows.label), seed=0)[
        "baselines"
    ]
    assert result["covariates"] is None
    assert "worse" in result["voxels"]["verdict"]


def test_undefined_metrics_are_none_in_strict_json():
    rows = make_predictions(6).assign(label=0, age=np.nan, sex=np.nan, fold=1, voxels=0.2)
    result = evaluate_as_json(rows.assign(site=["a"] * 4 + ["b", None]), seed=0)
    assert result["auc"] is result["sensitivity"] is result["intervals"]["auc"] is None
    assert list(result["subgroups"]) == ["site"]


def test_interval_is_wide_for_small_sample():
    rows = make_predictions(7).assign(label=[0, 0, 0, 1, 1, 1, 1])
    intervals = evaluate_as_json(rows.assign(probability=0.1 + 0.8 * rows.label), seed=0)[
        "intervals"
    ]
    wilson = stats.binomtest(4, 4).proportion_ci(method="wilson")
    assert intervals["sensitivity"] == pytest.approx(wilson, abs=1e-3)
    assert intervals["auc"][0] < 0.7 and intervals["balanced_accuracy"][0] < 0.7
