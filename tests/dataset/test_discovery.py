"""Scan discovery, and the dataset errors that abort a run."""

import json
import tempfile
from pathlib import Path

import pytest

from bids_xai.dataset.discovery import find_scans
from bids_xai.dataset.symlink_tree import select_participants
from bids_xai.errors import BadDataError, InvalidBidsError, NothingSelectedError, UsageError
from bids_xai.settings import Settings

T1W = "sub-01/anat/sub-01_T1w.nii.gz"


@pytest.fixture
def root(tmp_path):
    root = tmp_path / "my sub-study_run-9"
    root.mkdir()
    (root / "dataset_description.json").write_text('{"Name": "x", "BIDSVersion": "1.10.0"}')
    return root


def create_files(root, *names):
    for name in names:
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).write_text("0")


def discover_scans(root, *, validate=False, labels=(), **options):
    settings = Settings(
        bids_dir=root,
        output_dir=root,
        analysis_level="group",
        skip_bids_validator=not validate,
        **options,
    )
    scratch = Path(tempfile.mkdtemp(dir=root.parent))
    return find_scans(settings, select_participants(root, labels), scratch=scratch)


def test_each_run_and_session_is_separate_scan_with_its_entities(root):
    expected = [
        f"sub-01/ses-{session}/anat/sub-01_ses-{session}_acq-x_run-0{run}_T1w.nii"
        for session in "ab"
        for run in "12"
    ]
    others = [
        "sub-01/ses-a/anat/sub-01_ses-a_T2w.nii",
        "sub-01/ses-a/anat/sub-01_ses-a_part-phase_T1w.nii",
    ]
    create_files(
        root, *expected, *others, f"derivatives/x/{T1W}", "sub-01/ses-a/anat/._sub-01_ses-a_T1w.nii"
    )
    scans = discover_scans(root)
    assert [scan.name for scan in scans] == expected
    assert (scans[0].stem, scans[0].session_id) == ("sub-01_ses-a_acq-x_run-01", "ses-a")
    assert [scan.name for scan in discover_scans(root, session_label=("b",))] == expected[2:]


def test_filter_file_accepts_fmriprep_format(root, tmp_path):
    create_files(root, T1W, "sub-01/anat/sub-01_acq-fast_T1w.nii.gz")
    path = tmp_path / "filter.json"
    for acquisition, stem in [
        (None, "sub-01"),
        ("*", "sub-01_acq-fast"),
        ("fast", "sub-01_acq-fast"),
    ]:
        path.write_text(json.dumps({"t1w": {"acquisition": acquisition}, "bold": {"task": "rest"}}))
        assert [scan.stem for scan in discover_scans(root, bids_filter_file=path)] == [stem]
    path.write_text('{"t1w": {"colour": "red"}}')
    with pytest.raises(UsageError, match=r"filter\.json.*colour"):
        discover_scans(root, bids_filter_file=path)


def test_gradient_files_are_not_inherited_from_sibling_run(root):
    format_run_path = "sub-01/dwi/sub-01_run-{}_dwi.{}".format
    create_files(
        root,
        format_run_path(1, "nii"),
        format_run_path(1, "bval"),
        format_run_path(1, "bvec"),
        format_run_path(2, "nii"),
        "dwi.bval",
    )
    first, second = discover_scans(root)
    assert first.list_files() == [
        root / format_run_path(1, extension) for extension in ("nii", "bval", "bvec")
    ]
    assert second.companions == (root / "dwi.bval", None)
    with pytest.raises(BadDataError, match=r"run-2_dwi\.nii: no \.bval and \.bvec"):
        second.list_files()


def test_qsiprep_series_is_marked_corrected(root):
    create_files(
        root,
        *(
            f"sub-01/dwi/sub-01_space-ACPC_desc-preproc_dwi.{extension}"
            for extension in ("nii.gz", "bval", "bvec")
        ),
    )
    (scan,) = discover_scans(root, validate=True)
    assert (scan.stem, scan.is_corrected, len(scan.list_files())) == ("sub-01", True, 3)


def test_broken_datalad_symlink_raises_on_read(root):
    create_files(root, T1W)
    link = root / "sub-02/anat/sub-02_T1w.nii.gz"
    link.parent.mkdir(parents=True)
    link.symlink_to("../../.git/annex/objects/absent")
    present, absent = discover_scans(root, validate=True)
    assert present.list_files() == [root / T1W]
    with pytest.raises(BadDataError, match=r"datalad get .*sub-02_T1w"):
        absent.list_files()


def test_files_with_same_entities_raise_error(root):
    create_files(root, T1W, T1W.removesuffix(".gz"))
    with pytest.raises(BadDataError, match="same entities"):
        discover_scans(root)[0].list_files()


def test_only_selected_participant_is_indexed_and_validated(root):
    create_files(root, T1W, "sub-02/anat/sub-03_T1w.nii.gz")
    assert [scan.name for scan in discover_scans(root, validate=True, labels=["01"])] == [T1W]
    assert not list(root.parent.glob("*/view/sub-02"))
    with pytest.raises(InvalidBidsError, match=r"sub-03_T1w.*\n.*--skip-bids-validator"):
        discover_scans(root, validate=True)
    with pytest.raises(NothingSelectedError, match="sub-7"):
        discover_scans(root, labels=["7"])


def test_validation_ignores_errors_in_unused_files(root):
    create_files(root, T1W, "notes.docx", "sub-01/func/oops.txt")
    (root / "participants.tsv").write_text("Participant ID;Age\r\n01;89+\r\n")
    assert len(discover_scans(root, validate=True)) == 1


@pytest.mark.parametrize("description", [None, "{", "[]"])
def test_description_is_required_unless_validation_is_skipped(root, description):
    create_files(root, T1W)
    path = root / "dataset_description.json"
    path.write_text(description) if description else path.unlink()
    with pytest.raises(InvalidBidsError, match=r"dataset_description\.json"):
        discover_scans(root, validate=True)
    assert len(discover_scans(root)) == 1


def test_pybids_database_is_created_once_and_reused(root, tmp_path):
    create_files(root, T1W, "sub-02/anat/sub-02_T1w.nii.gz")
    assert len(discover_scans(root, labels=["01"], bids_database_dir=tmp_path / "db")) == 1
    create_files(root, "sub-02/anat/sub-02_run-2_T1w.nii.gz")
    assert [
        scan.stem for scan in discover_scans(root, labels=["02"], bids_database_dir=tmp_path / "db")
    ] == ["sub-02"]
