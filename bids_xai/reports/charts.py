"""Charts drawn with matplotlib. Each `plot_*` function returns SVG text."""

import io
from collections.abc import Callable
from functools import wraps
from itertools import cycle
from typing import Any

import matplotlib.style
import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.rcsetup import cycler
from matplotlib.ticker import MaxNLocator
from matplotlib.transforms import ScaledTranslation

from bids_xai.core.task import Task
from bids_xai.evaluation.results import (
    Accuracy,
    CalibrationCurve,
    FoldTraining,
    MapSummary,
    Roc,
    Summary,
)
from bids_xai.explain.methods import METHODS
from bids_xai.reports.content import Row

TEXT_COLOUR = "#1c2430"
GUIDE_COLOUR = "#aab2bd"
COLOURS = ("#0b5fa5", "#d55e00", "#009e73", "#cc79a7", "#e69f00", "#56b4e9")  # after Okabe and Ito
STYLE = {
    "axes.prop_cycle": cycler(color=COLOURS),
    "axes.edgecolor": GUIDE_COLOUR,
    "axes.spines.right": False,
    "axes.spines.top": False,
    "font.sans-serif": ["DejaVu Sans", "Helvetica", "Arial", "sans-serif"],
    "font.size": 9,
    "legend.fontsize": 8,
    "legend.edgecolor": "none",
    "lines.markersize": 4,
    "svg.fonttype": "none",
    "svg.hashsalt": "bids_xai",  # without a salt, the SVG's ids are random
    "text.parse_math": False,
    **dict.fromkeys(("text.color", "axes.labelcolor", "xtick.color", "ytick.color"), TEXT_COLOUR),
}
LEGEND_BELOW_INCHES = (3.7, 4.1)
SHORT_INCHES = (3.7, 2.6)
LEGEND_OFFSET_INCHES = 0.47
"""The distance from the x axis to a legend below its label."""
WIDE_INCHES = (5.2, 2.5)
UNIT_RANGE = (-0.02, 1.02)
MAX_VECTOR_POINTS = 500


def render_as_svg(
    size_inches: tuple[float, float],
) -> Callable[[Callable[..., None]], Callable[..., str]]:
    """Return a decorator that converts `plot(axes, *arguments)` to a function of `arguments`.

    The decorated function draws on a new figure of `size_inches` and returns it as SVG text.
    """

    def decorate_plot(plot: Callable[..., None]) -> Callable[..., str]:
        @wraps(plot)
        def render_svg(*arguments: Any) -> str:
            with matplotlib.style.context(STYLE, after_reset=True):
                figure = Figure(size_inches, layout="tight")
                buffer = io.BytesIO()
                plot(figure.subplots(), *arguments)
                figure.savefig(buffer, format="svg", metadata={"Date": None, "Creator": None})
            return buffer.getvalue().decode()

        return render_svg

    return decorate_plot


def _set_up_unit_square(axes: Axes, xlabel: str, ylabel: str) -> None:
    """Set both axes to the range 0 to 1, label them and draw the diagonal."""
    axes.plot([0, 1], [0, 1], ":", color=GUIDE_COLOUR, zorder=0)
    axes.set(xlim=UNIT_RANGE, ylim=UNIT_RANGE, xlabel=xlabel, ylabel=ylabel)


def _add_legend_below(axes: Axes, **options: Any) -> None:
    """Add a legend with `options` below the x label, where it cannot cover a curve."""
    transform = axes.transAxes + ScaledTranslation(
        0, -LEGEND_OFFSET_INCHES, axes.figure.dpi_scale_trans
    )
    axes.legend(
        loc="upper center",
        bbox_to_anchor=(0.5, 0),
        bbox_transform=transform,
        borderaxespad=0,
        **options,
    )


def _get_roc_rates(curve: Roc) -> tuple[list[float], list[float]]:
    return curve.false_positive_rate, curve.true_positive_rate


@render_as_svg(LEGEND_BELOW_INCHES)
def plot_roc_curves(axes: Axes, accuracy: Accuracy) -> None:
    """Plot the ROC curves in `accuracy`: the network's, the baselines' and each fold's."""
    if accuracy.roc:
        axes.plot(
            *_get_roc_rates(accuracy.roc),
            lw=5,
            alpha=0.55,
            label=f"Network, AUC {accuracy.auc:.2f}",
        )
    for key, name, line_style in (
        ("voxels", "Linear on voxels", (0, (3, 6))),
        ("volumes", "Linear on volumes", (3, (3, 6))),
        ("tensor", "Linear on FA and MD", (3, (3, 6))),
        ("combined", "Network and volumes", "-."),
        ("covariates", "", (6, (3, 6))),
        ("site", "Site", ":"),
    ):
        if (baseline := accuracy.baselines.get(key)) and baseline.roc:
            # Offset dash patterns over a wide network curve keep identical curves visible.
            title = name or baseline.name.removesuffix(" alone").capitalize()
            label = f"{title}, AUC {baseline.auc:.2f}"
            (line,) = axes.plot(
                *_get_roc_rates(baseline.roc), ls=line_style, lw=2, zorder=3, label=label
            )
            axes.plot(*_get_roc_rates(baseline.roc), color=line.get_color(), lw=0.5)
    fold_curves = [fold.roc for fold in accuracy.folds.values() if fold.roc]
    for index, curve in enumerate(fold_curves if len(fold_curves) > 1 else ()):
        axes.plot(
            *_get_roc_rates(curve),
            color=COLOURS[0],
            lw=0.7,
            alpha=0.35,
            label=None if index else "Single folds",
        )
    _set_up_unit_square(axes, "1 \N{MINUS SIGN} specificity", "Sensitivity")
    _add_legend_below(axes, handlelength=4)


@render_as_svg(LEGEND_BELOW_INCHES)
def plot_class_roc_curves(axes: Axes, summaries: dict[str, Summary]) -> None:
    """Plot the ROC curve of each class against the rest, from `summaries` by class name."""
    for name, summary in summaries.items():
        rates = _get_roc_rates(summary.roc) if summary.roc else ([], [])
        axes.plot(*rates, lw=2, label=f"{name}, AUC {summary.auc:.2f}" if summary.roc else None)
    _set_up_unit_square(axes, "1 \N{MINUS SIGN} specificity", "Sensitivity")
    _add_legend_below(axes, ncols=1 + (len(summaries) > 4))


@render_as_svg(LEGEND_BELOW_INCHES)
def plot_calibration_curves(
    axes: Axes, curves: dict[str, CalibrationCurve | None], y_title: str
) -> None:
    """Plot each of `curves`, by its name in the legend. The first is drawn on top."""
    for index, (name, curve) in enumerate(curves.items()):
        if curve:
            points = curve.predicted, curve.observed
            style: dict[str, Any] = {"color": f"C{index}", "zorder": 3 - index / len(curves)}
            label = f"{name}, error {curve.calibration_error:.2f}"
            axes.plot(*points, "--" if index else "-", lw=1.2, label=label, **style)
            areas = 8 + 160 * np.divide(curve.people, sum(curve.people))
            axes.scatter(*points, areas, clip_on=False, **style)
    _set_up_unit_square(axes, "Score", y_title)
    _add_legend_below(axes, ncols=1 + (len(curves) > 4))


@render_as_svg(LEGEND_BELOW_INCHES)
def plot_learning_curves(axes: Axes, folds: list[FoldTraining]) -> None:
    """Plot the training and validation loss of `folds`, and mark each selected epoch."""
    for index, fold in enumerate(folds):
        epochs = [row["epoch"] for row in fold.history]
        for key, name, colour in (
            ("train", "Training", GUIDE_COLOUR),
            ("validation", "Validation", "C0"),
        ):
            losses = [row[f"{key}_loss"] for row in fold.history]
            axes.plot(epochs, losses, color=colour, lw=1.2, label=None if index else name)
        best_rows = [row for row in fold.history if row["epoch"] == fold.best_epoch]
        best_point = (
            [row["epoch"] for row in best_rows],
            [row["validation_loss"] for row in best_rows],
        )
        axes.plot(*best_point, "o", color="C1", ms=6, zorder=3, label=None if index else "Kept")
    axes.xaxis.set_major_locator(MaxNLocator(6, integer=True))
    axes.set(xlabel="Epoch", ylabel="Loss", ylim=(0, None))
    _add_legend_below(axes)


@render_as_svg(LEGEND_BELOW_INCHES)
def plot_deletion_curves(
    axes: Axes,
    explanations: dict[str, MapSummary],
    task: Task,
    class_key: str | None,
    title: str,
    y_title: str,
) -> None:
    """Plot the deletion curve of each explainer in `explanations`, and that of a random order.

    `class_key` is a key of `MapSummary.deletion_by_class`, or None for all scans together.
    """
    curves = {}
    for name, summary in explanations.items():
        if class_key in summary.deletion_by_class:
            curves[name] = summary.deletion_by_class[class_key].curves
        elif class_key is None and summary.deletion:
            curves[name] = summary.deletion
    widths = np.geomspace(4, 1, len(curves))  # decreasing, so identical curves stay visible
    for (name, curve), marker, width in zip(curves.items(), cycle("osD^vPX*"), widths):
        percent = 100 * np.array(curve.fractions)
        label = METHODS[name].title
        axes.plot(percent, curve.by_relevance, marker=marker, lw=width, ms=3 + width, label=label)
    axes.plot(percent, curve.random, "--", color=TEXT_COLOUR, lw=1, label="Random order")
    axes.set(xlabel="Patches replaced (%)", ylabel=y_title, ylim=None if task.unit else UNIT_RANGE)
    axes.set_title(title, fontsize=9)
    _add_legend_below(axes)


@render_as_svg(LEGEND_BELOW_INCHES)
def plot_estimates(axes: Axes, rows: list[Row], task: Task) -> None:
    """Plot the estimate against the true value for each of `rows`."""
    true_values, scores = np.array([(row["value"], row["score"]) for row in rows], float).T
    axes.plot(true_values, scores, "o", alpha=0.6, rasterized=len(rows) > MAX_VECTOR_POINTS)
    ends = [np.nanmin([true_values, scores]), np.nanmax([true_values, scores])]
    axes.plot(ends, ends, ":", color=GUIDE_COLOUR, label="A perfect estimate")
    axes.set(xlabel=f"True {task} ({task.unit})", ylabel=f"Estimate ({task.unit})")
    _add_legend_below(axes)


@render_as_svg(LEGEND_BELOW_INCHES)
def plot_age_gaps(axes: Axes, rows: list[Row]) -> None:
    """Plot the brain-age gap of each of `rows` against its age, before and after correction."""
    ages = [row["value"] for row in rows]
    for column, label, marker, colour in (
        ("age_gap", "Uncorrected", "x", "C1"),
        ("corrected_age_gap", "Corrected for age", "o", "C0"),
    ):
        if np.isfinite(gaps := np.array([row[column] for row in rows], float)).any():
            is_dense = len(rows) > MAX_VECTOR_POINTS
            axes.plot(ages, gaps, marker, color=colour, alpha=0.6, label=label, rasterized=is_dense)
    axes.axhline(0, ls=":", color=GUIDE_COLOUR)
    axes.set(xlabel="Age (years)", ylabel="Brain-age gap (years)")
    _add_legend_below(axes)


def _get_auc_with_error_bars(rows: list[Row]) -> tuple[np.ndarray, np.ndarray]:
    """Return the AUCs of `rows` and their (2, N) distances to the interval bounds."""
    auc, low, high = (
        np.array([row[key] for row in rows], float) for key in ("auc", "auc_low", "auc_high")
    )
    return auc, np.maximum([auc - low, high - auc], 0)


@render_as_svg(WIDE_INCHES)
def plot_auc_by_model(axes: Axes, rows: list[Row]) -> None:
    """Plot each model's test AUC with its interval (after Nigri et al. 2020, Figure 2)."""
    auc, errors = _get_auc_with_error_bars(rows)
    axes.errorbar(auc, [row["model"] for row in rows], xerr=errors, fmt="o", ms=6, capsize=3)
    axes.axvline(0.5, ls=":", color=GUIDE_COLOUR)
    axes.set(xlabel="Test AUC, with its 95% interval", xlim=(None, 1.01))
    axes.set_ylim(len(rows) - 0.5, -0.5)


@render_as_svg(WIDE_INCHES)
def plot_auc_by_channel_count(axes: Axes, rows: list[Row]) -> None:
    """Plot the test AUC against the channel count (after Golkov et al. 2018, Figure 4)."""
    auc, errors = _get_auc_with_error_bars(rows)
    channel_counts = [row["channels"] for row in rows]
    axes.errorbar(channel_counts, auc, errors, fmt="o-", ms=5, capsize=3)
    axes.axhline(0.5, ls=":", color=GUIDE_COLOUR)
    axes.set(
        xlabel="Channels (b=0 included)",
        ylabel="Test AUC",
        xticks=channel_counts,
        ylim=(None, 1.02),
    )


@render_as_svg(WIDE_INCHES)
def plot_scores_by_group(axes: Axes, scores: dict[str, list[float]], title: str) -> None:
    """Draw a strip plot of each group's `scores` with its median; `title` labels the x axis."""
    for index, values in enumerate(scores.values()):
        jitter = np.random.default_rng(0).uniform(-0.25, 0.25, len(values))
        axes.plot(
            values, index + jitter, "o", ms=3, alpha=0.5, rasterized=len(values) > MAX_VECTOR_POINTS
        )
        axes.vlines(np.median(values), index - 0.35, index + 0.35, TEXT_COLOUR, zorder=3)
    axes.set_yticks(range(len(scores)), [name[:24] for name in scores])
    axes.set(xlabel=title, ylim=(len(scores) - 0.5, -0.5))


@render_as_svg(WIDE_INCHES)
def plot_motion(axes: Axes, rows: list[Row]) -> None:
    """Plot the displacement of each volume, from the motion table's `rows`."""
    displacement_mm = [row["displacement_mm"] for row in rows]
    axes.plot(range(1, len(rows) + 1), displacement_mm, "o-", ms=3, lw=1.2, clip_on=False)
    axes.xaxis.set_major_locator(MaxNLocator(integer=True))
    # The y axis spans at least 2 mm, so that negligible motion does not look large.
    y_max_mm = max(2, 1.1 * max(displacement_mm))
    axes.set(xlabel="Volume", ylabel="Displacement (mm)", ylim=(0, y_max_mm))
