"""`sd3-benchmark experiment`: the paper's experiments, each a function that lists its stages."""

import math
import shlex
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any, Literal

from tyro.conf import Positional

from sd3_benchmark.launching.flags import whole_number
from sd3_benchmark.launching.grid import Grid
from sd3_benchmark.launching.job import Job
from sd3_benchmark.launching.stages import Request, Stage, carry_out
from sd3_benchmark.publishing import report, upload
from sd3_benchmark.results import compare, paper
from sd3_benchmark.results.runs import Run
from sd3_benchmark.scripts import algorithm_of
from sd3_extras.tracking import client
lazy from sd3_benchmark.analyses import bias, landscape  # they import PyTorch

MUJOCO_TASKS = ("Ant", "HalfCheetah", "Hopper", "Humanoid", "Swimmer", "Walker2d")
BOX2D_ENVS = ("BipedalWalker-v3", "LunarLanderContinuous-v3")
EIGHT_ENVS = (*(f"{task}-v4" for task in MUJOCO_TASKS), *BOX2D_ENVS)
MOVECAR_ALGORITHMS = ("ddpg", "sd2", "td3", "td3k", "sd3")
MOVECAR_FLAGS = ("--total-timesteps", "20000")
SNAPSHOTS = 20  # per run, for the value bias


@dataclass
class Args:
    """Train one of the paper's experiments, and draw its figures.

    All other flags are as for `sd3-benchmark run`, and win over the experiment's own.
    """

    name: Positional[Literal["main", "replicate", "sd2", "td3k", "beta", "movecar", "bias", "landscape"]]
    out: Path | None = None  # the folder for the run folders; None is runs/NAME
    figures: Path | None = None  # the folder for the tables and figures; None is figures/NAME


def seeds(count: int) -> tuple[int, ...]:
    return tuple(range(count))


def comparison(request: Request, jobs: list[Job], **options: Any) -> list[Stage]:
    return [Stage(jobs, partial(compare.main, compare.Args((request.args.out,), request.figures, **options)))]


def main_benchmark(request: Request) -> list[Stage]:
    jobs = request.jobs(Grid(("ddpg", "td3", "sac", "sd3"), EIGHT_ENVS, seeds(5)))
    return comparison(request, jobs, paper=True)


def sd2_against_ddpg(request: Request) -> list[Stage]:
    jobs = request.jobs(Grid(("ddpg", "sd2"), EIGHT_ENVS, seeds(5)))
    return comparison(request, jobs, smooth=True)


def td3k_against_sd3(request: Request) -> list[Stage]:
    jobs = request.jobs(Grid(("td3k", "sd3"), EIGHT_ENVS, seeds(5)))
    return comparison(request, jobs, smooth=True)


def sensitivity_to_beta(request: Request) -> list[Stage]:
    betas = ("beta", "0", "0.005", "0.05", "0.5", "5", "500")
    jobs = request.jobs(Grid(("sd3",), ("Hopper-v4",), seeds(5), sweep=(betas,)))
    return comparison(request, jobs, smooth=True)


def movecar(request: Request) -> list[Stage]:
    jobs = request.jobs(Grid(MOVECAR_ALGORITHMS, ("MoveCar-v0",), seeds(100)), MOVECAR_FLAGS)
    return comparison(request, jobs, solved=188)


def value_bias(request: Request) -> list[Stage]:
    def analyse() -> None:
        bias.main(bias.Args((request.args.out,), request.figures))

    steps = whole_number(request.flags, "total_timesteps", default=paper.LENGTH)
    flags = ["--snapshot-frequency", str(math.ceil(steps / SNAPSHOTS))]
    jobs = request.jobs(Grid(("ddpg", "sd2", "td3", "sd3"), ("Hopper-v4",), seeds(5)), flags)
    if not request.args.algorithms:
        flags += ["--operator", "logsumexp", "--beta", "5"]
        jobs += request.jobs(Grid(("sd2",), ("Hopper-v4",), seeds(5)), flags, "logsumexp")
    return [Stage(jobs, analyse)]


def loss_landscapes(request: Request) -> list[Stage]:
    def analyse() -> None:
        for job in jobs:
            baseline = algorithm_of(job.script)
            for other in jobs:
                is_partner = algorithm_of(other.script) == partners.get(baseline)
                if is_partner and (other.env_id, other.seed) == (job.env_id, job.seed):
                    landscape.main(landscape.Args(job.folder, other.folder, request.figures / job.folder.name))

    partners = {"ddpg": "sd2", "td3": "sd3", "td3k": "sd3"}
    jobs = request.jobs(Grid(MOVECAR_ALGORITHMS, ("MoveCar-v0",), seeds(1)), MOVECAR_FLAGS)
    return [Stage(jobs, analyse)]


def compare_as_the_paper(jobs: list[Job], out: Path) -> None:
    """A run's final return is the paper's smoothed one, so it takes the evaluations in the paper's last window."""
    run = Run(jobs[0].folder)
    window_start = paper.last_comparable_step(run.total_timesteps) - paper.BEFORE
    last = int(sum(run.evaluations(run.total_timesteps).steps >= window_start))
    compare.main(compare.Args(tuple(job.folder for job in jobs), out, last=last, paper=True, band="sd"))


def replication(request: Request) -> list[Stage]:
    """SD3 and TD3 on the paper's own tasks. Runs end 5,000 steps past the comparison, for the paper's smoothing."""

    def stage(name: str, jobs: list[Job]) -> Stage:
        return Stage(jobs, partial(compare_as_the_paper, jobs, request.figures / name))

    def row(name: str, env_ids: tuple[str, ...], steps: int, seed_count: int) -> Stage:
        grid = Grid(("sd3", "td3"), env_ids, seeds(seed_count))
        return stage(name, request.jobs(grid, ["--total-timesteps", str(steps)], name))

    rows = [
        row("hopper", ("paper_envs:Hopper-v2",), 205_000, 5),
        row("halfcheetah", ("paper_envs:HalfCheetah-v2",), 205_000, 3),
        row("walker2d", ("paper_envs:Walker2d-v2",), 205_000, 3),
        row("swimmer-box2d", ("paper_envs:Swimmer-v2", *BOX2D_ENVS), 105_000, 3),
        row("ant-humanoid", ("paper_envs:Ant-v2", "paper_envs:Humanoid-v2"), 105_000, 2),
    ]
    full_length = request.jobs(Grid(("sd3",), ("Hopper-v4",), seeds(1)), ["--beta", "0.05"], "million")
    all_eight = stage("all", [job for one in rows for job in one.jobs])
    return [rows[0], stage("million", full_length), *rows[1:], all_eight]


EXPERIMENTS: dict[str, Callable[[Request], list[Stage]]] = {
    "main": main_benchmark,
    "replicate": replication,
    "sd2": sd2_against_ddpg,
    "td3k": td3k_against_sd3,
    "beta": sensitivity_to_beta,
    "movecar": movecar,
    "bias": value_bias,
    "landscape": loss_landscapes,
}


def end_with_report(request: Request, jobs: list[Job], name: str) -> None:
    """The last act of an experiment that ran with --track. The upload makes up for any outage."""
    if client.is_online():
        folders = tuple(job.folder for job in jobs)
        upload.main(upload.Args(folders))
        report.main(report.Args(folders, title=f"sd3-rl: {name}"))
    else:
        folder = shlex.quote(str(request.args.out))
        print(f"For the wandb report, run `wandb sync` and `sd3-benchmark report {folder}` where wandb is online.")


def main(args: Args, flags: list[str]) -> None:
    request = Request.parse(flags, args.out or Path("runs", args.name), args.figures or Path("figures", args.name))
    stages = EXPERIMENTS[args.name](request)
    carry_out(stages, request.args)
    if "--track" in flags and not request.args.dry_run:
        end_with_report(request, [job for stage in stages for job in stage.jobs], args.name)
