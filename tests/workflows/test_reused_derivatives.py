"""`--derivatives` through the CLI: which files are reused, and when they are read again."""

import nibabel as nib
import numpy as np
from studies import SPACE, get_scan_path, read_json, run_cli, write_cohort

from bids_xai.space.transforms import Affine


def test_mask_and_affine_are_reused_and_updated_on_change(tmp_path):
    bids_dir = write_cohort(tmp_path / "bids", 1)
    output_dir = tmp_path / "out"
    fmriprep_anat_dir = tmp_path / "fmriprep/sub-01/anat"
    output_anat_dir = output_dir / "sub-01/anat"
    image = nib.load(get_scan_path(bids_dir, "01"))
    mask = (image.get_fdata() > 60).astype("uint8")
    fmriprep_anat_dir.mkdir(parents=True)
    nib.Nifti1Image(mask, image.affine).to_filename(
        fmriprep_anat_dir / "sub-01_desc-brain_mask.nii.gz"
    )
    command = (bids_dir, output_dir, "participant", "--model", "none", "--template", "embedded")

    for shift_mm in (1.0, -1.0):
        expected = Affine(np.eye(4) + shift_mm * np.eye(4, k=3))
        expected.write(
            fmriprep_anat_dir / "sub-01_from-T1w_to-MNI152NLin2009cAsym_mode-image_xfm.txt"
        )
        run_cli(*command, "--skip-bids-validator", "--derivatives", tmp_path / "fmriprep")
        actual = Affine.read(output_anat_dir / f"sub-01_from-T1w_to-{SPACE}_mode-image_xfm.txt")
        np.testing.assert_array_equal(actual.template_to_scan, expected.template_to_scan)
    np.testing.assert_array_equal(
        nib.load(output_anat_dir / "sub-01_desc-brain_mask.nii.gz").dataobj, mask
    )
    check = read_json(output_anat_dir / "sub-01_desc-qc_T1w.json")
    assert check["Preprocessing"]["preprocessor"] == "fmriprep"
