"""Rebuild a run's agent by importing the script that trained it."""

import importlib.util
import itertools
import sys
import warnings
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import fields, replace
from pathlib import Path
from typing import Any, NamedTuple

import gymnasium as gym
import numpy as np
import torch
from torch import Tensor

from sd3_benchmark import BenchmarkError
from sd3_benchmark.results.runs import Run
from sd3_benchmark.scripts import ALGORITHMS, algorithm_of, find_script, import_script
from sd3_extras import Refusal, code, folder
from sd3_extras.checkpoints import load_attributes, load_tensors
from sd3_extras.environment import randomness_kept, seed_globals, wrappers
from sd3_extras.script import Script


class Step(NamedTuple):
    state: np.ndarray  # before the action
    action: np.ndarray
    total: float  # the episode's return so far
    length: int


def choose_script(run: Run, given: Path | Sequence[Path]) -> Path:
    """The given script. Given several, for several runs: the one with the run's code or name, or else ours."""
    trained_by = folder.trained_by(run.folder, run.algorithm)
    if isinstance(given, Path):
        options = [find_script(str(given))]
    else:
        scripts = [find_script(str(path)) for path in given]
        options = [script for script in scripts if code.identity(script.read_bytes()) in trained_by]
        options += [script for script in scripts if algorithm_of(script) == run.algorithm]
        if run.algorithm in ALGORITHMS:
            options.append(find_script(run.algorithm))
        elif len(scripts) == 1:
            options += scripts
    if not options:
        raise BenchmarkError(f"{run.folder} was trained by {run.algorithm}, which isn't ours. Name it with --script.")
    if code.identity(options[0].read_bytes()) not in trained_by:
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
        if spec is None:
            return
        if spec.origin and spec.has_location and run.folder.resolve() in Path(spec.origin).resolve().parents:
            raise BenchmarkError(f"{run.env_id} would run code from {run.folder}. Move the module out if you trust it.")


class Policy:
    """A trained agent on the CPU. `act` and `value` take an observation as the environment gives it."""

    def __init__(self, run: Run, scripts: Path | Sequence[Path] = (), step: int | None = None) -> None:
        self.run = run
        self.path = choose_script(run, scripts)
        self.script = import_script(self.path)
        settings = {flag.name: run.config[flag.name] for flag in fields(self.script.Args) if flag.name in run.config}
        self.args = self.script.resolve(self.script.Args(**settings | {"cuda": False}))
        if ":" in run.env_id and "" not in sys.path:
            sys.path.append("")  # as in training, but before the check
        refuse_code_in(run)

        with randomness_kept(), torch.random.fork_rng(devices=[]):
            with self.make_env() as env:
                self.state_size = gym.spaces.flatdim(env.observation_space)
                action_size = gym.spaces.flatdim(env.action_space)
            self.wrappers = self.own_wrappers(env)
            self.agent = self.script.Agent(self.args, self.state_size, action_size)
        self.load(step)

    def own_wrappers(self, env: gym.Env) -> list[gym.Wrapper]:
        """Those that the script added, outermost first. They translate between the agent and the environment."""
        layers = list(wrappers(env))
        spec = env.unwrapped.spec
        if spec is None:
            return layers
        with gym.make(spec.id, **self.args.env_kwargs) as registered:
            given = list(wrappers(registered))
        return layers[: len(layers) - len(given)]

    @contextmanager
    def plain_errors(self) -> Iterator[None]:
        try:
            yield
        except (Refusal, self.script.RunError, gym.error.Error) as error:
            raise BenchmarkError(f"{self.run.folder}: {error}") from error

    def make_env(self, seed: int | None = None, **more_kwargs: Any) -> gym.Env:
        """A new environment, as the agent sees it. `seed` is for the global generators, which it may draw from."""
        if seed is not None:
            seed_globals(seed)
        with self.plain_errors():
            try:
                return self.script.make_env(replace(self.args, env_kwargs=self.args.env_kwargs | more_kwargs))
            except ImportError as error:
                raise BenchmarkError(f"Can't make {self.run.env_id}: {error}") from error

    def load(self, step: int | None) -> None:
        """Take the weights of a snapshot, or the latest ones."""
        path = self.run.folder / "model.pt" if step is None else self.run.folder / "snapshots" / f"{step}.pt"
        if not path.exists():
            advice = "Wait for a checkpoint." if step is None else "Train with a --snapshot-frequency that divides it."
            raise BenchmarkError(f"There is no {path}. {advice}")
        checkpoint = self.run.folder / "checkpoint.pt"
        with self.plain_errors():
            weights = load_tensors(path)
            if step is None and checkpoint.exists() and not code.is_released(self.path.read_bytes()):
                load_attributes(self.agent, load_tensors(checkpoint), Script(vars(self.script)))  # acting may use them
        try:
            self.agent.load_state_dict(weights)
        except RuntimeError as error:
            raise BenchmarkError(f"{path} is from another script than {self.path}. See --script.") from error
        self.agent.requires_grad_(False).eval()

    def state(self, observation: Any) -> Tensor:
        for wrapper in reversed(self.wrappers):
            if isinstance(wrapper, gym.ObservationWrapper):
                observation = wrapper.observation(observation)
        if np.shape(observation) != (self.state_size,):
            raise ValueError(f"Expected one observation of {self.state_size} numbers, not {np.size(observation)}.")
        return torch.from_numpy(observation)

    def act(self, observation: Any) -> np.ndarray:
        """The action without noise, in the environment's own units."""
        action = self.agent.act(self.state(observation)).numpy()
        for wrapper in self.wrappers:
            if isinstance(wrapper, gym.ActionWrapper):
                action = wrapper.action(action)
        return action

    def value(self, observation: Any) -> float:
        """The critic's estimate for that action."""
        return self.agent.value(self.state(observation)).item()

    def play(self, env: gym.Env, seed: int | None, explore: bool = False) -> Iterator[Step]:
        """One episode, on an environment from `make_env`."""
        with self.plain_errors():
            state, _ = env.reset(seed=seed)
            total = 0.0
            for length in itertools.count(1):
                action = self.agent.act(torch.from_numpy(state), explore).numpy()
                next_state, reward, terminated, truncated, info = env.step(action)
                total += np.asarray(reward, float).item()
                yield Step(state, action, info.get("return", total), length)  # a wrapper may have changed the rewards
                if terminated or truncated:
                    return
                state = next_state

    def explore(self, seed: int) -> list[Step]:
        """One episode with exploration noise, on a new environment."""
        with self.make_env(seed) as env:
            steps = list(self.play(env, seed, explore=True))
        return steps
