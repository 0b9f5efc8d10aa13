import gzip

import nibabel as nib
import numpy as np
import pytest

from bids_xai.errors import BadDataError
from bids_xai.space.images import read_image

VOXELS = np.random.default_rng(0).uniform(0, 100, (20, 21, 22)).astype(np.float32)
SFORM = np.array([[0, 0, 2, -9], [-1, 0, 0, 7], [0, 1.5, 0, 3], [0, 0, 0, 1]])
QFORM = np.diag([-1, 1.5, 2, 1])


@pytest.fixture
def path(tmp_path):
    return tmp_path / "sub-01_T1w.nii.gz"


def write_nifti(path, voxels=VOXELS, **fields):
    """Write a file with different sform and qform, then overwrite `fields` without validation."""
    image = nib.Nifti1Image(voxels, SFORM)
    image.set_qform(QFORM, code=1, update_affine=False)
    content = image.to_bytes()
    header = nib.Nifti1Header(content[:348])
    for name, value in fields.items():
        header[name] = value
    path.write_bytes(gzip.compress(header.binaryblock + content[348:]))
    return path


def get_read_error(path, **options):
    with pytest.raises(BadDataError, match="sub-01_T1w") as error_info:
        read_image(path, **options)
    return str(error_info.value)


@pytest.mark.parametrize("kind", [nib.Nifti1Image, nib.Nifti2Image])
@pytest.mark.parametrize("dtype", ["u1", ">i2", "f8"])
@pytest.mark.parametrize("name", ["a.nii", "a.nii.gz"])
def test_scaled_voxels_match_nibabel(tmp_path, kind, dtype, name):
    header = kind.header_class(endianness=">" if ">" in dtype else "<")
    kind(VOXELS - 30, SFORM, header, dtype=dtype).to_filename(tmp_path / name)
    image = read_image(tmp_path / name)
    assert image.dataobj.dtype == np.float32
    np.testing.assert_allclose(image.dataobj, nib.load(tmp_path / name).get_fdata(), atol=1e-4)


def test_singleton_fourth_axis_is_dropped(path):
    np.testing.assert_array_equal(read_image(write_nifti(path, VOXELS[..., None])).dataobj, VOXELS)


def test_4d_is_read_only_as_a_series(path):
    series = np.stack([VOXELS, 2 * VOXELS], -1)
    assert "4D (20 x 21 x 22 x 2)" in get_read_error(write_nifti(path, series))
    np.testing.assert_array_equal(read_image(path, series=True).dataobj, series)


def test_non_finite_voxels_become_zero(path):
    voxels = VOXELS.copy()
    voxels[0, 0, :3] = np.nan, np.inf, -np.inf
    assert list(read_image(write_nifti(path, voxels)).dataobj[0, 0, :4]) == [
        0,
        0,
        0,
        VOXELS[0, 0, 3],
    ]


@pytest.mark.parametrize(
    ("fields", "expected"),
    [
        ({}, SFORM),
        ({"qform_code": 0}, SFORM),
        ({"quatern_b": 5}, SFORM),
        ({"sform_code": 0}, QFORM),
        ({"srow_x": 0}, QFORM),
        ({"srow_x": np.nan}, QFORM),
        ({"srow_x": SFORM[1]}, QFORM),
    ],
)
def test_valid_sform_takes_precedence_over_qform(path, fields, expected):
    np.testing.assert_allclose(read_image(write_nifti(path, **fields)).affine, expected, atol=1e-6)


@pytest.mark.parametrize(
    ("fields", "expected_message"),
    [
        ({"sform_code": 0, "qform_code": 0}, "left and right are unknown"),
        ({"srow_x": 0, "qform_code": 0}, "no valid sform or qform"),
        ({"srow_x": SFORM[0] / 1000, "qform_code": 0}, "0.1 to 12 mm"),
        ({"dim": [3, 30000, 30000, 30000, 1, 1, 1, 1]}, "claims 30000 x 30000 x 30000"),
        ({"dim": [3, 500, 500, 500, 1, 1, 1, 1]}, "truncated"),
        ({"dim": [3, 20, 21, 1, 1, 1, 1, 1]}, "single slices"),
        ({"datatype": 32, "bitpix": 64}, "complex64"),
    ],
)
def test_invalid_header_is_rejected(path, fields, expected_message):
    assert expected_message in get_read_error(write_nifti(path, **fields))


def test_oversized_series_is_rejected(path):
    assert "claims" in get_read_error(
        write_nifti(path, dim=[4, 200, 200, 200, 9000, 1, 1, 1]), series=True
    )


@pytest.mark.parametrize("byte_count", [0, 10, 200, 20_000, -4])
def test_truncated_file_is_rejected(path, byte_count):
    path.write_bytes(write_nifti(path).read_bytes()[:byte_count])
    assert "truncated" in get_read_error(path)


def test_file_with_flipped_bit_is_rejected(path):
    content = bytearray(write_nifti(path).read_bytes())
    content[20_000] ^= 1
    path.write_bytes(content)
    assert "damaged" in get_read_error(path)
