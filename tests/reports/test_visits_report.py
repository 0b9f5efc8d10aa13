"""The overview of a participant's visits: its charts and its row of maps."""

import re
from xml.etree import ElementTree

import numpy as np
import pytest
from factories import (
    make_single_patch_map,
    write_map,
    write_participant_html,
    write_prediction,
    write_scan,
)
from matplotlib.figure import Figure
from test_participant_report import extract_text

from bids_xai.reports.charts import SHORT_INCHES
from bids_xai.reports.visit_chart import plot_time_series
from bids_xai.reports.visits import TimeSeries


def test_published_score_has_one_unit_in_table_and_chart(tmp_path):
    for session, score, probability in (("1", 0.5, 0.1), ("2", 1.25, 0.9)):
        files = write_scan(tmp_path, f"sub-01_ses-{session}")
        write_prediction(files, probability, score=score, fold_scores=[score], published="qiu2022")
    overview = extract_text(write_participant_html(tmp_path)).split("Hippocampal centile")[1]
    assert re.search(r"0\.50 CN .* 1\.25 AD .* Dementia score over sessions", overview)
    (path,) = tmp_path.glob("sub-01/figures/*score.svg")
    chart = ElementTree.parse(path)
    assert "Dementia score" in {element.text for element in chart.iterfind(".//{*}text")}
    tick_groups = [group for group in chart.iterfind(".//{*}g") if "ytick" in group.get("id", "")]
    tick_values = [float(group.find(".//{*}text").text) for group in tick_groups]
    tick_positions = [float(group.find(".//{*}use").get("y")) for group in tick_groups]
    markers = [use for use in chart.iterfind(".//{*}use") if "fill: #0b5fa5" in use.get("style")]
    marker_positions = [float(marker.get("y")) for marker in markers[:2]]
    plotted_scores = np.interp(marker_positions, tick_positions[::-1], tick_values[::-1])
    assert plotted_scores == pytest.approx([0.5, 1.25], abs=0.01)


@pytest.mark.parametrize("label", ["Left amygdala", "Right rostral anterior cingulate cortex"])
def test_legend_is_inside_figure_and_outside_axes(label):
    time_series = TimeSeries(
        name="regions",
        title="Evidence",
        series={f"{label} {index}": [(0, index), (1, 3 - index)] for index in range(4)},
        is_ordered=True,
        ticks={},
        x_title="Years",
        y_title="Log-odds",
    )
    figure = Figure(SHORT_INCHES, layout="tight")
    axes = figure.subplots()
    plot_time_series.__wrapped__(axes, time_series)
    figure.draw_without_rendering()
    legend_box = axes.get_legend().get_window_extent()
    assert not legend_box.overlaps(axes.bbox)
    assert figure.bbox.contains(*legend_box.min) and figure.bbox.contains(*legend_box.max)


def test_two_visits_fill_row_whose_colour_bar_covers_both(tmp_path):
    clipped_values = make_single_patch_map(0.15)
    clipped_values[10, 20, 10] = 5.7
    for session, values in (("1", make_single_patch_map(0.15)), ("2", clipped_values)):
        write_prediction(files := write_scan(tmp_path, f"sub-01_ses-{session}"))
        write_map(files, "refined-swap", values=values)
    figure = re.search(
        r'class="tiles visits" style="--most:(\d+)">(.*?)</figure>',
        write_participant_html(tmp_path),
        re.DOTALL,
    )
    assert figure[2].count("<img") == int(figure[1]) == 4
    assert "≥ +" in figure[2]
