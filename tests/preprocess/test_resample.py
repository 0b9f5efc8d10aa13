import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from nibabel.affines import apply_affine, from_matvec
from scipy import ndimage
from scipy.spatial.transform import Rotation

from bids_xai.errors import BadDataError
from bids_xai.space import resample
from bids_xai.space.grid import Grid
from bids_xai.space.resample import NearestSampler, downsample_image, resample_image
from bids_xai.space.transforms import Affine


def make_random_affine(rng):
    rotation = Rotation.from_rotvec(rng.normal(size=3)).as_matrix()
    scales = rng.uniform(0.7, 1.5, 3) * rng.choice([-1, 1], 3)
    return from_matvec(rotation * scales, rng.normal(0, 2, 3))


def make_random_grid(rng, shape):
    return Grid(shape, make_random_affine(rng) @ from_matvec(np.eye(3), np.divide(shape, -2)))


@settings(max_examples=25, deadline=None, derandomize=True, database=None)
@given(seed=st.integers(0, 2**32), order=st.sampled_from([0, 1]))
def test_resample_matches_scipy_inside_and_is_zero_outside(seed, order):
    rng = np.random.default_rng(seed)
    source = make_random_grid(rng, (11, 14, 9))
    grid = make_random_grid(rng, (20, 17, 23))
    voxels = rng.uniform(1, 2, source.shape)
    world = make_random_affine(rng)
    indices = np.moveaxis(np.indices(grid.shape), 0, -1)
    coordinates = apply_affine(np.linalg.inv(source.affine) @ world @ grid.affine, indices)
    expected = ndimage.map_coordinates(
        voxels, np.moveaxis(coordinates, -1, 0), order=order, mode="nearest"
    )
    expected *= ((coordinates > -0.5) & (coordinates < np.subtract(source.shape, 0.5))).all(-1)
    no_tie = (np.abs(coordinates % 1 - 0.5) > 1e-4).all(-1)
    result = resample_image(source.make_image(voxels), grid, world, order=order)
    np.testing.assert_allclose(result[no_tie], expected[no_tie], atol=1e-4)


def test_resample_preserves_labels_and_channels_across_chunks():
    grid = Grid((70, 60, 50), np.diag([2.0, 1, 3, 1]))
    labels = np.random.default_rng(0).integers(0, 3000, (*grid.shape, 2), np.int16)
    result = resample_image(grid.make_image(labels), grid, np.eye(4), order=0)
    assert result.dtype == np.int16
    np.testing.assert_array_equal(result, labels)


def test_resample_outside_field_of_view_returns_zeros():
    grid = Grid((8, 8, 8), np.eye(4))
    far = from_matvec(np.eye(3), [0, 500, 0])
    assert not resample_image(grid.make_image(np.ones(grid.shape)), grid, far, order=1).any()


def test_downsampling_preserves_world_coordinates():
    def make_ramp(grid):
        return apply_affine(grid.affine, np.moveaxis(np.indices(grid.shape), 0, -1)) @ [1, 2, 3]

    grid = Grid((17, 12, 9), from_matvec(np.diag([0.5, -1, 4]), [3, 4, 5]))
    downsampled = downsample_image(grid.make_image(make_ramp(grid)), 2)
    assert downsampled.shape == (4, 6, 9)
    np.testing.assert_allclose(
        downsampled.dataobj, make_ramp(Grid.from_image(downsampled)), atol=1e-4
    )


def test_itk_file_stores_affine_in_lps(tmp_path):
    matrix = make_random_affine(np.random.default_rng(1))
    path = tmp_path / "xfm.txt"
    Affine(matrix).write(path)
    np.testing.assert_allclose(Affine.read(path).template_to_scan, matrix, atol=1e-5)
    written = np.array(path.read_text().splitlines()[3].split()[1:], float)
    np.testing.assert_allclose(written[9:], matrix[:3, 3] * [-1, -1, 1], atol=1e-5)


def test_corrupt_transform_error_names_file(tmp_path):
    (tmp_path / "xfm.txt").write_text("Parameters: 1 2")
    with pytest.raises(BadDataError, match=r"xfm\.txt"):
        Affine.read(tmp_path / "xfm.txt")


@pytest.mark.parametrize("dtype", [np.float32, bool])
@pytest.mark.parametrize("max_index", [2**24, 100])
def test_nearest_sampler_matches_resample_image(dtype, max_index, monkeypatch):
    monkeypatch.setattr(resample, "MAX_FLOAT32_INTEGER", max_index)
    rng = np.random.default_rng(0)
    source = make_random_grid(rng, (11, 14, 9))
    grid = make_random_grid(rng, (20, 17, 23))
    matrix = make_random_affine(rng)
    voxels = rng.integers(-2, 3, source.shape).astype(dtype)
    expected = resample_image(source.make_image(voxels), grid, matrix, order=0)
    actual = np.asarray(NearestSampler(source, grid, matrix).resample_voxels(voxels).dataobj)
    assert expected.any() and actual.dtype == expected.dtype
    assert np.array_equal(actual, expected)
