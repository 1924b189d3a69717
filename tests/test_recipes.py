"""The recipes and examples of the docs, taken from their pages."""

import re
from pathlib import Path

import numpy as np
import pytest
import torch

from helpers import ROOT, SCRIPTS, assert_same_run, benchmark, load, make_agent, scalars, stopped_at, train
from sd3_benchmark.scripts import import_script

SECTIONS = [section.partition("\n") for section in (ROOT / "docs/recipes.md").read_text().split("\n## ")]
RECIPES = {title: re.findall(r"```diff\n(.*?)```", text, re.DOTALL) for title, _, text in SECTIONS if "```diff" in text}
RESETS = "Several updates per step, with resets"
SHORT = {
    "env_id": "Pendulum-v1",
    "env_kwargs": {"max_episode_steps": 11},
    "total_timesteps": 40,
    "num_noise_samples": 4,
}


def cooked(title):
    """A copy of SD3 with one recipe's diffs, each of which must fit in one place."""
    source = SCRIPTS["sd3"].SOURCE.decode()
    for diff in RECIPES[title]:
        old, new = ("".join(line[1:] for line in diff.splitlines(True) if line[0] in signs) for signs in (" -", " +"))
        assert source.count(f"\n{old}") == 1, old
        source = source.replace(f"\n{old}", f"\n{new}")
    Path("mine.py").write_text(source)
    return import_script(Path("mine.py").absolute())


@pytest.mark.parametrize("title", RECIPES)
def test_a_recipe_resumes_exactly_and_replays(title, capsys):
    script = cooked(title)
    settings = SHORT | {"checkpoint_minutes": 0} | ({"reset_frequency": 28} if title == RESETS else {})
    with stopped_at(script, 29 if title == "n-step returns" else 35):  # just after step 33
        train(script, **settings)
    train(script, **settings)
    train(script, "whole", **settings | {"checkpoint_minutes": 5, "speedups": "on"})
    output = capsys.readouterr().out
    assert "Training from step 33" in output
    assert ("Warning" in output) == (title == "A learning-rate scheduler"), output
    assert_same_run("run", "whole")


@pytest.mark.slow
@pytest.mark.parametrize("title", RECIPES)
def test_a_recipe_passes_check(title, capsys):
    cooked(title)
    benchmark("check", "mine.py", *["--reset-frequency", 200] if title == RESETS else [])
    assert capsys.readouterr().out.count("PASS") == 5


def test_the_schedule_takes_the_target_from_the_mean_to_the_softmax():
    script = cooked("A schedule for β")
    agent = make_agent(script, hidden_sizes=(8,), beta=50)
    for progress, beta in [(0, 0), (0.5, 25)]:
        agent.progress.fill_(progress)
        fixed = make_agent("sd3", hidden_sizes=(8,), beta=beta)
        targets = []
        for each in (agent, fixed):
            torch.manual_seed(0)
            targets.append(each.target_value(torch.ones(2, 5), each.target_actors[0]))
        torch.testing.assert_close(*targets)
    train(script, **SHORT, snapshot_frequency=30)
    assert load("run/snapshots/30.pt")["progress"] == 0.75


def test_the_scheduler_ends_at_a_rate_of_zero():
    train(cooked("A learning-rate scheduler"), **SHORT, snapshot_frequency=1)
    weights = [load(f"run/snapshots/{step}.pt")["critics.0.net.0.weight"] for step in (20, 21, 39, 40)]
    last_rate = 1e-3 * (1 + np.cos(np.pi * 19 / 20)) / 2
    assert (weights[1] - weights[0]).abs().max() == pytest.approx(1e-3, rel=0.01)  # Adam's first step is its rate
    assert 0 < (weights[3] - weights[2]).abs().max() < 3 * last_rate


@pytest.mark.parametrize(
    ("terminate_after", "rows"),
    [
        (None, [[0, 3, 1.75, 0], [1, 4, 1.75, 0], [2, 5, 1.75, 0], [0, 3, 1.75, 0]]),
        (4, [[0, 3, 1.75, 0], [1, 4, 1.75, 1], [2, 4, 1.5, 1], [3, 4, 1, 1], [0, 3, 1.75, 0]]),
    ],
)
def test_n_steps_sum_their_rewards_within_an_episode(terminate_after, rows):
    settings = {"env_id": "toy_envs:Clock-v0", "env_kwargs": {"terminate_after": terminate_after}, "gamma": 0.5}
    train(cooked("n-step returns"), **settings, total_timesteps=10)
    assert load("run/checkpoint.pt")["rows"][: len(rows), [0, 2, 3, 4]].tolist() == rows


def test_transitions_are_drawn_by_priority_and_weighted_against_it():
    buffer = cooked("Prioritised replay").ReplayBuffer(5, 1, 1, "cpu")
    for state in range(2):
        buffer.add(state, 0, 0, 0, False)
    buffer.prioritize(torch.tensor([0, 1]), torch.tensor([1.0, -32.0]))  # 32 ** 0.6 = 8
    buffer.add(2, 0, 0, 0, False)
    torch.manual_seed(0)
    batch = buffer.sample(17_000)
    assert batch.states[:, 0].long().bincount().tolist() == pytest.approx([1000, 8000, 8000], rel=0.1)
    assert batch.weights.unique().tolist() == pytest.approx([8**-0.4, 1])


def test_a_reset_starts_the_optimisers_again():
    train(cooked(RESETS), **SHORT, reset_frequency=30)
    assert [state[0]["step"] for state in load("run/checkpoint.pt")["optimizers"]] == [4 * 10] * 4


def test_every_network_has_the_statistics_of_the_states_so_far():
    checkpoint = load(train(cooked("Normalised observations"), **SHORT) / "checkpoint.pt")
    states = checkpoint["rows"][:, :3]
    for network in ("actors.0", "target_critics.1"):
        torch.testing.assert_close(checkpoint["agent"][f"{network}.net.0.mean"][:3], states.mean(0))
        torch.testing.assert_close(checkpoint["agent"][f"{network}.net.0.variance"][:3], states.var(0, correction=0))
    assert checkpoint["agent"]["critics.0.net.0.variance"][3] == 1


def test_the_success_rate_is_logged():
    train(cooked("A success rate"), env_id="toy_envs:Goal-v0", total_timesteps=5, eval_episodes=4)
    assert scalars("run")["eval/success_rate"] == [(0, 0.25), (5, 0.25)]


def example(file):
    return re.findall(rf"```python\n(# {file}\n.*?)```", (ROOT / "docs/environments.md").read_text(), re.DOTALL)[0]


def test_the_wrapper_of_the_docs_shortens_the_episodes():
    Path("repeated.py").write_text(example("repeated.py"))
    train("td3", env_id="repeated:RepeatedPendulum-v0", env_kwargs={"times": 4}, total_timesteps=5)
    assert Path("run/eval.csv").read_text().endswith(",50\n")


def test_the_notebook_of_the_docs_trains_and_acts(capsys):
    exec(example("notebook.py").replace("15_000", "10, eval_episodes=1"), {})
    assert abs(float(capsys.readouterr().out.splitlines()[-1].strip("[]"))) < 2
