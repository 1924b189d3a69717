"""A comparison's figures: the learning curves, and the intervals of the aggregates."""

import math
import textwrap
from dataclasses import dataclass
from typing import Any, Literal

import matplotlib
import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.lines import Line2D

from sd3_benchmark.results import paper
from sd3_benchmark.results.curves import Curves, by_env, fitting_width
from sd3_benchmark.results.display import plots
from sd3_benchmark.results.display.tables import Row
from sd3_benchmark.results.stats import BAND_NAMES, Band

Smoothing = int | Literal["fitting", "paper"] | None
Legend = Literal["below", "above", "right", "none"]
LEGEND_PLACES: dict[str, Any] = {
    "below": "outside lower center",
    "above": "outside upper center",
    "right": "outside right center",
}
PAPER_STYLE: plots.Style = {"linestyle": (0, (1, 1.2)), "zorder": 1.5}
NARROWEST_SIDE_BY_SIDE = 5.5  # inches, for the two aggregates
NAME_WIDTH = 1.8  # inches
MOST_PAIRS = 15  # with more, the figure shows only those of the best algorithm


@dataclass
class Look:
    measure: str = "Evaluation return"
    band: Band = "ci"
    smoothing: Smoothing = None
    paper: bool = False  # draw the paper's curves behind ours
    size: tuple[float, float] | None = None
    columns: int = 4
    legend: Legend = "below"


def styles_of(curves: list[Curves]) -> dict[str, plots.Style]:
    return plots.styles({one.label: one.algorithm for one in curves})


def font_size(panel_width: float) -> float:
    return float(np.clip(4 + 1.5 * panel_width, 6, 10))


def wrapped(text: str, inches: float) -> str:
    characters = int(inches * 72 / (0.6 * matplotlib.rcParams["font.size"]))
    return plots.text(textwrap.fill(text, max(characters, 24), break_on_hyphens=False))


def smoothed(curves: list[Curves], smoothing: Smoothing) -> list[Curves]:
    if smoothing is None:
        return curves
    if smoothing == "paper":
        return [paper.smoothed(one) for one in curves]
    width = fitting_width(curves) if smoothing == "fitting" else smoothing
    return [one.smoothed(width) for one in curves]


def draw_paper(ax: Axes, curves: list[Curves]) -> bool:
    """Draw the paper's curves as far as ours go, and say whether it has any."""
    end = max(one.steps[-1] for one in curves)
    drawn = False
    for algorithm in dict.fromkeys(one.algorithm for one in curves):
        theirs = paper.published(curves[0].env, algorithm)
        if theirs and end >= paper.SPACING:
            shown = theirs.where(theirs.steps <= end)
            ax.plot(shown.steps, shown.values, color=plots.COLOURS[algorithm], **PAPER_STYLE)
            drawn = True
    return drawn


def draw_panel(ax: Axes, curves: list[Curves], styles: dict[str, plots.Style], look: Look) -> bool:
    """Draw one environment, and say whether the paper's curves are in it."""
    with_paper = look.paper and draw_paper(ax, curves)
    smoothing = look.smoothing
    if look.paper and smoothing is None:
        smoothing = "paper" if with_paper else "fitting"
    for one in smoothed(curves, smoothing):
        x = one.steps if one.hours is None else one.hours
        plots.band(ax, x, one.values, look.band, label=one.label, **styles[one.label])
    if curves[0].hours is None:
        plots.steps_axis(ax)
    else:
        ax.set_xlabel("Wall time (hours)")
    ax.margins(x=0.01)
    return with_paper


def legend_title(curves: list[Curves], look: Look) -> str:
    fewest = min(len(one.seeds) for one in curves)
    most = max(len(one.seeds) for one in curves)
    line = "Smoothed mean" if look.smoothing or look.paper else "Mean"
    band = f" and {BAND_NAMES[look.band]}" if most > 1 else ""
    seeds = f"{fewest} to {most}" if most > fewest else str(most)
    return f"{line}{band}, n = {seeds}"


def add_legend(figure: Figure, styles: dict[str, plots.Style], title: str, look: Look) -> None:
    """One legend outside the panels, in as many columns as fit. Unless its size is given, the figure makes room."""
    handles = [Line2D([], [], **style) for style in styles.values()]
    labels = [wrapped(label, 0.8 * figure.get_figwidth()) for label in styles]
    beside = look.legend == "right"
    for columns in range(1 if beside else min(len(labels), 8), 0, -1):
        place = LEGEND_PLACES[look.legend]
        legend = figure.legend(handles, labels, loc=place, ncols=columns, title=title, frameon=False)
        extent = legend.get_window_extent()
        if columns == 1 or extent.width < 0.98 * figure.bbox.width:
            break
        legend.remove()
    if look.size is None and beside:
        figure.set_figwidth(figure.get_figwidth() + extent.width / figure.dpi)
        figure.set_figheight(max(figure.get_figheight(), extent.height / figure.dpi))
    elif look.size is None:
        figure.set_figheight(figure.get_figheight() + extent.height / figure.dpi)


def learning_curves(curves: list[Curves], look: Look, styles: dict[str, plots.Style] | None = None) -> Figure:
    """A panel per environment. `styles` keeps the colours of a larger comparison."""
    envs = by_env(curves)
    styles = styles or styles_of(curves)
    entries = {one.label: styles[one.label] for one in curves}
    columns = min(len(envs), look.columns)
    panel_width = look.size[0] / columns if look.size else plots.PANEL_WIDTH
    points = font_size(panel_width)
    with matplotlib.rc_context({"font.size": points, "axes.titlesize": 1.1 * points, "lines.linewidth": points / 7}):
        figure = plots.panels(len(envs), columns, look.size)
        for index, (env, ax) in enumerate(zip(envs, figure.axes, strict=True)):
            if draw_panel(ax, envs[env], styles, look):
                entries["The paper"] = PAPER_STYLE | {"color": "grey"}
            ax.set_title(wrapped(env, 0.8 * panel_width))
            ax.tick_params(labelsize=0.9 * points, length=0.3 * points, pad=0.25 * points)
            ax.locator_params(nbins=min(6, math.ceil(2 * panel_width) + 1))
            if index % columns == 0:
                ax.set_ylabel(plots.text(look.measure))
            if index + columns < len(envs):
                ax.set_xlabel("")
        if look.legend != "none":
            add_legend(figure, entries, legend_title(curves, look), look)
    return figure


def draw_intervals(ax: Axes, rows: list[Row], key: str, names: list[str], styles: dict[str, plots.Style]) -> None:
    for height, row in enumerate(rows):
        colour = styles[row["algorithm"]]["color"]
        ax.barh(height, row["ci_high"] - row["ci_low"], left=row["ci_low"], height=0.55, color=colour, alpha=0.6)
        ax.vlines(row[key], height - 0.275, height + 0.275, color="black")
    ax.set_yticks(range(len(rows)), [wrapped(name, NAME_WIDTH) for name in names])
    ax.set(xlim=(-0.02, 1.02), ylim=(len(rows) - 0.5, -0.5))
    ax.grid(False, axis="y")
    ax.spines["left"].set_visible(False)
    ax.tick_params(axis="y", length=0)


def aggregates(iqms: list[Row], pairs: list[Row], styles: dict[str, plots.Style], width: float | None = None) -> Figure:
    """Each aggregate as a line in its 95% interval."""
    if len(pairs) > MOST_PAIRS:
        best = max(iqms, key=lambda row: row["iqm"])["algorithm"]
        pairs = [row for row in pairs if best in (row["algorithm"], row["over"])]
    width = width or 2 * plots.PANEL_WIDTH
    columns = 2 if width >= NARROWEST_SIDE_BY_SIDE else 1
    points = font_size(width / columns)
    with matplotlib.rc_context({"font.size": points}):
        names = [f"{row['algorithm']} > {row['over']}" for row in pairs]
        lines = max(2, *(len(wrapped(name, NAME_WIDTH).splitlines()) for name in names))
        height = points / 72 * (5 + 1.25 * lines * max(len(iqms), len(pairs)))
        figure = plots.panels(2, columns, (width, height * 2 / columns))
        left, right = figure.axes
        draw_intervals(left, iqms, "iqm", [row["algorithm"] for row in iqms], styles)
        left.set_xlabel("IQM of normalised scores")
        draw_intervals(right, pairs, "probability", names, styles)
        right.set_xlabel("Probability of improvement")
        right.axvline(0.5, color="grey", linewidth=0.6, zorder=0)
        for ax in figure.axes:
            ax.tick_params(labelsize=points)
    return figure
