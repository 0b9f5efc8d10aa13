"""The geometry of the hippocampal centile chart, which `centile_chart.svg` draws.

Almost every report has this chart, so it avoids the import time of matplotlib.
"""

import math
from dataclasses import dataclass

import numpy as np

from bids_xai.reports.content import ScanSection

LEFT = 36
RIGHT = 316
TOP = 10
BOTTOM = 152
"""The bounds of the plotting area, in SVG user units."""
MIN_AGE_SPAN = 45


@dataclass(frozen=True)
class Marker:
    x: float
    y: float
    title: str
    is_current: bool


@dataclass(frozen=True)
class CentileChart:
    curves: dict[str, list[tuple[float, float]]]
    """The (x, y) points of each curve, by centile."""
    markers: list[Marker]
    """The participant's scans, in the order of age."""
    x_ticks: dict[int, float]
    """The x position of each age in years."""
    y_ticks: dict[int, float]
    """The y position of each volume in ml."""
    bounds: tuple[int, int, int, int] = (LEFT, RIGHT, TOP, BOTTOM)


def build_centile_chart(scan: ScanSection, scans: list[ScanSection]) -> CentileChart | None:
    """Return the norm of `scan` with all `scans` that have a centile; None if `scan` has none."""
    info = scan.volumes.info if scan.volumes else None
    if info is None or (norm := info.assessment.hippocampal_curves) is None:
        return None
    points = sorted(filter(None, map(_get_point, scans)), key=lambda point: point[0])
    first_age = max(min(points[0][0] - 10, norm.ages[-1] - MIN_AGE_SPAN), norm.ages[0])
    ages = np.linspace(first_age, norm.ages[-1], len(norm.ages))
    curves_ml = {name: np.interp(ages, norm.ages, mm3) / 1000 for name, mm3 in norm.values.items()}
    volumes_ml = np.concatenate([*curves_ml.values(), [point[1] for point in points]])
    low_ml = math.floor(volumes_ml.min() - 0.2)
    high_ml = math.ceil(volumes_ml.max() + 0.2)

    def scale_x(age: float) -> float:
        return round(float(np.interp(age, (ages[0], ages[-1]), (LEFT, RIGHT))), 1)

    def scale_y(volume_ml: float) -> float:
        return round(float(np.interp(volume_ml, (low_ml, high_ml), (BOTTOM, TOP))), 1)

    return CentileChart(
        curves={
            name: list(zip(map(scale_x, ages), map(scale_y, curve), strict=True))
            for name, curve in curves_ml.items()
        },
        markers=[
            Marker(
                scale_x(age), scale_y(ml), f"{point_scan.label}: {ml:.2f} ml", point_scan is scan
            )
            for age, ml, point_scan in points
        ],
        x_ticks={age: scale_x(age) for age in range(0, 120, 10) if ages[0] <= age <= ages[-1]},
        y_ticks={ml: scale_y(ml) for ml in range(low_ml, high_ml + 1)},
    )


def _get_point(scan: ScanSection) -> tuple[float, float, ScanSection] | None:
    """Return (age, hippocampal volume in ml, `scan`), or None if `scan` has no centile."""
    if not (scan.volumes and scan.volumes.info and scan.volumes.hippocampi):
        return None
    age = scan.volumes.info.assessment.age
    hippocampi = scan.volumes.hippocampi
    if age is None or hippocampi.value is None or hippocampi.centile is None:
        return None
    return age, hippocampi.value / 1000, scan
