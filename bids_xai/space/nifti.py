"""Reading and writing of derivative images. ISA-L's gzip is several times faster than zlib's."""

from pathlib import Path

import numpy as np
from isal import igzip
from isal.igzip_lib import IsalError
from nibabel import Nifti1Image

from bids_xai.errors import BadDataError
from bids_xai.files import get_sidecar_path, write_atomically, write_json


def write_image(path: Path, image: Nifti1Image, metadata: object) -> Path:
    """Write `image` to `path`, with a sidecar unless `metadata` is None, and return `path`."""
    # Some viewers use the qform and others the sform, so set both to the same affine.
    image.set_qform(image.affine, code="aligned")
    image.set_sform(image.affine, code="aligned")
    image.header.set_xyzt_units("mm", "sec")
    with write_atomically(path) as temporary_path:
        temporary_path.write_bytes(igzip.compress(image.to_bytes(), compresslevel=1, mtime=0))
    if metadata is not None:
        write_json(get_sidecar_path(path), metadata)
    return path


def read_derivative(path: Path) -> Nifti1Image:
    """Read the image that `write_image` wrote to `path`, or raise `BadDataError`."""
    try:
        return Nifti1Image.from_bytes(igzip.decompress(path.read_bytes()))
    except (OSError, EOFError, IsalError) as error:  # type: ignore[misc]
        raise BadDataError(
            f"{path}: missing or damaged ({error}). Delete it and run again, or copy it anew."
        ) from error


def to_channels_first(image: Nifti1Image) -> np.ndarray:
    """Return the voxels of `image` in the networks' layout: (C, X, Y, Z), float32."""
    voxels = np.asarray(image.dataobj, dtype=np.float32)
    return np.array(np.moveaxis(voxels.reshape(*voxels.shape[:3], -1, order="F"), 3, 0), order="C")
