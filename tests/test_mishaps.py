"""A mistaken extension, damaged files, a full disk and Ctrl-C each end in one line, and lose nothing."""

import json
import resource
import signal
import time
from contextlib import contextmanager
from pathlib import Path

import filelock
import pytest
import torch

from helpers import SCRIPTS, TINY, assert_same_run, command, contents, flags, load, spawn, stopped_at, train
from sd3_benchmark import BenchmarkError, load_policy

TD3 = SCRIPTS["td3"]
SHORT = {"env_id": "Pendulum-v1", "env_kwargs": {"max_episode_steps": 10}, "total_timesteps": 30, "eval_frequency": 20}


def test_an_extension_that_has_not_saved_is_undone_by_the_first_command(capsys):
    train("td3", **SHORT)
    with stopped_at(TD3, 45):
        train("td3", **SHORT | {"total_timesteps": 100}, snapshot_frequency=40)
    train("td3", **SHORT)
    assert capsys.readouterr().out.endswith("run is finished. Raise --total-timesteps to go on.\n")
    assert_same_run("run", train("td3", "whole", **SHORT))
    assert json.loads(Path("run/config.json").read_text())["total_timesteps"] == 30
    assert not Path("run/snapshots/40.pt").exists()


def test_one_that_has_saved_keeps_the_old_ends_weights_and_may_end_at_its_checkpoint():
    old_end = load(train("td3", "short", **SHORT) / "model.pt")
    train("td3", **SHORT)
    with stopped_at(TD3, 55):
        train("td3", **SHORT | {"total_timesteps": 100}, checkpoint_minutes=0)
    before = contents("run")
    with pytest.raises(TD3.RunError, match="reached step 50.*compare --at-step 30"):
        train("td3", **SHORT)
    assert contents("run") == before
    torch.testing.assert_close(load("run/snapshots/30.pt"), old_end, rtol=0, atol=0)

    ended, whole = (train("td3", run_dir, **SHORT | {"total_timesteps": 50}) for run_dir in ("run", "whole"))
    torch.testing.assert_close(load(ended / "model.pt"), load(whole / "model.pt"), rtol=0, atol=0)
    assert (ended / "eval.csv").read_text().splitlines()[-1] == (whole / "eval.csv").read_text().splitlines()[-1]


def damaged_versions(content):
    for length in (0, 3, len(content) // 2, len(content) - 1):
        yield content[:length]
    for start in [*range(0, len(content) - 4096, len(content) // 12), len(content) - 4096, len(content) - 4200]:
        yield content[:start] + bytes(4096) + content[start + 4096 :]


def test_a_damaged_checkpoint_is_named_and_the_folder_untouched():
    path = train("td3", **SHORT) / "checkpoint.pt"
    for content in damaged_versions(path.read_bytes()):
        path.write_bytes(content)
        before = contents("run")
        with pytest.raises(TD3.RunError, match=r"^run/checkpoint.pt is damaged.*$"):
            train("td3", **SHORT | {"total_timesteps": 40})
        assert contents("run") == before


def test_damaged_weights_are_named():
    path = train("td3", **SHORT) / "model.pt"
    for content in damaged_versions(path.read_bytes()):
        path.write_bytes(content)
        with pytest.raises(BenchmarkError, match="run/model.pt is damaged"):
            load_policy("run")


@pytest.mark.parametrize(
    ("setting", "value"), [("batch_size", 10**11), ("num_noise_samples", 10**10), ("hidden_sizes", (10**6, 10**6))]
)
def test_sizes_beyond_memory_are_refused_at_once(setting, value):
    with pytest.raises(SCRIPTS["sd3"].RunError, match=f"GB.* Cut --{setting.replace('_', '-')}"):
        train("sd3", **SHORT, **{setting: value})
    assert not Path("run").exists()


def test_a_lock_that_was_left_behind_is_named(monkeypatch):
    monkeypatch.setattr(filelock, "FileLock", filelock.SoftFileLock)  # as where the file system has no flock
    Path("run").mkdir()
    Path("run/.lock").write_text("1\nanother-machine\n")
    with pytest.raises(TD3.RunError, match="If none is, remove run/.lock"):
        train("td3", **SHORT)
    Path("run/.lock").unlink()
    assert_same_run(train("td3", **SHORT), train("td3", "whole", **SHORT))


@contextmanager
def files_up_to(size):
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (size, limits[1]))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)


@pytest.mark.filterwarnings("error::pytest.PytestUnhandledThreadExceptionWarning")
@pytest.mark.parametrize(
    ("size", "more", "file"),
    [
        (0, {}, "config.json"),
        (5000, {}, "td3_continuous.py"),
        (25_000, {}, "checkpoint.pt"),
        (
            25_000,
            {"env_kwargs": {"max_episode_steps": 1}, "total_timesteps": 400, "learning_starts": 400},
            "run",
        ),  # events
        (25_000, {"snapshot_frequency": 5, "hidden_sizes": (64, 64)}, "5.pt"),
        (
            25_000,
            {"eval_episodes": 400, "total_timesteps": 3, "eval_frequency": 1, "env_kwargs": {"max_episode_steps": 1}},
            "run",
        ),  # eval.csv
    ],
)
def test_a_full_disk_at_any_write_is_one_line_and_the_run_then_ends_as_it_would_have(size, more, file, capsys):
    settings = SHORT | more
    with files_up_to(size), pytest.raises(TD3.RunError, match=f"^Can't write .*{file}: .* with --run-dir run$"):
        train("td3", **settings)
    assert capsys.readouterr().err == ""
    assert_same_run(train("td3", **settings), train("td3", "whole", **settings))


def test_ctrl_c_on_a_program_is_one_line_that_says_how_to_resume():
    process = spawn(command("td3", *flags(**TINY, env_id="Pendulum-v1", checkpoint_minutes=0, run_dir="my run")))
    try:
        while not Path("my run/model.pt").exists():
            assert process.poll() is None
            time.sleep(0.01)
        process.send_signal(signal.SIGINT)
        output = process.communicate(timeout=60)[0]
    finally:
        process.kill()
    assert process.returncode == 130
    assert "Traceback" not in output
    assert output.endswith("Resume with --run-dir 'my run'\n")
