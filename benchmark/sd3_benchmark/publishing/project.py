"""The runs that a wandb project holds, in the form in which `compare` takes them."""

import json
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from sd3_benchmark import BenchmarkError
from sd3_benchmark.results.labels import Setup
from sd3_benchmark.results.runs import Run, Series
from sd3_benchmark.results.sources.result import Result
from sd3_benchmark.results.sources.search import search
from sd3_extras.tracking import client
from sd3_extras.tracking.description import SETUP
from sd3_extras.tracking.history import EVALUATION, STEP


@dataclass
class TrackedRun:
    id: str
    name: str
    setup: Setup | None  # None where sd3_extras hasn't described the run
    last_step: int
    last_return: float | None

    @classmethod
    def of(cls, run: Any) -> TrackedRun:
        setup = None
        if SETUP in run.config:
            sent = json.loads(run.config[SETUP])
            setup = Setup(sent["settings"] | {"run_id": run.id, "versions": run.config.get("versions")}, sent["code"])
        summary = run.summary_metrics
        return cls(run.id, run.name, setup, summary.get(STEP, -1), summary.get(EVALUATION))

    def __str__(self) -> str:
        return f"{self.name} [{self.id}]"

    @property
    def finished(self) -> bool:
        """wandb's own state doesn't tell: a run's last step arrives together with its last evaluation."""
        return self.setup is not None and self.last_step == self.setup.config["total_timesteps"]

    def result(self) -> Result:
        """A finished run, by its final return."""
        assert self.setup
        return Result(Path(str(self)), self.setup, Series(np.array([self.last_step]), np.array([self.last_return])))


def tracked_runs(project: str, entity: str | None) -> dict[str, TrackedRun]:
    """By id, oldest first."""
    return {run.id: TrackedRun.of(run) for run in client.runs_in(project, entity)}


def runs_in_folders(folders: tuple[Path, ...]) -> list[Run]:
    runs = search(folders).runs
    if not runs:
        raise BenchmarkError("Name a run folder of our scripts, or a folder that holds some.")
    return runs
