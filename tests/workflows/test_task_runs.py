"""Both levels for three classes and for a quantity, on the cohort with a planted lesion."""

import json
import re
import shutil

import nibabel as nib
import numpy as np
import pytest
import studies
import torch
from captum.attr import Occlusion
from sklearn import metrics
from studies import LESION_MM, SPACE, TRAIN, find_peak_mm, read_json, read_tsv, run_cli

import bids_xai

CLASSES = ("CN", "MCI", "AD")


def read_page_text(path):
    text = re.sub(r"<(script|style).*?</\1>|<[^>]+>", " ", path.read_text(), flags=re.DOTALL)
    return " ".join(text.split())


def get_map_path(output_dir, model, explainer, extension=".nii.gz"):
    name = f"sub-01_space-{SPACE}_model-{model}_desc-{explainer}_heatmap{extension}"
    return output_dir / "sub-01/anat" / name


@pytest.fixture
def directories(trained, preprocessed, tmp_path):
    """The people with a lesion have the highest stage and load. Half of the others have MCI."""
    bids_dir = shutil.copytree(trained[0], tmp_path / "bids")
    for label in ("37", "38", "39", "40"):
        shutil.rmtree(bids_dir / f"sub-{label}")
    table = read_tsv(bids_dir / "participants.tsv")[:36]
    has_lesion = table.diagnosis == "AD"
    noise = np.random.default_rng(0).normal(0, 2, 36).round(1)
    table = table.assign(
        stage=np.select([has_lesion, table.sex == "M"], ["Dementia", "LMCI"], "control"),
        load=40 + 30 * has_lesion + noise,
        age_at_scan=55 + 25 * has_lesion + noise,
    )
    studies.write_participants(bids_dir, table)
    (bids_dir / "participants.json").write_text(json.dumps({"load": {"Units": "ml"}}))
    return bids_dir, preprocessed(36)


def test_three_classes_are_trained_evaluated_and_explained(directories):
    _, output_dir = directories
    options = ("--diagnosis-column", "stage", "--classes", *CLASSES, "--model-name", "stage")
    assert run_cli(*directories, "group", *TRAIN, *options) == 0
    table = read_tsv(output_dir / "group/model-stage_predictions.tsv").query("split == 'test'")
    result = read_json(output_dir / "group/model-stage_metrics.json")
    expected = metrics.confusion_matrix(table.diagnosis, table.prediction, labels=CLASSES)
    assert result["confusion_matrix"] == expected.tolist()
    assert result["one_against_rest"]["AD"]["auc"] == 1
    assert result["baselines"]["voxels"]["accuracy"] > 0.5
    assert "Confusion matrix" in read_page_text(output_dir / "group.html")

    selection = ("--participant-label", "01", "--explainer", "swap", "integrated-gradients")
    assert run_cli(*directories, "participant", *selection) == 0
    record = studies.read_prediction(output_dir, "01", "stage")
    assert tuple(record["Probabilities"]) == CLASSES and record["Prediction"] == "AD"
    assert sum(record["Probabilities"].values()) == pytest.approx(1)
    peak = find_peak_mm(get_map_path(output_dir, "stage", "swap"))
    assert np.linalg.norm(peak - LESION_MM) < 20
    assert "Most like the model\N{RIGHT SINGLE QUOTATION MARK}s AD group" in read_page_text(
        output_dir / "sub-01.html"
    )

    selection = ("--participant-label", "01", "--explainer", "occlusion", "--patch-size", 50)
    assert run_cli(*directories, "participant", *selection, "--target-class", "mci") == 0
    retargeted = studies.read_prediction(output_dir, "01", "stage")
    assert retargeted["ProbabilityMCI"] == pytest.approx(record["Probabilities"]["MCI"])
    model_dir = output_dir / "models/stage"
    model = bids_xai.load_model(model_dir)
    image = bids_xai.load_input(output_dir / "sub-01/anat" / record["InputFile"], model_dir)[None]
    covariates = torch.tensor([[record["Age"], float(record["Sex"] == "M")]])
    window = (1, 50, 50, 50)
    expected = Occlusion(lambda images: model(images, covariates).softmax(1)[:, 1]).attribute(
        image, window, strides=window
    )
    actual = nib.load(get_map_path(output_dir, "stage", "occlusion")).get_fdata()
    assert (actual.min(), actual.max()) == pytest.approx(
        (min(float(expected.min()), 0), max(float(expected.max()), 0)), abs=1e-3
    )
    studies.assert_valid_bids(output_dir)


def test_quantity_is_trained_and_explained_in_its_unit(directories):
    _, output_dir = directories
    options = ("--target-column", "load", "--model-name", "load")
    assert run_cli(*directories, "group", *TRAIN, *options) == 0
    table = read_tsv(output_dir / "group/model-load_predictions.tsv").query("split == 'test'")
    result = read_json(output_dir / "group/model-load_metrics.json")
    error = metrics.mean_absolute_error(table.value, table.score)
    assert result["mean_absolute_error"] == pytest.approx(error)
    assert error < result["quantity"]["constant_error"] / 2
    assert "to estimate load" in read_page_text(output_dir / "group.html")

    # References matched on age_at_scan would all share the scan's lesion, or its absence.
    selection = ("--participant-label", "01", "02", "--reference-draw", "random")
    assert run_cli(*directories, "participant", *selection, "--n-references", 12) == 0
    for label, is_lower in (("01", False), ("02", True)):
        (path,) = output_dir.glob(f"sub-{label}/anat/*_space-*_desc-swap_heatmap.json")
        assert read_json(path).get("IsMostlyNegative", False) == is_lower
    assert studies.read_prediction(output_dir, "01", "load")["Score"] == pytest.approx(70, abs=10)
    assert read_json(get_map_path(output_dir, "load", "swap", ".json"))["Units"] == "ml"
    assert "Estimate of load" in read_page_text(output_dir / "sub-01.html")
    model = bids_xai.load_model(output_dir / "models/load")
    heatmap = bids_xai.occlusion_test(model, torch.rand(1, 100, 100, 100), patch_size=50)
    assert heatmap.scale == "quantity"


def test_age_gap_is_corrected_without_the_test_people(directories, model, tmp_path):
    bids_dir, output_dir = directories
    source = shutil.copytree(model, tmp_path / "received/source")
    table = read_tsv(bids_dir / "participants.tsv")
    split_file = tmp_path / "split.csv"
    splits = table[["participant_id"]].assign(split=np.repeat(["test", "validation", "train"], 12))
    splits.to_csv(split_file, index=False)
    options = (
        *("group", *studies.PREPROCESS, "--fine-tune", source, "--split-file", split_file),
        *("--target-column", "age_at_scan", "--model-name", "age", "--quality-scans", 0),
    )
    assert run_cli(*directories, *options) == 0
    (bias,) = read_json(output_dir / "models/age/model.json")["age_bias"]
    rows = read_tsv(output_dir / "group/model-age_predictions.tsv")
    np.testing.assert_allclose(rows.age_gap, rows.score - rows.value)
    expected = rows.age_gap - bias["slope"] * rows.value - bias["intercept"]
    np.testing.assert_allclose(rows.corrected_age_gap, expected)
    assert "Brain-age gaps by diagnosis" in read_page_text(output_dir / "group.html")

    table.loc[:11, "age_at_scan"] += 20
    studies.write_participants(bids_dir, table)
    assert run_cli(*directories, *options, "--overwrite") == 0
    assert read_json(output_dir / "models/age/model.json")["age_bias"] == [bias]
