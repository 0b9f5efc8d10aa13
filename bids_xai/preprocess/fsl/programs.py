"""Run BET and FLIRT on in-memory images through nipype.

The programs receive a reoriented copy of each image, never the user's file. It is passed by a
relative path in a temporary directory, because FSL's scripts split paths at spaces.
"""

import os
import tempfile
from collections.abc import Iterator
from contextlib import chdir, contextmanager
from pathlib import Path
from typing import Any

import numpy as np
from nibabel import Nifti1Image
from nibabel.orientations import apply_orientation, axcodes2ornt, io_orientation, ornt_transform
from nitransforms.io.fsl import FSLLinearTransform

from bids_xai.errors import BadDataError
from bids_xai.preprocess.fsl.installation import require_fsl
from bids_xai.space.grid import Grid, get_voxels
from bids_xai.space.images import read_image

# The axis order of FSL's templates: `bet -B` searches only 90 degrees from it, in voxel axes.
FSL_AXES = axcodes2ornt("LAS")


def run_bet(head: Nifti1Image, *, scratch: Path, **options: Any) -> tuple[np.ndarray, np.ndarray]:
    """Skull-strip `head` with BET.

    Args:
        head: The whole-head image.
        scratch: The parent directory for temporary files.
        **options: Inputs of nipype's BET interface.

    Returns:
        The skull-stripped intensities and the boolean mask, on the grid of `head`.
    """
    with _enter_temporary_directory(scratch):
        _write_reoriented(head, "head.nii")
        _run_interface("BET", in_file="head.nii", out_file="brain.nii", mask=True, **options)
        to_native_axes = ornt_transform(FSL_AXES, io_orientation(head.affine))
        brain, mask = (
            apply_orientation(get_voxels(read_image(Path(name))), to_native_axes)
            for name in ("brain.nii", "brain_mask.nii")
        )
    return brain, mask > 0


def run_flirt(
    moving: Nifti1Image, fixed: Nifti1Image, *, scratch: Path, **options: Any
) -> np.ndarray:
    """Register `moving` to `fixed` with FLIRT.

    Args:
        moving: The image to register.
        fixed: The reference image.
        scratch: The parent directory for temporary files.
        **options: Inputs of nipype's FLIRT interface.

    Returns:
        The 4 x 4 affine from the RAS coordinates of `fixed` to those of `moving`, in mm.
    """
    with _enter_temporary_directory(scratch):
        moving = _write_reoriented(moving, "moving.nii")
        fixed = _write_reoriented(fixed, "fixed.nii")
        files = {"out_file": "moved.nii", "out_matrix_file": "moved.mat"}
        _run_interface("FLIRT", in_file="moving.nii", reference="fixed.nii", **files, **options)
        matrix = np.loadtxt("moved.mat")
    return convert_flirt_to_world(matrix, moving, fixed)


def convert_flirt_to_world(
    matrix: np.ndarray, moving: Nifti1Image, fixed: Nifti1Image
) -> np.ndarray:
    """Convert FLIRT's scaled-voxel `matrix` to an affine from `fixed` to `moving` in RAS mm."""
    return FSLLinearTransform(matrix).to_ras(moving=moving, reference=fixed)


@contextmanager
def _enter_temporary_directory(scratch: Path) -> Iterator[None]:
    require_fsl()
    scratch.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=scratch.resolve()) as directory, chdir(directory):
        yield


def _write_reoriented(image: Nifti1Image, name: str) -> Nifti1Image:
    reoriented = Grid.from_image(image).make_image(get_voxels(image))
    reoriented = reoriented.as_reoriented(
        ornt_transform(io_orientation(reoriented.affine), FSL_AXES)
    )
    reoriented.to_filename(name)
    return reoriented


def _run_interface(interface_name: str, **inputs: Any) -> None:
    os.environ["NIPYPE_NO_ET"] = os.environ["NO_ET"] = "1"  # disable nipype's telemetry
    os.environ.setdefault("FSLOUTPUTTYPE", "NIFTI")
    from nipype.interfaces import fsl  # noqa: PLC0415 (it reads those variables)

    interface = getattr(fsl, interface_name)(output_type="NIFTI", **inputs)
    interface.terminal_output = "allatonce"
    try:
        interface.run()
    except (RuntimeError, OSError) as error:
        output_tail = " ".join(str(error).split()[-40:])
        raise BadDataError(
            f"FSL's {interface_name} failed ({output_tail}). See whether the image shows a head, "
            "or use --preprocessor builtin."
        ) from error
