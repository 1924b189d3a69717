"""A training job, and the two ways to run many: on this machine, or on SLURM."""

import getpass
import os
import shlex
import signal
import subprocess
import time
from collections.abc import Generator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from sd3_benchmark import BenchmarkError
from sd3_benchmark.results.runs import Run

ONE_THREAD = dict.fromkeys(("OMP_NUM_THREADS", "MKL_NUM_THREADS", "OPENBLAS_NUM_THREADS"), "1")


@dataclass
class Job:
    command: list[str]
    folder: Path

    @property
    def log(self) -> Path:
        return self.folder.parent / "logs" / f"{self.folder.name}.log"

    @property
    def receipt(self) -> Path:
        """Holds the command that last ended well here. Any other one must ask the script whether the run fits it."""
        return self.log.with_suffix(".done")

    def progress(self) -> float:
        try:
            run = Run(self.folder)
            return run.last_step / run.total_timesteps
        except BenchmarkError:
            return 0.0

    def succeeded(self) -> bool:
        return self.receipt.exists() and self.receipt.read_bytes() == os.fsencode(shlex.join(self.command))

    def start(self, environment: dict[str, str]) -> subprocess.Popen:
        with self.log.open("ab") as log:
            log.write(os.fsencode(f"$ {shlex.join(self.command)}\n"))
            log.flush()
            environment = os.environ | ONE_THREAD | environment
            return subprocess.Popen(self.command, stdin=subprocess.DEVNULL, stdout=log, stderr=log, env=environment)

    def finish(self, exit_code: int) -> None:
        if exit_code == 0:
            self.receipt.write_bytes(os.fsencode(shlex.join(self.command)))

    def __call__(self) -> None:
        """Run inside a SLURM allocation."""
        # A pre-emption starts with SIGTERM, and a job that ended at that point might not be requeued.
        signal.signal(signal.SIGTERM, signal.SIG_IGN)
        process = self.start({})
        try:
            self.finish(exit_code := process.wait())
        finally:
            process.kill()  # submitit exits from its signal handler after it has asked for the requeue
        if exit_code:
            raise BenchmarkError(f"The run failed: see {self.log}")

    def checkpoint(self) -> Any:
        """Tell submitit what to requeue when time runs out: the same command, which resumes."""
        from submitit.helpers import DelayedSubmission

        return DelayedSubmission(self)


# An executor yields the jobs that have ended since it last yielded. Closing it stops all the others.
Executor = Generator[list[Job], None, None]


def visible_gpus() -> list[str]:
    import torch

    count = torch.cuda.device_count()
    return os.environ.get("CUDA_VISIBLE_DEVICES", ",".join(map(str, range(count)))).split(",")[:count]


def run_locally(jobs: list[Job], workers: int, gpus: list[str]) -> Executor:
    waiting = jobs[::-1]
    running: dict[int, tuple[Job, subprocess.Popen]] = {}
    try:
        while waiting or running:
            for slot in range(workers):
                if waiting and slot not in running:
                    job = waiting.pop()
                    running[slot] = job, job.start({"CUDA_VISIBLE_DEVICES": gpus[slot % len(gpus)]} if gpus else {})
            time.sleep(0.2)
            ended = [running.pop(slot) for slot in list(running) if running[slot][1].poll() is not None]
            for job, process in ended:
                job.finish(process.returncode)
            yield [job for job, _ in ended]
    finally:
        for _, process in running.values():
            process.kill()  # a run is made to survive that
        for _, process in running.values():
            process.wait()


def run_on_slurm(jobs: list[Job], **parameters: Any) -> Executor:
    import submitit

    try:
        executor = submitit.SlurmExecutor(jobs[0].log.parent / "slurm", max_num_timeout=1000)
        executor.update_parameters(job_name="sd3-benchmark", **parameters)
        queued = {handle.job_id: job for handle, job in zip(executor.submit_array(jobs), jobs, strict=True)}
    except RuntimeError as error:
        raise BenchmarkError(f"SLURM didn't take the jobs: {error}") from error
    print(f"Submitted as SLURM job {next(iter(queued)).split('_')[0]}.", flush=True)
    query = ["squeue", "--noheader", "--array", "--format=%i", f"--user={getpass.getuser()}"]
    start = time.monotonic()
    try:
        while queued:
            time.sleep(min(60, 1 + (time.monotonic() - start) / 20))
            answer = subprocess.run(query, capture_output=True, text=True)
            gone = (
                set() if answer.returncode else queued.keys() - answer.stdout.split()
            )  # a busy controller says nothing
            yield [queued.pop(job_id) for job_id in sorted(gone)]
    finally:
        if queued:
            subprocess.run(["scancel", *queued])
