"""`analyse_scan` gives the command's results for one scan."""

import gc
import re
import shutil
from pathlib import Path

import nibabel as nib
import numpy as np
import pandas as pd
import pytest
from studies import (
    MODEL,
    SPACE,
    get_scan_path,
    read_json,
    read_tsv,
    start_cli,
    write_cohort,
    write_participants,
    write_scan,
)

import bids_xai
from bids_xai.api.staging import read_raw_scan
from bids_xai.dataset.scans import Phenotype
from bids_xai.errors import BadDataError, NoInputError, UsageError
from bids_xai.outputs.storage import read_record
from bids_xai.outputs.tables import read_output_table

OPTIONS = {"nprocs": 1, "device": "cpu"}
UNREGISTERED = {"preprocessor": "none", "template": "embedded", **OPTIONS}


def run_command(*arguments):
    """Run a new process: this one has already started torch and BLAS with several threads."""
    with start_cli(*arguments, "--nprocs", 1) as process:
        print(process.communicate()[1])
    return process.returncode


def assert_equal_images(actual, expected_path):
    expected = nib.load(expected_path)
    assert np.array_equal(actual.dataobj, expected.dataobj)
    assert np.array_equal(actual.affine, expected.affine)
    assert np.any(expected.dataobj)


def test_results_equal_those_of_command(trained, tmp_path):
    """The command gets two visits of a new participant. The API gets the second as an image."""
    model_directory = trained[1] / "models" / MODEL
    bids_directory = write_cohort(tmp_path / "bids", 1)
    shutil.rmtree(bids_directory / "sub-01")
    stems = [f"sub-01/ses-{visit}/anat/sub-01_ses-{visit}" for visit in (1, 2)]
    paths = [bids_directory / f"{stem}_T1w.nii.gz" for stem in stems]
    for visit, path in enumerate(paths):
        write_scan(path, anatomy_seed=101, lesion=visit, visit=visit)
    write_participants(bids_directory, pd.DataFrame({"participant_id": ["sub-01"], "sex": ["M"]}))
    (bids_directory / "sub-01/sub-01_sessions.tsv").write_text(
        "session_id\tage\nses-1\t94\nses-2\t95\n"
    )
    output_directory = tmp_path / "out"
    arguments = "--model", model_directory, "--explainer", "swap", "gradcam", "--patch-size", 25
    assert run_command(bids_directory, output_directory, "participant", *arguments) == 0
    prefix = f"{output_directory / stems[1]}_"

    options = {"sex": "male", "patch_size": 25, **OPTIONS}
    first_visit = bids_xai.analyse_scan(paths[0], model_directory, age=94, **options)
    analysis = bids_xai.analyse_scan(
        nib.load(paths[1]),
        model_directory,
        age=95,
        first_visit=first_visit,
        cache_directory=tmp_path / "cache",
        explainer=["swap", "gradcam"],
        **options,
    )
    [mask_path] = (tmp_path / "cache").rglob("*_desc-brain_mask.nii.gz")
    preprocessing_time = mask_path.stat().st_mtime_ns
    expected = read_record(Path(f"{prefix}model-{MODEL}_prediction.json"), bids_xai.Prediction)
    assert analysis.prediction == expected
    assert "age" in analysis.prediction.flags
    assert analysis.check.measures == read_json(Path(f"{prefix}desc-qc_T1w.json"))["Measures"]
    assert_equal_images(analysis.mask, f"{prefix}desc-brain_mask.nii.gz")
    for name in ("swap", "gradcam", "change"):
        explanation = analysis.explain_prediction(name)
        entities = f"model-{MODEL}_desc-{name}"
        assert_equal_images(
            explanation.heatmap.image, f"{prefix}space-{SPACE}_{entities}_heatmap.nii.gz"
        )
        assert_equal_images(explanation.scan_image, f"{prefix}{entities}_heatmap.nii.gz")
        assert explanation.regions.equals(read_output_table(f"{prefix}{entities}_regions.tsv"))
    assert_equal_images(
        analysis.explain_prediction("swap").heatmap.to_image("standard_error"),
        f"{prefix}space-{SPACE}_model-{MODEL}_desc-swap_stderr.nii.gz",
    )
    assert "Swap Test" in analysis.write_report(tmp_path / "reports").read_text()
    assert mask_path.stat().st_mtime_ns == preprocessing_time

    with pytest.raises(UsageError, match="compares two visits"):
        first_visit.explain_prediction("change")
    with pytest.raises(UsageError, match="explainer must be one of"):
        analysis.explain_prediction("lime")
    with pytest.raises(UsageError, match="options of a map"):
        analysis.explain_prediction("swap", model="qiu2022")
    with pytest.raises(UsageError, match="need a diffusion series"):
        _ = analysis.tensor


def test_failed_scan_gets_no_class_unless_included(trained, tmp_path, monkeypatch):
    model_directory = trained[1] / "models" / MODEL
    image = nib.load(get_scan_path(trained[0], "01"))
    voxels = image.get_fdata()
    voxels[:, :, 40:42] = 0
    damaged = nib.Nifti1Image(voxels, image.affine)
    monkeypatch.setattr("tempfile.tempdir", str(tmp_path))

    analysis = bids_xai.analyse_scan(damaged, model_directory, **OPTIONS)
    assert analysis.check.status == "fail"
    with pytest.raises(BadDataError, match=re.escape(analysis.check.reason)):
        _ = analysis.prediction
    for method_name in ("measure_volumes", "explain_prediction"):
        with pytest.raises(BadDataError, match="include_qc_failures=True"):
            getattr(analysis, method_name)()
    assert any(tmp_path.iterdir())
    del analysis
    gc.collect()
    assert not any(tmp_path.iterdir())

    included = bids_xai.analyse_scan(damaged, model_directory, include_qc_failures=True, **OPTIONS)
    assert "qc" in included.prediction.flags


def test_published_model_and_volumes_equal_those_of_command(data, tmp_path):
    participants = read_tsv(data / "ixi/participants.tsv")
    row = participants[participants.age > 75].iloc[0]
    label = row.participant_id.removeprefix("sub-")
    arguments = "--participant-label", label, "--explainer", "swap", "--skip-bids-validator"
    assert run_command(data / "ixi", tmp_path, "participant", *arguments) == 0
    prefix = f"{tmp_path}/sub-{label}/anat/sub-{label}_"
    analysis = bids_xai.analyse_scan(
        get_scan_path(data / "ixi", label), age=row.age, sex=row.sex, explainer="swap", **OPTIONS
    )
    expected = read_record(Path(f"{prefix}model-qiu2022_prediction.json"), bids_xai.Prediction)
    assert analysis.prediction == expected
    assert 0 < analysis.prediction.age_centile < 100
    volumes = analysis.measure_volumes()
    assert volumes.table.equals(read_output_table(f"{prefix}seg-cerebra_volumes.tsv"))
    assert 0 < volumes.measures["hippocampi"].centile < 100
    explanation = analysis.explain_prediction("swap")
    prefix += "model-qiu2022_desc-swap_"
    assert explanation.regions.equals(read_output_table(f"{prefix}regions.tsv"))
    assert explanation.regions.z_score.notna().any()
    assert explanation.info == read_record(Path(f"{prefix}heatmap.json"), bids_xai.MapInfo)
    assert list(explanation.headline_regions.label) == explanation.info.headline_regions


def test_tensor_equals_that_of_command(data, tmp_path):
    arguments = "--participant-label", "coarse", "--template", "MNI152NLin2009cAsym"
    assert run_command(data / "scanners", tmp_path, "participant", *arguments) == 0
    stem = "sub-coarse/dwi/sub-coarse"
    image = nib.load(data / f"scanners/{stem}_dwi.nii.gz")
    analysis = bids_xai.analyse_scan(
        nib.Nifti1Image(image.get_fdata(), image.affine),
        bvals=np.loadtxt(data / f"scanners/{stem}_dwi.bval"),
        bvecs=np.loadtxt(data / f"scanners/{stem}_dwi.bvec").T,
        **OPTIONS,
    )
    tensor = analysis.tensor
    assert_equal_images(tensor.fa, tmp_path / f"{stem}_desc-fa_dwimap.nii.gz")
    assert_equal_images(
        tensor.template_md, tmp_path / f"{stem}_space-MNI152NLin2009cAsym_desc-md_dwimap.nii.gz"
    )
    assert tensor.regions.equals(read_output_table(tmp_path / f"{stem}_desc-tensor_means.tsv"))
    with pytest.raises(UsageError, match="no model was selected"):
        _ = analysis.prediction


def test_damaged_file_raises_error_with_its_path(tmp_path):
    (path := tmp_path / "head.nii").write_bytes(b"not an image")
    with pytest.raises(BadDataError, match=f"^{path} is truncated"):
        bids_xai.analyse_scan(path, "none", **UNREGISTERED)


@pytest.mark.parametrize(
    ("keywords", "error_class", "message"),
    [
        ({"scan": "missing.nii"}, NoInputError, "missing.nii: cannot be read"),
        ({"scan": np.ones((8, 8, 8))}, UsageError, "nibabel image or a path"),
        ({"age": 900}, UsageError, "age must be"),
        ({"sex": 1}, UsageError, "sex must be"),
        ({"bvals": [0, 1000]}, UsageError, "needs bvals and bvecs"),
        ({"model": "missing"}, NoInputError, "missing: not found"),
        ({"patch_size": 1}, UsageError, "must be 2 to 250"),
    ],
)
def test_invalid_argument_is_rejected(keywords, error_class, message):
    with pytest.raises(error_class, match=message):
        bids_xai.analyse_scan(**{"scan": nib.Nifti1Image(np.ones((8, 8, 8)), np.eye(4))} | keywords)


@pytest.mark.parametrize(
    ("file_name", "expected"),
    [
        ("sub-01_ses-a_run-2_T1w.nii.gz", "sub-01/ses-a/anat/sub-01_ses-a_run-2_T1w.nii.gz"),
        ("my head.v2.nii", "sub-myheadv2/anat/sub-myheadv2_T1w.nii"),
    ],
)
def test_staged_scan_has_bids_name(tmp_path, file_name, expected):
    (tmp_path / file_name).write_bytes(b"voxels")
    raw_scan = read_raw_scan(tmp_path / file_name, None, None)
    assert raw_scan.write_dataset(tmp_path / "bids", Phenotype()).name == expected
    assert (tmp_path / "bids" / expected).read_bytes() == b"voxels"
