"""Linear heads and fine-tuned layers, on built-in and imported networks."""

from dataclasses import replace

import numpy as np
import pytest
import torch
from sklearn.linear_model import Ridge
from sklearn.metrics import roc_auc_score
from torch import nn
from toy_cohort import get_split_mask, make_split, make_toy_cohort

import bids_xai
from bids_xai.models.architectures import ARCHITECTURES_BY_NAME
from bids_xai.models.network import Network
from bids_xai.models.spec import NetworkSpec
from bids_xai.training import ridge
from bids_xai.training.batches import augment_input, prepare_input
from bids_xai.training.cohort import ArrayFile, Cohort
from bids_xai.training.fine_tuning import FineTuner
from bids_xai.training.recipes import get_recipe

SHAPE = (1, 16, 16, 16)


def make_builtin_network(directory):
    return Network(NetworkSpec("vggnet-3d", SHAPE)).eval()


def make_imported_network(directory):
    layers = [nn.Conv3d(1, 8, 3), nn.BatchNorm3d(8), nn.ReLU(), nn.Conv3d(8, 8, 3, 2), nn.ReLU()]
    module = nn.Sequential(*layers, nn.Flatten(), nn.Linear(8 * 6**3, 1))
    grid = bids_xai.Heatmap(torch.zeros(SHAPE[1:]), None, affine=np.diag([4.0, 4, 4, 1])).image
    metadata = {"intensity": "mean", "skull_stripped": True, "quantity": "age", "unit": "years"}
    return bids_xai.load_model(
        bids_xai.import_model(module, directory / "net", input=grid, **metadata)
    )


@pytest.mark.parametrize("layers", [0, 1, 1000])
@pytest.mark.parametrize("build", [make_builtin_network, make_imported_network])
def test_fine_tuning_changes_only_last_layers_and_reproduces_scores(build, layers, tmp_path):
    torch.manual_seed(0)
    source = build(tmp_path)
    (table, images) = make_toy_cohort(40, shape=SHAPE)
    before = {name: value.clone() for name, value in source.state_dict().items()}
    split = make_split(table)
    tuner = FineTuner([source], Cohort(table, images.__getitem__, scratch=tmp_path), "cpu")
    recipe = replace(
        get_recipe("default", "", epochs=1, tuned_layers=layers), mixed_precision=False
    )
    fitted = tuner.fit_fold(split, recipe, seed=0, checkpoint=tmp_path / "saved", prevalence=0.3)
    with torch.no_grad():
        scores = fitted.network(torch.from_numpy(images)).diff()[:, 0]
    np.testing.assert_allclose(scores, fitted.scores, atol=2e-3, rtol=1e-3)
    test = get_split_mask(table, split, "test")
    assert roc_auc_score(table.label[test], scores[test]) == 1
    after = fitted.network.state_dict()
    is_changed = [not after[name].equal(value) for name, value in before.items() if value.ndim == 5]
    assert sum(is_changed) == min(layers, len(is_changed)) and is_changed[-1] == bool(layers)
    assert all(source.state_dict()[name].equal(value) for name, value in before.items())


@pytest.mark.parametrize("best_index", range(3))
def test_fine_tuning_selects_most_predictive_source_fold(best_index, tmp_path):
    torch.manual_seed(0)
    sources = [make_builtin_network(tmp_path) for _ in range(3)]
    (table, images) = make_toy_cohort(40, shape=SHAPE)
    difference = images[table.label == 1].mean(axis=0) - images[table.label == 0].mean(axis=0)
    for source in sources[:best_index] + sources[best_index + 1 :]:
        source.input_scale.copy_(torch.from_numpy(abs(difference) < abs(difference).max() / 2))
    tuner = FineTuner(sources, Cohort(table, images.__getitem__, scratch=tmp_path), "cpu")
    recipe = get_recipe("default", "", tuned_layers=0)
    fitted = tuner.fit_fold(make_split(table), recipe, seed=0, checkpoint=tmp_path, prevalence=0.5)
    assert fitted.network.features[0].weight.equal(sources[best_index].features[0].weight)
    assert fitted.summary.source_fold == best_index + 1


@pytest.mark.parametrize("architecture", ARCHITECTURES_BY_NAME)
def test_training_and_prediction_select_same_voxels(architecture):
    network = bids_xai.build_model(architecture, input_shape=(1, 182, 218, 182), width=0.05)
    image = np.random.default_rng(0).random((1, 182, 218, 182), dtype=np.float32)
    unchanged = get_recipe("paper", "alexnet-3d")
    augmented = augment_input(network, image, unchanged, np.random.default_rng(0))
    assert augmented.equal(prepare_input(network, image))


def make_cohort_and_features(table, values, directory):
    features = ArrayFile(directory)
    for row in values:
        features.append(row)
    return Cohort(table, lambda row: np.zeros((1, 1, 1, 1)), scratch=directory), features


def test_ridge_and_leave_one_out_scores_match_scikit_learn(tmp_path, monkeypatch):
    monkeypatch.setattr(ridge, "PENALTIES", np.array([0.3]))
    monkeypatch.setattr(ridge, "VALUES_PER_BLOCK", 1)
    table, images = make_toy_cohort(shape=(1, 4, 8, 8), effect=0.1)
    values = images.reshape(30, -1) * np.linspace(1, 9, 256)
    cohort, features = make_cohort_and_features(table, values, tmp_path)
    fitted = ridge.fit_ridge(cohort, features, np.arange(30), scaled=True)
    standard_deviation = np.sqrt((values[:15].var(axis=0) + values[15:].var(axis=0)) / 2)
    scaled = values / (standard_deviation + ridge.SD_FLOOR_FRACTION * standard_deviation.mean())
    model = Ridge(0.3 * scaled.var(axis=0).sum())
    targets = 2 * table.label - 1
    expected = model.fit(scaled, targets).predict(scaled)
    leave_one_out_scores = [
        model.fit(np.delete(scaled, i, 0), targets.drop(i)).predict(scaled[[i]])[0]
        for i in range(30)
    ]
    gain = 2 / np.mean((leave_one_out_scores - targets) ** 2)
    np.testing.assert_allclose(fitted(features, np.arange(30)), gain * expected, atol=1e-3)
    np.testing.assert_allclose(
        fitted.leave_one_out_scores[0][table.participant_id],
        gain * np.array(leave_one_out_scores),
        atol=1e-3,
    )


@pytest.mark.parametrize(("within_sites", "low", "high"), [(False, 0.9, 1), (True, 0.3, 0.7)])
def test_site_balanced_ridge_does_not_predict_site(within_sites, low, high, tmp_path):
    table, images = make_toy_cohort(400, shape=(1, 4, 8, 8), effect=0)
    is_site_b = (table.label == 1) != (table.index % 5 == 0)
    images[is_site_b, :, :, 4:, 4:] += 0.5
    cohort, features = make_cohort_and_features(
        table.assign(site=is_site_b), images.reshape(400, -1), tmp_path
    )
    fitted = ridge.fit_ridge(cohort, features, np.arange(0, 400, 2), within_sites=within_sites)
    assert low <= roc_auc_score(is_site_b[1::2], fitted(features, np.arange(1, 400, 2))) <= high
