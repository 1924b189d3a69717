"""`sd3-benchmark run`: train a grid of algorithms, environments and seeds."""

import shlex
import signal
import sys
import time
from collections.abc import Callable, Iterator
from contextlib import closing, contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path

from tqdm import tqdm

from sd3_benchmark import BenchmarkError
from sd3_benchmark.launching import local
from sd3_benchmark.launching.flags import split_flags
from sd3_benchmark.launching.grid import Grid, plan
from sd3_benchmark.launching.job import Executor, Job
lazy from sd3_benchmark.launching import slurm  # submitit doesn't import on Windows

BAR = "{percentage:3.0f}%|{bar}| {desc} [{elapsed}<{remaining}]"
SECONDS_BETWEEN_MEASUREMENTS = 5
Listener = Callable[[set[Path]], None]  # is told the folders of the jobs that have yet to end


@dataclass
class Args(Grid):
    """Train every algorithm on every environment with every seed. Any other flag goes to the scripts that have it.

    Run the same command again to skip the finished runs and resume the rest.
    """

    workers: int | None = None  # jobs at a time; None fills the cores, with at most four per GPU and no cap on SLURM
    dry_run: bool = False  # only print the commands
    slurm: bool = False  # submit the jobs as a SLURM array, and wait for them
    partition: str | None = None  # SLURM: the partition
    time: int = 1440  # SLURM: minutes until a job is requeued; give it several --checkpoint-minutes
    memory: str = "8G"  # SLURM: memory per job
    gpus: int = 0  # SLURM: GPUs per job


def check(args: Args) -> None:
    if (args.workers is not None and args.workers < 1) or args.time < 3 or args.gpus < 0:
        raise BenchmarkError("--workers must be 1 or more, --time 3 or more, and --gpus 0 or more.")
    for_a_cluster = args.partition or args.time != Args.time or args.memory != Args.memory or args.gpus
    if for_a_cluster and not args.slurm:
        raise BenchmarkError("--partition, --time, --memory and --gpus are for a cluster. Add --slurm.")


def executor_for(jobs: list[Job], args: Args) -> Executor:
    if not args.slurm:
        return local.execute(jobs, args.workers)

    parameters = {"time": args.time, "mem": args.memory, "array_parallelism": args.workers or len(jobs)}
    if args.partition:
        parameters["partition"] = args.partition
    if args.gpus:
        parameters["gres"] = f"gpu:{args.gpus}"
    return slurm.execute(jobs, parameters)


@contextmanager
def stopped_by(names: list[str]) -> Iterator[None]:
    """Let these signals act as Ctrl-C does, except one that is ignored, as SIGHUP is under nohup."""
    numbers = [signal.Signals[name] for name in names if hasattr(signal, name)]
    heeded = [number for number in numbers if signal.getsignal(number) != signal.SIG_IGN]
    previous = {number: signal.signal(number, signal.default_int_handler) for number in heeded}
    try:
        yield
    except KeyboardInterrupt:
        with suppress(OSError):  # the terminal may be gone
            print("Stopped every job. The same command resumes them.", file=sys.stderr)
        raise
    finally:
        for number, handler in previous.items():
            signal.signal(number, handler)


def watch(jobs: list[Job], executor: Executor, listener: Listener) -> None:
    """Show the progress over all jobs, and a line for each as it ends."""
    pending = {job.folder: job for job in jobs}
    measured_at = 0.0
    begun = sum(job.progress() % 1 for job in jobs)
    with closing(executor), tqdm(total=len(jobs), initial=begun, bar_format=BAR, smoothing=0, disable=None) as bar:
        for ended in executor:
            for job in ended:
                del pending[job.folder]
                outcome = "finished" if job.succeeded() else "FAILED"
                bar.write(f"[{len(jobs) - len(pending)}/{len(jobs)}] {outcome} {job.folder.name}")
            if ended:
                with bar.external_write_mode():
                    listener(set(pending))
            if not bar.disable and (ended or time.monotonic() - measured_at > SECONDS_BETWEEN_MEASUREMENTS):
                measured_at = time.monotonic()
                bar.n = len(jobs) - sum(1 - job.progress() for job in pending.values())
                bar.set_description_str(f"{len(jobs) - len(pending)}/{len(jobs)} runs")


def train(planned: list[Job], args: Args, listener: Listener = lambda pending: None) -> None:
    """Run the jobs that aren't finished, in their order."""
    check(args)
    if args.dry_run:
        print("\n".join(shlex.join(job.command) for job in planned))
        return
    jobs = [job for job in planned if not (job.succeeded() and job.progress() == 1)]
    print(f"{len(jobs)} runs to train in {args.out}; skipped {len(planned) - len(jobs)} that are finished.")
    for job in jobs:
        job.log.parent.mkdir(parents=True, exist_ok=True)
        job.receipt.unlink(missing_ok=True)
    listener({job.folder for job in jobs})
    if not jobs:
        return
    with stopped_by(["SIGTERM"] if args.slurm else ["SIGTERM", "SIGHUP"]):  # a cluster's jobs outlive the terminal
        watch(jobs, executor_for(jobs, args), listener)
    failures = [f"  {job.folder.name}: see {job.log}" for job in jobs if not job.succeeded()]
    if failures:
        raise BenchmarkError("\n".join([f"{len(failures)} of {len(planned)} runs failed:", *failures]))


def main(args: Args, flags: list[str]) -> None:
    train(plan(args, split_flags(flags)), args)
