"""Try an environment out for a few steps, and refuse one that would fail or mislead later."""

import difflib
import traceback
import warnings
from collections.abc import Iterator
from types import FrameType
from typing import Any, NamedTuple

import gymnasium as gym
import numpy as np
from gymnasium.utils.env_checker import data_equivalence

from sd3_extras import Refusal, code
from sd3_extras.checks import check_memory
from sd3_extras.environment import (
    Tap,
    find_modules_in_working_folder,
    randomness_kept,
    seed_globals,
    stateful_wrappers,
    wrappers,
)
from sd3_extras.script import Script

TRIAL_STEPS = 5
PLUMBING = ("gymnasium", "numpy", "importlib", "sd3_extras", "contextlib")
SCRIPTS_PLUMBING = ("make_env", "Monitor.", "finite")
SCRIPTS_WRAPPERS = {"Monitor", "FlattenObservation", "TransformObservation", "TransformAction"}
MISUSE = (gym.error.Error, AssertionError, AttributeError, LookupError, TypeError, ValueError)
BOX2D = 'pip install swig setuptools && pip install --no-build-isolation "gymnasium[box2d]"'
API = (
    "gymnasium expects reset(seed=None, options=None) to give (observation, info), and step(action) to give "
    "(observation, reward, terminated, truncated, info), with one number as the reward."
)


def callers(error: BaseException) -> list[FrameType]:
    """The frames that an error passed through, and those of any error that gymnasium has reworded."""
    frames = [frame for frame, _ in traceback.walk_tb(error.__traceback__)]
    return frames + (callers(error.__context__) if error.__context__ else [])


def package(frame: FrameType) -> str:
    return frame.f_globals.get("__name__", "").split(".")[0]


def raised_by_user(error: BaseException, script: Script) -> bool:
    """Whether the error comes from an environment's or a wrapper's own code, whose traceback is of use."""
    for frame in callers(error):
        as_released = frame.f_globals is script.names and frame.f_code.co_qualname.startswith(SCRIPTS_PLUMBING)
        if package(frame) not in PLUMBING and not as_released:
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
    except (ImportError, *MISUSE) as error:
        in_gymnasium = any(package(frame) == "gymnasium" for frame in callers(error))
        if raised_by_user(error, script) or not in_gymnasium:
            raise
        if isinstance(error, gym.error.DependencyNotInstalled) and "Box2D" in str(error):  # whose own advice fails
            raise Refusal(f"{args.env_id} needs Box2D. With a C++ compiler at hand, run:\n{BOX2D}") from error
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
        if type(layer).__name__ == "Monitor":  # which counts the returns
            break
        if isinstance(layer, gym.wrappers.NormalizeReward):
            advice = "Add NormalizeReward at the end of make_env instead."
            raise Refusal(f"{args.env_id} normalises its rewards, so the logged returns would be wrong. {advice}")


def play(env: gym.Env, seed: int = 0, steps: int = TRIAL_STEPS) -> Iterator[np.ndarray]:
    """The start of one fixed episode: its first observation, and each later one with its reward."""
    state, _ = env.reset(seed=seed)
    yield np.ravel(state).copy()
    for action in np.random.default_rng(seed).uniform(-1, 1, (steps, gym.spaces.flatdim(env.action_space))):
        state, reward, terminated, truncated, _ = env.step(action.astype(np.float32))
        yield np.append(state, float(reward))
        if terminated or truncated:
            return


def play_by_the_rules(env: gym.Env, args: Any, script: Script) -> list[np.ndarray]:
    """The same, refusing an environment that breaks gymnasium's rules."""
    try:
        first, *later = play(env)
    except MISUSE as error:
        if raised_by_user(error, script):
            raise
        reason = str(error).partition("\n")[0]
        raise Refusal(f"{args.env_id} fails with {type(error).__name__}: {reason}\n{API}") from error
    declared = gym.spaces.flatdim(env.observation_space)
    for size in [first.size, *(step.size - 1 for step in later)]:
        if size != declared:
            raise Refusal(f"{args.env_id} observes {size} numbers, and its observation_space says {declared}.\n{API}")
    return [first, *later]


def play_alone(args: Any, script: Script) -> list[np.ndarray]:
    seed_globals(0)
    with script.make_env(args) as env:
        steps = list(play(env))
    return steps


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


def check_second_instance(args: Any, script: Script, alone: list[np.ndarray]) -> None:
    advice = "Evaluation needs a second instance in the same process, with a simulator of its own."
    try:
        disturbed = play_with_an_evaluation(args, script)
    except Exception as error:
        raise Refusal(f"{args.env_id} fails beside a second instance of itself: {error!r}\n{advice}") from error
    if not same(alone, disturbed):
        repeatable = all(same(alone, play_alone(args, script)) for _ in range(2))
        if repeatable:
            raise Refusal(f"Two instances of {args.env_id} disturb each other. {advice}")


class Start(NamedTuple):
    """An episode's first observation."""

    given: Any  # by the environment itself
    seen: np.ndarray  # by the agent


def start_after(earlier_seed: int, args: Any, script: Script) -> Start:
    """Of one fixed episode, on an instance that has taken a step in another."""
    seed_globals(0)
    with script.make_env(args) as env:
        *_, innermost = wrappers(env)
        tap = Tap(innermost.env)
        innermost.env = tap
        list(play(env, earlier_seed, steps=1))
        seed_globals(0)
        (seen,) = play(env, steps=0)
    return Start(tap.last_observation, seen)


def check_running_statistics(args: Any, script: Script) -> None:
    """Refuse a wrapper whose observations depend on what earlier episodes showed it. A count of them is no harm."""
    first = start_after(1, args, script)
    second = start_after(2, args, script)
    if data_equivalence(first.given, second.given, exact=True) and not np.array_equal(first.seen, second.seen):
        repeatable = all(np.array_equal(first.seen, start_after(1, args, script).seen) for _ in range(2))
        if repeatable:
            problem = f"A wrapper of {args.env_id} adapts its observations, and would start afresh in each evaluation."
            raise Refusal(f'{problem}\nSee "Normalised observations" in docs/recipes.md of sd3-rl.')


def try_out(args: Any, script: Script) -> None:
    find_modules_in_working_folder(args.env_id)
    with warnings.catch_warnings(action="ignore"):  # a refusal says it better, and training would repeat them
        seed_globals(0)
        with make(args, script) as env:
            check_wrappers(env, args, script)
            check_memory(args, gym.spaces.flatdim(env.observation_space), gym.spaces.flatdim(env.action_space))
            alone = play_by_the_rules(env, args, script)
        check_second_instance(args, script, alone)
        if stateful_wrappers(env).keys() - SCRIPTS_WRAPPERS:
            check_running_statistics(args, script)
