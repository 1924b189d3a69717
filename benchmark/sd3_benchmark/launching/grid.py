"""Turn a grid of algorithms, environments, seeds and swept flags into jobs, each with its folder."""

import itertools
import re
from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

from tyro.conf import UseAppendAction

from sd3_benchmark import BenchmarkError
from sd3_benchmark.console import note
from sd3_benchmark.launching.flags import Flag, refuse_unknown, settings_of
from sd3_benchmark.launching.job import Job
from sd3_benchmark.results.runs import Run
from sd3_benchmark.scripts import algorithm_of, find_script
from sd3_extras import code

SET_BY_THE_GRID = {"env_id": "--env-ids", "seed": "--seeds", "run_dir": "--out"}
LONGEST_PART = 80  # characters of a folder's name that one swept flag may take
OTHER_CODE = re.compile(r"__code\d+$")


@dataclass
class Grid:
    algorithms: tuple[str, ...] = ("sd3",)  # ddpg, sd2, td3, td3k, sac, sd3, or script files of your own
    env_ids: tuple[str, ...] = ("Hopper-v4",)  # the environments
    seeds: tuple[int, ...] = (0,)  # the seeds
    sweep: UseAppendAction[tuple[tuple[str, ...], ...]] = ()  # a flag's name and its values, such as: beta 0.01 0.1 1
    out: Path = Path("runs")  # the folder for the run folders and logs/


@dataclass
class Choice:
    """One value of a swept flag."""

    flag: Flag
    part: str  # of the folder's name


def plain(text: str) -> str:
    return re.sub(r"[^\w.-]", "_", text)


def part_of(flag: Flag) -> str:
    return plain("_".join(flag.words).removeprefix("--"))


def choices_of(name: str, values: Sequence[str]) -> list[Choice]:
    """Where a folder's name can't show a value, because it is secret or long, the value's position stands for it."""
    choices = []
    for position, value in enumerate(values, 1):
        flag = Flag.swept(name, value)
        part = part_of(flag.shown())
        if flag.shown() != flag or len(part) > LONGEST_PART:
            part = f"{part[:LONGEST_PART]}_{position}"
        choices.append(Choice(flag, part))
    return choices


def swept_axes(grid: Grid, fixed: list[Flag]) -> list[list[Choice]]:
    """The choices for each swept flag. The flags are sorted, so that their order doesn't change a folder's name."""
    if not (grid.algorithms and grid.env_ids and grid.seeds) or any(len(sweep) < 2 for sweep in grid.sweep):
        raise BenchmarkError("--algorithms, --env-ids and --seeds each need a value, and --sweep a flag and values.")
    axes = {}
    for name, *values in grid.sweep:
        choices = choices_of(name, values)
        flag = choices[0].flag
        if flag.setting in axes:
            raise BenchmarkError(f"{name} is swept twice. Give all its values to one --sweep.")
        if any(flag.setting == other.setting for other in fixed):
            raise BenchmarkError(f"{name} is both swept and fixed. Drop one.")
        if len(set(values)) < len(values):
            raise BenchmarkError(f"Two jobs would share a value of {name}. Remove the repeated one.")
        axes[flag.setting] = choices
    for setting in [*axes, *(flag.setting for flag in fixed)]:
        if setting in SET_BY_THE_GRID:
            raise BenchmarkError(f"The grid sets {setting} for each job. Use {SET_BY_THE_GRID[setting]}.")
    return [axes[setting] for setting in sorted(axes)]


def result_code(folder: Path) -> set[str]:
    """The code behind the result in a folder: none if it has neither a checkpoint nor a finished run."""
    try:
        run = Run(folder)
    except BenchmarkError:
        return set()  # the script starts there, or says why it can't
    has_result = run.finished or (folder / "checkpoint.pt").exists() or (folder / "model.pt").exists()
    return run.trained_by if has_result else set()


class Folders:
    """Gives out the run folders under --out, so that one never holds the results of two kinds of code."""

    def __init__(self, out: Path) -> None:
        self.out = out.absolute()
        self.existing = defaultdict(list)
        for folder in sorted(self.out.glob("*")):
            self.existing[OTHER_CODE.sub("", folder.name)].append(folder)
        self.passed_over = 0

    def choose(self, name: str, identity: str) -> Path:
        held = {folder: result_code(folder) for folder in self.existing.get(name, [])}
        for folder, identities in held.items():
            if identities == {identity}:
                return folder
        self.passed_over += any(held.values())
        others = (self.out / f"{name}__code{number}" for number in itertools.count(2))
        return next(folder for folder in itertools.chain([self.out / name], others) if not held.get(folder))


@dataclass
class Variant:
    """A script with one value for each of the swept flags that it has."""

    script: Path
    identity: str
    choices: Sequence[Choice]
    fixed: list[Flag]

    def job(self, env_id: str, seed: int, folders: Folders) -> Job:
        def named(parts: list[str]) -> str:
            return plain("__".join([env_id, algorithm_of(self.script), *parts, f"seed{seed}"]))

        name = named([part_of(choice.flag) for choice in self.choices])
        if name not in folders.existing:  # one that is there already stays in use, whatever its name shows
            name = named([choice.part for choice in self.choices])
        folder = folders.choose(name, self.identity)
        flags = [choice.flag for choice in self.choices] + self.fixed
        return Job(self.script, env_id, seed, folder, flags)


def variants_of(scripts: list[Path], axes: list[list[Choice]], fixed: list[Flag]) -> Iterator[Variant]:
    for script in scripts:
        settings = settings_of(script)
        identity = code.identity(script.read_bytes())
        own_axes = [axis for axis in axes if axis[0].flag.fits(settings)]
        own_flags = [flag for flag in fixed if flag.fits(settings)]
        for choices in itertools.product(*own_axes):
            yield Variant(script, identity, choices, own_flags)


def plan(grid: Grid, fixed: list[Flag]) -> list[Job]:
    """The jobs, seed by seed. A flag goes to the scripts that have it."""
    axes = swept_axes(grid, fixed)
    scripts = [find_script(name) for name in grid.algorithms]
    refuse_unknown(fixed + [axis[0].flag for axis in axes], [settings_of(script) for script in scripts])
    variants = list(variants_of(scripts, axes, fixed))

    folders = Folders(grid.out)
    jobs = [
        variant.job(env_id, seed, folders) for seed in grid.seeds for env_id in grid.env_ids for variant in variants
    ]
    for folder, count in Counter(job.folder for job in jobs).items():
        if count > 1:
            raise BenchmarkError(f"{count} jobs would share {folder}. Remove the repeated value, or rename a script.")
    if folders.passed_over:
        note(f"Other code trained {folders.passed_over} of these runs. They stay, and this code gets new folders.")
    return jobs
