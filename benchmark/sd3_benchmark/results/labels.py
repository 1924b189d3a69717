"""Say which runs may be averaged, by giving them one name. This needs their settings and nothing else."""

import json
import re
from collections import defaultdict
from collections.abc import Collection, Hashable, Iterable, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple

from sd3_benchmark import BenchmarkError
from sd3_benchmark.console import note
from sd3_benchmark.scripts import ALGORITHMS
from sd3_extras.settings import essential, shareable

NAMES = ALGORITHMS | {"logsumexp": "Deterministic SAC"}
# These say what a run is, and can't be pooled.
IDENTIFYING = {"seed", "algorithm", "operator", "env_id"}
# These show in a name in other ways than as `key=value`.
UNLISTED = IDENTIFYING | {"exp_name", "env_kwargs", "env_version"}
# All our algorithms have the same default for these, so a difference shows even between two algorithms.
COMMON = ("gamma", "tau", "learning_starts", "buffer_size", "eval_frequency", "eval_episodes")
# Likewise for all but SAC, and only where the user meant to: these get a note.
USUALLY_COMMON = ("hidden_sizes", "batch_size", "learning_rate", "exploration_noise", "policy_noise", "noise_clip")


def as_text(value: Any) -> str:
    return value if isinstance(value, str) else json.dumps(value, sort_keys=True, ensure_ascii=False)


@dataclass
class Setup:
    """What was trained. A setting that `config` lacks is no difference."""

    config: dict[str, Any]  # as in config.json; it needs `algorithm` and `env_id`
    code: Collection[str] = ()  # the `sd3_extras.code.identity` of each script that trained it
    origin: str = ""  # for results from other code, their kind: CSV or CleanRL
    unfinished: bool = False  # this keeps it apart from the finished runs

    @cached_property
    def settings(self) -> dict[str, Any]:
        script = "+".join(sorted(self.code)) or "unknown"
        own = {} if self.origin else {"script": script}
        return essential(self.config) | own | {"env_version": self.config["env_id"]}

    @property
    def algorithm(self) -> str:
        algorithm = self.config["algorithm"]
        operator = self.config.get("operator", "softmax")
        if operator == "softmax":
            return algorithm
        return operator if algorithm == "sd2" else f"{algorithm} {operator}"

    def shown(self, key: str) -> str:
        return as_text(shareable(self.settings[key], key))


class Name(NamedTuple):
    env: str
    label: str
    algorithm: str


class Family(NamedTuple):
    """Runs among which any difference in a setting is worth a label."""

    algorithm: str
    exp_name: str
    origin: str


class Task(NamedTuple):
    module: str
    env_id: str
    kwargs: str  # as JSON, or empty


def told_apart(names: dict[Any, str]) -> dict[Any, str]:
    """Number the things that would go by one name because they differ only in a hidden value."""
    namesakes = defaultdict(list)
    for thing, name in names.items():
        namesakes[name].append(thing)
    numbered: dict[Any, str] = {}
    for name, things in namesakes.items():
        if len(things) > 1:
            note(f"{name} comes in {len(things)} kinds, which differ in a value that is hidden. --pool merges them.")
            numbered |= {thing: f"{name} #{number}" for number, thing in enumerate(things, 1)}
    return names | numbered


def task_of(setup: Setup, pool: Collection[str] = ()) -> Task:
    module, _, env_id = setup.config["env_id"].rpartition(":")
    if "env_version" in pool:
        module = ""
        env_id = re.sub(r"-v\d+$", "", env_id)
    kwargs = None if "env_kwargs" in pool else setup.config.get("env_kwargs")
    return Task(module, env_id, as_text(kwargs) if kwargs else "")


def env_names(setups: Sequence[Setup], pool: Collection[str] = ()) -> list[str]:
    """Each run's environment, with its keyword arguments, and with its module only where that tells two apart."""
    tasks = [task_of(setup, pool) for setup in setups]
    ours = defaultdict(set)
    for setup, task in zip(setups, tasks, strict=True):
        if not setup.origin:
            ours[task.env_id].add(task)
    for i, setup in enumerate(setups):
        if setup.origin and len(ours[tasks[i].env_id]) == 1:
            (tasks[i],) = ours[tasks[i].env_id]  # other code's results name neither a module nor keyword arguments

    names = {}
    distinct = dict.fromkeys(tasks)
    for task in distinct:
        ambiguous = any(other.env_id == task.env_id and other.module != task.module for other in distinct)
        name = f"{task.module}:{task.env_id}" if ambiguous and task.module else task.env_id
        names[task] = f"{name} {as_text(shareable(json.loads(task.kwargs)))}" if task.kwargs else name
    names = told_apart(names)
    return [names[task] for task in tasks]


def families_of(setups: Sequence[Setup], pool: Collection[str]) -> list[Family]:
    ours = {setup.algorithm for setup in setups if not setup.origin}
    families = []
    for setup in setups:
        exp_name = setup.config.get("exp_name", "")
        if "exp_name" in pool or exp_name.removesuffix("_continuous") == setup.config["algorithm"]:
            exp_name = ""
        origin = setup.origin
        if origin == "CSV" and (setup.algorithm not in ours or "script" in pool):
            origin = ""  # its author chose the name
        families.append(Family(setup.algorithm, exp_name, origin))
    return families


def differences(setups: Sequence[Setup], envs: list[str], families: list[Family], keys: list[str]) -> list[list[str]]:
    """For each run, the settings in which it differs from a run that a reader would take for its like."""

    def circle(setup: Setup, family: Family, key: str) -> Hashable:
        return "ours" if key in COMMON and not setup.origin else family

    values = defaultdict(set)
    for setup, env, family in zip(setups, envs, families, strict=True):
        for key in setup.settings.keys() & keys:
            values[env, circle(setup, family, key), key].add(as_text(setup.settings[key]))
    varying = {(owner, key) for (_, owner, key), seen in values.items() if len(seen) > 1}
    return [
        [key for key in keys if key in setup.settings and (circle(setup, family, key), key) in varying]
        for setup, family in zip(setups, families, strict=True)
    ]


def note_unlabelled(setups: Sequence[Setup], names: list[Name]) -> None:
    """Say where two algorithms differ in a setting that they usually share."""
    values: dict[Hashable, dict[str, str]] = defaultdict(dict)
    for name, setup in dict(zip(names, setups, strict=True)).items():
        keys = COMMON if name.algorithm == "sac" else COMMON + USUALLY_COMMON
        for key in keys:
            if key in setup.settings and f"{key}=" not in name.label:
                values[f"On {name.env}, {key}"][name.label] = setup.shown(key)
    for subject, by_label in values.items():
        if len(set(by_label.values())) > 1:
            note(f"{subject} is {', '.join(f'{value} for {label}' for label, value in by_label.items())}.")


def checked_pool(setups: Sequence[Setup], pool: Iterable[str]) -> set[str]:
    known = {key for setup in setups for key in setup.settings} - IDENTIFYING | {"script", "total_timesteps"}
    keys = {name.replace("-", "_") for name in pool}
    if keys - known:
        raise BenchmarkError(f"Can't pool {', '.join(sorted(keys - known))}. Choose from {', '.join(sorted(known))}.")
    return keys


def name_all(setups: Sequence[Setup], pool: Iterable[str] = ()) -> list[Name]:
    """A name for each run, with what sets it apart and no secret. Runs that differ only in `pool` share one."""
    pool = checked_pool(setups, pool)
    envs = env_names(setups, pool)
    families = families_of(setups, pool)
    listed = sorted({key for setup in setups for key in setup.settings} - UNLISTED - pool)

    kinds = []
    labels = {}
    for setup, family, keys in zip(setups, families, differences(setups, envs, families, listed), strict=True):
        kind = (family, setup.unfinished, as_text({key: setup.settings[key] for key in keys}))
        kinds.append(kind)
        if kind not in labels:
            settings = [f"{key}={setup.shown(key)}" for key in keys]
            details = [family.origin, family.exp_name, *settings, "unfinished" if setup.unfinished else ""]
            remark = ", ".join(filter(None, details))
            title = NAMES.get(family.algorithm, family.algorithm)
            labels[kind] = f"{title} ({remark})" if remark else title
    labels = told_apart(labels)

    names = [Name(env, labels[kind], setup.algorithm) for env, kind, setup in zip(envs, kinds, setups, strict=True)]
    note_unlabelled(setups, names)
    return names


def natural(text: str) -> list[Any]:
    parts = re.split(r"(\d+\.?\d*(?:e[-+]\d+)?)", text)
    return [float(part) if i % 2 else part for i, part in enumerate(parts)]


def usual_order(name: Name) -> list[Any]:
    """A sort key: our algorithms in the paper's order and then others, and within one, numbers by their value."""
    rank = list(NAMES).index(name.algorithm) if name.algorithm in NAMES else len(NAMES)
    return [rank, natural(name.label), name.env]
