"""The ventricles, grown from the warped atlas through the scan's own fluid."""

import numpy as np

from bids_xai.anatomy.label_maps import grow_labels, select_labels, smooth_volume
from bids_xai.core.anatomy import LATERAL_VENTRICLE_LABELS, VENTRICLE_LABELS

EXTERNAL_FLUID = 255
MAX_GROWTH_MM = 15
MIN_THIN_FRACTION = 0.3
"""Of fluid. A ventricle that is thinner than a voxel is kept where the atlas expects one."""
RIM_MM = 2
MIN_RIM_FRACTION = 0.05
"""Of fluid; less is noise."""
LATERAL_FULL_FRACTION = 0.8
"""Of fluid, at which a voxel belongs wholly to a lateral ventricle, with its lining and plexus."""
PLEXUS_SIGMA_MM = 2
MIN_PLEXUS_ENCLOSURE = 0.55
MAX_PLEXUS_INTENSITY = 0.85


def segment_ventricles(
    intensities: np.ndarray,
    fluid_fractions: np.ndarray,
    atlas_labels: np.ndarray,
    external_fluid_mask: np.ndarray,
) -> tuple[np.ndarray, np.ndarray]:
    """Give each voxel of fluid to the nearest ventricle, or to the cisterns if those are nearer.

    Distance is measured along the fluid, so a ventricle cannot cross tissue into a sulcus.

    Args:
        intensities: The scan at 1 mm, with white matter at 1. The other arrays have its shape.
        fluid_fractions: Each voxel's fraction of fluid.
        atlas_labels: The warped atlas.
        external_fluid_mask: Where the warped template has fluid outside the ventricles.

    Returns:
        The label of the ventricle that has a part of each voxel, or 0; and that part, in [0, 1].
    """
    is_fluid = fluid_fractions > 0.5
    atlas_ventricles = atlas_labels * select_labels(atlas_labels, VENTRICLE_LABELS)
    labels = atlas_ventricles * is_fluid
    labels[is_fluid & external_fluid_mask & (labels == 0)] = EXTERNAL_FLUID
    grow_labels(labels, is_fluid, step_count=MAX_GROWTH_MM)
    labels += atlas_ventricles * ((labels == 0) & (fluid_fractions > MIN_THIN_FRACTION))
    grow_labels(labels, fluid_fractions > MIN_RIM_FRACTION, step_count=RIM_MM)
    labels[labels == EXTERNAL_FLUID] = 0

    fractions = fluid_fractions * (labels > 0)
    is_lateral = select_labels(labels, LATERAL_VENTRICLE_LABELS)
    scaled = (fractions[is_lateral] - MIN_RIM_FRACTION) / (LATERAL_FULL_FRACTION - MIN_RIM_FRACTION)
    fractions[is_lateral] = scaled.clip(0, 1)

    is_plexus = is_lateral | select_labels(atlas_labels, LATERAL_VENTRICLE_LABELS)
    is_plexus &= smooth_volume(fractions * is_lateral, PLEXUS_SIGMA_MM) > MIN_PLEXUS_ENCLOSURE
    is_plexus &= intensities < MAX_PLEXUS_INTENSITY
    labels += atlas_ventricles * (is_plexus & (labels == 0))
    fractions[is_plexus] = 1
    return labels, fractions
