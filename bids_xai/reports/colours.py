"""Maps evidence to colours, on a scale that keeps a map of pure noise nearly transparent."""

from dataclasses import dataclass, replace

import numpy as np

from bids_xai.reports.content import Map
from bids_xai.reports.volume import Volume
from bids_xai.space.grid import compute_bounding_box

# A voxel's palette code is LEVEL_COUNT + its signed level, plus UNCERTAIN_OFFSET if the evidence is
# uncertain. Outside the field of view it is OUT_OF_VIEW_CODE.
LEVEL_COUNT = 60
UNCERTAIN_OFFSET = 128
OUT_OF_VIEW_CODE = 255

# Orange and blue are distinguishable with every common type of colour blindness.
POSITIVE_COLOUR = (255, 128, 0)
NEGATIVE_COLOUR = (20, 140, 255)
MAX_OPACITY = 0.62
UNCERTAIN_OPACITY = 0.3
OUT_OF_VIEW_OPACITY = 0.45
TRANSPARENCY_THRESHOLD = 0.08
"""Evidence below this fraction of the scale limit is fully transparent."""

UNCERTAIN_STANDARD_ERRORS = 2
MIN_LIMIT_STANDARD_ERRORS = 10
MIN_LIMIT_BY_UNITS = {"log-odds": 0.5, "probability": 0.02}
"""The minimum scale limit of a patch-based map, by the map's units."""
MIN_LIMIT_HEALTHY_MULTIPLE = 4
REFINED_GAIN = 2
"""The factor by which a refined map's minimum limit is higher.

That limit is then the density of a patch at the healthy limit whose evidence lies in one octant.
"""
CLIPPING_TOLERANCE = 1e-4
"""The relative excess over the limit that is attributed to rounding."""
EXCESS_STEPS = 24
REFINED_EVIDENCE_FRACTION = 0.7
"""The fraction of a refined map's total evidence that lies within its colour scale."""
VOXELWISE_MM = 2
VOXELWISE_STEP = 6
VOXELWISE_PERCENTILE = 99.5


@dataclass(frozen=True, eq=False)
class Overlay:
    """A map quantised to palette codes."""

    codes: Volume
    limit: float
    """The value at either end of the colour scale."""
    units: str
    min_value: float
    max_value: float
    excess: Volume | None = None
    """`EXCESS_STEPS` * log2(|value| / `limit`) where a value exceeds the limit, otherwise 0."""

    @property
    def peak(self) -> float:
        """The value with the largest magnitude."""
        return max(self.max_value, self.min_value, key=abs)

    @property
    def is_clipped_below(self) -> bool:
        return self.min_value < -self.limit * (1 + CLIPPING_TOLERANCE)

    @property
    def is_clipped_above(self) -> bool:
        return self.max_value > self.limit * (1 + CLIPPING_TOLERANCE)

    @property
    def is_scaled_to_peak(self) -> bool:
        """Whether `limit` is the magnitude of the peak, apart from rounding."""
        return self.peak != 0 and _round_up_to_two_digits(abs(self.peak)) == self.limit


def build_palette() -> np.ndarray:
    """Return the RGBA colour of each code, as a (256, 4) uint8 array."""
    levels = np.arange(-LEVEL_COUNT, LEVEL_COUNT + 1) / LEVEL_COUNT
    opacity = (
        MAX_OPACITY
        * np.clip((abs(levels) - TRANSPARENCY_THRESHOLD) / (1 - TRANSPARENCY_THRESHOLD), 0, 1)
        ** 0.7
    )
    colours = np.where(levels[:, None] > 0, POSITIVE_COLOUR, NEGATIVE_COLOUR)
    table = np.zeros((256, 4))
    for offset, opacity_factor in ((0, 1), (UNCERTAIN_OFFSET, UNCERTAIN_OPACITY)):
        table[offset : offset + len(levels)] = np.column_stack(
            [colours, 255 * opacity_factor * opacity]
        )
    table[OUT_OF_VIEW_CODE, 3] = 255 * OUT_OF_VIEW_OPACITY
    return table.round().astype(np.uint8)


def compute_scale_limit(evidence: Map) -> float:
    """Return the value of `evidence` that is drawn in full colour.

    This is the peak magnitude, unless the peak is small relative to the standard error or in
    log-odds. A voxelwise map uses `VOXELWISE_PERCENTILE` of its nonzero magnitudes.
    """
    return _round_up_to_two_digits(_compute_unrounded_limit(evidence))


def _compute_unrounded_limit(evidence: Map) -> float:
    magnitudes = abs(evidence.values.voxels)
    if not evidence.by_patch:
        nonzero = magnitudes[magnitudes > 0]
        return float(np.percentile(nonzero, VOXELWISE_PERCENTILE)) if nonzero.size else 1
    peak = float(magnitudes.max())
    min_limit = MIN_LIMIT_BY_UNITS.get(evidence.units, 0)
    if evidence.log_odds and peak:
        # A saturated probability barely changes under strong evidence, so use the log-odds.
        min_limit = (
            peak
            * _compute_min_log_odds_limit(evidence)
            / max(abs(evidence.log_odds.voxels).max(), 1e-9)
        )
    if evidence.method.refines and peak and evidence.units != "t":
        # Use a weighted quantile, so that one small, strong patch does not set the scale.
        sorted_magnitudes = np.sort(magnitudes[::2, ::2, ::2], axis=None)
        peak = float(
            sorted_magnitudes[
                np.searchsorted(
                    cumulative := sorted_magnitudes.cumsum(dtype=float),
                    REFINED_EVIDENCE_FRACTION * cumulative[-1],
                )
            ]
        )
    if evidence.standard_error and (errors := evidence.standard_error.voxels).any():
        min_limit = max(min_limit, MIN_LIMIT_STANDARD_ERRORS * np.median(errors[errors > 0]))
    is_bounded = evidence.units == "probability" and not evidence.method.refines
    return min(max(peak, min_limit), 1 if is_bounded else np.inf)


def _compute_min_log_odds_limit(evidence: Map) -> float:
    """Return the minimum limit in log-odds, well above the evidence of healthy participants."""
    healthy_log_odds = evidence.info.healthy_log_odds
    min_limit = (
        MIN_LIMIT_HEALTHY_MULTIPLE * healthy_log_odds
        if healthy_log_odds
        else MIN_LIMIT_BY_UNITS["log-odds"]
    )
    return min_limit * REFINED_GAIN if evidence.method.refines else min_limit


def build_overlay(evidence: Map, *, limit: float | None = None) -> Overlay:
    """Return the overlay of `evidence`. `limit` defaults to `compute_scale_limit(evidence)`."""
    limit = limit or compute_scale_limit(evidence)
    values = evidence.values if evidence.by_patch else _downsample_by_max_magnitude(evidence.values)
    return _build_overlay_from_values(evidence, values, limit, evidence.units)


def _build_overlay_from_values(evidence: Map, values: Volume, limit: float, units: str) -> Overlay:
    """Quantise `values`, a volume of `evidence` in `units`, on a scale from -`limit` to `limit`."""
    excess = None
    if (exceeds_limit := abs(values.voxels) > limit).any():
        steps = np.zeros(exceeds_limit.shape, np.uint8)
        doublings = np.log2(abs(values.voxels[exceeds_limit]) / limit)
        steps[exceeds_limit] = np.rint(EXCESS_STEPS * doublings).clip(max=255)
        excess = values.with_voxels(steps)
    codes = _compute_palette_codes(evidence, values, limit)
    min_value = float(values.voxels.min())
    max_value = float(values.voxels.max())
    return Overlay(codes, limit, units, min_value, max_value, excess)


def merge_value_ranges(overlays: list[Overlay]) -> Overlay:
    """Return the first of `overlays` with the value range of all, for their shared colour bar."""
    return replace(
        overlays[0],
        min_value=min(overlay.min_value for overlay in overlays),
        max_value=max(overlay.max_value for overlay in overlays),
    )


def compute_log_odds_limit(evidence: Map) -> float | None:
    """Return the scale limit of `evidence.log_odds`; None if that is absent or redundant."""
    if not evidence.log_odds or evidence.units == "log-odds":
        return None
    log_odds_peak, value_peak = (
        float(abs(volume.voxels).max()) for volume in (evidence.log_odds, evidence.values)
    )
    # Give the peak the same fraction of the colour scale as in the map's own units.
    proportional_limit = (
        log_odds_peak * _compute_unrounded_limit(evidence) / value_peak if value_peak else 0
    )
    return _round_up_to_two_digits(max(proportional_limit, _compute_min_log_odds_limit(evidence)))


def build_log_odds_overlay(evidence: Map, limit: float | None) -> Overlay | None:
    """Return the overlay of `evidence.log_odds`; None if it or `limit` is missing."""
    if not (limit and evidence.log_odds):
        return None
    return _build_overlay_from_values(evidence, evidence.log_odds, limit, "log-odds")


def _compute_palette_codes(evidence: Map, values: Volume, limit: float) -> Volume:
    """Return the palette code of each voxel of `values`, on a scale up to `limit`."""
    # Fewer levels keep a voxelwise map's file small.
    step = 1 if evidence.by_patch else VOXELWISE_STEP
    levels = np.rint(np.clip(values.voxels / np.float32(limit), -1, 1) * (LEVEL_COUNT // step))
    codes = (levels * step + LEVEL_COUNT).astype(np.uint8)
    if evidence.is_unsupported or not (evidence.findings or evidence.info.people):
        codes += UNCERTAIN_OFFSET
    elif evidence.standard_error:
        margin = UNCERTAIN_STANDARD_ERRORS * evidence.standard_error.voxels
        codes[abs(evidence.values.voxels) < margin] += UNCERTAIN_OFFSET
    codes[~_fill_slice_gaps(evidence.field_of_view_mask).resample_to(values)] = OUT_OF_VIEW_CODE
    return values.with_voxels(codes)


def _fill_slice_gaps(mask: Volume) -> Volume:
    """Return the field of view `mask` with the slices that a 2D+C network skips filled in.

    The outline then encloses all slices. The map's note reports the skipped ones.
    """
    voxels = mask.voxels
    if voxels[compute_bounding_box(voxels)].all():
        return mask
    for axis in range(3):
        has_preceding = np.logical_or.accumulate(voxels, axis)
        voxels = has_preceding & np.flip(
            np.logical_or.accumulate(np.flip(voxels, axis), axis), axis
        )
    return mask.with_voxels(voxels)


def _downsample_by_max_magnitude(values: Volume) -> Volume:
    """Downsample `values` to about `VOXELWISE_MM`, keeping each block's largest magnitude."""
    block_size = max(int(VOXELWISE_MM / values.spacing_mm.max()), 1)
    x, y, z = np.array(values.voxels.shape) // block_size
    offsets = np.ndindex(block_size, block_size, block_size)
    subgrids = [
        values.voxels[i::block_size, j::block_size, k::block_size][:x, :y, :z]
        for i, j, k in offsets
    ]
    high = np.max(subgrids, axis=0)
    low = np.min(subgrids, axis=0)
    return Volume(
        np.where(high >= -low, high, low), values.corner_mm, values.spacing_mm * block_size
    )


def _round_up_to_two_digits(value: float) -> float:
    """Round `value` up to two significant digits."""
    unit = 10 ** (np.floor(np.log10(float(value))) - 1)
    return float(f"{np.ceil(value / unit - 1e-4) * unit:.2g}")
