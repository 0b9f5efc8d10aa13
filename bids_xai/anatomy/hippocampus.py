"""Each hippocampus as fractions of voxels: from hippodeep, or from the atlas and the tissue."""

import numpy as np
from scipy import ndimage

from bids_xai.anatomy.hippodeep import INPUT_GRID
from bids_xai.anatomy.label_maps import GRID, VENTRICLE_BOX, compute_dice, smooth_volume
from bids_xai.anatomy.tissue import compute_tissue_fractions
from bids_xai.space.resample import resample_image

MIN_PROBABILITY = 0.02
"""Joins the parts of one hippocampus. What it does not join to the largest part is discarded."""
MAX_GREY_INTENSITY = 0.9
CORE_SIGMA_MM = 1.0
CORE_RANGE = (0.35, 0.65)
MIN_ATLAS_DICE = 0.4
MAX_FLUID_FRACTION = 0.3
MAX_WHITE_FRACTION = 0.4
MIN_WHITE_INTENSITY = 0.92


def convert_probabilities(probabilities: np.ndarray) -> np.ndarray:
    """Return hippodeep's output for one side as fractions on `VENTRICLE_BOX`.

    The volume is then the expected one. Thresholding first would lose the uncertain voxels, of
    which a thin hippocampus and a coarse scan have more.
    """
    components, _ = ndimage.label(probabilities > MIN_PROBABILITY)
    masses = np.bincount(components.ravel(), probabilities.ravel(), minlength=2)
    largest = INPUT_GRID.make_image(probabilities * (components == masses[1:].argmax() + 1))
    return np.ascontiguousarray(
        resample_image(largest, GRID.crop_to_box(VENTRICLE_BOX), np.eye(4), order=0)
    )


def trim_atlas_label(
    atlas_mask: np.ndarray, intensities: np.ndarray, fluid_level: float
) -> np.ndarray:
    """Return the grey matter within one warped hippocampus label, as fractions.

    Where the label has spread over the inferior horn, the horn's far wall mixes fluid and white
    matter to a grey. That layer is thin, so smoothing and a threshold remove it.
    """
    grey = compute_tissue_fractions(intensities, fluid_level) * (intensities < MAX_GREY_INTENSITY)
    density = smooth_volume(grey * atlas_mask, CORE_SIGMA_MM)
    low, high = CORE_RANGE
    return ((density - low) / (high - low)).clip(0, 1)


def find_outline_level(fractions: np.ndarray) -> float:
    """Return the level above which `fractions` has as many voxels as its sum, at most 0.5.

    An outline at that level holds the reported volume.

    >>> find_outline_level(np.array([1, 0.75, 0.375, 0.375, 0.25, 0.25, 0]))
    0.375
    """
    values = np.sort(fractions[fractions > 0])[::-1]
    count = round(float(values.sum()))
    return min(float(values[count]), 0.5) if count < len(values) else 0.5


def check_hippocampus(
    mask: np.ndarray, atlas_mask: np.ndarray, intensities: np.ndarray, fluid_level: float
) -> str | None:
    """Return why one hippocampus's `mask` cannot be trusted, or None if it can.

    Args:
        mask: The hippocampus as it was found. The other arrays have its shape.
        atlas_mask: The warped atlas's label for it.
        intensities: The scan, with white matter at 1.
        fluid_level: The intensity of pure fluid.
    """
    if not mask.any():
        return "No hippocampus was found."
    is_tissue = compute_tissue_fractions(intensities, fluid_level) > 0.5
    if (dice := compute_dice(mask, atlas_mask & is_tissue)) < MIN_ATLAS_DICE:
        return (
            f"The outline disagrees with the atlas: Dice {np.floor(100 * dice) / 100:.2f}, where "
            f"at least {MIN_ATLAS_DICE} is required."
        )
    for name, fraction, limit in (
        ("as dark as fluid", 1 - is_tissue[mask].mean(), MAX_FLUID_FRACTION),
        (
            "as bright as white matter",
            (intensities[mask] > MIN_WHITE_INTENSITY).mean(),
            MAX_WHITE_FRACTION,
        ),
    ):
        if fraction > limit:
            return (
                f"The outline disagrees with the tissue: {fraction:.0%} of it is {name}, where at "
                f"most {limit:.0%} is allowed."
            )
    return None
