"""Learning curves: a group's evaluations as arrays, as table rows, and as plots."""

import csv
import itertools
import re
from dataclasses import dataclass
from functools import reduce
from pathlib import Path
from typing import Any

import numpy as np
from matplotlib.axes import Axes

from sd3_benchmark.results import plots
from sd3_benchmark.results.groups import NAMES, Group, note
from sd3_benchmark.results.tables import Row


@dataclass
class Curves:
    env: str
    label: str
    algorithm: str
    seeds: list[int]
    steps: np.ndarray
    returns: np.ndarray  # [seed, step]
    hours: np.ndarray | None = None  # at each step, the mean over seeds

    @classmethod
    def of(cls, group: Group, until: int | None, timed: bool) -> "Curves":
        """At the steps where all of the group's runs were evaluated."""
        steps = reduce(np.intersect1d, (run.curve[0] for run in group.runs))
        steps = steps if until is None else steps[steps <= until]
        if until is None and any(run.last_step > steps[-1] for run in group.runs):
            note(f"{group.label} on {group.env} is cut to step {steps[-1]}, the last evaluation that its runs share.")
        shared = [(run, np.searchsorted(run.curve[0], steps)) for run in group.runs]
        returns = np.array([run.curve[1][index] for run, index in shared])
        hours = np.mean([run.seconds[index] for run, index in shared], axis=0) / 3600 if timed else None
        return cls(group.env, group.label, group.algorithm, [run.seed for run in group.runs], steps, returns, hours)

    def rows(self) -> list[Row]:
        names = {"env": self.env, "label": self.label, "algorithm": self.algorithm}
        return [
            names
            | {"seed": seed, "steps": " ".join(map(str, self.steps)), "returns": " ".join(map("{:.6g}".format, row))}
            for seed, row in zip(self.seeds, self.returns.tolist(), strict=True)
        ]

    @classmethod
    def from_rows(cls, rows: list[Row]) -> list["Curves"]:
        result = []
        for names, grouped in itertools.groupby(rows, lambda row: (row["env"], row["label"], row["algorithm"])):
            runs = list(grouped)
            steps, returns = (
                np.array(runs[0]["steps"].split(), int),
                np.array([r["returns"].split() for r in runs], float),
            )
            result.append(cls(*names, [int(run["seed"]) for run in runs], steps, returns))
        return result

    def smoothed(self) -> np.ndarray:
        """As in the paper: at step t, the mean of the evaluations from t - 40,000 to t + 5,000."""
        offsets = self.steps[:, None] - self.steps
        window = (offsets >= -40_000) & (offsets <= 5_000)
        return self.returns @ (window / window.sum(axis=0))


def published(env: str, algorithm: str) -> dict[int, float]:
    """The paper's mean return by step, where it has one."""
    lines = Path(__file__).with_name("paper_returns.csv").read_text().splitlines()
    for row in csv.DictReader(line for line in lines if not line.startswith("#")):
        if (row.pop("env"), row.pop("algorithm")) == (re.sub(r"-v\d+$", "", env), algorithm):
            return {int(step): float(value) for step, value in row.items()}
    return {}


def draw_env(ax: Axes, curves: list[Curves], styles: dict[str, dict[str, Any]], smooth: bool, paper: bool) -> None:
    for c in curves:
        x, returns = c.steps if c.hours is None else c.hours, c.smoothed() if smooth else c.returns
        plots.band(ax, x, returns, label=f"{c.label}, n = {len(c.seeds)}", **styles[c.label])
    end = max(c.steps[-1] for c in curves)
    for algorithm in dict.fromkeys(c.algorithm for c in curves if paper):
        if points := [point for point in published(curves[0].env, algorithm).items() if point[0] <= max(end, 100_000)]:
            label = f"{NAMES[algorithm]}, paper (-v2)"
            ax.plot(*np.transpose(points), "D", color=plots.COLOURS[algorithm], markerfacecolor="none", label=label)
    ax.set(title=plots.text(curves[0].env), ylabel="Evaluation return" + (", smoothed" if smooth else ""))
    if curves[0].hours is None:
        plots.steps_axis(ax)
    else:
        ax.set_xlabel("Wall time (hours)")
    plots.legend(ax)


def draw(curves: list[Curves], out: Path, smooth: bool, paper: bool) -> None:
    """One figure with every environment, and one for each if there are several."""
    styles = plots.styles((c.label, c.algorithm) for c in curves)
    envs = list(dict.fromkeys(c.env for c in curves))
    singles = [(f"curves-{i + 1}-{env[:60]}", [env]) for i, env in enumerate(envs) if len(envs) > 1]
    for name, shown in [("curves", envs), *singles]:
        figure, axes = plots.panels(len(shown))
        for ax, env in zip(axes, shown, strict=True):
            draw_env(ax, [c for c in curves if c.env == env], styles, smooth, paper)
        plots.save(figure, out, name)
