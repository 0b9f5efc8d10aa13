"""The tables of each scan's diagnosis and age sources."""

import csv

import pytest

from bids_xai.dataset.phenotypes import add_phenotypes
from bids_xai.dataset.scans import Scan
from bids_xai.dataset.task_options import build_task
from bids_xai.outputs.names import ParticipantFiles
from bids_xai.outputs.phenotype_sources import update_participant_sources, write_group_sources

PARTICIPANT_TABLE = "sub-01/log/phenotype_sources.tsv"


@pytest.fixture
def scans(dataset):
    clinical = [("subject", "visit", "DX"), ("01", "d0000", "Dementia"), ("01", "d0731", "@cmd")]
    files = {
        "participants.tsv": [("Exported table",), ("participant_id", "Age"), ("01", "70")],
        "phenotype/clinical.tsv": clinical,
    }
    labels = ("d0021", "d0731", "d2000")
    settings = dataset.add_sessions(*labels).write_files(files).build_settings()
    names = {
        f"ses-{label}": f"sub-01/ses-{label}/anat/sub-01_ses-{label}_T1w.nii" for label in labels
    }
    raw_scans = [
        Scan(dataset.root, name, "sub-01", session, "T1w") for session, name in names.items()
    ]
    return add_phenotypes(raw_scans, settings, build_task(settings))


def read_rows(path):
    with path.open(newline="") as file:
        return list(csv.reader(file, delimiter="\t"))


def test_group_table_names_file_line_and_column(scans, tmp_path):
    write_group_sources(scans, tmp_path)
    header, nearest, labelled, distant = read_rows(tmp_path / "group/phenotype_sources.tsv")
    assert dict(zip(header, nearest, strict=True)) == {
        "participant_id": "sub-01",
        "session_id": "ses-d0021",
        "scan": scans[0].name,
        "diagnosis": "AD",
        "diagnosis_file": "phenotype/clinical.tsv",
        "diagnosis_line": "2",
        "diagnosis_column": "DX",
        "diagnosis_cell": "Dementia",
        "diagnosis_method": "nearest visit, 21 days from the scan",
        "age": "70.06",
        "age_file": "participants.tsv",
        "age_line": "3",
        "age_column": "Age",
        "age_cell": "70",
        "age_method": "participant row, plus 21 days",
    }
    assert labelled[5:9] == ["3", "DX", "'@cmd", "session label"]
    assert distant[3:9] == ["n/a"] * 6


def test_update_preserves_rows_of_other_sessions(scans, dataset, tmp_path):
    for scan in reversed(scans):
        update_participant_sources([scan], ParticipantFiles(tmp_path, "sub-01"), dataset.root)
    write_group_sources(scans, tmp_path)
    expected = read_rows(tmp_path / "group/phenotype_sources.tsv")
    assert read_rows(tmp_path / PARTICIPANT_TABLE) == expected


def test_row_of_deleted_scan_is_removed(scans, dataset, tmp_path):
    files = ParticipantFiles(tmp_path, "sub-01")
    update_participant_sources(scans, files, dataset.root)
    scans[0].path.unlink()
    update_participant_sources([], files, dataset.root)
    actual = [row[2] for row in read_rows(tmp_path / PARTICIPANT_TABLE)[1:]]
    assert actual == [scan.name for scan in scans[1:]]


@pytest.mark.parametrize("content", [b"\xff\x00\xfe", b"scan\tage\nx\t1\n"])
def test_damaged_table_is_rewritten(scans, dataset, tmp_path, content):
    path = tmp_path / PARTICIPANT_TABLE
    path.parent.mkdir(parents=True)
    path.write_bytes(content)
    update_participant_sources(scans, ParticipantFiles(tmp_path, "sub-01"), dataset.root)
    assert [row[2] for row in read_rows(path)[1:]] == [scan.name for scan in scans]
