"""Copies of the scripts of release 0.1, and the folders that they left unfinished."""

import shutil
from pathlib import Path

import gymnasium as gym
import pytest
import torch

from helpers import SCRIPTS, TESTS, TINY, benchmark, flags, load, train
from sd3_benchmark import load_policy
from sd3_benchmark.scripts import import_script

SHORT = {"env_id": "Pendulum-v1", "env_kwargs": {"max_episode_steps": 11}, "eval_frequency": 11, "total_timesteps": 44}


def old_copy(name, path, edit=""):
    shutil.unpack_archive(TESTS / "format-1.zip", "stored")
    Path(path).write_text(Path("stored", name, f"{name}_continuous.py").read_text() + edit)
    return import_script(Path(path).absolute())


def last_return(run_dir):
    return float(Path(run_dir, "eval.csv").read_text().splitlines()[-1].split(",")[2])


def test_a_copy_loads_and_plays(name, capsys):
    train(old_copy(name, "mine.py", "EDITED = True\n"), **SHORT)
    benchmark("evaluate", "run", "--script", "mine.py")
    assert f"mean return {last_return('run'):.2f}" in capsys.readouterr().out

    policy = load_policy("run", "mine.py")
    env = gym.make("Pendulum-v1")
    observation, _ = env.reset(seed=100)
    total = 0.0
    for _ in range(11):
        observation, reward, *_ = env.step(policy.act(observation))
        total += reward
    assert total == pytest.approx(last_return("run"))


@pytest.mark.slow
def test_a_copy_is_swept_and_analysed(capsys):
    old_copy("sd2", "mine.py", "EDITED = True\n")
    settings = {
        "env_kwargs": '{"max_episode_steps": 11}',
        "total_timesteps": 30,
        "snapshot_frequency": 30,
        "gamma": 0.5,
    }
    grid = ["--algorithms", "mine.py", "--env-ids", "Pendulum-v1", "--seeds", 0, "--out", "runs"]
    benchmark("run", *grid, "--", *flags(**TINY | settings))
    (run_dir,) = (path.parent for path in Path("runs").rglob("model.pt"))
    train("ddpg", "baseline", **settings | {"env_id": "Pendulum-v1", "env_kwargs": SHORT["env_kwargs"]})

    benchmark("bias", run_dir, "--script", "mine.py", "--states", 2, "--out", "bias")
    benchmark("landscape", "baseline", run_dir, "--script", "mine.py", "--directions", 2, "--out", "landscape")
    assert [len(list(Path(out).glob("*.png"))) for out in ("bias", "landscape")] == [1, 1]


def test_an_unfinished_folder_resumes_with_its_optimisers_and_repeats_no_evaluation(name, capsys):
    old = old_copy(name, f"{name}_continuous.py")
    add = old.ReplayBuffer.add

    def interrupted(buffer, row):
        if buffer.steps == 40:
            raise KeyboardInterrupt
        add(buffer, row)

    old.ReplayBuffer.add = interrupted
    with pytest.raises(KeyboardInterrupt):
        train(old, **SHORT, checkpoint_minutes=0)
    before = load("run/checkpoint.pt")
    evaluations = Path("run/eval.csv").read_text()

    train(SCRIPTS[name], **SHORT | {"total_timesteps": 34})
    after = load("run/checkpoint.pt")
    assert "Warning" not in capsys.readouterr().out
    assert after["rows"][:33].equal(before["rows"])
    assert Path("run/eval.csv").read_text().startswith(evaluations)
    assert [row.split(",")[0] for row in Path("run/eval.csv").read_text().split()[1:]] == ["0", "11", "22", "33", "34"]

    # Update 14 is an even one, so TD3's actor takes its seventh step. Adam's second moment keeps 99.9% of itself.
    steps = [state[0]["step"] for state in after["optimizers"]]
    assert steps == ([7, 14] if name.startswith("td3") else [14] * len(before["optimizers"]))
    for old_state, new_state in zip(before["optimizers"], after["optimizers"], strict=True):
        for index, moments in old_state.items():
            gradient = (new_state[index]["exp_avg"] - 0.9 * moments["exp_avg"]) / 0.1
            expected = 0.999 * moments["exp_avg_sq"] + 0.001 * gradient.square()
            torch.testing.assert_close(new_state[index]["exp_avg_sq"], expected, rtol=1e-3, atol=1e-9)
