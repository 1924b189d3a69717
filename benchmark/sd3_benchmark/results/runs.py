"""The one reader of run folders (docs/run-folder.md). It reads data, and never executes anything."""

import json
from functools import cached_property
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from sd3_benchmark import BenchmarkError
from sd3_extras import folder as files

REQUIRED = {"algorithm": str, "env_id": str, "seed": int, "total_timesteps": int}


class Series(NamedTuple):
    """One run's measurements, at rising steps."""

    steps: np.ndarray
    values: np.ndarray

    @classmethod
    def of_means(cls, steps: np.ndarray, values: np.ndarray) -> Series:
        """The mean of the values at each step."""
        distinct, index, counts = np.unique(steps, return_inverse=True, return_counts=True)
        return cls(distinct.astype(int), np.bincount(index, values) / counts)

    def where(self, mask: np.ndarray) -> Series:
        return Series(self.steps[mask], self.values[mask])


def read_config(folder: Path) -> dict[str, Any]:
    path = folder / "config.json"
    if not path.is_file():
        raise BenchmarkError(f"{folder} is not a run folder: it has no config.json.")
    try:
        config = json.loads(path.read_bytes())
    except ValueError as error:
        raise BenchmarkError(f"{path} is damaged: {error}") from error
    if not isinstance(config, dict) or "format_version" not in config:
        raise BenchmarkError(f"{folder} is not a run folder: its config.json isn't from a script.")
    if config["format_version"] != files.FORMAT_VERSION:
        raise BenchmarkError(f"{folder} has format version {config['format_version']}. Upgrade sd3-rl to read it.")
    for key, kind in REQUIRED.items():
        if not isinstance(config.get(key), kind):
            raise BenchmarkError(f"{path} is damaged: {key} is {config.get(key)!r}.")
    return config


class Run:
    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self.config = read_config(folder)
        self.algorithm: str = self.config["algorithm"]
        self.env_id: str = self.config["env_id"]
        self.seed: int = self.config["seed"]
        self.total_timesteps: int = self.config["total_timesteps"]

    def damaged(self, name: str, how: object) -> BenchmarkError:
        way_out = "Restore the file, resume the run, or leave the folder out."
        return BenchmarkError(f"{self.folder / name} is damaged: {str(how).rstrip('.')}. {way_out}")

    def numbers(self, name: str, columns: list[str]) -> np.ndarray:
        """The first columns of a table, as [column, row]."""
        text = files.read_table(self.folder, name)
        header, *lines = text.splitlines() or [""]
        if header.split(",")[: len(columns)] != columns:
            raise self.damaged(name, f"it doesn't start with {','.join(columns)}")
        if not text.endswith("\n"):
            raise self.damaged(name, "its last line is cut short")
        if not any(lines):
            return np.empty((len(columns), 0))
        try:
            rows = np.loadtxt(lines, delimiter=",", comments=None, usecols=range(len(columns)), ndmin=2)
        except ValueError as error:
            raise self.damaged(name, error) from error
        if not np.isfinite(rows).all():
            raise self.damaged(name, "it has NaN or infinity")
        return rows.T

    @cached_property
    def curve(self) -> Series:
        """The mean return of each evaluation."""
        steps, episodes, returns = self.numbers("eval.csv", ["step", "episode", "return"])
        order = np.lexsort([episodes, steps])
        if np.any((np.diff(steps[order]) == 0) & (np.diff(episodes[order]) == 0)):
            raise self.damaged("eval.csv", "it has an episode twice")
        distinct, counts = np.unique(steps, return_counts=True)
        partial = distinct[counts < counts[:1]]
        if len(partial):
            raise self.damaged("eval.csv", f"the evaluation at step {partial[0]:.0f} lacks episodes")
        return Series.of_means(steps, returns)

    def evaluations(self, end: int) -> Series:
        """Those that a run straight to `end` makes. One that was extended has another at each of its earlier ends."""
        curve = self.curve.where(self.curve.steps <= end)
        frequency = self.config.get("eval_frequency") or 1
        on_grid = curve.steps % frequency == 0
        if on_grid.sum() <= curve.steps.max(initial=0) // frequency:
            return curve  # a copy with a schedule of its own
        return curve.where(on_grid | (curve.steps == end))

    @cached_property
    def seconds(self) -> np.ndarray:
        """The training time at each evaluation."""
        steps, seconds = self.numbers("timing.csv", ["step", "seconds"])
        times = Series.of_means(steps, seconds)
        if not np.isin(self.curve.steps, times.steps).all():
            raise self.damaged("timing.csv", "it lacks the times of some evaluations")
        return times.values[np.searchsorted(times.steps, self.curve.steps)]

    def clock(self) -> Series:
        return Series(self.curve.steps, self.seconds)

    @property
    def last_step(self) -> int:
        return int(self.curve.steps.max(initial=0))

    @cached_property
    def finished(self) -> bool:
        return files.is_finished(self.folder, self.total_timesteps)

    @cached_property
    def trained_by(self) -> set[str]:
        """The identity of each script that has trained this run."""
        return files.trained_by(self.folder, self.algorithm)

    def snapshots(self) -> dict[int, Path]:
        return files.snapshots(self.folder)
