import json
from dataclasses import replace

import nibabel as nib
import numpy as np
import pytest
from nibabel.affines import apply_affine, from_matvec
from pipelines import collect_pipeline_results
from scipy import ndimage
from scipy.spatial.transform import Rotation

from bids_xai.core.input_spec import InputSpec, Preprocessing
from bids_xai.errors import BadDataError
from bids_xai.preprocess.dwi.gradients import OnlyB0Error
from bids_xai.preprocess.dwi.pipeline import DwiPipeline, correct_motion
from bids_xai.preprocess.dwi.protocol import check_protocol
from bids_xai.preprocess.dwi.reading import read_series
from bids_xai.preprocess.fsl.installation import is_fsl_available
from bids_xai.simulate.dwi import AFFINE, DwiSimulator
from bids_xai.simulate.participants import sample_participants
from bids_xai.simulate.scanner import sample_pose
from bids_xai.space.resample import resample_image
from bids_xai.space.template_cache import EMBEDDED_SPACE
from bids_xai.space.templates import make_network_grid

DEFAULT = Preprocessing("dwi", "builtin", EMBEDDED_SPACE)
PATIENT = replace(sample_participants(2, seed=0)[0], severity=1.0)


@pytest.fixture(scope="module")
def simulator():
    return DwiSimulator()


@pytest.fixture(scope="module")
def voxels(simulator):
    return simulator.simulate_scan(PATIENT).get_fdata(dtype=np.float32)


@pytest.fixture(scope="module")
def write_series(simulator, voxels, tmp_path_factory):
    def write_files(voxels=voxels, affine=AFFINE, bvals=simulator.bvals, bvecs=simulator.bvecs):
        directory = tmp_path_factory.mktemp("series")
        nib.Nifti1Image(voxels, affine).to_filename(directory / "dwi.nii")
        np.savetxt(directory / "dwi.bval", [bvals])
        np.savetxt(directory / "dwi.bvec", np.transpose(bvecs))
        return [directory / f"dwi.{extension}" for extension in ("nii", "bval", "bvec")]

    return write_files


@pytest.fixture(scope="module")
def baseline(write_series):
    return run_pipeline(write_series())


def run_pipeline(files, scratch=None, field_of_view="brain", **overrides):
    pipeline = DwiPipeline(files, replace(DEFAULT, **overrides), device="cpu", scratch=scratch)
    return collect_pipeline_results(pipeline, InputSpec(field_of_view, 4.0))


def get_real_series_paths(data, name):
    stem = data / f"scanners/sub-{name}/dwi/sub-{name}_dwi"
    return [stem.with_suffix(extension) for extension in (".nii.gz", ".bval", ".bvec")]


def transform_volume(volume, pose, affine):
    matrix = np.linalg.inv(pose @ affine) @ affine
    return ndimage.affine_transform(volume, matrix, order=1, mode="nearest")


def compute_errors_mm(actual, expected, b0, affine):
    """Return the displacement error of each volume, averaged over the bright voxels of `b0`."""
    points = apply_affine(affine, np.argwhere(b0 > 2 * b0.mean())[::10])
    offsets = np.c_[points, np.ones(len(points))] @ (actual - expected).mT
    return np.linalg.norm(offsets, axis=-1).mean(axis=-1)


def estimate_series_motion(series, preprocessor="builtin", scratch=None):
    return correct_motion(series, preprocessor, device="cpu", scratch=scratch).motion


def test_input_is_aligned_masked_and_scaled(baseline, simulator):
    image = baseline.image.get_fdata()
    assert baseline.check.passed
    assert image.shape == (*make_network_grid("brain", 4).shape, 13)
    assert image[..., 0][image[..., 0] > 0].mean() == pytest.approx(1, abs=1e-3)
    assert not image[0, 0, 0].any()
    assert len(baseline.motion) == 14
    json.dumps(vars(baseline.channels), allow_nan=False)
    lesion = (
        resample_image(
            simulator.ground_truth_mask, make_network_grid("brain", 4), np.eye(4), order=0
        )
        > 0
    )
    mirrored = np.roll(lesion[::-1], 1, axis=0)
    assert image[lesion][:, 1:].mean() < 0.5 * image[mirrored][:, 1:].mean()


def test_input_is_invariant_to_axis_order(baseline, simulator, voxels, write_series):
    # From LAS to ASR, which is right-handed, so that the table's first axis is reversed.
    image = nib.Nifti1Image(voxels, AFFINE).as_reoriented([[2, -1], [0, 1], [1, 1]])
    bvecs = simulator.bvecs[:, [1, 2, 0]] * [-1, 1, -1]
    result = run_pipeline(
        write_series(image.get_fdata(dtype=np.float32), image.affine, bvecs=bvecs)
    )
    assert result.mask.shape == image.shape[:3]
    assert abs(result.image.get_fdata() - baseline.image.get_fdata()).mean() < 0.005
    for key in ("acquired_gradients", "rotated_gradients"):
        np.testing.assert_allclose(
            vars(result.channels)[key]["bvecs"], vars(baseline.channels)[key]["bvecs"], atol=0.01
        )


def test_gradient_vectors_rotate_with_head(baseline, voxels, write_series):
    rotation = Rotation.from_euler("z", 8, degrees=True).as_matrix()
    rotated = voxels.copy()
    rotated[..., 3] = transform_volume(voxels[..., 3], from_matvec(rotation), AFFINE)
    tilt = from_matvec(Rotation.from_euler("x", 25, degrees=True).as_matrix(), [50, 0, -80])
    result = run_pipeline(write_series(rotated, tilt @ AFFINE))
    before, after = (
        np.array(output.channels.rotated_gradients["bvecs"]) for output in (baseline, result)
    )
    # Relative to the head, the gradient rotates in the opposite direction.
    before[3] = rotation.T @ before[3]
    np.testing.assert_allclose(after, before, atol=0.025)
    assert result.motion.iloc[3]["displacement_mm"] > 5
    tables = (output.channels.acquired_gradients for output in (result, baseline))
    assert check_protocol(*tables, name="tilted") == "identical"


def test_native_grid_without_motion_correction_preserves_values(voxels, write_series):
    result = run_pipeline(write_series(), field_of_view="native", correct_motion=False)
    assert nib.aff2axcodes(result.image.affine) == ("R", "A", "S")
    inside = result.mask.get_fdata() > 0
    channels = result.image.get_fdata()[::-1][inside]
    b0 = voxels[inside][:, [0, 7]].mean(axis=1)
    expected = np.c_[b0, np.delete(voxels[inside], [0, 7], axis=1)] / b0.mean()
    np.testing.assert_allclose(channels, expected, atol=1e-3)
    assert not result.motion.displacement_mm.any()


def test_preprocessor_none_accepts_stripped_series_in_template_space(baseline, write_series):
    voxels = baseline.image.get_fdata(dtype=np.float32)
    table = baseline.channels.rotated_gradients
    result = run_pipeline(write_series(voxels, baseline.image.affine, **table), preprocessor="none")
    assert result.check.passed
    np.testing.assert_allclose(result.image.get_fdata(), voxels, atol=1e-3)


def test_interleaved_b0_volumes_are_used_and_derived_map_is_excluded(
    baseline, simulator, voxels, write_series
):
    order = [1, 2, 0, *range(3, 14)]
    trace = voxels[..., simulator.bvals > 0].mean(axis=-1, keepdims=True)
    bvals = np.r_[simulator.bvals[order], 1000]
    bvals[[2, 7]] = 5, 1000  # the second has a zero vector, as has the trace map
    bvecs = np.r_[simulator.bvecs[order], [[0, 0, 0]]]
    result = run_pipeline(
        write_series(np.concatenate([voxels[..., order], trace], -1), AFFINE, bvals, bvecs)
    )
    assert result.channels.b0_volumes == [2, 7]
    assert result.channels.unused_volumes == [14]
    np.testing.assert_allclose(result.image.get_fdata(), baseline.image.get_fdata(), atol=1e-3)


def test_series_requires_b0_and_weighted_volumes(voxels, write_series):
    with pytest.raises(OnlyB0Error):
        run_pipeline(write_series(voxels[..., 0], bvals=[0], bvecs=[[0, 0, 0]]))
    with pytest.raises(BadDataError, match="a b=0 volume is needed"):
        run_pipeline(write_series(voxels[..., 1:4], bvals=[1000] * 3, bvecs=np.eye(3)))


@pytest.mark.parametrize("kind", ["empty", "noise", "ball", "unweighted", "shifted table"])
def test_invalid_series_fails_qc(simulator, voxels, write_series, kind):
    noise = np.random.default_rng(0).random(voxels.shape, np.float32)
    ball = np.linalg.norm(np.indices(voxels.shape[:3]).T - 22, axis=-1).T < 17
    invalid_series = {
        "empty": 0 * noise,
        "noise": noise,
        "ball": noise + 20 * np.float32(ball[..., None] * np.exp(-simulator.bvals / 1000)),
        "unweighted": voxels[..., :1] + noise,
        "shifted table": np.roll(voxels, 1, axis=-1),
    }
    result = run_pipeline(write_series(invalid_series[kind]))
    assert not result.check.passed
    assert np.isfinite(result.image.get_fdata()).all()
    json.dumps(
        [vars(result.channels), result.motion.to_dict(), result.check.measures], allow_nan=False
    )


def test_simulated_motion_is_recovered_in_every_shell(simulator, write_series, monkeypatch):
    """The true poses are known, so spurious motion between shells would be detected."""
    poses = [np.eye(4)]
    rng = np.random.default_rng(0)

    def draw_next_pose(*_, **__):
        step = sample_pose(rng, degrees=1, shift_mm=1)
        poses.append(poses[-1] @ step)
        return step

    bvals = simulator.bvals * np.r_[[1] * 8, [2.5] * 5, 0.5]
    monkeypatch.setattr("bids_xai.simulate.dwi.sample_pose", draw_next_pose)
    monkeypatch.setattr(simulator, "bvals", bvals)
    series = read_series(*write_series(simulator.simulate_scan(PATIENT).get_fdata(), bvals=bvals))
    expected = np.linalg.inv(poses[1:-1]) @ poses[1]
    motion = estimate_series_motion(series)
    assert (
        compute_errors_mm(motion, expected, series.volumes[0], AFFINE).max() < 1
    )  # a quarter voxel
    assert abs(np.linalg.det(motion) ** (1 / 3) - 1).max() < 0.01


def test_motion_and_eddy_currents_added_to_real_series_are_recovered(data):
    series = read_series(*get_real_series_paths(data, "dir32"))
    series = replace(
        series,
        volumes=series.volumes[:9],
        gradients=replace(
            series.gradients, **{name: array[:9] for name, array in vars(series.gradients).items()}
        ),
        unweighted=series.unweighted[:9],
    )
    rng = np.random.default_rng(0)
    affine = series.grid.affine
    added = np.array([np.eye(4), *(sample_pose(rng, degrees=2, shift_mm=2) for _ in range(8))])
    added[2, 1, :3] += 0.02, -0.02, 0.01
    moved = np.stack(
        [transform_volume(*pair, affine) for pair in zip(series.volumes, added, strict=True)]
    )
    before = estimate_series_motion(series)
    after = estimate_series_motion(replace(series, volumes=moved))
    assert compute_errors_mm(after, added @ before, series.volumes[0], affine).max() < 0.5


@pytest.mark.parametrize("name", ["biased", "coarse", "oblique"])
def test_real_series_passes_qc(data, name):
    result = run_pipeline(get_real_series_paths(data, name))
    assert result.check.passed, result.check.reason
    assert 1100 < result.check.measures["BrainVolumeMl"] < 1600
    # The first weighted volume follows b=0 within seconds, too soon for much true motion.
    assert result.motion.iloc[len(result.channels.b0_volumes)]["displacement_mm"] < 1.5


@pytest.mark.skipif(not is_fsl_available(), reason="needs FSL")
def test_fsl_matches_builtin(baseline, simulator, voxels, write_series, tmp_path):
    first_volumes = voxels[..., :4].copy()
    first_volumes[..., 2] = transform_volume(
        first_volumes[..., 2], from_matvec(np.eye(3), [0, 4, 0]), AFFINE
    )
    files = write_series(first_volumes, AFFINE, simulator.bvals[:4], simulator.bvecs[:4])
    result = run_pipeline(files, tmp_path, preprocessor="fsl")
    assert result.check.passed, result.check.reason
    assert result.motion.iloc[2]["trans_y_mm"] == pytest.approx(4, abs=1)
    transforms = (np.linalg.inv(output.template_to_scan) for output in (result, baseline))
    assert compute_errors_mm(*transforms, voxels[..., 0], AFFINE) < 3
