"""The look that all figures share."""

import io
import itertools
import math
from collections import Counter
from pathlib import Path
from typing import Any

import matplotlib
import numpy as np
from matplotlib.axes import Axes
from matplotlib.colors import to_rgb
from matplotlib.figure import Figure
from matplotlib.ticker import EngFormatter

from sd3_benchmark.results.stats import Band, mean_interval

Style = dict[str, Any]
PANEL_WIDTH = 4.8
PANEL_HEIGHT = 3.6
# Okabe and Ito's colour-blind-safe palette, and Paul Tol's muted one for the users' own algorithms.
COLOURS = {
    "ddpg": "#009E73",
    "sd2": "#E69F00",
    "td3": "#0072B2",
    "td3k": "#56B4E9",
    "sac": "#CC79A7",
    "sd3": "#D55E00",
    "logsumexp": "#555555",
}
SPARE = ("#332288", "#999933", "#882255", "#44AA99", "#AA4499", "#117733")
DASHES = ("-", (0, (5, 1.5)), (0, (4, 1, 1, 1)))


def text(value: str) -> str:
    """A user's text, which matplotlib must not read as mathematics."""
    return value.replace("$", r"\$")


def styles(algorithms: dict[str, str]) -> dict[str, Style]:
    """A line style for each label, given its algorithm. Variants of one are shades of its colour, light to dark."""
    strangers = sorted(set(algorithms.values()) - COLOURS.keys())
    colours = COLOURS | dict(zip(strangers, itertools.cycle(SPARE)))
    variants = Counter(algorithms.values())
    seen = Counter[str]()
    result = {}
    for label, algorithm in algorithms.items():
        index = seen[algorithm]
        count = variants[algorithm]
        darkness = min(0.6, 0.2 * count) * (2 * index / (count - 1) - 1) if count > 1 else 0
        colour = np.array(to_rgb(colours[algorithm])) * (1 - abs(darkness)) + max(0, -darkness)
        result[label] = {"color": tuple(colour), "linestyle": DASHES[index % len(DASHES)]}
        seen[algorithm] += 1
    return result


def panels(count: int, columns: int = 4, size: tuple[float, float] | None = None) -> Figure:
    """A figure with this many axes."""
    columns = min(count, columns)
    rows = math.ceil(count / columns)
    figure = Figure(figsize=size or (PANEL_WIDTH * columns, PANEL_HEIGHT * rows), layout="constrained")
    for index in range(count):
        ax = figure.add_subplot(rows, columns, index + 1)
        ax.spines[["top", "right"]].set_visible(False)
        ax.grid(alpha=0.2)
    return figure


def band(ax: Axes, x: np.ndarray, values: np.ndarray, kind: Band = "ci", **style: Any) -> None:
    """The mean over seeds, in a band."""
    mean = mean_interval(values, kind)
    ax.plot(x, mean.value, marker="o" if len(x) == 1 else None, **style)
    ax.fill_between(x, mean.low, mean.high, color=style["color"], alpha=0.15, linewidth=0)


def steps_axis(ax: Axes) -> None:
    ax.set_xlabel("Environment steps")
    ax.xaxis.set_major_formatter(EngFormatter(sep=""))


def legend(ax: Axes) -> None:
    lines = [line for line in ax.lines if not str(line.get_label()).startswith("_child")]
    ax.legend(lines, [text(str(line.get_label())) for line in lines], frameon=False, fontsize="small")


def is_small(figure: Figure) -> bool:
    """Whether it was sized for print, and needs more dots to the inch."""
    return any(float(ax.xaxis.label.get_fontsize()) < 10 for ax in figure.axes)


def render(figure: Figure, name: str) -> dict[str, bytes]:
    """The figure as PNG and PDF, by file name."""
    png = io.BytesIO()
    figure.savefig(png, format="png", dpi=300 if is_small(figure) else 130)
    figure.set_layout_engine("none")  # it is laid out now
    pdf = io.BytesIO()
    with matplotlib.rc_context({"pdf.fonttype": 42}):  # conferences refuse the default Type 3 fonts
        figure.savefig(pdf, format="pdf", metadata={"CreationDate": None})
    return {f"{name}.png": png.getvalue(), f"{name}.pdf": pdf.getvalue()}


def save(figure: Figure, folder: Path, name: str) -> None:
    for file_name, content in render(figure, name).items():
        (folder / file_name).write_bytes(content)
