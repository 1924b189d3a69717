"""`bias`, `landscape`, `theory`, and what `evaluate` says of an unfinished run."""

import math
from pathlib import Path

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch import nn

from helpers import SCRIPTS, benchmark, load, stopped_at, train, variant
from sd3_benchmark.analyses import landscape, theory
from sd3_benchmark.results.display.tables import read_csv

softmax_value = SCRIPTS["sd3"].softmax_value


def set_outputs(path, role, bias):
    """Make every network of one role in a weights file a constant."""
    weights = load(path)
    for key, tensor in weights.items():
        if key.startswith(role) and ".net.4." in key:
            tensor.copy_(torch.tensor(bias if key.endswith("bias") else 0))
    torch.save(weights, path)


def bias_rows(*arguments):
    benchmark("bias", *arguments, "--out", "out")
    return [
        {key: float(row[key]) for key in ("step", "estimate", "true_value", "bias")}
        for row in read_csv(Path("out/bias.csv"))
    ]


@pytest.mark.parametrize("name", ["ddpg", "sd2", "td3", "td3k", "sd3"])
def test_bias_finds_the_true_value_past_the_time_limit_and_a_critics_offset(name):
    train(name, env_id="toy_envs:Toy-v0", gamma=0.9, snapshot_frequency=30)
    set_outputs("run/snapshots/30.pt", "critic", 10)
    set_outputs("run/snapshots/60.pt", "critic", 13)
    assert bias_rows("run", "--states", 4) == [
        pytest.approx({"step": 30, "estimate": 10, "true_value": 10, "bias": 0}, abs=0.011),
        pytest.approx({"step": 60, "estimate": 13, "true_value": 10, "bias": 3}, abs=0.011),
    ]


@pytest.mark.parametrize("env", ["Clock", "Sticky"])
def test_bias_averages_over_the_visited_states_and_stops_at_termination(env):
    train("td3", env_id=f"toy_envs:{env}-v0", env_kwargs={"terminate_after": 3}, gamma=0.5, snapshot_frequency=60)
    assert bias_rows("run", "--states", 400)[0]["true_value"] == pytest.approx((1 + 1.5 + 1.75) / 3, abs=0.05)


def test_sacs_true_value_includes_its_entropy():
    train("sac", env_id="toy_envs:Toy-v0", gamma=0.9, snapshot_frequency=60, alpha=0.5, autotune=False)
    set_outputs("run/snapshots/60.pt", "actor", [0.0, -20.0])  # log σ = -5, where tanh is about the identity
    entropy = 0.5 * math.log(2 * math.pi * math.e) - 5
    assert bias_rows("run", "--states", 200)[0]["true_value"] == pytest.approx(10 + 9 * 0.5 * entropy, abs=0.2)


@pytest.mark.parametrize("env_id", ["Hopper-v4", pytest.param("BipedalWalker-v3", marks=pytest.mark.box2d)])
def test_bias_gives_intervals_across_seeds(env_id):
    for seed in (0, 1):
        train(
            "ddpg",
            f"runs/{seed}",
            env_id=env_id,
            env_kwargs={"max_episode_steps": 40},
            seed=seed,
            gamma=0.8,
            snapshot_frequency=60,
        )
    a, b = (row["bias"] for row in bias_rows("runs", "--states", 3, "--episodes", 1))
    (row,) = read_csv(Path("out/bias_summary.csv"))
    assert float(row["bias_ci_high"]) == pytest.approx((a + b) / 2 + 12.7062 * abs(a - b) / 2, rel=1e-3)
    assert Path("out/bias.png").stat().st_size > 10_000


def test_the_analyses_take_a_users_variant():
    script = variant("sd3", "mine.py", mlp=lambda *sizes: nn.Sequential(nn.Linear(sizes[0], sizes[-1]), nn.Tanh()))
    for folder in ("a", "b"):
        train(script, folder, env_id="toy_envs:Toy-v0", gamma=0.5, snapshot_frequency=60, exp_name=folder)
    with pytest.raises(SystemExit, match="--script"):
        benchmark("bias", "a")
    assert bias_rows("a", "--script", "mine.py")[0]["true_value"] == pytest.approx(2, abs=0.01)
    benchmark("landscape", "a", "b", "--script", "mine.py", "--directions", 3, "--out", "out")
    assert len(read_csv(Path("out/perturbations.csv"))) == 9


@pytest.mark.parametrize(
    ("settings", "flag"), [({}, "--snapshot-frequency"), ({"gamma": 1, "snapshot_frequency": 60}, "--gamma")]
)
def test_bias_names_the_flag_to_train_with(settings, flag):
    train("td3", env_id="toy_envs:Toy-v0", **settings)
    with pytest.raises(SystemExit, match=flag):
        benchmark("bias", "run")
    assert not Path("figures").exists()


def test_bias_refuses_an_environment_that_cant_pass_its_time_limit():
    train("td3", env_id="toy_envs:Finite-v0", snapshot_frequency=60)
    with pytest.raises(SystemExit, match="fails past its time limit"):
        benchmark("bias", "run")


def test_evaluate_says_which_step_of_an_unfinished_run_it_plays(capsys):
    with stopped_at(SCRIPTS["td3"], 150):
        train("td3", env_id="MoveCar-v0", total_timesteps=300, eval_frequency=20, checkpoint_minutes=0)
    benchmark("evaluate", "run", "--video")
    output = capsys.readouterr()
    assert "Playing the weights of step 100." in output.out  # the first episode's end; eval.csv has reached 140
    assert "unfinished" in output.err
    assert Path("run/videos/step100-seed100-episode0.mp4").exists()


def test_perturbations_of_a_bowl_a_saddle_a_slope_and_a_plateau():
    def study(loss):
        changes = landscape.perturb(lambda phi: float(loss(phi)), torch.zeros(10, dtype=torch.float64), 0.5, 400)
        return changes, landscape.shares(changes, 1e-9)

    changes, shares = study(lambda phi: phi.square().sum())
    assert changes == pytest.approx(0.25) and shares == {"descend": 0, "ascend": 1, "flat": 0}
    changes, shares = study(lambda phi: phi[:5].square().sum() - phi[5:].square().sum())
    assert changes[:, 0] == pytest.approx(changes[:, 1])
    assert shares == pytest.approx({"descend": 0.5, "ascend": 0.5, "flat": 0}, abs=0.06)
    changes, shares = study(lambda phi: phi[0])
    assert changes[:, 0] == pytest.approx(-changes[:, 1]) and shares["descend"] == 1
    assert study(lambda phi: 3)[1] == {"descend": 0, "ascend": 0, "flat": 1}


@pytest.mark.parametrize("pair", [("ddpg", "sd2"), ("td3", "sd3"), ("td3k", "sd3")])
def test_landscape_takes_each_runs_critic_at_each_runs_actor(pair):
    for name in pair:
        train(name, name, env_id="toy_envs:Toy-v0", env_kwargs={"best": 0.5})  # it has one state
    set_outputs(f"{pair[0]}/model.pt", "critic", 4)
    benchmark("landscape", *pair, "--directions", 20, "--out", "out")

    baseline, *others = read_csv(Path("out/directions.csv"))
    assert float(baseline["flat"]) == 1 and all(float(row["flat"]) < 0.5 for row in others)
    line = np.array([row["value"] for row in read_csv(Path("out/interpolation.csv"))], float).reshape(2, -1)
    policies = [landscape.Policy(landscape.Run(Path(name))) for name in pair]
    state, critic = torch.zeros(1), landscape.first(policies[1], "critic")
    assert line[0] == pytest.approx(-4)
    assert line[1, [0, -1]] == pytest.approx(
        [-critic(state, landscape.first(p, "actor")(state)).item() for p in policies], abs=1e-6
    )


def test_landscape_says_what_the_runs_dont_share(capsys):
    train("td3", "base", env_id="MoveCar-v0")
    for message, settings in {
        "environment": {"env_id": "Pendulum-v1"},
        "architecture": {"hidden_sizes": (8, 8)},
    }.items():
        train("sd3", message, **{"env_id": "MoveCar-v0"} | settings)
        with pytest.raises(SystemExit, match=f"don't share an {message}"):
            benchmark("landscape", "base", message)
    train("sd3", "other", env_id="MoveCar-v0", seed=1, total_timesteps=70)
    benchmark("landscape", "base", "other", "--directions", 2)
    notes = capsys.readouterr().err
    assert "don't share a seed (0 and 1)" in notes and "60 of 60 and 70 of 70" in notes
    with pytest.raises(SystemExit, match="--snapshot-frequency"):
        benchmark("landscape", "base", "other", "--step", 30)


@given(
    st.lists(st.floats(-100, 100), min_size=1, max_size=60),
    st.floats(1e-3, 1e3),
    st.floats(1e-3, 10),
    st.floats(0.01, 50),
)
def test_theorem_1(values, beta, epsilon, volume):
    gap, bound = theory.theorem1(softmax_value, torch.tensor(values, dtype=torch.float64), beta, epsilon, volume)
    assert -1e-9 <= gap <= bound + 1e-9


def test_theorem_1_by_hand():
    """Half of [-1, 1] has Q = 1 and half Q = 0, so F = 1."""
    gap, bound = theory.theorem1(softmax_value, torch.tensor([0.0, 1.0], dtype=torch.float64), 2, 0.1, 2)
    assert (gap, bound) == pytest.approx((1 / (1 + math.e**2), 1 / 2 + 0.1))


def test_value_iteration_tends_to_the_exact_optimum():
    grid = theory.FiniteMoveCar(10, 0.9)
    optimal = grid.optimal_values()
    assert optimal[grid.start] == pytest.approx(2 * 0.9**6 / 0.1)  # six steps without reward, then 2 for ever
    assert optimal[95] == pytest.approx(1 + 2 * 0.9**7 / 0.1)  # from 9.5, the first step lands on 8.5
    torch.testing.assert_close(grid.q(optimal).amax(dim=-1), optimal)
    errors = [theory.theorem2(softmax_value, grid, beta, 0.01, 200).errors[-1] for beta in (0.1, 1, 10, 1000)]
    assert errors == sorted(errors, reverse=True) and errors[0] > 10 and errors[-1] < 1e-6


def test_theory_shows_where_a_bound_fails(capsys):
    benchmark("theory", "--betas", 1, "--iterations", 30, "--resolution", 10)
    output = capsys.readouterr().out
    assert "Theorem 1 holds" in output and "holds for vol(A) = 2, and fails at iterations 1 to" in output
    first = read_csv(Path("figures/theorem2.csv"))[0]
    assert float(first["bound"]) == pytest.approx(0.99 * 200 + 1.01 / 0.01 - math.log(2 / 21), rel=1e-6)

    variant("sd3", "softmin.py", softmax_value=lambda q, beta: -softmax_value(-q, beta))
    benchmark("theory", "--betas", 1, "--iterations", 3, "--resolution", 10, "--script", "softmin.py")
    assert "Theorem 1 fails" in capsys.readouterr().out
