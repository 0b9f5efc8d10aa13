"""Resample a scan to template space, remove its shading and scale white matter to 1."""

from dataclasses import dataclass

import numpy as np
from nibabel import Nifti1Image
from scipy import ndimage

from bids_xai.preprocess.t1w.artefacts.priors import GRID, VOXEL_MM, Priors
from bids_xai.preprocess.t1w.artefacts.shading import estimate_white_matter_levels
from bids_xai.space.grid import Grid
from bids_xai.space.resample import resample_image

SMOOTHING_MM = 1.2
MIN_CONTRAST = 0.05


@dataclass(frozen=True)
class Tissue:
    """Volumes on the grid of the priors, and the scan's fluid and grey matter intensities."""

    intensity: np.ndarray
    """White matter is 1."""
    brightness: np.ndarray
    """Like `intensity`, but lower near diseased white matter. Used to detect hyperintensity."""
    brain: np.ndarray
    in_view: np.ndarray
    """Mask of the scan's field of view."""
    fluid: float
    grey: float

    def interpolate_intensity(self, fraction: float) -> float:
        """Return the intensity at `fraction` between fluid (0) and grey matter (1)."""
        return self.fluid + fraction * (self.grey - self.fluid)


def normalise_tissue(
    head: Nifti1Image, mask: np.ndarray, template_to_scan: np.ndarray, priors: Priors
) -> Tissue:
    """Resample and bias-correct `head` (about 2 mm voxels), and estimate its tissue intensities."""
    label_image = Grid.from_image(head).make_image(mask.view(np.uint8) + np.uint8(1))
    labels = np.ascontiguousarray(resample_image(label_image, GRID, template_to_scan, order=0))
    brain = labels == 2
    voxels = np.ascontiguousarray(resample_image(head, GRID, template_to_scan, order=1))
    voxels = ndimage.gaussian_filter(voxels, SMOOTHING_MM / VOXEL_MM, radius=1)
    level, closed_level = estimate_white_matter_levels(voxels, brain, priors)
    brightness = voxels / closed_level
    voxels /= level

    fluid = compute_percentile(voxels[brain & priors.ventricles], 5)
    fluid = min(fluid, 1 - MIN_CONTRAST)
    cortex = voxels[brain & priors.grey]
    # Exclude fluid, so that wide sulci do not lower the estimate.
    grey = compute_percentile(cortex[cortex > fluid + (1 - fluid) / 4], 50)
    return Tissue(voxels, brightness, brain, labels > 0, fluid, grey)


def compute_percentile(values: np.ndarray, rank: float) -> float:
    """Return the `rank`-th percentile of `values`, or 0 if `values` is empty."""
    return float(np.percentile(values, rank)) if values.size else 0.0
