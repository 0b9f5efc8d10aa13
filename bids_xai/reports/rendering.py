"""Renders report content as one self-contained HTML file, with its figures as SVG files."""

import re
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from urllib.parse import quote

from jinja2 import Environment, PackageLoader, StrictUndefined

from bids_xai.anatomy.norms import load_norms
from bids_xai.core.anatomy import INTRACRANIAL, REPORTED_STRUCTURES
from bids_xai.core.limits import NEAR_LIMIT_MARGIN
from bids_xai.core.modality import MODALITIES
from bids_xai.core.version import VERSION
from bids_xai.explain.headline import NEGLIGIBLE_FRACTION, NEGLIGIBLE_LOG_ODDS
from bids_xai.explain.methods import METHODS
from bids_xai.files import write_text
from bids_xai.outputs.records import Prediction
from bids_xai.outputs.tables import escape_formula
from bids_xai.reports import formatting, visits
from bids_xai.reports.centile_chart import build_centile_chart
from bids_xai.reports.colours import merge_value_ranges
from bids_xai.reports.content import BORDERLINE_CENTILE, LOW_CENTILE, ParticipantReport, ScanSection
from bids_xai.reports.figures import (
    ScanFigures,
    build_colour_key,
    compute_shared_scales,
    select_detail_level,
)
from bids_xai.reports.methods import describe_participant_methods
from bids_xai.reports.region_ranking import rank_regions
from bids_xai.reports.slices import encode_data_uri

FILTERS = (
    formatting.format_centile,
    formatting.format_coordinates,
    formatting.format_count,
    formatting.format_fixed,
    formatting.format_list,
    formatting.format_percent,
    formatting.format_region,
    formatting.format_score,
    formatting.format_significant,
    formatting.strip_directories,
)
"""Registered as Jinja filters under their function names."""


@dataclass(frozen=True)
class RenderedReport:
    html: str
    figures_directory: str
    """The directory of the figure files, relative to the HTML file."""
    figures: dict[str, str]
    """The SVG text of each figure, by file name."""

    def save(self, path: Path, *, temporary_path: Path | None = None) -> Path:
        """Write the figures, delete stale ones, write the HTML to `path` and return `path`.

        If `temporary_path` is given, the HTML is written there first and then renamed.
        """
        directory = path.parent / self.figures_directory
        for existing_path in directory.glob("*.svg"):
            if existing_path.name not in self.figures:
                existing_path.unlink()
        for name, text in self.figures.items():
            write_text(directory / name, text)
        write_text(temporary_path or path, self.html)
        return temporary_path.replace(path) if temporary_path else path


@cache
def _get_environment() -> Environment:
    environment = Environment(
        loader=PackageLoader("bids_xai.reports"),
        autoescape=True,
        undefined=StrictUndefined,
        lstrip_blocks=True,
        auto_reload=False,
    )
    environment.filters.update({function.__name__: function for function in FILTERS})
    environment.filters["encode_svg_uri"] = lambda text: encode_data_uri(
        text.encode(), "image/svg+xml"
    )
    environment.globals |= {"explainers": METHODS, "modalities": MODALITIES, "version": VERSION}
    environment.globals |= {
        "near_limit_margin": NEAR_LIMIT_MARGIN,
        "structures": REPORTED_STRUCTURES,
        "borderline_centile": BORDERLINE_CENTILE,
        "low_centile": LOW_CENTILE,
        "norms": load_norms(),
        "intracranial": INTRACRANIAL,
    }
    return environment


def render_report(template: str, figures_directory: str, **content: object) -> RenderedReport:
    """Render `template` with the variables in `content`; figures link to `figures_directory`."""
    figures: dict[str, str] = {}

    def add_figure(stem: str, desc: str, svg: str) -> str:
        """Register `svg` as a figure file named from `stem` and `desc`, and return its URL."""
        name = f"{stem}_desc-{re.sub('[^A-Za-z0-9]', '', desc)}.svg"
        figures[name] = svg.strip()
        return quote(f"{figures_directory}/{name}")

    return RenderedReport(
        _get_environment().get_template(template).render(**content, add_figure=add_figure),
        figures_directory,
        figures,
    )


def render_participant_report(participant: ParticipantReport) -> RenderedReport:
    """Draw the figures and charts of `participant`, and render their report."""
    scans = participant.scans
    detail = select_detail_level(scans)
    scales = compute_shared_scales(scans)
    figures = {
        scan.anchor: ScanFigures(scan.images, detail, scales) for scan in scans if scan.images
    }
    rows = next((scan.volumes.table.rows for scan in scans if scan.volumes), [])
    time_series = list(visits.build_time_series(scans)) if figures else []
    motion_rows = {scan.anchor: scan.motion.rows for scan in scans if scan.motion}
    time_series_charts = []
    motion_charts = {}
    if time_series or motion_rows:
        # Most reports have no chart, and importing matplotlib takes as long as drawing a report.
        from bids_xai.reports import charts, visit_chart  # noqa: PLC0415

        time_series_charts = [
            (series, visit_chart.plot_time_series(series)) for series in time_series
        ]
        motion_charts = {anchor: charts.plot_motion(rows) for anchor, rows in motion_rows.items()}
    return render_report(
        "person.html",
        f"{participant.participant_id}/figures",
        participant=participant,
        scores_tsv=_encode_scores_tsv(scans),
        figures=figures,
        merge_value_ranges=merge_value_ranges,
        rank_regions=rank_regions,
        negligible_log_odds=NEGLIGIBLE_LOG_ODDS,
        negligible_fraction=NEGLIGIBLE_FRACTION,
        region_names={
            int(row["label"]): formatting.format_region(row) for row in rows if row["label"]
        },
        colour_key=build_colour_key() if scales else None,
        map_series=list(visits.build_map_series(scans)),
        time_series_charts=time_series_charts,
        centile_charts={scan.anchor: build_centile_chart(scan, scans) for scan in scans},
        motion_charts=motion_charts,
        methods=describe_participant_methods(scans),
    )


def _encode_scores_tsv(scans: list[ScanSection]) -> str:
    """Return the overview table of `scans` as a data URI, since no derivative file contains it."""
    tasks = [result.prediction.task for scan in scans for result in scan.results]
    columns = {task.output_names.get("probability", "probability") for task in tasks}
    column = columns.pop() if len(columns) == 1 else "probability"
    keys = ("model", "probability", "prediction", "split", "simulated", "score")
    rows = [["scan", "qc", *(column if key == "probability" else key for key in keys)]]
    for scan in scans:
        predictions: list[Prediction | None] = [result.prediction for result in scan.results]
        for prediction in predictions or [None]:
            cells = (getattr(prediction, key, None) for key in keys)
            rows.append(
                [
                    scan.anchor,
                    scan.check.status,
                    *("n/a" if cell is None else str(cell) for cell in cells),
                ]
            )
    text = "".join("\t".join(map(escape_formula, row)) + "\n" for row in rows)
    return f"data:text/tab-separated-values,{quote(text)}"
