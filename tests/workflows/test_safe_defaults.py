"""The defaults hide faces, do not classify damaged scans, and report site confounds."""

import json

import nibabel as nib
import numpy as np
import pytest
import studies
from nibabel.affines import apply_affine
from real_heads import write_dataset
from scipy import ndimage
from studies import (
    MODEL,
    PREPROCESS,
    TRAIN,
    get_scan_path,
    read_json,
    read_prediction,
    read_tsv,
    run_cli,
)

IXI_LABEL = "IXI013"


def load_segmentation(data):
    return nib.load(
        data / f"ixi/derivatives/dlmuse/sub-{IXI_LABEL}/anat/sub-{IXI_LABEL}_dseg.nii.gz"
    )


def compute_max_brain_distance_mm(margin, regions):
    distance = ndimage.distance_transform_edt(
        regions.get_fdata() == 0, sampling=nib.affines.voxel_sizes(regions.affine)
    )
    visible_indices = np.argwhere(margin.get_fdata() > 0)
    voxels = apply_affine(np.linalg.inv(regions.affine) @ margin.affine, visible_indices)
    return ndimage.map_coordinates(distance, voxels.T, order=1, mode="nearest").max()


@pytest.mark.parametrize("case", ["not stripped", "small, in air of zeros"])
def test_margin_image_excludes_face_when_head_resembles_brain(case, data, tmp_path):
    head = nib.load(get_scan_path(data / "ixi", IXI_LABEL))
    regions = load_segmentation(data)
    options = PREPROCESS
    if case != "not stripped":
        voxels = head.get_fdata(dtype="float32")
        options = ()
        inside = ndimage.binary_fill_holes(voxels > 0.15 * np.percentile(voxels, 99))
        litres = inside.sum() * abs(np.linalg.det(head.affine)) / 1e6
        affine = np.diag([*[(2.2 / litres) ** (1 / 3)] * 3, 1]) @ head.affine
        head = nib.Nifti1Image(voxels * inside, affine)
        regions = nib.Nifti1Image(regions.get_fdata(), affine)
    bids_dir = write_dataset(tmp_path / "bids", {"1": head})
    output_dir = tmp_path / "out"
    run_cli(bids_dir, output_dir, "participant", "--model", "none", *options)
    margin = nib.load(output_dir / "sub-1/anat/sub-1_desc-margin_T1w.nii.gz")
    assert 0 < compute_max_brain_distance_mm(margin, regions) < 20
    check = read_json(output_dir / "sub-1/anat/sub-1_desc-qc_T1w.json")
    assert ("not skull-stripped" in check["Reason"]) == (case == "not stripped")


def test_cavity_fails_qc_and_is_located_in_report(data, tmp_path, capsys):
    head = nib.load(get_scan_path(data / "ixi", IXI_LABEL))
    regions = load_segmentation(data).get_fdata().round()
    voxels = head.get_fdata(dtype="float32")
    offsets = np.moveaxis(np.indices(voxels.shape), 0, -1) - np.argwhere(regions == 48).mean(axis=0)
    cavity = (np.linalg.norm(offsets * head.header.get_zooms(), axis=-1) < 20) & (regions > 0)
    voxels[cavity] = np.quantile(voxels[regions == 52], 0.25)
    bids_dir = write_dataset(tmp_path / "bids", {"1": nib.Nifti1Image(voxels, head.affine)})
    output_dir = tmp_path / "out"
    options = ("participant", "--explainer", "none")
    assert (
        run_cli(bids_dir, output_dir, *options) == 65 and "image check" in capsys.readouterr().err
    )
    assert not list(output_dir.glob("**/*prediction.json"))
    finding = read_json(output_dir / "sub-1/anat/sub-1_desc-qc_T1w.json")["Findings"][0]
    assert np.linalg.norm(np.subtract(finding["centre_mm"], (-26, -20, -15))) < 15
    assert "In the red ring: cavity" in (output_dir / "sub-1.html").read_text()
    assert run_cli(bids_dir, output_dir, *options, "--include-qc-failures") == 0
    assert "image check" in read_prediction(output_dir, "1", "qiu2022")["Flags"]["qc"]


@pytest.fixture(scope="module")
def two_scanners(tmp_path_factory):
    """A cohort whose lesion follows the scanner (named only in the sidecars), not the label."""
    bids_dir = studies.write_cohort(tmp_path_factory.mktemp("sites") / "bids", 40)
    participants = read_tsv(bids_dir / "participants.tsv")
    participants.loc[participants.index % 10 < 2, "diagnosis"] = ["CN", "AD"] * 4
    studies.write_participants(bids_dir, participants)
    (bids_dir / "T1w.json").write_text('{"Manufacturer": "Acme", "MagneticFieldStrength": 1.5}')
    for number in range(1, 41, 2):
        sidecar = get_scan_path(bids_dir, f"{number:02d}").with_name(f"sub-{number:02d}_T1w.json")
        sidecar.write_text(json.dumps({"MagneticFieldStrength": (3, 2.89, "3T")[number % 3]}))
    return bids_dir


def test_site_confound_warning_appears_in_log_reports_and_card(two_scanners, preprocessed, capsys):
    output_dir = preprocessed(37)
    assert (
        run_cli(two_scanners, output_dir, "group", *TRAIN, "--epochs", 3, "--quality-scans", 0) == 0
    )
    stderr = capsys.readouterr().err
    warning = "does not survive within sites"
    assert stderr.index("Site predicts the label") < stderr.index(warning)
    scans = read_tsv(output_dir / f"group/model-{MODEL}_scans.tsv")
    assert scans.site.value_counts().to_dict() == {"Acme, 1.5 T": 20, "Acme, 3 T": 20}
    metrics = read_json(output_dir / f"group/model-{MODEL}_metrics.json")
    assert metrics["baselines"]["site"]["auc"] >= 0.75 and "auc_within_site" in metrics
    for name in ("group.html", "sub-01.html", f"models/{MODEL}/model.json"):
        assert warning in (output_dir / name).read_text(), name


def test_leave_one_site_out_tests_each_site_in_one_fold(two_scanners, preprocessed):
    output_dir = preprocessed(37)
    options = ("--leave-one-site-out", "--epochs", 1, "--explainer", "none")
    assert run_cli(two_scanners, output_dir, "group", *TRAIN, *options) == 0
    scans = read_tsv(output_dir / f"group/model-{MODEL}_scans.tsv")
    assert scans.groupby("site").fold.agg(set).sort_index().tolist() in ([{1}, {2}], [{2}, {1}])
    metrics = read_json(output_dir / f"group/model-{MODEL}_metrics.json")
    assert metrics["auc"] == pytest.approx(
        np.mean([fold["auc"] for fold in metrics["folds"].values()])
    )
    assert len({fold["prevalence"] for fold in metrics["training"]}) == 1
