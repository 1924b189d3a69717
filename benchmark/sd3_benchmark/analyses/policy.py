"""Rebuild a run's agent by importing the script that trained it."""

import copy
import importlib.util
import itertools
import warnings
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import fields, replace
from functools import cached_property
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
from sd3_extras.checkpoints import load_tensors, load_weights
from sd3_extras.checks import validate
from sd3_extras.claim import as_recorded
from sd3_extras.environment import Tap, find_modules_in_working_folder, randomness_kept, seed_globals, wrappers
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
        problem = f"{options[0]} differs from the script that trained {run.folder}"
        advice = "Name that with --script: the folder has a copy, if you trust it."
        if trained_by and not given:
            raise BenchmarkError(f"{problem}. {advice}")
        warnings.warn(f"{problem}, so the results may be wrong. {advice}", stacklevel=2)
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


def to_state(layers: list[gym.Wrapper], observation: Any) -> Any:
    for layer in reversed(layers):
        if isinstance(layer, gym.ObservationWrapper):
            observation = layer.observation(observation)
    return observation


def to_units(layers: list[gym.Wrapper], action: Any) -> Any:
    for layer in layers:
        if isinstance(layer, gym.ActionWrapper):
            action = layer.action(action)
    return action


class Policy:
    """A trained agent on the CPU. `act` and `value` take an observation as the environment gives it."""

    def __init__(self, run: Run, scripts: Path | Sequence[Path] = (), step: int | None = None) -> None:
        self.run = run
        self.path = choose_script(run, scripts)
        self.script = import_script(self.path)
        self.args = self.recorded_args()
        find_modules_in_working_folder(run.env_id)
        refuse_code_in(run)

        with randomness_kept(), self.make_env(run.seed) as env:
            self.state_size = gym.spaces.flatdim(env.observation_space)
            self.action_size = gym.spaces.flatdim(env.action_space)
        self.closed_env = env  # whose wrappers can still translate
        self.load(step)

    def recorded_args(self) -> Any:
        """The run's settings in their own types. A default stands as it is, since JSON can't hold every value."""
        config = self.run.config | {"cuda": False}
        settings = {}
        for flag in fields(self.script.Args):
            if flag.init and flag.name in config and config[flag.name] != as_recorded(flag.default):
                settings[flag.name] = config[flag.name]
        with self.plain_errors():
            args = self.script.resolve(self.script.Args(**settings))
            validate(args, Script(vars(self.script)))
        return args

    @cached_property
    def wrappers(self) -> list[gym.Wrapper]:
        """Those that the script added, outermost first. They translate between the agent and the environment."""
        own = list(wrappers(self.closed_env))
        spec = self.closed_env.unwrapped.spec
        with randomness_kept():
            if spec:
                with gym.make(spec.id, **self.args.env_kwargs | spec.kwargs) as registered:
                    own = own[: len(own) - len(list(wrappers(registered)))]
            if own and not code.is_released(self.path.read_bytes()) and not self.translate_rightly(own):
                problem = f"A wrapper in the make_env of {self.path} needs more than one observation or action."
                raise BenchmarkError(f"{problem} Step policy.make_env(), and act on it with policy.agent.act.")
        return own

    def translate_rightly(self, own: list[gym.Wrapper]) -> bool:
        """Whether these wrappers, given one observation or action alone, do to it what they would in an episode."""
        with self.make_env(0) as env:
            innermost = list(wrappers(env))[len(own) - 1]
            tap = Tap(innermost.env)
            innermost.env = tap
            env.reset(seed=0)
            for amount in (0.3, -0.6):
                action = np.full(self.action_size, amount, np.float32)
                state, _, terminated, truncated, _ = env.step(action)
                same_state = np.array_equal(state, to_state(own, tap.last_observation))
                if not (same_state and np.array_equal(tap.last_action, to_units(own, action))):
                    return False
                if terminated or truncated:
                    break
        return True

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
        with randomness_kept(), self.plain_errors():
            weights = load_tensors(path)
            seed_globals(self.run.seed)
            self.agent = self.script.Agent(copy.deepcopy(self.args), self.state_size, self.action_size)
        try:
            load_weights(self.agent, weights, Script(vars(self.script)))
        except RuntimeError as error:
            raise BenchmarkError(f"{path} is from another script than {self.path}. See --script.") from error
        self.agent.requires_grad_(False).eval()

    def state(self, observation: Any) -> Tensor:
        state = to_state(self.wrappers, observation)
        if np.shape(state) != (self.state_size,):
            raise ValueError(f"Expected one observation of {self.state_size} numbers, not {np.size(state)}.")
        return torch.from_numpy(state)

    def act(self, observation: Any) -> np.ndarray:
        """The action without noise, in the environment's own units."""
        return to_units(self.wrappers, self.agent.act(self.state(observation)).numpy())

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
