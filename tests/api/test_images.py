"""The API accepts images and paths, and returns images."""

import nibabel as nib
import numpy as np
import pytest
import torch
from nibabel.affines import apply_affine
from studies import LESION_MM, MODEL, SPACE, get_scan_path, write_scan

import bids_xai
from bids_xai.errors import BadDataError, UsageError


def test_raw_scan_yields_heatmap_region_table_and_figure(trained, tmp_path):
    bids_directory = trained[0]
    model_directory = trained[1] / "models" / MODEL
    patient, *controls = (
        bids_xai.preprocess_scan(get_scan_path(bids_directory, label), model_directory)
        for label in ("01", "02", "04")
    )
    stored_input = nib.load(
        trained[1] / f"sub-01/anat/sub-01_space-{SPACE}_desc-preproc_T1w.nii.gz"
    )
    assert np.array_equal(patient.image.dataobj, stored_input.dataobj)

    controls[0].image.as_reoriented([[0, -1], [2, 1], [1, 1]]).to_filename(tmp_path / "turned.nii")
    references = [tmp_path / "turned.nii", controls[1].image]
    heatmap = bids_xai.swap_test(bids_xai.load_model(model_directory), patient.image, references)
    tensors = [
        torch.from_numpy(scan.image.get_fdata(dtype="f4"))[None] for scan in (patient, *controls)
    ]
    assert heatmap.values.equal(
        bids_xai.swap_test(bids_xai.load_model(model_directory), tensors[0], tensors[1:]).values
    )

    scan_space_map = patient.to_scan(heatmap)
    values = scan_space_map.get_fdata()
    peak_mm = apply_affine(scan_space_map.affine, np.argwhere(values == values.max()).mean(axis=0))
    assert np.linalg.norm(peak_mm - LESION_MM) < 15
    heatmap.to_filename(tmp_path / "map.nii.gz")
    for source in (heatmap, tmp_path / "map.nii.gz"):
        top_region = bids_xai.region_table(source, template="embedded").iloc[0]
        assert (
            top_region.evidence > 0
            and np.linalg.norm(top_region[["peak_x", "peak_y", "peak_z"]].astype(float) - LESION_MM)
            < 20
        )
    bids_xai.plot_map(heatmap, patient.image, output_file=tmp_path / "map.png")
    assert (tmp_path / "map.png").stat().st_size > 10_000


def test_reference_on_different_grid_is_rejected():
    model = torch.nn.Sequential(torch.nn.Conv3d(1, 2, 8), torch.nn.Flatten())
    image, shifted = (
        nib.Nifti1Image(np.ones((8, 8, 8)), np.eye(4) + shift_mm * np.eye(4, k=3))
        for shift_mm in (0, 2)
    )
    with pytest.raises(UsageError, match="affines differ"):
        bids_xai.swap_test(model, image, [shifted])
    with pytest.raises(UsageError, match="no affine"):
        bids_xai.occlusion_test(model, torch.ones(1, 8, 8, 8), patch_size=4).to_image()


def test_preprocess_scan_raises_if_qc_fails(tmp_path):
    write_scan(path := tmp_path / "scan.nii.gz", anatomy_seed=1, lesion=0)
    voxels = nib.load(path).get_fdata()
    voxels[:, :, 40:42] = 0
    damaged = nib.Nifti1Image(voxels, nib.load(path).affine)
    with pytest.raises(BadDataError, match="failed its checks"):
        bids_xai.preprocess_scan(damaged, template="embedded")
    assert not bids_xai.preprocess_scan(
        damaged, template="embedded", allow_failure=True
    ).check.passed
