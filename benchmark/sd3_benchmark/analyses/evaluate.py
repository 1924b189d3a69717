"""`sd3-benchmark evaluate`: play a trained policy, and record it."""

import os
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

import gymnasium as gym
import numpy as np
from tqdm import tqdm
from tyro.conf import Positional
lazy import imageio.v2 as imageio

from sd3_benchmark import BenchmarkError
from sd3_benchmark.analyses.policy import Policy, Step
from sd3_benchmark.console import note
from sd3_benchmark.results.runs import Run
from sd3_extras.checkpoints import load_tensors

NO_PICTURE = (
    "Can't draw {env} with MUJOCO_GL={gl} ({error}).\n"
    "Without a display, MuJoCo needs MUJOCO_GL=egl (Debian: libegl1) or MUJOCO_GL=osmesa (Debian: libosmesa6)."
)


@dataclass
class Args:
    """Play episodes without noise. By default they are those of the run's last evaluation."""

    run_dir: Positional[Path]  # the run folder
    episodes: int | None = None  # None is the run's --eval-episodes, or one with --video
    seed: int | None = None  # of the first episode; None is the run's seed + 100
    step: int | None = None  # use this snapshot, not model.pt
    video: bool = False  # record each episode as an MP4 file
    out: Path | None = None  # the folder for the videos; None is videos/ in the run folder
    script: Path | None = None  # the script that trained the run, unless it is one of ours


def follow_the_robot(env: gym.Env) -> None:
    """gymnasium's default MuJoCo camera stays where it is, so take the model's tracking camera if it has one."""
    renderer = getattr(env.unwrapped, "mujoco_renderer", None)
    if renderer and renderer.camera_id == -1:
        cameras = [renderer.model.camera(i).name for i in range(renderer.model.ncam)]
        renderer.camera_id = cameras.index("track") if "track" in cameras else -1


@contextmanager
def naming_the_gl_setting(run: Run) -> Iterator[None]:
    """Each OpenGL library fails in its own way, some already on import."""
    try:
        yield
    except Exception as error:
        if isinstance(error, BenchmarkError) and not isinstance(error.__context__, ImportError):
            raise
        raise BenchmarkError(NO_PICTURE.format(env=run.env_id, gl=os.getenv("MUJOCO_GL", ""), error=error)) from error


def policy_for_video(run: Run, args: Args) -> Policy:
    """The policy, once a trial has shown that its environment can be drawn."""
    if sys.platform == "linux" and not os.environ.get("DISPLAY"):
        os.environ.setdefault("MUJOCO_GL", "egl")
    with naming_the_gl_setting(run):
        policy = Policy(run, args.script or (), args.step)
        with policy.make_env() as env:
            if "rgb_array" not in env.metadata.get("render_modes", ()):
                raise BenchmarkError(f"{run.env_id} has no rgb_array render mode. Add one, or drop --video.")
        with policy.make_env(render_mode="rgb_array") as env:
            env.reset(seed=0)
            env.render()
    return policy


def step_of_the_model(policy: Policy) -> int:
    """The step at which model.pt was written. An unfinished run's evaluations go further than that."""
    run = policy.run
    if run.finished:
        return run.total_timesteps
    checkpoint = run.folder / "checkpoint.pt"
    if not checkpoint.exists():
        raise BenchmarkError(
            f"{run.folder} is unfinished, and only its checkpoint.pt tells which step model.pt is from."
        )
    with policy.plain_errors():
        step = load_tensors(checkpoint)["steps"]
    note(f"{run.folder} is unfinished, and its last checkpoint is at step {step} of {run.total_timesteps}.")
    return step


def record(episode: Iterator[Step], env: gym.Env, path: Path) -> list[Step]:
    """Write the episode in real time, at no more than about 30 frames a second."""
    follow_the_robot(env)
    fps = env.metadata.get("render_fps") or 30
    stride = max(1, round(fps / 30))
    path.parent.mkdir(parents=True, exist_ok=True)
    steps: list[Step] = []
    with imageio.get_writer(path, fps=fps / stride, macro_block_size=2) as writer:
        for step in tqdm(episode, path.name, unit="step", leave=False, disable=None):
            if len(steps) % stride == 0:
                writer.append_data(np.asarray(env.render()))
            steps.append(step)
        if (len(steps) - 1) % stride:  # the last frame
            writer.append_data(np.asarray(env.render()))
    print(f"Wrote {path}")
    return steps


def main(args: Args) -> None:
    run = Run(args.run_dir)
    episodes = args.episodes
    if episodes is None:
        episodes = 1 if args.video else run.config["eval_episodes"]
    seed = (run.seed + 100) % 2**31 if args.seed is None else args.seed
    if episodes < 1 or seed < 0:
        raise BenchmarkError("--episodes must be 1 or more, and --seed 0 or more.")
    policy = policy_for_video(run, args) if args.video else Policy(run, args.script or (), args.step)
    step = step_of_the_model(policy) if args.step is None else args.step
    print(f"Playing the weights of step {step}.")

    videos = args.out or run.folder / "videos"
    rendering = {"render_mode": "rgb_array"} if args.video else {}
    returns = []
    with policy.make_env(seed, **rendering) as env:
        for i in range(episodes):
            episode = policy.play(env, None if i else seed)
            path = videos / f"step{step}-seed{seed}-episode{i}.mp4"
            steps = record(episode, env, path) if args.video else list(episode)
            print(f"episode {i}: return {steps[-1].total:.2f}, length {steps[-1].length}")
            returns.append(steps[-1].total)
    print(f"mean return {np.mean(returns):.2f}, standard deviation {np.std(returns):.2f}, n = {episodes}")
