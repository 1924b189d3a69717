"""Rebuild a run's agent by importing the script that trained it."""

import importlib.util
import itertools
import pickle
import sys
import warnings
from collections.abc import Iterator, Sequence
from dataclasses import fields, replace
from pathlib import Path
from typing import Any
from unittest.mock import patch

import gymnasium as gym
import numpy as np
import torch
from torch import Tensor

from sd3_benchmark import BenchmarkError
from sd3_benchmark.results.runs import Run
from sd3_benchmark.scripts import ALGORITHMS, algorithm_of, digest, find_script, import_script


def choose_script(run: Run, given: Path | Sequence[Path]) -> Path:
    """The given script. Given several, for several runs: the one with the run's content or name, or else ours."""
    if isinstance(given, Path):
        options = [find_script(str(given))]
    else:
        scripts = [find_script(str(path)) for path in given]
        options = [script for script in scripts if digest(script.read_bytes()) in run.script_digests]
        options += [script for script in scripts if algorithm_of(script) == run.algorithm]
        options += [find_script(run.algorithm)] if run.algorithm in ALGORITHMS else scripts[: len(scripts) == 1]
    if not options:
        raise BenchmarkError(f"{run.folder} was trained by {run.algorithm}, which isn't ours. Name it with --script.")
    if digest(options[0].read_bytes()) not in run.script_digests:
        warnings.warn(f"{options[0]} differs from the script that trained {run.folder}; see --script.", stacklevel=2)
    return options[0]


def refuse_code_in(run: Run) -> None:
    """An env_id such as MODULE:ID makes gymnasium import MODULE, which must not lead into the run folder."""
    module = "movecar_env" if run.env_id.startswith("MoveCar-") else run.env_id.rpartition(":")[0]
    for name in itertools.accumulate(filter(None, module.split(".")), "{}.{}".format):
        try:
            spec = importlib.util.find_spec(name)
        except ImportError:
            return
        if spec and spec.origin and spec.has_location and run.folder.resolve() in Path(spec.origin).resolve().parents:
            raise BenchmarkError(f"{run.env_id} would run code from {run.folder}. Move the module out if you trust it.")
        if spec is None:
            return


class Policy:
    """A trained agent on the CPU. `act` and `value` take an observation as the environment gives it."""

    def __init__(self, run: Run, scripts: Path | Sequence[Path] = (), step: int | None = None) -> None:
        self.run, self.script = run, import_script(choose_script(run, scripts))
        settings = {flag.name: run.config[flag.name] for flag in fields(self.script.Args) if flag.name in run.config}
        self.args = self.script.resolve(self.script.Args(**settings | {"cuda": False}))
        if ":" in run.env_id and "" not in sys.path:
            sys.path.append("")  # as the scripts do, but before the check
        refuse_code_in(run)

        made, make = list[gym.Env](), gym.make

        def make_and_remember(*arguments: Any, **options: Any) -> gym.Env:
            made.append(make(*arguments, **options))
            return made[-1]

        with patch.object(gym, "make", make_and_remember), self.make_env() as env:
            self.sizes = gym.spaces.flatdim(env.observation_space), gym.spaces.flatdim(env.action_space)
        self.wrappers = []  # the script's own, outermost first: they translate between the agent and the environment
        while env is not made[-1] and isinstance(env, gym.Wrapper):
            self.wrappers.append(env)
            env = env.env
        with torch.random.fork_rng(devices=[]):
            self.agent = self.script.Agent(self.args, *self.sizes).requires_grad_(False)
        self.load(step)

    def make_env(self, **more_kwargs: Any) -> gym.Env:
        """A new environment, as the agent sees it."""
        try:
            return self.script.make_env(replace(self.args, env_kwargs=self.args.env_kwargs | more_kwargs))
        except self.script.RunError as error:
            raise BenchmarkError(str(error)) from error

    def load(self, step: int | None) -> None:
        """Take the weights of a snapshot, or the latest ones."""
        path = self.run.folder / "model.pt" if step is None else self.run.folder / "snapshots" / f"{step}.pt"
        if not path.exists():
            advice = "Wait for a checkpoint." if step is None else "Train with a --snapshot-frequency that divides it."
            raise BenchmarkError(f"There is no {path}. {advice}")
        try:
            self.agent.load_state_dict(torch.load(path, weights_only=True))
        except (RuntimeError, EOFError, pickle.UnpicklingError) as error:
            raise BenchmarkError(f"{path} is damaged, or from another script than {self.script.SCRIPT}.") from error

    def state(self, observation: Any) -> Tensor:
        for wrapper in reversed(self.wrappers):
            observation = (
                wrapper.observation(observation) if isinstance(wrapper, gym.ObservationWrapper) else observation
            )
        if np.shape(observation) != self.sizes[:1]:
            raise ValueError(f"Expected one observation of {self.sizes[0]} numbers, not {np.size(observation)}.")
        return torch.from_numpy(observation)

    def act(self, observation: Any) -> np.ndarray:
        """The action without noise, in the environment's own units."""
        action = self.agent.act(self.state(observation)).numpy()
        for wrapper in self.wrappers:
            action = wrapper.action(action) if isinstance(wrapper, gym.ActionWrapper) else action
        return action

    def value(self, observation: Any) -> float:
        """The critic's estimate for that action."""
        return self.agent.value(self.state(observation)).item()

    def play(self, env: gym.Env, seed: int | None, explore: bool = False) -> Iterator[tuple[Tensor, Any]]:
        """The script's `play`: one episode's transitions, the last with its return and length."""

        def act(state: np.ndarray) -> np.ndarray:
            return self.agent.act(torch.from_numpy(state), explore).numpy()

        try:
            yield from self.script.play(env, act, seed, itertools.count(1))
        except self.script.RunError as error:
            raise BenchmarkError(f"{self.run.folder}: {error}") from error

    def explore(self, seed: int) -> tuple[Tensor, Tensor]:
        """The states and actions of one episode with exploration noise, on a new environment."""
        with self.make_env() as env:
            rows = torch.stack([row for row, _ in self.play(env, seed, explore=True)])
        return rows[:, : self.sizes[0]], rows[:, self.sizes[0] : sum(self.sizes)]
