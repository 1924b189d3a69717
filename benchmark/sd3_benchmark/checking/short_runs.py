"""Choose the flags of a short run, and start, kill and wait for such runs."""

import json
import subprocess
import sys
import time
import warnings
from contextlib import ExitStack
from dataclasses import dataclass, fields, replace
from pathlib import Path
from types import ModuleType
from typing import Any

import tyro

from sd3_extras import folder
from sd3_extras.checks import flag
from sd3_extras.environment import find_modules_in_working_folder

# An episode's length is a prime, so that no counter's period is likely to end where a checkpoint falls.
EPISODE_STEPS = 47
SMALL = {"learning_starts": 100, "batch_size": 32, "buffer_size": 1024, "eval_episodes": 2}
WIDTH = 64
UPDATES = 450
SNAPSHOTS = 50


def with_short_episodes(script: ModuleType, settings: Any) -> dict[str, Any]:
    """The settings' env_kwargs with a time limit, unless they or the script's `make_env` have one of their own."""
    env_kwargs = {"max_episode_steps": EPISODE_STEPS} | settings.env_kwargs
    find_modules_in_working_folder(settings.env_id)
    try:
        script.make_env(replace(settings, env_kwargs=env_kwargs)).close()
    except Exception as error:  # a run reports any other
        if isinstance(error, TypeError) and "keyword argument 'max_episode_steps'" in str(error):
            return settings.env_kwargs
    return env_kwargs


@dataclass
class Plan:
    """A script, and the flags that make a run of it short."""

    script: ModuleType
    flags: list[str]

    @classmethod
    def shortened(cls, script: ModuleType, users_flags: list[str]) -> Plan:
        """Of a flag that is given twice the later counts, so the user's replace the small sizes."""
        asked = cls(script, users_flags).settings()
        plan = cls(script, [])
        depth = len(getattr(asked, "hidden_sizes", ()))
        small = plan.words(**SMALL, hidden_sizes=[WIDTH] * depth)
        learning_starts = cls(script, small + users_flags).settings().learning_starts
        plan.flags = small + plan.words(total_timesteps=learning_starts + UPDATES) + users_flags

        steps = plan.settings().total_timesteps
        plan.flags += plan.words(
            env_kwargs=json.dumps(with_short_episodes(script, asked)),
            eval_frequency=max(1, steps // 3),
            snapshot_frequency=max(1, steps // SNAPSHOTS),
            speedups="auto",
        )
        plan.flags += [f"--no-{name}" for name in ("cuda", "track") if plan.has(name)]
        return plan

    def has(self, setting: str) -> bool:
        return any(field.name == setting for field in fields(self.script.Args))

    def words(self, **settings: Any) -> list[str]:
        """As a command line, less those that the script lacks."""
        words = []
        for name, value in settings.items():
            if self.has(name):
                words += [flag(name), *map(str, value if isinstance(value, list) else [value])]
        return words

    def settings(self) -> Any:
        with warnings.catch_warnings(action="ignore"):  # tyro's remarks on annotations, which the runs make themselves
            args = tyro.cli(self.script.Args, args=self.flags, prog=self.script.SCRIPT.name)
        return self.script.resolve(args)


class ShortRun:
    """The script as a program of its own, which ends with the stack at the latest."""

    def __init__(self, plan: Plan, run_dir: Path, stack: ExitStack, **settings: Any) -> None:
        self.run_dir = run_dir
        self.log = run_dir.with_suffix(".log")
        command = [sys.executable, plan.script.SCRIPT, *plan.flags, *plan.words(run_dir=run_dir, **settings)]
        with self.log.open("wb") as log:
            self.process = subprocess.Popen(command, stdin=subprocess.DEVNULL, stdout=log, stderr=log)
        stack.callback(self.kill)

    def kill(self) -> None:
        self.process.kill()
        self.process.wait()

    def kill_after_a_checkpoint(self, step: int) -> bool:
        """Kill it once it has saved beyond this step. Return False if it ends first."""
        while self.process.poll() is None:
            passed = [path for at, path in folder.snapshots(self.run_dir).items() if at >= step]
            checkpoint = self.run_dir / "checkpoint.pt"
            if passed and checkpoint.exists() and checkpoint.stat().st_mtime >= passed[0].stat().st_mtime:
                self.kill()
                return True
            time.sleep(0.01)
        return False

    def succeeds(self) -> bool:
        return self.process.wait() == 0

    def output(self) -> list[str]:
        return self.log.read_text(errors="replace").splitlines()

    def warnings(self) -> list[str]:
        return [line for line in self.output() if line.startswith("Warning: ")]
