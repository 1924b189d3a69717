"""`sd3-benchmark check` passes what is sound, and finds each kind of fault that it claims to."""

import shutil
from pathlib import Path

import gymnasium as gym
import pytest
import torch

from helpers import TESTS, benchmark, load, train, variant
from sd3_benchmark.checking.difference import Origin, first_difference
from sd3_benchmark.checking.short_runs import Plan
from sd3_benchmark.scripts import find_script, import_script

PENDULUM = {"env_id": "Pendulum-v1", "total_timesteps": 30, "snapshot_frequency": 10}
COLUMNS = ["state"] * 3 + ["action"] + ["next state"] * 3 + ["reward", "end"]
QUICK = ["--env-id", "Pendulum-v1", "--hidden-sizes", 16, 16]

# Each is a subclass that replaces the script's agent.
FAULTS = {
    "unseeded": """
    def update(self, buffer):
        self.args.tau = 0.01 * np.random.default_rng().random()
        return super().update(buffer)
""",
    "global": """
    calls = []
    def update(self, buffer):
        self.calls.append(None)
        return super().update(buffer) if len(self.calls) > 5 else {}
""",
    "frozen": """
    def learn(self, buffer, move_actor):
        polyak(self.target_actor, self.actor, 0.1 * (buffer.steps // 200))
        return super().learn(buffer, move_actor)
""",
    "moving": """
    def learn(self, buffer, move_actor):
        polyak(self.target_actor, self.actor, buffer.steps / 1000)
        return super().learn(buffer, move_actor)
""",
    "branching": """
    def learn(self, buffer, move_actor):
        return super().learn(buffer, move_actor and buffer.size.item() > 200)
""",
    "outside": """
    gain = torch.ones(())
    def update(self, buffer):
        self.gain.fill_(0.5)
        return super().update(buffer)
    def act(self, states, explore=False):
        return super().act(states, explore) * (1.0 if explore else self.gain)
""",
    "crash": """
    def update(self, buffer):
        return 1 / 0
""",
}


def planted(*faults):
    classes = "".join(f"class Agent(Agent):{FAULTS[fault]}\n" for fault in faults)
    Path("mine.py").write_text(find_script("td3").read_text().replace("if __name__ ==", f"{classes}if __name__ =="))
    return "mine.py"


def failure(capsys, *arguments):
    """The verdicts' first words, and the whole report."""
    with pytest.raises(SystemExit, match="failed . of its checks"):
        benchmark("check", *arguments)
    report = capsys.readouterr().out
    return [line[:4] for line in report.splitlines()[1:] if not line.startswith(" ")], report


def test_lost_state_a_frozen_schedule_and_a_policy_that_differs(capsys):
    words, report = failure(capsys, planted("global", "frozen", "outside"), *QUICK)
    assert words == ["PASS", "PASS", "FAIL", "FAIL", "FAIL"], report
    assert "Keep it on the agent" in report
    assert "a replay keeps its first value" in report
    assert "acting depends on something that isn't kept" in report


@pytest.mark.slow
@pytest.mark.parametrize(
    ("fault", "expected", "text"),
    [
        ("unseeded", "PASS FAIL SKIP SKIP PASS", "the agent or the buffer draws from"),
        ("global", "PASS PASS FAIL PASS PASS", "a class attribute"),
        ("frozen", "PASS PASS PASS FAIL PASS", "a replay keeps its first value"),
        ("moving", "PASS PASS PASS FAIL PASS", "a CUDA graph would fail or go wrong"),
        ("branching", "PASS PASS PASS FAIL PASS", "reads a tensor's value"),
        ("outside", "PASS PASS PASS PASS FAIL", "and eval.csv has"),
        ("crash", "FAIL", "ZeroDivisionError"),
    ],
)
def test_each_fault_fails_its_own_check(fault, expected, text, capsys):
    words, report = failure(capsys, planted(fault), *QUICK)
    assert words == expected.split(), report
    assert text in report


@pytest.mark.slow
@pytest.mark.parametrize(
    ("env_id", "expected", "text"),
    [
        ("Unseeded-v0", "PASS FAIL SKIP SKIP PASS", "the state of step 1 is"),
        ("Sticky-v0", "PASS PASS FAIL PASS PASS", "the environment carries state"),
    ],
)
def test_so_does_an_environments(env_id, expected, text, capsys):
    shutil.copy(TESTS / "toy_envs.py", ".")
    words, report = failure(capsys, "td3", "--env-id", f"toy_envs:{env_id}")
    assert words == expected.split(), report
    assert text in report


@pytest.mark.slow
def test_our_scripts_pass_and_leave_nothing_behind(name, capsys):
    benchmark("check", name)
    assert capsys.readouterr().out.count("PASS") == 5
    assert not list(Path().iterdir())


def test_the_users_flags_replace_the_small_sizes_but_never_track():
    script = import_script(find_script("sd3"))
    flags = ["--learning-starts", "1000", "--batch_size=7", "--env-kwargs", '{"g": 9}', "--track", "--speedups", "off"]
    settings = Plan.shortened(script, flags).settings()
    assert [settings.total_timesteps, settings.batch_size, settings.hidden_sizes] == [1450, 7, (64, 64)]
    assert [settings.track, settings.speedups] == [False, "auto"]
    assert settings.env_kwargs == {"g": 9, "max_episode_steps": 47}


def test_a_script_that_sets_its_own_time_limit_keeps_it():
    def make_env(args):
        return gym.make("Pendulum-v1", max_episode_steps=20, **args.env_kwargs)

    assert Plan.shortened(variant("td3", "mine.py", make_env=make_env), []).settings().env_kwargs == {}


def test_a_file_that_is_no_training_script_is_refused():
    Path("plot.py").write_text("Args = None")
    with pytest.raises(SystemExit, match="plot.py lacks resolve, make_env, Agent, SCRIPT"):
        benchmark("check", "plot.py")


def test_runs_without_an_update_are_refused():
    with pytest.raises(SystemExit, match="Raise --total-timesteps"):
        benchmark("check", "td3", "--total-timesteps", 100)


@pytest.mark.parametrize(
    ("change", "origin", "text"),
    [
        ({"env_kwargs": {"g": 9}}, Origin.ENVIRONMENT, "the next state of step 1 is"),
        ({"learning_starts": 4, "learning_rate": 1e-30, "tau": 1e-30}, Origin.ACTING, "the action of step 5 is"),
        ({"tau": 0.5}, Origin.NETWORKS, "the weights part between steps 20 and 30"),
    ],
)
def test_a_difference_is_traced_to_where_it_began(change, origin, text):
    first = train("td3", "first", **PENDULUM)
    second = train("td3", "second", **PENDULUM | change)
    if origin is Origin.ACTING:
        torch.testing.assert_close(load(first / "snapshots/10.pt"), load(second / "snapshots/10.pt"), rtol=0, atol=0)
    difference = first_difference(first, second, COLUMNS, 30)
    assert difference.origin is origin
    assert text in difference.text
    assert first_difference(first, first, COLUMNS, 30) is None
