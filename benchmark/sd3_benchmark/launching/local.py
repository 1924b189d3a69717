"""Run jobs on this machine."""

import os
import subprocess
import time
from typing import NamedTuple

import psutil
lazy import torch

from sd3_benchmark.launching.job import Executor, Job

JOBS_PER_GPU = 4


class Started(NamedTuple):
    job: Job
    process: subprocess.Popen


def visible_gpus() -> list[str]:
    count = torch.cuda.device_count()
    every_gpu = ",".join(map(str, range(count)))
    return os.environ.get("CUDA_VISIBLE_DEVICES", every_gpu).split(",")[:count]


def fitting_workers(jobs: list[Job], gpus: list[str]) -> int:
    process = psutil.Process()
    cores = len(process.cpu_affinity()) if hasattr(process, "cpu_affinity") else psutil.cpu_count()
    workers = max(1, cores // max(job.threads for job in jobs))
    return min(workers, JOBS_PER_GPU * len(gpus)) if gpus else workers


def execute(jobs: list[Job], workers: int | None) -> Executor:
    gpus = visible_gpus()
    slots = range(workers or fitting_workers(jobs, gpus))
    waiting = list(jobs)
    running: dict[int, Started] = {}
    try:
        while waiting or running:
            for slot in slots:
                if waiting and slot not in running:
                    job = waiting.pop(0)
                    environment = {"CUDA_VISIBLE_DEVICES": gpus[slot % len(gpus)]} if gpus else {}
                    running[slot] = Started(job, job.start(environment))
            time.sleep(0.2)
            ended = [running.pop(slot) for slot in list(running) if running[slot].process.poll() is not None]
            for started in ended:
                started.job.finish(started.process.returncode)
            yield [started.job for started in ended]
    finally:
        for started in running.values():
            started.process.kill()  # a run is made to survive that
        for started in running.values():
            started.process.wait()
