"""Predictions and maps through the CLI."""

import shutil

import nibabel as nib
import numpy as np
import pytest
import studies
import torch
from bids import BIDSLayout
from captum.attr import Occlusion
from studies import MODEL, PREPROCESS, SPACE, get_heatmap_path, read_json, read_tsv, run_cli

import bids_xai


def test_peak_is_at_lesion_in_template_and_scan_space(external_dataset, model, tmp_path):
    output_dir = tmp_path / "out"
    assert run_cli(external_dataset, output_dir, "participant", "--model", model.parent) == 0
    assert [studies.read_prediction(output_dir, label)["Prediction"] for label in ("01", "02")] == [
        "AD",
        "CN",
    ]
    assert studies.read_prediction(output_dir, "01")["Split"] == "unseen"
    for space in (SPACE, None):
        assert (
            np.linalg.norm(
                studies.find_peak_mm(get_heatmap_path(output_dir, "01", space=space))
                - studies.LESION_MM
            )
            < 5
        )
    native = nib.load(get_heatmap_path(output_dir, "01", space=None))
    raw = nib.load(studies.get_scan_path(external_dataset, "01"))
    assert native.shape == raw.shape and np.allclose(native.affine, raw.affine)
    top_region = read_tsv(
        output_dir / f"sub-01/anat/sub-01_model-{MODEL}_desc-swap_regions.tsv"
    ).iloc[0]
    assert (
        np.linalg.norm(top_region[["peak_x", "peak_y", "peak_z"]] - studies.LESION_MM) < 10
    )  # the lesion's radius
    assert not get_heatmap_path(output_dir, "01", "occlusion").exists()
    metadata = read_json(get_heatmap_path(output_dir, "01", extension=".json"))
    assert (metadata["ReferenceKind"], metadata["ReferenceClass"], metadata["ReferenceCount"]) == (
        "training",
        "CN",
        5,
    )


def test_standalone_model_map_with_healthy_reference_matches_captum(
    data, external_dataset, standalone_model, tmp_path, monkeypatch
):
    output_dir = tmp_path / "out"
    monkeypatch.setenv("BIDS_XAI_MODEL", str(standalone_model))
    options = ("--participant-label", "01", "--patch-size", 50, "--n-references", 1)
    assert (
        run_cli(
            external_dataset, output_dir, "participant", *options, "--heatmap-scale", "log-odds"
        )
        == 0
    )
    assert studies.read_prediction(output_dir, "01")["Split"] == "unknown"
    assert (
        read_json(get_heatmap_path(output_dir, "01", extension=".json"))["ReferenceKind"]
        == "healthy"
    )

    # sub-01 is a woman of 60, and IXI255 is the closest reference: a woman of 57.7.
    network = bids_xai.load_model(standalone_model)
    covariates = torch.tensor([[57.7, 0.0]])
    image, reference = (
        bids_xai.load_input(next(output_dir.glob(pattern)), standalone_model)[None]
        for pattern in ("sub-01/anat/*preproc_T1w.nii.gz", "references/*/IXI255*cube*.nii.gz")
    )
    oracle = Occlusion(lambda x: network(x, covariates).diff())
    window = (1, 50, 50, 50)
    expected = -oracle.attribute(reference, window, window, baselines=image, target=0)
    actual = torch.from_numpy(
        nib.load(get_heatmap_path(output_dir, "01")).get_fdata(dtype="float32")
    )
    assert expected.abs().max() > 0.1
    torch.testing.assert_close(actual, expected[0, 0], atol=1e-4, rtol=0)


def test_references_do_not_affect_prediction(external_dataset, trained, standalone_model, tmp_path):
    common_arguments = ("participant", "--model", standalone_model, "--participant-label", "01")
    assert run_cli(external_dataset, tmp_path / "a", *common_arguments, "--explainer", "none") == 0
    assert not list(tmp_path.glob("a/**/*heatmap*")) and (tmp_path / "a/sub-01.html").exists()
    assert (
        run_cli(
            external_dataset,
            tmp_path / "b",
            *common_arguments,
            "--references",
            trained[1] / "references",
        )
        == 0
    )
    assert (
        len({studies.read_prediction(tmp_path / name, "01")["ProbabilityAD"] for name in "ab"}) == 1
    )
    assert (
        read_json(get_heatmap_path(tmp_path / "b", "01", extension=".json"))["ReferenceKind"]
        == "given"
    )
    assert (
        run_cli(
            external_dataset, tmp_path / "b", *common_arguments, "--references", external_dataset
        )
        == 64
    )


def test_prediction_is_written_without_references(
    external_dataset, standalone_model, tmp_path, capsys, monkeypatch
):
    monkeypatch.setenv("BIDS_XAI_HOME", str(tmp_path / "empty"))
    output_dir = tmp_path / "out"
    options = ("--model", standalone_model, "--explainer", "swap", "occlusion")
    assert run_cli(external_dataset, output_dir, "participant", *options) == 0
    stderr = capsys.readouterr().err
    assert stderr.count("it needs references") == stderr.count("bids_xai --fetch") == 1
    assert "it needs references" in (output_dir / "sub-01.html").read_text()
    assert studies.read_prediction(output_dir, "01")["Prediction"] == "AD"
    assert (
        get_heatmap_path(output_dir, "01", "occlusion").exists()
        and not get_heatmap_path(output_dir, "01").exists()
    )


def test_model_none_only_preprocesses(external_dataset, tmp_path):
    options = (*PREPROCESS, "--participant-label", "01", "--model", "none")
    assert run_cli(external_dataset, tmp_path / "out", "participant", *options) == 0
    assert not list(tmp_path.glob("out/**/*qiu2022*"))
    assert (tmp_path / "out/sub-01.html").stat().st_size > 10_000
    # Without options, the other participants use the output directory's preprocessing.
    assert run_cli(external_dataset, tmp_path / "out", "participant", "--model", "none") == 0
    qc = read_json(tmp_path / "out/sub-02/anat/sub-02_desc-qc_T1w.json")
    assert (qc["Status"], qc["Preprocessing"]["preprocessor"]) == ("pass", "none")


def test_mismatched_preprocessor_is_rejected(external_dataset, model, tmp_path, capsys):
    assert (
        run_cli(
            external_dataset,
            tmp_path / "out",
            "participant",
            "--model",
            model,
            "--preprocessor",
            "builtin",
        )
        == 64
    )
    assert "trained with the preprocessor none" in capsys.readouterr().err


def test_model_directory_without_card_is_rejected(
    external_dataset, standalone_model, tmp_path, capsys
):
    (standalone_model / "model.json").unlink()
    assert (
        run_cli(
            external_dataset, tmp_path / "out", "participant", "--model", standalone_model.parent
        )
        == 66
    )
    assert "model/model.json is missing" in capsys.readouterr().err


def test_missing_and_out_of_range_ages_are_flagged(external_dataset, model, tmp_path):
    studies.write_participants(
        external_dataset, read_tsv(external_dataset / "participants.tsv").assign(age=[None, 20])
    )
    output_dir = tmp_path / "out"
    assert (
        run_cli(
            external_dataset, output_dir, "participant", "--model", model, "--explainer", "none"
        )
        == 0
    )
    prediction_without_age = studies.read_prediction(output_dir, "01")
    assert (prediction_without_age["Prediction"], list(prediction_without_age["Flags"])) == (
        "AD",
        ["covariates"],
    )
    assert list(studies.read_prediction(output_dir, "02")["Flags"]) == ["age"]


def test_qc_failure_is_scored_only_with_include_qc_failures(external_dataset, model, tmp_path):
    path = studies.get_scan_path(external_dataset, "01")
    output_dir = tmp_path / "out"
    image = nib.load(path)
    noise = np.random.default_rng(0).integers(0, 255, image.shape, dtype="uint8")
    nib.Nifti1Image(noise, image.affine).to_filename(path)
    common_arguments = (
        external_dataset,
        output_dir,
        "participant",
        "--model",
        model,
        "--explainer",
        "occlusion",
    )
    assert run_cli(*common_arguments, "--include-qc-failures") == 0
    assert {"qc"} <= set(studies.read_prediction(output_dir, "01")["Flags"])
    assert run_cli(*common_arguments) == 65
    assert read_json(output_dir / "sub-01/anat/sub-01_desc-qc_T1w.json")["Status"] == "fail"
    assert not list(output_dir.glob("sub-01/anat/*model-*"))
    assert get_heatmap_path(output_dir, "02", "occlusion").exists()


def test_dropped_annex_content_keeps_derivatives(external_dataset, model, tmp_path, capsys):
    output_dir = tmp_path / "out"
    path = studies.get_scan_path(external_dataset, "01")
    common_arguments = (
        external_dataset,
        output_dir,
        "participant",
        "--model",
        model,
        "--participant-label",
        "01",
    )
    assert run_cli(*common_arguments, "--explainer", "occlusion") == 0
    expected = studies.read_contents(output_dir / "sub-01/anat")
    path.unlink()
    path.symlink_to("../../.git/annex/objects/dropped")
    assert run_cli(*common_arguments, "--explainer", "occlusion") == 65
    assert "datalad get sub-01/anat/sub-01_T1w.nii.gz" in capsys.readouterr().err
    assert studies.read_contents(output_dir / "sub-01/anat") == expected


def test_change_recomputes_only_dependent_outputs(external_dataset, model, tmp_path, capsys):
    output_dir = tmp_path / "out"

    def run_and_list_recomputed(*options):
        previous_times = studies.get_modification_times(output_dir)
        explainer_options = ("--explainer", "swap", "occlusion")
        assert (
            run_cli(
                external_dataset,
                output_dir,
                "participant",
                "--model",
                model,
                *explainer_options,
                *options,
            )
            == 0
        )
        kinds = {
            "preproc": "preproc",
            "prediction": "score",
            "swap": "swap",
            "occlusion": "occlusion",
        }
        names = [
            name
            for name in studies.find_modified_files(output_dir, previous_times)
            if not name.endswith(".svg")
        ]
        return {
            (name[4:6], kind)
            for name in names
            for substring, kind in kinds.items()
            if substring in name
        }

    assert len(run_and_list_recomputed()) == 8
    assert run_and_list_recomputed() == set()
    assert "Nothing to do" in capsys.readouterr().out
    studies.get_scan_path(external_dataset, "01").touch()
    assert run_and_list_recomputed() == set()
    assert run_and_list_recomputed("--n-references", 2) == {("01", "swap"), ("02", "swap")}
    get_heatmap_path(output_dir, "02", "occlusion", space=None).unlink()
    assert run_and_list_recomputed("--n-references", 2) == {("02", "occlusion")}
    studies.write_participants(
        external_dataset, read_tsv(external_dataset / "participants.tsv").assign(age=[60, 70])
    )
    assert run_and_list_recomputed("--n-references", 2) == {
        ("02", kind) for kind in ("score", "swap", "occlusion")
    }
    studies.write_scan(studies.get_scan_path(external_dataset, "01"), anatomy_seed=7, lesion=0)
    assert run_and_list_recomputed("--n-references", 2) == {
        ("01", kind) for kind in ("preproc", "score", "swap", "occlusion")
    }


def test_output_is_valid_derivative_queryable_by_pybids(study):
    bids_dir, output_dir = study
    explainers = ["--explainer", "swap", "guided-gradcam"]
    assert (
        run_cli(bids_dir, output_dir, "participant", "--participant-label", "01", *explainers) == 0
    )
    studies.assert_valid_bids(output_dir)
    layout = BIDSLayout(output_dir, validate=False, is_derivative=True)
    (heatmap_file,) = layout.get(
        subject="01", desc="swap", suffix="heatmap", space=SPACE, extension=".nii.gz"
    )
    assert heatmap_file.get_metadata()["PatchSize"] == 20
    assert all(
        path.with_suffix("").with_suffix(".json").exists()
        for path in output_dir.glob("sub-*/anat/*.nii.gz")
    )


@pytest.mark.parametrize("level", ["participant", "group"])
def test_reports_only_regenerates_identical_report(study, level):
    bids_dir, output_dir = study
    assert run_cli(bids_dir, output_dir, "participant", "--participant-label", "01") == 0
    report_path = output_dir / ("sub-01.html" if level == "participant" else "group.html")
    expected = report_path.read_bytes()
    report_path.unlink()
    shutil.rmtree(bids_dir / "sub-01")
    assert run_cli(bids_dir, output_dir, level, "--participant-label", "01", "--reports-only") == 0
    assert report_path.read_bytes() == expected
