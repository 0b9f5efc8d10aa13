"""Detect contrast enhancement: gadolinium makes the deep veins and choroid plexus hyperintense.

Arteries are excluded, because inflow makes them bright without a contrast agent. The superficial
sinuses are excluded, because they are adjacent to marrow and often outside the mask.
"""

import numpy as np

from bids_xai.core.finding import Finding
from bids_xai.core.limits import MAX_ENHANCED_ML
from bids_xai.preprocess.t1w.artefacts.findings import ImageCheck
from bids_xai.preprocess.t1w.artefacts.priors import GRID, Priors
from bids_xai.preprocess.t1w.artefacts.tissue import Tissue

ENHANCED_ABOVE = 1.2  # white matter is 1


def check_enhancement(tissue: Tissue, priors: Priors) -> ImageCheck:
    """Measure the volume that is brighter than white matter around the deep veins."""
    enhanced = priors.deep_veins & tissue.brain & (tissue.brightness > ENHANCED_ABOVE)
    volume_ml = float(np.count_nonzero(enhanced) * GRID.voxel_volume_mm3 / 1000)
    reason = (
        "The deep veins and choroid plexus are bright, as after a contrast agent "
        f"({volume_ml:.1f} ml, limit {MAX_ENHANCED_ML} ml): use the scan from before the injection."
    )
    findings = (Finding("enhancement", reason),) if volume_ml > MAX_ENHANCED_ML else ()
    return ImageCheck({"EnhancedVolumeMl": volume_ml}, findings)
