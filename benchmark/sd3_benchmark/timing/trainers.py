"""The workers of `sd3-benchmark speed`: each implementation's own training loop, on an environment that paces it."""

import importlib
import os
import resource
import shutil
import signal
import sys
import threading
import time
import warnings
from dataclasses import fields, replace
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any
from unittest.mock import patch

import gymnasium as gym
import numpy as np
import torch
import tyro

from sd3_benchmark.results.runs import Run
from sd3_benchmark.scripts import find_script, import_script
from sd3_benchmark.timing import plain
from sd3_benchmark.timing.speed import PEERS

ENDLESS = 10**9


class Paced(gym.Wrapper):
    """After a warm-up, lets training go on only for the turns that arrive through the pipe, and reports on each."""

    def __init__(self, env: gym.Env, pipe: Connection, warm_up: int, device: str) -> None:
        super().__init__(env)
        self.pipe, self.device = pipe, device
        self.steps, self.start, self.seconds = -warm_up, time.perf_counter(), 0.0

    def step(self, action: np.ndarray) -> Any:
        elapsed = time.perf_counter() - self.start
        if self.steps > 0 and self.steps % 2 == 0 and elapsed >= self.seconds:  # even, for TD3's delay
            peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024)
            self.pipe.send({"speed": self.steps / elapsed, "peak": peak, "device": self.device})
            self.seconds = self.pipe.recv()
            self.steps, self.start = 0, time.perf_counter()
        self.steps += 1
        return self.env.step(action)


def train_peer(package: str, algorithm: str, args: Any, env: gym.Env) -> None:
    """Stable-Baselines3 or SBX, which share an interface, at our settings."""
    from stable_baselines3.common.noise import NormalActionNoise

    same = ("learning_rate", "buffer_size", "learning_starts", "batch_size", "tau", "gamma", "seed")
    settings = {name: getattr(args, name) for name in same} | {"train_freq": 1, "gradient_steps": 1}
    settings |= {"policy_kwargs": {"net_arch": list(args.hidden_sizes)}, "device": "cuda" if args.cuda else "cpu"}
    if algorithm == "sac":
        settings["ent_coef"] = f"auto_{args.alpha}" if args.autotune else args.alpha
    else:
        ones = np.ones(gym.spaces.flatdim(env.action_space))
        settings["action_noise"] = NormalActionNoise(0 * ones, args.exploration_noise * ones)
    if algorithm == "td3":
        settings |= {"target_policy_noise": args.policy_noise, "target_noise_clip": args.noise_clip}
        settings["policy_delay"] = args.policy_frequency
    getattr(importlib.import_module(package), algorithm.upper())("MlpPolicy", env, **settings).learn(ENDLESS)


def serve(
    pipe: Connection, name: str, algorithm: str, env_id: str, flags: list[str], resume: Path | None, scratch: Path
) -> None:
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # the parent ends its workers
    warnings.simplefilter("ignore")
    os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
    script: Any = import_script(find_script(algorithm))
    script.tqdm = type("Hidden", (script.tqdm,), {"display": lambda *_, **__: None})  # a bar would garble the table
    script.tqdm.set_lock(threading.RLock())  # its default lock would outlive this process

    args = script.Args(env_id=env_id, learning_starts=1000, eval_frequency=ENDLESS, eval_episodes=1)
    if resume:
        config = Run(resume).config
        args = script.Args(**{flag.name: config[flag.name] for flag in fields(args)} | {"track": False})
        args.hidden_sizes = tuple(args.hidden_sizes)
    args = tyro.cli(script.Args, args=flags, default=replace(args, run_dir=scratch / name, total_timesteps=ENDLESS))
    try:
        args = script.resolve(args)
        if resume and name == "ours":
            shutil.copytree(resume, args.run_dir, ignore=shutil.ignore_patterns("snapshots"))
        elif resume:
            args.learning_starts = 1000
        if not args.cuda and hasattr(os, "sched_setaffinity"):  # JAX has no other limit on its threads
            os.sched_setaffinity(0, sorted(os.sched_getaffinity(0))[-args.threads :])
        torch.set_num_threads(args.threads)
        warm_up = 20 + (0 if resume and name == "ours" else args.learning_starts)
        env = Paced(script.make_env(args), pipe, warm_up, "cuda" if args.cuda else "cpu")

        if name == "ours":
            make_env, unused = script.make_env, [env]  # the first environment that a script makes is for training
            with patch.object(script, "make_env", lambda args: unused.pop() if unused else make_env(args)):
                script.train(args)
        elif name == "plain":
            plain.train(algorithm, args, env)
        else:
            train_peer(PEERS[name], algorithm, args, env)
    except script.RunError as error:
        sys.exit(str(error) if name == "ours" else 1)
