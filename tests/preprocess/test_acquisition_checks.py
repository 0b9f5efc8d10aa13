"""Thick slices, blur, cropping, saturation and contradictory headers."""

from functools import cache

import nibabel as nib
import numpy as np
import pytest
from nibabel.affines import from_matvec
from scipy import ndimage
from scipy.spatial.transform import Rotation

from bids_xai.core.input_spec import Preprocessing
from bids_xai.preprocess.t1w.artefacts import check_header, check_image
from bids_xai.preprocess.t1w.artefacts.resolution import check_resolution
from bids_xai.preprocess.t1w.pipeline import T1wPipeline
from bids_xai.space.grid import Grid, crop_image, get_voxels
from bids_xai.space.resample import resample_image
from bids_xai.space.template_cache import DEFAULT_SPACE, EMBEDDED_SPACE
from bids_xai.space.templates import load_template

GRID = Grid((90, 108, 90), from_matvec(2 * np.eye(3), (-89, -124, -80)))
FWHM_PER_SIGMA = 2.355


@cache
def load_brain():
    """The voxels and mask of the stripped template, with a texture in place of fine anatomy."""
    brain = resample_image(load_template(EMBEDDED_SPACE).brain, GRID, np.eye(4), order=1)
    mask = ndimage.binary_fill_holes(brain > 0.1)
    texture = np.random.default_rng(0).normal(0, 0.04, GRID.shape)
    return np.float32((brain + texture) * mask), mask


def run_check(voxels):
    return check_image(GRID.make_image(voxels), voxels > 0.1, np.eye(4), space=EMBEDDED_SPACE)


def get_kinds(result):
    return [finding.kind for finding in result.findings]


def thicken_slices(image, axis, factor):
    voxels = ndimage.uniform_filter1d(get_voxels(image), factor, axis)
    steps = np.ones(4, int)
    steps[axis] = factor
    return nib.Nifti1Image(voxels[:: steps[0], :: steps[1], :: steps[2]], image.affine * steps)


def inspect_file(path, preprocessor, space):
    preprocessing = Preprocessing("T1w", preprocessor, space)
    return (
        T1wPipeline([path], preprocessing, device="cpu", scratch=path.parent)
        .inspect_scan()
        .qc_result
    )


@pytest.mark.parametrize("axis", range(3))
def test_thick_slices_fail_with_and_without_resampling(axis):
    voxels, mask = load_brain()
    thick = thicken_slices(GRID.make_image(voxels), axis, factor=3)
    (finding,) = check_resolution(thick, get_voxels(thick) > 0.1, np.eye(4)).findings
    assert finding.kind == "thick slices"
    assert "6 mm apart" in finding.reason
    resampled = GRID.make_image(resample_image(thick, GRID, np.eye(4), order=1))
    (finding,) = check_resolution(resampled, mask, np.eye(4)).findings
    assert "along one direction" in finding.reason


def test_blur_estimate_recovers_known_kernel():
    voxels, mask = load_brain()
    sharp = check_resolution(GRID.make_image(voxels), mask, np.eye(4))
    blurred_voxels = ndimage.gaussian_filter(voxels, 4 / FWHM_PER_SIGMA / 2)
    blurred = check_resolution(GRID.make_image(blurred_voxels), mask, np.eye(4))
    added_mm = np.sqrt(blurred.measures["BlurMm"] ** 2 - sharp.measures["BlurMm"] ** 2)
    assert added_mm == pytest.approx(4, abs=0.5)
    assert get_kinds(sharp) == []
    assert get_kinds(blurred) == ["blur"]


def test_cropped_brain_fails_and_side_is_named():
    box = np.s_[0:90, 0:108, 0:68]
    voxels, mask = load_brain()
    head = crop_image(GRID.make_image(voxels), box)
    result = check_image(head, mask[box], np.eye(4), space=EMBEDDED_SPACE)
    assert get_kinds(result) == ["field of view"]
    assert "superior" in result.findings[0].reason
    expected = 1 - mask[box].sum() / mask.sum()
    assert result.measures["MissingBrainFraction"] == pytest.approx(expected, abs=0.005)


def test_field_of_view_ending_at_brain_surface_passes():
    voxels, mask = load_brain()
    (box,) = ndimage.find_objects(mask.astype(int))
    head = crop_image(GRID.make_image(voxels), box)
    assert check_image(head, mask[box], np.eye(4), space=EMBEDDED_SPACE).findings == ()


def test_oblique_cut_with_zero_padding_fails():
    i, j, _ = np.indices(GRID.shape, sparse=True)
    finding = run_check(load_brain()[0] * (i + 0.3 * j > 34)).findings[0]
    assert finding.kind == "field of view"
    assert "left" in finding.reason


@pytest.mark.parametrize(("percentile", "expected"), [(80, ["saturation"]), (99.5, [])])
def test_clipping_fails_only_within_white_matter(percentile, expected):
    voxels, mask = load_brain()
    result = run_check(voxels.clip(max=np.percentile(voxels[mask], percentile)))
    assert get_kinds(result) == expected


@pytest.mark.parametrize(
    ("matrix", "expected"),
    [
        (np.eye(3), None),
        (Rotation.from_euler("x", 20, degrees=True).as_matrix(), None),
        ([[1, 0.3, 0], [0, 1, 0], [0, 0, 1]], None),
        (np.diag([1, 1, 1.16]), "16% off"),
        (np.diag([-1, 1, 1]), "mirror images"),
    ],
)
def test_sform_is_compared_with_pixdim_and_qform(matrix, expected):
    header = nib.Nifti1Header()
    header.set_qform(np.eye(4), code="scanner")
    findings = check_header(header, from_matvec(np.array(matrix)), 1_400_000).findings
    assert [expected in finding.reason for finding in findings] == ([True] if expected else [])


def test_pixdim_that_gives_impossible_brain_volume_is_ignored():
    assert check_header(nib.Nifti1Header(), GRID.affine, 175_000).findings == ()


def test_pipeline_fails_scan_with_contradictory_header(tmp_path):
    image = GRID.make_image(load_brain()[0])
    image.header.set_zooms((2, 2, 1.7))
    image.to_filename(tmp_path / "brain.nii")
    qc_result = inspect_file(tmp_path / "brain.nii", "none", EMBEDDED_SPACE)
    assert not qc_result.passed
    assert get_kinds(qc_result) == ["header"]


def test_real_thick_slice_scan_reports_only_thick_slices(data):
    path = data / "scanners/sub-thickslice/anat/sub-thickslice_T1w.nii.gz"
    assert get_kinds(inspect_file(path, "builtin", DEFAULT_SPACE)) == ["thick slices"]


def test_strong_blur_of_real_head_is_not_reported_as_motion(data, tmp_path):
    image = nib.load(data / "ixi/sub-IXI204/anat/sub-IXI204_T1w.nii.gz")
    voxels = ndimage.gaussian_filter(image.get_fdata(dtype="f4"), 6 / FWHM_PER_SIGMA / 2)
    nib.Nifti1Image(voxels, image.affine).to_filename(tmp_path / "head.nii")
    assert get_kinds(inspect_file(tmp_path / "head.nii", "builtin", DEFAULT_SPACE)) == ["blur"]
