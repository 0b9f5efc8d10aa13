"""Training, fine-tuning and distillation for several classes and for a quantity."""

from dataclasses import replace

import numpy as np
import pytest
import torch
from scipy import ndimage
from scipy.special import softmax
from sklearn.linear_model import RidgeCV
from toy_cohort import SPEC_2DC, make_toy_cohort

from bids_xai.core.input_spec import InputSpec
from bids_xai.core.task import MulticlassTask, RegressionTask
from bids_xai.errors import BadDataError
from bids_xai.evaluation.metrics import evaluate_predictions
from bids_xai.models.card import ModelCard
from bids_xai.models.network import Network, compute_scores
from bids_xai.training import ridge
from bids_xai.training.baselines import fit_baselines
from bids_xai.training.calibration import fit_age_bias, fit_calibration
from bids_xai.training.cohort import ArrayFile, Cohort
from bids_xai.training.distillation import distill_folds
from bids_xai.training.fine_tuning import FineTuner
from bids_xai.training.fit import compute_shared_prevalence, fit_fold
from bids_xai.training.objectives import create_objective
from bids_xai.training.recipes import DEFAULT, get_recipe
from bids_xai.training.splits import check_counts, split_participants
from bids_xai.workflows.export import audit_networks

CLASSES = MulticlassTask(("CN", "MCI", "AD"))
AGE = RegressionTask("age", "years", "age", "age")
over_tasks = pytest.mark.parametrize("task", [CLASSES, AGE], ids=str)


def make_cohort(task, directory, *, effect=0.3):
    """A block darkens with the class index, or with age."""
    table, images = make_toy_cohort(90, effect=0)
    images = ndimage.gaussian_filter(images, 1, axes=(2, 3, 4))
    labels = np.arange(90) % 3
    severity = labels / 2 if task.classes else (table.age.to_numpy() - 55) / 35
    images[:, :, :, :16, :16] -= effect * severity[:, None, None, None, None]
    table = table.assign(label=labels * bool(task.classes), value=table.age, site=None)
    cohort = Cohort(table, images.__getitem__, scratch=directory, task=task)
    return cohort, split_participants(table, task, folds=1, seed=0), torch.from_numpy(images)


def evaluate_scores(cohort, split, scores):
    rows = cohort.table.copy()
    objective = create_objective(cohort, np.arange(len(cohort)))
    rows[cohort.task.get_score_columns()] = objective.convert_scores(scores)
    rows = rows.merge(fit_baselines(cohort, split), on="scan")
    return evaluate_predictions(rows, seed=0, task=cohort.task)


def assert_learnt(result):
    """Always answering the median age has an error of about 9 years, and chance an AUC of 0.5."""
    assert result.auc > 0.9 if result.auc else result.mean_absolute_error < 4


@over_tasks
def test_network_and_linear_baseline_learn_and_stored_network_gives_the_scores(task, tmp_path):
    cohort, split, images = make_cohort(task, tmp_path)
    spec = replace(SPEC_2DC, output_count=task.output_count)
    recipe = replace(DEFAULT, epochs=20, scanner_changes=0.0)
    fitted = fit_fold(spec, cohort, split, recipe, seed=0, device="cpu", checkpoint=tmp_path / "c")
    result = evaluate_scores(cohort, split, fitted.scores)
    assert_learnt(result)
    assert_learnt(result.baselines["voxels"])
    covariates = torch.tensor(cohort.table[["age", "sex"]].to_numpy(), dtype=torch.float32)
    with torch.no_grad():
        actual = compute_scores(fitted.network(images, covariates))
    np.testing.assert_allclose(actual, fitted.scores, atol=1e-3)


def test_target_age_is_not_a_covariate(tmp_path):
    cohort, split, _ = make_cohort(AGE, tmp_path, effect=0)
    spec = replace(SPEC_2DC, output_count=1)
    recipe = replace(DEFAULT, epochs=2)
    fitted = fit_fold(spec, cohort, split, recipe, seed=0, device="cpu", checkpoint=tmp_path / "c")
    result = evaluate_scores(cohort, split, fitted.scores)
    assert fitted.summary.covariates == ["sex"] and fitted.network.covariate_scale[0] == 0
    assert result.baselines["covariates"].name == "sex alone" and not result.is_shown_to_work


@over_tasks
@pytest.mark.parametrize("tuned_layers", [0, 1])
def test_two_class_network_is_fine_tuned_to_another_task(task, tuned_layers, tmp_path):
    torch.manual_seed(0)
    cohort, split, images = make_cohort(task, tmp_path)
    fitted = FineTuner([Network(SPEC_2DC).eval()], cohort, "cpu").fit_fold(
        split,
        get_recipe("default", "alexnet-2dc", epochs=2, tuned_layers=tuned_layers),
        seed=0,
        checkpoint=tmp_path / "c",
        prevalence=compute_shared_prevalence(cohort, split),
    )
    assert_learnt(evaluate_scores(cohort, split, fitted.scores))
    with torch.no_grad():
        np.testing.assert_allclose(compute_scores(fitted.network(images)), fitted.scores, atol=0.02)


@over_tasks
def test_distilled_copy_learns_the_task(task, tmp_path):
    cohort, split, _ = make_cohort(task, tmp_path)
    card = ModelCard(
        name="m",
        modality="T1w",
        task=task,
        network=replace(SPEC_2DC, output_count=task.output_count),
        folds=1,
        preprocessing=None,
        input=InputSpec("native", 4.0),
        class_prevalences=(1 / 3,) * len(task.classes),
        checksums={"fold-1.safetensors": "0"},
    )
    students = distill_folds(card, [Network(card.network)], cohort, split, device="cpu")
    audit = audit_networks(card, students, cohort, split)
    assert_learnt(audit.accuracy)
    assert set(audit.attacks) == {"confidence", "gradient"}
    assert len(audit.age_bias) == (task is AGE)


def test_ridge_on_a_quantity_matches_scikit_learn(tmp_path):
    cohort, _, images = make_cohort(AGE, tmp_path, effect=0.05)
    values = images.flatten(1).numpy()[:, ::40].astype(float)
    features = ArrayFile(tmp_path)
    for row in values:
        features.append(row)
    rows = np.arange(70)
    actual = ridge.fit_ridge(cohort, features, rows)(features, np.arange(70, 90))
    model = RidgeCV(ridge.PENALTIES * values[rows].var(axis=0).sum())
    expected = model.fit(values[rows], cohort.values[rows]).predict(values[70:])
    np.testing.assert_allclose(actual + cohort.values[rows].mean(), expected, atol=1e-2)


def test_calibration_of_three_classes_recovers_temperature_and_prevalence():
    rng = np.random.default_rng(0)
    labels = rng.integers(3, size=6000)
    # With unit noise about a shift of 1, these logits are the exact log-likelihoods.
    logits = np.eye(3)[labels] + rng.normal(size=(6000, 3))
    scores = 3 * (logits[:, 1:] - logits[:, :1])
    calibration = fit_calibration(
        scores, labels, np.arange(6000), training_prevalence=[1 / 3] * 2, prevalence=[0.3, 0.1]
    )
    assert calibration.temperature == pytest.approx(3, rel=0.05)
    assert softmax([0, *calibration.intercept]) == pytest.approx([0.6, 0.3, 0.1], abs=0.02)


def test_age_bias_recovers_a_known_line():
    ages = np.linspace(20, 80, 31)
    bias = fit_age_bias(0.7 * ages + 15, ages, np.arange(31))
    assert (bias.slope, bias.intercept) == (-0.3, 15)


def test_folds_are_stratified_by_class_and_by_value(tmp_path):
    table = make_cohort(CLASSES, tmp_path)[0].table
    tests = split_participants(table, CLASSES, folds=5, seed=0).query("split == 'test'")
    assert set(tests.merge(table).groupby(["fold", "label"]).size()) == {6}
    table = table.assign(label=0, age=70)
    tests = split_participants(table, AGE, folds=5, seed=0).query("split == 'test'")
    assert np.ptp(tests.merge(table).groupby("fold").value.mean()) < 1


def test_too_small_cohorts_are_refused_with_their_counts(tmp_path):
    table = make_cohort(CLASSES, tmp_path)[0].table
    with pytest.raises(BadDataError, match="found 30 AD, 0 MCI and 30 CN"):
        check_counts(table[table.label != 1], CLASSES, folds=1)
    with pytest.raises(BadDataError, match="16 people with a number for age; found 9"):
        check_counts(table[:9], AGE, folds=1)
    with pytest.raises(BadDataError, match="the same age"):
        check_counts(table.assign(value=70), AGE, folds=1)
