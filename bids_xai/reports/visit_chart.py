"""The matplotlib chart of a value over a participant's visits."""

import numpy as np
from matplotlib.axes import Axes

from bids_xai.reports.charts import GUIDE_COLOUR, SHORT_INCHES, render_as_svg
from bids_xai.reports.visits import TimeSeries

MAX_HORIZONTAL_TICK_CHARACTERS = 24
MAX_LEGEND_COLUMN_CHARACTERS = 22
"""The length of the longest label that fits in a legend of two columns."""


@render_as_svg(SHORT_INCHES)
def plot_time_series(axes: Axes, time_series: TimeSeries) -> None:
    """Plot `time_series`, with its legend above the axes.

    The points are joined only if the order of the visits is known.
    """
    style = "o-" if time_series.is_ordered else "o"
    for name, points in time_series.series.items():
        axes.plot(*np.transpose(points), style, ms=5, clip_on=False, label=name)
    if time_series.ticks:
        tick_labels = list(time_series.ticks.values())
        is_crowded = len("".join(tick_labels)) > MAX_HORIZONTAL_TICK_CHARACTERS
        axes.set_xticks(list(time_series.ticks), tick_labels, rotation=45 * is_crowded)
    if time_series.level is not None:
        axes.axhline(time_series.level, ls=":", color=GUIDE_COLOUR)
    axes.set(xlabel=time_series.x_title, ylabel=time_series.y_title, ylim=time_series.limits)
    has_short_labels = max(map(len, time_series.series)) <= MAX_LEGEND_COLUMN_CHARACTERS
    axes.legend(
        loc="lower left",
        bbox_to_anchor=(0, 1.03),
        ncols=2 if has_short_labels else 1,
        fontsize=7.5,
        borderaxespad=0,
        borderpad=0,
        labelspacing=0.2,
        columnspacing=1,
    )
