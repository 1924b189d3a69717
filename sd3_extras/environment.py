"""Try an environment out for a few steps, and refuse one that would fail or mislead later."""

import difflib
import random
import sys
import traceback
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import gymnasium as gym
import numpy as np

from sd3_extras import Refusal, code
from sd3_extras.checks import check_memory
from sd3_extras.script import Script

TRIAL_STEPS = 5
PLUMBING = ("gymnasium", "numpy", "importlib", "sd3_extras")
API = (
    "gymnasium expects reset(seed=None, options=None) to give (observation, info), and step(action) to give "
    "(observation, reward, terminated, truncated, info), with one number as the reward."
)


def wrappers(env: gym.Env) -> Iterator[gym.Wrapper]:
    """From the outermost inward."""
    while isinstance(env, gym.Wrapper):
        yield env
        env = env.env


def raised_by_user(error: BaseException, script: Script) -> bool:
    """Whether the error comes from code that gymnasium called: the environment's own, whose traceback is of use."""
    while error.__cause__:
        error = error.__cause__
    for frame, _ in traceback.walk_tb(error.__traceback__):
        package = frame.f_globals.get("__name__", "").split(".")[0]
        if package not in PLUMBING and frame.f_globals is not script.names:
            return True
    return False


def hint(env_id: str, error: Exception) -> str:
    if isinstance(error, ModuleNotFoundError) and error.__cause__ and "'movecar_env'" in str(error):
        return "Copy movecar_env.py beside this script."
    if isinstance(error, gym.error.NamespaceNotFound):
        return f"Name the module that registers it, as MODULE:ID, such as shimmy:{env_id}."
    working = {name for name, spec in gym.registry.items() if isinstance(spec.entry_point, str)} | {"MoveCar-v0"}
    near = [] if env_id in working else difflib.get_close_matches(env_id, working, 2, cutoff=0.75)
    if near and env_id.endswith("-v2") and isinstance(error, ImportError):
        return f"Use {' or '.join(sorted(near))}, or paper_envs:{env_id} if it is one of the paper's tasks."
    if near:
        return f"Use {' or '.join(near)}."
    return "Check --env-id, which is MODULE:ID if a module must be imported first, and --env-kwargs."


def make(args: Any, script: Script) -> gym.Env:
    try:
        return script.make_env(args)
    except (gym.error.Error, AssertionError, ImportError, TypeError, ValueError) as error:
        if raised_by_user(error, script):
            raise
        reason = " ".join(str(error).split(" was raised from the environment creator")[0].split())
        raise Refusal(f"Can't make {args.env_id}: {reason}\n{hint(args.env_id, error)}") from error


def check_wrappers(env: gym.Env, args: Any, script: Script) -> None:
    layers = list(wrappers(env))
    for layer in layers:
        if isinstance(layer, gym.wrappers.FlattenObservation):
            seen = layer.env.observation_space
            image = len(seen.shape or ()) == 3 and seen.dtype == np.uint8
            if not seen.is_np_flattenable or (image and code.is_released(script.source)):  # a copy may have a CNN
                advice = "Wrap it to give vectors, not images or data of varying size."
                raise Refusal(f"{args.env_id} observes {seen}. {advice}")
    for layer in reversed(layers):
        if script.defines(layer):  # its Monitor, which counts the returns
            break
        if isinstance(layer, gym.wrappers.NormalizeReward):
            advice = "Add NormalizeReward at the end of make_env instead."
            raise Refusal(f"{args.env_id} normalises its rewards, so the logged returns would be wrong. {advice}")


def play(env: gym.Env) -> Iterator[np.ndarray]:
    """The start of one fixed episode: its first observation, and each later one with its reward."""
    state, _ = env.reset(seed=0)
    yield state
    for action in np.random.default_rng(0).uniform(-1, 1, (TRIAL_STEPS, gym.spaces.flatdim(env.action_space))):
        state, reward, terminated, truncated, _ = env.step(action.astype(np.float32))
        yield np.append(state, float(reward))
        if terminated or truncated:
            return


def seed_globals(seed: int) -> None:
    random.seed(seed)
    np.random.seed(seed % 2**32)


@contextmanager
def randomness_kept() -> Iterator[None]:
    python_state = random.getstate()
    numpy_state = np.random.get_state()
    yield
    random.setstate(python_state)
    np.random.set_state(numpy_state)


def play_alone(args: Any, script: Script) -> list[np.ndarray]:
    seed_globals(0)
    with make(args, script) as env:
        check_wrappers(env, args, script)
        declared = gym.spaces.flatdim(env.observation_space)
        check_memory(args, declared, gym.spaces.flatdim(env.action_space))
        try:
            first, *later = play(env)
        except (gym.error.Error, AssertionError, TypeError, ValueError) as error:
            if raised_by_user(error, script):
                raise
            raise Refusal(f"{args.env_id} fails: {str(error).splitlines()[0]}\n{API}") from error
    for size in [first.size, *(step.size - 1 for step in later)]:
        if size != declared:
            raise Refusal(f"{args.env_id} observes {size} numbers, not {declared}. Mend its observation_space.")
    return [first, *later]


def play_with_an_evaluation(args: Any, script: Script) -> list[np.ndarray]:
    """The same episode, with another instance made, played and closed after its first step."""
    seed_globals(0)
    steps = []
    with script.make_env(args) as env:
        for step in play(env):
            steps.append(step)
            if len(steps) == 2:
                with randomness_kept(), script.make_env(args) as other:
                    list(play(other))
    return steps


def same(first: list[np.ndarray], second: list[np.ndarray]) -> bool:
    return np.array_equal(np.concatenate(first), np.concatenate(second))


def try_out(args: Any, script: Script) -> None:
    if ":" in args.env_id and str(Path.cwd()) not in sys.path:
        sys.path.append(str(Path.cwd()))  # MODULE may lie in the working folder
    alone = play_alone(args, script)

    advice = "Evaluation needs a second instance in the same process, with a simulator of its own."
    try:
        disturbed = play_with_an_evaluation(args, script)
    except Exception as error:
        raise Refusal(f"{args.env_id} fails beside a second instance of itself: {error!r}\n{advice}") from error
    if not same(alone, disturbed):
        repeatable = all(same(alone, play_alone(args, script)) for _ in range(2))
        if repeatable:
            raise Refusal(f"Two instances of {args.env_id} disturb each other. {advice}")
