"""The report's figures."""

import base64
import io
import math
from collections.abc import Callable, Mapping, Sequence
from datetime import date
from pathlib import Path
from statistics import fmean
from typing import Any

import matplotlib
import numpy as np
import polars as pl
from matplotlib.axes import Axes
from matplotlib.dates import AutoDateLocator, DateFormatter, DayLocator
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator, NullFormatter

from ..metrics.results import CalibrationBin, FeatureDrift

BLUE, GREY, RED, AMBER, GREEN = "#1f5fa8", "#7b8794", "#b42318", "#c27803", "#1a7f4b"
VERDICT_MARKERS = {"passed": ("o", GREEN), "inconclusive": ("D", AMBER), "rejected": ("X", RED)}
STYLE: Any = {
    "axes.spines.right": False,
    "axes.spines.top": False,
    "axes.titlesize": 10,
    "font.size": 9,
    "legend.frameon": False,
    "svg.fonttype": "none",
    "svg.hashsalt": "morrow",
    # Feature names come from the user's columns, so a dollar sign must not start mathtext.
    "text.parse_math": False,
}
WIDTH_INCHES, MAX_BARS, MAX_LABEL_LENGTH = 10.0, 10, 40

DailyResults = Sequence[Mapping[str, Any]]


def render_data_uri(plot: Callable[..., Figure], *arguments: Any) -> str:
    """Return the figure `plot(*arguments)` as an SVG data URI.

    As an image it cannot run scripts or load resources, whatever its labels contain.
    """
    svg = io.BytesIO()
    with matplotlib.rc_context(STYLE):
        plot(*arguments).savefig(svg, format="svg", metadata={"Date": None})
    return "data:image/svg+xml;base64," + base64.b64encode(svg.getvalue()).decode()


def save_auc_by_day(days: DailyResults, path: Path, simulated: bool = False) -> None:
    """Write the figure of `plot_auc_by_day` for `days` and `simulated` to the image file `path`."""
    with matplotlib.rc_context(STYLE):
        plot_auc_by_day(days, simulated).savefig(path, dpi=110)


def plot_auc_by_day(days: DailyResults, simulated: bool = False) -> Figure:
    """Plot figure B.3 of MOHR's appendix B.1.

    Each of `days` has a `date`, a `verdict` and `metrics`. `simulated` labels the axis as simulated data.
    """
    figure, (axes,) = _create_subplots(1, 1, WIDTH_INCHES, 3.2)
    days = sorted((day for day in days if "conversion_auc" in day["metrics"]), key=lambda day: str(day["date"]))
    axes.set_ylabel("Next-day conversion AUC" + " (simulated)" * simulated)
    if not days:
        axes.set(xticks=[], yticks=[], title="No day could be evaluated")
        return figure
    dates: Any = [date.fromisoformat(str(day["date"])) for day in days]
    auc, low, high, champion = (
        [day["metrics"].get(name, math.nan) for day in days]
        for name in ("conversion_auc", "conversion_auc_low", "conversion_auc_high", "champion_conversion_auc")
    )
    mean = fmean(auc)
    axes.axhspan(0.99 * mean, 1.01 * mean, color=BLUE, alpha=0.08, linewidth=0, label=f"mean {mean:.4f} ± 1%")
    # The stored bounds of a version in format 1 are not clipped.
    axes.vlines(dates, np.clip(low, 0, 1), np.clip(high, 0, 1), color=BLUE, alpha=0.4, label="95% interval")
    axes.plot(dates, auc, color=BLUE, label="challenger")
    if not all(map(math.isnan, champion)):
        # An unfilled marker, since the challenger's marker often overlaps it.
        axes.plot(dates, champion, "o--", color=GREY, markersize=11, fillstyle="none", label="champion")
    for verdict, (marker, colour) in VERDICT_MARKERS.items():
        if indices := [index for index, day in enumerate(days) if day["verdict"] == verdict]:
            axes.plot(
                [dates[index] for index in indices],
                [auc[index] for index in indices],
                marker,
                color=colour,
                label=verdict,
            )
    first, last = axes.xaxis.convert_units([dates[0], dates[-1]])
    axes.set_xlim(first - 0.7, last + 0.7)
    axes.xaxis.set_major_locator(DayLocator() if last - first < 10 else AutoDateLocator())
    axes.xaxis.set_major_formatter(DateFormatter("%d %b"))
    figure.legend(loc="outside lower center", ncols=7)
    return figure


def plot_calibration(bins: Mapping[str, list[CalibrationBin]]) -> Figure:
    """Plot the observed order rate against the predicted one for `bins`, which is keyed by model role."""
    figure, (axes,) = _create_subplots(1, 1, WIDTH_INCHES / 2, 3.3)
    for role, points in bins.items():
        style, colour = ("o-", BLUE) if role == "challenger" else (".--", GREY)
        axes.plot(
            [point.predicted for point in points], [point.observed for point in points], style, color=colour, label=role
        )
    # A square-root scale separates the many low probabilities and, unlike a log scale, includes zero.
    axis_limit = 1.1 * max(
        (max(point.predicted, point.observed) for points in bins.values() for point in points), default=1
    )
    axes.plot([0, axis_limit], [0, axis_limit], color="black", linewidth=0.6, label="perfect", zorder=0)
    for set_scale, axis in ((axes.set_xscale, axes.xaxis), (axes.set_yscale, axes.yaxis)):
        set_scale("function", functions=(lambda x: abs(x) ** 0.5, lambda x: x**2))
        axis.set_ticks([float(f"{axis_limit * (n / 5.5) ** 2:.1g}") for n in range(6)])
        axis.set_major_formatter(_format_percent_tick)
        axis.set_minor_formatter(NullFormatter())
    axes.set(xlabel="Predicted order probability", ylabel="Share ordered", xlim=(0, axis_limit), ylim=(0, axis_limit))
    axes.legend()
    return figure


def plot_frontiers(points: pl.DataFrame) -> Figure:
    """Plot each objective's gain against its cost in conversion. `points` is the table frontiers.parquet."""
    objectives = points.partition_by("objective")
    figure, panels = _create_subplots(1, len(objectives), WIDTH_INCHES, 2.7)
    for axes, objective_points in zip(panels, objectives, strict=True):
        objective_points = objective_points.with_columns(cost=1 - pl.col("conversion"), gain=pl.col("value") - 1)
        chosen = objective_points.filter("chosen")
        # Omit the high-cost end of the curve, which would compress the useful range.
        max_cost = max(0.1, 2 * chosen["cost"][0])
        curve = objective_points.filter(~pl.col("chosen"), pl.col("cost").shift(fill_value=0) <= max_cost)
        axes.plot(curve["cost"], curve["gain"], ".-", color=BLUE)
        axes.plot(chosen["cost"], chosen["gain"], "*", color=RED, markersize=11)
        axes.set(title=_format_title(objective_points["objective"][0]), xlabel="Conversion given up")
        for axis in (axes.xaxis, axes.yaxis):
            axis.set_major_locator(MaxNLocator(4))
            axis.set_major_formatter(_format_percent_tick)
    panels[0].set_ylabel("Predicted gain")
    return figure


def plot_drift(features: Sequence[FeatureDrift]) -> Figure:
    """Plot the largest shifts of `features`, which must be sorted by descending shift."""
    figure, (axes,) = _create_subplots(1, 1, WIDTH_INCHES / 2, 3.3)
    largest = features[:MAX_BARS]
    _draw_bars(
        axes,
        [feature.feature for feature in largest],
        [feature.shift for feature in largest],
        [RED if item.has_drifted else GREY for item in largest],
    )
    axes.axvline(largest[0].threshold, color=RED, linestyle=":", linewidth=1)
    axes.set_xlabel("Shift, in standard deviations")
    return figure


def plot_importance(gains: pl.DataFrame) -> Figure:
    """Plot each objective's top features by share of split gain. `gains` has `objective`, `feature` and `gain`."""
    objectives = gains.with_columns(pl.col("gain") / pl.col("gain").sum().over("objective")).partition_by("objective")
    row_count = math.ceil(len(objectives) / 2)
    figure, panels = _create_subplots(row_count, 2, WIDTH_INCHES, 2.5 * row_count)
    for axes, objective_gains in zip(panels, objectives, strict=False):
        largest = objective_gains.sort("gain", "feature", descending=True).head(MAX_BARS)
        _draw_bars(axes, largest["feature"].to_list(), largest["gain"].to_list(), BLUE)
        axes.set_title(_format_title(objective_gains["objective"][0]))
        axes.xaxis.set_major_locator(MaxNLocator(4))
        axes.xaxis.set_major_formatter(_format_percent_tick)
    for axes in panels[len(objectives) :]:
        axes.remove()
    return figure


def _create_subplots(row_count: int, column_count: int, width: float, height: float) -> tuple[Figure, list[Axes]]:
    figure = Figure(figsize=(width, height), layout="constrained")
    return figure, list(figure.subplots(row_count, column_count, squeeze=False).flat)


def _draw_bars(axes: Axes, names: list[str], values: list[float], colour: str | list[str]) -> None:
    labels = [name if len(name) <= MAX_LABEL_LENGTH else name[: MAX_LABEL_LENGTH - 1] + "…" for name in names]
    axes.barh(range(len(names)), values, color=colour, tick_label=labels)
    axes.set_ylim(MAX_BARS - 0.4, -0.6)


def _format_percent_tick(fraction: float, _tick_index: float) -> str:
    return f"{100 * fraction:.3g}%"


def _format_title(name: str) -> str:
    return name.replace("_", " ").capitalize()
