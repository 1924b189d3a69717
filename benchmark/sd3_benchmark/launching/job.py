"""A job: the command that trains one run, with its log and its receipt."""

import os
import shlex
import subprocess
import sys
from collections.abc import Generator
from dataclasses import dataclass
from pathlib import Path

from sd3_benchmark import BenchmarkError
from sd3_benchmark.launching.flags import Flag, whole_number
from sd3_benchmark.results.runs import Run

ONE_THREAD = dict.fromkeys(("OMP_NUM_THREADS", "MKL_NUM_THREADS", "OPENBLAS_NUM_THREADS"), "1")


@dataclass
class Job:
    script: Path
    env_id: str
    seed: int
    folder: Path
    flags: list[Flag]

    @property
    def arguments(self) -> list[str]:
        place = ["--env-id", self.env_id, "--seed", str(self.seed), "--run-dir", str(self.folder)]
        return place + [word for flag in self.flags for word in flag.words]

    @property
    def threads(self) -> int:
        return max(1, whole_number(self.flags, "threads", default=1))

    @property
    def command(self) -> list[str]:
        return [sys.executable, str(self.script), *self.arguments]

    @property
    def log(self) -> Path:
        return self.folder.parent / "logs" / f"{self.folder.name}.log"

    @property
    def receipt(self) -> Path:
        """Holds the command that last ended well here. Any other one must ask the script whether the run fits it."""
        return self.log.with_suffix(".done")

    def succeeded(self) -> bool:
        """Where Python and the script lie doesn't matter, so that a new installation repeats nothing."""
        return self.receipt.exists() and self.receipt.read_bytes().endswith(os.fsencode(shlex.join(self.arguments)))

    def progress(self) -> float:
        """The share of the steps that is evaluated, which is 1 only for a finished and sound run."""
        try:
            run = Run(self.folder)
            share = run.last_step / run.total_timesteps
        except BenchmarkError:
            return 0.0
        return 1.0 if run.finished else min(share, 0.99)

    def start(self, environment: dict[str, str]) -> subprocess.Popen:
        with self.log.open("ab") as log:
            log.write(os.fsencode(f"$ {shlex.join(self.command)}\n"))
            log.flush()
            environment = os.environ | ONE_THREAD | environment
            return subprocess.Popen(self.command, stdin=subprocess.DEVNULL, stdout=log, stderr=log, env=environment)

    def finish(self, exit_code: int) -> None:
        if exit_code == 0:
            self.receipt.write_bytes(os.fsencode(shlex.join(self.command)))


# An executor yields the jobs that have ended since it last yielded. Closing it stops all the others.
Executor = Generator[list[Job]]
