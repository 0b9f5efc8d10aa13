"""Fit the normative model, and measure its calibration by cross-validation.

    bids_xai IXI OUT participant --explainer none
    python benchmarks/fit_norms.py OUT --write

    BIDS_XAI_HOME=READ_ONLY_WITH_DEFAULT_GROUP bids_xai IXI DEFAULT_MAPS participant
    bids_xai IXI MATCHED_MAPS participant
    python benchmarks/fit_norms.py --maps DEFAULT_MAPS MATCHED_MAPS --write

The first fits the volumes and the score, and the second the evidence in each region. Each
participant must be healthy, with one T1w scan, an age and a sex. Refit both whenever the revision
of the step "segment" changes, and the evidence whenever the maps do.

The evidence is fitted to the maps against the default group of reference heads. Each other group
needs some of the same people, whose differences give its offset and its added spread. Their ages
in that run only select the group.

An evidence norm regresses log(1 + `total_log_odds`) on age. Unlike a mean, the total is small for a
small region that only shares a patch with a finding. The released norms use 54 heads: 35 aged 60 to
82 and 19 aged 21 to 59. The younger group's offset uses 10 of them, and the older group's 18. The
cross-validation has ten folds.
"""

import argparse
import re
from pathlib import Path

import msgspec
import numpy as np
import pandas as pd
from region_tables import RegionMap, read_region_maps
from sklearn.linear_model import HuberRegressor
from sklearn.model_selection import KFold
from timing import print_table

from bids_xai.anatomy.norms import (
    NORMS_PATH,
    TERMS,
    Covariates,
    EvidenceNorms,
    Norm,
    NormSet,
    build_design,
    load_norms,
)
from bids_xai.anatomy.volumes import (
    ASYMMETRY,
    HIPPOCAMPI,
    RATIO_MEASURES,
    compute_measures,
    get_measure_name,
)
from bids_xai.core.anatomy import REPORTED_STRUCTURES
from bids_xai.explain.headline import rank_by_z_score
from bids_xai.models.healthy_heads import DEFAULT_GROUP, HEALTHY_GROUPS
from bids_xai.models.qiu2022 import QIU2022
from bids_xai.outputs.records import Prediction, SegmentationInfo
from bids_xai.outputs.storage import read_record

CREDIT = (
    "Fitted to heads of the IXI dataset (brain-development.org/ixi-dataset), downsampled by CBICA, "
    "University of Pennsylvania; CC BY-SA 3.0 (creativecommons.org/licenses/by-sa/3.0)."
)
SCORE = QIU2022.card.name
MIN_AGE = 18
EXTRAPOLATION_YEARS = 10
HUBER_THRESHOLD = 2.0
MAX_RESIDUAL_SDS = 3
SITE_OFFSET_SD = 0.5
"""How far another scanner may move a norm, in residual standard deviations."""
WEAK_BORDER_SITE_OFFSET_SD = 0.7
"""The same for the amygdala and the thalamus, whose borders have little contrast."""
SITE_SLOPE_SD = 0.25
"""The same for each decade of old age, where the cohort has few people."""
SCORE_SITE_SLOPE_SD = 1.0
"""Gives the score at age 70 about the spread of its authors' 2,026 controls from many sites."""
HORN_SHIFT_MM3 = 30
EVIDENCE_EXPLAINERS = ("refined-swap", "swap")
EVIDENCE_SHIFT = 1.0
"""In log-odds. It shortens the upper tail of the ventricles, and hardly changes small totals."""
EVIDENCE_SCANNER_SD = 0.04
"""In log-odds: about the largest change of a total under another pose, contrast or shading."""
EVIDENCE_SITE_SLOPE_SD = 0.5
AGE_TERM_COUNT = TERMS.index("sex")


def read_cohort(output_directory: Path) -> tuple[pd.DataFrame, list[str]]:
    """Return a row of covariates and measures for each participant, and the measures to fit."""
    rows = []
    for path in sorted(output_directory.glob(f"sub-*/anat/*_model-{SCORE}_prediction.json")):
        prediction = read_record(path, Prediction)
        segmentation_path = path.with_name(path.name.split("_model-")[0] + "_seg-cerebra_dseg.json")
        volumetry = read_record(segmentation_path, SegmentationInfo).volumetry
        assert volumetry.hippocampus_method == "hippodeep", f"{path}: run with hippodeep's weights"
        rows.append(
            compute_measures(volumetry)
            | {"age": prediction.age, "sex": prediction.sex, SCORE: prediction.score}
            | {"icv": volumetry.intracranial_mm3, "affine_scale": volumetry.affine_scale}
        )
    labels = [label for labels in REPORTED_STRUCTURES.values() for label in labels]
    regions = [region for region in volumetry.regions if region.label in labels]
    names = [get_measure_name(region.side, region.name) for region in regions]
    return pd.DataFrame(rows).dropna(subset="icv"), [HIPPOCAMPI, *sorted(names), *RATIO_MEASURES]


def list_covariates(table: pd.DataFrame) -> list[Covariates]:
    return [Covariates(*row) for row in zip(table.age, table.sex, table.icv, strict=True)]


def choose_transform(name: str) -> tuple[int, float]:
    """Return the sign and the shift under which a measure's residuals are about symmetric."""
    if name == ASYMMETRY:
        return 1, 10
    if name in RATIO_MEASURES:
        return -1, 1.01
    if name == SCORE:
        return 1, 0.5
    return 1, HORN_SHIFT_MM3 if "inferior" in name else 0


def fit_regression(design: np.ndarray, targets: np.ndarray) -> tuple[np.ndarray, float]:
    """Return the robust coefficients, padded to `TERMS`, and the residual variance."""
    regression = HuberRegressor(epsilon=HUBER_THRESHOLD, alpha=0, fit_intercept=False, max_iter=999)
    residuals = targets - regression.fit(design, targets).predict(design)
    limit = MAX_RESIDUAL_SDS * residuals.std()
    term_count = design.shape[1]
    variance = np.square(residuals.clip(-limit, limit)).sum() / (len(targets) - term_count)
    return np.pad(regression.coef_, (0, len(TERMS) - term_count)), variance


def compute_unit_covariance(design: np.ndarray, *, offset_sd: float, slope_sd: float) -> np.ndarray:
    """Return the coefficients' covariance at unit variance, with allowances for another site."""
    covariance = np.pad(np.linalg.inv(design.T @ design), (0, len(TERMS) - design.shape[1]))
    site_sds = {"intercept": offset_sd, "late_decades": slope_sd}
    return covariance + np.diag([site_sds.get(term, 0) ** 2 for term in TERMS])


def fit_norm(table: pd.DataFrame, name: str) -> Norm:
    table = table.dropna(subset=name)
    sign, shift = choose_transform(name)
    unfitted = Norm(shift=shift, sign=sign, coefficients=[], covariance=[], residual_sd=0)
    targets = unfitted.transform(table[name].to_numpy())
    # The score and the asymmetry depend on age alone.
    term_count = AGE_TERM_COUNT if name in (SCORE, ASYMMETRY) else len(TERMS)
    design = build_design(list_covariates(table))[:, :term_count]
    coefficients, variance = fit_regression(design, targets)
    has_weak_border = name.endswith(("amygdala", "thalamus"))
    covariance = compute_unit_covariance(
        design,
        offset_sd=WEAK_BORDER_SITE_OFFSET_SD if has_weak_border else SITE_OFFSET_SD,
        slope_sd=SCORE_SITE_SLOPE_SD if name == SCORE else SITE_SLOPE_SD,
    )
    return msgspec.structs.replace(
        unfitted,
        coefficients=round_values(coefficients),
        covariance=[round_values(row) for row in variance * covariance],
        residual_sd=round_values([np.sqrt(variance)])[0],
    )


def round_values(values) -> list[float]:
    return [float(f"{value:.6g}") for value in values]


def cross_validate(table: pd.DataFrame, name: str) -> np.ndarray:
    """Return each participant's z-score under a norm that was fitted without them."""
    table = table.dropna(subset=name)
    z_scores = np.zeros(len(table))
    for train, test in KFold(10, shuffle=True, random_state=0).split(table):
        norm = fit_norm(table.iloc[train], name)
        mean, standard_deviation = norm.predict(build_design(list_covariates(table.iloc[test])))
        z_scores[test] = (norm.transform(table[name].iloc[test]) - mean) / standard_deviation
    return z_scores


def build_norm_set(table: pd.DataFrame, names: list[str]) -> NormSet:
    return NormSet(
        credit=CREDIT,
        participant_count=len(table),
        fitted_ages=(float(table.age.min()), float(table.age.max())),
        supported_ages=(MIN_AGE, round(table.age.max()) + EXTRAPOLATION_YEARS),
        template_intracranial_mm3=round((table.icv / table.affine_scale).median()),
        volumes={name: fit_norm(table, name) for name in names},
        scores={SCORE: fit_norm(table, SCORE)},
        evidence=load_norms().evidence,
    )


def tabulate_evidence(maps: list[RegionMap], group: str) -> pd.DataFrame:
    """Return the transformed totals of the `maps` against `group`, by participant and label."""
    totals = {item.participant_id: item.totals for item in maps if item.group == group}
    if not totals:
        raise SystemExit(f"--maps has no map against the reference heads aged {group}.")
    return np.log(pd.DataFrame(totals).T.sort_index(axis=1).fillna(0) + EVIDENCE_SHIFT)


def fit_evidence_norms(maps: list[RegionMap]) -> EvidenceNorms:
    """Fit one explainer's norms by age alone, since the maps are in template space."""
    default_maps = [item for item in maps if item.group == DEFAULT_GROUP.name]
    targets = tabulate_evidence(maps, DEFAULT_GROUP.name)
    design = build_design([Covariates(item.age) for item in default_maps])[:, :AGE_TERM_COUNT]
    coefficients, variances = zip(
        *(fit_regression(design, targets[label].to_numpy()) for label in targets), strict=True
    )
    # Few people are old, so both sides of a structure share one variance.
    names = maps[0].table.set_index("label").name
    pooled_variances = pd.Series(variances, targets.columns).groupby(names).transform("mean")
    covariance = compute_unit_covariance(
        design, offset_sd=SITE_OFFSET_SD, slope_sd=EVIDENCE_SITE_SLOPE_SD
    )
    differences = {
        group.name: tabulate_evidence(maps, group.name) - targets for group in HEALTHY_GROUPS
    }
    return EvidenceNorms(
        participant_count=len(targets),
        patch_size_mm=maps[0].info.patch_size,
        shift=EVIDENCE_SHIFT,
        unit_covariance=[round_values(row) for row in covariance],
        scanner_sd=EVIDENCE_SCANNER_SD / EVIDENCE_SHIFT,
        labels=targets.columns.tolist(),
        coefficients=np.round(coefficients, 5).tolist(),
        residual_sds=np.sqrt(pooled_variances).round(5).tolist(),
        group_offsets={name: rows.mean().round(5).tolist() for name, rows in differences.items()},
        group_sds={name: rows.std().round(5).tolist() for name, rows in differences.items()},
    )


def cross_validate_evidence(maps: list[RegionMap]) -> pd.Series:
    """Return, by group, whether a region of each map stands out under norms fitted without it."""
    participant_ids = np.unique([item.participant_id for item in maps])
    results = []
    for train, _ in KFold(10, shuffle=True, random_state=0).split(participant_ids):
        training_ids = set(participant_ids[train])
        norms = fit_evidence_norms([item for item in maps if item.participant_id in training_ids])
        for item in maps:
            if item.participant_id not in training_ids:
                z_scores = norms.compute_z_scores(item.totals, group=item.group, age=item.age)
                results.append((item.group, rank_by_z_score(item.table, z_scores).clear.any()))
    return pd.DataFrame(results, columns=["group", "stands_out"]).set_index("group").stands_out


def refit_volumes(output_directory: Path) -> NormSet:
    table, names = read_cohort(output_directory)
    z_scores = {name: cross_validate(table, name) for name in [*names, SCORE]}
    print_table(
        ["Measure", "People", "Between the 5th and 95th centiles, %"],
        ([name, len(z), 100 * np.mean(abs(z) < 1.645)] for name, z in z_scores.items()),
    )
    return build_norm_set(table, names)


def refit_evidence(output_directories: list[Path]) -> dict[str, EvidenceNorms]:
    norms = {}
    rows = []
    for explainer in EVIDENCE_EXPLAINERS:
        maps_by_key = {
            (item.participant_id, item.group): item
            for directory in output_directories
            for item in read_region_maps(directory, explainer)
        }
        maps = list(maps_by_key.values())
        norms[explainer] = fit_evidence_norms(maps)
        for group, stands_out in cross_validate_evidence(maps).groupby("group"):
            rows.append([explainer, group, len(stands_out), int((~stands_out).sum())])
    print_table(["Explainer", "References", "People", "With an empty headline"], rows)
    return norms


def write_norms(norm_set: NormSet) -> None:
    """Write `norms.json`, with each list of numbers on one line."""
    content = msgspec.json.format(msgspec.json.encode(norm_set), indent=1).decode()
    content = re.sub(r"\[\n([^][{}]*)\]", lambda match: f"[{' '.join(match[1].split())}]", content)
    NORMS_PATH.write_text(content + "\n")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("output_directory", type=Path, nargs="?", help="refit volumes and score")
    parser.add_argument("--maps", type=Path, nargs="+", help="refit the evidence")
    parser.add_argument("--write", action="store_true", help=f"replace {NORMS_PATH.name}")
    options = parser.parse_args()
    if not (options.output_directory or options.maps):
        parser.error("give output_directory, --maps or both")
    norm_set = refit_volumes(options.output_directory) if options.output_directory else load_norms()
    if options.maps:
        norm_set = msgspec.structs.replace(norm_set, evidence={SCORE: refit_evidence(options.maps)})
    if options.write:
        write_norms(norm_set)


if __name__ == "__main__":
    main()
