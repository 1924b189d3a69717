"""The scripts as files: short, alike, able to stand alone, and true to the docs."""

import ast
import json
import re
import shutil
import sys
from pathlib import Path

import gymnasium as gym
import numpy as np
import pytest
import torch
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

import sync_regions
from helpers import ROOT, SCRIPTS, TINY, edited_script, execute, flags, load, make_agent, scalars, train
from sd3_benchmark import load_policy


def lines(name):
    return SCRIPTS[name].SCRIPT.read_text().splitlines()


def test_a_script_is_under_500_lines(name):
    assert len(lines(name)) < 500


def test_shared_regions_are_identical():
    assert not list(sync_regions.drifted(ROOT)), "run: python benchmark/sync_regions.py"


def test_the_tool_repairs_drift_and_nothing_else():
    for script in sync_regions.SCRIPTS:
        shutil.copy(ROOT / script, ".")
    original = Path("sac_continuous.py").read_text().replace("alpha", "temperature")
    Path("sac_continuous.py").write_text(
        original.replace("os.fsync", "print").replace("dim=-1)).squeeze", "1)).squeeze")
    )
    assert sync_regions.drifted(Path()) == {Path("sac_continuous.py"): original}


def test_outside_its_algorithm_a_script_has_only_imports_of_its_own(name):
    head, algorithm = sync_regions.REGION.sub("", SCRIPTS[name].SCRIPT.read_text()).split("# --- the algorithm ---")
    assert all(isinstance(node, ast.Import | ast.ImportFrom) for node in ast.parse(head).body[1:])
    assert len(algorithm.splitlines()) < 100


# Runs a script where `movecar_env` and the other scripts aren't installed, and reports whether wandb was imported.
ALONE = """
import runpy, sys
sys.path[:] = [place for place in sys.path if place not in sys.argv[1:3]]
sys.argv = sys.argv[3:]
runpy.run_path(sys.argv[0], run_name="__main__")
print("imported:", [name for name in sys.modules if name.startswith(("wandb", "sd3_"))])
"""


def run_alone(env_id):
    settings = flags(**TINY, env_id=env_id, total_timesteps=30, run_dir="run")
    return execute(
        [sys.executable, "-c", ALONE, str(ROOT), str(ROOT / "benchmark"), "mine.py", *settings], PYTHONPATH=""
    )


def test_a_copy_trains_alone(name):
    shutil.copy(SCRIPTS[name].SCRIPT, "mine.py")
    output, code = run_alone("Pendulum-v1")
    assert code == 0 and output.endswith("imported: []\n"), output
    config = json.loads(Path("run/config.json").read_text())
    assert (config["algorithm"], config["exp_name"]) == ("mine", "mine")
    assert Path("run/mine.py").read_bytes() == Path("mine.py").read_bytes()


def test_a_copy_needs_movecar_beside_it():
    shutil.copy(SCRIPTS["sd3"].SCRIPT, "mine.py")
    output, code = run_alone("MoveCar-v0")
    assert code == 1 and "Copy movecar_env.py" in output and not Path("run").exists()
    shutil.copy(ROOT / "movecar_env.py", ".")
    assert run_alone("MoveCar-v0")[1] == 0


def test_the_run_folder(name):
    folder = train(
        name,
        env_id="Pendulum-v1",
        total_timesteps=250,
        eval_frequency=100,
        eval_episodes=2,
        snapshot_frequency=125,
        seed=4,
    )
    files = {re.sub(r"(?<=tfevents).*", "", str(path.relative_to(folder))) for path in folder.rglob("[!.]*.*")}
    assert files == {
        "config.json",
        "eval.csv",
        "timing.csv",
        "events.out.tfevents",
        "model.pt",
        "checkpoint.pt",
        f"{name}_continuous.py",
        "snapshots/125.pt",
        "snapshots/250.pt",
    }
    torch.testing.assert_close(load(folder / "model.pt"), load(folder / "snapshots/250.pt"))
    config = json.loads((folder / "config.json").read_text())
    assert (config["format_version"], config["algorithm"], config["versions"]["torch"]) == (1, name, torch.__version__)

    rows = np.loadtxt(folder / "eval.csv", delimiter=",", skiprows=1)
    assert rows[:, [0, 1, 3]].tolist() == [[step, episode, 200] for step in (0, 100, 200, 250) for episode in (0, 1)]
    env, policy, returns = gym.make("Pendulum-v1"), load_policy(folder), [0, 0]
    for episode, seed in enumerate([104, None]):
        observation, _ = env.reset(seed=seed)
        for _ in range(200):
            observation, reward, *_ = env.step(policy.act(observation))
            returns[episode] += reward
    assert rows[-2:, 2] == pytest.approx(returns)

    logged = scalars(folder)
    assert {"charts/SPS", "losses/qf1_values", "losses/qf1_loss", "losses/actor_loss"} < logged.keys()
    assert logged["charts/episodic_length"] == [(200, 200)]
    assert logged["charts/episodic_return"][0][1] == pytest.approx(
        load(folder / "checkpoint.pt")["rows"][:200, -2].sum()
    )
    assert logged["eval/episodic_return"][-1] == pytest.approx((250, np.mean(returns)))
    assert EventAccumulator(str(folder)).Reload().Tags()["tensors"] == ["hyperparameters/text_summary"]


def test_a_run_takes_one_thread_unless_told_otherwise():
    for settings, threads in [({"threads": 2}, 2), ({}, 1)]:
        train("ddpg", None, env_id="MoveCar-v0", total_timesteps=1, **settings)
        assert torch.get_num_threads() == threads


def test_the_worked_example_puts_one_sample_in_each_stratum():
    edits = {}
    for diff in re.findall(r"```diff\n(.*?)```", (ROOT / "docs/baseline.md").read_text(), re.DOTALL):
        old, new = ("".join(line[1:] for line in diff.splitlines(True) if line[0] == sign) for sign in "-+")
        edits[old] = new
    script = edited_script("sd3", "sd3_lhs.py", edits)
    _, actions, _ = script.sample_actions(torch.zeros(30, 1), torch.zeros(30, 2), make_agent(script).args)
    strata = (8 * torch.special.ndtr(actions / 0.2)).floor()
    assert strata.sort(dim=1).values.eq(torch.arange(8)[:, None]).all() and not strata[..., 0].equal(strata[..., 1])
