"""Grouping files into acquisitions, and the reasons for skipping a file or a participant."""

import json
import subprocess

import nibabel as nib
import numpy as np
import pytest

from bids_xai.errors import BadDataError, SkippedScanError


def format_t1w_path(entities="", extension="nii", participant="sub-01"):
    return f"{participant}/anat/{participant}{entities}_T1w.{extension}"


def build_series_files(entities, bvals, **metadata):
    stem = f"sub-01/dwi/sub-01_{entities}_dwi"
    tables = {f"{stem}.bval": " ".join(map(str, bvals)), f"{stem}.json": metadata}
    return {f"{stem}.nii": "0", f"{stem}.bvec": "0"} | tables


def list_unskipped_entities(scans):
    return [scan.stem.removeprefix("sub-01_") for scan in scans if not scan.skip_reason]


def test_contrast_enhanced_scan_is_skipped(dataset):
    dataset.write_files(
        map(format_t1w_path, ("_ce-gad", "_ce-none", "_ce-pre", "_acq-postGad", "_run-1", "_run-2"))
    )
    for run, ingredient in ((1, "NONE"), (2, "GADOLINIUM")):
        dataset.write_files(
            {format_t1w_path(f"_run-{run}", "json"): {"ContrastBolusIngredient": ingredient}}
        )
    scans = dataset.select_scans()
    assert list_unskipped_entities(scans) == ["ce-none", "ce-pre", "run-1"]
    with pytest.raises(SkippedScanError, match=r"contrast agent \(ce-gad\)"):
        scans[1].list_files()


def test_later_echoes_and_chunks_are_skipped(dataset):
    names = "a_echo-2 a_echo-10 b_echo-1 b_rec-RMS c_chunk-1 c_chunk-2 d_chunk-1"
    dataset.write_files([format_t1w_path(f"_acq-{name}") for name in names.split()])
    assert list_unskipped_entities(dataset.select_scans()) == [
        "acq-a_echo-2",
        "acq-b_rec-RMS",
        "acq-d_chunk-1",
    ]


def test_parts_are_joined_within_one_phase_encoding(dataset):
    for name in ("dir-AP_run-1", "dir-AP_run-2", "dir-PA_run-1", "dir-PA_run-2"):
        dataset.write_files(build_series_files(name, [0, *[1000] * 12], MultipartID="all"))
    scans = dataset.write_files(
        build_series_files("dir-AP_run-3", [0, *[1000] * 12])
    ).select_scans()
    assert [len(scan.list_files()) for scan in scans] == [6, 3, 6]
    assert scans[0].parts[0].stem == "sub-01_dir-AP_run-2"


def test_short_series_is_skipped_if_full_series_exists(dataset):
    for name, bval, count, direction in (
        ("acq-full", 1000, 60, "j"),
        ("acq-half", 1000, 30, "j"),
        ("acq-high", 2500, 30, "j-"),
        ("acq-rev", 995, 12, "j-"),
        ("acq-trace", 500, 3, "j"),
    ):
        dataset.write_files(
            build_series_files(name, [0, *[bval] * count], PhaseEncodingDirection=direction)
        )
    assert list_unskipped_entities(dataset.select_scans()) == ["acq-full", "acq-half", "acq-high"]


def test_participants_without_scans_are_logged_with_reason(dataset, caplog):
    dataset.write_files(
        [
            format_t1w_path(),
            format_t1w_path("_run-9"),
            "sub-01/anat/sub-02_T1w.nii",
            format_t1w_path(participant="sub-03"),
        ]
    )
    dataset.write_files(["sub-04/anat/sub-04_UNIT1.nii.gz", "sub-05/notes.txt"])
    dataset.write_files({".bidsignore": "# old\r\n*_run-*\r\nsub-01/anat/sub-02*\r\nsub-03/\r\n"})
    assert [scan.name for scan in dataset.select_scans(skip_bids_validator=False)] == [
        format_t1w_path()
    ]
    assert "sub-03: no usable scan. Every T1w or dwi image is listed in .bidsignore" in caplog.text
    assert "sub-04: no usable scan. There is no T1w or dwi image, only UNIT1" in caplog.text
    assert "sub-05: no usable scan" in caplog.text


def test_filter_file_accepts_serialised_query_values(dataset, tmp_path):
    dataset.write_files([format_t1w_path(), format_t1w_path("_acq-fast")])
    for value, count in (("<Query.NONE: 1>", 1), (["<Query.NONE: 1>", "<Query.REQUIRED: 2>"], 2)):
        (path := tmp_path / "filter.json").write_text(json.dumps({"t1w": {"acquisition": value}}))
        assert [scan.name for scan in dataset.select_scans(bids_filter_file=path)] == [
            format_t1w_path(),
            format_t1w_path("_acq-fast"),
        ][:count]


def test_session_filter_keeps_scans_without_session(dataset):
    dataset.add_sessions("a", "b").write_files([format_t1w_path(participant="sub-02")])
    assert [scan.stem for scan in dataset.select_scans(session_label=("b",))] == [
        "sub-01_ses-b",
        "sub-02",
    ]


def test_validator_crash_falls_back_to_file_name_check(dataset, monkeypatch, caplog):
    crashed_process = subprocess.CompletedProcess(
        [], -5, b"", b"#\n# Fatal process out of memory\n#\n===="
    )
    monkeypatch.setattr(
        "bids_xai.dataset.validation.subprocess.run", lambda *_, **__: crashed_process
    )
    dataset.write_files([format_t1w_path(), "sub-01/anat/sub-02_T1w.nii"])
    valid_scan, misfiled = dataset.select_scans(skip_bids_validator=False)
    assert "could not run (Fatal process out of memory)" in caplog.text
    assert valid_scan.list_files() == [dataset.root / format_t1w_path()]
    with pytest.raises(BadDataError, match="name and its directory disagree"):
        misfiled.list_files()


@pytest.mark.parametrize(
    ("label", "shape", "image_type", "is_skipped"),
    [
        ("other", (4, 4, 4), [], True),
        ("other", (4, 4, 4, 1), [], True),
        ("colFA", (4, 4, 4, 3), [], True),
        ("other", (4, 4, 4, 2), ["DERIVED", "PRIMARY", "DIFFUSION", "TRACEW"], True),
        ("other", (4, 4, 4, 30), ["DERIVED", "PRIMARY", "DIFFUSION", "NONE"], False),
    ],
)
def test_derived_map_beside_series_is_skipped(dataset, label, shape, image_type, is_skipped):
    dataset.write_files({f"sub-01/dwi/sub-01_acq-{label}_dwi.json": {"ImageType": image_type}})
    for stem, image_shape in ((f"sub-01_acq-{label}", shape), ("sub-01", (4, 4, 4, 30))):
        image = nib.Nifti1Image(np.zeros(image_shape, "uint8"), np.eye(4))
        image.to_filename(dataset.root / f"sub-01/dwi/{stem}_dwi.nii.gz")
    assert [bool(scan.skip_reason) for scan in dataset.select_scans()] == [is_skipped, False]


def test_ignored_image_is_logged_if_participant_has_other_scans(dataset, caplog):
    ignored_name = "sub-01/anat/sub-01_T1w.nii"
    dataset.write_files([ignored_name, "sub-01/dwi/sub-01_dwi.nii"]).write_files(
        {".bidsignore": "*_T1w.nii"}
    )
    assert [scan.modality for scan in dataset.select_scans()] == ["dwi"]
    assert ignored_name in caplog.text
    assert ".bidsignore" in caplog.text
