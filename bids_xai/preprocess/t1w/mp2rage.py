"""Remove the background noise of an MP2RAGE uniform (UNI) image.

The image is a ratio of two inversions, so air and bone contain noise over the full intensity range,
which skull stripping misclassifies as tissue. The inversion images are not available, so the
background is detected by its local roughness.
"""

import numpy as np
from nibabel import Nifti1Image
from scipy import ndimage

from bids_xai.space.grid import Grid, get_voxels

BACKGROUND_CLEARED_MEASURE = "BackgroundCleared"
"""Key in the QC measures of a scan whose background was cleared."""
NOISY_STEP = 0.12
"""Difference between adjacent voxels, as a fraction of the range. Pure noise averages 1/3."""
MIN_NOISY_FRACTION = 0.2
SMOOTHING_MM = 6
RELATIVE_ROUGHNESS_THRESHOLD = 0.7
"""Voxels above this fraction of the noise roughness are classified as background."""


def clear_background(head: Nifti1Image) -> bool:
    """Set a noisy background of `head` to its minimum, in place; return whether there was one."""
    voxels = get_voxels(head)
    low, high = np.quantile(voxels[::4, ::4, ::4], (0.005, 0.995)).tolist()
    if compute_noisy_fraction(voxels, low, high) < MIN_NOISY_FRACTION:
        return False
    width = np.maximum(3, np.rint(SMOOTHING_MM / Grid.from_image(head).spacing_mm)).astype(int) | 1
    detail = abs(voxels - ndimage.uniform_filter(voxels, 3))
    roughness = ndimage.uniform_filter(detail, width)
    # The noise is the roughest part of the image and covers at least MIN_NOISY_FRACTION of it.
    noise_roughness = np.quantile(roughness[::2, ::2, ::2], 1 - MIN_NOISY_FRACTION)
    labels, _ = ndimage.label(roughness > RELATIVE_ROUGHNESS_THRESHOLD * noise_roughness)
    # Clear only the largest component: edges in the brain are rough but not connected to the air.
    voxels[labels == np.bincount(labels[labels > 0], minlength=2)[1:].argmax() + 1] = low
    return True


def compute_noisy_fraction(voxels: np.ndarray, low: float, high: float) -> float:
    """Return the fraction of `voxels` that fluctuates around the midpoint of `low` and `high`.

    The result is the minimum over the full image and its corners: low-resolution cortex also
    fluctuates, but the corners are mostly air.
    """
    rows = (voxels[:, ::4, ::4] - low) / (high - low or 1)
    step = ndimage.uniform_filter(abs(np.diff(rows, axis=0)), 5)
    local_mean = ndimage.uniform_filter(rows[1:], 5)
    is_noisy = (step > NOISY_STEP) & (abs(local_mean - 0.5) < 0.15)
    x, y, z = np.ix_(*(np.linspace(-1, 1, size) ** 2 for size in is_noisy.shape))
    return float(min(is_noisy.mean(), is_noisy[x + y + z > 1].mean()))
