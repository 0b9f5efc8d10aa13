"""Spatial tissue priors, computed from the template's T1w image without an atlas."""

from dataclasses import dataclass
from functools import cache

import numpy as np
from nibabel.affines import from_matvec
from scipy import ndimage

from bids_xai.preprocess.masks import VENTRICLES_BOX_MM
from bids_xai.space.grid import Grid
from bids_xai.space.resample import downsample_image, resample_image
from bids_xai.space.templates import load_template

VOXEL_MM = 2
# Symmetric about x = 0, so reversing the first axis swaps the hemispheres.
GRID = Grid((80, 96, 80), from_matvec(VOXEL_MM * np.eye(3), (-79, -112, -74)))
# Template intensities, where white matter is 1.
FLUID_BELOW = 0.5
GREY_BETWEEN = (0.68, 0.82)
WHITE_ABOVE = 0.93
NEAR_VENTRICLES_MM = 16
# Opposite corners of a box in MNI millimetres.
DEEP_VEINS_BOX_MM = ((-40, -90, -6), (40, -16, 34))


@dataclass(frozen=True)
class Priors:
    """Volumes on `GRID`. All but the depth are masks."""

    depth_mm: np.ndarray
    """Distance below the brain's surface."""
    ventricles: np.ndarray
    """The lateral ventricles."""
    near_ventricles: np.ndarray
    """Where enlarged ventricles and the white matter disease around them may lie."""
    white: np.ndarray
    grey: np.ndarray
    deep_veins: np.ndarray
    """The fluid around the deep veins, the straight sinus and the choroid plexus."""


@cache
def load_priors(space: str) -> Priors:
    """Return the cached priors of the MNI152 template named `space`."""
    template = load_template(space)
    brain, mask = (
        resample_image(downsample_image(image, VOXEL_MM), GRID, np.eye(4), order=1)
        for image in (template.brain, template.mask)
    )
    brain_mask = ndimage.binary_fill_holes(mask > 0.5)
    brain /= np.percentile(brain[brain_mask], 90)
    depth_mm = compute_distance_mm(~brain_mask)
    ventricles = _build_box_mask(VENTRICLES_BOX_MM) & (brain < FLUID_BELOW)
    # Opening removes the fissures and cisterns that extend into the box.
    ventricles_mm = compute_distance_mm(ndimage.binary_opening(ventricles))
    return Priors(
        depth_mm=depth_mm,
        ventricles=ventricles_mm <= VOXEL_MM,
        near_ventricles=ventricles_mm < NEAR_VENTRICLES_MM,
        white=brain > WHITE_ABOVE,
        grey=(brain > GREY_BETWEEN[0]) & (brain < GREY_BETWEEN[1]) & (depth_mm > 6),
        deep_veins=_build_box_mask(DEEP_VEINS_BOX_MM) & (brain < GREY_BETWEEN[0]) & (depth_mm > 8),
    )


def compute_distance_mm(mask: np.ndarray) -> np.ndarray:
    """Euclidean distance to the nearest voxel of a mask on `GRID`, capped at 30 mm.

    The cap lets squared distances fit in a byte, which is several times faster than scipy's
    transform. Squares add, so the minimum is taken along one axis at a time.
    """
    max_steps = 15
    squared_distances = np.where(mask, np.uint8(0), np.uint8(max_steps**2))
    for _ in range(3):
        source = np.ascontiguousarray(np.moveaxis(squared_distances, -1, 0))
        squared_distances = source.copy()
        for step in range(1, max_steps):
            candidates = np.minimum(source, np.uint8(max_steps**2 - step**2)) + np.uint8(step**2)
            np.minimum(squared_distances[step:], candidates[:-step], out=squared_distances[step:])
            np.minimum(squared_distances[:-step], candidates[step:], out=squared_distances[:-step])
    return VOXEL_MM * np.sqrt(squared_distances, dtype=np.float32)


def _build_box_mask(corners_mm: tuple[tuple[int, ...], ...]) -> np.ndarray:
    low, high = ((np.array(corners_mm) - GRID.affine[:3, 3]) / VOXEL_MM).astype(int)
    box = np.zeros(GRID.shape, bool)
    box[tuple(map(slice, low, high + 1))] = True
    return box
