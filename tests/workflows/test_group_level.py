"""Training and evaluation through the CLI."""

import shutil

import nibabel as nib
import numpy as np
import pandas as pd
import pytest
import studies
import torch
from scipy import ndimage
from sklearn.metrics import roc_auc_score
from studies import MODEL, SPACE, TRAIN, read_json, read_tsv, run_cli

import bids_xai
from bids_xai.core.input_spec import InputSpec
from bids_xai.models.card import read_card
from bids_xai.models.storage import load_networks
from bids_xai.training.scaling import resample_template


def read_results(output_dir, model=MODEL):
    table = read_tsv(output_dir / f"group/model-{model}_predictions.tsv").set_index(
        "participant_id"
    )
    return table, read_json(output_dir / f"group/model-{model}_metrics.json")


def test_metrics_match_test_split_predictions(trained):
    table, metrics = read_results(trained[1])
    test_rows = table[table.split == "test"]
    assert metrics["auc"] == pytest.approx(
        roc_auc_score(test_rows.diagnosis == "AD", test_rows.probability_ad)
    )
    assert metrics["auc"] >= 0.95
    assert metrics["n_people"] == len(test_rows)
    assert set(table.split) == {"train", "validation", "test", "unscored"}
    assert metrics["explanations"]["swap"]["selectivity"] < 0
    assert all(metrics["baselines"].values())


def test_scan_table_records_exclusion_reasons(trained):
    scans = read_tsv(trained[1] / f"group/model-{MODEL}_scans.tsv").set_index("participant_id")
    exclusion_reasons = scans.left_out.dropna()
    assert list(exclusion_reasons.index) == ["sub-37", "sub-38", "sub-39", "sub-40"]
    assert "MCI" in exclusion_reasons["sub-37"] and 0 < scans.probability_ad["sub-37"] < 1
    assert "sub-38_T1w.nii.gz" in exclusion_reasons["sub-38"] and np.isnan(
        scans.probability_ad["sub-38"]
    )
    assert "same brain as sub-40" in exclusion_reasons["sub-39"]


def test_export_rejects_small_test_set(model, tmp_path, capsys):
    assert run_cli("--export-model", model, tmp_path / "copy") == 65
    assert "the audit needs at least 10" in capsys.readouterr().err
    assert not (tmp_path / "copy").exists()


def test_model_directory_is_marked_private_and_holds_no_cohort_image(model):
    file_names = {path.name for path in model.iterdir()}
    assert file_names == {"model.json", "fold-1.safetensors", "PRIVATE.txt"}
    network = bids_xai.load_model(model)
    template = resample_template(SPACE, InputSpec("cube", 1.0))
    blurred = network.select_input(
        torch.from_numpy(ndimage.gaussian_filter(template, 2))[None, None]
    )[0]
    factor = network.input_offset.sum() / blurred.sum()
    assert torch.allclose(network.input_offset, factor * blurred, atol=1e-5)
    assert not any(b"sub-" in path.read_bytes()[:20000] for path in model.iterdir())


def test_references_are_correctly_classified_training_participants(trained):
    table, _ = read_results(trained[1])
    references = read_tsv(trained[1] / f"references/{MODEL}/references.tsv")
    rows = table.loc[references.participant_id]
    assert len(rows) >= 10 and set(rows.split) == {"train"}
    assert ((rows.probability_ad >= 0.5) == (rows.diagnosis == "AD")).all()


def test_loaded_model_reproduces_stored_score(trained, model):
    path = trained[1] / f"sub-02/anat/sub-02_space-{SPACE}_desc-preproc_T1w.nii.gz"
    image = torch.from_numpy(nib.load(path).get_fdata(dtype="float32"))[None]
    assert torch.equal(image, bids_xai.load_input(path, model))
    score = bids_xai.load_model(model)(image[None], torch.tensor([[61.0, 1.0]])).softmax(1)[0, 1]
    assert score.item() == pytest.approx(
        studies.read_prediction(trained[1], "02")["ProbabilityAD"], abs=1e-5
    )


def test_rerun_on_copied_study_recomputes_no_result(study):
    bids_dir, output_dir = study
    previous_times = studies.get_modification_times(output_dir)
    assert run_cli(bids_dir, output_dir, "group", *TRAIN) == 0
    suffixes = (".nii.gz", ".safetensors", "prediction.json", "predictions.tsv", "metrics.json")
    assert [
        name
        for name in studies.find_modified_files(output_dir, previous_times)
        if name.endswith(suffixes)
    ] == []


def test_existing_model_is_replaced_only_with_overwrite(study, capsys):
    bids_dir, output_dir = study
    weights = output_dir / f"models/{MODEL}/fold-1.safetensors"
    original_weights = weights.read_bytes()
    participants = read_tsv(bids_dir / "participants.tsv")
    studies.write_participants(bids_dir, participants.assign(age=participants.age + 1))
    assert run_cli(bids_dir, output_dir, "group", *TRAIN, "--epochs", 1) == 73
    message = capsys.readouterr().err
    assert "epochs (was 12, now 1)" in message and "ages" in message and "--overwrite" in message
    assert weights.read_bytes() == original_weights

    previous_times = studies.get_modification_times(output_dir)
    assert (
        run_cli(
            bids_dir,
            output_dir,
            "group",
            *TRAIN,
            "--epochs",
            1,
            "--overwrite",
            "--quality-scans",
            0,
        )
        == 0
    )
    assert weights.read_bytes() != original_weights
    modified_files = studies.find_modified_files(output_dir, previous_times)
    assert f"sub-01_model-{MODEL}_prediction.json" in modified_files
    assert not any("preproc" in name for name in modified_files)


def test_too_few_participants_are_rejected_before_preprocessing(trained, tmp_path, capsys):
    labels = ["01", "02", "03", "37"]
    assert (
        run_cli(trained[0], tmp_path / "out", "group", *TRAIN, "--participant-label", *labels) == 65
    )
    assert "AD: 2, CN: 1, MCI: 1" in capsys.readouterr().err
    assert not (tmp_path / "out").exists()


def test_architectures_share_folds_and_best_becomes_default(study):
    bids_dir, output_dir = study
    options = [
        "--folds",
        2,
        "--epochs",
        2,
        "--quality-scans",
        0,
        "--model-name",
        "cv",
        "--width",
        0.1,
    ]
    assert (
        run_cli(
            bids_dir,
            output_dir,
            "group",
            *TRAIN,
            *options,
            "--architecture",
            "alexnet-2dc",
            "vgg16-2dc",
        )
        == 0
    )
    (table, _), (other_table, _) = (
        read_results(output_dir, name) for name in ("cvalexnet2dc", "cvvgg162dc")
    )
    assert (table.split == "test").sum() == 36
    pd.testing.assert_series_equal(table.fold, other_table.fold)

    directory = output_dir / "models/cvalexnet2dc"
    networks = load_networks(directory, read_card(directory))
    for label, covariates in (("02", [61.0, 1.0]), ("37", [78.0, 0.0])):
        record = studies.read_prediction(output_dir, label, "cvalexnet2dc")
        network = networks[record["Fold"] - 1] if label == "02" else bids_xai.load_model(directory)
        image = bids_xai.load_input(
            next(output_dir.glob(f"sub-{label}/anat/*preproc_T1w.nii.gz")), directory
        )
        score = network(image[None], torch.tensor([covariates])).softmax(1)[0, 1].item()
        assert record["ProbabilityAD"] == pytest.approx(score, abs=1e-5)

    comparison = read_tsv(output_dir / "group/comparison.tsv").query("model != @MODEL")
    pair = read_tsv(output_dir / "group/pairs.tsv").query("model == 'cvalexnet2dc'").iloc[0]
    assert pair.auc_lead == pytest.approx(comparison.auc.iloc[0] - comparison.auc.iloc[1])
    assert (output_dir / "group.html").read_text().count(">Default<") == 1
    best_model = comparison.model[comparison.validation_loss.idxmin()]
    assert list(comparison.model[comparison.default]) == [best_model]
    assert (
        run_cli(
            bids_dir,
            output_dir,
            "participant",
            "--participant-label",
            "01",
            "--explainer",
            "occlusion",
        )
        == 0
    )
    explained = {path.name.split("_")[1] for path in output_dir.glob("sub-01/anat/*_regions.tsv")}
    assert explained == {f"model-{best_model}", f"model-{MODEL}"}


def test_split_file_is_used_and_missing_covariates_are_reported(study, tmp_path, capsys):
    bids_dir, output_dir = study
    participants = read_tsv(bids_dir / "participants.tsv")
    studies.write_participants(
        bids_dir, participants.drop(columns="sex").assign(age=participants.age[1:])
    )
    split = participants[["participant_id"]].assign(
        Split=np.where(participants.index < 10, "Test", "train")
    )
    split.to_csv(tmp_path / "split.csv", index=False)
    options = ["--epochs", 1, "--quality-scans", 0, "--model-name", "own"]
    assert (
        run_cli(
            bids_dir, output_dir, "group", *TRAIN, *options, "--split-file", tmp_path / "split.csv"
        )
        == 0
    )
    table, metrics = read_results(output_dir, "own")
    assert list(table.index[table.split == "test"]) == list(participants.participant_id[:10])
    assert metrics["model"]["covariates"] == ["age"]
    assert metrics["baselines"]["covariates"]["name"] == "age alone"
    captured = capsys.readouterr()
    assert "without sex" in captured.out and "No age is known for sub-01." in captured.err
    assert "uses age, which this scan lacks" in table["flags"]["sub-01"]


@pytest.fixture
def other_cohort(trained, tmp_path):
    """Six participants. sub-05 is a copy and sub-06 a rescan of training participants."""
    table, _ = read_results(trained[1])
    train_rows = table[table.split == "train"]
    copied, rescanned = (
        train_rows.index[train_rows.diagnosis == diagnosis][0][4:] for diagnosis in ("AD", "CN")
    )
    bids_dir = studies.write_cohort(tmp_path / "other", 6, seed_offset=100)
    shutil.copy(studies.get_scan_path(trained[0], copied), studies.get_scan_path(bids_dir, "05"))
    studies.write_scan(
        studies.get_scan_path(bids_dir, "06"), anatomy_seed=int(rescanned), lesion=0, visit=1
    )
    return bids_dir


def test_evaluation_excludes_training_participants(other_cohort, model, tmp_path):
    assert (
        run_cli(other_cohort, tmp_path / "out", "group", "--model", model, "--quality-scans", 0)
        == 0
    )
    table, metrics = read_results(tmp_path / "out")
    assert list(table.split) == ["test"] * 4 + ["train"] * 2
    assert (metrics["n_people"], metrics["auc"], metrics["overlap_checked"]) == (4, 1, True)
    assert not (tmp_path / "out/models").exists()


def test_evaluating_standalone_model_writes_references(
    other_cohort, standalone_model, tmp_path, capsys
):
    output_dir = tmp_path / "out"
    assert (
        run_cli(
            other_cohort, output_dir, "group", "--model", standalone_model, "--quality-scans", 0
        )
        == 0
    )
    assert "could not be checked" in capsys.readouterr().err
    assert (
        run_cli(
            other_cohort,
            output_dir,
            "participant",
            "--model",
            standalone_model,
            "--participant-label",
            "01",
        )
        == 0
    )
    metadata = read_json(studies.get_heatmap_path(output_dir, "01", extension=".json"))
    assert (metadata["ReferenceKind"], metadata["ReferenceCount"]) == ("evaluation", 3)


def test_converter_has_one_split_and_is_excluded_from_references(preprocessed, tmp_path):
    bids_dir = studies.write_cohort(tmp_path / "bids", 16)
    participants = read_tsv(bids_dir / "participants.tsv")
    for number in range(50, 56):
        for visit, session in enumerate(("ses-1", "ses-2")):
            path = bids_dir / f"sub-{number}/{session}/anat/sub-{number}_{session}_T1w.nii.gz"
            studies.write_scan(path, anatomy_seed=number, lesion=visit, visit=visit)
        (bids_dir / f"sub-{number}/sub-{number}_sessions.tsv").write_text(
            "session_id\tdiagnosis\nses-1\tCN\nses-2\tAD\n"
        )
    studies.write_participants(bids_dir, participants[["participant_id", "diagnosis"]])
    output_dir = preprocessed(16)
    assert run_cli(bids_dir, output_dir, "group", *TRAIN, "--quality-scans", 0) == 0
    table, _ = read_results(output_dir)
    assert len(table) == 28 and (table.groupby("participant_id").split.nunique() == 1).all()
    references = read_tsv(output_dir / f"references/{MODEL}/references.tsv").participant_id
    assert len(references) and references.max() < "sub-50"
    assert run_cli(bids_dir, output_dir, "group", *TRAIN, "--quality-scans", 0) == 0
