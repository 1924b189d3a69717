"""`sd3-benchmark evaluate`: play a trained policy, and record it."""

import os
import sys
from collections.abc import Iterator
from contextlib import ExitStack
from dataclasses import dataclass
from pathlib import Path

import gymnasium as gym
import numpy as np
from tqdm import tqdm
from tyro.conf import Positional

from sd3_benchmark import BenchmarkError
from sd3_benchmark.analyses.policy import Policy, Step
from sd3_benchmark.results.runs import Run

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


def open_policy(run: Run, args: Args, seed: int, stack: ExitStack) -> tuple[Policy, gym.Env]:
    if args.video and sys.platform == "linux" and not os.environ.get("DISPLAY"):
        os.environ.setdefault("MUJOCO_GL", "egl")
    try:
        policy = Policy(run, args.script or (), args.step)
        if args.video:
            with policy.make_env() as env:
                if "rgb_array" not in env.metadata.get("render_modes", ()):
                    raise BenchmarkError(f"{run.env_id} has no rgb_array render mode. Add one, or drop --video.")
            with policy.make_env(render_mode="rgb_array") as env:
                env.reset(seed=0)
                env.render()
        return policy, stack.enter_context(policy.make_env(seed, **{"render_mode": "rgb_array"} if args.video else {}))
    except Exception as error:  # each OpenGL library fails in its own way, some already on import
        if not args.video or (isinstance(error, BenchmarkError) and not isinstance(error.__context__, ImportError)):
            raise
        raise BenchmarkError(NO_PICTURE.format(env=run.env_id, gl=os.getenv("MUJOCO_GL", ""), error=error)) from error


def record(episode: Iterator[Step], env: gym.Env, path: Path) -> Step:
    """Write the episode in real time, at no more than about 30 frames a second."""
    import imageio.v2 as imageio

    follow_the_robot(env)
    fps = env.metadata.get("render_fps") or 30
    stride = max(1, round(fps / 30))
    path.parent.mkdir(parents=True, exist_ok=True)
    with imageio.get_writer(path, fps=fps / stride, macro_block_size=2) as writer:
        for i, step in enumerate(tqdm(episode, path.name, unit="step", leave=False, disable=None)):  # noqa: B007
            if i % stride == 0:
                writer.append_data(np.asarray(env.render()))
        if i % stride:  # the last frame
            writer.append_data(np.asarray(env.render()))
    print(f"Wrote {path}")
    return step


def main(args: Args) -> None:
    run = Run(args.run_dir)
    episodes = (1 if args.video else run.config["eval_episodes"]) if args.episodes is None else args.episodes
    seed = (run.seed + 100) % 2**31 if args.seed is None else args.seed
    if episodes < 1 or seed < 0:
        raise BenchmarkError("--episodes must be 1 or more, and --seed 0 or more.")
    returns = []
    with ExitStack() as stack:
        policy, env = open_policy(run, args, seed, stack)
        for i in range(episodes):
            episode = policy.play(env, None if i else seed)
            name = f"step{run.last_step if args.step is None else args.step}-seed{seed}-episode{i}.mp4"
            path = (args.out or run.folder / "videos") / name
            last = record(episode, env, path) if args.video else list(episode)[-1]
            print(f"episode {i}: return {last.total:.2f}, length {last.length}", flush=True)
            returns.append(last.total)
    print(f"mean return {np.mean(returns):.2f}, standard deviation {np.std(returns):.2f}, n = {episodes}")
