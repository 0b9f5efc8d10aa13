"""Stored records of one scan's regional volumes and their centiles."""

from typing import Literal

from msgspec import Struct

HippocampusMethod = Literal["hippodeep", "atlas"]


class RegionVolume(Struct, frozen=True, kw_only=True, rename="pascal", omit_defaults=True):
    label: int
    name: str
    side: str
    volume_mm3: float | None
    """None if the region's segmentation failed its check."""
    rejection: str | None = None
    """The reason that the segmentation failed its check."""


class Volumetry(Struct, frozen=True, kw_only=True, rename="pascal"):
    regions: list[RegionVolume]
    hippocampus_method: HippocampusMethod
    intracranial_mm3: float | None
    """None for a scan that is skull-stripped, or that lacks part of the brain."""
    affine_scale: float
    """The determinant of the affine from the template to the scan."""

    def get_volumes(self) -> dict[int, float]:
        """Return each label's volume in mm³, with NaN for a rejected region."""
        return {
            region.label: float("nan") if region.volume_mm3 is None else region.volume_mm3
            for region in self.regions
        }


class Measurement(Struct, frozen=True, kw_only=True, rename="pascal", omit_defaults=True):
    """A value, with its z-score and centile among healthy participants if a norm applies.

    Examples:
        ```py
        print(analysis.measure_volumes().measures["left_hippocampus"].centile)
        ```
    """

    value: float | None
    """A volume in mm³, or a ratio. None if the region's segmentation was rejected."""
    z_score: float | None = None
    centile: float | None = None
    """From 0 to 100."""


class CentileCurves(Struct, frozen=True, kw_only=True, rename="pascal"):
    """A norm as a function of age, for one sex and head size."""

    ages: list[float]
    values: dict[str, list[float]]
    """By centile, such as "5"."""


class Assessment(Struct, frozen=True, kw_only=True, rename="pascal"):
    """One scan's measurements, compared with the norms."""

    age: float | None
    sex: str | None
    head_size_mm3: float
    measurements: dict[str, Measurement]
    """By name: each region, such as `left_amygdala`, and the derived hippocampal measures."""
    missing_norms_reason: str | None
    """The reason that no measurement has a centile, if so."""
    hippocampal_curves: CentileCurves | None
    """The centile curves of the total hippocampal volume, in mm³."""
