"""The scripts as files: alike, able to stand alone, and true to the docs."""

import json
import re
import shutil
import sys
import textwrap
from pathlib import Path

import gymnasium as gym
import numpy as np
import pytest
import torch
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

import sync_scripts
from helpers import (
    ROOT,
    SCRIPTS,
    TINY,
    benchmark,
    contents,
    edited_script,
    execute,
    flags,
    load,
    make_agent,
    scalars,
    train,
)
from sd3_benchmark import load_policy
from sd3_extras import code


def test_shared_parts_are_identical():
    assert not list(sync_scripts.drifted(ROOT)), "run: python benchmark/sync_scripts.py"


def test_the_tool_repairs_drift_and_nothing_else():
    for script in ROOT.glob("*_continuous.py"):
        shutil.copy(script, ".")
    sac = Path("sac_continuous.py")
    own_edit = sac.read_text().replace("alpha", "temperature")
    sac.write_text(own_edit.replace("Linear", "Bilinear").replace("0.99", "0.9").replace("seed", "grain"))
    assert sync_scripts.drifted(Path()) == {sac: own_edit}


def test_the_scripts_are_listed_as_released(name):
    assert code.identity(SCRIPTS[name].SOURCE) == f"{name}_continuous.py", "run: python benchmark/release.py"


def test_a_fingerprint_is_the_same_under_every_python():
    """Python 3.11 gives this one too, although its imports have no field `is_lazy`."""
    assert code.fingerprint(b"import os\ndef f(x=0): return x") == "12d6151d3d96"


def test_constants_that_are_false_have_different_fingerprints():
    constants = [b"0", b"0.0", b"False", b"None", b"''", b"b''", b"[]", b"()"]
    assert len({code.fingerprint(b"x = " + constant) for constant in constants}) == len(constants)


# Runs a script where nothing of this project is installed, and reports whether wandb was imported.
ALONE = """
import runpy, sys
sys.path[:] = [place for place in sys.path if place not in sys.argv[1:3]]
sys.argv = sys.argv[3:]
runpy.run_path(sys.argv[0], run_name="__main__")
print("imported:", [name for name in sys.modules if name.startswith(("wandb", "sd3_"))])
"""


def run_alone(env_id, **more):
    settings = flags(**TINY | more, env_id=env_id, total_timesteps=130, run_dir="run")
    places = [str(ROOT), str(ROOT / "benchmark")]
    return execute([sys.executable, "-c", ALONE, *places, "mine.py", *settings], PYTHONPATH="")


def test_a_copy_trains_alone_to_the_same_bits(name, capsys):
    shutil.copy(SCRIPTS[name].SCRIPT, "mine.py")
    output, status = run_alone("Hopper-v4")
    assert status == 0 and output.endswith("imported: []\n") and "without the checks, checkpoints" in output, output
    config = json.loads(Path("run/config.json").read_text())
    assert (config["algorithm"], config["exp_name"]) == ("mine", "mine")
    assert Path("run/mine.py").read_bytes() == Path("mine.py").read_bytes()

    installed = train(name, "installed", env_id="Hopper-v4", total_timesteps=130, speedups="off")
    torch.testing.assert_close(load("run/model.pt"), load(installed / "model.pt"), rtol=0, atol=0)
    assert Path("run/eval.csv").read_text() == (installed / "eval.csv").read_text()
    assert scalars("run") | {"charts/SPS": 0} == scalars(installed) | {"charts/SPS": 0}
    assert load_policy("run", "mine.py").value(np.ones(11)) == load_policy(installed).value(np.ones(11))
    if name == "sd3":
        benchmark("compare", "run", "--x-axis", "time")
        assert "mine" in capsys.readouterr().out


def test_a_copy_alone_needs_movecar_beside_it_and_overwrites_nothing():
    shutil.copy(SCRIPTS["sd3"].SCRIPT, "mine.py")
    output, status = run_alone("MoveCar-v0")
    assert status == 1 and "No module named 'movecar_env'" in output and not Path("run").exists()
    shutil.copy(ROOT / "movecar_env.py", ".")
    assert run_alone("MoveCar-v0")[1] == 0
    before = contents("run")
    output, status = run_alone("MoveCar-v0")
    assert status == 1 and "To resume a run, install sd3-rl" in output and contents("run") == before


def test_help_shows_on_a_terminal_without_greek():
    output, status = execute([sys.executable, SCRIPTS["sd3"].SCRIPT, "--help"], PYTHONIOENCODING="cp1252")
    assert status == 0 and "--num-noise-samples" in output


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


def test_the_readme_quotes_the_update():
    (quote,) = re.findall(r"```python\n(.*?)```", (ROOT / "README.md").read_text(), re.DOTALL)
    assert textwrap.indent(quote, " " * 12) in SCRIPTS["sd3"].SCRIPT.read_text()


def test_the_worked_example_puts_one_sample_in_each_stratum():
    edits = {}
    for diff in re.findall(r"```diff\n(.*?)```", (ROOT / "docs/baseline.md").read_text(), re.DOTALL):
        old, new = ("".join(line[1:] for line in diff.splitlines(True) if line[0] == sign) for sign in "-+")
        edits[old] = new
    script = edited_script("sd3", "sd3_lhs.py", edits)
    agent = make_agent(script, action_size=2)
    seen = []
    agent.target_critics[0].register_forward_pre_hook(lambda _, inputs: seen.append(inputs[1]))
    agent.target_value(torch.zeros(30, 5), lambda states: torch.zeros(30, 2))
    (actions,) = seen
    strata = (8 * torch.special.ndtr(actions / 0.2)).floor()
    assert strata.sort(dim=1).values.eq(torch.arange(8)[:, None]).all() and not strata[..., 0].equal(strata[..., 1])
