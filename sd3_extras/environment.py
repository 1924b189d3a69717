"""Look into an environment's wrappers, and seed the global generators that it may draw from."""

import copy
import random
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import gymnasium as gym
import numpy as np
import torch

BOOKKEEPING = (gym.wrappers.PassiveEnvChecker, gym.wrappers.OrderEnforcing, gym.wrappers.TimeLimit)


def find_modules_in_working_folder(env_id: str) -> None:
    """The MODULE of MODULE:ID may lie there."""
    if ":" in env_id and str(Path.cwd()) not in sys.path:
        sys.path.append(str(Path.cwd()))


def wrappers(env: gym.Env) -> Iterator[gym.Wrapper]:
    """From the outermost inward."""
    while isinstance(env, gym.Wrapper):
        yield env
        env = env.env


def stateful_wrappers(env: gym.Env) -> dict[str, gym.Wrapper]:
    """All but those of `gymnasium.make`, by class, and a second one of a class with a prime."""
    layers: dict[str, gym.Wrapper] = {}
    for layer in wrappers(env):
        name = type(layer).__name__
        while name in layers:
            name += "'"
        if not isinstance(layer, BOOKKEEPING):
            layers[name] = layer
    return layers


class Tap(gym.Wrapper):
    """Notes what last passed through it."""

    def reset(self, **options: Any) -> Any:
        observation, info = self.env.reset(**options)
        self.last_observation = copy.deepcopy(observation)
        return observation, info

    def step(self, action: Any) -> Any:
        self.last_action = copy.deepcopy(action)
        observation, *rest = self.env.step(action)
        self.last_observation = copy.deepcopy(observation)
        return observation, *rest


def seed_globals(seed: int) -> None:
    random.seed(seed)
    np.random.seed(seed % 2**32)
    torch.default_generator.manual_seed(seed)


@contextmanager
def randomness_kept() -> Iterator[None]:
    python_state = random.getstate()
    numpy_state = np.random.get_state()
    with torch.random.fork_rng(devices=[]):
        yield
    random.setstate(python_state)
    np.random.set_state(numpy_state)
