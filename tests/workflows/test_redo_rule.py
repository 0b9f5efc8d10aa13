"""Cache invalidation: what is recomputed, and that no report or table shows orphaned results."""

import shutil

import nibabel as nib
import numpy as np
import pytest
import studies
from studies import MODEL, PREPROCESS, SPACE, TRAIN, get_heatmap_path, read_tsv, run_cli

import bids_xai
from bids_xai.outputs.steps import REVISIONS

FAST_TRAINING_OPTIONS = (*TRAIN, "--epochs", 1, "--quality-scans", 0)


def test_each_map_has_separate_field_of_view(external_dataset, model, tmp_path):
    output_dir = tmp_path / "out"
    common_arguments = ("participant", "--model", model, "--participant-label", "01")
    for name in ("swap", "guided-backprop"):
        assert run_cli(external_dataset, output_dir, *common_arguments, "--explainer", name) == 0

    def read_voxels(suffix):
        return nib.load(
            output_dir / f"sub-01/anat/sub-01_space-{SPACE}_model-{MODEL}_{suffix}"
        ).get_fdata()

    swap, guided = (
        read_voxels(f"desc-{name}_fov.nii.gz") > 0 for name in ("swap", "guidedbackprop")
    )
    assert not read_voxels("desc-swap_heatmap.nii.gz")[~swap].any()
    assert guided.mean() < 0.25 < swap.mean()  # gradients exist on one slice in five
    np.testing.assert_array_equal(read_voxels("fov.nii.gz"), swap | guided)


def test_regions_are_named_after_atlas_is_cached(
    data, external_dataset, model, tmp_path, monkeypatch
):
    output_dir = tmp_path / "out"
    common_arguments = ("participant", "--model", model, "--participant-label", "01")
    table = output_dir / f"sub-01/anat/sub-01_model-{MODEL}_desc-swap_regions.tsv"
    monkeypatch.setenv("TEMPLATEFLOW_HOME", str(tmp_path / "templates"))
    assert run_cli(external_dataset, output_dir, *common_arguments) == 0
    assert read_tsv(table).name.isna().all()
    shutil.copytree(data / "templateflow", tmp_path / "templates")
    previous_times = studies.get_modification_times(output_dir)
    assert run_cli(external_dataset, output_dir, *common_arguments) == 0
    assert "Hippocampus" in set(read_tsv(table).name)
    assert "hippocampus" in (output_dir / "sub-01.html").read_text()
    assert not any(
        "preproc" in name or "prediction" in name
        for name in studies.find_modified_files(output_dir, previous_times)
    )


def test_incremented_revision_recomputes_step_and_dependents(
    external_dataset, model, tmp_path, monkeypatch
):
    output_dir = tmp_path / "out"
    common_arguments = ("participant", "--model", model, "--participant-label", "01")
    assert run_cli(external_dataset, output_dir, *common_arguments) == 0
    substrings = ("xfm", "desc-qc", "preproc", "prediction", "heatmap", "html")
    for step, expected in (
        ("page", "html"),
        ("explain", "heatmap html"),
        ("predict", "prediction heatmap html"),
        ("input", "preproc prediction heatmap html"),
        ("check", "desc-qc prediction heatmap html"),
        ("align", " ".join(substrings)),
    ):
        previous_times = studies.get_modification_times(output_dir)
        monkeypatch.setitem(REVISIONS, step, REVISIONS[step] + 1)
        assert run_cli(external_dataset, output_dir, *common_arguments) == 0
        modified_files = " ".join(studies.find_modified_files(output_dir, previous_times))
        assert [
            substring for substring in substrings if substring in modified_files
        ] == expected.split(), step


@pytest.fixture
def visits(tmp_path, model):
    """One participant with three sessions, after participant level."""
    bids_dir = studies.write_cohort(tmp_path / "bids", 1)
    output_dir = tmp_path / "out"
    shutil.rmtree(bids_dir / "sub-01/anat")
    for visit, name in enumerate(("ses-aaa", "ses-bbb", "ses-ccc")):
        path = bids_dir / f"sub-01/{name}/anat/sub-01_{name}_T1w.nii.gz"
        studies.write_scan(path, anatomy_seed=100, lesion=1, visit=visit)
    # These session labels have no order, so each visit needs an explicit age.
    rows = "".join(f"ses-{letter * 3}\t60\n" for letter in "abcd")
    (bids_dir / "sub-01/sub-01_sessions.tsv").write_text(f"session_id\tage\n{rows}")

    def rerun_participant_level(*options):
        exit_code = run_cli(
            bids_dir, output_dir, "participant", "--model", model, "--explainer", "none", *options
        )
        report = (output_dir / "sub-01.html").read_text()
        return exit_code, [name for name in ("aaa", "bbb", "ccc", "ddd") if f"ses-{name}" in report]

    assert rerun_participant_level() == (0, ["aaa", "bbb", "ccc"])
    return bids_dir / "sub-01", output_dir, rerun_participant_level


def test_deleted_or_renamed_session_is_removed_from_report_and_logged(visits, capsys):
    participant_dir, output_dir, rerun_participant_level = visits
    shutil.rmtree(participant_dir / "ses-aaa")
    (participant_dir / "ses-bbb").rename(participant_dir / "ses-ddd")
    next(participant_dir.glob("ses-ddd/anat/*")).rename(
        participant_dir / "ses-ddd/anat/sub-01_ses-ddd_T1w.nii.gz"
    )
    capsys.readouterr()
    assert rerun_participant_level() == (0, ["ccc", "ddd"])
    stderr = capsys.readouterr().err
    assert "sub-01_ses-aaa_*" in stderr and "sub-01_ses-bbb_*" in stderr
    assert list(output_dir.glob("sub-01/ses-aaa/anat/*prediction.json"))
    shutil.rmtree(participant_dir)
    assert rerun_participant_level("--reports-only") == (0, ["ccc", "ddd"])


def test_unselected_or_dropped_session_keeps_results(visits):
    participant_dir, output_dir, rerun_participant_level = visits
    expected = studies.read_contents(output_dir / "sub-01/ses-aaa")
    assert rerun_participant_level("--session-label", "bbb") == (0, ["aaa", "bbb", "ccc"])
    (path := next(participant_dir.glob("ses-aaa/anat/*"))).unlink()
    path.symlink_to("dropped")
    assert rerun_participant_level() == (65, ["aaa", "bbb", "ccc"])
    assert studies.read_contents(output_dir / "sub-01/ses-aaa") == expected


def test_deleted_model_is_removed_from_reports_and_tables(study, capsys):
    bids_dir, output_dir = study
    assert (
        run_cli(bids_dir, output_dir, "group", *FAST_TRAINING_OPTIONS, "--model-name", "doomed")
        == 0
    )
    paths = [output_dir / name for name in ("group.html", "group/comparison.tsv", "sub-01.html")]
    assert all("doomed" in path.read_text() for path in paths)
    shutil.rmtree(output_dir / "models/doomed")
    capsys.readouterr()
    assert run_cli(bids_dir, output_dir, "group", *TRAIN) == 0
    assert not any("doomed" in path.read_text() for path in paths)
    assert all(MODEL in path.read_text() for path in paths)
    assert "group/model-doomed_*" in capsys.readouterr().err


def test_overwriting_model_invalidates_results_of_all_participants(study, capsys):
    bids_dir, output_dir = study
    shutil.rmtree(bids_dir / "sub-01")
    selected = [f"{number:02d}" for number in range(3, 37)]
    assert (
        run_cli(
            bids_dir,
            output_dir,
            "group",
            *FAST_TRAINING_OPTIONS,
            "--overwrite",
            "--participant-label",
            *selected,
        )
        == 0
    )
    assert "sub-01/ and its page" in capsys.readouterr().err
    assert not list(output_dir.glob("sub-01/anat/*model-*"))
    assert list(output_dir.glob("sub-02/anat/*prediction.json"))  # merely unselected
    for label, is_shown in (("01", False), ("02", False), ("03", True)):
        assert (MODEL in (output_dir / f"sub-{label}.html").read_text()) == is_shown


def test_multiple_inputs_share_mask_and_affine(external_dataset, model, tmp_path):
    output_dir = tmp_path / "out"
    first_options = ("--model", "none", "--field-of-view", "brain", *PREPROCESS)
    assert run_cli(external_dataset, output_dir, "participant", *first_options) == 0
    previous_times = studies.get_modification_times(output_dir)
    assert run_cli(external_dataset, output_dir, "participant", "--model", model) == 0
    modified_files = [
        name
        for name in studies.find_modified_files(output_dir, previous_times)
        if not name.endswith(".svg")
    ]
    assert not any("xfm" in name or "mask" in name or "preproc" in name for name in modified_files)
    main_input_path = output_dir / f"sub-01/anat/sub-01_space-{SPACE}_desc-preproc_T1w.nii.gz"
    assert nib.load(main_input_path).shape == (160, 192, 160)
    assert bids_xai.load_input(main_input_path, model).shape == (
        1,
        *nib.load(get_heatmap_path(output_dir, "01")).shape,
    )
    assert studies.read_prediction(output_dir, "01")["Prediction"] == "AD"
