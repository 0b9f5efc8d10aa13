"""The default run: the published model with its real weights, on real scans."""

import os
import shutil
from pathlib import Path

import nibabel as nib
import numpy as np
import pandas as pd
import pytest
import requests
import torch
from real_heads import write_dataset
from studies import PREPROCESS, assert_valid_bids, get_scan_path, read_json, read_tsv, run_cli
from torch.nn import functional

import bids_xai
from bids_xai.cli.main import main
from bids_xai.models.healthy_heads import OLDER_GROUP
from bids_xai.simulate.atrophy import simulate_hippocampal_atrophy
from bids_xai.space.template_cache import DEFAULT_SPACE
from bids_xai.workflows import fetch
from bids_xai.workflows.scan import reference_cache

YOUNG_LABEL = "IXI033"
OLD_LABEL = "IXI448"
REFERENCE_LABEL = "IXI211"


def compute_reference_score(models_dir, fold, image):
    """Compute one fold's score as the paper describes it, in the authors' image orientation."""
    weights = {}
    for path in (models_dir / f"qiu2022/CNN_baseline_new_cross{fold}").glob("*.pth"):
        weights |= torch.load(path, weights_only=True, map_location="cpu")
    image = image.as_reoriented([[0, -1], [1, 1], [2, 1]])
    assert list(image.affine @ [0, 0, 0, 1]) == [90, -126, -72, 1]
    x = torch.from_numpy(image.get_fdata(dtype="float32").copy())[None, None]
    for block, (stride, pool) in enumerate(((2, 3), (1, 2), (1, 2), (1, 2)), 1):
        x = functional.conv3d(x, weights[f"block{block}.conv.weight"], stride=stride)
        names = ("running_mean", "running_var", "weight", "bias")
        statistics = (weights[f"block{block}.BN.{name}"] for name in names)
        x = functional.leaky_relu(
            functional.batch_norm(functional.max_pool3d(x, pool, 2), *statistics)
        )
    x = functional.linear(x.flatten(), weights["dense1.1.weight"], weights["dense1.1.bias"])
    x = functional.linear(
        functional.leaky_relu(x), weights["dense2.2.weight"], weights["dense2.2.bias"]
    )
    return float(x)


def get_output_path(output_dir, label, suffix):
    return output_dir / f"sub-{label}/anat/sub-{label}_{suffix}"


def read_prediction(output_dir, label):
    return read_json(get_output_path(output_dir, label, "model-qiu2022_prediction.json"))


@pytest.fixture(scope="module")
def default_run(data, tmp_path_factory):
    root = tmp_path_factory.mktemp("day_one")
    labels = (YOUNG_LABEL, OLD_LABEL, REFERENCE_LABEL)
    participants = read_tsv(data / "ixi/participants.tsv")
    participants = participants[participants.participant_id.str[4:].isin(labels)]
    participants["diagnosis"] = np.where(participants.age > 70, "AD", "CN")
    bids_dir = write_dataset(
        root / "bids", {label: get_scan_path(data / "ixi", label) for label in labels}, participants
    )
    assert main([str(bids_dir), str(root / "out"), "participant"]) == 0
    return bids_dir, root / "out"


def test_score_matches_reference_implementation(data, default_run):
    image = nib.load(
        get_output_path(default_run[1], OLD_LABEL, f"space-{DEFAULT_SPACE}_desc-qiu2022_T1w.nii.gz")
    )
    assert image.shape == (182, 218, 182) and image.get_fdata().mean() == pytest.approx(1, abs=1e-3)
    expected = [compute_reference_score(data / "models", fold, image) for fold in range(5)]
    record = read_prediction(default_run[1], OLD_LABEL)
    assert record["FoldScores"] == pytest.approx(expected, abs=1e-4)
    assert record["Score"] == pytest.approx(np.mean(expected), abs=1e-4)
    assert record["LogOddsAD"] == pytest.approx(5.5 * record["Score"] - 4.675)


def test_young_participant_is_flagged_and_scores_below_old_one(default_run):
    young, old = (read_prediction(default_run[1], label) for label in (YOUNG_LABEL, OLD_LABEL))
    assert young["Prediction"] == "CN" and old["Score"] > young["Score"] + 0.3
    assert (list(young["Flags"]), old["Flags"]) == (["age"], {})
    assert "No region stands out" in (default_run[1] / f"sub-{YOUNG_LABEL}.html").read_text()


def test_map_matches_exact_swap_test_averaged_over_folds(data, default_run):
    output_dir = default_run[1]
    prefix = f"space-{DEFAULT_SPACE}_model-qiu2022_desc-swap"
    log_odds, standard_errors = (
        nib.load(get_output_path(output_dir, OLD_LABEL, f"{prefix}_{kind}.nii.gz")).get_fdata()
        for kind in ("logodds", "stderr")
    )
    corner = np.unravel_index(np.abs(log_odds).argmax(), log_odds.shape)
    patch = tuple(slice(start_index, start_index + 20) for start_index in corner)
    scan = nib.load(
        get_output_path(output_dir, OLD_LABEL, f"space-{DEFAULT_SPACE}_desc-qiu2022_T1w.nii.gz")
    )
    changes = []
    for fold, name in read_json(get_output_path(output_dir, OLD_LABEL, f"{prefix}_heatmap.json"))[
        "Trials"
    ]:
        reference = nib.load(
            next(output_dir.glob(f"references/public-heads/{name}*qiu2022_T1w.nii.gz"))
        )
        patched = reference.get_fdata().copy()
        patched[patch] = scan.get_fdata()[patch]
        after, before = (
            compute_reference_score(data / "models", fold - 1, image)
            for image in (nib.Nifti1Image(patched, reference.affine), reference)
        )
        changes.append(5.5 * (after - before))
    assert len(changes) == 5 and abs(np.mean(changes)) > 0.05 and standard_errors[corner] > 0
    assert log_odds[corner] == pytest.approx(np.mean(changes), abs=1e-4)


def test_default_refined_map_averages_to_swap_map_over_each_patch(default_run):
    prefix = f"space-{DEFAULT_SPACE}_model-qiu2022_desc"
    coarse, refined = (
        nib.load(
            get_output_path(default_run[1], OLD_LABEL, f"{prefix}-{desc}_logodds.nii.gz")
        ).get_fdata()
        for desc in ("swap", "refinedswap")
    )
    corner = np.unravel_index(np.abs(coarse).argmax(), coarse.shape)
    patch = tuple(slice(start_index, start_index + 20) for start_index in corner)
    assert refined[patch].mean() == pytest.approx(coarse[corner], abs=1e-4)
    assert len(np.unique(refined[patch])) >= 8


def read_refined_outputs(output_dir, label):
    """Return the template-space sidecar and the region table of the refined map."""
    name = "model-qiu2022_desc-refinedswap"
    return (
        read_json(get_output_path(output_dir, label, f"space-{DEFAULT_SPACE}_{name}_heatmap.json")),
        read_tsv(get_output_path(output_dir, label, f"{name}_regions.tsv")),
    )


@pytest.mark.parametrize("label", [YOUNG_LABEL, OLD_LABEL])
def test_healthy_head_has_empty_headline_with_default_group_alone(default_run, label):
    info, table = read_refined_outputs(default_run[1], label)
    assert info["ReferenceGroup"] == "55-72"
    assert info["ReferenceHeads"] == ["IXI211", "IXI255", "IXI260", "IXI357", "IXI482"]
    assert info["NormAge"] == read_prediction(default_run[1], label)["Age"]
    assert info["HeadlineRegions"] == [] and not table.clear.any()
    assert table.z_score.count() > 90 and table.z_score.dropna().is_monotonic_decreasing


def test_bilateral_atrophy_names_both_sides_against_older_heads(data, tmp_path, monkeypatch):
    home = tmp_path / "home"
    for name in ("qiu2022", "hippodeep", "ixi"):
        shutil.copytree(data / "models" / name, home / name)
    (home / "ixi").chmod(0o755)
    for head in OLDER_GROUP.heads:
        source_path = get_scan_path(data / "ixi", head.participant_id)
        shutil.copyfile(source_path, home / "ixi" / head.file_name)
    monkeypatch.setenv("BIDS_XAI_HOME", str(home))
    label = "IXI384"
    segmentation = nib.load(
        data / f"ixi/derivatives/dlmuse/sub-{label}/anat/sub-{label}_dseg.nii.gz"
    )
    image, _ = simulate_hippocampal_atrophy(
        nib.load(get_scan_path(data / "ixi", label)), segmentation.get_fdata().round(), 0.5
    )
    participants = pd.DataFrame({"participant_id": ["sub-01"], "age": [74], "sex": ["F"]})
    bids_dir = write_dataset(tmp_path / "bids", {"01": image}, participants)
    assert main([str(bids_dir), str(tmp_path / "out"), "participant"]) == 0
    info, table = read_refined_outputs(tmp_path / "out", "01")
    assert info["ReferenceHeads"] == ["IXI204", "IXI327", "IXI448", "IXI518", "IXI538"]
    assert info["HeadlineRegions"] == [56, 5]  # the left and the right inferior horn
    assert table.clear[table.label.isin([56, 5])].all()
    assert not table.clear[table.name.isin(["Putamen", "Insula"])].any()
    assert "aged 74 to 82" in (tmp_path / "out/sub-01.html").read_text()


def test_participant_is_excluded_from_own_references(default_run):
    name = f"space-{DEFAULT_SPACE}_model-qiu2022_desc-swap_heatmap.json"
    trials = read_json(get_output_path(default_run[1], REFERENCE_LABEL, name))["Trials"]
    assert [fold for fold, _ in trials] == [1, 2, 3, 4, 5]
    assert {reference for _, reference in trials} == {"IXI255", "IXI260", "IXI357", "IXI482"}


def test_output_is_valid_bids_and_includes_training_input(default_run):
    assert_valid_bids(default_run[1])
    main_input = get_output_path(
        default_run[1], OLD_LABEL, f"space-{DEFAULT_SPACE}_desc-preproc_T1w.nii.gz"
    )
    assert nib.load(main_input).shape == (100, 100, 100)
    with torch.no_grad():
        logits = bids_xai.load_model("qiu2022")(bids_xai.load_input(main_input, "qiu2022")[None])
    assert float(logits.diff()) == pytest.approx(
        read_prediction(default_run[1], OLD_LABEL)["LogOddsAD"], abs=1e-4
    )


def test_group_level_evaluates_published_model_and_writes_references(default_run, tmp_path):
    bids_dir = default_run[0]
    output_dir = shutil.copytree(default_run[1], tmp_path / "out")
    assert run_cli(bids_dir, output_dir, "group", "--model", "qiu2022", "--quality-scans", 0) == 0
    assert read_json(output_dir / "group/model-qiu2022_metrics.json")["auc"] == 1
    table = read_tsv(output_dir / "group/model-qiu2022_predictions.tsv").set_index("participant_id")
    assert table.score[f"sub-{OLD_LABEL}"] == pytest.approx(
        read_prediction(output_dir, OLD_LABEL)["Score"]
    )
    assert "on our preprocessing" in (output_dir / "group.html").read_text()
    assert f"sub-{YOUNG_LABEL}" in set(
        read_tsv(output_dir / "references/qiu2022/references.tsv").participant_id
    )


def test_score_is_robust_to_contrast_bias_field_and_noise(data, tmp_path):
    head = nib.load(get_scan_path(data / "ixi", OLD_LABEL))
    voxels = head.get_fdata(dtype="float32").clip(0)
    voxels /= np.percentile(voxels[voxels > 0], 95)
    bias_field = np.sin(np.arange(voxels.shape[0]) / 20)[:, None, None]
    noise = np.random.default_rng(0).normal(0, 0.03, voxels.shape)
    variants = {
        "plain": voxels,
        "flat": voxels**0.7,
        "steep": voxels**1.4,
        "shaded": abs(voxels * np.exp(0.3 * bias_field) + noise),
    }
    scans = {
        name: nib.Nifti1Image(variant.astype("float32"), head.affine)
        for name, variant in variants.items()
    }
    bids_dir = write_dataset(tmp_path / "bids", scans)
    output_dir = tmp_path / "out"
    assert main([str(bids_dir), str(output_dir), "participant", "--explainer", "none"]) == 0
    scores = pd.Series({name: read_prediction(output_dir, name)["Score"] for name in variants})
    assert (scores - scores["plain"]).abs().max() <= 0.15


def test_offline_run_without_weights_preprocesses_and_suggests_fetch(
    external_dataset, tmp_path, monkeypatch, capsys
):
    monkeypatch.setenv("BIDS_XAI_HOME", str(tmp_path / "empty"))
    output_dir = tmp_path / "out"
    options = (*PREPROCESS, "--participant-label", "01")
    for _ in range(2):  # the second run tries again
        assert run_cli(external_dataset, output_dir, "participant", *options) == 0
        assert "bids_xai --fetch" in capsys.readouterr().err
    assert list(output_dir.glob("sub-01/anat/*preproc*")) and not list(
        output_dir.glob("**/*qiu2022*")
    )
    assert (
        run_cli(external_dataset, output_dir, "participant", *options, "--model", "qiu2022") == 66
    )


def test_failed_download_ends_default_run_with_error(
    external_dataset, tmp_path, monkeypatch, capsys
):
    def respond_not_found(*_, **__):
        response = requests.Response()
        response.status_code = 404
        return response

    monkeypatch.setenv("BIDS_XAI_HOME", str(tmp_path / "empty"))
    monkeypatch.setattr(requests, "get", respond_not_found)
    options = (*PREPROCESS, "--participant-label", "01")
    assert run_cli(external_dataset, tmp_path / "out", "participant", *options) == 66
    assert "the download failed: HTTPError: 404" in capsys.readouterr().err


def test_fetch_needs_the_cache_entries_of_a_default_run(default_run, monkeypatch):
    def fail_preprocessing(*_):
        pytest.fail("--fetch preprocessed a head that the default run had cached.")

    monkeypatch.setattr(reference_cache, "run_preprocessing", fail_preprocessing)
    monkeypatch.setattr(fetch, "PUBLIC_FILES", [])  # The test data has no licence files.
    assert main(["--fetch", "--nprocs", "1"]) == 0
    entry_names = [path.name for path in Path(os.environ["BIDS_XAI_CACHE"]).glob("*.zip")]
    assert entry_names and all(name.startswith("IXI") for name in entry_names)
