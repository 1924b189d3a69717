"""The look that all figures share."""

import itertools
import re
from collections import Counter
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import matplotlib
import numpy as np
from matplotlib.axes import Axes
from matplotlib.colors import to_rgb
from matplotlib.figure import Figure
from matplotlib.ticker import EngFormatter

from sd3_benchmark.results.stats import mean_interval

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


def styles(series: Iterable[tuple[str, str]]) -> dict[str, dict[str, Any]]:
    """A line style for each (label, algorithm). Variants of one algorithm are shades of its colour, light to dark."""
    algorithms = dict(series)
    colours = COLOURS | dict(zip(sorted(set(algorithms.values()) - COLOURS.keys()), itertools.cycle(SPARE)))
    totals, seen, result = Counter(algorithms.values()), Counter[str](), {}
    for label, algorithm in algorithms.items():
        i, n, rgb = seen[algorithm], totals[algorithm], np.array(to_rgb(colours[algorithm]))
        shade = min(0.6, 0.2 * n) * (2 * i / (n - 1) - 1) if n > 1 else 0
        colour = rgb * (1 - abs(shade)) + max(0, -shade)
        result[label] = {"color": tuple(colour), "linestyle": DASHES[i % len(DASHES)]}
        seen[algorithm] += 1
    return result


def panels(count: int, columns: int = 4) -> tuple[Figure, list[Axes]]:
    columns = min(count, columns)
    rows = -(-count // columns)
    figure = Figure(figsize=(4.8 * columns, 3.6 * rows), layout="constrained")
    axes = [figure.add_subplot(rows, columns, i + 1) for i in range(count)]
    for ax in axes:
        ax.spines[["top", "right"]].set_visible(False)
        ax.grid(alpha=0.2)
    return figure, axes


def band(ax: Axes, x: np.ndarray, values: np.ndarray, **style: Any) -> None:
    """The mean over seeds, in its 95% interval."""
    mean, low, high = mean_interval(values)
    ax.plot(x, mean, marker="o" if len(x) == 1 else None, **style)
    ax.fill_between(x, low, high, color=style["color"], alpha=0.15, linewidth=0)


def steps_axis(ax: Axes) -> None:
    ax.set_xlabel("Environment steps")
    ax.xaxis.set_major_formatter(EngFormatter(sep=""))


def legend(ax: Axes) -> None:
    lines = [line for line in ax.lines if not str(line.get_label()).startswith("_child")]
    ax.legend(lines, [text(str(line.get_label())) for line in lines], frameon=False, fontsize="small")


def save(figure: Figure, folder: Path, name: str) -> None:
    name = re.sub(r"[^\w.-]+", "_", name)
    figure.savefig(folder / f"{name}.png", dpi=130)
    with matplotlib.rc_context({"pdf.fonttype": 42}):  # conferences refuse the default Type 3 fonts
        figure.savefig(folder / f"{name}.pdf", metadata={"CreationDate": None})
