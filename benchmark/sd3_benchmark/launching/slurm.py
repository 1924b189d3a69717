"""Run jobs as one SLURM array."""

import getpass
import signal
import subprocess
import time
from dataclasses import dataclass
from typing import Any

import submitit
from submitit.helpers import DelayedSubmission

from sd3_benchmark import BenchmarkError
from sd3_benchmark.launching.job import Executor, Job


@dataclass
class Worker:
    """What submitit calls inside an allocation."""

    job: Job

    def __call__(self) -> None:
        # A pre-emption starts with SIGTERM, and a job that ended at that point might not be requeued.
        signal.signal(signal.SIGTERM, signal.SIG_IGN)
        process = self.job.start({})
        try:
            self.job.finish(process.wait())
        finally:
            process.kill()  # submitit exits from its signal handler after it has asked for the requeue
        if process.returncode:
            raise BenchmarkError(f"The run failed: see {self.job.log}")

    def checkpoint(self) -> DelayedSubmission:
        """What to requeue when time runs out: the same command, which resumes."""
        return DelayedSubmission(self)


def submit(jobs: list[Job], parameters: dict[str, Any]) -> dict[str, Job]:
    """The jobs by SLURM's ids for them."""
    try:
        executor = submitit.SlurmExecutor(jobs[0].log.parent / "slurm", max_num_timeout=1000)
        executor.update_parameters(
            job_name="sd3-benchmark",
            cpus_per_task=max(job.threads for job in jobs),
            additional_parameters={"requeue": True},  # some clusters forbid it unless asked
            **parameters,
        )
        handles = executor.submit_array([Worker(job) for job in jobs])
    except RuntimeError as error:
        raise BenchmarkError(f"SLURM didn't take the jobs: {error}") from error
    return {handle.job_id: job for handle, job in zip(handles, jobs, strict=True)}


def execute(jobs: list[Job], parameters: dict[str, Any]) -> Executor:
    queued = submit(jobs, parameters)
    array_id = next(iter(queued)).partition("_")[0]
    query = ["squeue", "--all", "--noheader", "--array", "--format=%i", f"--user={getpass.getuser()}"]
    start = time.monotonic()
    try:
        print(f"Submitted as SLURM job {array_id}.")
        while queued:
            time.sleep(min(60, 1 + (time.monotonic() - start) / 20))
            answer = subprocess.run(query, capture_output=True, text=True)
            if answer.returncode == 0:  # a busy controller says nothing
                gone = sorted(queued.keys() - answer.stdout.split())
                yield [queued.pop(job_id) for job_id in gone]
    finally:
        if queued:
            subprocess.run(["scancel", *queued])
