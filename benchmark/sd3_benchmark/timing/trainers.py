"""The workers of `sd3-benchmark speed`: each implementation's own training loop, paced."""

import importlib
import os
import shutil
import signal
import sys
import threading
import warnings
from dataclasses import fields, replace
from multiprocessing.connection import Connection
from pathlib import Path
from types import ModuleType
from typing import Any

import gymnasium as gym
import numpy as np
import torch
import tyro
from tqdm import tqdm
lazy from stable_baselines3.common.noise import NormalActionNoise

from sd3_benchmark.results.runs import Run
from sd3_benchmark.scripts import import_script
from sd3_benchmark.timing import ablation, plain
from sd3_benchmark.timing.cases import PEERS, WITHOUT, Case
from sd3_benchmark.timing.pacing import Pace, PacedEnv, pace_buffer
from sd3_extras import code

ENDLESS = 10**9
RANDOM_STEPS = 1000
FIRST_UPDATES = 20


def train_peer(package: str, algorithm: str, args: Any, env: gym.Env) -> None:
    """Stable-Baselines3 or SBX, which share an interface, at our settings."""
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


def settings_for(case: Case, script: ModuleType, run_dir: Path) -> Any:
    args = script.Args(env_id=case.env_id, learning_starts=RANDOM_STEPS, eval_frequency=ENDLESS, eval_episodes=1)
    if case.resume:
        config = Run(case.resume).config | {"track": False}
        args = script.Args(**{flag.name: config[flag.name] for flag in fields(args) if flag.name in config})
        args.hidden_sizes = tuple(args.hidden_sizes)
    args = tyro.cli(script.Args, args=case.flags, default=replace(args, run_dir=run_dir, total_timesteps=ENDLESS))
    if getattr(args, "speedups", None) == "auto" and code.is_released(case.script.read_bytes()):
        args.speedups = "on"  # which is what it takes when it is started as a program
    return script.resolve(args)


def serve(pipe: Connection, name: str, case: Case, scratch: Path) -> None:
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # the parent ends its workers
    warnings.simplefilter("ignore")
    os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
    tqdm.display = lambda *_, **__: None  # a bar would garble the table
    tqdm.set_lock(threading.RLock())  # its default lock would outlive this process
    script = import_script(case.script)
    try:
        args = settings_for(case, script, scratch / name)
        if not args.cuda and hasattr(os, "sched_setaffinity"):  # JAX has no other limit on its threads
            os.sched_setaffinity(0, sorted(os.sched_getaffinity(0))[-args.threads :])
        torch.set_num_threads(args.threads)
        device = "cuda" if args.cuda else "cpu"

        if name.startswith(WITHOUT):
            ablation.switch_off(name.removeprefix(WITHOUT))
        if name.startswith("ours"):
            if case.resume:
                shutil.copytree(case.resume, args.run_dir, ignore=shutil.ignore_patterns("snapshots"))
            random_steps = 0 if case.resume else args.learning_starts
            pace_buffer(script.ReplayBuffer, Pace(pipe, random_steps + FIRST_UPDATES, device))
            script.train(args)
            return
        if case.resume:
            args.learning_starts = RANDOM_STEPS
        env = PacedEnv(script.make_env(args), Pace(pipe, args.learning_starts + FIRST_UPDATES, device))
        if name == "plain":
            plain.train(case.algorithm, args, env)
        else:
            train_peer(PEERS[name], case.algorithm, args, env)
    except Exception as error:
        if name != "ours":
            sys.exit(f"{name}: {error}")
        if isinstance(error, script.RunError):
            sys.exit(str(error))
        raise
