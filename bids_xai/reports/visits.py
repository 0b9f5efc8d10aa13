"""Longitudinal content: the order of visits, and time series of scores, evidence and volumes."""

import math
import re
from collections.abc import Iterable, Iterator
from dataclasses import dataclass

from bids_xai.core.anatomy import HIPPOCAMPUS_LABELS
from bids_xai.reports.content import Map, Point, Result, ScanSection
from bids_xai.reports.formatting import format_region
from bids_xai.reports.volume import AXIAL, CORONAL, SAGITTAL

MAX_REGION_COUNT = 4
MAX_COLUMN_COUNT = 6
MAX_PUBLISHED_SCORE = 2
"""The upper end of the score axis, unless a score exceeds it."""


@dataclass(frozen=True, kw_only=True)
class TimeSeries:
    """The data and axis settings of one chart over a participant's visits."""

    name: str
    title: str
    series: dict[str, list[tuple[float, float]]]
    is_ordered: bool
    ticks: dict[float, str]
    """The session label at each x position; empty if the x axis is in years."""
    x_title: str
    y_title: str
    limits: tuple[float | None, float | None] = (None, None)
    level: float | None = None
    """The y value of a horizontal reference line."""


@dataclass(frozen=True)
class MapSeries:
    """One model's maps by one explainer, for each visit."""

    maps: list[tuple[ScanSection, Map]]
    point_mm: Point

    @property
    def is_comparable(self) -> bool:
        """Whether all maps have the same references and patch size."""
        configurations = {
            (evidence.info.reference_set, evidence.info.reference_scan, evidence.info.patch_size)
            for _, evidence in self.maps
        }
        return len(configurations) == 1

    @property
    def axes(self) -> list[int]:
        """The slice axes of each map. Fewer than three maps get several, to fill the figure."""
        return {1: [SAGITTAL, CORONAL, AXIAL], 2: [CORONAL, AXIAL]}.get(len(self.maps), [CORONAL])

    @property
    def column_count(self) -> int:
        """The number of tiles per row that leaves the fewest cells empty."""
        tile_count = len(self.maps) * len(self.axes)
        return math.ceil(tile_count / math.ceil(tile_count / MAX_COLUMN_COUNT))


def sort_scans(scans: list[ScanSection]) -> list[ScanSection]:
    """Return `scans` in visit order if it is known, else by session label (ses-2 before ses-10)."""
    is_order_known = all(_get_visit_rank(scan) is not None for scan in scans)

    def get_sort_key(scan: ScanSection) -> tuple[float, str, str, str]:
        label = re.sub(r"\d+", lambda digits: digits[0].zfill(12), scan.session or "")
        return (_get_visit_rank(scan) or 0) * is_order_known, label, scan.modality, scan.stem

    return sorted(scans, key=get_sort_key)


def _get_visit_rank(scan: ScanSection) -> int | None:
    return scan.visit.rank if scan.visit else None


def build_map_series(scans: list[ScanSection]) -> Iterator[MapSeries]:
    """Yield the primary maps and the change maps of each model with maps for several `scans`."""
    for results in _group_results_by_model(scans).values():
        if (
            len(results_with_maps := [(scan, result) for scan, result in results if result.maps])
            > 1
        ):
            last_result = results_with_maps[-1][1]
            for explainer in (last_result.maps[0].info.explainer, "change"):
                maps = [
                    (scan, evidence)
                    for scan, result in results_with_maps
                    for evidence in result.maps
                    if evidence.info.explainer == explainer
                ]
                if maps:
                    yield MapSeries(maps, last_result.focus_mm)


def build_time_series(scans: list[ScanSection]) -> Iterator[TimeSeries]:
    """Yield the time series of scores, regional evidence and hippocampal volumes of `scans`.

    Yields nothing for fewer than two sessions.
    """
    scans = [scan for scan in scans if scan.session and (scan.results or scan.volumes)]
    sessions = list(dict.fromkeys(str(scan.session) for scan in scans))
    if len(sessions) < 2:
        return
    is_ordered = all(_get_visit_rank(scan) is not None for scan in scans)
    is_dated = is_ordered and all(scan.years is not None for scan in scans)
    session_axis_title = "Session" if is_ordered else "Session, in no known order"

    def build_series(
        name: str,
        title: str,
        y_title: str,
        values: Iterable[tuple[str, ScanSection, float]],
        **axis_options: object,
    ) -> Iterator[TimeSeries]:
        series: dict[str, list[tuple[float, float]]] = {}
        for label, scan, value in values:
            x = (scan.years or 0) if is_dated else sessions.index(str(scan.session))
            series.setdefault(label, []).append((x, value))
        if series:
            yield TimeSeries(
                name=name,
                title=title,
                series=series,
                is_ordered=is_ordered,
                ticks={}
                if is_dated
                else {
                    index: session.removeprefix("ses-") for index, session in enumerate(sessions)
                },
                x_title="Years since the first visit" if is_dated else session_axis_title,
                y_title=y_title,
                **axis_options,  # type: ignore[arg-type]
            )

    predictions = [(scan, result.prediction) for scan in scans for result in scan.results]
    probabilities = [
        (prediction.model, scan, prediction.probability)
        for scan, prediction in predictions
        if prediction.score is None and prediction.probability is not None
    ]
    has_threshold = not any(prediction.probabilities for _, prediction in predictions)
    level = 0.5 if has_threshold else None
    yield from build_series(
        "score", "The score", "Score", probabilities, limits=(-0.02, 1.02), level=level
    )
    for model, results in _group_results_by_model(scans).items():
        task = results[0][1].prediction.task
        if task.unit:
            values = [(model, scan, result.prediction.score or 0) for scan, result in results]
            yield from build_series(f"{model}score", str(task).capitalize(), str(task.unit), values)
        elif scores := _collect_raw_scores(results):
            published = results[0][1].published
            title = published.score_title if published else "Score"
            raw_scores = [score for _, _, score in scores]
            yield from build_series(
                f"{model}score",
                title,
                title,
                scores,
                limits=(min(0, *raw_scores), max(MAX_PUBLISHED_SCORE, *raw_scores)),
                level=published.convert_to_score(0) if published else None,
            )
        y_title = f"Mean, in {task.unit or 'log-odds'}"
        yield from build_series(
            f"{model}regions",
            f"Evidence by region, {model}",
            y_title,
            _collect_top_region_evidence(results),
            level=0,
        )
    volumes_ml = [
        (format_region(row), scan, row["volume_mm3"] / 1000)
        for scan in scans
        if scan.volumes
        for row in scan.volumes.get_rows(HIPPOCAMPUS_LABELS)
        if row["volume_mm3"] is not None
    ]
    yield from build_series(
        "hippocampi",
        "Hippocampal volume",
        "ml",
        volumes_ml,
        limits=(0, 1.2 * max((point[2] for point in volumes_ml), default=1)),
    )


def _collect_raw_scores(
    results: list[tuple[ScanSection, Result]],
) -> list[tuple[str, ScanSection, float]]:
    """Return (model, scan, score) for the `results` whose score is not a probability."""
    return [
        (result.prediction.model, scan, result.prediction.score)
        for scan, result in results
        if result.prediction.score is not None
    ]


def _collect_top_region_evidence(
    results: list[tuple[ScanSection, Result]],
) -> list[tuple[str, ScanSection, float]]:
    """Return (region, scan, evidence) for the regions that rank highest at any visit.

    Among regions of equal rank, those of later visits take precedence.
    """
    tables = [
        (scan, naming_map.regions.rows)
        for scan, result in results
        if (naming_map := result.region_naming_map)
    ]
    ranked = (
        (rank, format_region(row))
        for _, rows in reversed(tables)
        for rank, row in enumerate(rows[:MAX_REGION_COUNT])
        if row["name"] and row["evidence"] is not None
    )
    names = list(dict.fromkeys(name for _, name in sorted(ranked, key=lambda item: item[0])))[
        :MAX_REGION_COUNT
    ]
    return [
        (name, scan, _get_region_evidence(row))
        for name in names
        for scan, rows in tables
        for row in rows
        if row["name"] and format_region(row) == name
    ]


def _get_region_evidence(row: dict) -> float:
    """Return the log-odds of `row`, or else its evidence, or else NaN."""
    return next(
        (row[key] for key in ("log_odds", "evidence") if row.get(key) is not None), math.nan
    )


def _group_results_by_model(
    scans: list[ScanSection],
) -> dict[str, list[tuple[ScanSection, Result]]]:
    results: dict[str, list[tuple[ScanSection, Result]]] = {}
    for scan in scans:
        for result in scan.results:
            results.setdefault(result.prediction.model, []).append((scan, result))
    return results
