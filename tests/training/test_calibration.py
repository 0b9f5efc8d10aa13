from dataclasses import replace

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy.special import expit, logit

from bids_xai.training.calibration import fit_calibration
from bids_xai.training.checkpoint import Progress
from bids_xai.training.recipes import get_recipe


def calibrate_scores(log_odds, labels, training_prevalence=0.5, prevalence=0.5):
    participants = np.arange(len(labels))
    return fit_calibration(
        log_odds,
        labels,
        participants,
        training_prevalence=training_prevalence,
        prevalence=prevalence,
    )


@pytest.mark.parametrize("training_prevalence", [0.5, 0.2])
def test_calibration_recovers_true_posterior(training_prevalence):
    rng = np.random.default_rng(0)
    labels = (rng.random(6000) < 0.35).astype(int)
    likelihood_ratio = 2 * rng.normal(2 * labels - 1)
    network_log_odds = 3 * likelihood_ratio + 1
    calibration = calibrate_scores(network_log_odds, labels, training_prevalence, prevalence=0.1)
    assert calibration.temperature == pytest.approx(3, rel=0.07)
    assert (
        abs(expit(calibration(network_log_odds)) - expit(likelihood_ratio + logit(0.1))).max()
        < 0.04
    )


@pytest.mark.parametrize("margin", [0.5, 3, 40])
@pytest.mark.parametrize("per_class", [1, 5, 30])
def test_calibration_does_not_saturate_on_separable_data(margin, per_class):
    labels = np.repeat([0, 1], per_class)
    log_odds = margin * (2.0 * labels - 1)
    assert 0.55 < expit(calibrate_scores(log_odds, labels)(log_odds))[-1] < 0.995


@settings(max_examples=40, deadline=None, derandomize=True)
@given(st.lists(st.floats(-1e3, 1e3), min_size=2, max_size=12))
def test_calibration_preserves_score_order(scores):
    calibration = calibrate_scores(np.array(scores), np.arange(len(scores)) % 2)
    assert 0.2 < calibration.temperature < 51
    assert np.isfinite(calibration.intercept)


def simulate_early_stopping(recipe, get_losses):
    progress = Progress()
    while not progress.is_finished(recipe):
        progress.record_epoch({}, get_losses(len(progress.history) + 1), recipe)
    return progress.kept_epoch, len(progress.history)


def test_early_stopping_requires_significant_loss_increase():
    recipe = replace(get_recipe("default", "alexnet-2dc", epochs=40), patience=5)
    noise = np.tile([0.3, -0.3], 5)
    assert simulate_early_stopping(recipe, lambda epoch: 0.5 + (epoch != 2) * (0.1 + noise)) == (
        40,
        40,
    )
    assert simulate_early_stopping(recipe, lambda epoch: 0.5 + (epoch > 7) * (0.5 + noise)) == (
        7,
        12,
    )
    strict = replace(recipe, tolerance_se=0)
    assert simulate_early_stopping(strict, lambda epoch: 0.5 + (epoch != 2) * (0.1 + noise)) == (
        2,
        7,
    )
    assert simulate_early_stopping(
        get_recipe("paper", "alexnet-2dc"), lambda epoch: epoch + noise
    ) == (50, 50)
