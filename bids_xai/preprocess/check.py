"""Registration QC: verify that the brain has the expected contrast and matches the template."""

from dataclasses import dataclass
from functools import cache

import numpy as np
from nibabel import Nifti1Image
from scipy import ndimage

from bids_xai.core.limits import BRAIN_VOLUMES_ML, MAX_ROTATION_DEGREES, MAX_STRETCH
from bids_xai.core.modality import CheckLimits
from bids_xai.preprocess.interface import QcResult
from bids_xai.preprocess.masks import build_ventricle_mask
from bids_xai.space.grid import Grid, get_voxels
from bids_xai.space.resample import downsample_image, resample_image
from bids_xai.space.templates import load_template, make_network_grid

ANATOMY_GRID = make_network_grid("brain", 2)
VENTRICLE_MARGIN_MM = 10


@dataclass(frozen=True)
class CoarseTemplate:
    """The template resampled to ANATOMY_GRID."""

    brain: np.ndarray
    mask: np.ndarray
    central_mask: np.ndarray
    """The part of `mask` inside the "cube" field of view of Nigri et al. 2020."""
    near_ventricles: np.ndarray


def resample_anatomy(brain: Nifti1Image, template_to_scan: np.ndarray) -> Nifti1Image:
    """Resample the skull-stripped `brain` through `template_to_scan` to the 2 mm template grid."""
    return ANATOMY_GRID.make_image(resample_image(brain, ANATOMY_GRID, template_to_scan, order=1))


def check_registration(
    anatomy: Nifti1Image,
    mask: Nifti1Image,
    template_to_scan: np.ndarray,
    *,
    space: str,
    limits: CheckLimits,
) -> QcResult:
    """Check the brain volume, contrast and alignment of a scan.

    Args:
        anatomy: The output of `resample_anatomy`.
        mask: The brain mask on the scan's uncropped grid.
        template_to_scan: The 4 x 4 affine from template to scan coordinates in mm.
        space: The template name.
        limits: The thresholds of the modality.

    Returns:
        The pass/fail result, with its reason and all measures.
    """
    volume_ml = np.count_nonzero(get_voxels(mask)) * Grid.from_image(mask).voxel_volume_mm3 / 1000
    measures = {
        "BrainVolumeMl": volume_ml,
        **_measure_agreement(get_voxels(anatomy), mask, template_to_scan, space),
        **_measure_pose(template_to_scan),
    }
    measures = {name: round(float(value), 3) for name, value in measures.items()}
    if failure_reason := _find_failure_reason(measures, limits):
        return QcResult(False, failure_reason, measures)
    return QcResult(True, "The brain matches the template in outline and contrast.", measures)


def _find_failure_reason(measures: dict[str, float], limits: CheckLimits) -> str | None:
    """Return the message of the first failed check, or None if all `measures` are within limits."""
    volume_ml = measures["BrainVolumeMl"]
    correlation = measures["Correlation"]
    if not BRAIN_VOLUMES_ML[0] <= volume_ml <= BRAIN_VOLUMES_ML[1]:
        return (
            f"No whole brain was found (the mask holds {volume_ml:.0f} ml): see whether the image "
            "shows a head, and whether its voxel size is right."
        )
    if limits.sign * correlation < limits.min_correlation:
        return (
            f"The image does not look like an aligned {limits.contrast} brain (correlation with "
            f"the template {correlation:+.2f}, needed {limits.sign * limits.min_correlation:+}"
            " or beyond): see whether it is another sequence or body part, or wrongly oriented."
        )
    if measures["RotationDegrees"] > MAX_ROTATION_DEGREES:
        return (
            f"The head lies {measures['RotationDegrees']:.0f} degrees from where the header says, "
            "so left and right cannot be trusted: mend the image's orientation."
        )
    if measures["Coverage"] < limits.min_coverage:
        return (
            f"The scan covers only {measures['Coverage']:.0%} of the central brain (needed "
            f"{limits.min_coverage:.0%}): use a scan of the whole head."
        )
    if measures["Overlap"] < limits.min_overlap:
        return (
            f"The brain's outline does not match the template's (Dice {measures['Overlap']:.2f}, "
            f"needed {limits.min_overlap}): look at the brain mask and the alignment."
        )
    if measures["Stretch"] > MAX_STRETCH:
        return (
            f"The brain had to be stretched {measures['Stretch']:.2f} times more along one axis "
            "than another: see whether the voxel size is right."
        )
    return None


def _measure_agreement(
    anatomy: np.ndarray, mask: Nifti1Image, template_to_scan: np.ndarray, space: str
) -> dict[str, float]:
    """Measure correlation, Dice overlap and coverage within the scan's field of view."""
    template = _load_coarse_template(space)
    label_image = Grid.from_image(mask).make_image(
        (get_voxels(mask) > 0).view(np.uint8) + np.uint8(1)
    )
    labels = resample_image(label_image, ANATOMY_GRID, template_to_scan, order=0)
    field_of_view_mask = labels > 0
    brain = labels == 2
    intersection = brain & template.mask
    # Exclude the boundary, where any two skull-stripped images correlate, and the ventricles, whose
    # enlargement must not fail the check.
    interior = ndimage.minimum_filter(intersection, 5) & ~template.near_ventricles
    return {
        "Correlation": _compute_correlation(
            _apply_band_pass(anatomy, interior), _apply_band_pass(template.brain, interior)
        ),
        "Overlap": 2
        * intersection.sum()
        / max(brain.sum() + (template.mask & field_of_view_mask).sum(), 1),
        "Coverage": field_of_view_mask[template.central_mask].mean(),
    }


def _apply_band_pass(voxels: np.ndarray, interior: np.ndarray) -> np.ndarray:
    """Return the `interior` voxels with noise and bias filtered out, which leaves the anatomy."""
    weights = interior.astype(np.float32)

    def compute_local_mean(width: int) -> np.ndarray:
        total, count = (
            ndimage.uniform_filter(volume, width) for volume in (voxels * weights, weights)
        )
        return total[interior] / count[interior]

    return compute_local_mean(3) - compute_local_mean(15)


def _compute_correlation(first: np.ndarray, second: np.ndarray) -> float:
    if len(first) < 1000 or first.std() < 1e-5:
        return 0.0
    return float(np.corrcoef(first, second)[0, 1])


def _measure_pose(template_to_scan: np.ndarray) -> dict[str, float]:
    left, scales, right = np.linalg.svd(template_to_scan[:3, :3])
    angle = np.degrees(np.arccos(np.clip((np.trace(left @ right) - 1) / 2, -1, 1)))
    return {"RotationDegrees": angle, "Stretch": scales[0] / scales[2]}


@cache
def _load_coarse_template(space: str) -> CoarseTemplate:
    template = load_template(space)
    cube = make_network_grid("cube", 2)
    brain, mask, in_cube = (
        resample_image(image, ANATOMY_GRID, np.eye(4), order=1)
        for image in (
            downsample_image(template.brain, 2),
            downsample_image(template.mask, 2),
            cube.make_image(np.ones(cube.shape, np.float32)),
        )
    )
    ventricles = build_ventricle_mask(ANATOMY_GRID.make_image(brain), VENTRICLE_MARGIN_MM)
    return CoarseTemplate(brain, mask > 0.5, (mask > 0.5) & (in_cube > 0.5), ventricles)
