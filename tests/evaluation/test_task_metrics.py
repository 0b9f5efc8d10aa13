"""The metrics of several classes and of a regression, against scikit-learn and SciPy."""

import numpy as np
import pandas as pd
import pytest
from scipy import stats
from scipy.special import softmax
from sklearn import metrics

from bids_xai.core.task import MulticlassTask, RegressionTask
from bids_xai.evaluation.confounds import find_confounds
from bids_xai.evaluation.metrics import compute_overall_metrics, evaluate_predictions
from bids_xai.evaluation.weights import compute_site_balanced_weights

CLASSES = MulticlassTask(("CN", "MCI", "AD"))
MMSE = RegressionTask("mmse", column="mmse")
COUNT = 90


def make_participants(rng, **columns):
    return pd.DataFrame(
        {
            "participant_id": np.arange(COUNT),
            "age": rng.uniform(55, 90, COUNT),
            "sex": rng.integers(2, size=COUNT),
            **columns,
        }
    )


def make_class_rows(seed):
    rng = np.random.default_rng(seed)
    rows = make_participants(rng, label=rng.choice(3, COUNT, p=[0.5, 0.3, 0.2]))
    for baseline, effect in ((None, 2.0), ("voxels", 0.0), ("volumes", 2.0)):
        logits = effect * np.eye(3)[rows.label] + rng.normal(size=(COUNT, 3))
        rows[CLASSES.get_score_columns(baseline)] = softmax(logits, axis=1)
    return rows


@pytest.mark.parametrize("seed", range(2))
def test_class_metrics_match_scikit_learn(seed):
    rows = make_class_rows(seed)
    result = evaluate_predictions(rows, seed=0, task=CLASSES)
    probabilities = rows[CLASSES.get_score_columns()].to_numpy()
    predicted = probabilities.argmax(axis=1)
    assert result.confusion_matrix == metrics.confusion_matrix(rows.label, predicted).tolist()
    expected = {
        "auc": metrics.roc_auc_score(rows.label, probabilities, multi_class="ovr"),
        "accuracy": metrics.accuracy_score(rows.label, predicted),
        "balanced_accuracy": metrics.balanced_accuracy_score(rows.label, predicted),
        "brier_score": metrics.brier_score_loss(rows.label, probabilities, scale_by_half=True),
    }
    for name, value in expected.items():
        low, high = result.intervals[name]
        assert getattr(result, name) == pytest.approx(value) and low < value < high
    recalls = metrics.recall_score(rows.label, predicted, average=None)
    for label, name in enumerate(CLASSES.classes):
        summary = result.one_against_rest[name]
        expected_auc = metrics.roc_auc_score(rows.label == label, probabilities[:, label])
        assert (summary.auc, summary.sensitivity) == pytest.approx((expected_auc, recalls[label]))
    assert result.baselines["voxels"].beaten and not result.baselines["volumes"].beaten
    combined = softmax(np.log(probabilities * rows[CLASSES.get_score_columns("volumes")]) / 2, 1)
    expected_auc = metrics.roc_auc_score(rows.label, combined, multi_class="ovr")
    assert result.baselines["combined"].auc == pytest.approx(expected_auc)
    assert result.baselines["combined"].verdict.endswith("improves it.")


def test_class_that_the_cohort_lacks_has_no_auc():
    result = evaluate_predictions(make_class_rows(0).query("label != 1"), seed=0, task=CLASSES)
    aucs = [summary.auc for summary in result.one_against_rest.values()]
    assert aucs[1] is None and result.auc == pytest.approx((aucs[0] + aucs[2]) / 2)


def test_regression_metrics_match_scikit_learn():
    rng = np.random.default_rng(0)
    rows = make_participants(rng, label=0, value=rng.normal(25, 4, COUNT))
    rows["score"] = rows.value + rng.normal(1, 2, COUNT)
    rows["voxels"] = rows.value + rng.normal(0, 5, COUNT)
    result = evaluate_predictions(rows, seed=0, task=MMSE)
    error = metrics.mean_absolute_error(rows.value, rows.score)
    assert result.mean_absolute_error == result.quantity.mean_absolute_error == pytest.approx(error)
    assert result.correlation == pytest.approx(rows.value.corr(rows.score))
    interval = stats.bootstrap(
        [(rows.score - rows.value).abs()], np.mean, method="percentile", rng=0
    ).confidence_interval
    assert result.intervals["mean_absolute_error"] == pytest.approx(tuple(interval), abs=0.05)
    baseline = result.baselines["voxels"]
    assert baseline.beaten and result.is_shown_to_work and result.auc is None
    assert baseline.difference == pytest.approx(
        metrics.mean_absolute_error(rows.value, rows.voxels) - error
    )


def test_regression_that_knows_only_the_site_is_not_shown_to_work():
    """The within-site interval excludes zero by chance in one of 40 cohorts."""
    warnings = []
    for rng in map(np.random.default_rng, range(20)):
        site = rng.integers(2, size=COUNT)
        values = 8 * site + rng.normal(20, 2, COUNT)
        rows = make_participants(rng, label=0, site=site, value=values)
        rows["score"] = 8 * site + rng.normal(20, 0.5, COUNT)
        result = compute_overall_metrics(rows, rows, MMSE, seed=0)
        assert result.quantity.beats_a_constant and result.correlation > 0.8
        assert result.is_shown_to_work == (result.site_warning is None)
        warnings += filter(None, [result.site_warning])
    assert len(warnings) >= 18 and "estimate mmse among people of one site" in warnings[0]


def test_confounds_are_found_for_classes_and_values_but_not_for_the_target_itself():
    rows = make_class_rows(0)
    rows = rows.assign(age=rows.age + 15 * (rows.label == 1))
    assert [confound.name for confound in find_confounds(rows, CLASSES)] == ["age"]
    rows = rows.assign(label=0, value=rows.age)
    assert [confound.name for confound in find_confounds(rows, MMSE)] == ["age"]
    assert not find_confounds(rows, RegressionTask("age", "years", "age", "age"))


@pytest.mark.parametrize("seed", range(5))
def test_site_weights_balance_the_classes_that_each_site_has(seed):
    rng = np.random.default_rng(seed)
    sites = np.repeat([0, 1, 2], 30)
    labels = np.r_[rng.integers(3, size=30), rng.integers(2, size=30), [2] * 30]
    weights = compute_site_balanced_weights(np.arange(90), labels, sites)
    totals = pd.crosstab(sites, labels, weights, aggfunc="sum").fillna(0).to_numpy()
    assert np.allclose(totals[0], totals[0, 0]) and np.allclose(totals[1, :2], totals[1, 0])
    assert totals[1, 0] > 0 and not totals[2].any()
