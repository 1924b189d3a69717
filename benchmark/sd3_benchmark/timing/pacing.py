"""Let a training loop go on only for the turns that `sd3-benchmark speed` gives it."""

import time
from multiprocessing.connection import Connection
from typing import Any, NamedTuple

import gymnasium as gym
import numpy as np
import psutil


class Turn(NamedTuple):
    speed: float  # steps per second
    memory: int  # resident bytes, at the turn's end
    device: str


class Pace:
    """After a warm-up, waits for each turn's length from the pipe, and sends back a `Turn`."""

    def __init__(self, pipe: Connection, warm_up: int, device: str) -> None:
        self.pipe = pipe
        self.device = device
        self.steps = -warm_up
        self.seconds = 0.0
        self.start = time.perf_counter()

    def step(self) -> None:
        elapsed = time.perf_counter() - self.start
        if self.steps > 0 and self.steps % 2 == 0 and elapsed >= self.seconds:  # even, for TD3's delay
            self.pipe.send(Turn(self.steps / elapsed, psutil.Process().memory_info().rss, self.device))
            self.seconds = self.pipe.recv()
            self.steps = 0
            self.start = time.perf_counter()
        self.steps += 1


class PacedEnv(gym.Wrapper):
    def __init__(self, env: gym.Env, pace: Pace) -> None:
        super().__init__(env)
        self.pace = pace

    def step(self, action: np.ndarray) -> Any:
        self.pace.step()
        return self.env.step(action)


def pace_buffer(buffer_class: Any, pace: Pace) -> None:
    """A script makes several environments, but adds to its buffer once in each training step."""
    add = buffer_class.add

    def paced_add(*arguments: Any, **options: Any) -> Any:
        pace.step()
        return add(*arguments, **options)

    buffer_class.add = paced_add
