"""The form into which every source is read."""

from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

from sd3_benchmark.results.labels import Setup
from sd3_benchmark.results.runs import Run, Series

EVALUATION = "eval/episodic_return"
TRAINING = "charts/episodic_return"


class LeftOut(Exception):
    """A run is sound, but has no place in this comparison."""


@dataclass
class Result:
    """One seed's measurements of one metric."""

    path: Path
    setup: Setup
    series: Series
    clock: Callable[[], Series] | None = None  # reads the seconds of training up to each step

    @property
    def seed(self) -> int:
        return self.setup.config["seed"]

    @classmethod
    def of_run(cls, run: Run, series: Series, unfinished: bool = False) -> Result:
        return cls(run.folder, Setup(run.config, run.trained_by, unfinished=unfinished), series, run.clock)
