"""`sd3-benchmark run`: train a grid of algorithms, environments and seeds."""

import itertools
import re
import shlex
import signal
import sys
import time
from collections import Counter
from contextlib import closing
from dataclasses import dataclass
from pathlib import Path

import psutil
from tqdm import tqdm

from sd3_benchmark import BenchmarkError
from sd3_benchmark.launching.jobs import Executor, Job, run_locally, run_on_slurm, visible_gpus
from sd3_benchmark.scripts import algorithm_of, find_script


@dataclass
class Args:
    """Train every algorithm on every environment with every seed. All other flags go on to the scripts.

    Run the same command again to skip the finished runs and resume the rest.
    """

    algorithms: tuple[str, ...] = ("sd3",)  # ddpg, sd2, td3, td3k, sac, sd3, or script files of your own
    env_ids: tuple[str, ...] = ("Hopper-v4",)  # the environments
    seeds: tuple[int, ...] = (0,)  # the seeds
    sweep: tuple[str, ...] = ()  # one flag's name and its values, such as: beta 0.01 0.1 1
    out: Path = Path("runs")  # the folder for the run folders and logs/
    workers: int | None = None  # jobs at a time; None is one per core, at most four per GPU, and no cap on SLURM
    dry_run: bool = False  # only print the commands
    slurm: bool = False  # submit the jobs as a SLURM array, and wait for them
    partition: str | None = None  # SLURM: the partition
    time: int = 1440  # SLURM: minutes until a job is requeued; give it several --checkpoint-minutes
    memory: str = "8G"  # SLURM: memory per job
    gpus: int = 0  # SLURM: GPUs per job


def setting(flag: str, value: str) -> list[str]:
    """The arguments for a swept value, which is true or false, JSON, or one or more words."""
    if value.lower() in ("true", "false"):
        return [flag if value.lower() == "true" else flag.replace("--", "--no-", 1)]
    return [flag, value] if value.lstrip().startswith("{") else [flag, *value.split()]


def plan(args: Args, flags: list[str]) -> list[Job]:
    if not (args.algorithms and args.env_ids and args.seeds) or len(args.sweep) == 1:
        raise BenchmarkError("--algorithms, --env-ids and --seeds each need a value, and --sweep a flag and values.")
    swept = ["--" + name.replace("_", "-") for name in args.sweep[:1]]
    counts = Counter(flag.split("=")[0].replace("_", "-") for flag in flags + swept)
    for flag, instead in {"--env-id": "--env-ids", "--seed": "--seeds", "--run-dir": "--out"}.items():
        if counts[flag]:
            raise BenchmarkError(f"The grid sets {flag} for each job. Use {instead}.")
    if swept and counts[swept[0]] + counts[setting(swept[0], "false")[0]] > 1:
        raise BenchmarkError(f"{swept[0]} is both swept and fixed. Drop one.")

    jobs = []
    variants = [setting(swept[0], value) for value in args.sweep[1:]] or [[]]
    scripts = [find_script(name) for name in args.algorithms]
    for seed, env_id, script, variant in itertools.product(args.seeds, args.env_ids, scripts, variants):
        parts = [env_id, algorithm_of(script), "_".join(variant).removeprefix("--"), f"seed{seed}"]
        folder = args.out.absolute() / re.sub(r"[^\w.-]", "_", "__".join(filter(None, parts)))
        grid = ["--env-id", env_id, "--seed", str(seed), "--run-dir", str(folder)]
        jobs.append(Job([sys.executable, str(script), *grid, *variant, *flags], folder))
    folder, count = Counter(job.folder for job in jobs).most_common(1)[0]
    if count > 1:
        raise BenchmarkError(f"{count} jobs would share {folder}. Remove the repeated value, or rename a script.")
    return jobs


def executor_for(jobs: list[Job], args: Args) -> Executor:
    if args.slurm:
        options = {"partition": args.partition, "gres": args.gpus and f"gpu:{args.gpus}"}
        options = {name: value for name, value in options.items() if value}
        return run_on_slurm(
            jobs, time=args.time, mem=args.memory, array_parallelism=args.workers or len(jobs), **options
        )
    gpus, process = visible_gpus(), psutil.Process()
    cores = len(process.cpu_affinity()) if hasattr(process, "cpu_affinity") else psutil.cpu_count()
    return run_locally(jobs, args.workers or min(cores, 4 * len(gpus) or cores), gpus)


def watch(jobs: list[Job], executor: Executor) -> None:
    """Show the progress over all jobs, and a line for each as it ends."""
    pending, measured_at = {job.folder: job for job in jobs}, 0.0
    layout = "{percentage:3.0f}%|{bar}| {desc} [{elapsed}<{remaining}]"
    begun = sum(job.progress() % 1 for job in jobs)
    with closing(executor), tqdm(total=len(jobs), initial=begun, bar_format=layout, smoothing=0, disable=None) as bar:
        for ended in executor:
            for job in ended:
                del pending[job.folder]
                outcome = "finished" if job.succeeded() else "FAILED"
                bar.write(f"[{len(jobs) - len(pending)}/{len(jobs)}] {outcome} {job.folder.name}")
                sys.stdout.flush()
            if not bar.disable and (ended or time.monotonic() - measured_at > 5):
                bar.n, measured_at = len(jobs) - sum(1 - job.progress() for job in pending.values()), time.monotonic()
                bar.set_description_str(f"{len(jobs) - len(pending)}/{len(jobs)} runs")


def main(args: Args, flags: list[str]) -> None:
    if (args.workers is not None and args.workers < 1) or args.time < 3 or args.gpus < 0:
        raise BenchmarkError("--workers must be 1 or more, --time 3 or more, and --gpus 0 or more.")
    if not args.slurm and (args.partition, args.time, args.memory, args.gpus) != (None, Args.time, Args.memory, 0):
        raise BenchmarkError("--partition, --time, --memory and --gpus are for a cluster. Add --slurm.")
    grid = plan(args, flags)
    if args.dry_run:
        print("\n".join(shlex.join(job.command) for job in grid))
        return
    jobs = [job for job in grid if not (job.succeeded() and job.progress() == 1)]
    print(f"{len(jobs)} runs to train in {args.out}; skipped {len(grid) - len(jobs)} that are finished.", flush=True)
    if not jobs:
        return
    jobs[0].log.parent.mkdir(parents=True, exist_ok=True)
    for job in jobs:
        job.receipt.unlink(missing_ok=True)
    previous = signal.signal(signal.SIGTERM, signal.default_int_handler)
    try:
        watch(jobs, executor_for(jobs, args))
    except KeyboardInterrupt:
        print("Stopped every job. The same command resumes them.", file=sys.stderr)
        raise
    finally:
        signal.signal(signal.SIGTERM, previous)
    if failed := [f"  {job.folder.name}: see {job.log}" for job in jobs if not job.succeeded()]:
        raise BenchmarkError("\n".join([f"{len(failed)} of {len(grid)} runs failed:", *failed]))
