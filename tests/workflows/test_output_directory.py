"""Stale results, corrupt records, and a second dataset or model in one output directory."""

import json
import random
import shutil

import nibabel as nib
import numpy as np
import pytest
import studies
from studies import MODEL, SPACE, get_scan_path, read_tsv, run_cli, write_cohort, write_scan

from bids_xai.cli.arguments import build_settings
from bids_xai.cli.parser import build_parser
from bids_xai.errors import CannotWriteError
from bids_xai.outputs.source_dataset import require_same_dataset
from bids_xai.space.transforms import Affine

SKIP_VALIDATOR = "--skip-bids-validator"


def run_participant(bids_dir, output_dir, model, *options):
    arguments = ("--model", model, "--explainer", "none", SKIP_VALIDATOR, *options)
    return run_cli(bids_dir, output_dir, "participant", *arguments)


def read_group_table(output_dir):
    return read_tsv(output_dir / "group/scans.tsv").set_index("participant_id")


def set_table_value(bids_dir, row_index, column, value):
    table = read_tsv(bids_dir / "participants.tsv")
    table.loc[row_index, column] = value
    studies.write_participants(bids_dir, table)


def remove_source_records(output_dir):
    """Reduce the records to those that release 0.2.0 wrote."""
    shutil.rmtree(output_dir / "log")
    for path in output_dir.glob("sub-*/anat/*desc-qc_T1w.json"):
        content = studies.read_json(path)
        del content["SourceDigests"]
        path.write_text(json.dumps(content))


def corrupt_file(path):
    path.write_bytes(random.Random(0).randbytes(path.stat().st_size))


@pytest.fixture(scope="module")
def scored_template(model, tmp_path_factory):
    root = tmp_path_factory.mktemp("scored")
    bids_dir = write_cohort(root / "bids", 2, seed_offset=100)
    set_table_value(bids_dir, slice(None), "diagnosis", "n/a")
    assert run_participant(bids_dir, root / "out", model) == 0
    return root


@pytest.fixture
def scored(scored_template, tmp_path):
    """Two unlabelled participants after participant level: the dataset and its output."""
    root = shutil.copytree(scored_template, tmp_path / "scored")
    source = {"Uri": (root / "bids").as_uri(), "Name": "Made up"}
    (root / "out/log/source.json").write_text(json.dumps(source))
    return root / "bids", root / "out"


@pytest.mark.parametrize("change", ["scan", "legacy scan", "age", "sex", "corrupt score"])
def test_group_summary_omits_stale_score(scored, capsys, change):
    bids_dir, output_dir = scored
    if change == "legacy scan":
        remove_source_records(output_dir)
    if change.endswith("scan"):
        write_scan(get_scan_path(bids_dir, "01"), anatomy_seed=200, lesion=0)
    elif change == "corrupt score":
        corrupt_file(next(output_dir.glob("sub-01/anat/*_prediction.json")))
    else:
        set_table_value(bids_dir, 0, change, {"age": 90, "sex": "M"}[change])
    assert run_cli(bids_dir, output_dir, "group", SKIP_VALIDATOR) == 0
    table = read_group_table(output_dir)
    assert table.probability.notna().to_dict() == {"sub-01": False, "sub-02": True}
    assert MODEL not in (output_dir / "sub-01.html").read_text()
    assert "sub-01/anat/sub-01_T1w.nii.gz" in capsys.readouterr().err


def test_reports_only_rejects_stale_group_table(scored, capsys):
    bids_dir, output_dir = scored
    assert run_cli(bids_dir, output_dir, "group", SKIP_VALIDATOR) == 0
    assert run_cli(bids_dir, output_dir, "group", "--reports-only") == 0
    write_scan(get_scan_path(bids_dir, "01"), anatomy_seed=200, lesion=0)
    assert run_cli(bids_dir, output_dir, "group", "--reports-only") == 65
    assert "sub-01_T1w.nii.gz is stale" in capsys.readouterr().err
    assert run_cli(bids_dir, output_dir, "participant", "--reports-only") == 0
    assert MODEL not in (output_dir / "sub-01.html").read_text()


@pytest.mark.parametrize("change", ["scan", "diagnosis"])
def test_stale_evaluation_is_archived(scored, model, change):
    bids_dir, output_dir = scored
    options = ("--model", model, "--quality-scans", 0, SKIP_VALIDATOR)
    assert run_cli(bids_dir, output_dir, "group", *options) == 0
    name = f"model-{MODEL}_predictions.tsv"
    expected = (output_dir / "group" / name).read_text()
    if change == "scan":
        write_scan(get_scan_path(bids_dir, "01"), anatomy_seed=200, lesion=0)
    else:
        studies.write_participants(
            bids_dir, read_tsv(bids_dir / "participants.tsv").assign(diagnosis="MCI")
        )
    assert run_cli(bids_dir, output_dir, "group", SKIP_VALIDATOR) == 0
    assert not (output_dir / "group" / name).exists()
    assert (output_dir / "stale" / name).read_text() == expected


@pytest.mark.parametrize("is_legacy", [False, True])
def test_second_dataset_is_rejected_and_moved_dataset_is_accepted(
    scored, model, tmp_path, is_legacy
):
    bids_dir, output_dir = scored
    if is_legacy:
        remove_source_records(output_dir)
    other_dir = write_cohort(tmp_path / "other", 1, seed_offset=200)
    expected = studies.read_contents(output_dir)
    assert run_participant(other_dir, output_dir, model) == 73
    assert run_cli(other_dir, output_dir, "group", SKIP_VALIDATOR) == 73
    assert studies.read_contents(output_dir) == expected
    moved_dir = bids_dir.rename(tmp_path / "moved")
    write_scan(get_scan_path(moved_dir, "01"), anatomy_seed=200, lesion=0)
    assert run_participant(moved_dir, output_dir, model) == 0


def test_second_dataset_at_same_path_is_rejected(scored):
    bids_dir, output_dir = scored
    write_cohort(bids_dir, 2, seed_offset=200)
    require_same_dataset(output_dir, bids_dir)  # New voxels on the same grids, as after defacing.
    for label in ("01", "02"):
        image = nib.Nifti1Image(np.zeros((4, 4, 4), "uint8"), np.eye(4))
        image.to_filename(get_scan_path(bids_dir, label))
    with pytest.raises(CannotWriteError, match="sub-01, sub-02"):
        require_same_dataset(output_dir, bids_dir)
    shutil.rmtree(bids_dir)
    write_cohort(bids_dir, 1, seed_offset=200)
    with pytest.raises(CannotWriteError, match="sub-01"):
        require_same_dataset(output_dir, bids_dir)


def test_second_model_of_same_name_is_rejected(scored, capsys):
    bids_dir, output_dir = scored
    shutil.rmtree(output_dir / "sub-02")
    expected = studies.read_contents(output_dir)
    options = ("--model-name", MODEL, "--participant-label")
    for label in ("01", "02"):
        assert run_participant(bids_dir, output_dir, "qiu2022", *options, label) == 73
    assert run_cli(bids_dir, output_dir, "group", "--model", "qiu2022", *options, "01") == 73
    assert "another model of the same name" in capsys.readouterr().err
    assert studies.read_contents(output_dir) == expected


def test_corrupt_records_are_recomputed(scored, model):
    bids_dir, output_dir = scored
    expected = studies.read_contents(output_dir)
    paths = [output_dir / name for name in (".space", ".bidsignore", "dataset_description.json")]
    paths += [output_dir / "log/source.json", *output_dir.glob("sub-01/*/*.json")]
    paths += [*output_dir.glob("sub-02/anat/*_xfm.txt"), output_dir / "sub-02.html"]
    for path in paths:
        corrupt_file(path)
    assert run_participant(bids_dir, output_dir, model) == 0
    actual = studies.read_contents(output_dir)
    for name in expected:
        if "/anat/" in name or name.startswith("."):
            assert actual[name] == expected[name], name
    assert MODEL in (output_dir / "sub-02.html").read_text()


def test_existing_label_takes_precedence_over_file(tmp_path, monkeypatch):
    (tmp_path / "bids/sub-X/ses-pre").mkdir(parents=True)
    monkeypatch.chdir(tmp_path)
    for name in ("X", "pre", "labels"):
        (tmp_path / name).write_text("Y\n")
    options = ["--participant-label", "X", "labels", "--session-label", "pre"]
    arguments = build_parser().parse_intermixed_args(["bids", "out", "participant", *options])
    settings = build_settings(vars(arguments))
    assert settings.participant_label == ("X", "Y")
    assert settings.session_label == ("pre",)


def test_outputs_of_template_space_scan_are_valid_bids(data, tmp_path):
    bids_dir = write_cohort(tmp_path / "bids", 1)
    raw_path = get_scan_path(bids_dir, "01")
    raw_path.rename(raw_path.with_name(f"sub-01_space-{SPACE}_desc-preproc_T1w.nii.gz"))
    options = ("--model", "none", *studies.PREPROCESS, SKIP_VALIDATOR)
    assert run_cli(bids_dir, tmp_path / "out", "participant", *options) == 0
    assert list(tmp_path.glob("out/sub-01/anat/*_seg-cerebra_res-source_dseg.nii.gz"))
    studies.assert_valid_bids(tmp_path / "out")


def test_qc_failure_names_reused_transform(tmp_path, capsys):
    bids_dir = write_cohort(tmp_path / "bids", 1)
    anat_dir = tmp_path / "fmriprep/sub-01/anat"
    anat_dir.mkdir(parents=True)
    image = nib.load(get_scan_path(bids_dir, "01"))
    mask = nib.Nifti1Image((image.get_fdata() > 60).astype("uint8"), image.affine)
    mask.to_filename(anat_dir / "sub-01_desc-brain_mask.nii.gz")
    name = "sub-01_from-T1w_to-MNI152NLin2009cAsym_mode-image_xfm.txt"
    Affine(np.eye(4) + 40 * np.eye(4, k=3)).write(anat_dir / name)
    options = ("--template", "embedded", "--derivatives", tmp_path / "fmriprep")
    assert run_participant(bids_dir, tmp_path / "out", "none", *options) == 65
    assert name in capsys.readouterr().err
