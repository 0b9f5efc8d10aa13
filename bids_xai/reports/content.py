"""The data that the report templates render: derivative records, images and tables."""

import math
from dataclasses import dataclass, field
from itertools import product, starmap
from typing import Any

from scipy.special import stdtrit

from bids_xai.anatomy.volumes import HIPPOCAMPI
from bids_xai.core.task import BinaryTask, Task
from bids_xai.core.volumes import Measurement
from bids_xai.evaluation.map_assessment import MapAssessment, assess_maps
from bids_xai.explain.headline import MAX_UNNORMED_REGION_COUNT, MIN_OTHER_SIDE_Z_SCORE, MIN_Z_SCORE
from bids_xai.explain.methods import METHODS, Method
from bids_xai.models.publication import Published
from bids_xai.models.published import find_published
from bids_xai.outputs.records import (
    Check,
    ClassDifference,
    Evaluation,
    MapInfo,
    Prediction,
    Visit,
    VolumesInfo,
)
from bids_xai.reports.volume import Volume

Row = dict[str, Any]
"""A row of a TSV file, with None for n/a."""
Point = tuple[float, ...]
"""RAS millimetres."""
DISAGREEMENT_MM = 25
COMPARED_FINDING_COUNT = 3
LOW_CENTILE = 5
BORDERLINE_CENTILE = 25
"""A volume between the two centiles contradicts neither class."""
DAYS_PER_YEAR = 365.25


@dataclass(frozen=True)
class Table:
    rows: list[Row]
    tsv: str
    """The path of the TSV file with these rows, relative to the report."""


@dataclass(frozen=True, eq=False, kw_only=True)
class Map:
    """One explainer's evidence, in template space."""

    info: MapInfo
    values: Volume
    field_of_view_mask: Volume
    regions: Table
    standard_error: Volume | None = None
    log_odds: Volume | None = None
    is_unsupported: bool = False
    """True if a more reliable test finds nothing, so this map may be noise."""

    @property
    def method(self) -> Method:
        return METHODS[self.info.explainer]

    @property
    def units(self) -> str:
        return self.info.units or self.info.scale or "arbitrary"

    @property
    def by_patch(self) -> bool:
        return self.method.by_patch

    @property
    def findings(self) -> list[Row]:
        """The rows of the regions that stand out (column `clear`)."""
        return [row for row in self.regions.rows if row["clear"]]

    @property
    def z_score_limits(self) -> tuple[float, float] | None:
        """The z-scores from which a region, and the leading one's other side, stand out.

        None if the regions have no z-scores.
        """
        return None if self.info.norm_age is None else (MIN_Z_SCORE, MIN_OTHER_SIDE_Z_SCORE)

    @property
    def resolves_hemispheres(self) -> bool:
        """False for a 2D+C network's feature maps, which are identical on every slice."""
        return self.method.uses_voxel_gradients or not self.info.architecture.endswith("-2dc")

    def compute_interval(self, row: Row) -> tuple[float, float] | None:
        """Return the 95% interval by which the region in `row` is tested, or None if undefined.

        It is in log-odds for a classifier, and in the map's units for a regression.
        """
        trial_count = len(self.info.trials or ()) or self.info.reference_count or 0
        key = "evidence" if self.info.task.unit else "log_odds"
        standard_error = row.get(
            "log_odds_standard_error" if key == "log_odds" else "standard_error"
        )
        if standard_error is None or trial_count < 2:
            return None
        half_width = stdtrit(trial_count - 1, 0.975) * standard_error
        return row[key] - half_width, row[key] + half_width

    @property
    def has_healthy_references(self) -> bool:
        """Whether the references are the public healthy scans, for either predicted class."""
        return self.info.reference_kind == "healthy"


@dataclass(frozen=True)
class Result:
    """One model's prediction and maps for one scan."""

    prediction: Prediction
    maps: list[Map] = field(default_factory=list)
    """In descending order of reliability. The first is the primary map."""

    @property
    def published(self) -> Published | None:
        return find_published(self.prediction.published)

    @property
    def region_naming_map(self) -> Map | None:
        """The primary map if it is a Swap Test. No other localises well enough to name regions."""
        return next((evidence for evidence in self.maps if evidence.method.needs_references), None)

    @property
    def targets_positive_class(self) -> bool:
        """Whether the report lists evidence toward the positive class."""
        return self.maps[0].info.targets_positive_class(self.prediction)

    @property
    def headline(self) -> list[Row]:
        """The rows of `region_naming_map` that the report names first."""
        evidence = self.region_naming_map
        if evidence is None or evidence.info.headline_regions is None:  # absent before 0.3.0
            return self.select_findings(agreeing=True)[:MAX_UNNORMED_REGION_COUNT]
        rows_by_label = {row["label"]: row for row in evidence.regions.rows}
        return [rows_by_label[label] for label in evidence.info.headline_regions]

    def select_findings(self, *, agreeing: bool, evidence_map: Map | None = None) -> list[Row]:
        """Return the findings that point toward the target class if `agreeing`, else away from it.

        `evidence_map` defaults to `region_naming_map`.
        """
        select_positive = self.targets_positive_class == agreeing
        evidence = evidence_map or self.region_naming_map
        return (
            [row for row in evidence.findings if (row["evidence"] > 0) == select_positive]
            if evidence
            else []
        )

    @property
    def focus_mm(self) -> Point:
        """The point at which the figures are sliced."""
        if findings := self._list_leading_findings(self.maps[0]):
            return _get_peak_mm(findings[0])
        return self.maps[0].info.peak_template_coordinates or (0, 0, 0)

    @property
    def disagreeing_maps(self) -> list[Map]:
        """The other maps whose first findings all lie apart from the primary map's findings."""
        primary_map, *other_maps = self.maps
        primary_findings = self._list_leading_findings(primary_map)
        return [
            evidence
            for evidence in other_maps
            if primary_findings
            and not evidence.method.against_first_visit
            and evidence.method.name != primary_map.method.refines
            and (findings := self._list_leading_findings(evidence)[:COMPARED_FINDING_COUNT])
            and not any(starmap(_is_same_location, product(findings, primary_findings)))
        ]

    def _list_leading_findings(self, evidence: Map) -> list[Row]:
        """Return the agreeing findings of `evidence`, or the opposing ones if it has none."""
        agreeing = self.select_findings(agreeing=True, evidence_map=evidence)
        return agreeing or self.select_findings(agreeing=False, evidence_map=evidence)


def _get_peak_mm(row: Row) -> Point:
    return row["peak_x"], row["peak_y"], row["peak_z"]


def _is_same_location(row: Row, other: Row) -> bool:
    """Return whether two findings are one region, or have peaks within `DISAGREEMENT_MM`.

    Distance alone is not enough: the peak of a region that was swapped whole is its centre.
    """
    if row["name"] and (row["name"], row["side"]) == (other["name"], other["side"]):
        return True
    return math.dist(_get_peak_mm(row), _get_peak_mm(other)) <= DISAGREEMENT_MM


@dataclass(frozen=True)
class TemplateImage:
    """The template's name and brain image, for use in figures."""

    name: str
    brain: Volume


@dataclass(frozen=True, kw_only=True)
class Images:
    """One scan's images, with intensities from 0 to 1."""

    margin: Volume
    mask: Volume
    """On the grid of `margin`."""
    anatomy: Volume
    """The stripped brain in template space."""
    fine_anatomy: Volume | None
    """A network's input, which may have a higher resolution than `anatomy`."""
    template: TemplateImage
    labels: Volume | None = None
    """The atlas labels fitted to this scan, in template space."""


@dataclass(frozen=True)
class Volumes:
    """One scan's regional volumes."""

    table: Table
    """One row per region."""
    info: VolumesInfo | None
    """None for volumes of release 0.2.0."""

    @property
    def hippocampi(self) -> Measurement | None:
        """Both sides together."""
        return self.info.assessment.measurements[HIPPOCAMPI] if self.info else None

    def get_rows(self, labels: tuple[int, ...]) -> list[Row]:
        """Return the rows of a structure's `labels`, with the left side first."""
        rows = (row for row in self.table.rows if row["label"] in labels)
        return sorted(rows, key=lambda row: row["side"])

    def disagrees_with(self, prediction: Prediction) -> bool:
        """Return whether only one of the hippocampal centile and a score of AD is abnormal."""
        centile = self.hippocampi.centile if self.hippocampi else None
        if centile is None or prediction.task.classes != BinaryTask().classes:
            return False
        return centile > BORDERLINE_CENTILE if prediction.is_positive else centile < LOW_CENTILE


@dataclass(frozen=True, kw_only=True)
class ScanSection:
    """The content of one scan's section in the participant report."""

    stem: str
    modality: str
    check: Check
    results: list[Result]
    images: Images | None = None
    motion: Table | None = None
    visit: Visit | None = None
    volumes: Volumes | None = None

    @property
    def detailed_results(self) -> list[Result]:
        """The results that get a card. If any model has maps, those without are omitted."""
        return [result for result in self.results if result.maps] or self.results

    @property
    def years(self) -> float | None:
        """The time since the participant's first visit, or None if it is unknown."""
        return (
            None if not self.visit or self.visit.days is None else self.visit.days / DAYS_PER_YEAR
        )

    @property
    def label(self) -> str:
        """The BIDS entities that distinguish this scan from the participant's other scans."""
        return " ".join(self.stem.split("_")[1:]) or self.modality

    @property
    def anchor(self) -> str:
        return f"{self.stem}_{self.modality}"

    @property
    def session(self) -> str | None:
        return next((part for part in self.stem.split("_") if part.startswith("ses-")), None)


@dataclass(frozen=True)
class ParticipantReport:
    participant_id: str
    scans: list[ScanSection]
    """In chronological order."""
    messages: list[str]
    date: str
    has_group_report: bool

    @property
    def summary_scan(self) -> ScanSection:
        """The scan of the first printed sheet: the last of those with the most complete results."""
        return max(
            reversed(self.scans),
            key=lambda scan: (
                bool(scan.results),
                any(result.maps for result in scan.results),
                bool(scan.volumes),
            ),
        )


@dataclass(frozen=True, kw_only=True)
class Difference:
    """The statistical comparison of the two classes' maps."""

    info: ClassDifference
    regions: Table | None
    significant: Map | None
    """The t statistic, where its corrected p-value is below 0.05."""
    template: TemplateImage


@dataclass(frozen=True, kw_only=True)
class ScoresSection:
    """One model's scores for all scans of the cohort, or the scans that have no model."""

    name: str
    task: Task
    review: Table
    groups: Table | None
    """The score quartiles by diagnosis, of participants that the model was not trained on."""
    scores: dict[str, list[float]]
    score_title: str
    differences: list[Difference]
    has_change_maps: bool
    """Whether participant level has mapped the change between visits."""


@dataclass(frozen=True, kw_only=True)
class ModelSection:
    """One model's evaluation on the cohort."""

    evaluation: Evaluation
    tables: dict[str, Table]
    """Those of `group_tables.build_summary_tables` that are not empty."""
    mean_maps: list[Map]
    template: TemplateImage | None
    scores: ScoresSection

    @property
    def test_rows(self) -> list[Row]:
        return [row for row in self.scores.review.rows if row["split"] == "test"]

    @property
    def map_assessments(self) -> dict[str, MapAssessment]:
        model_works = self.evaluation.is_shown_to_work
        summaries = self.evaluation.explanations
        return {
            name: assess_maps(summaries[name], model_works=model_works)
            for name in METHODS
            if name in summaries
        }

    @property
    def published(self) -> Published | None:
        return find_published(self.evaluation.model.published)


@dataclass(frozen=True)
class GroupReport:
    models: list[ModelSection]
    summaries: list[ScoresSection]
    """The sections of the models that have not been evaluated against labels."""
    comparison: Table | None
    pairs: Table | None
    best_models: set[str]
    """The models that won a comparison."""
    tables: dict[str, str]
    """The relative paths of the TSV files for statistical analysis, by title."""
    simulated: list[str]
    date: str | None
