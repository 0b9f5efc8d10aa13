"""Reading of raw images, with validation of orientation, size and file integrity."""

import math
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import cast

import nibabel as nib
import numpy as np
from isal import igzip, isal_zlib
from nibabel import Nifti1Header, Nifti1Image
from nibabel.affines import voxel_sizes
from nibabel.arrayproxy import ArrayProxy
from nibabel.filebasedimages import ImageFileError
from nibabel.spatialimages import HeaderDataError
from nibabel.volumeutils import array_from_file

from bids_xai.errors import BadDataError
from bids_xai.space.grid import Grid

MAX_VOLUME_VOXELS = 512**3
MAX_SERIES_VOXELS = 1024**3
MIN_SIDE_VOXELS = 8
VOXEL_SIZES_MM = (0.1, 12.0)
# isal's stubs declare its error as an instance.
READ_ERRORS: tuple[type[Exception], ...] = (
    OSError,
    EOFError,
    ValueError,
    OverflowError,
    zlib.error,
    cast(type[Exception], isal_zlib.error),
    ImageFileError,
    HeaderDataError,
)


def read_image(path: Path, *, series: bool = False) -> Nifti1Image:
    """Read the volume at `path`, or with `series` a 4D image, as finite float32 in stored order.

    The header is validated before any voxel is read. An invalid file raises `BadDataError`.
    """
    with _translate_read_errors(path):
        stored_image = nib.load(path)
        if not isinstance(stored_image, Nifti1Image):
            raise ImageFileError("it is not a NIfTI volume")
        shape = _validate_shape(stored_image.shape, path, series=series)
        grid = Grid(shape[:3], _select_affine(stored_image.header, path))
        return grid.make_image(_read_voxels(stored_image, path).reshape(shape, order="F"))


def read_header(path: Path) -> Nifti1Header:
    """Return the stored header of the NIfTI file at `path`, which `read_image` does not keep."""
    with _translate_read_errors(path):
        return cast(Nifti1Header, nib.load(path).header)


@contextmanager
def _translate_read_errors(path: Path) -> Iterator[None]:
    try:
        yield
    except BadDataError:
        raise
    except READ_ERRORS as error:
        cause = " ".join(str(error).split())
        raise BadDataError(
            f"{path} is truncated, damaged or unreadable ({cause}). Copy or convert it again."
        ) from error


def _validate_shape(stored_shape: tuple[int, ...], path: Path, *, series: bool) -> tuple[int, ...]:
    shape_text = " x ".join(map(str, stored_shape))
    if len(stored_shape) < 3 or min(stored_shape[:3]) < MIN_SIDE_VOXELS or min(stored_shape) < 1:
        raise BadDataError(
            f"{path} has {shape_text} voxels, and a head needs at least {MIN_SIDE_VOXELS} "
            "along each of three axes. Leave out localisers and single slices."
        )
    volume_voxels = math.prod(stored_shape[:3])
    volume_count = math.prod(stored_shape[3:])
    if volume_voxels > MAX_VOLUME_VOXELS or volume_voxels * volume_count > MAX_SERIES_VOXELS:
        raise BadDataError(
            f"{path} claims {shape_text} voxels; the limits are {MAX_VOLUME_VOXELS:,} a volume and "
            f"{MAX_SERIES_VOXELS:,} a series. Fix the header, or downsample the image."
        )
    if series:
        return (*stored_shape[:3], volume_count)
    if volume_count > 1:
        raise BadDataError(
            f"{path} is 4D ({shape_text}), and one 3D volume is needed. Give each echo or repeat "
            "a file of its own, or combine them."
        )
    return stored_shape[:3]


def _select_affine(header: Nifti1Header, path: Path) -> np.ndarray:
    """Return the sform of `header` if it is set and valid, otherwise the qform."""
    if not header["sform_code"] and not header["qform_code"]:
        raise BadDataError(
            f"{path} sets neither sform nor qform, so left and right are unknown. Convert it "
            "again from DICOM, for instance with dcm2niix."
        )
    for form, get_form in (("sform", header.get_sform), ("qform", header.get_qform)):
        if header[f"{form}_code"] and _is_valid_affine(affine := get_form()):
            return affine
    raise BadDataError(
        f"{path} has no valid sform or qform: one must be finite, with three distinct axes and "
        f"voxels of {VOXEL_SIZES_MM[0]:g} to {VOXEL_SIZES_MM[1]:g} mm. Fix the header, or "
        "convert it again from DICOM."
    )


def _is_valid_affine(affine: np.ndarray) -> bool:
    if not np.isfinite(affine).all():
        return False
    sizes_mm = voxel_sizes(affine)
    in_range = VOXEL_SIZES_MM[0] <= sizes_mm.min() and sizes_mm.max() <= VOXEL_SIZES_MM[1]
    return bool(in_range and abs(np.linalg.det(affine[:3, :3] / sizes_mm)) > 0.5)


def _read_voxels(stored_image: Nifti1Image, path: Path) -> np.ndarray:
    proxy = cast(ArrayProxy, stored_image.dataobj)
    if proxy.dtype.kind not in "iuf":
        raise BadDataError(
            f"{path} holds {stored_image.header.get_value_label('datatype')} voxels. Convert it "
            "to a magnitude image of real numbers."
        )
    voxels = np.empty(proxy.shape, np.float32, order="F")
    volumes = voxels.reshape((*proxy.shape[:3], -1), order="F")
    opener = igzip.open if path.suffix == ".gz" else open
    with opener(path, "rb") as stream, np.errstate(over="ignore", invalid="ignore"):
        for index in range(volumes.shape[3]):
            volume = volumes[..., index]
            offset = proxy.offset + index * volume.size * proxy.dtype.itemsize
            volume[:] = array_from_file(volume.shape, proxy.dtype, stream, offset, mmap=False)
            volume *= proxy.slope
            volume += proxy.inter
            volume[~np.isfinite(volume)] = 0
        stream.read(1)  # gzip verifies its checksum only at the end of the stream
    return voxels
