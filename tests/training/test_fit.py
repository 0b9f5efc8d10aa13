import json
from dataclasses import asdict, replace

import numpy as np
import pytest
import torch
from scipy.special import expit
from sklearn.metrics import roc_auc_score
from toy_cohort import (
    SPEC_2DC,
    SPEC_QDL,
    fit_toy_cohort,
    get_split_mask,
    make_split,
    make_toy_cohort,
)

from bids_xai.errors import BadDataError, UsageError
from bids_xai.evaluation.metrics import evaluate_predictions
from bids_xai.files import to_builtins
from bids_xai.models.network import Network
from bids_xai.models.spec import NetworkSpec
from bids_xai.training import hardware, trainer
from bids_xai.training.baselines import fit_baselines
from bids_xai.training.cohort import Cohort
from bids_xai.training.recipes import get_recipe

SHORT_RECIPE = get_recipe("default", "alexnet-2dc", epochs=4)


def assert_same_weights(first, second, **tolerance):
    tolerance = tolerance or {"rtol": 0, "atol": 0}
    torch.testing.assert_close(first.network.state_dict(), second.network.state_dict(), **tolerance)


@pytest.mark.parametrize("device", ["cpu", "cuda"])
@pytest.mark.parametrize("spec", [SPEC_2DC, SPEC_QDL], ids=["alexnet", "qdl"])
def test_fit_learns_lesion_and_returns_network_log_odds(spec, device, tmp_path):
    if device == "cuda" and not torch.cuda.is_available():
        pytest.skip("needs a GPU")
    table, images = make_toy_cohort(40, shape=spec.input_shape)
    recipe = get_recipe("default", spec.architecture, epochs=25)
    fitted = fit_toy_cohort(table, images, recipe, tmp_path, spec=spec, device=device)
    is_test = get_split_mask(table, make_split(table), "test")
    assert roc_auc_score(table.label[is_test], fitted.scores[is_test]) > 0.9
    covariates = torch.tensor(table[["age", "sex"]].to_numpy(), dtype=torch.float32)
    with torch.no_grad():
        logits = fitted.network(fitted.network.scale_scans(torch.from_numpy(images)), covariates)
    tolerance = 1e-4 if device == "cpu" else 0.05
    np.testing.assert_allclose(logits.diff()[:, 0], fitted.scores, atol=tolerance)
    json.dumps([to_builtins(fitted.summary), asdict(recipe)], allow_nan=False)


@pytest.mark.parametrize("spec", [SPEC_2DC, SPEC_QDL], ids=["alexnet", "qdl"])
def test_fit_is_independent_of_test_scans(spec, tmp_path):
    table, images = make_toy_cohort(shape=spec.input_shape)
    split = make_split(table)
    recipe = get_recipe("default", spec.architecture, epochs=3)
    first = fit_toy_cohort(table, images, recipe, tmp_path / "a", spec=spec, split=split)
    is_test = get_split_mask(table, split, "test")
    images[is_test] *= 7
    table.loc[is_test, ["label", "age", "sex"]] = [1, np.nan, 0]
    second = fit_toy_cohort(table, images, recipe, tmp_path / "b", spec=spec, split=split)
    assert_same_weights(first, second)
    assert first.summary == second.summary


def test_fit_is_deterministic_and_preserves_global_rng_state(tmp_path):
    table, images = make_toy_cohort()
    state = torch.get_rng_state()
    first = fit_toy_cohort(table, images, SHORT_RECIPE, tmp_path / "a")
    assert torch.equal(state, torch.get_rng_state())
    torch.rand(3)
    assert_same_weights(first, fit_toy_cohort(table, images, SHORT_RECIPE, tmp_path / "b"))
    other = fit_toy_cohort(table, images, SHORT_RECIPE, tmp_path / "a", seed=1)
    assert not np.allclose(first.scores, other.scores)


@pytest.mark.parametrize(
    ("spec", "name"),
    [
        (SPEC_2DC, "default"),
        (SPEC_QDL, "paper"),
        (NetworkSpec("resnet-3d", (1, 16, 16, 16), width=0.1), "paper"),
    ],
    ids=["alexnet", "qdl", "resnet"],
)
def test_resumed_fit_gives_identical_weights(spec, name, tmp_path, monkeypatch):
    table, images = make_toy_cohort(20, shape=spec.input_shape)
    recipe = get_recipe(name, spec.architecture, epochs=3)
    expected_result = fit_toy_cohort(table, images, recipe, tmp_path / "whole", spec=spec)
    train_epoch = trainer.Trainer.train_epoch
    epochs = []

    def interrupt_every_second_call(self, rows, epoch, seed):
        loss = train_epoch(self, rows, epoch, seed)
        epochs.append(epoch)
        if len(epochs) % 2 == 0:
            raise KeyboardInterrupt
        return loss

    monkeypatch.setattr(trainer.Trainer, "train_epoch", interrupt_every_second_call)
    monkeypatch.setattr("bids_xai.training.fit.CHECKPOINT_SECONDS", 0)
    for _ in range(2):
        with pytest.raises(KeyboardInterrupt):
            fit_toy_cohort(table, images, recipe, tmp_path, spec=spec)
    for _ in range(2):
        resumed = fit_toy_cohort(table, images, recipe, tmp_path, spec=spec)
        assert_same_weights(expected_result, resumed)
        assert expected_result.summary == resumed.summary
    assert epochs == [0, 1, 1, 2, 2]


def test_fit_ignores_corrupt_or_stale_checkpoint(tmp_path):
    table, images = make_toy_cohort()
    first = fit_toy_cohort(table, images, SHORT_RECIPE, tmp_path)
    path = tmp_path / "checkpoint.safetensors"
    path.write_bytes(path.read_bytes()[:5000])
    (tmp_path / f".partial-0-{path.name}").touch()
    assert_same_weights(first, fit_toy_cohort(table, images, SHORT_RECIPE, tmp_path))
    assert list(tmp_path.iterdir()) == [path]
    images = make_toy_cohort(seed=1)[1]
    assert_same_weights(
        fit_toy_cohort(table, images, SHORT_RECIPE, tmp_path),
        fit_toy_cohort(table, images, SHORT_RECIPE, tmp_path / "new"),
    )


def test_gradient_accumulation_matches_single_pass(tmp_path, monkeypatch):
    table, images = make_toy_cohort(shape=SPEC_QDL.input_shape)
    recipe = replace(get_recipe("paper", "qdl", epochs=2), batch_size=9, mixed_precision=False)
    recipe = replace(recipe, optimiser="nesterov", learning_rate=0.01)
    expected_result = fit_toy_cohort(table, images, recipe, tmp_path / "a", spec=SPEC_QDL)
    monkeypatch.setattr(hardware, "VALUES_PER_PASS", 30_000)
    shapes = hardware.trace_input_shapes(Network(SPEC_QDL), torch.zeros(SPEC_QDL.input_shape))
    assert hardware.compute_micro_batch_size(shapes, torch.device("cpu"), has_batch_norm=False) == 2
    assert_same_weights(
        expected_result,
        fit_toy_cohort(table, images, recipe, tmp_path / "b", spec=SPEC_QDL),
        rtol=0,
        atol=1e-4,
    )


def test_auc_is_at_chance_for_random_labels_with_repeated_scans(tmp_path):
    table, images = make_toy_cohort(120, repeats=3, effect=0)
    table[["age", "sex"]] = np.nan  # Stratifying would copy their chance link to the test split.
    split = make_split(table, folds=3)
    recipe = replace(SHORT_RECIPE, epochs=20, patience=None, shift_voxels=0)
    rows = table.copy()
    for number, fold in split.groupby("fold"):
        log_odds = fit_toy_cohort(table, images, recipe, tmp_path, split=fold).scores
        is_train = get_split_mask(table, fold, "train")
        is_test = get_split_mask(table, fold, "test")
        assert roc_auc_score(table.label[is_train], log_odds[is_train]) > 0.8, "a leak would show"
        rows.loc[is_test, ["probability", "fold"]] = np.c_[expit(log_odds), [number] * len(table)][
            is_test
        ]
    baselines = fit_baselines(Cohort(table, images.__getitem__, scratch=tmp_path), split)
    result = evaluate_predictions(rows.merge(baselines, on="scan"), seed=0)
    for low, high in (result.intervals["auc"], result.baselines["voxels"].interval):
        assert low < 0.5 < high


def test_standardisation_is_per_channel_without_template(tmp_path):
    table, images = make_toy_cohort(20, repeats=2)
    network = fit_toy_cohort(table, images, replace(SHORT_RECIPE, epochs=1), tmp_path).network
    assert max(b.std(dim=(1, 2)).max() for b in (network.input_offset, network.input_scale)) < 1e-6
    selected = network.select_input(
        torch.from_numpy(images[get_split_mask(table, make_split(table), "train")])
    )
    assert network.standardise_input(selected).mean().abs() < 1e-3
    assert network.standardise_input(selected).std().item() == pytest.approx(1, abs=0.01)


@pytest.mark.parametrize(
    ("present", "expected"), [(slice(1, None), ["age", "sex"]), (slice(3), ["sex"])]
)
def test_covariate_is_disabled_if_mostly_missing(present, expected, tmp_path):
    table, images = make_toy_cohort()
    split = make_split(table)
    training = np.flatnonzero(get_split_mask(table, split, "train"))
    table.loc[np.setdiff1d(training, training[present]), "age"] = np.nan
    fitted = fit_toy_cohort(table, images, SHORT_RECIPE, tmp_path, split=split)
    assert fitted.summary.covariates == expected
    assert np.isfinite(fitted.scores).all()
    scans = torch.from_numpy(images[[0, 0, 0]])
    young, old, male = fitted.network(scans, torch.tensor([[20.0, 0], [90, 0], [20, 1]]))
    assert torch.allclose(young, old) == ("age" not in expected)
    assert not torch.allclose(young, male)


def test_scores_equal_prevalence_without_signal(tmp_path):
    table, images = make_toy_cohort(100, n_ad=20, effect=0)
    fitted = fit_toy_cohort(table, images, SHORT_RECIPE, tmp_path)
    assert fitted.summary.prevalence == pytest.approx(0.2)
    is_test = get_split_mask(table, make_split(table), "test")
    assert expit(fitted.scores[is_test]).mean() == pytest.approx(0.2, abs=0.07)


def test_batch_norm_batch_size_is_at_least_two(tmp_path, monkeypatch):
    spec = NetworkSpec("vggnet-3d", (1, 16, 16, 16), width=0.25)
    monkeypatch.setattr(hardware, "VALUES_PER_PASS", 1)
    table, images = make_toy_cohort(18, shape=spec.input_shape)
    fitted = fit_toy_cohort(
        table, images, get_recipe("paper", "vggnet-3d", epochs=1), tmp_path, spec=spec
    )
    assert np.isfinite(fitted.scores).all()


def test_invalid_input_error_names_the_cause(tmp_path):
    table, images = make_toy_cohort()
    with pytest.raises(BadDataError, match="sub-001_run-0 has shape"):
        Cohort(table, lambda row: images[row, :, row:], scratch=tmp_path)
    split = make_split(table)
    with pytest.raises(BadDataError, match="validation scans of fold 1"):
        fit_toy_cohort(
            table, images, SHORT_RECIPE, tmp_path, split=split[split.split != "validation"]
        )
    images[2, 0, 0, 0, 0] = np.nan
    with pytest.raises(BadDataError, match="sub-002_run-0 has NaN"):
        Cohort(table, images.__getitem__, scratch=tmp_path)
    with pytest.raises(UsageError, match="at least one epoch"):
        get_recipe("default", "qdl", epochs=0)


@pytest.mark.parametrize("shape", [(3, 24, 26, 30), (3, 24, 8, 8)], ids=["deep", "thin"])
def test_mixed_precision_gradients_match_float32(shape, tmp_path):
    table, images = make_toy_cohort(4, shape=shape)
    cohort = Cohort(table, images.__getitem__, scratch=tmp_path)
    rows = np.arange(4)
    changes = []
    for mixed in (False, True):
        torch.manual_seed(0)
        network = Network(NetworkSpec("qdl", shape, width=0.125))
        before = [weight.detach().clone() for weight in network.features.parameters()]
        recipe = replace(get_recipe("paper", "resnet-3d"), mixed_precision=mixed)
        trainer.Trainer(network, cohort, recipe, "cpu").step(rows, rows)
        changes.append([a - b for a, b in zip(network.features.parameters(), before, strict=True)])
    for exact, rounded in zip(*changes, strict=True):
        assert (exact - rounded).norm() < 0.3 * exact.norm()
