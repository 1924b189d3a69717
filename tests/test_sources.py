"""`sd3-benchmark compare` on CSV files, CleanRL's folders and TensorBoard's scalars."""

import re
from pathlib import Path

import numpy as np
import pytest
from torch.utils.tensorboard import SummaryWriter

from fake_results import cells, compare, fake_run, table, unrendered, written_curves  # noqa: F401
from helpers import ROOT, SCRIPTS, benchmark, scalars, stopped_at, train

pytestmark = pytest.mark.usefixtures("unrendered")
HEADER = "algorithm,env_id,seed,step,return\n"
CLEAN = HEADER + "PPO,Hopper-v4,0,50,1\nPPO,Hopper-v4,0,100,2.5\nPPO,Hopper-v4,1,50,2\nPPO,Hopper-v4,1,100,3.5\n"
TRAINING = "charts/episodic_return"


def compare_file(content, *arguments):
    if not Path("runs").exists():
        fake_run(10)
    Path("other.csv").write_bytes(content if isinstance(content, bytes) else content.encode())
    return compare("other.csv", *arguments)


def log(folder, points, tag=TRAINING, **options):
    with SummaryWriter(folder, **options) as writer:
        for step, value in points.items():
            writer.add_scalar(tag, value, step)


def cleanrl_run(seed, points, **settings):
    folder = f"runs/Hopper-v4__td3_continuous_action__{seed}__1700000000"
    config = {"exp_name": "td3_continuous_action", "seed": seed, "env_id": "Hopper-v4", "total_timesteps": 100}
    config |= {"gamma": 0.99, "wandb_entity": None, "save_model": seed == 1} | settings
    with SummaryWriter(folder) as writer:
        rows = "\n".join(f"|{key}|{value}|" for key, value in config.items())
        writer.add_text("hyperparameters", f"|param|value|\n|-|-|\n{rows}")
    log(folder, points)
    log(folder, dict.fromkeys(range(10), 999), "eval/episodic_return")  # by episode, after --save-model
    return folder


@pytest.mark.parametrize(
    "content",
    [
        CLEAN,
        CLEAN.replace("\n", "\r\n").encode("utf-8-sig"),
        CLEAN.replace("\n", ",,\n") + ",,,,,,\n\n",
        CLEAN.replace(",", ", ").replace("return", "Return"),
        CLEAN.replace("100,", "1.00E+02,").replace("50,", "50.0,").replace("PPO", '"PPO"'),
        HEADER + "".join(reversed(CLEAN.splitlines(keepends=True)[1:])),
        CLEAN + CLEAN,
        CLEAN.replace("0,100,2.5", "0,100,2\nPPO,Hopper-v4,0,100,3"),
    ],
)
def test_a_csv_file_stands_beside_ours_however_it_was_saved(content):
    assert compare_file(content) == [("SD3", 1, 10), ("PPO", 2, 3)]
    assert [row["algorithm"] for row in table("iqm")] == ["SD3", "PPO"]


def test_differences_that_nobody_can_see_split_no_run():
    content = CLEAN.replace("PPO", "e\u0301\u00a0PPO", 1).replace("\nPPO", "\né PPO")
    assert compare_file(content)[1:] == [("é PPO", 2, 3)]


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (CLEAN.replace(",", ";"), "needs the columns .* not 'algorithm;env_id"),
        ("My results\n" + CLEAN, "names in the first line"),
        (CLEAN.encode("utf-16"), "Save it as CSV in UTF-8"),
        (CLEAN.replace("2.5", "2,5"), "line 3 has 6 cells"),
        (CLEAN.replace("2.5", '"2,5"'), "line 3: return is '2,5'"),
        (CLEAN.replace("2.5", "nan"), "line 3: return is 'nan'"),
        (CLEAN.replace("2.5", ""), "line 3: return is ''"),
        (CLEAN.replace("100,", "100.000,"), "line 3: step is '100.000'"),
        (CLEAN.replace("PPO,Hopper-v4,1", ",Hopper-v4,1"), "line 4: algorithm is ''"),
        (CLEAN.replace("v4,1", "v4,0"), "line 4 gives this seed another return at step 50"),
        (HEADER, "no line below its header"),
    ],
)
def test_a_file_that_could_be_misread_is_refused(content, message):
    with pytest.raises(SystemExit, match=message):
        compare_file(content)


def test_a_seed_that_stops_early_in_a_file_is_named(capsys):
    content = CLEAN + "PPO,Hopper-v4,2,50,6\n"
    assert compare_file(content)[1] == ("PPO", 2, 3)
    assert "Left out seed 2 of PPO on Hopper-v4 in other.csv" in capsys.readouterr().err
    assert compare_file(content, "--at-step", 50)[1] == ("PPO", 3, 3)


def test_a_setting_that_a_file_lacks_is_no_difference():
    fake_run(10, env_id="mine:Hopper-v4", env_kwargs={"g": 9}, tau=0.1)
    assert compare_file(CLEAN) == [("SD3", 1, 10), ("PPO", 2, 3)]
    assert len({row["env"] for row in table("summary")}) == 1


def test_other_codes_sd3_isnt_averaged_with_ours():
    content = CLEAN.replace("PPO", "SD3").replace("v4,0", "v4,2")
    assert compare_file(content) == [("SD3", 1, 10), ("SD3 (CSV)", 2, 3)]
    assert compare_file(content, "--pool", "script") == [("SD3", 3, pytest.approx(16 / 3))]


def test_an_input_is_never_overwritten():
    Path("summary.csv").write_text(CLEAN)
    with pytest.raises(SystemExit, match="is an input"):
        benchmark("compare", "summary.csv", "--out", ".")
    assert Path("summary.csv").read_text() == CLEAN


def test_the_manual_turns_stable_baselines3s_evaluations_into_a_file():
    for seed in range(3):
        Path(f"logs/seed{seed}").mkdir(parents=True)
        np.savez(f"logs/seed{seed}/evaluations.npz", timesteps=[50, 100], results=[[0, 0], [seed, seed + 2]])
    exec(re.search(r"```python\n(.*?)```", (ROOT / "docs/comparing.md").read_text(encoding="utf-8"), re.DOTALL)[1])
    fake_run(10)
    assert compare("sb3.csv")[1] == ("SAC (SB3)", 3, 2)


def test_training_returns_never_pass_for_evaluations(capsys):
    log(fake_run(10), {0: 0, 50: 1, 60: 2, 100: 4})
    cleanrl_run(1, {19: 1, 39: 3, 79: 5})
    cleanrl_run(2, {44: 7})
    assert compare() == [("SD3", 1, 10)]
    assert f"add --metric {TRAINING}" in capsys.readouterr().err
    assert compare("--metric", TRAINING) == [("SD3", 1, 3), ("td3_continuous_action (CleanRL)", 2, 6)]
    assert written_curves()[1].values.tolist() == [[2, 5], [7, 7]]
    assert cells()[0].startswith("Training return")


def test_cleanrls_runs_differ_by_their_settings_and_may_be_unfinished(capsys):
    cleanrl_run(1, {950: 1}, total_timesteps=1000, learning_starts=25e3)
    cleanrl_run(2, {950: 3}, total_timesteps=1000, learning_starts=25000)
    cleanrl_run(3, {950: 5}, total_timesteps=1000, learning_starts=5)
    stopped = cleanrl_run(4, {500: 9}, total_timesteps=1000, learning_starts=5)
    log("runs/stranger", {5: 5})
    assert compare("--metric", TRAINING) == [
        ("td3_continuous_action (CleanRL, learning_starts=5)", 1, 5),
        ("td3_continuous_action (CleanRL, learning_starts=25000)", 2, 2),
    ]
    notes = capsys.readouterr().err
    assert f"Left out {stopped}: it stops at step 500" in notes
    assert "Left out runs/stranger" in notes


def test_any_scalar_or_column_can_be_compared_and_a_resume_drops_what_it_does_again(capsys):
    folder = fake_run(10)
    log(folder, {0: 0, 50: 0.25, 90: 0.9}, "success")
    log(folder, {100: 0.5}, "success", purge_step=51)
    content = "algorithm,env_id,seed,step,success\nPPO,Hopper-v4,0,100,0.125\n"
    assert compare_file(content, "--metric", "success") == [("SD3", 1, 0.5), ("PPO", 1, 0.125)]
    assert written_curves()[0].values.tolist() == [[0, 0.25, 0.5]]
    assert "| Hopper-v4 | 100 | 1 | **0.500** | 0.125 |" in cells()
    with pytest.raises(SystemExit, match="No run is left"):
        compare_file(content, "--metric", "sucess")
    assert "it logs no sucess. Its scalars are: success" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("points", "message"),
    [
        ({0: 1, 50: 1}, "nothing at step 100"),
        ({0: 1, 100: 1}, "nothing at step 50"),
        ({0: 1, 50: 1, 100: np.nan}, "NaN"),
    ],
)
def test_damaged_scalars_are_named(points, message):
    log(fake_run(10), points)
    with pytest.raises(SystemExit, match=f"runs/0.*{message}"):
        compare("--metric", TRAINING)


def test_a_resumed_runs_scalars_are_those_that_tensorboard_shows():
    settings = {"env_id": "MoveCar-v0", "total_timesteps": 300, "eval_frequency": 100, "checkpoint_minutes": 0}
    with stopped_at(SCRIPTS["td3"], 250):
        train("td3", "runs/0", **settings)
    folder = train("td3", "runs/0", **settings)
    compare("--metric", "losses/qf1_loss")
    expected = [value for _, value in scalars(folder)["losses/qf1_loss"]]
    assert written_curves()[0].values[0] == pytest.approx(expected, rel=1e-5)
