"""Tests of precomputed ITK transforms and of MP2RAGE background removal."""

import h5py
import nibabel as nib
import numpy as np
import pytest
from nibabel.affines import apply_affine

from bids_xai.core.input_spec import Preprocessing
from bids_xai.errors import BadDataError
from bids_xai.preprocess.precomputed import PrecomputedAlignment, read_affine
from bids_xai.space.grid import Grid

MATRIX = np.array([[0.9, 0.1, 0], [-0.1, 1.0, 0.2], [0, -0.2, 0.8]])
SHIFT = np.array([3.0, -20, 11])
CENTRE = np.array([0.0, 18, 5])
LPS = np.array([-1, -1, 1])
SHIFTED = """#Insight Transform File V1.0
#Transform 0
Transform: AffineTransform_float_3_3
Parameters: 1 0 0 0 1 0 0 0 1 -4 0 0
FixedParameters: 0 0 0
"""


@pytest.fixture
def composite(tmp_path):
    """An antsRegistration composite file: the container, the affine and the warp."""
    parts = [
        ("CompositeTransform", None, None),
        ("AffineTransform", [*MATRIX.ravel(), *SHIFT], CENTRE),
        (
            "DisplacementFieldTransform",
            np.ones(24),
            [2, 2, 2, 0, 0, 0, 1, 1, 1, *np.eye(3).ravel()],
        ),
    ]
    with h5py.File(path := tmp_path / "xfm.h5", "w") as file:
        for index, (kind, parameters, fixed) in enumerate(parts):
            group = file.create_group(f"TransformGroup/{index}")
            group["TransformType"] = [f"{kind}_float_3_3".encode()]
            if index:
                group["TransformParameters"] = parameters
                group["TransformFixedParameters"] = fixed
    return path


def test_affine_and_mask_are_mapped_from_reference_to_scan(composite, tmp_path):
    (to_reference := tmp_path / "xfm.txt").write_text(SHIFTED)
    grid = Grid((16, 16, 16), np.eye(4))
    mask = np.zeros((16, 16, 16), bool)
    mask[2:5, 6:9, 6:9] = True
    grid.make_image(mask).to_filename(tmp_path / "mask.nii")
    precomputed = PrecomputedAlignment.from_files(composite, to_reference, tmp_path / "mask.nii")
    point = np.array([10.0, -30, 20])
    expected = LPS * (MATRIX @ (LPS * point - CENTRE) + CENTRE + SHIFT + [-4, 0, 0])
    np.testing.assert_allclose(
        apply_affine(precomputed.template_to_scan, point), expected, atol=1e-4
    )
    np.testing.assert_array_equal(precomputed.resample_mask(grid), np.roll(mask, 4, axis=0))


@pytest.mark.parametrize("name", ["xfm.h5", "xfm.txt", "affine.mat"])
@pytest.mark.parametrize("content", [b"", b"#cut\nshort" * 20])
def test_corrupt_transform_error_names_file(tmp_path, name, content):
    (tmp_path / name).write_bytes(content)
    with pytest.raises(BadDataError, match=f"{name}: holds no single ITK affine"):
        read_affine(tmp_path / name)


def test_alignment_mismatch_with_model_is_reported():
    builtin, reused = (Preprocessing("T1w", name, "MNI") for name in ("builtin", "fmriprep"))
    assert reused.describe_mismatch(reused) is None
    assert "This scan has the brain mask and affine of fMRIPrep" in reused.describe_mismatch(None)
    assert reused.describe_mismatch(builtin) == reused.describe_mismatch(None)
    assert "expects the brain mask and affine of fMRIPrep" in builtin.describe_mismatch(reused)


def test_mp2rage_mask_matches_conventional_scan_mask(data, tmp_path):
    from bids_xai.preprocess.t1w.pipeline import T1wPipeline

    path = data / "ixi/sub-IXI566/anat/sub-IXI566_T1w.nii.gz"
    labels = nib.load(data / "ixi/derivatives/dlmuse/sub-IXI566/anat/sub-IXI566_dseg.nii.gz")
    head = nib.load(path)
    brain_mask = labels.get_fdata() > 0
    level = head.get_fdata() / np.percentile(head.get_fdata()[brain_mask], 85)
    # Two inversions with complex noise, and their ratio (Marques et al. 2010).
    density = brain_mask | (level > 0.3)
    noise = np.random.default_rng(0).normal(0, 0.04, (2, *head.shape, 2)) @ [1, 1j]
    first = density * (level.clip(0, 1.4) - 0.7) + noise[0]
    second = density + noise[1]
    uniform = (first * second.conj()).real / (abs(first) ** 2 + abs(second) ** 2)
    nib.Nifti1Image(uniform.astype("f4"), head.affine).to_filename(tmp_path / "uni.nii")
    preprocessing = Preprocessing("T1w", "builtin", "MNI152NLin2009cAsym")
    conventional, mp2rage = (
        T1wPipeline([scan_path], preprocessing, device="cpu", scratch=tmp_path)
        for scan_path in (path, tmp_path / "uni.nii")
    )
    assert (conventional.is_repaired, mp2rage.is_repaired) == (False, True)
    assert mp2rage.mask.sum() == pytest.approx(conventional.mask.sum(), rel=0.03)
    assert (mp2rage.mask & conventional.mask).sum() > 0.96 * conventional.mask.sum()
