"""Sort runs into groups of seeds that may be averaged, each labelled by what sets it apart."""

import json
import re
import sys
from collections import defaultdict
from collections.abc import Collection
from dataclasses import dataclass
from typing import Any

import numpy as np

from sd3_benchmark import BenchmarkError
from sd3_benchmark.results.runs import Run
from sd3_benchmark.scripts import ALGORITHMS

# These don't change what a run learns, beyond rounding and the stream of random numbers.
INCIDENTAL = re.compile(
    "format_version|run_id|run_dir|versions|checkpoint_minutes|snapshot_frequency|cuda|threads|track|wandb_.*"
)
# These name a group in other ways than by being listed in its label.
NAMING = {"seed", "algorithm", "operator", "exp_name", "env_id", "env_kwargs", "env_version"}
# Every algorithm has the same default for these, so a difference shows even between two algorithms.
COMMON = {"gamma", "tau", "learning_starts", "buffer_size", "eval_frequency", "eval_episodes"}
# Likewise for all but SAC, and only where the user meant to: these get a note.
USUALLY_COMMON = ("hidden_sizes", "batch_size", "learning_rate", "exploration_noise", "policy_noise", "noise_clip")
NAMES = ALGORITHMS | {"logsumexp": "Deterministic SAC"}


@dataclass
class Group:
    env: str
    label: str
    algorithm: str
    runs: list[Run]


def note(text: str) -> None:
    print(f"Note: {text}", file=sys.stderr)


def settings_of(run: Run) -> dict[str, str]:
    settings = {key: value for key, value in run.config.items() if not INCIDENTAL.fullmatch(key)}
    settings |= {"script": "+".join(run.script_digests), "env_version": run.env_id}
    return {
        key: value if isinstance(value, str) else json.dumps(value, sort_keys=True) for key, value in settings.items()
    }


def once_each(runs: list[Run], pool: Collection[str], until: int | None) -> list[Run]:
    """One group's runs by seed, without copies. Only pooling may put different runs of one seed in a group."""
    kept: dict[int, list[Run]] = defaultdict(list)
    for run in runs:
        for other in kept[run.seed]:
            steps, mine, theirs = np.intersect1d(run.curve[0], other.curve[0], return_indices=True)
            if np.all((run.curve[1][mine] == other.curve[1][theirs]) | (steps > (np.inf if until is None else until))):
                note(f"{run.folder} repeats {other.folder}, so seed {run.seed} counts once.")
                break
            both = f"{other.folder} and {run.folder} are both seed {run.seed}"
            if all(settings_of(run).get(key) == settings_of(other).get(key) for key in pool):
                raise BenchmarkError(f"{both} of one experiment, with different results. Leave one of them out.")
            note(f"{both}, and both count, because they differ in a pooled setting.")
        else:
            kept[run.seed].append(run)
    return [run for seed in sorted(kept) for run in kept[seed]]


def note_differences(groups: list[Group]) -> None:
    """Say what the labels don't."""
    values = defaultdict(set)
    for group in groups:
        if len({json.dumps(run.config.get("versions")) for run in group.runs}) > 1:
            note(f"The seeds of {group.label} on {group.env} ran on different versions of the libraries.")
        for key, value in settings_of(group.runs[0]).items():
            if key in USUALLY_COMMON and group.algorithm != "sac" and f"{key}=" not in group.label:
                values[group.env, key].add((value, group.label))
    for (env, key), seen in values.items():
        if len(dict(seen)) > 1:
            note(f"On {env}, {key} is {', '.join(f'{value} for {label}' for value, label in sorted(seen))}.")


def names_of(run: Run, pool: Collection[str]) -> tuple[str, str, str]:
    """The environment, the algorithm, and the experiment's name if the user chose one."""
    env = re.sub(r"-v\d+$", "", run.env_id) if "env_version" in pool else run.env_id
    if run.config.get("env_kwargs") and "env_kwargs" not in pool:
        env += f" {json.dumps(run.config['env_kwargs'], sort_keys=True)}"
    algorithm = run.algorithm
    if run.config.get("operator", "softmax") != "softmax":
        algorithm = run.config["operator"] if algorithm == "sd2" else f"{algorithm} {run.config['operator']}"
    name = run.config.get("exp_name", "")
    return env, algorithm, "" if "exp_name" in pool or name.removesuffix("_continuous") == run.algorithm else name


def natural(text: str) -> list[Any]:
    return [float(part) if i % 2 else part for i, part in enumerate(re.split(r"(\d+\.?\d*(?:e[-+]\d+)?)", text))]


def group_runs(runs: list[Run], pool: Collection[str] = (), until: int | None = None) -> list[Group]:
    """Runs that differ only in `pool` settings share a group. Looked at `until` a step, their length doesn't matter."""
    pool = {name.replace("-", "_") for name in pool}
    entries = [(run, settings_of(run), *names_of(run, pool)) for run in runs]
    known = {key for _, settings, *_ in entries for key in settings} - {"seed", "algorithm", "operator", "env_id"}
    if unknown := pool - known:
        raise BenchmarkError(f"Can't pool {', '.join(sorted(unknown))}. Choose from {', '.join(sorted(known))}.")

    values = defaultdict(set)
    listed = sorted(known - NAMING - pool - (set() if until is None else {"total_timesteps"}))
    for _, settings, env, algorithm, name in entries:
        for key in listed:
            values[env, None if key in COMMON else (algorithm, name), key].add(settings.get(key))
    varying = {(owner, key) for (_, owner, key), seen in values.items() if len(seen) > 1}

    groups: dict[tuple[str, ...], Group] = {}
    for run, settings, env, algorithm, name in entries:
        apart = [key for key in listed if key in settings and {(None, key), ((algorithm, name), key)} & varying]
        state = "unfinished" if until is None and not run.finished else ""
        details = ", ".join(filter(None, [name, *(f"{key}={settings[key]}" for key in apart), state]))
        label = NAMES.get(algorithm, algorithm) + (f" ({details})" if details else "")
        groups.setdefault((env, algorithm, name, details), Group(env, label, algorithm, [])).runs.append(run)
    for group in groups.values():
        group.runs = once_each(group.runs, pool, until)
    note_differences(list(groups.values()))
    rank = defaultdict(lambda: len(NAMES), {algorithm: i for i, algorithm in enumerate(NAMES)})
    return sorted(groups.values(), key=lambda group: (group.env, rank[group.algorithm], natural(group.label)))
