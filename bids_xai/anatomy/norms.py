"""The normative model: what a measure should be at a given age, sex and head size.

A norm is a Bayesian linear regression on the logarithm of the shifted measure. Its predictive
variance adds the spread among people to the uncertainty of the coefficients, which includes the
offset of an unknown scanner. Controls from one site update the coefficients and the spread.

`benchmarks/fit_norms.py` writes the coefficients to norms.json. An unknown sex takes the midpoint
of the two sexes, and a scan without an intracranial volume takes its head size from the affine.
"""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from typing import Self

import msgspec
import numpy as np
from msgspec import Struct
from msgspec.structs import replace
from numpy.typing import ArrayLike
from scipy.special import ndtr, ndtri

from bids_xai.core.volumes import CentileCurves, Measurement

NORMS_PATH = Path(__file__).with_name("norms.json")
TERMS = ("intercept", "decades", "late_decades", "sex", "log_head_size")
REFERENCE_AGE = 50
KNOT_AGE = 55
KNOT_WIDTH_YEARS = 4
"""The curve bends around the knot. It is straight beyond it, and so in extrapolation."""
REFERENCE_HEAD_SIZE_MM3 = 1.5e6
SEX_CODES = {"F": -0.5, "M": 0.5}
PRIOR_PARTICIPANT_COUNT = 20
"""The weight of the norm's spread against that of a site's controls."""
MAX_CONTROL_Z_SCORE = 3.5
"""A control's deviation is clipped to this, so that one misdiagnosis cannot move a site."""
CURVE_CENTILES = (5, 25, 50, 75, 95)
CURVE_POINT_COUNT = 25


@dataclass(frozen=True)
class Covariates:
    age: float
    sex: str | None = None
    """F or M. With None, the norm is midway between the sexes."""
    head_size_mm3: float = REFERENCE_HEAD_SIZE_MM3


def build_design(covariates: list[Covariates]) -> np.ndarray:
    """Return the design matrix: a row for each of `covariates`, a column for each of `TERMS`."""
    rows = [
        [
            1,
            (item.age - REFERENCE_AGE) / 10,
            np.logaddexp(0, (item.age - KNOT_AGE) / KNOT_WIDTH_YEARS) * KNOT_WIDTH_YEARS / 10,
            SEX_CODES.get(item.sex or "", 0),
            math.log(item.head_size_mm3 / REFERENCE_HEAD_SIZE_MM3),
        ]
        for item in covariates
    ]
    return np.array(rows).reshape(-1, len(TERMS))


@dataclass(frozen=True)
class ControlSums:
    """The sufficient statistics of controls for one norm. Subtracting leaves some of them out."""

    count: int
    products: np.ndarray
    """Of the weighted columns: the design's, and last the residual."""

    def __sub__(self, other: "ControlSums") -> "ControlSums":
        return ControlSums(self.count - other.count, self.products - other.products)


class Norm(Struct, frozen=True, kw_only=True):
    """The distribution of one measure in healthy people."""

    shift: float
    sign: int
    """The regression is on sign * log(sign * value + shift); -1 suits a long lower tail."""
    coefficients: list[float]
    covariance: list[list[float]]
    residual_sd: float

    def transform(self, values: ArrayLike) -> np.ndarray:
        """Map `values` to the scale of the regression."""
        return self.sign * np.log((self.sign * np.asarray(values) + self.shift).clip(1e-6))

    def predict(self, design: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Return the predictive mean and standard deviation for each row of `design`."""
        variances = np.einsum("ni,ij,nj->n", design, self.covariance, design)
        return design @ self.coefficients, np.sqrt(variances + self.residual_sd**2)

    def compute_z_score(self, value: float, covariates: Covariates) -> float:
        """Return the z-score of `value` among healthy people like `covariates`."""
        mean, standard_deviation = self.predict(build_design([covariates]))
        return ((self.transform(value) - mean) / standard_deviation).item()

    def evaluate(self, value: float, covariates: Covariates) -> Measurement:
        """Return `value` with its z-score and centile among healthy people like `covariates`."""
        z_score = self.compute_z_score(value, covariates)
        centile = 100 * float(ndtr(z_score))
        return Measurement(value=value, z_score=round(z_score, 2), centile=round(centile, 2))

    def compute_curves(self, covariates: Covariates, ages: tuple[float, float]) -> CentileCurves:
        """Return the centiles over the range `ages`, at the sex and head size of `covariates`."""
        points = np.linspace(*ages, CURVE_POINT_COUNT).round(1).tolist()
        design = build_design(
            [Covariates(x, covariates.sex, covariates.head_size_mm3) for x in points]
        )
        mean, standard_deviation = self.predict(design)
        values = {}
        for centile in CURVE_CENTILES:
            transformed = mean + ndtri(centile / 100) * standard_deviation
            curve = self.sign * (np.exp(self.sign * transformed) - self.shift)
            values[str(centile)] = curve.round(1).tolist()
        return CentileCurves(ages=points, values=values)

    def sum_controls(self, values: np.ndarray, design: np.ndarray) -> ControlSums:
        """Summarise the controls with these `values` and rows of `design`; NaN is left out."""
        is_known = ~np.isnan(values)
        design = design[is_known]
        mean, standard_deviation = self.predict(design)
        limit = MAX_CONTROL_Z_SCORE * standard_deviation
        residuals = (self.transform(values[is_known]) - mean).clip(-limit, limit)
        columns = np.c_[design, residuals] / self.residual_sd
        return ControlSums(len(design), columns.T @ columns)

    def adapt(self, controls: ControlSums) -> Self:
        """Return the posterior norm of the site that `controls` come from."""
        gram = controls.products[:-1, :-1]
        prior = np.array(self.covariance)
        covariance = np.linalg.solve(np.eye(len(prior)) + prior @ gram, prior)
        change = covariance @ controls.products[:-1, -1]
        weights = np.r_[-change, 1]
        squared_error = weights @ controls.products @ weights
        freedom = controls.count - np.trace(covariance @ gram)
        variance_ratio = (PRIOR_PARTICIPANT_COUNT + squared_error) / (
            PRIOR_PARTICIPANT_COUNT + freedom
        )
        return replace(
            self,
            coefficients=(self.coefficients + change).tolist(),
            covariance=covariance.tolist(),
            residual_sd=self.residual_sd * math.sqrt(variance_ratio),
        )


class EvidenceNorms(Struct, frozen=True, kw_only=True):
    """The norms of `total_log_odds` in one explainer's maps of one model, for each region.

    They are fitted to the same people, so they share one covariance up to its scale.
    """

    participant_count: int
    patch_size_mm: float
    shift: float
    unit_covariance: list[list[float]]
    """The covariance of the coefficients for a residual standard deviation of 1."""
    scanner_sd: float
    """The offset that another scanner may add in any region, however little it varies in IXI."""
    labels: list[int]
    """The regions, in the order of the following lists."""
    coefficients: list[list[float]]
    residual_sds: list[float]
    group_offsets: dict[str, list[float]]
    """The change of the intercept, by the name of the group of healthy reference heads."""
    group_sds: dict[str, list[float]]
    """The spread of that change among people, which adds to the residual."""

    def get_norm(self, label: int, group: str) -> Norm:
        """Return the norm of the region `label` in maps against the reference heads `group`."""
        index = self.labels.index(label)
        intercept, *slopes = self.coefficients[index]
        covariance = np.array(self.unit_covariance) * self.residual_sds[index] ** 2
        covariance[0, 0] += self.scanner_sd**2
        return Norm(
            shift=self.shift,
            sign=1,
            coefficients=[intercept + self.group_offsets[group][index], *slopes],
            covariance=covariance.tolist(),
            residual_sd=math.hypot(self.residual_sds[index], self.group_sds[group][index]),
        )

    def compute_z_scores(
        self, totals: Mapping[int, float], *, group: str, age: float
    ) -> dict[int, float]:
        """Return the z-score at `age` of each of `totals`, by label, in a map against `group`."""
        return {
            label: self.get_norm(label, group).compute_z_score(totals[label], Covariates(age))
            for label in self.labels
            if label in totals
        }


class NormSet(Struct, frozen=True, kw_only=True):
    """The content of `norms.json`, which `benchmarks/fit_norms.py` writes."""

    credit: str
    participant_count: int
    fitted_ages: tuple[float, float]
    supported_ages: tuple[float, float]
    """Other ages get no centile."""
    template_intracranial_mm3: float
    """Times the affine's determinant, it estimates the head size of a scan without an ICV."""
    volumes: dict[str, Norm]
    """By the measure's name, as in `compute_measures`."""
    scores: dict[str, Norm]
    """By the name of a published model."""
    evidence: dict[str, dict[str, EvidenceNorms]] = {}
    """By the name of a published model, then of an explainer."""

    def supports_age(self, age: float) -> bool:
        """Return whether `age`, in years, is within `supported_ages`."""
        return self.supported_ages[0] <= age <= self.supported_ages[1]


@cache
def load_norms() -> NormSet:
    """Read the norms that come with bids_xai."""
    return msgspec.json.decode(NORMS_PATH.read_bytes(), type=NormSet)
