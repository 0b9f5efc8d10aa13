"""Saturation: intensities clipped at a maximum that lies within the brain's range."""

import numpy as np

from bids_xai.core.finding import Finding
from bids_xai.core.limits import MAX_SATURATED_FRACTION
from bids_xai.preprocess.t1w.artefacts.findings import ImageCheck
from bids_xai.preprocess.t1w.artefacts.tissue import compute_percentile

# Not the maximum itself: interpolation after the clipping overshoots it and perturbs the plateau.
CEILING_PERCENTILE = 99
RELATIVE_TOLERANCE = 0.005


def check_saturation(brain_intensities: np.ndarray) -> ImageCheck:
    """Measure the fraction of `brain_intensities` that lies on a plateau at their upper end."""
    ceiling = compute_percentile(brain_intensities, CEILING_PERCENTILE)
    is_saturated = np.abs(brain_intensities - ceiling) < RELATIVE_TOLERANCE * ceiling
    fraction = float(np.count_nonzero(is_saturated) / max(brain_intensities.size, 1))
    reason = (
        f"The intensities are saturated ({fraction:.1%} of the brain is clipped at {ceiling:.4g}, "
        f"limit {MAX_SATURATED_FRACTION:.0%}), which distorts the grey-white contrast: convert the "
        "scan again from DICOM, without a display window or an 8-bit data type."
    )
    findings = (Finding("saturation", reason),) if fraction > MAX_SATURATED_FRACTION else ()
    return ImageCheck({"SaturatedFraction": fraction}, findings)
