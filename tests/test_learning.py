"""Through its command line, each script learns known answers, and each check catches the fault that it is there for."""

import json

import numpy as np
import pytest
import torch

from helpers import SCRIPTS, TINY, edited_script, flags, load, run_main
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


@pytest.mark.parametrize(
    ("name", "fault", "check"),
    [
        ("td3", {"torch.minimum(next_q1, next_q2)": "next_q1"}, check_minimum),
        ("sd3", {"torch.minimum(*(target(": "(lambda a, b: b)(*(target("}, check_minimum),
        ("sd3", {"bool(terminated)": "bool(terminated or truncated)"}, check_time_limit),
        ("sac", {"bool(terminated)": "False"}, check_termination),
        ("sd3", {"polyak(self.target_critics[i], critic, args.tau)": "pass"}, check_time_limit),
        ("ddpg", {"-self.value(states).mean()": "self.value(states).mean()"}, check_action),
    ],
)
def test_planted_faults_are_caught(name, fault, check):
    script = edited_script(name, "faulty.py", fault)
    with pytest.raises(AssertionError, match="comparison failed|Obtained"):
        check(script)
