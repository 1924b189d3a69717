"""The paper's own MuJoCo tasks: the authors' untrained returns, the rules by hand, and the rest of the project."""

import csv
import ctypes.util
import hashlib
import importlib
import pickle
import struct
import sys
from pathlib import Path
from unittest.mock import patch

import gymnasium as gym
import numpy as np
import pytest
import torch

import sd3_continuous
from helpers import assert_same_run, benchmark, execute, train
from sd3_benchmark import load_policy

# SD3's evaluation at step 0, for seeds 0 to 4, from the results that Ling Pan, Qingpeng Cai and Longbo Huang published
# with "Softmax Deep Double Deterministic Policy Gradients" (NeurIPS 2020), at github.com/ling-pan/SD3.
AUTHORS_RETURNS = {
    "HalfCheetah": [-0.3716, -5.0285, -1.4378, 5.7933, -1.3660],
    "Hopper": [22.5423, 41.6531, 25.9504, 19.8472, 18.6819],
    "Swimmer": [-18.4779, -18.9305, 25.3837, -13.3995, 21.5916],
    "Walker2d": [9.0511, 8.2244, 280.5181, -0.0270, 4.6496],
    "Ant": [995.6493, 993.2069, 986.7567, 985.7171, 995.1437],
    "Humanoid": [319.8353, 96.3345, 108.9695, 107.9933, 192.7279],
}
TOLERANCE = 0.002
# Rounding alone moves these seeds' returns by more than that: see docs/paper-tasks.md.
WIDER_TOLERANCES = {"Walker2d": {2: 2}, "Ant": {0: 1, 1: 4, 2: 4, 4: 4}, "Humanoid": {0: 15, 4: 0.02}}
QUICK_SEEDS = {
    "HalfCheetah": [1],
    "Hopper": [0, 1],
    "Swimmer": [1],
    "Walker2d": [0, 1],
    "Ant": [3],
    "Humanoid": [1, 2, 4],
}


@pytest.fixture(autouse=True)
def restore_registry():
    """Importing paper_envs changes what `Hopper-v2` means, and other tests expect it to be refused."""
    with patch.dict(gym.registry):
        yield
    sys.modules.pop("paper_envs", None)


@pytest.fixture(params=AUTHORS_RETURNS)
def task(request):
    return request.param


def make(task, **kwargs):
    return gym.make(f"paper_envs:{task}-v2", **kwargs)


def generator_of_gym_015(seed):
    """What `env.seed(seed)` gave in gym 0.15: a Mersenne Twister, seeded from the start of a hash."""
    digest = hashlib.sha512(str(seed).encode()).digest()
    return np.random.RandomState(struct.unpack("<2I", digest[:8]))


@torch.no_grad()
def untrained_return(task, seed):
    """The mean of ten episodes, as the authors evaluated."""
    env = make(task)
    env.np_random = generator_of_gym_015(seed + 100)
    state_size = env.observation_space.shape[0]
    action_size = env.action_space.shape[0]
    bound = float(env.action_space.high[0])

    args = sd3_continuous.resolve(sd3_continuous.Args(env_id=f"paper_envs:{task}-v2", cuda=False))
    torch.manual_seed(seed)
    agent = sd3_continuous.Agent(args, state_size, action_size)
    for layer in agent.modules():  # the authors' critics see actions in the environment's units
        if isinstance(layer, torch.nn.Linear) and layer.in_features == state_size + action_size:
            layer.weight[:, state_size:] *= bound

    total = 0.0
    for _ in range(10):
        state, _ = env.reset()
        done = False
        while not done:
            action = agent.act(torch.tensor(state, dtype=torch.float32)).numpy()
            state, reward, terminated, truncated, _ = env.step(bound * action)
            total += float(reward)
            done = terminated or truncated
    return total / 10


@pytest.mark.parametrize(
    ("task", "seed"),
    [
        pytest.param(task, seed, marks=() if seed in QUICK_SEEDS[task] else pytest.mark.slow)
        for task in AUTHORS_RETURNS
        for seed in range(5)
    ],
)
def test_an_untrained_agent_earns_the_authors_return(task, seed):
    miss = untrained_return(task, seed) - AUTHORS_RETURNS[task][seed]
    print(f"{task}, seed {seed}: ours minus the authors' is {miss:+.4f}")
    assert abs(miss) < WIDER_TOLERANCES.get(task, {}).get(seed, TOLERANCE)


def test_masses():
    """Hopper's four cylinders, at the density of water: each has a capsule's radius, and its length plus one radius."""
    volume = np.pi * (0.05**2 * 0.45 + 0.05**2 * 0.5 + 0.04**2 * 0.54 + 0.06**2 * 0.45)
    assert make("Hopper").unwrapped.model.body_mass.sum() == pytest.approx(1000 * volume)
    assert make("HalfCheetah").unwrapped.model.body_mass.sum() == pytest.approx(14)


def test_ant_observes_contact_forces_and_pays_for_them():
    env = make("Ant")
    env.reset(seed=0)
    for _ in range(20):
        state, reward, _, _, info = env.step(np.full(8, 0.5))
    forces = state[27:]
    assert forces.shape == (84,)
    assert abs(forces).max() == 1
    assert reward == pytest.approx(info["x_velocity"] + 1 - 0.5 * 8 * 0.5**2 - 5e-4 * np.square(forces).sum())


@pytest.mark.parametrize(("speed", "capped"), [(0, False), (30, True)])
def test_humanoid_pays_at_most_10_for_an_impact(speed, capped):
    env = make("Humanoid").unwrapped
    falling = np.zeros(23)
    falling[2] = -speed
    env.set_state(env.init_qpos, falling)
    cost = 0
    while cost == 0:
        state, reward, _, _, info = env.step(np.zeros(17))
        cost = 5e-7 * np.square(state[-84:]).sum()
    assert (cost > 10) == capped
    assert reward == pytest.approx(1.25 * info["x_velocity"] + 5 - min(cost, 10))


def trajectory(env, seed):
    """The first state, and then each state and reward under random actions, end to end."""
    numbers = list(env.reset(seed=seed)[0])
    env.action_space.seed(seed)
    for _ in range(30):
        state, reward, *_ = env.step(env.action_space.sample())
        numbers += [*state, reward]
    return numbers


def test_a_seed_repeats_an_episode_on_a_used_environment_and_on_one_made_again(task):
    env = make(task)
    expected = trajectory(env, seed=0)
    assert trajectory(env, seed=1) != expected
    assert trajectory(env, seed=0) == expected
    assert trajectory(gym.make(env.unwrapped.spec.id), seed=0) == expected
    assert trajectory(pickle.loads(pickle.dumps(env.unwrapped)), seed=0) == expected


def test_the_renderer_has_the_simulated_model():
    env = make("Hopper", width=900, height=700).unwrapped
    assert env.mujoco_renderer.model is env.model
    assert env.mujoco_renderer.data is env.data
    assert env.model.vis.global_.offwidth == 900
    assert env.model.vis.global_.offheight == 700


def test_an_older_mujoco_is_refused():
    with patch("mujoco.mj_version", return_value=340), pytest.raises(gym.error.DependencyNotInstalled, match="3.5"):
        importlib.import_module("paper_envs")


def test_presets():
    def resolved(task):
        return sd3_continuous.resolve(sd3_continuous.Args(env_id=f"paper_envs:{task}-v2"))

    assert resolved("Swimmer").beta == 500
    assert resolved("Humanoid").batch_size == 256


@pytest.mark.parametrize("task", ["Hopper", "Humanoid"])
def test_a_resumed_run_ends_as_a_straight_one(task):
    settings = {"env_id": f"paper_envs:{task}-v2", "env_kwargs": {"max_episode_steps": 5}, "eval_frequency": 30}
    train("sd3", "straight", **settings)
    train("sd3", "resumed", total_timesteps=30, **settings)
    train("sd3", "resumed", **settings)
    assert_same_run("straight", "resumed")


def test_bias_and_load_policy_use_a_runs_env_kwargs():
    env_kwargs = {"exclude_current_positions_from_observation": False}
    train("sd3", env_id="paper_envs:Hopper-v2", env_kwargs=env_kwargs, snapshot_frequency=60)
    env = make("Hopper", **env_kwargs)
    state, _ = env.reset(seed=0)
    assert state.shape == (12,)
    assert env.action_space.contains(load_policy("run").act(state))

    benchmark("bias", "run", "--states", 2, "--episodes", 1)
    (row,) = csv.DictReader(Path("figures/bias.csv").read_text().splitlines())
    assert 0 < float(row["true_value"]) < 100  # about 1 a step, until it falls


DRAW = """
import gymnasium as gym
import numpy as np

for task in ("HalfCheetah", "Hopper", "Swimmer", "Walker2d", "Ant", "Humanoid"):
    with gym.make(f"paper_envs:{task}-v2", render_mode="rgb_array", camera_name="track").unwrapped as env:
        env.reset(seed=0)
        start = env.render().copy()
        for _ in range(10):
            env.step(env.action_space.high)
        env.set_state(env.data.qpos.copy(), env.data.qvel.copy())
        end = env.render().copy()
    with gym.make(f"{task}-v4", render_mode="rgb_array", camera_name="track").unwrapped as twin:
        twin.set_state(env.data.qpos, env.data.qvel)
        np.savez(task, start=start, end=end, twin=twin.render())
"""


@pytest.mark.slow
@pytest.mark.skipif(not ctypes.util.find_library("EGL_mesa"), reason="needs Mesa's EGL")
def test_a_picture_follows_the_robot_and_looks_like_v4():
    output, code = execute([sys.executable, "-c", DRAW], MUJOCO_GL="egl")
    assert code == 0, output
    for task in AUTHORS_RETURNS:
        pictures = {name: picture.astype(float) for name, picture in np.load(f"{task}.npz").items()}
        movement = abs(pictures["end"] - pictures["start"]).mean()
        difference = abs(pictures["end"] - pictures["twin"]).mean()
        assert difference < movement / 3, task
