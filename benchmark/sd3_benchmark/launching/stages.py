"""Train an experiment's grids as one queue of jobs, and analyse each stage as soon as its runs are finished."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

import tyro

from sd3_benchmark import BenchmarkError
from sd3_benchmark.launching import sweep
from sd3_benchmark.launching.flags import Flag, split_flags
from sd3_benchmark.launching.grid import Grid, plan
from sd3_benchmark.launching.job import Job


@dataclass
class Stage:
    jobs: list[Job]
    analyse: Callable[[], None]


@dataclass
class Request:
    """What the user asks of an experiment, which wins over the experiment's own choices."""

    args: sweep.Args  # its grid is empty where the user gave none
    flags: list[Flag]
    figures: Path

    @classmethod
    def parse(cls, words: list[str], out: Path, figures: Path) -> Request:
        nothing = sweep.Args(algorithms=(), env_ids=(), seeds=(), out=out)
        args, others = tyro.cli(sweep.Args, args=words, default=nothing, return_unknown_args=True)
        return cls(args, split_flags(others), figures)

    def jobs(self, grid: Grid, flags: Sequence[str] = (), subfolder: str = "") -> list[Job]:
        swept = {axis[0].replace("-", "_") for axis in self.args.sweep if axis}
        grid = replace(
            grid,
            algorithms=self.args.algorithms or grid.algorithms,
            env_ids=self.args.env_ids or grid.env_ids,
            seeds=self.args.seeds or grid.seeds,
            sweep=(*(axis for axis in grid.sweep if axis[0] not in swept), *self.args.sweep),
            out=self.args.out / subfolder,
        )
        own_flags = [flag for flag in split_flags(flags) if flag.setting not in swept]
        return plan(grid, own_flags + self.flags)


def carry_out(stages: list[Stage], args: sweep.Args) -> None:
    """A job or an analysis that fails spares the others, and is reported at the end."""
    waiting = list(stages)
    failures = []

    def analyse_the_finished(pending: set[Path]) -> None:
        for stage in [stage for stage in waiting if pending.isdisjoint(job.folder for job in stage.jobs)]:
            waiting.remove(stage)
            if all(job.succeeded() for job in stage.jobs):
                try:
                    stage.analyse()
                except (BenchmarkError, OSError) as error:
                    failures.append(str(error))

    jobs = {job.folder: job for stage in stages for job in stage.jobs}
    try:
        sweep.train(list(jobs.values()), args, analyse_the_finished)
    except BenchmarkError as error:
        failures.append(str(error))
    if failures:
        raise BenchmarkError("\n".join(failures))
