"""Learning curves: a group's measurements as one array, as table rows, and smoothed."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import reduce

import numpy as np

from sd3_benchmark import BenchmarkError
from sd3_benchmark.console import note
from sd3_benchmark.results.display.tables import Row
from sd3_benchmark.results.groups import Group
from sd3_benchmark.results.labels import Name
from sd3_benchmark.results.sources.result import Result

SMOOTHING_SHARE = 20  # by default, smoothing spans one part in so many of a run


@dataclass
class Curves:
    env: str
    label: str
    algorithm: str
    seeds: list[int]
    steps: np.ndarray
    values: np.ndarray  # [seed, step]
    hours: np.ndarray | None = None  # at each step, the mean over seeds

    @classmethod
    def of(cls, group: Group, timed: bool = False) -> Curves:
        """At the steps where all of the group's runs were measured."""
        name = group.name
        series = [result.series for result in group.results]
        steps = reduce(np.intersect1d, [one.steps for one in series])
        if not len(steps):
            raise BenchmarkError(f"The seeds of {name.label} on {name.env} share no step. Don't pool them.")
        if any(one.steps[-1] > steps[-1] for one in series):
            note(f"{name.label} on {name.env} is cut to step {steps[-1]}, the last evaluation that its runs share.")
        elif any(np.sum(one.steps >= steps[0]) > len(steps) for one in series):
            note(f"{name.label} on {name.env} keeps only the {len(steps)} steps that all its runs have.")
        values = np.array([one.values[np.searchsorted(one.steps, steps)] for one in series])
        hours = np.mean([hours_at(result, steps) for result in group.results], axis=0) if timed else None
        return cls(
            name.env, name.label, name.algorithm, [result.seed for result in group.results], steps, values, hours
        )

    def rows(self) -> list[Row]:
        names = {"env": self.env, "label": self.label, "algorithm": self.algorithm}
        steps = " ".join(map(str, self.steps.tolist()))
        return [
            names | {"seed": seed, "steps": steps, "returns": " ".join(map("{:.6g}".format, values))}
            for seed, values in zip(self.seeds, self.values.tolist(), strict=True)
        ]

    @classmethod
    def from_rows(cls, rows: list[Row]) -> list[Curves]:
        runs_by_name = defaultdict(list)
        for row in rows:
            runs_by_name[Name(row["env"], row["label"], row["algorithm"])].append(row)
        curves = []
        for name, runs in runs_by_name.items():
            seeds = [int(run["seed"]) for run in runs]
            steps = np.array(runs[0]["steps"].split(), int)
            values = np.array([run["returns"].split() for run in runs], float)
            curves.append(cls(name.env, name.label, name.algorithm, seeds, steps, values))
        return curves

    def averaged(self, before: np.ndarray | int, after: np.ndarray | int) -> Curves:
        """At each step t, the mean of the values from t - before to t + after."""
        first = np.searchsorted(self.steps, self.steps - before)
        beyond = np.searchsorted(self.steps, self.steps + after, side="right")
        sums = np.pad(self.values.cumsum(axis=1), [(0, 0), (1, 0)])
        return replace(self, values=(sums[:, beyond] - sums[:, first]) / (beyond - first))

    def smoothed(self, width: int) -> Curves:
        """The window is centred, and narrows towards both ends, so the curve neither lags nor ends elsewhere."""
        to_nearer_end = np.minimum(self.steps - self.steps[0], self.steps[-1] - self.steps)
        reach = np.minimum(width // 2, to_nearer_end)
        return self.averaged(reach, reach)


def hours_at(result: Result, steps: np.ndarray) -> np.ndarray:
    if result.clock is None:
        raise BenchmarkError(f"{result.path} has no wall times. Drop --x-axis time, or leave the file out.")
    clock = result.clock()
    return np.interp(steps, clock.steps, clock.values) / 3600


def fitting_width(curves: Sequence[Curves]) -> int:
    """One smoothing width for a panel. It takes in at least each neighbouring point of the densest curve."""
    length = max(one.steps[-1] for one in curves)
    spacing = min(np.diff(one.steps).max(initial=0) or length for one in curves)
    return int(max(length // SMOOTHING_SHARE, 2 * spacing))


def by_env(curves: Sequence[Curves]) -> dict[str, list[Curves]]:
    return {env: [one for one in curves if one.env == env] for env in sorted({one.env for one in curves})}


def labels_of(curves: Sequence[Curves]) -> list[str]:
    return list(dict.fromkeys(one.label for one in curves))


def relabelled(curves: list[Curves], requests: Sequence[str]) -> list[Curves]:
    """Put the labels that are requested, as `OLD` or `OLD=NEW`, first and in that order."""
    labels = labels_of(curves)
    chosen = {}
    for request in requests:
        matches = [label for label in labels if f"{request}=".casefold().startswith(f"{label}=".casefold())]
        if not matches:
            raise BenchmarkError(f"--labels: {request} starts with none of the labels, which are {'; '.join(labels)}.")
        label = max(matches, key=lambda match: (len(match), request.startswith(match)))
        chosen[label] = request[len(label) + 1 :] or label
    chosen |= {label: label for label in labels if label not in chosen}
    if len(set(chosen.values())) < len(chosen):
        raise BenchmarkError("--labels gives two curves one name. To average them, use --pool.")
    return [replace(one, label=new) for old, new in chosen.items() for one in curves if one.label == old]
