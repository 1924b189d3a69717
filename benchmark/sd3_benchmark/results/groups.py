"""Sort results into groups of seeds that may be averaged."""

import json
from collections import defaultdict
from collections.abc import Collection
from dataclasses import dataclass

import numpy as np

from sd3_benchmark import BenchmarkError
from sd3_benchmark.console import note
from sd3_benchmark.results.labels import Name, checked_pool, name_all, usual_order
from sd3_benchmark.results.sources.result import Result


@dataclass
class Group:
    name: Name
    results: list[Result]


def agree(first: Result, second: Result) -> bool:
    shared, mine, theirs = np.intersect1d(first.series.steps, second.series.steps, return_indices=True)
    return len(shared) > 0 and np.array_equal(first.series.values[mine], second.series.values[theirs])


def counts(result: Result, earlier: list[Result], pool: Collection[str]) -> bool:
    """Whether a result adds to the earlier ones of its seed. Only pooling may bring different ones together."""
    for other in earlier:
        if agree(result, other):
            note(f"{result.path} repeats {other.path}, so seed {result.seed} counts once.")
            return False
        both = f"{other.path} and {result.path} are both seed {result.seed}"
        if all(result.setup.settings.get(key) == other.setup.settings.get(key) for key in pool):
            raise BenchmarkError(f"{both} of one experiment, with different results. Leave one of them out.")
        note(f"{both}, and both count, because they differ in a pooled setting.")
    return True


def once_each(results: list[Result], pool: Collection[str]) -> list[Result]:
    by_seed: dict[int, list[Result]] = defaultdict(list)
    for result in results:
        if counts(result, by_seed[result.seed], pool):
            by_seed[result.seed].append(result)
    return [result for seed in sorted(by_seed) for result in by_seed[seed]]


def group_results(results: list[Result], pool: Collection[str] = (), any_length: bool = False) -> list[Group]:
    """Results that differ only in `pool` settings share a group. So do those of `any_length`, once cut to one step."""
    setups = [result.setup for result in results]
    pool = checked_pool(setups, pool)
    names = name_all(setups, pool | {"total_timesteps"} if any_length else pool)
    members = defaultdict(list)
    for name, result in zip(names, results, strict=True):
        members[name].append(result)

    groups = [Group(name, once_each(members[name], pool)) for name in sorted(members, key=usual_order)]
    for group in groups:
        versions = {json.dumps(result.setup.config.get("versions")) for result in group.results}
        if len(versions - {"null"}) > 1:
            note(f"The seeds of {group.name.label} on {group.name.env} ran on different versions of the libraries.")
    return groups
