"""Detect lost slices: planes of the native grid that are much darker than their neighbours."""

import numpy as np
from nibabel import Nifti1Image
from scipy import ndimage

from bids_xai.core.finding import Finding
from bids_xai.core.limits import MAX_SIGNAL_LOSS
from bids_xai.preprocess.t1w.artefacts.findings import ImageCheck
from bids_xai.preprocess.t1w.artefacts.priors import GRID, Priors
from bids_xai.space.grid import Grid, get_voxels
from bids_xai.space.resample import resample_image

MAX_GAP_MM = 30
SAMPLE_SPACING_MM = 5
MIN_SAMPLES = 40
# Selects bright tissue, which is present even in a slice through a wide longitudinal fissure.
SIGNAL_PERCENTILE = 95


def check_slices(head: Nifti1Image, template_to_scan: np.ndarray, priors: Priors) -> ImageCheck:
    """Find the slice of `head` with the largest signal loss, at full resolution along all axes."""
    # Use the template's mask, because skull stripping may exclude an empty slice.
    brain = GRID.make_image(priors.depth_mm > 4)
    losses = [_compute_signal_loss(head, brain, template_to_scan, axis) for axis in range(3)]
    axis = int(np.argmax([loss.max() for loss in losses]))
    max_loss = float(losses[axis].max())
    index = losses[axis].argmax()
    reason = (
        f"Slice {index} along voxel axis {'ijk'[axis]} has lost {max_loss:.0%} of its signal "
        f"(limit {MAX_SIGNAL_LOSS:.0%}): check that the DICOM series is complete and convert it "
        "again."
    )
    findings = (Finding("lost slices", reason),) if max_loss > MAX_SIGNAL_LOSS else ()
    return ImageCheck({"SliceSignalLoss": max_loss}, findings)


def _compute_signal_loss(
    head: Nifti1Image, brain: Nifti1Image, template_to_scan: np.ndarray, axis: int
) -> np.ndarray:
    """Return the fractional signal loss of each slice along `axis`, relative to its neighbours."""
    spacing_mm = Grid.from_image(head).spacing_mm
    strides = np.rint(SAMPLE_SPACING_MM / spacing_mm).clip(1).astype(int)
    strides[axis] = 1
    voxels = get_voxels(head)[tuple(slice(None, None, stride) for stride in strides)]
    grid = Grid(voxels.shape, head.affine @ np.diag([*strides, 1]))
    brain_mask = resample_image(brain, grid, np.linalg.inv(template_to_scan), order=0) > 0
    signal = np.zeros(grid.shape[axis])
    planes = zip(np.moveaxis(voxels, axis, 0), np.moveaxis(brain_mask, axis, 0), strict=True)
    measured = np.zeros(len(signal), bool)
    for index, (plane, plane_mask) in enumerate(planes):
        if np.count_nonzero(plane_mask) >= MIN_SAMPLES:
            signal[index] = np.percentile(plane[plane_mask], SIGNAL_PERCENTILE)
            measured[index] = True
    expected = ndimage.grey_closing(signal, int(MAX_GAP_MM / spacing_mm[axis]) + 1)
    measured &= expected > 0
    return 1 - np.divide(signal, expected, out=np.ones_like(signal), where=measured)
