"""Through its command line, each script learns known answers, and each check catches the fault that it is there for."""

import json

import gymnasium as gym
import numpy as np
import pytest
import torch

from helpers import SCRIPTS, TINY, flags, load, run_main, variant
from sd3_benchmark import load_policy

STATE = np.zeros(1, np.float32)


def learn(script, steps, env_kwargs, **settings):
    settings = TINY | {"gamma": 0.9, "tau": 0.5, "learning_rate": 0.01, "batch_size": 32} | settings
    if hasattr(script.Args, "alpha"):
        settings = {"autotune": False, "alpha": 0.001} | settings
    if hasattr(script.Args, "num_noise_samples"):
        settings["num_noise_samples"] = 8
    run_main(
        script,
        *flags(
            **settings,
            env_id="toy_envs:Toy-v0",
            env_kwargs=json.dumps(env_kwargs),
            total_timesteps=steps,
            run_dir="run",
        ),
    )
    return load_policy("run", script.SCRIPT)


def check_time_limit(script):
    assert learn(script, 400, {}).value(STATE) == pytest.approx(10, abs=0.15)


def check_termination(script):
    assert learn(script, 150, {"terminate_after": 1}).value(STATE) == pytest.approx(1, abs=0.05)


def check_minimum(script):
    """Hold the target critics at 0 and 50, in either order. The value must become 1 + 0.9 × 0."""
    for stage, levels in enumerate([(0, 50), (50, 0)]):
        learn(script, 20 + 100 * stage, {}, tau=1e-12)
        checkpoint = load("run/checkpoint.pt")
        for i, level in enumerate(levels):
            checkpoint["agent"][f"target_critics.{i}.net.4.weight"].zero_()
            checkpoint["agent"][f"target_critics.{i}.net.4.bias"].fill_(level)
        torch.save(checkpoint, "run/checkpoint.pt")
        assert learn(script, 120 + 100 * stage, {}, tau=1e-12).value(STATE) == pytest.approx(1, abs=0.05)


def check_action(script):
    policy = learn(
        script,
        600,
        {"actions": "offset", "best": 11.5},
        learning_starts=200,
        gamma=0,
        hidden_sizes=(64, 64),
        learning_rate=0.003,
    )
    assert policy.act(STATE) == pytest.approx(11.5, abs=0.1)


@pytest.mark.parametrize("check", [check_time_limit, check_termination, check_action])
def test_known_answers(name, check):
    check(SCRIPTS[name])


@pytest.mark.parametrize("name", ["td3", "td3k", "sd3", "sac"])
def test_the_smaller_target_critic_counts(name):
    check_minimum(SCRIPTS[name])


def test_soft_values_include_the_entropy():
    """Uniform actions have the largest entropy, ln 2, and a squashed Gaussian gets within 0.01 of that."""
    assert learn(SCRIPTS["sac"], 400, {}, alpha=0.5).value(STATE) == pytest.approx(10 + 9 * 0.5 * np.log(2), abs=0.3)


def test_logsumexp_includes_the_entropy():
    policy = learn(SCRIPTS["sd2"], 400, {}, operator="logsumexp", beta=2)
    assert policy.value(STATE) == pytest.approx(10 + 9 * np.log(2) / 2, abs=0.3)


def no_minimum(script):
    """Each target is valued by the second critic alone."""
    target_value = script.Agent.target_value

    def faulty(agent, *arguments):
        both = agent.target_critics
        agent.target_critics = torch.nn.ModuleList([both[1], both[1]])
        value = target_value(agent, *arguments)
        agent.target_critics = both
        return value

    script.Agent.target_value = faulty


def time_limit_terminates(script):
    class Faulty(gym.Wrapper):
        def step(self, action):
            state, reward, terminated, truncated, info = self.env.step(action)
            return state, reward, terminated or truncated, False, info

    make_env = script.make_env
    script.make_env = lambda args: Faulty(make_env(args))


def termination_ignored(script):
    add = script.ReplayBuffer.add
    script.ReplayBuffer.add = lambda buffer, *transition: add(buffer, *transition[:-1], False)


def targets_stand_still(script):
    script.polyak = lambda *_: None


def actor_descends(script):
    script.Adam = lambda parameters, *rest, **options: flipped_for_the_actor(list(parameters), *rest, **options)


def flipped_for_the_actor(parameters, *rest, **options):
    takes_only_the_state = parameters[0].shape[1] == 1
    return torch.optim.Adam(parameters, *rest, **options, maximize=takes_only_the_state)


@pytest.mark.parametrize(
    ("name", "plant", "check"),
    [
        ("td3", no_minimum, check_minimum),
        ("sd3", no_minimum, check_minimum),
        ("sd3", time_limit_terminates, check_time_limit),
        ("sac", termination_ignored, check_termination),
        ("sd3", targets_stand_still, check_time_limit),
        ("ddpg", actor_descends, check_action),
    ],
)
def test_planted_faults_are_caught(name, plant, check):
    script = variant(name, "faulty.py")
    plant(script)
    with pytest.raises(AssertionError, match="comparison failed|Obtained"):
        check(script)
