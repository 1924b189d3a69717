"""`load_policy` and `sd3-benchmark evaluate`."""

import ctypes.util
import json
import shutil
import sys
from pathlib import Path

import gymnasium as gym
import imageio.v2 as imageio
import numpy as np
import pytest

from helpers import SCRIPTS, benchmark, edited_script, execute, train
from sd3_benchmark import BenchmarkError, load_policy
from sd3_benchmark.analyses.evaluate import follow_the_robot
from sd3_benchmark.results.runs import Run

TRAP = "open('sprung', 'w')"


def test_evaluate_repeats_the_runs_evaluations(name, capsys):
    run = Run(
        train(
            name, env_id="Pendulum-v1", env_kwargs={"g": 9.0}, eval_episodes=2, eval_frequency=30, snapshot_frequency=30
        )
    )
    for more, expected in [([], run.curve[1][2]), (["--step", 30], run.curve[1][1])]:
        benchmark("evaluate", "run", *more)
        assert capsys.readouterr().out.splitlines()[-1].startswith(f"mean return {expected:.2f},")


def test_a_policy_speaks_the_units_of_the_registered_environment():
    """Wrappers that belong to the environment's registration are no part of the translation."""
    wrappers = (gym.wrappers.RescaleAction.wrapper_spec(min_action=100.0, max_action=102.0),)
    gym.register("Wrapped-v0", "toy_envs:Toy", max_episode_steps=5, additional_wrappers=wrappers)
    policy = load_policy(train("td3", env_id="Wrapped-v0"))
    assert 100 < policy.act([0]) < 102 and isinstance(policy.value([0]), float)
    with pytest.raises(ValueError, match="one observation of 1 numbers"):
        policy.act([0, 0])


def test_a_users_script_must_be_named_and_the_folders_copy_never_runs():
    train(edited_script("td3", "mine.py", {".tanh()": ".tanh() * 0"}), env_id="MoveCar-v0")
    assert load_policy("run", script="mine.py").act([8]) == 0
    Path("run/mine.py").write_text(TRAP)
    with pytest.raises(BenchmarkError, match="--script"):
        load_policy("run")
    assert not Path("sprung").exists()


def test_an_edited_script_under_our_name_is_told_from_ours():
    train(edited_script("td3", "td3_continuous.py", {".tanh()": ".tanh() * 0"}), env_id="MoveCar-v0")
    assert load_policy("run", script="td3_continuous.py").act([8]) == 0
    Path("renamed.py").write_text(Path("td3_continuous.py").read_text() + "# a comment")
    with pytest.warns(UserWarning, match="differs from the script that trained run"):
        assert load_policy("run", script=SCRIPTS["td3"].SCRIPT).act([8]) != 0
    assert load_policy("run", script="renamed.py").act([8]) == 0
    with pytest.raises(BenchmarkError, match="differs from the script that trained run"):
        load_policy("run")


@pytest.mark.filterwarnings("ignore:.*differs from the script")
def test_a_config_cant_import_from_its_folder():
    config = json.loads((train("td3", env_id="MoveCar-v0") / "config.json").read_text())
    Path("run/trap.py").write_text(TRAP)
    Path("run/config.json").write_text(json.dumps(config | {"env_id": "run.trap:MoveCar-v0"}))
    with pytest.raises(BenchmarkError, match="would run code from run"):
        load_policy("run")
    assert not Path("sprung").exists()


def test_what_cant_be_evaluated_is_refused():
    train("td3", env_id="toy_envs:Toy-v0")
    shutil.copytree("run", "broken")
    Path("broken/model.pt").write_text("nonsense")
    for arguments, message in [
        (["."], "not a run folder"),
        (["broken"], "damaged"),
        (["run", "--episodes", 0], "--episodes"),
        (["run", "--video"], "no rgb_array"),
    ]:
        with pytest.raises(SystemExit, match=message):
            benchmark("evaluate", *arguments)


def frames(path):
    with imageio.get_reader(path) as reader:
        return list(reader.iter_data())


def test_a_movecar_video_shows_the_car_where_the_policy_took_it():
    policy = load_policy(train("td3", env_id="MoveCar-v0"))
    benchmark("evaluate", "run", "--video")
    pictures, position = frames("run/videos/step60-seed100-episode0.mp4"), np.array([8.0])
    assert len(pictures) == 100
    for picture in pictures:
        position = (position + policy.act(position)).clip(0, 10)
        assert np.flatnonzero(picture[66, :, 0] < 100).mean() * 11 / 639 - 0.5 == pytest.approx(position, abs=0.05)


@pytest.mark.parametrize("env_id", ["Hopper-v4", "Ant-v5"])
def test_the_camera_follows_the_robot(env_id):
    follow_the_robot(env := gym.make(env_id).unwrapped)
    assert env.mujoco_renderer.camera_id == env.model.camera("track").id


@pytest.mark.parametrize("backend", [None, "glfw"])
@pytest.mark.skipif(sys.platform != "linux", reason="other systems always have a display")
def test_a_mujoco_video_without_a_display_plays_or_names_the_setting(backend, monkeypatch):
    train("td3", env_id="Hopper-v4", env_kwargs={"max_episode_steps": 5})
    for variable in ("DISPLAY", "WAYLAND_DISPLAY", "MUJOCO_GL"):
        monkeypatch.delenv(variable, raising=False)
    output, code = execute(
        [sys.executable, "-m", "sd3_benchmark", "evaluate", "run", "--video"],
        **{"MUJOCO_GL": backend} if backend else {},
    )
    assert "Traceback" not in output
    if backend is None and ctypes.util.find_library("EGL_mesa"):
        assert (
            code == 0
            and [picture.std() > 20 for picture in frames("run/videos/step60-seed100-episode0.mp4")] == [True] * 2
        )
    else:
        assert code == 0 or (code == 1 and "MUJOCO_GL=egl" in output and not Path("run/videos").exists())
