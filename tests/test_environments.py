"""Environments that work, and environments that are refused."""

import warnings
from pathlib import Path

import gymnasium as gym
import numpy as np
import pytest
import torch
from gymnasium.utils.env_checker import check_env

import movecar_env
from helpers import ROOT, SCRIPTS, TINY, command, execute, flags, load, make_agent, run_main, train
from sd3_benchmark import load_policy
from sd3_benchmark.launching.experiments import EIGHT_ENVS
from toy_envs import SPACES, Toy

EVERY_ENV = [*EIGHT_ENVS, *(env.replace("-v4", "-v5") for env in EIGHT_ENVS if "-v4" in env), "MoveCar-v0"]


@pytest.mark.parametrize("env_id", EVERY_ENV)
def test_the_papers_environments_train(name, env_id):
    train(name, env_id=env_id, env_kwargs={"max_episode_steps": 10}, total_timesteps=26)
    checkpoint = load("run/checkpoint.pt")
    assert len(checkpoint["rows"]) == 26 and checkpoint["optimizers"][1][0]["step"] == 6


@pytest.mark.parametrize("env_id", ["HalfCheetah-v4", "HalfCheetah-v5"])
def test_the_cheetah_weighs_14(env_id):
    assert gym.make(env_id).unwrapped.model.body_mass.sum() == pytest.approx(14)


def movecar_return(goal):
    env, total, done = gym.make("MoveCar-v0"), 0, False
    position, _ = env.reset()
    while not done:
        position, reward, terminated, done, _ = env.step(np.clip(goal - position, -1, 1))
        total += reward
        assert not terminated and 0 <= position <= 10
    return total


def test_movecar():
    assert [movecar_return(goal) for goal in (1, 9, -5, 15)] == [188, 100, 2, 1]
    assert movecar_env.reward_at(np.array([0.49, 0.5, 1.5, 1.51, 8.49, 8.5, 9.5, 9.51])).tolist() == [
        0,
        2,
        2,
        0,
        0,
        1,
        1,
        0,
    ]
    with warnings.catch_warnings(action="error"):
        check_env(gym.make("MoveCar-v0", render_mode="rgb_array").unwrapped)


def test_no_transition_crosses_a_reset_even_in_a_reused_array(name):
    train(name, env_id="toy_envs:Clock-v0", total_timesteps=30)
    state, _, next_state, reward, terminated = load("run/checkpoint.pt")["rows"].T
    assert state.tolist() == [0, 1, 2, 3, 4] * 6 and next_state.tolist() == [1, 2, 3, 4, 5] * 6
    assert reward.eq(1).all() and not terminated.any()


@pytest.mark.parametrize("actions", ["offset", "uneven", "awkward", "matrix", "scalar", "float64"])
def test_every_action_is_within_its_space(name, actions):
    Toy.taken.clear()
    train(
        name,
        env_id="toy_envs:Toy-v0",
        env_kwargs={"actions": actions},
        **{} if name == "sac" else {"exploration_noise": 5},
    )
    assert len(Toy.taken) > 60 and all(map(SPACES[actions].contains, Toy.taken))
    assert SPACES[actions].contains(load_policy("run").act(np.zeros(1)))


def test_noise_scales_with_each_dimension(name):
    Toy.taken.clear()
    train(name, env_id="toy_envs:Toy-v0", env_kwargs={"actions": "uneven"})
    stored = load("run/checkpoint.pt")["rows"][:, 1:3].numpy()
    assert np.array(Toy.taken[-65:-5]) == pytest.approx(stored * [1, 50] + [0, 50], abs=1e-4)
    assert abs(stored).max() <= 1 and stored[:20].min() < -0.8 and stored[:20].max() > 0.8


def test_sac_learns_the_same_whatever_the_actions_units():
    for actions in ("unit", "offset"):
        train("sac", actions, env_id="toy_envs:Toy-v0", env_kwargs={"actions": actions})
    torch.testing.assert_close(load("unit/model.pt"), load("offset/model.pt"), rtol=0, atol=0)
    assert make_agent("sac", action_size=3).target_entropy == -3


@pytest.mark.parametrize("observations", ["dict", "tuple", "discrete", "float64", "integer", "matrix", "scalar"])
def test_observations_are_flattened(name, observations):
    train(name, env_id="toy_envs:Toy-v0", env_kwargs={"observations": observations}, total_timesteps=25)
    space, rows, policy = SPACES[observations], load("run/checkpoint.pt")["rows"], load_policy("run")
    assert rows.dtype == torch.float32 and rows.shape == (25, 2 * gym.spaces.flatdim(space) + 3)
    flat = torch.tensor(gym.spaces.flatten(space, observation := space.sample())).float()
    assert policy.value(observation) == policy.agent.value(flat)


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"env_id": "CartPole-v1"}, "Discrete.*Box of bounded floats"),
        ({"env_kwargs": '{"actions": "unbounded"}'}, "bounded"),
        ({"env_kwargs": '{"actions": "integer"}'}, "floats"),
        ({"env_kwargs": '{"observations": "sequence"}'}, "varying size"),
        ({"env_kwargs": '{"observations": "image"}'}, r"\(8, 8, 3\).*images"),
        ({"env_kwargs": '{"observations": "images"}'}, "size 196608.*--buffer-size"),
        pytest.param({"env_id": "CarRacing-v3"}, r"\(96, 96, 3\)", marks=pytest.mark.box2d),
        ({"buffer_size": 10**13}, "--buffer-size"),
        ({"env_id": "toy_envs:Unlimited-v0"}, "max_episode_steps"),
        ({"env_id": "Hopper-v2"}, "Hopper-v4"),
        ({"env_id": "hopper-v4"}, "Hopper-v4"),
        ({"env_id": "Hoper-v4"}, "Hopper-v4"),
        ({"env_id": "movecar-v0"}, "MoveCar-v0"),
        ({"env_id": "Hopper-v9"}, "Hopper-v4"),
        ({"env_id": "LunarLanderContinuous-v2"}, "LunarLanderContinuous-v3"),
        ({"env_id": "nowhere:Toy-v0"}, "nowhere"),
    ],
)
@pytest.mark.parametrize("name", ["sd3", "sac"])
def test_refusals(name, settings, message):
    with pytest.raises(SystemExit, match=message) as refusal:
        run_main(SCRIPTS[name], *flags(**TINY | {"env_id": "toy_envs:Toy-v0"} | settings))
    assert len(str(refusal.value).splitlines()) <= 2 and not list(Path().iterdir())


def test_without_box2d_the_refusal_gives_the_command_that_the_manual_and_ci_use():
    Path("sitecustomize.py").write_text("import sys; sys.modules['Box2D'] = None")
    output, code = execute(command("td3", "--env-id", "BipedalWalker-v3"), PYTHONPATH=str(Path.cwd()))
    problem, advice = output.splitlines()
    assert code == 1 and "needs Box2D" in problem
    assert advice in (ROOT / "docs/environments.md").read_text() and advice in (ROOT / ".ci/run").read_text()


def test_a_refusal_is_all_that_a_process_prints():
    output, code = execute(command("sd3", "--env-id", "Hopper-v2"))
    assert code == 1 and len(output.splitlines()) <= 2 and "Hopper-v4" in output


@pytest.mark.parametrize("kwargs", [{"max_episode_steps": 7}, {"terminate_after": 7}])
def test_an_environment_without_a_registered_limit_trains_if_its_episodes_end(kwargs):
    assert (
        (train("td3", env_id="toy_envs:Unlimited-v0", env_kwargs=kwargs) / "eval.csv")
        .read_text()
        .endswith("60,0,7.0,7\n")
    )


@pytest.mark.parametrize(
    ("where", "value", "message"),
    [
        ("observation", "nan", "step 43: .* observation"),
        ("observation", "-inf", "step 43: .* observation"),
        ("reset", "nan", "step 41: .* observation"),
        ("reward", "inf", "step 43: .* reward"),
        ("reward", "1e30", "step 4[3-9]: .* loss"),
    ],
)
def test_nan_and_infinity_stop_the_run_and_spare_the_checkpoint(name, where, value, message):
    with pytest.raises(SCRIPTS[name].RunError, match=message):
        train(
            name,
            env_id="toy_envs:Faulty-v0",
            env_kwargs={"where": where, "value": value},
            checkpoint_minutes=0,
            batch_size=200,
        )
    checkpoint = load("run/checkpoint.pt")
    assert checkpoint["steps"] == 40 and all(tensor.isfinite().all() for tensor in checkpoint["agent"].values())


def test_an_environments_constructor_changes_neither_the_settings_nor_the_seed():
    settings = {"env_id": "toy_envs:Meddling-v0", "env_kwargs": {"options": {"length": 3}}}
    assert (train("td3", "a", **settings) / "eval.csv").read_text().endswith("60,0,3.0,3\n")
    torch.testing.assert_close(load(train("td3", "b", eval_frequency=7, **settings) / "model.pt"), load("a/model.pt"))
    first, second = (load(train("td3", None, seed=seed, total_timesteps=1, **settings) / "model.pt") for seed in (1, 2))
    assert not first["actor.net.0.weight"].equal(second["actor.net.0.weight"])


def test_a_module_in_the_working_folder_with_kwargs_and_a_namespace():
    Path("mine.py").write_text(
        "import gymnasium\ngymnasium.register('lab/Mine-v0', 'toy_envs:Toy', max_episode_steps=5)"
    )
    settings = flags(**TINY, env_id="mine:lab/Mine-v0", env_kwargs='{"terminate_after": 2}', total_timesteps=30)
    output, code = execute(command("ddpg", *settings, "--exp-name", "../a b"))
    assert code == 0, output
    (folder,) = Path("runs").iterdir()
    assert folder.name.startswith("mine_lab_Mine-v0__.._a_b__0__")
    assert (folder / "eval.csv").read_text() == "step,episode,return,length\n0,0,2.0,2\n30,0,2.0,2\n"
    assert output.splitlines()[3:] == ["step 0: evaluation return 2.0", "step 30: evaluation return 2.0"]  # and no bar
