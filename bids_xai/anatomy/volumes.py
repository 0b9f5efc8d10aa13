"""A scan's volumes against the norms: derived measures, z-scores, centiles and their table."""

import math
from collections.abc import Mapping

import pandas as pd

from bids_xai.anatomy.norms import Covariates, Norm, load_norms
from bids_xai.core.anatomy import HIPPOCAMPUS_LABELS, INFERIOR_HORN_LABELS, INTRACRANIAL
from bids_xai.core.input_spec import IN_MNI
from bids_xai.core.task import to_alphanumeric
from bids_xai.core.volumes import Assessment, Measurement, Volumetry

HIPPOCAMPI = "hippocampi"
OCCUPANCY = "hippocampal_occupancy"
ASYMMETRY = "hippocampal_asymmetry"
RATIO_MEASURES = (OCCUPANCY, f"left_{OCCUPANCY}", f"right_{OCCUPANCY}", ASYMMETRY)
TEMPLATE_SIZED_PREPROCESSORS = ("none", IN_MNI)


def get_measure_name(side: str, region_name: str) -> str:
    """Return the key of a region among the measures.

    >>> get_measure_name("left", "Inferior Lateral Ventricle")
    'left_inferior_lateral_ventricle'
    """
    return "_".join(map(to_alphanumeric, f"{side} {region_name}".split())).lower()


def compute_measures(volumetry: Volumetry) -> dict[str, float]:
    """Return each region's volume and the derived measures by name; NaN where one is rejected."""
    volumes = volumetry.get_volumes()
    measures = {
        get_measure_name(region.side, region.name): volumes[region.label]
        for region in volumetry.regions
    }
    right, left = (volumes[label] for label in HIPPOCAMPUS_LABELS)
    right_horn, left_horn = (volumes[label] for label in INFERIOR_HORN_LABELS)
    right_occupancy = right / (right + right_horn)
    left_occupancy = left / (left + left_horn)
    return measures | {
        HIPPOCAMPI: round(left + right, 1),
        OCCUPANCY: round((left_occupancy + right_occupancy) / 2, 4),
        f"left_{OCCUPANCY}": round(left_occupancy, 4),
        f"right_{OCCUPANCY}": round(right_occupancy, 4),
        ASYMMETRY: round(2 * (left - right) / (left + right), 4),
    }


def estimate_head_size(volumetry: Volumetry) -> float:
    """Return the intracranial volume in mm³, or its estimate from the affine."""
    estimate_mm3 = volumetry.affine_scale * load_norms().template_intracranial_mm3
    return volumetry.intracranial_mm3 or round(estimate_mm3, 1)


def explain_missing_norms(*, age: float | None, preprocessor: str, passed_qc: bool) -> str | None:
    """Return why a scan gets no centiles at all, or None if the norms apply to it."""
    if not passed_qc:
        return "The scan failed its quality check."
    if preprocessor in TEMPLATE_SIZED_PREPROCESSORS:
        return "The scan came in template space, so its volumes are not the person's own."
    if age is None:
        return "The norms need the person's age, which is not known for this scan."
    if not load_norms().supports_age(age):
        youngest, oldest = load_norms().supported_ages
        return f"The norms cover ages {youngest:g} to {oldest:g}, and this person is {age:.3g}."
    return None


def select_normed_measures(volumetry: Volumetry) -> dict[str, float]:
    """Return those of `compute_measures` that have a value and a norm.

    The hippocampal norms are of hippodeep's volumes, which the atlas does not reproduce.
    """
    has_hippodeep = volumetry.hippocampus_method == "hippodeep"
    return {
        name: value
        for name, value in compute_measures(volumetry).items()
        if name in load_norms().volumes and not math.isnan(value)
        if has_hippodeep or "hippocamp" not in name
    }


def assess_volumes(
    volumetry: Volumetry,
    *,
    age: float | None,
    sex: str | None,
    preprocessor: str,
    passed_qc: bool,
    site_norms: Mapping[str, Norm] | None = None,
) -> Assessment:
    """Compare a scan's volumes with those of healthy people.

    Args:
        volumetry: The scan's volumes.
        age: In years, at the scan.
        sex: F, M or None.
        preprocessor: What aligned the scan.
        passed_qc: Whether the scan passed its checks.
        site_norms: Norms that are adapted to the scan's site; by default the general ones.

    Returns:
        Every measure, with a z-score and a centile where a norm applies.
    """
    measurements = {
        name: Measurement(value=None if math.isnan(value) else value)
        for name, value in compute_measures(volumetry).items()
    }
    head_size_mm3 = estimate_head_size(volumetry)
    reason = explain_missing_norms(age=age, preprocessor=preprocessor, passed_qc=passed_qc)
    curves = None
    if reason is None and age is not None:
        norms = site_norms or load_norms().volumes
        covariates = Covariates(age, sex, head_size_mm3)
        normed = select_normed_measures(volumetry)
        measurements |= {
            name: norms[name].evaluate(value, covariates) for name, value in normed.items()
        }
        if HIPPOCAMPI in normed:
            curves = norms[HIPPOCAMPI].compute_curves(covariates, load_norms().supported_ages)
    return Assessment(
        age=age,
        sex=sex,
        head_size_mm3=head_size_mm3,
        measurements=measurements,
        missing_norms_reason=reason,
        hippocampal_curves=curves,
    )


def tabulate_volumes(volumetry: Volumetry, assessment: Assessment) -> pd.DataFrame:
    """Return a row for each region, and a last one for the intracranial volume if it is known."""
    rows = []
    for region in volumetry.regions:
        measurement = assessment.measurements[get_measure_name(region.side, region.name)]
        row = {
            "label": region.label,
            "name": region.name,
            "side": region.side,
            "volume_mm3": region.volume_mm3,
            "z_score": measurement.z_score,
            "centile": measurement.centile,
            "occupancy": None,
            "asymmetry": None,
            "rejection": region.rejection,
        }
        if region.label in HIPPOCAMPUS_LABELS:
            row["occupancy"] = assessment.measurements[f"{region.side}_{OCCUPANCY}"].value
            row["asymmetry"] = assessment.measurements[ASYMMETRY].value
        rows.append(row)
    if volumetry.intracranial_mm3:
        rows.append({"name": INTRACRANIAL, "volume_mm3": volumetry.intracranial_mm3})
    numeric = dict.fromkeys(("volume_mm3", "z_score", "centile", "occupancy", "asymmetry"), float)
    return pd.DataFrame(rows).astype({"label": "Int64"} | numeric)
