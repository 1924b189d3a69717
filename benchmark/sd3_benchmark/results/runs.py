"""The one reader of run folders (docs/run-folder.md). It reads data, and never executes anything."""

import json
from collections.abc import Iterable
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np

from sd3_benchmark import BenchmarkError
from sd3_benchmark.scripts import digest

FORMAT_VERSION = 1


class Run:
    def __init__(self, folder: Path) -> None:
        self.folder = folder
        try:
            self.config: dict[str, Any] = json.loads((folder / "config.json").read_bytes())
            version = self.config["format_version"]
            self.algorithm: str = self.config["algorithm"]
            self.env_id: str = self.config["env_id"]
            self.seed: int = self.config["seed"]
            self.total_timesteps: int = self.config["total_timesteps"]
        except (OSError, ValueError, KeyError, TypeError) as error:
            raise BenchmarkError(f"{folder} is not a run folder: it has no config.json from a script.") from error
        if version != FORMAT_VERSION:
            raise BenchmarkError(f"{folder} has format version {version}. Upgrade sd3-rl to read it.")

    def table(self, name: str, columns: int) -> np.ndarray:
        path = self.folder / name
        try:
            lines = path.read_text().splitlines()[1:] if path.exists() else []
            return (
                np.loadtxt(lines, delimiter=",", usecols=range(columns), ndmin=2) if lines else np.empty((0, columns))
            )
        except ValueError as error:
            raise BenchmarkError(f"{path} is damaged: {error}") from error

    @cached_property
    def curve(self) -> tuple[np.ndarray, np.ndarray]:
        """The step of each evaluation, and its mean return."""
        rows = self.table("eval.csv", 3)
        steps, index, counts = np.unique(rows[:, 0].astype(int), return_inverse=True, return_counts=True)
        return steps, np.bincount(index, rows[:, 2]) / counts

    @cached_property
    def seconds(self) -> np.ndarray:
        """The training time at each evaluation."""
        timing = dict(self.table("timing.csv", 2))
        if any(step not in timing for step in self.curve[0]):
            raise BenchmarkError(f"{self.folder} lacks the times of its evaluations in timing.csv.")
        return np.array([timing[step] for step in self.curve[0]])

    @property
    def last_step(self) -> int:
        return int(self.curve[0].max(initial=0))

    @property
    def finished(self) -> bool:
        return self.last_step == self.total_timesteps

    @cached_property
    def script_digests(self) -> list[str]:
        """One for each version of the script that has trained this run."""
        return sorted(digest(path.read_bytes()) for path in self.folder.glob("*.py"))

    def snapshots(self) -> dict[int, Path]:
        paths = self.folder.glob("snapshots/*.pt")
        return dict(sorted((int(path.stem), path) for path in paths if path.stem.isdecimal()))


def find_runs(places: Iterable[Path]) -> list[Run]:
    """The runs in and below the given folders, each once."""
    runs: dict[Path, Run] = {}

    def search(folder: Path) -> int:
        config = folder / "config.json"
        if config.is_file() and ((folder / "eval.csv").exists() or b'"format_version"' in config.read_bytes()):
            runs.setdefault(folder.resolve(), Run(folder))
            return 1
        below = [path for path in sorted(folder.iterdir()) if path.is_dir()]
        return sum(search(path) for path in below if not folder.resolve().is_relative_to(path.resolve()))

    for place in places:
        if not (place.is_dir() and search(place)):
            raise BenchmarkError(f"There is no run folder in {place}.")
    return list(runs.values())
