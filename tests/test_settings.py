"""Defaults against the paper's tables, and flags good and bad."""

import json
from dataclasses import asdict
from pathlib import Path

import numpy as np
import pytest

from helpers import SCRIPTS, TINY, flags, load, run_main, train

BETAS = {
    "Ant-v4": 1e-3,
    "HalfCheetah-v4": 5e-3,
    "BipedalWalker-v3": 5e-2,
    "Hopper-v4": 5e-2,
    "Humanoid-v4": 5e-2,
    "Walker2d-v4": 1e-1,
    "LunarLanderContinuous-v3": 5e-1,
    "Swimmer-v4": 5e2,
    "Humanoid-v5": 5e-2,
    "Swimmer-v5": 5e2,
    "MoveCar-v0": 5e-2,
    "HumanoidStandup-v4": 5e-2,
    "mine/Swimmer-v0": 5e-2,
}
EVERYWHERE = {
    "buffer_size": 10**6,
    "learning_starts": 10**4,
    "total_timesteps": 10**6,
    "gamma": 0.99,
    "tau": 5e-3,
    "eval_frequency": 5000,
    "eval_episodes": 10,
}
PLUMBING = {"env_id", "env_kwargs", "seed", "exp_name", "run_dir", "checkpoint_minutes", "snapshot_frequency", "cuda"}
PLUMBING |= {"threads", "track", "wandb_project_name", "wandb_entity", "speedups"}


@pytest.mark.parametrize("env_id", BETAS)
def test_defaults_are_the_papers_tables_and_no_flag_is_spare(name, env_id):
    humanoid = env_id.startswith("Humanoid-")
    large_batch = {"batch_size": 256, "hidden_sizes": (256, 256), "learning_rate": 3e-4}
    ddpg = large_batch if humanoid else {"batch_size": 100, "hidden_sizes": (400, 300), "learning_rate": 1e-3}
    ddpg = ddpg | {"exploration_noise": 0.5 if env_id == "MoveCar-v0" else 0.1}
    noisy = ddpg | {"policy_noise": 0.2, "noise_clip": 0.5}
    softmax = noisy | {"num_noise_samples": 50, "beta": BETAS[env_id]}
    expected = {
        "ddpg": ddpg,
        "td3": noisy | {"policy_frequency": 2},
        "td3k": noisy | {"policy_frequency": 2, "num_noise_samples": 50},
        "sd2": softmax | {"importance_sampling": True, "operator": "softmax"},
        "sd3": softmax | {"importance_sampling": False},
        "sac": large_batch | {"alpha": 0.2, "autotune": True},
    }
    resolved = asdict(SCRIPTS[name].resolve(SCRIPTS[name].Args(env_id=env_id)))
    assert {key: value for key, value in resolved.items() if key not in PLUMBING} == EVERYWHERE | expected[name]


def test_a_typed_flag_beats_the_preset_and_the_run_prints_the_result(capsys):
    run_main(
        SCRIPTS["sd3"], "--env_id", "Humanoid-v4", "--batch-size", 100, "--total-timesteps", "1_0", "--run-dir", "run"
    )
    config = json.loads(Path("run/config.json").read_text())
    assert [config[key] for key in ("batch_size", "hidden_sizes", "learning_rate")] == [100, [256, 256], 3e-4]
    assert "learning_rate=0.0003" in capsys.readouterr().out
    assert Path("run/eval.csv").read_text().count("\n10,") == 10  # fewer steps than the warm-up


BAD = [("gamma", 1.5), ("gamma", "nan"), ("tau", 0), ("batch_size", 0), ("seed", -1), ("threads", 0)]
BAD += [("learning_rate", "inf"), ("hidden_sizes", ()), ("hidden_sizes", (8, 0)), ("eval_episodes", 0), ("beta", "nan")]
BAD += [("eval_frequency", 0), ("total_timesteps", 0), ("buffer_size", 0), ("learning_starts", -1), ("beta", -1)]
BAD += [("checkpoint_minutes", "nan"), ("snapshot_frequency", -5), ("num_noise_samples", 0), ("policy_noise", -1)]
BAD += [("noise_clip", "nan"), ("exploration_noise", "inf"), ("policy_frequency", 0), ("alpha", 0)]


def test_bad_values_are_refused(name):
    for key, value in BAD:
        if key in SCRIPTS[name].Args.__dataclass_fields__:
            with pytest.raises(SystemExit, match=f"^--{key.replace('_', '-')} can't be [^\n]*$"):
                run_main(SCRIPTS[name], *flags(**{key: value}))
    assert not list(Path().iterdir())


@pytest.mark.parametrize("text", ["{g: 9}", "[1]", "3", '{"nonsense": 1}', '{"max_episode_steps": 0}'])
def test_bad_env_kwargs_are_refused(text, capsys):
    with pytest.raises(SystemExit) as refusal:
        run_main(SCRIPTS["td3"], "--env-id", "Pendulum-v1", "--env-kwargs", text)
    assert "--env-kwargs" in str(refusal.value) + capsys.readouterr().err
    assert not list(Path().iterdir())


def test_logsumexp_needs_a_positive_beta():
    with pytest.raises(SystemExit, match="--beta above 0"):
        run_main(SCRIPTS["sd2"], "--operator", "logsumexp", "--beta", 0)
    assert not list(Path().iterdir())


@pytest.mark.parametrize("sizes", [(64,), (64, 64, 64)])
def test_any_depth_trains_without_a_warm_up(name, sizes):
    settings = TINY | {"hidden_sizes": sizes, "learning_starts": 0, "env_id": "MoveCar-v0", "total_timesteps": 10}
    run_main(SCRIPTS[name], *flags(**settings, run_dir="run"))
    checkpoint = load("run/checkpoint.pt")
    assert all(tensor.isfinite().all() for tensor in checkpoint["agent"].values())
    assert len(checkpoint["optimizers"][0]) == 2 * (len(sizes) + 1)
    assert checkpoint["optimizers"][1][0]["step"] == 10


def test_python_callers_may_pass_numpy_numbers_and_lists():
    config = json.loads(
        (train("td3", env_id="MoveCar-v0", seed=np.int64(3), hidden_sizes=np.array([8])) / "config.json").read_text()
    )
    assert (config["seed"], config["hidden_sizes"]) == (3, [8])
