"""T1w preprocessing, on a phantom whose pose, mask and bias are known, and on real heads."""

import subprocess
from itertools import count

import nibabel as nib
import numpy as np
import pytest
from nibabel.affines import apply_affine, from_matvec
from pipelines import collect_pipeline_results
from scipy import ndimage
from scipy.spatial.transform import Rotation

from bids_xai.core.input_spec import InputSpec, Preprocessing
from bids_xai.core.modality import T1W
from bids_xai.errors import NoInputError
from bids_xai.preprocess.bias import estimate_bias_field, standardise_intensities
from bids_xai.preprocess.check import check_registration, resample_anatomy
from bids_xai.preprocess.fsl import programs
from bids_xai.preprocess.fsl.installation import is_fsl_available
from bids_xai.preprocess.masks import build_ventricle_mask
from bids_xai.preprocess.registration.affine import build_template_target, register_affine
from bids_xai.preprocess.t1w.pipeline import T1wPipeline
from bids_xai.space.grid import Grid, crop_image
from bids_xai.space.resample import resample_image
from bids_xai.space.template_cache import DEFAULT_SPACE, EMBEDDED_SPACE
from bids_xai.space.templates import load_template, make_network_grid

CUBE = make_network_grid("cube", 1)
GRID = Grid.from_bounds((-100, -136, -100), (100, 104, 110), (100, 120, 105))
PAPER_INPUT = InputSpec("cube", 1.0)
LEFT_MARK_MM = (-28, -10, 30)
needs_fsl = pytest.mark.skipif(not is_fsl_available(), reason="needs FSL")


def make_pose(degrees=(0, 0, 0), shift_mm=(0, 0, 0), scales=(1, 1, 1)):
    return from_matvec(Rotation.from_euler("xyz", degrees, True).as_matrix() * scales, shift_mm)


POSE = make_pose((12, -6, 8), (30, -100, 20), (0.9, 0.96, 0.88))


def make_posed_image(voxels, matrix=POSE):
    return Grid(GRID.shape, matrix @ GRID.affine).make_image(voxels)


def resample_to_pose(image, matrix):
    """Resample `image` to the pose `matrix` on an axis-aligned grid, as a scanner does."""
    corners = apply_affine(matrix, Grid.from_image(image).compute_corners_mm())
    shape = tuple(int(size) // 2 for size in np.ptp(corners, axis=0))
    grid = Grid.from_bounds(corners.min(0), corners.max(0), shape)
    return grid.make_image(resample_image(image, grid, np.linalg.inv(matrix), order=1))


def compute_error_mm(actual, expected):
    """Return the maximum displacement between two affines within the network's cube."""
    return np.linalg.norm(apply_affine(actual - expected, CUBE.compute_corners_mm()), axis=1).max()


def compute_dice(first, second):
    return 2 * np.sum((first > 0) & (second > 0)) / (np.sum(first > 0) + np.sum(second > 0))


@pytest.fixture(scope="module")
def brain():
    """The template at 2 mm, with a dark ball in the left hemisphere."""
    template = load_template(EMBEDDED_SPACE)
    voxels = resample_image(template.brain, GRID, np.eye(4), order=1)
    positions = apply_affine(GRID.affine, np.moveaxis(np.indices(GRID.shape), 0, -1))
    voxels[np.linalg.norm(positions - LEFT_MARK_MM, axis=-1) < 6] = 0.2
    return voxels * (resample_image(template.mask, GRID, np.eye(4), order=1) > 0.5)


@pytest.fixture(scope="module")
def head(brain):
    """The brain in a dark skull and a bright scalp, with shading and noise."""
    depth_mm = 2 * ndimage.distance_transform_edt(ndimage.binary_closing(brain, iterations=2) == 0)
    outside = np.interp(depth_mm, [0, 3, 7, 9, 13, 16], [0.2, 0.08, 0.08, 1, 0.7, 0])
    shading = np.linspace(0.75, 1.25, GRID.shape[1])[:, None]
    noise = np.random.default_rng(0).normal(0, 0.015, GRID.shape)
    return np.abs(np.where(brain > 0, brain, outside) * shading + noise).astype(np.float32)


@pytest.fixture(scope="module")
def preprocess(tmp_path_factory):
    directory = tmp_path_factory.mktemp("t1w") / "with spaces"
    counter = count()
    directory.mkdir()

    def run_pipeline(image, preprocessor="builtin", space=EMBEDDED_SPACE, spec=PAPER_INPUT):
        path = directory / f"{next(counter)}.nii"
        image.to_filename(path)
        preprocessing = Preprocessing("T1w", preprocessor, space)
        pipeline = T1wPipeline([path], preprocessing, device="cpu", scratch=directory)
        return collect_pipeline_results(pipeline, spec)

    return run_pipeline


@pytest.fixture(scope="module")
def result(preprocess, head):
    return preprocess(make_posed_image(head))


def test_pose_mask_and_side_are_recovered(result, brain):
    assert result.check.passed
    assert compute_error_mm(result.template_to_scan, POSE) < 1
    assert compute_dice(result.mask.dataobj, brain) > 0.94
    voxels = result.image.get_fdata()
    assert voxels.shape == CUBE.shape
    assert 0 <= voxels.min() < 0.95 < voxels.max() <= 1
    x, y, z = apply_affine(np.linalg.inv(result.image.affine), LEFT_MARK_MM).astype(int)
    assert voxels[x, y, z] < 0.3 < 0.8 < voxels[100 - x, y, z]


def test_input_is_invariant_to_axis_order_and_data_type(preprocess, head, result):
    order = np.array([[2, -1], [0, -1], [1, -1]])
    stored = make_posed_image((head - head.mean()) / head.std()).as_reoriented(order)
    other = preprocess(nib.Nifti1Image(stored.dataobj[..., None], stored.affine, dtype="i2"))
    assert np.abs(other.image.dataobj - result.image.dataobj).mean() < 0.015
    np.testing.assert_allclose(other.mask.affine, stored.affine, atol=1e-4)
    assert compute_dice(other.mask.dataobj, result.mask.as_reoriented(order).dataobj) > 0.99


def test_mask_of_stripped_scan_covers_entire_brain(preprocess, head, brain, result):
    stripped = preprocess(make_posed_image(head * (brain > 0)))
    assert stripped.mask.dataobj[brain > 0].all()
    assert compute_error_mm(stripped.template_to_scan, result.template_to_scan) < 1


def test_preprocessor_none_only_standardises_and_checks(preprocess, brain, head):
    result = preprocess(GRID.make_image(500 * brain), "none")
    assert result.check.passed
    np.testing.assert_array_equal(result.template_to_scan, np.eye(4))
    scaled = np.interp(brain, np.percentile(brain[brain > 0], [0.2, 99.8]), [0, 1])
    expected = resample_image(GRID.make_image(scaled), CUBE, np.eye(4), order=1)
    np.testing.assert_allclose(result.image.dataobj, expected, atol=0.02)
    assert not preprocess(
        make_posed_image(brain, make_pose(shift_mm=(0, 0, 15))), "none"
    ).check.passed
    assert not preprocess(GRID.make_image(head), "none").check.passed


@pytest.mark.parametrize("kind", ["empty", "noise", "t2w"])
def test_non_t1w_image_fails_qc(preprocess, head, brain, kind):
    voxels = {
        "empty": np.zeros_like(head),
        "noise": np.random.default_rng(0).random(head.shape, np.float32),
        "t2w": np.where(brain > 0, 1.3 - brain, head),
    }[kind]
    result = preprocess(make_posed_image(voxels))
    assert not result.check.passed
    assert np.isfinite([*result.check.measures.values(), result.image.dataobj.sum()]).all()


@pytest.mark.parametrize("seed", range(4))
def test_registration_recovers_any_rotation_and_contrast(brain, seed):
    rng = np.random.default_rng(seed)
    expected = make_pose(rng.uniform(-180, 180, 3), rng.normal(0, 100, 3), rng.uniform(0.85, 1, 3))
    voxels = np.where(brain > 0, 1.3 - brain, 0) if seed % 2 else brain
    actual = register_affine(
        resample_to_pose(GRID.make_image(voxels), expected), build_template_target(EMBEDDED_SPACE)
    )
    assert compute_error_mm(actual, expected) < 1.5


def test_registration_does_not_shrink_cropped_brain(brain):
    upper = crop_image(make_posed_image(brain), np.s_[0:100, 0:120, 40:105])
    assert (
        compute_error_mm(register_affine(upper, build_template_target(EMBEDDED_SPACE)), POSE) < 1.5
    )


def run_registration_check(image, matrix):
    mask = Grid.from_image(image).make_image(image.dataobj > 0)
    anatomy = resample_anatomy(image, matrix)
    return check_registration(anatomy, mask, matrix, space=EMBEDDED_SPACE, limits=T1W.limits)


def test_enlarged_ventricles_do_not_affect_registration_or_qc(brain):
    atrophic = make_posed_image(
        np.where(build_ventricle_mask(GRID.make_image(brain), 6), np.float32(0.25), brain)
    )
    actual = register_affine(atrophic, build_template_target(EMBEDDED_SPACE))
    assert compute_error_mm(actual, POSE) < 1.5
    assert run_registration_check(atrophic, actual).passed


def test_qc_reason_identifies_failure(brain):
    upside_down = make_pose((0, 180, 0))
    squashed = make_pose(scales=(1, 1, 0.6))
    assert (
        "left and right"
        in run_registration_check(make_posed_image(brain, upside_down), upside_down).reason
    )
    assert "stretched" in run_registration_check(make_posed_image(brain, squashed), squashed).reason
    assert (
        "aligned T1-weighted"
        in run_registration_check(
            make_posed_image(brain), POSE @ make_pose(shift_mm=(12, 0, 0))
        ).reason
    )
    assert (
        "covers only"
        in run_registration_check(
            crop_image(make_posed_image(brain), np.s_[0:100, 0:120, 42:105]), POSE
        ).reason
    )


def test_strong_bias_field_is_recovered():
    rng = np.random.default_rng(0)
    x, y, z = np.meshgrid(*[np.linspace(-1, 1, size) for size in (40, 50, 60)], indexing="ij")
    mask = x**2 + y**2 + z**2 < 0.9
    true_field = np.exp(0.5 * x - 0.3 * y * z + 0.6 * z**2)
    tissue = rng.choice([0.3, 0.7, 1.0], mask.shape) * rng.normal(1, 0.03, mask.shape)
    ratio = (estimate_bias_field((tissue * true_field).astype(np.float32), mask) / true_field)[mask]
    assert ratio.std() / ratio.mean() < 0.01


def test_standardising_ignores_outliers_and_the_background():
    voxels = np.linspace(10, 20, 8000).reshape(20, 20, 20)
    voxels[-1, -1, -1] = 1e9
    result = standardise_intensities(voxels, voxels > 12)
    assert result[voxels <= 12].max() == 0
    assert np.median(result[voxels > 12]) == pytest.approx(0.5, abs=0.01)


def test_missing_fsl_dependencies_are_listed(preprocess, head, monkeypatch, tmp_path):
    monkeypatch.setenv("FSLDIR", str(tmp_path))
    monkeypatch.setenv("PATH", str(tmp_path))
    assert not is_fsl_available()
    with pytest.raises(NoInputError, match=r"dc on PATH.*MNI152_T1_2mm.*--preprocessor builtin"):
        preprocess(make_posed_image(head), "fsl")


def test_flirt_identity_matrix_aligns_radiological_origins():
    fixed = Grid((10, 10, 10), from_matvec(np.diag([2.0, 2, 2]), [0, 0, 0]))
    moving = Grid((30, 30, 30), from_matvec(np.diag([-1.0, 1, 1]), [50, 60, 70]))
    world = programs.convert_flirt_to_world(
        np.eye(4), *(grid.make_image(np.zeros(grid.shape)) for grid in (moving, fixed))
    )
    np.testing.assert_allclose(world, make_pose(shift_mm=(50 - 18, 60, 70)))


@needs_fsl
def test_flirt_recovers_known_pose(brain, tmp_path):
    moving = resample_to_pose(GRID.make_image(brain), POSE).as_reoriented(
        np.array([[1, 1], [2, -1], [0, 1]])
    )
    actual = programs.run_flirt(moving, GRID.make_image(brain), scratch=tmp_path / "a b", dof=12)
    assert compute_error_mm(actual, POSE) < 2  # one voxel: FLIRT's own accuracy


@needs_fsl
@pytest.mark.parametrize("handedness", [1, -1])
def test_converted_flirt_matrix_matches_flirt_resampling(brain, tmp_path, handedness):
    moving = make_posed_image(brain, POSE @ np.diag([handedness, 1, 1, 1]))
    fixed = GRID.make_image(brain)
    matrix = make_pose((5, -8, 10), (9, -4, 6), (1.1, 1, 1.05))
    moving.to_filename(tmp_path / "moving.nii")
    fixed.to_filename(tmp_path / "fixed.nii")
    np.savetxt(tmp_path / "known.mat", matrix, "%.9f")
    command = "flirt -in moving -ref fixed -applyxfm -init known.mat -noresampblur -out out"
    subprocess.run(command.split(), cwd=tmp_path, check=True)
    world = programs.convert_flirt_to_world(matrix, moving, fixed)
    expected = nib.load(next(tmp_path.glob("out.nii*"))).get_fdata()
    np.testing.assert_allclose(resample_image(moving, GRID, world, order=1), expected, atol=1e-3)


@needs_fsl
def test_bet_mask_has_scan_axis_order(head, brain, tmp_path):
    order = np.array([[2, -1], [0, 1], [1, -1]])
    _, mask = programs.run_bet(GRID.make_image(head).as_reoriented(order), scratch=tmp_path / "a b")
    assert compute_dice(mask, GRID.make_image(brain).as_reoriented(order).dataobj) > 0.9


@needs_fsl
def test_empty_image_fails_qc_with_fsl(preprocess):
    assert not preprocess(make_posed_image(np.zeros(GRID.shape, np.float32)), "fsl").check.passed


def test_mask_of_real_scan_matches_segmentation(preprocess, data):
    result = preprocess(nib.load(data / "ixi/sub-IXI013/anat/sub-IXI013_T1w.nii.gz"))
    labels = nib.load(data / "ixi/derivatives/dlmuse/sub-IXI013/anat/sub-IXI013_dseg.nii.gz")
    mask = resample_image(result.mask, Grid.from_image(labels), np.eye(4), order=0)
    assert compute_dice(mask, labels.get_fdata()) > 0.97
    neck = crop_image(nib.as_closest_canonical(result.head), np.s_[0:90, 0:120, 0:45])
    assert not preprocess(neck).check.passed


def test_real_scan_with_largest_ventricles_passes(preprocess, data):
    assert preprocess(nib.load(data / "ixi/sub-IXI175/anat/sub-IXI175_T1w.nii.gz")).check.passed


@pytest.mark.parametrize(("name", "degrees"), [("biased", 45), ("thickslice", -45)])
def test_registration_recovers_tilt_and_shift_of_real_scan(preprocess, data, name, degrees):
    scan = nib.load(data / f"scanners/sub-{name}/anat/sub-{name}_T1w.nii.gz")
    upright = preprocess(scan, space=DEFAULT_SPACE)
    change = make_pose((degrees, 0, 0), (0, 100, 0))
    tilted = preprocess(resample_to_pose(upright.head, change), space=DEFAULT_SPACE)
    # Only a registered scan reaches the image check, and resampling blurs it.
    assert upright.check.passed == (name == "biased")
    assert tilted.check.passed or {finding.kind for finding in tilted.check.findings} == {"blur"}
    assert compute_error_mm(tilted.template_to_scan, change @ upright.template_to_scan) < 1.5
