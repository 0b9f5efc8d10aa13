"""Estimate noise as the median absolute deviation of the finest wavelet band inside the brain.

The background is not used, because parallel imaging, filtering and defacing alter it.
"""

import numpy as np
from nibabel import Nifti1Image

from bids_xai.core.finding import Finding
from bids_xai.core.limits import MAX_NOISE
from bids_xai.preprocess.t1w.artefacts.findings import ImageCheck
from bids_xai.preprocess.t1w.artefacts.tissue import compute_percentile
from bids_xai.space.grid import Grid, get_voxels

REFERENCE_VOXEL_MM3 = 8
MEDIAN_OF_ABSOLUTE_NORMAL = 0.6745


def check_noise(head: Nifti1Image, interior: np.ndarray) -> ImageCheck:
    """Estimate the noise standard deviation in `interior` at 2 mm, relative to white matter."""
    voxels = get_voxels(head)
    diagonal = np.diff(np.diff(np.diff(voxels, axis=0), axis=1), axis=2)[interior[1:, 1:, 1:]]
    deviation = compute_percentile(np.abs(diagonal), 50) / np.sqrt(8) / MEDIAN_OF_ABSOLUTE_NORMAL
    deviation *= np.sqrt(Grid.from_image(head).voxel_volume_mm3 / REFERENCE_VOXEL_MM3)
    noise = float(deviation / (compute_percentile(voxels[interior], 80) or 1))
    reason = (
        f"The image is too noisy (noise is {noise:.1%} of the white matter signal at 2 mm, limit "
        f"{MAX_NOISE:.0%}): use another run or repeat the scan."
    )
    return ImageCheck({"Noise": noise}, (Finding("noise", reason),) if noise > MAX_NOISE else ())
