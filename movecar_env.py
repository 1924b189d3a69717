"""MoveCar: the one-dimensional task on which Pan, Cai and Huang (NeurIPS 2020) study the softmax operator.

A car starts at 8 on the track [0, 10] and moves by up to 1 a step. It earns 1 a step in [8.5, 9.5], close by, and 2 in
[0.5, 1.5], far away. Over the 100 steps of an episode the best return is 188, and staying on the right earns 100.
The paper's appendix doesn't define the task; these rules are those of github.com/Yonsei-DILLab/OptiQ.

Importing this module registers `MoveCar-v0`.
"""

from typing import Any

import gymnasium as gym
import numpy as np
from numpy.typing import ArrayLike

START, LENGTH = 8.0, 10.0


def move(position: ArrayLike, action: ArrayLike) -> np.ndarray:
    return np.clip(position + np.clip(action, -1, 1), 0, LENGTH)


def reward_at(position: np.ndarray) -> np.ndarray:
    return 2.0 * ((position >= 0.5) & (position <= 1.5)) + 1.0 * ((position >= 8.5) & (position <= 9.5))


class MoveCar(gym.Env):
    metadata = {"render_modes": ["rgb_array"], "render_fps": 10}

    def __init__(self, render_mode: str | None = None) -> None:
        self.observation_space = gym.spaces.Box(0, LENGTH, (1,))
        self.action_space = gym.spaces.Box(-1, 1, (1,))
        self.render_mode = render_mode
        self.position = np.array([START])

    def reset(self, *, seed: int | None = None, options: dict[str, Any] | None = None) -> tuple[np.ndarray, dict]:
        super().reset(seed=seed)
        self.position = np.array([START])
        return self.position.astype(np.float32), {}

    def step(self, action: np.ndarray) -> tuple[np.ndarray, float, bool, bool, dict]:
        self.position = move(self.position, action)
        return self.position.astype(np.float32), reward_at(self.position).item(), False, False, {}

    def render(self) -> Any:
        """The car above a track that is grey, or blue where it pays 1, or orange where it pays 2."""
        if self.render_mode is None:
            return None
        x = np.linspace(-0.5, LENGTH + 0.5, 640)
        palette = np.array([(200, 200, 200), (86, 180, 233), (230, 159, 0)])
        track, distance = (x >= 0) & (x <= LENGTH), abs(x - self.position)
        picture = np.full((128, len(x), 3), 255, np.uint8)
        picture[84:104, track] = palette[reward_at(x[track]).astype(int)]
        picture[44:58, distance < 0.2] = picture[58:76, distance < 0.4] = (0, 90, 140)  # cabin and body
        picture[74:84, abs(distance - 0.24) < 0.09] = 30  # wheels
        return picture


gym.register("MoveCar-v0", entry_point="movecar_env:MoveCar", max_episode_steps=100)
