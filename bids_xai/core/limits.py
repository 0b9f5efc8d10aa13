"""Quality control (QC) limits, and the margin of a scan's measures to each limit."""

from dataclasses import dataclass

from bids_xai.core.modality import CheckLimits

BRAIN_VOLUMES_ML = (600, 2600)
MAX_STRETCH = 1.45
MAX_ROTATION_DEGREES = 80  # swapped or reversed axes look like 90 or 180, and may mirror the head
MAX_SIGNAL_LOSS = 0.5
MAX_FINE_MOTION = 0.018
MAX_COARSE_MOTION = 0.02
MAX_GHOST = 0.1
MAX_NOISE = 0.1
MAX_ENHANCED_ML = 0.4
MAX_VOXEL_SPACING_MM = 2.5
MAX_BLUR_MM = 2.8
MAX_DIRECTIONAL_BLUR_MM = 3.5
MAX_MISSING_BRAIN_FRACTION = 0.0075
MAX_SATURATED_FRACTION = 0.03
MAX_VOXEL_VOLUME_MISMATCH = 0.02
NEAR_LIMIT_MARGIN = 0.1
"""A scan with a smaller margin is marked for manual review."""


@dataclass(frozen=True)
class Measure:
    """A QC value with its limit and its ideal value."""

    title: str
    value: float
    limit: float
    ideal: float
    fallback: "Measure | None" = None
    """If set, this measure fails only if `fallback` also fails."""

    @property
    def margin(self) -> float:
        """1 at the ideal value, 0 at the limit, and negative beyond it."""
        margin = (self.value - self.limit) / (self.ideal - self.limit)
        return max(margin, self.fallback.margin) if self.fallback else margin

    @property
    def bound(self) -> str:
        return "at least" if self.ideal > self.limit else "at most"


def build_limited_measures(values: dict[str, float], limits: CheckLimits) -> list[Measure]:
    """Return a `Measure` for each of the QC `values` that has a limit.

    Args:
        values: The measured values, by their key in the QC record.
        limits: The modality's registration limits.

    >>> limits = CheckLimits("T1-weighted", 1, 0.3, min_overlap=0.8, min_coverage=0.9)
    >>> measures = build_limited_measures({"Overlap": 0.81}, limits)
    >>> [(measure.bound, measure.limit, round(measure.margin, 2)) for measure in measures]
    [('at least', 0.8, 0.05)]
    """
    mid_volume_ml = sum(BRAIN_VOLUMES_ML) / 2
    volume_limit_ml = BRAIN_VOLUMES_ML[values.get("BrainVolumeMl", 0) > mid_volume_ml]
    coarse_motion = Measure("", values.get("CoarseMotionIndex", 0), MAX_COARSE_MOTION, 0)
    definitions: dict[str, tuple[str, float | None, float]] = {
        "BrainVolumeMl": ("Mask volume, ml", volume_limit_ml, mid_volume_ml),
        "Correlation": (
            "Correlation with the template",
            limits.sign * limits.min_correlation,
            limits.sign,
        ),
        "Overlap": ("Overlap with the template (Dice)", limits.min_overlap, 1),
        "Coverage": ("Share of the central brain covered", limits.min_coverage, 1),
        "RotationDegrees": ("Head rotation, degrees", MAX_ROTATION_DEGREES, 0),
        "Stretch": ("Stretch along one axis", MAX_STRETCH, 1),
        "VoxelVolumeMismatch": ("Mismatch of sform and pixdim", MAX_VOXEL_VOLUME_MISMATCH, 0),
        "MissingBrainFraction": ("Fraction of the brain missing", MAX_MISSING_BRAIN_FRACTION, 0),
        "VoxelSpacingMm": ("Largest voxel spacing, mm", MAX_VOXEL_SPACING_MM, 1),
        "BlurMm": ("Blur beyond the voxel size, mm", MAX_BLUR_MM, 1),
        "DirectionalBlurMm": ("Blur along one direction, mm", MAX_DIRECTIONAL_BLUR_MM, 2),
        "SaturatedFraction": ("Fraction of the brain saturated", MAX_SATURATED_FRACTION, 0),
        "SliceSignalLoss": ("Signal lost in a slice", MAX_SIGNAL_LOSS, 0),
        "FineMotionIndex": ("Motion, which counts only if it is also coarse", MAX_FINE_MOTION, 0),
        "GhostIndex": ("Ghosting", MAX_GHOST, 0),
        "Noise": ("Noise", MAX_NOISE, 0),
        "BrightRadiusMm": ("Radius of a bright spot, mm", values.get("BrightLimitMm"), 0),
        "FaintRadiusMm": ("Radius of a faintly bright spot, mm", values.get("FaintLimitMm"), 0),
        "DarkRadiusMm": ("Radius of a dark spot, mm", values.get("DarkLimitMm"), 0),
        "GreyRadiusMm": ("Radius of a grey spot, mm", values.get("GreyLimitMm"), 0),
        "EnhancedVolumeMl": ("Enhancement, ml", MAX_ENHANCED_ML, 0),
    }
    return [
        Measure(
            title, values[key], limit, ideal, coarse_motion if key == "FineMotionIndex" else None
        )
        for key, (title, limit, ideal) in definitions.items()
        if key in values and limit
    ]
