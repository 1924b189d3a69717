"""Environments as other people write them."""

import traceback
import warnings
from pathlib import Path

import gymnasium as gym
import pytest

from helpers import SCRIPTS, assert_same_run, benchmark, load, stopped_at, train, variant

TD3 = SCRIPTS["td3"]


@pytest.mark.parametrize("seed", [0, 2**31 - 1, 2**40])
def test_seeds_fit_a_c_int(seed):
    assert (
        len(load(train("td3", env_id="toy_envs:Native-v0", seed=seed, learning_starts=60) / "checkpoint.pt")["rows"])
        == 60
    )


@pytest.mark.parametrize(
    ("library", "reseeds"), [("numpy", False), ("python", False), ("torch", False), ("torch", True)]
)
def test_global_generators_repeat_across_evaluations_and_a_resume(library, reseeds, capsys):
    settings = {"env_id": "toy_envs:Careless-v0", "env_kwargs": {"library": library, "reseeds": reseeds}}
    settings |= {"total_timesteps": 30, "checkpoint_minutes": 0}
    with stopped_at(TD3, 27):
        train("td3", **settings)
    assert_same_run(train("td3", **settings), train("td3", "whole", **settings))
    often = train("td3", "often", eval_frequency=3, **settings)
    assert load(often / "checkpoint.pt")["rows"].equal(load("run/checkpoint.pt")["rows"])

    benchmark("evaluate", "run")
    output = capsys.readouterr().out
    logged = float(Path("run/eval.csv").read_text().splitlines()[-1].split(",")[2])
    assert f"mean return {logged:.2f}" in output


def refusal(env_id, **env_kwargs):
    with warnings.catch_warnings(record=True, action="always") as caught, pytest.raises(TD3.RunError) as error:
        train("td3", env_id=env_id, env_kwargs=env_kwargs)
    assert not caught
    assert not list(Path().iterdir())
    assert len(str(error.value).splitlines()) <= 2
    return str(error.value)


@pytest.mark.parametrize(
    "fault",
    [
        "no seed",
        "no info",
        "four results",
        "vector reward",
        "wrong size",
        "later wrong size",
        "missing key",
        "info is None",
    ],
)
def test_a_broken_rule_is_refused_with_what_gymnasium_expects(fault):
    assert "gymnasium expects" in refusal("toy_envs:Outdated-v0", fault=fault)


@pytest.mark.parametrize(
    ("env_id", "env_kwargs", "message"),
    [
        ("toy_envs:Outdated-v0", {"fault": "no space"}, "must specify an observation space"),
        ("toy_envs:Outdated-v0", {"fault": "no reward"}, "a reward"),
        ("toy_envs:Toy-v0", {"actions": "huge"}, "bounded"),
        ("toy_envs:Toy-v0", {"colour": "red"}, "unexpected keyword argument 'colour'"),
        ("dm_control/cartpole-balance-v0", {}, "MODULE:ID, such as shimmy:dm_control/cartpole-balance-v0"),
        ("toy_envs:Exclusive-v0", {}, "Evaluation needs a second instance"),
        ("toy_envs:Shared-v0", {}, "Evaluation needs a second instance"),
        ("toy_envs:NormalizeObservation-v0", {}, "docs/recipes.md"),
        ("toy_envs:Centred-v0", {}, "docs/recipes.md"),
        ("toy_envs:NormalizeReward-v0", {}, "at the end of make_env"),
    ],
)
def test_what_would_mislead_is_refused(env_id, env_kwargs, message):
    assert message in refusal(env_id, **env_kwargs)


def last_function(error):
    while error.__context__:
        error = error.__context__
    return traceback.extract_tb(error.__traceback__)[-1].name


@pytest.mark.parametrize("where", ["constructor", "step"])
@pytest.mark.parametrize("kind", [TypeError, ValueError, AssertionError, ImportError, KeyError, OSError])
def test_an_environments_own_bug_keeps_its_traceback(where, kind):
    with pytest.raises(kind, match="a bug of its own") as error:
        train("td3", env_id="toy_envs:Buggy-v0", env_kwargs={"where": where, "error": kind})
    assert last_function(error.value) == "bug"
    assert not Path("run").exists()


def test_so_does_a_bug_in_a_wrapper_that_the_script_defines():
    script = variant("td3", "mine.py")
    exec("class Monitor2(gym.RewardWrapper):\n def reward(self, reward): return reward + 'x'", vars(script))
    script.make_env = lambda args: script.Monitor2(TD3.make_env(args))
    with pytest.raises(TypeError) as error:
        train(script, env_id="Pendulum-v1")
    assert last_function(error.value) == "reward"


class NoisierEachEpisode(gym.ObservationWrapper):
    episodes = 0

    def reset(self, **options):
        self.episodes += 1
        return super().reset(**options)

    def observation(self, observation):
        return observation + self.episodes * self.np_random.normal(size=observation.shape)


gym.register("Noisy-v0", lambda: NoisierEachEpisode(gym.make("Pendulum-v1", max_episode_steps=5)))


def test_a_registered_wrapper_may_count_episodes_and_resumes_exactly():
    settings = {"env_id": "Noisy-v0", "total_timesteps": 30, "checkpoint_minutes": 0}
    with stopped_at(TD3, 27):
        train("td3", **settings)
    assert_same_run(train("td3", **settings), train("td3", "whole", **settings))


def test_an_environment_that_never_repeats_is_not_taken_for_a_shared_one():
    assert (
        (train("td3", env_id="toy_envs:Unseeded-v0", total_timesteps=5) / "eval.csv")
        .read_text()
        .endswith("5,0,5.0,5\n")
    )
