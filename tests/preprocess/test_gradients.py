import itertools

import numpy as np
import pytest
from nibabel.affines import from_matvec
from scipy.spatial.transform import Rotation

from bids_xai.errors import BadDataError
from bids_xai.preprocess.dwi.gradients import OnlyB0Error, build_acquired_table, read_gradients

LAS = np.diag([-2.0, 2, 3, 1])
BVALS = np.array([0, 1000, 1000, 1000, 2000])
BVECS = np.array([[0, 0, 0], [1, 0, 0], [0.6, 0.8, 0], [0, 0.6, -0.8], [0.48, 0.6, 0.64]])


@pytest.fixture
def read_table(tmp_path):
    def write_and_read(bvals=BVALS, rows=BVECS.T, *, affine=LAS, volume_count=None):
        np.savetxt(tmp_path / "dwi.bval", np.atleast_2d(bvals))
        np.savetxt(tmp_path / "dwi.bvec", rows)
        files = tmp_path / "dwi.bval", tmp_path / "dwi.bvec"
        return read_gradients(*files, volume_count=volume_count or len(bvals), affine=affine)

    return write_and_read


@pytest.mark.parametrize("affine", [LAS, np.diag([2.0, 2, 3, 1])])
def test_first_axis_points_left_in_either_handedness(read_table, affine):
    np.testing.assert_allclose(read_table(affine=affine).directions, BVECS * [-1, 1, 1])


def test_table_is_invariant_to_axis_order(read_table):
    tilt = from_matvec(Rotation.from_euler("xz", [20, 8], degrees=True).as_matrix())
    expected = build_acquired_table(read_table(affine=tilt @ LAS), tilt @ LAS)
    np.testing.assert_allclose(expected["bvecs"], BVECS * [-1, 1, 1], atol=1e-6)
    for order in itertools.permutations(range(3)):
        for signs in itertools.product([-1, 1], repeat=3):
            permutation = np.eye(3)[:, order] * signs
            affine = tilt @ LAS @ from_matvec(permutation)
            stored = BVECS @ permutation * [-np.sign(np.linalg.det(affine)), 1, 1]
            table = build_acquired_table(read_table(rows=stored.T, affine=affine), affine)
            for key, value in expected.items():
                np.testing.assert_allclose(table[key], value, atol=1e-5)


@pytest.mark.parametrize("volumes", [3, 5])
def test_transposed_vectors_are_read(read_table, volumes):
    for rows in (BVECS[:volumes], BVECS[:volumes].T):
        np.testing.assert_allclose(
            read_table(BVALS[:volumes], rows).directions, BVECS[:volumes] * [-1, 1, 1]
        )


def test_low_b_values_and_zero_vectors_are_unweighted(read_table):
    vectors = np.array([[1, 0, 0], [1, 0, 0], [np.nan] * 3, [0, 0, 0], [0, 1, 0]])
    gradients = read_table([1000, 5, 10, 1000, 1000], vectors.T)
    assert gradients.weighted.tolist() == [True, False, False, False, True]
    assert gradients.ambiguous.tolist() == [False, False, False, True, False]
    assert build_acquired_table(gradients, LAS)["bvals"] == [0, 1000, 1000]
    assert np.isfinite(gradients.directions).all()


def test_length_mismatch_error_reports_both_counts(read_table):
    with pytest.raises(BadDataError, match=r"dwi\.bvec has 4 vectors, but the image has 5"):
        read_table(rows=BVECS[:4].T)
    with pytest.raises(BadDataError, match=r"dwi\.bval has 5 b-values, but the image has 7"):
        read_table(volume_count=7)


@pytest.mark.parametrize("bvals", [[0], [0, 5], [0, 1000]])
def test_series_without_weighting_raises_only_b0_error(read_table, bvals):
    with pytest.raises(OnlyB0Error):
        read_table(bvals, np.zeros((3, len(bvals))))


def test_vectors_that_encode_b_values_are_rejected(read_table):
    with pytest.raises(BadDataError, match=r"lengths from 0\.70 to 1\.00"):
        read_table(rows=BVECS.T * [1, 1, 0.7, 1, 1])


@pytest.mark.parametrize("text", ["", "x y z", "1 0\n0 1", "1 0 0", "1 0 0 0 0\n0 1\n0"])
@pytest.mark.parametrize("name", ["dwi.bval", "dwi.bvec"])
def test_malformed_file_error_names_file(read_table, tmp_path, name, text):
    read_table()
    (tmp_path / name).write_text(text)
    with pytest.raises(BadDataError, match=name):
        read_gradients(tmp_path / "dwi.bval", tmp_path / "dwi.bvec", volume_count=5, affine=LAS)


def test_broken_symlink_error_suggests_datalad_get(tmp_path):
    (tmp_path / "dwi.bval").symlink_to(tmp_path / "annex")
    with pytest.raises(BadDataError, match="datalad get"):
        read_gradients(tmp_path / "dwi.bval", tmp_path / "dwi.bvec", volume_count=5, affine=LAS)
