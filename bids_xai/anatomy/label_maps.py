"""The grid on which scans are segmented, the atlas on that grid, and operations on label maps."""

from collections.abc import Iterable
from functools import lru_cache

import numpy as np
import torch
from nibabel import Nifti1Image
from nibabel.affines import from_matvec

from bids_xai.core.anatomy import SUBCORTICAL_LABELS, VENTRICLE_LABELS
from bids_xai.space.fields import blur_volume
from bids_xai.space.grid import Box, Grid
from bids_xai.space.resample import resample_image
from bids_xai.space.templates import load_template

GRID = Grid((160, 192, 168), from_matvec(np.eye(3), (-80, -112, -80)))
"""1 mm in template space, reached by the affine alone. Arrays on it are C-contiguous."""
VENTRICLE_BOX: Box = np.s_[28:132, 25:155, 25:125]
"""Of `GRID`; holds the largest ventricles, and both hippocampi."""
EXTERNAL_FLUID_BIT = 128
"""Set, beside the label, where the template has fluid that is no ventricle's."""
MAX_TEMPLATE_FLUID = 0.6
"""Relative to the template's white matter."""
WHITE_PERCENTILE = 88
VENTRICLE_MARGIN_MM = 4


@lru_cache(maxsize=1)
def prepare_atlas(labels: Nifti1Image, space: str) -> np.ndarray:
    """Return the atlas `labels` on `GRID`, with `EXTERNAL_FLUID_BIT` set in the cisterns."""
    atlas = np.ascontiguousarray(resample_image(labels, GRID, np.eye(4), order=0), np.uint8)
    template = load_template(space).brain
    sample = np.asarray(template.dataobj)[::3, ::3, ::3]
    threshold = MAX_TEMPLATE_FLUID * np.percentile(sample[sample > 0], WHITE_PERCENTILE)
    is_dark = (
        resample_image(template, GRID.crop_to_box(VENTRICLE_BOX), np.eye(4), order=0) < threshold
    )
    central = atlas[VENTRICLE_BOX]
    ventricles = select_labels(central, VENTRICLE_LABELS).astype(np.uint8)
    grow_labels(ventricles, is_dark, step_count=VENTRICLE_MARGIN_MM)
    is_external = is_dark & (ventricles == 0) & ~select_labels(central, SUBCORTICAL_LABELS)
    central[is_external] |= EXTERNAL_FLUID_BIT
    return atlas


def select_labels(labels: np.ndarray, selected: Iterable[int]) -> np.ndarray:
    """`np.isin` for an array of bytes, by a lookup table."""
    table = np.zeros(256, bool)
    table[list(selected)] = True
    return table[labels]


def grow_labels(labels: np.ndarray, allowed: np.ndarray, *, step_count: int) -> None:
    """Extend each label in place, one voxel a step, into the unlabelled voxels of `allowed`.

    >>> labels = np.uint8([[[0, 7, 0, 0, 0, 0, 0, 9, 0]]])
    >>> grow_labels(labels, np.arange(9).reshape(labels.shape) > 0, step_count=2)
    >>> labels.ravel().tolist()
    [0, 7, 7, 7, 0, 9, 9, 9, 9]
    """
    padded = np.pad(np.ascontiguousarray(labels), 1)
    flat_labels = padded.ravel()
    offsets = [sign * stride // padded.itemsize for stride in padded.strides for sign in (1, -1)]
    pending = np.flatnonzero(np.pad(allowed & (labels == 0), 1))
    for _ in range(step_count):
        neighbours = np.max([flat_labels[pending + offset] for offset in offsets], axis=0)
        flat_labels[pending] = neighbours
        pending = pending[neighbours == 0]
    labels[:] = padded[1:-1, 1:-1, 1:-1]


def smooth_volume(voxels: np.ndarray, sigma_mm: float) -> np.ndarray:
    """Gaussian smoothing of an array on `GRID` or on a box of it."""
    return blur_volume(torch.from_numpy(np.ascontiguousarray(voxels, np.float32)), sigma_mm).numpy()


def compute_dice(first: np.ndarray, second: np.ndarray) -> float:
    """The overlap of two masks; 0 if both are empty."""
    voxel_count = int(first.sum() + second.sum())
    return 2 * int((first & second).sum()) / max(voxel_count, 1)
