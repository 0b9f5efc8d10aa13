"""Detect focal lesions, as opposed to atrophy: masses, cavities, bleeds and signal voids.

Each test thresholds one intensity range and finds the largest inscribed ball. Normal tissue is too
finely folded to contain a large ball. Atrophy enlarges the fluid spaces in both hemispheres, so the
radius limit increases with the contralateral radius. Radii are in template millimetres, which makes
them independent of head size.
"""

from dataclasses import dataclass, replace

import numpy as np
from nibabel.affines import apply_affine
from scipy import ndimage

from bids_xai.core.finding import Finding
from bids_xai.preprocess.t1w.artefacts.findings import ImageCheck
from bids_xai.preprocess.t1w.artefacts.priors import GRID, VOXEL_MM, Priors, compute_distance_mm
from bids_xai.preprocess.t1w.artefacts.tissue import Tissue

# On the scale from fluid (0) to grey matter (1).
VOID_BELOW = -0.3
FLUID_BELOW = 0.25
DARK_BELOW = 0.85
GREY_ABOVE = 0.35
# On the scale from grey matter (0) to white matter (1).
GREY_BELOW = 0.45
# White matter is 1.
FAINT_ABOVE = 1.03
BRIGHT_ABOVE = 1.15
# Beside diseased white matter, a healthy thalamus seems bright.
BRIGHT_NEAR_VENTRICLES_ABOVE = 1.25
MIN_DEPTH_MM = 6
MAX_VENTRICLE_RADIUS_MM = 28
MIRROR_TOLERANCE_MM = 4


@dataclass(frozen=True)
class Limit:
    """The maximum radius: the contralateral radius + `margin_mm`, clipped to [min_mm, max_mm]."""

    min_mm: float
    margin_mm: float
    max_mm: float | np.ndarray


BRIGHT_LIMIT = Limit(min_mm=4.5, margin_mm=3, max_mm=7)
FAINT_LIMIT = Limit(min_mm=7, margin_mm=4, max_mm=np.inf)
DARK_LIMIT = Limit(min_mm=14, margin_mm=8, max_mm=18)
GREY_LIMIT = Limit(min_mm=14, margin_mm=4, max_mm=18)
UNILATERAL_GREY_LIMIT = Limit(min_mm=17, margin_mm=6, max_mm=np.inf)


@dataclass(frozen=True)
class Ball:
    """The inscribed ball with the highest ratio of radius to limit."""

    index: tuple[int, ...]
    radius_mm: float
    limit_mm: float


def check_lesions(tissue: Tissue, priors: Priors) -> ImageCheck:
    """Detect bright, dark and grey lesions in `tissue`. Overlapping findings are reported once."""
    dark_ball = _find_dark_ball(tissue, priors)
    bright_above = np.where(priors.near_ventricles, BRIGHT_NEAR_VENTRICLES_ABOVE, BRIGHT_ABOVE)
    tests = {
        "Bright": (
            _find_bright_ball(tissue, priors, bright_above, BRIGHT_LIMIT),
            "bright lesion",
            "is much brighter than white matter, like a bleed, fat or an enhancing mass",
        ),
        "Dark": (dark_ball, *_classify_dark_region(dark_ball, tissue)),
        "Grey": (
            _find_grey_ball(tissue, priors),
            "mass",
            "is about as bright as grey matter but thicker than any normal structure, like a mass",
        ),
        "Faint": (
            _find_bright_ball(tissue, priors, FAINT_ABOVE, FAINT_LIMIT),
            "bright lesion",
            "is brighter than white matter on one side only, like a bleed",
        ),
    }
    measures: dict[str, float] = {}
    findings: list[Finding] = []
    reported_balls: list[Ball] = []
    for name, (ball, kind, description) in tests.items():
        measures |= {f"{name}RadiusMm": ball.radius_mm, f"{name}LimitMm": ball.limit_mm}
        if ball.radius_mm > ball.limit_mm and not any(
            _do_balls_overlap(ball, other) for other in reported_balls
        ):
            reported_balls.append(ball)
            findings.append(_build_finding(ball, kind, description))
    return ImageCheck(measures, tuple(findings))


def _find_bright_ball(
    tissue: Tissue, priors: Priors, threshold: float | np.ndarray, limit: Limit
) -> Ball:
    # A loose brain mask includes fat and marrow, and a tight one may exclude a bleed.
    search_mask = (tissue.brain & (priors.depth_mm > 0)) | (priors.depth_mm >= MIN_DEPTH_MM)
    return _find_worst_ball(search_mask & (tissue.brightness > threshold), search_mask, limit)


def _find_dark_ball(tissue: Tissue, priors: Priors) -> Ball:
    # Voxels outside the mask count as dark, because skull stripping may exclude a cavity.
    dark = tissue.in_view & (
        ~tissue.brain | (tissue.intensity < tissue.interpolate_intensity(DARK_BELOW))
    )
    max_mm = np.where(priors.near_ventricles, MAX_VENTRICLE_RADIUS_MM, DARK_LIMIT.max_mm)
    limit = replace(DARK_LIMIT, max_mm=max_mm)
    return _find_worst_ball(dark, priors.depth_mm >= MIN_DEPTH_MM, limit)


def _find_grey_ball(tissue: Tissue, priors: Priors) -> Ball:
    """Return the most abnormal ball that contains neither fluid nor white matter.

    The bias estimate adapts to a large mass and brightens it in `tissue.intensity`. It does not in
    `tissue.brightness`, but there a true local minimum of the bias field also appears grey, so that
    volume is tested only for asymmetry.
    """
    non_fluid = tissue.brain & (tissue.intensity > tissue.interpolate_intensity(GREY_ABOVE))
    upper_bound = tissue.grey + GREY_BELOW * (1 - tissue.grey)
    centres = priors.depth_mm >= MIN_DEPTH_MM
    balls = (
        _find_worst_ball(non_fluid & (tissue.intensity < upper_bound), centres, GREY_LIMIT),
        _find_worst_ball(
            non_fluid & (tissue.brightness < upper_bound), centres, UNILATERAL_GREY_LIMIT
        ),
    )
    return max(balls, key=lambda ball: ball.radius_mm / ball.limit_mm)


def _find_worst_ball(region: np.ndarray, centres: np.ndarray, limit: Limit) -> Ball:
    """Return the ball in `region`, centred in `centres`, with the highest radius-to-limit ratio."""
    radii_mm = compute_distance_mm(~region)
    mirrored_mm = ndimage.maximum_filter(radii_mm[::-1], 2 * MIRROR_TOLERANCE_MM // VOXEL_MM + 1)
    limits_mm = np.clip(mirrored_mm + limit.margin_mm, limit.min_mm, limit.max_mm)
    index = np.unravel_index(np.where(centres, radii_mm / limits_mm, -1).argmax(), GRID.shape)
    radius_mm = float(radii_mm[index]) if centres[index] else 0.0
    return Ball(tuple(map(int, index)), round(radius_mm, 1), round(float(limits_mm[index]), 1))


def _classify_dark_region(ball: Ball, tissue: Tissue) -> tuple[str, str]:
    """Return the finding kind and description, from the intensity at the centre of `ball`."""
    centre = tuple(slice(max(index - 2, 0), index + 3) for index in ball.index)
    intensity = np.median(tissue.intensity[centre])
    if intensity < tissue.interpolate_intensity(VOID_BELOW):
        return "signal loss", "has almost no signal, as near metal or where the image was cut"
    if intensity < tissue.interpolate_intensity(FLUID_BELOW):
        return "cavity", "is as dark as fluid but unlike atrophy, like a cavity or an old infarct"
    return "mass", "is darker than grey matter, like a mass, an infarct or local signal loss"


def _do_balls_overlap(first: Ball, second: Ball) -> bool:
    separation_mm = VOXEL_MM * np.linalg.norm(np.subtract(first.index, second.index))
    return bool(separation_mm < first.radius_mm + second.radius_mm)


def _build_finding(ball: Ball, kind: str, description: str) -> Finding:
    x, y, z = apply_affine(GRID.affine, ball.index).tolist()
    reason = (
        f"A region at ({x:.0f}, {y:.0f}, {z:.0f}) mm {description} (radius {ball.radius_mm:.1f} "
        f"mm, limit {ball.limit_mm:.1f} mm): have the scan read by a radiologist."
    )
    return Finding(kind, reason, (x, y, z), ball.radius_mm)
