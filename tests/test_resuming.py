"""However a run dies, the same command finishes it with the same numbers; and a folder is never overwritten."""

import json
import resource
import shutil
import signal
import sys
import time
from pathlib import Path
from unittest.mock import patch

import psutil
import pytest
import torch

from helpers import (
    SCRIPTS,
    TESTS,
    TINY,
    assert_same_run,
    command,
    contents,
    execute,
    flags,
    load,
    run_main,
    scalars,
    spawn,
    stopped_at,
    train,
    variant,
)
from sd3_benchmark import load_policy
from sd3_benchmark.results.runs import Run
from sd3_benchmark.scripts import import_script

PENDULUM = {"env_id": "Pendulum-v1", "env_kwargs": {"max_episode_steps": 20}}


def assert_same_logs(first, second):
    a, b = scalars(first), scalars(second)
    assert [step for step, _ in a.pop("charts/SPS")] == [step for step, _ in b.pop("charts/SPS")]
    assert a == b


@pytest.mark.parametrize(
    ("name", "env_id", "death", "more"),
    [
        (
            "sd3",
            "Hopper-v4",
            ("SIGKILL", "save", 170),
            {"hidden_sizes": (400, 300), "batch_size": 100, "learning_starts": 150, "total_timesteps": 210},
        ),
        ("sd3", "MoveCar-v0", ("SIGINT", "step", 205), {"importance_sampling": True}),
        pytest.param("sd2", "LunarLanderContinuous-v3", ("SIGTERM", "evaluation", 200), {}, marks=pytest.mark.box2d),
        ("ddpg", "MoveCar-v0", ("SIGKILL", "step", 45), {}),  # in the warm-up
        ("td3", "MoveCar-v0", ("SIGTERM", "step", 10), {}),  # in the first episode
        ("ddpg", "Hopper-v5", ("SIGKILL", "step", 230), {"checkpoint_minutes": 5}),  # before the first checkpoint
        ("td3", "HalfCheetah-v4", ("SIGTERM", "step", 213), {"buffer_size": 70, "learning_starts": 51}),  # wrapped
        ("td3k", "MoveCar-v0", ("SIGKILL", "evaluation", 300), {}),  # the last one
        pytest.param(
            "sac", "LunarLanderContinuous-v3", ("SIGKILL", "step", 205), {"buffer_size": 100}, marks=pytest.mark.box2d
        ),
        ("sac", "Hopper-v4", ("SIGTERM", "save", 300), {}),  # the last one
    ],
)
def test_a_killed_run_ends_bit_identical(name, env_id, death, more, capsys):
    settings = TINY | {"total_timesteps": 300, "learning_starts": 50, "eval_frequency": 100, "checkpoint_minutes": 0}
    settings = flags(**settings | more, env_id=env_id, env_kwargs='{"max_episode_steps": 33}', snapshot_frequency=100)
    output, code = execute(
        [sys.executable, TESTS / "doomed.py", *map(str, death), *command(name, *settings, "--run-dir", "run")[1:]]
    )
    assert code == -getattr(signal, death[0]) or output.endswith("KeyboardInterrupt\n"), output
    assert not Run(Path("run")).finished
    time.sleep(1)  # as a new process would take: TensorBoard orders a run's files by the second of their creation

    run_main(SCRIPTS[name], *settings, "--run-dir", "run")
    restarted = "Training from step 0. " in capsys.readouterr().out
    assert restarted == (int(death[2]) < 33 or "checkpoint_minutes" in more)
    run_main(SCRIPTS[name], *settings, "--run-dir", "whole")
    assert_same_run("run", "whole")
    assert_same_logs("run", "whole")
    torch.testing.assert_close(load("run/snapshots/200.pt"), load("whole/snapshots/200.pt"), rtol=0, atol=0)
    assert not list(Path("run").rglob("*.tmp"))


def test_a_second_process_is_refused_and_a_kill_from_outside_frees_the_folder():
    settings = flags(**TINY, env_id="MoveCar-v0", total_timesteps=1500, checkpoint_minutes=0)
    first = spawn(command("td3", *settings, "--run-dir", "run"))
    try:
        while not Path("run/model.pt").exists():
            assert first.poll() is None
            time.sleep(0.01)
        first.send_signal(signal.SIGSTOP)
        time.sleep(0.1)
        before = contents("run")
        with pytest.raises(SystemExit, match="Another process"):
            run_main(SCRIPTS["td3"], *settings, "--run-dir", "run")
        assert contents("run") == before
    finally:
        first.kill()
        first.communicate()
    for folder in ("run", "whole"):
        run_main(SCRIPTS["td3"], *settings, "--run-dir", folder)
    assert_same_run("run", "whole")


@pytest.mark.parametrize(
    "file", ["config.json", "td3_continuous.py", "checkpoint.pt", "model.pt", "timing.csv", "eval.csv"]
)
def test_a_death_before_any_file_of_the_first_or_last_save(file):
    replace = Path.replace

    def die(source, target):
        if target.name == file:
            raise KeyboardInterrupt
        return replace(source, target)

    with patch.object(Path, "replace", die), pytest.raises(KeyboardInterrupt):
        train("td3", **PENDULUM)
    assert_same_run(train("td3", **PENDULUM), train("td3", "whole", **PENDULUM))


def test_a_full_disk_spares_the_last_checkpoint():
    train("sac", total_timesteps=40, **PENDULUM)
    checkpoint, limits = Path("run/checkpoint.pt").read_bytes(), resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (len(checkpoint) // 2, limits[1]))
    try:
        with pytest.raises(SCRIPTS["sac"].RunError, match="Can't write run/checkpoint.pt"):
            train("sac", total_timesteps=80, **PENDULUM)
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert Path("run/checkpoint.pt").read_bytes() == checkpoint and not list(Path("run").glob("*.tmp"))
    assert train("sac", total_timesteps=80, **PENDULUM).joinpath("eval.csv").read_text().count("\n80,") == 1


def test_only_the_seed_decides_the_weights(name):
    assert_same_run(train(name, "a", **PENDULUM), train(name, "b", **PENDULUM))
    train(name, "c", eval_frequency=7, eval_episodes=2, checkpoint_minutes=0, snapshot_frequency=9, **PENDULUM)
    torch.testing.assert_close(load("a/model.pt"), load("c/model.pt"), rtol=0, atol=0)
    train(name, "d", seed=1, **PENDULUM)
    assert not load("a/checkpoint.pt")["rows"].eq(load("d/checkpoint.pt")["rows"])[:, :4].any()


def test_a_finished_run_extends_but_never_shrinks(name):
    settings = PENDULUM | {"eval_frequency": 20}
    train(name, **settings)
    assert_same_run(train(name, total_timesteps=100, **settings), train(name, "whole", total_timesteps=100, **settings))
    before = contents("run")
    with pytest.raises(SCRIPTS[name].RunError, match="reached step 100.*compare --at-step 60"):
        train(name, **settings)
    assert contents("run") == before


@pytest.mark.parametrize("deleted", ["checkpoint.pt", "*.pt"])
def test_a_finished_or_different_run_is_left_untouched(deleted, capsys):
    train("sd3", **PENDULUM)
    for path in Path("run").glob(deleted):
        path.unlink()
    before = contents("run")
    assert train("sd3", threads=2, **PENDULUM) == Path("run") and "run is finished" in capsys.readouterr().out
    for name, change, message in [
        ("sd3", {"beta": 0.1}, "beta 0.05, not 0.1"),
        ("sd3", {"env_kwargs": {"g": 9}}, "env_kwargs"),
        ("sd2", {}, "algorithm sd3, not sd2"),
        ("sd3", {"total_timesteps": 100}, "without its checkpoint.pt"),
    ]:
        with pytest.raises(SCRIPTS[name].RunError, match=message):
            train(name, **PENDULUM | change)
    assert contents("run") == before


@pytest.mark.parametrize(
    ("file", "text"), [("run/thesis.tex", "x"), ("run/config.json", "{}"), ("run/config.json", "[1"), ("run", "x")]
)
def test_a_place_that_holds_something_else_is_refused(file, text):
    Path(file).parent.mkdir(exist_ok=True)
    Path(file).write_text(text)
    before = contents(".")
    with pytest.raises(SystemExit, match="run"):
        run_main(SCRIPTS["td3"], *flags(**TINY, env_id="MoveCar-v0", total_timesteps=1, run_dir="run"))
    assert contents(".") == before


def test_runs_started_together_get_a_folder_each():
    assert (
        len({train("td3", None, total_timesteps=1, **PENDULUM) for _ in range(3)})
        == len(list(Path("runs").iterdir()))
        == 3
    )


@pytest.mark.box2d
def test_an_environment_that_keeps_state_resumes_soundly():
    settings = {"env_id": "BipedalWalker-v3", "env_kwargs": {"max_episode_steps": 25}, "eval_frequency": 30}
    first = load(train("td3", **settings) / "checkpoint.pt")["rows"]
    rows = load(train("td3", total_timesteps=120, **settings) / "checkpoint.pt")["rows"]
    assert len(rows) == 120 and rows[:60].equal(first) and Run(Path("run")).curve[0].tolist() == [0, 30, 60, 90, 120]


def test_a_script_edited_in_the_middle_of_a_run_is_recorded_beside_the_first(capsys):
    settings = PENDULUM | {"checkpoint_minutes": 0}
    script = variant("td3", "mine.py")
    original = Path("mine.py").read_text()
    with stopped_at(script, 50):
        train(script, **settings)
    Path("mine.py").write_text(original + "FIXED = True\n")
    train(import_script(Path("mine.py").absolute()), **settings)
    assert "other code has trained this run so far" in capsys.readouterr().out
    assert Path("run/mine.py").read_text() == original
    assert Path("run/mine.2.py").read_text() == Path("mine.py").read_text()


def test_a_folder_of_format_1_opens_and_resumes(name):
    """Never regenerate these folders: they stand for the runs that users already have."""
    shutil.unpack_archive(TESTS / "format-1.zip", "stored")
    run = Run(Path(shutil.copytree(stored := Path("stored", name), "run")))
    assert run.finished and run.curve[0].tolist() == [0, 20, 40] and len(run.seconds) == 3
    expected = json.loads(Path("stored/action_and_value_at_8.json").read_text())[name]
    policy = load_policy("run")
    assert [*policy.act([8.0]), policy.value([8.0])] == pytest.approx(expected, abs=1e-5)

    script = SCRIPTS[run.algorithm]
    settings = {key: value for key, value in run.config.items() if key in script.Args.__dataclass_fields__}
    script.train(script.Args(**settings | {"run_dir": "run", "total_timesteps": 60}))
    old, new = load(stored / "checkpoint.pt"), load("run/checkpoint.pt")
    assert new["rows"][:40].equal(old["rows"]) and new["optimizers"][1][0]["step"] == 40
    assert Path("run/eval.csv").read_text().startswith((stored / "eval.csv").read_text())


@pytest.mark.parametrize("rows", [100_000, pytest.param(1_000_000, marks=pytest.mark.slow)])
@pytest.mark.skipif(sys.platform != "linux", reason="reads Linux's count of shared memory")
def test_a_full_humanoid_buffer_saves_and_resumes_without_a_second_copy(rows):
    settings = TINY | {"env_id": "Humanoid-v4", "buffer_size": rows}
    checkpoint = load(train("td3", total_timesteps=30, **settings) / "checkpoint.pt")
    assert Path("run/checkpoint.pt").stat().st_size < 1e6  # only the rows in use
    checkpoint |= {"rows": checkpoint["rows"][:20].repeat(rows // 20, 1), "steps": rows}
    checkpoint["state"]["buffer"]["steps"] = rows
    torch.save(checkpoint, "run/checkpoint.pt")
    del checkpoint

    peaks = {}
    for folder, steps in {"small": 30, "run": rows + 10}.items():
        process = spawn(command("td3", *flags(**settings, total_timesteps=steps, run_dir=folder)))
        watched, peaks[folder] = psutil.Process(process.pid), 0
        while process.poll() is None:
            memory = watched.memory_info()
            peaks[folder] = max(peaks[folder], memory.rss - memory.shared)
            time.sleep(0.005)
        assert process.returncode == 0, process.communicate()[0]
    size = 4 * (2 * 376 + 17 + 2) * rows
    assert 0.9 * size < peaks["run"] - peaks["small"] < 1.1 * size
    assert size < Path("run/checkpoint.pt").stat().st_size < size + 1e6
    shutil.rmtree("run")
