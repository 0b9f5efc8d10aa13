"""Detect a NIfTI header whose sform contradicts its voxel sizes (pixdim) or its qform."""

import numpy as np
from nibabel import Nifti1Header

from bids_xai.core.finding import Finding
from bids_xai.core.limits import BRAIN_VOLUMES_ML, MAX_VOXEL_VOLUME_MISMATCH
from bids_xai.preprocess.t1w.artefacts.findings import ImageCheck

FIX = "convert the scan again from DICOM, or overwrite the wrong field with the correct one."


def check_header(header: Nifti1Header, affine: np.ndarray, mask_voxel_count: int) -> ImageCheck:
    """Compare the affine in use with the other geometry in the header.

    Forms that differ by a rigid transform or a shear give the same results, and pass.

    Args:
        header: The header as stored in the raw file.
        affine: The form that `read_image` chose.
        mask_voxel_count: The size of the brain mask. A pixdim that would give it an impossible
            volume is ignored, because the affine is then evidently the correct one.

    Returns:
        The measure `VoxelVolumeMismatch`, and at most one finding.
    """
    determinant = float(np.linalg.det(affine[:3, :3]))
    pixdim_volume_mm3 = float(np.prod(header["pixdim"][1:4]))
    pixdim_brain_ml = mask_voxel_count * pixdim_volume_mm3 / 1000
    is_plausible = BRAIN_VOLUMES_ML[0] <= pixdim_brain_ml <= BRAIN_VOLUMES_ML[1]
    mismatch = abs(abs(determinant) / pixdim_volume_mm3 - 1) if is_plausible else 0.0
    measures = {"VoxelVolumeMismatch": round(mismatch, 4)}
    # The qform's determinant has the sign of qfac, which is stored in pixdim[0].
    is_mirrored = header["qform_code"] > 0 and determinant * header["pixdim"][0] < 0
    if mismatch > MAX_VOXEL_VOLUME_MISMATCH:
        reason = (
            f"The header contradicts itself: a voxel has {abs(determinant):.3g} mm³ by the sform "
            f"and {pixdim_volume_mm3:.3g} mm³ by pixdim, so volumes may be {mismatch:.0%} off "
            f"(limit {MAX_VOXEL_VOLUME_MISMATCH:.0%}): {FIX}"
        )
    elif is_mirrored:
        reason = (
            "The header contradicts itself: the sform and the qform are mirror images, so left "
            f"and right are unknown: {FIX}"
        )
    else:
        return ImageCheck(measures, ())
    return ImageCheck(measures, (Finding("header", reason),))
