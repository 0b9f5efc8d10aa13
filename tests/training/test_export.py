"""The attacks, the audit and `--export-model`, on small synthetic cohorts."""

import json
from dataclasses import replace

import numpy as np
import pandas as pd
import pytest
import torch
from scipy import ndimage
from sklearn.metrics import roc_auc_score
from toy_cohort import SPEC_2DC, SPEC_QDL, make_split, make_toy_cohort

import bids_xai
from bids_xai.cli.main import main
from bids_xai.core.input_spec import InputSpec
from bids_xai.core.task import BinaryTask
from bids_xai.evaluation import membership
from bids_xai.evaluation.scorers import create_scorer
from bids_xai.models.card import (
    AttackResult,
    Imported,
    ModelCard,
    PrivacyAudit,
    read_card,
    write_private_notice,
)
from bids_xai.models.network import Network
from bids_xai.models.storage import save_model
from bids_xai.preprocess.dwi.protocol import average_protocol, check_protocol
from bids_xai.training.cohort import Cohort
from bids_xai.training.distillation import distill_folds
from bids_xai.training.fit import fit_fold
from bids_xai.training.linear_probe import attach_linear_head
from bids_xai.training.recipes import DEFAULTS, Recipe
from bids_xai.workflows import export
from bids_xai.workflows.cohort.training_cohort import TrainingCohort

CARD = ModelCard(
    name="m",
    modality="T1w",
    network=SPEC_2DC,
    folds=1,
    preprocessing=None,
    input=InputSpec("native", 4.0),
    covariates=("age", "sex"),
)


def run_export(model_directory, export_directory):
    return main(["--export-model", str(model_directory), str(export_directory), "--device", "cpu"])


def make_cohort(
    directory, participant_count, *, shape=SPEC_2DC.input_shape, folds=1, severity_sd=0.35
):
    """Spatially smooth anatomy, and a global intensity difference that overlaps between classes."""
    table, images = make_toy_cohort(participant_count, shape=shape, effect=0)
    images = ndimage.gaussian_filter(images, 1, axes=(2, 3, 4))
    severity = table.label + np.random.default_rng(1).normal(0, severity_sd, len(table))
    images[:, -1, :, : shape[2] // 2] -= 0.05 * severity.to_numpy()[:, None, None, None]
    table = table.assign(site=None)
    return Cohort(table, images.__getitem__, scratch=directory), make_split(table, folds)


@pytest.fixture(scope="module")
def trained_model(tmp_path_factory):
    directory = tmp_path_factory.mktemp("export")
    cohort, splits = make_cohort(directory, 100, folds=3, severity_sd=0.7)
    # Without the smooth start and augmentation, the network memorises its training participants.
    recipe = Recipe("overfit", epochs=25, batch_size=8, learning_rate=1e-3, standardise=True)
    networks = [
        fit_fold(
            SPEC_2DC, cohort, split, recipe, seed=0, device="cpu", checkpoint=directory / "c"
        ).network
        for _, split in splits.groupby("fold")
    ]
    save_model(directory / "model", replace(CARD, folds=3), networks)
    write_private_notice(directory / "model")
    return directory / "model", cohort, splits


@pytest.fixture
def model_directory(trained_model, monkeypatch):
    directory, cohort, splits = trained_model
    training = TrainingCohort(cohort.table, splits)
    monkeypatch.setattr(export, "find_training_cohort", lambda *_: training)
    monkeypatch.setattr(TrainingCohort, "load_images", lambda *_: cohort)
    return directory


def test_attack_scores_match_batched_computation():
    table, images = make_toy_cohort(8)
    network = Network(SPEC_2DC).eval()
    signs = 2 * table.label.to_numpy() - 1
    scorer = create_scorer(BinaryTask())
    actual, _ = membership.run_attacks(network, images.__getitem__, table, scorer)
    batch = torch.from_numpy(images)
    mean = batch.mean(dim=0, keepdim=True).requires_grad_()
    (gradient,) = torch.autograd.grad(network(mean).diff().sum(), mean)
    voxels = network.select_input(torch.cat([gradient, batch - mean])).detach().numpy()
    detail = (voxels - ndimage.gaussian_filter(voxels, (0, 0, 2, 2))).reshape(9, -1)
    log_odds = network(batch).diff()[:, 0].detach().numpy()
    np.testing.assert_allclose(actual["confidence"], signs * log_odds, atol=1e-4)
    np.testing.assert_allclose(actual["gradient"], signs * (detail[1:] @ detail[0]), atol=1e-4)


def test_attack_auc_matches_scikit_learn_with_ties_and_repeated_scans():
    table, _ = make_toy_cohort(40, shape=(1, 4, 4, 4))
    table = pd.concat([table, table[:9], table[:4]])
    rows = table.merge(make_split(table, folds=5), on="participant_id")
    rows["score"] = np.random.default_rng(0).integers(5, size=len(rows)) + (rows.split == "train")
    expected = [
        roc_auc_score(
            fold.split == "train",
            fold.score,
            sample_weight=1 / fold.groupby("participant_id").score.transform("size"),
        )
        for _, fold in rows[rows.split != "validation"].groupby("fold")
    ]
    actual = membership.compute_attack_auc(rows, "score")
    assert actual.auc == pytest.approx(np.mean(expected))
    assert actual.interval[0] < actual.auc < actual.interval[1]


@pytest.mark.parametrize(
    ("attack", "test_auc", "expected"),
    [
        (AttackResult(0.6, (0.45, 0.73)), 0.88, None),
        (AttackResult(0.38, (0.24, 0.55)), 0.95, None),
        (AttackResult(0.601, (0.45, 0.73)), 0.9, "above 0.6"),
        (AttackResult(0.3, (0.2, 0.42)), 0.9, "negated"),
        (AttackResult(0.5, (0.4, 0.6)), 0.879, "falls by 0.021"),
    ],
)
def test_audit_applies_limits(attack, test_auc, expected):
    audit = PrivacyAudit(
        method="",
        test_participant_count=20,
        attacks={"gradient": attack},
        original_attacks={},
        test_auc=test_auc,
        original_test_auc=0.9,
        max_attack_auc=export.MAX_ATTACK_AUC,
        max_test_auc_loss=export.MAX_TEST_AUC_LOSS,
    )
    failures = export.find_audit_failures(audit)
    assert [expected in failure for failure in failures] == [True] * bool(expected)


def test_export_passes_audit_and_omits_cohort_details(model_directory, tmp_path):
    assert run_export(model_directory, tmp_path / "copy") == 0
    card = read_card(tmp_path / "copy")
    audit = card.privacy_audit
    assert audit.original_attacks["confidence"].auc > 0.6
    assert set(audit.attacks) == {"confidence", "confidence_with_covariates", "gradient"}
    assert max(attack.auc for attack in audit.attacks.values()) <= 0.6
    assert audit.test_auc >= audit.original_test_auc - 0.02
    assert not card.is_private and card.provenance is None and card.test_scores.counts == {}
    assert {path.name for path in (tmp_path / "copy").iterdir()} == {"model.json", *card.checksums}
    for network in bids_xai.load_model(tmp_path / "copy").members:
        assert network.covariate_offset[0] % 1 == 0
    assert run_export(model_directory, tmp_path / "copy") == 73
    assert run_export(tmp_path / "copy", tmp_path / "second") == 64


def test_export_writes_nothing_if_audit_fails(model_directory, tmp_path, monkeypatch, capsys):
    monkeypatch.setattr(export.distillation, "distill_folds", lambda _, networks, *a, **k: networks)
    assert run_export(model_directory, tmp_path / "copy") == 65
    assert "above 0.6" in capsys.readouterr().err
    assert list(tmp_path.iterdir()) == []


@pytest.mark.parametrize("kind", ["diffusion", "fine-tuned"])
def test_student_learns_without_test_participants(kind, trained_model, tmp_path, monkeypatch):
    if kind == "diffusion":
        monkeypatch.setitem(DEFAULTS, "qdl", replace(DEFAULTS["qdl"], epochs=8))
        card = replace(CARD, modality="dwi", network=SPEC_QDL, covariates=())
        original = Network(SPEC_QDL)
    else:
        card = replace(CARD, tuned_from="source", covariates=())
        original = attach_linear_head(bids_xai.load_model(trained_model[0]).members[0])
    card = replace(card, checksums={"fold-1.safetensors": "0"})
    cohort, splits = make_cohort(tmp_path, 60, shape=card.network.input_shape)
    (student,) = distill_folds(card, [original], cohort, splits, device="cpu")
    assert export.audit_networks(card, [student], cohort, splits).accuracy.auc > 0.8

    is_test = cohort.table.index.isin(cohort.select_rows(splits, "test"))
    table = cohort.table.assign(label=cohort.labels ^ is_test)
    changed = Cohort(table, lambda row: cohort.read_image(row) + is_test[row], scratch=tmp_path)
    (repeated,) = distill_folds(card, [original], changed, splits, device="cpu")
    torch.testing.assert_close(repeated.state_dict(), student.state_dict(), rtol=0, atol=0)


@pytest.mark.parametrize(
    ("changes", "exit_code", "message"),
    [
        ({}, 66, "does not hold the training cohort"),
        ({"tuned_from": "source", "source_is_private": True}, 64, "private model source"),
        ({"tuned_from": "source"}, 64, "does not record"),
    ],
)
def test_export_rejects_model_that_cannot_be_audited(changes, exit_code, message, tmp_path, capsys):
    save_model(tmp_path / "model", replace(CARD, **changes), [Network(SPEC_2DC)])
    assert run_export(tmp_path / "model", tmp_path / "copy") == exit_code
    assert message in capsys.readouterr().err


def test_published_and_imported_models_are_not_private(tmp_path, capsys):
    assert run_export("qiu2022", tmp_path / "copy") == 64
    assert "published model" in capsys.readouterr().err
    imported = replace(CARD, imported=Imported("Net", has_relu=True, has_feature_maps=True))
    assert not imported.is_private
    assert replace(imported, tuned_from="Net").is_private


def test_rewrite_model_option_names_its_replacement(capsys):
    assert main(["--rewrite-model", "old", "new"]) == 64
    assert "--export-model" in capsys.readouterr().err


def test_card_without_privacy_fields_keeps_its_digest(tmp_path):
    directory = tmp_path / "model"
    expected = save_model(directory, CARD, [Network(SPEC_2DC)])
    content = json.loads((directory / "model.json").read_text())
    del content["privacy_audit"], content["source_is_private"]
    (directory / "model.json").write_text(json.dumps(content))
    write_private_notice(directory)
    actual = read_card(directory)
    assert actual == expected and actual.digest == expected.digest and actual.is_private


def test_average_protocol_matches_every_table_and_equals_none():
    rng = np.random.default_rng(0)
    directions = rng.normal(size=(12, 3))
    directions /= np.linalg.norm(directions, axis=1, keepdims=True)
    tables = []
    for sign in (1, -1) * 6:
        vectors = sign * directions + rng.normal(0, 0.02, directions.shape)
        vectors /= np.linalg.norm(vectors, axis=1, keepdims=True)
        bvals = rng.normal(1000, 3, 12).tolist()
        tables.append({"bvals": [0, *bvals], "bvecs": [[0, 0, 0], *vectors.tolist()]})
    average = average_protocol(tables, tables[0])
    assert average["bvals"] == [0, *[1000] * 12]
    np.testing.assert_allclose(average["bvecs"][1:], directions, atol=0.03)
    for table in tables:
        assert check_protocol(table, average, name="scan") == "identical"
        assert not np.allclose(table["bvecs"], average["bvecs"], atol=0.01)
