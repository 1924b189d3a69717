"""Gather one metric from every source, and name each run that is left out."""

from collections import defaultdict
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
from tqdm import tqdm

from sd3_benchmark import BenchmarkError
from sd3_benchmark.console import note
from sd3_benchmark.results.labels import Setup, task_of
from sd3_benchmark.results.runs import Run
from sd3_benchmark.results.sources import cleanrl, csv_files
from sd3_benchmark.results.sources.events import Scalars
from sd3_benchmark.results.sources.result import EVALUATION, LeftOut, Result
from sd3_benchmark.results.sources.search import Found

BINS = 20  # along an environment's shortest run, where none has an --eval-frequency


@contextmanager
def unless_left_out(what: object) -> Iterator[None]:
    try:
        yield
    except LeftOut as reason:
        note(f"Left out {what}: {reason}.")


def env_of(config: dict[str, Any]) -> str:
    return task_of(Setup(config), ["env_version", "env_kwargs"]).env_id


def bin_widths(configs: list[dict[str, Any]]) -> dict[str, int]:
    """By environment, the steps over which a logged scalar is averaged: the same for all its runs."""
    by_env = defaultdict(list)
    for config in configs:
        by_env[env_of(config)].append(config)
    widths = {}
    for env, here in by_env.items():
        frequency = max(config.get("eval_frequency", 0) for config in here)
        shortest = min(config["total_timesteps"] for config in here)
        widths[env] = frequency or max(1, shortest // BINS)
    return widths


def check_whole(scalars: Scalars, evaluated: np.ndarray) -> None:
    """TensorBoard's reader stops without a word where a file is damaged, which shows as evaluations that it lacks."""
    missing = np.setdiff1d(evaluated, [point.step for point in scalars.points])
    if len(missing):
        how = f"they have nothing at step {missing[0]}"
        raise BenchmarkError(f"The event files in {scalars.folder} are damaged: {how}. Leave the folder out.")


def from_run(run: Run, metric: str, width: int, at_step: int | None) -> Result:
    end = run.total_timesteps if at_step is None else at_step
    series = run.evaluations(end)
    if end not in series.steps:
        unfinished = f"unfinished, at step {run.last_step} of {run.total_timesteps}"
        raise LeftOut(unfinished if at_step is None else f"it has no evaluation at step {end}")
    if metric != EVALUATION:
        scalars = Scalars.read(run.folder)
        check_whole(scalars, series.steps)
        series = scalars.binned(metric, width, end)
    return Result.of_run(run, series)


def from_files(paths: list[Path], metric: str, at_step: int | None) -> Iterator[Result]:
    """A file doesn't say how long a run was meant to be, so a seed is unfinished if it stops before its siblings."""
    siblings = defaultdict(list)
    for path in paths:
        with unless_left_out(path):
            for result in csv_files.read(path, metric):
                siblings[f"{result.setup.algorithm} on {result.setup.config['env_id']}"].append(result)
    for name, results in siblings.items():
        longest = max(result.series.steps[-1] for result in results)
        end = longest if at_step is None else at_step
        for result in results:
            series = result.series
            if end in series.steps:
                yield replace(result, series=series.where(series.steps <= end))
            else:
                reason = f"it has no line at step {end}, and ends at {series.steps[-1]}"
                note(f"Left out seed {result.seed} of {name} in {result.path}: {reason}.")


def collect(found: Found, metric: str, at_step: int | None) -> list[Result]:
    """The finished runs, or with `at_step`, all that have reached it, as they were then."""
    others = {}
    for folder in found.event_folders:
        with unless_left_out(folder):
            others[folder] = cleanrl.read_config(folder)
    widths = bin_widths([*(run.config for run in found.runs), *others.values()])

    results = list(from_files(found.files, metric, at_step))
    with tqdm(total=len(found.runs) + len(others), unit="run", leave=False, delay=2, disable=None) as bar:
        for run in found.runs:
            with unless_left_out(run.folder):
                results.append(from_run(run, metric, widths[env_of(run.config)], at_step))
            bar.update()
        for folder, config in others.items():
            with unless_left_out(folder):
                results.append(cleanrl.read(folder, config, metric, widths[env_of(config)], at_step))
            bar.update()
    if not results:
        advice = "Finish them, choose an --at-step that they have reached, or a --metric that they log."
        raise BenchmarkError(f"No run is left to compare. {advice}")
    return results
