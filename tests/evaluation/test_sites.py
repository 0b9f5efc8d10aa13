"""The metrics distinguish a site effect from a disease effect."""

from itertools import product

import numpy as np
import pandas as pd
import pytest
from scipy.special import expit
from sklearn.metrics import roc_auc_score

from bids_xai.core.task import BinaryTask
from bids_xai.evaluation.confounds import find_confounds
from bids_xai.evaluation.metrics import evaluate_predictions
from bids_xai.evaluation.weights import compute_site_balanced_weights


def make_predictions(*, site_effect=0.0, disease_effect=0.0, ad_at_b=0.8, seed=0):
    rng = np.random.default_rng(seed)
    participant_indices = np.arange(120)
    is_site_b = participant_indices >= 60
    label = (
        participant_indices % 60 < 60 * np.where(is_site_b, ad_at_b, 1 - ad_at_b) - 0.5
    ).astype(int)
    scores = site_effect * is_site_b + disease_effect * label + rng.normal(size=120)
    return pd.DataFrame(
        {
            "participant_id": [f"sub-{index}" for index in participant_indices],
            "label": label,
            "site": np.where(is_site_b, "B", "A"),
            "age": 60 + participant_indices % 12,
            "sex": participant_indices % 2,
            "probability": expit(scores),
        }
    )


@pytest.mark.parametrize("seed", range(3))
def test_auc_within_site_equals_fraction_of_concordant_pairs(seed):
    rows = make_predictions(site_effect=2, disease_effect=1, seed=seed).round({"probability": 1})
    pairs = [
        np.sign(patient.probability - control.probability) / 2 + 0.5
        for patient, control in product(
            *(rows[rows.label == label].itertuples() for label in (1, 0))
        )
        if patient.site == control.site
    ]
    result = evaluate_predictions(rows, seed=0)
    assert result.auc_within_site == pytest.approx(np.mean(pairs))
    assert result.auc == pytest.approx(roc_auc_score(rows.label, rows.probability))


def test_site_warning_appears_only_without_within_site_effect():
    site_only = evaluate_predictions(make_predictions(site_effect=4), seed=0)
    assert site_only.intervals["auc"][0] > 0.6 and not site_only.is_shown_to_work
    assert "does not survive within sites" in site_only.site_warning
    with_disease_effect = evaluate_predictions(
        make_predictions(site_effect=4, disease_effect=3), seed=0
    )
    assert with_disease_effect.site_warning is None and with_disease_effect.is_shown_to_work
    assert (
        evaluate_predictions(make_predictions(site_effect=4, ad_at_b=0.5), seed=0).site_warning
        is None
    )


def test_auc_within_site_is_undefined_for_single_class_sites():
    result = evaluate_predictions(make_predictions(disease_effect=5, ad_at_b=1), seed=0)
    assert result.auc_within_site is None and "no site has test people" in result.site_warning


def test_folds_with_different_prevalence_are_not_pooled():
    # Each site is tested by a network trained at the other site's prevalence.
    rows = make_predictions(site_effect=-4, disease_effect=2)
    rows["fold"] = rows.site.map({"A": 1, "B": 2})
    fold_aucs = [
        roc_auc_score(fold_rows.label, fold_rows.probability)
        for _, fold_rows in rows.groupby("fold")
    ]
    result = evaluate_predictions(rows, seed=0)
    assert roc_auc_score(rows.label, rows.probability) < 0.5 < 0.8 < min(fold_aucs)
    assert result.auc == pytest.approx(np.mean(fold_aucs)) and not result.pooled_folds


def test_find_confounds_reports_site_age_and_sex():
    rows = make_predictions()
    assert [confound.name for confound in find_confounds(rows, BinaryTask())] == ["site"]
    rows = rows.assign(site=None, age=rows.age + 8 * rows.label, sex=rows.label)
    assert [confound.name for confound in find_confounds(rows, BinaryTask())] == ["age", "sex"]


@pytest.mark.parametrize("seed", range(5))
def test_site_balanced_weights_equalise_classes_within_sites(seed):
    rng = np.random.default_rng(seed)
    sites = rng.integers(4, size=100)
    labels = (rng.random(100) < np.array([0, 0.2, 0.5, 0.9])[sites]).astype(int)
    weights = compute_site_balanced_weights(np.arange(100), labels, sites)
    positive, negative = (np.bincount(sites, weights * (labels == label)) for label in (1, 0))
    assert positive == pytest.approx(negative) and weights.sum() == pytest.approx(100)
