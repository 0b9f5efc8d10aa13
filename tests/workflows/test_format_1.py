"""A study written by release 0.1.0 loads without loss, and gives the same scores."""

import io
import os
import re
import shutil
import subprocess
import sys
import tarfile
from pathlib import Path

import nibabel as nib
import numpy as np
import pytest
import studies
import torch
from studies import MODEL, TRAIN, get_heatmap_path, read_json, read_prediction, run_cli

import bids_xai
from bids_xai.workflows import export

RELEASE = "76c8ba5"
OPTIONS = (*TRAIN, "--epochs", 12, "--quality-scans", 2)


def extract_release(directory):
    """Write the package of `RELEASE` into `directory`. Without git history, fail in CI or skip.

    That release reads deepbet with torch.jit.load, which current torch lacks. With
    `--preprocessor none`, as in `OPTIONS`, it does no skull stripping and so never makes that call.
    """
    command = ["git", "-C", Path(__file__).parents[2], "archive", RELEASE, "bids_xai"]
    try:
        content = subprocess.run(command, capture_output=True, check=True).stdout
    except (FileNotFoundError, subprocess.CalledProcessError) as error:
        cause = getattr(error, "stderr", error)
        reason = f"needs git and the history back to {RELEASE} (git fetch --unshallow): {cause}"
        if os.environ.get("CI") == "true":
            pytest.fail(reason)
        pytest.skip(reason)
    with tarfile.open(fileobj=io.BytesIO(content)) as archive:
        archive.extractall(directory, filter="data")


@pytest.fixture(scope="module")
def released(tmp_path_factory):
    """The dataset, and the output of both levels written by the released code."""
    root = tmp_path_factory.mktemp("released")
    extract_release(root)
    bids = studies.write_cohort(root / "bids", 24)
    for level in (("group", *OPTIONS), ("participant", "--participant-label", "01")):
        arguments = [bids, root / "out", *level, "--nprocs", 1, "--device", "cpu"]
        subprocess.run(
            [sys.executable, "-m", "bids_xai", *map(str, arguments)], cwd=root, check=True
        )
    assert read_prediction(root / "out", "01")["FormatVersion"] == 1
    return bids, root / "out"


@pytest.fixture
def output_copy(released, tmp_path):
    return shutil.copytree(released[1], tmp_path / "out")


def test_regenerated_reports_keep_all_results(released, output_copy):
    for level in ("group", "participant"):
        options = ("--reports-only", "--participant-label", "01")
        assert run_cli(released[0], output_copy, level, *options) == 0
    for name in ("group.html", "sub-01.html"):
        old, new = ((directory / name).read_text() for directory in (released[1], output_copy))
        assert old != new
        assert new.count("<img") >= old.count("<img")
        tables = [set(re.findall(r'href="([^"]*\.tsv)"', report)) for report in (old, new)]
        assert set() < tables[0] <= tables[1]
    assert new.count("<table") == old.count("<table")


def test_rerun_skips_training_and_registration_and_gives_same_results(released, output_copy):
    previous_times = studies.get_modification_times(output_copy)
    assert run_cli(released[0], output_copy, "group", *OPTIONS) == 0
    assert run_cli(released[0], output_copy, "participant", "--participant-label", "01") == 0
    preserved_suffixes = (
        ".safetensors",
        "model.json",
        "xfm.txt",
        "mask.nii.gz",
        "preproc_T1w.nii.gz",
    )
    assert [
        name
        for name in studies.find_modified_files(output_copy, previous_times)
        if name.endswith(preserved_suffixes)
    ] == []
    for label in ("01", "02", "24"):
        old = read_prediction(released[1], label)
        new = read_prediction(output_copy, label)
        assert new["LogOddsAD"] == pytest.approx(old["LogOddsAD"], abs=1e-5)
        assert (new["Split"], new["Fold"]) == (old["Split"], old["Fold"])
    old, new = (
        read_json(directory / f"group/model-{MODEL}_metrics.json")
        for directory in (released[1], output_copy)
    )
    assert set(old) <= set(new)
    assert (new["auc"], new["intervals"]["auc"]) == (old["auc"], old["intervals"]["auc"])
    old, new = (
        nib.load(get_heatmap_path(directory, "01")).get_fdata()
        for directory in (released[1], output_copy)
    )
    assert np.abs(old).max() > 1e-3
    np.testing.assert_allclose(new, old, atol=1e-5)


def test_released_model_gives_same_score_from_raw_scan(released, tmp_path):
    options = (
        "--model",
        released[1] / "models",
        "--explainer",
        "none",
        "--participant-label",
        "02",
    )
    assert run_cli(released[0], tmp_path, "participant", *options) == 0
    old, new = (
        read_prediction(directory, "02")["LogOddsAD"] for directory in (released[1], tmp_path)
    )
    assert new == pytest.approx(old, abs=1e-5)


def test_deleted_model_is_removed_from_report(released, output_copy):
    shutil.rmtree(output_copy / "models" / MODEL)
    assert (
        run_cli(
            released[0], output_copy, "participant", "--reports-only", "--participant-label", "01"
        )
        == 0
    )
    assert MODEL not in (output_copy / "sub-01.html").read_text()


def test_export_drops_cohort_images(released, tmp_path, monkeypatch):
    # Five test participants are too few for the audit, which test_export.py covers.
    monkeypatch.setattr(export, "MIN_TEST_PARTICIPANTS", 1)
    monkeypatch.setattr(export, "find_audit_failures", lambda audit: [])
    original_directory = released[1] / "models" / MODEL
    export_directory = tmp_path / "shared"
    assert run_cli("--export-model", original_directory, export_directory) == 0
    file_names = {path.name for path in export_directory.iterdir()}
    assert file_names == {"model.json", "fold-1.safetensors"}
    original, exported = map(bids_xai.load_model, (original_directory, export_directory))
    assert not torch.allclose(original.input_offset, exported.input_offset)
    options = ("--model", export_directory, "--explainer", "gradcam", "--participant-label", "01")
    assert run_cli(released[0], tmp_path / "out", "participant", *options) == 0
    assert read_prediction(tmp_path / "out", "01")["Split"] == "unknown"
    assert get_heatmap_path(tmp_path / "out", "01", "gradcam").exists()


def test_new_model_adds_input_without_changing_existing_scores(released, output_copy):
    assert run_cli(released[0], output_copy, "group", *OPTIONS, "--model-name", "new") == 0
    assert "cube1mmeven" in read_prediction(output_copy, "01", "new")["InputFile"]
    assert run_cli(released[0], output_copy, "participant", "--explainer", "none") == 0
    old, new = (
        read_prediction(directory, "01")["LogOddsAD"] for directory in (released[1], output_copy)
    )
    assert new == pytest.approx(old, abs=1e-5)
