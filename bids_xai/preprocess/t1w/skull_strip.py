"""Skull stripping with the two networks of deepbet (Fisch et al. 2024).

The first network localises the brain in the full field of view; the second segments it within a
bounding box. Both were trained on upright heads, so the box is rotated to the estimated head pose.
"""

from operator import itemgetter

import numpy as np
import torch
from nibabel import Nifti1Image
from nibabel.affines import apply_affine, from_matvec
from nibabel.eulerangles import euler2mat

from bids_xai.preprocess.bias import estimate_bias_field
from bids_xai.preprocess.masks import fill_largest_component
from bids_xai.preprocess.registration.affine import Target, find_pose
from bids_xai.preprocess.t1w.deepbet import load_network
from bids_xai.space.grid import Grid, compute_bounding_box, get_voxels
from bids_xai.space.resample import downsample_image, resample_image
from bids_xai.torch_compat import FULL_PRECISION

LOCATING_SHAPE = (64, 64, 64)
HEAD_MARGIN_MM = 20
# Localisation fails at a tilt of about 40 degrees, so it is retried with these rotations.
VIEWS = ({}, *({axis: np.radians(degrees)} for axis in "xy" for degrees in (-45, 45)))
MAX_ACCEPTED_COST = 0.15  # successes cost up to about this, failures twice as much
MIN_BRAIN_FRACTION = 0.75
"""A brain occupies about half of a head, and most of even a loose brain mask."""
SEGMENTATION_SHAPE = (112, 112, 112)
# The MNI brain's bounding box with deepbet's margin of a tenth on each side.
SEGMENTATION_BOX_MM = ((-87, -125, -87), (87, 91, 97))


def locate_brain(head: Nifti1Image, target: Target, *, device: str) -> np.ndarray:
    """Return a coarse 4 x 4 affine from the template `target` to `head`, computed on `device`."""
    coarse = downsample_image(head, 3)
    poses = []
    for view in VIEWS:
        rotation = from_matvec(euler2mat(**view))
        rotated = Grid(coarse.shape, rotation @ coarse.affine).make_image(get_voxels(coarse))
        pose, cost = find_pose(_extract_coarse_brain(rotated, device), target, device=device)
        poses.append((cost, np.linalg.inv(rotation) @ pose))
        if cost < MAX_ACCEPTED_COST:
            break
    return min(poses, key=itemgetter(0))[1]


def is_mostly_brain(head: Nifti1Image, mask: np.ndarray, *, device: str) -> bool:
    """Return whether the brain in `head` occupies more than MIN_BRAIN_FRACTION of `mask`.

    The volume of `mask` alone is ambiguous: a small head can have the volume of a brain.
    """
    brain = _extract_coarse_brain(downsample_image(head, 3), device)
    brain_volume_mm3 = np.count_nonzero(get_voxels(brain)) * Grid.from_image(brain).voxel_volume_mm3
    return bool(
        brain_volume_mm3
        > MIN_BRAIN_FRACTION * np.count_nonzero(mask) * Grid.from_image(head).voxel_volume_mm3
    )


def _extract_coarse_brain(head: Nifti1Image, device: str) -> Nifti1Image:
    grid = _build_head_grid(head)
    voxels = _scale_to_unit_range(resample_image(head, grid, np.eye(4), order=1))
    mask = fill_largest_component(_predict_brain_log_odds(voxels, "bbox_model", device) > 0)
    return grid.make_image(voxels * mask / estimate_bias_field(voxels, mask))


def segment_brain(head: Nifti1Image, template_to_scan: np.ndarray, *, device: str) -> np.ndarray:
    """Return the intracranial mask on the grid of `head`, given a coarse `template_to_scan`."""
    grid = Grid.from_bounds(*SEGMENTATION_BOX_MM, SEGMENTATION_SHAPE)
    voxels = resample_image(
        downsample_image(head, 1), grid, template_to_scan, order=1, device=device
    )
    log_odds = _predict_brain_log_odds(_scale_to_unit_range(voxels), "model", device)
    filled = fill_largest_component(log_odds > 0)
    # Interpolating the log odds locates the boundary with sub-voxel precision.
    log_odds = np.abs(log_odds) * np.where(filled, np.float32(1), np.float32(-1))
    box = compute_bounding_box(filled, margin=2)
    log_odds_image = grid.crop_to_box(box).make_image(log_odds[box])
    scan_to_template = np.linalg.inv(template_to_scan)
    scan_grid = Grid.from_image(head)
    return resample_image(log_odds_image, scan_grid, scan_to_template, order=1, device=device) > 0


def _build_head_grid(head: Nifti1Image) -> Grid:
    """Return a scanner-aligned grid around the foreground, independent of the field of view."""
    voxels = _scale_to_unit_range(get_voxels(head))[::2, ::2, ::2]
    foreground_mm = apply_affine(
        head.affine, 2 * np.argwhere(voxels >= min(voxels.mean(), voxels.max()))
    )
    low_mm, high_mm = np.quantile(foreground_mm, (0.002, 0.998), axis=0)
    return Grid.from_bounds(low_mm - HEAD_MARGIN_MM, high_mm + HEAD_MARGIN_MM, LOCATING_SHAPE)


def _scale_to_unit_range(voxels: np.ndarray) -> np.ndarray:
    low, high = np.quantile(voxels[::3, ::3, ::3], (0.005, 0.995)).tolist()
    return np.clip((voxels - low) / (high - low or 1), 0, 1)


def _predict_brain_log_odds(voxels: np.ndarray, network_name: str, device: str) -> np.ndarray:
    volume = torch.from_numpy(voxels).to(device)
    deviation, mean = torch.std_mean(volume)
    if deviation == 0:  # the network predicts a spurious brain for a constant image
        return np.full(voxels.shape, -1, np.float32)
    volume = 0.226 * (volume - mean) / deviation + 0.449  # deepbet's training normalisation
    with FULL_PRECISION:  # newer GPUs would convolve in TF32
        return load_network(network_name, device)(volume.contiguous()).cpu().numpy()
