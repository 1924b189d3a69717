"""Read other code's results from CSV files with the columns algorithm, env_id, seed, step and return."""

import csv
import math
import re
import unicodedata
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

import numpy as np

from sd3_benchmark import BenchmarkError
from sd3_benchmark.console import note
from sd3_benchmark.results.labels import NAMES, Setup
from sd3_benchmark.results.runs import Series
from sd3_benchmark.results.sources.result import EVALUATION, LeftOut, Result

KEYS = ["algorithm", "env_id", "seed", "step"]
OUR_ALGORITHMS = {name.casefold(): algorithm for algorithm, name in NAMES.items()} | {key: key for key in NAMES}
THOUSANDS = re.compile(r"[1-9]\d{0,2}(\.\d{3})+")  # 5.000 is five to some, and five thousand to others
HOW_TO_SAVE = "Save it as CSV in UTF-8, with commas, and with the columns' names in the first line."


class Seed(NamedTuple):
    algorithm: str
    env_id: str
    seed: int


class Episode(NamedTuple):
    step: int
    name: str


@dataclass
class Line:
    place: str
    cells: dict[str, str]

    def refusal(self, column: str, rule: str) -> BenchmarkError:
        return BenchmarkError(f"{self.place}: {column} is {self.cells[column]!r}, but must be {rule}.")

    def text(self, column: str) -> str:
        """Without the differences that nobody can see, which would split a run in two."""
        if not self.cells[column]:
            raise self.refusal(column, "filled in on every line")
        return " ".join(unicodedata.normalize("NFC", self.cells[column]).split())

    def number(self, column: str) -> float:
        try:
            value = float(self.cells[column])
        except ValueError:
            value = math.nan
        if not math.isfinite(value):
            raise self.refusal(column, "a plain number, such as -1234.5")
        return value

    def whole(self, column: str) -> int:
        value = self.number(column)
        if value < 0 or not value.is_integer() or THOUSANDS.fullmatch(self.cells[column]):
            raise self.refusal(column, "a whole number without separators, such as 5000")
        return int(value)


def lines_of(path: Path, column: str) -> Iterator[Line]:
    try:
        with path.open(newline="", encoding="utf-8-sig") as file:
            rows = list(csv.reader(file, skipinitialspace=True))
    except (UnicodeDecodeError, csv.Error) as error:
        raise BenchmarkError(f"Can't read {path}: {error}. {HOW_TO_SAVE}") from error
    filled = {number: [cell.strip() for cell in row] for number, row in enumerate(rows, 1) if "".join(row).strip()}
    first = filled.pop(min(filled)) if filled else []
    header = [name.casefold() for name in first]
    required = [*KEYS, "return"] if column == "return" else KEYS
    if any(header.count(name) != 1 for name in required) or header.count(column) > 1:
        found = ",".join(first)[:80]
        raise BenchmarkError(f"{path} needs the columns {','.join(required)} once each, not {found!r}. {HOW_TO_SAVE}")
    if column not in header:
        raise LeftOut(f"it has no column {column}")
    if not filled:
        raise BenchmarkError(f"{path} has no line below its header.")
    for number, cells in filled.items():
        place = f"{path}, line {number}"
        if len(cells) < len(header) or any(cells[len(header) :]):
            advice = "Write numbers with a decimal point and no other separator."
            raise BenchmarkError(f"{place} has {len(cells)} cells under {len(header)} columns. {advice}")
        if cells != first:  # files that were joined repeat their header
            yield Line(place, dict(zip(header, cells, strict=False)))


def episodes_of(lines: list[Line], column: str) -> dict[Episode, float]:
    """One seed's values. Without an `episode` column, neighbouring lines at one step are one evaluation's episodes."""
    values: dict[Episode, float] = {}
    previous_step = None
    position = 0
    for line in lines:
        step = line.whole("step")
        position = position + 1 if step == previous_step else 0
        previous_step = step
        value = line.number(column)
        episode = Episode(step, line.cells.get("episode", str(position)))
        if values.setdefault(episode, value) != value:
            advice = "Give each run a seed or an algorithm of its own, and episodes an `episode` column."
            raise BenchmarkError(f"{line.place} gives this seed another {column} at step {step}. {advice}")
    return values


def read(path: Path, metric: str) -> list[Result]:
    """Each seed in the file, whose length is the step of its last line."""
    column = "return" if metric == EVALUATION else metric.casefold()
    seeds = defaultdict(list)
    for line in lines_of(path, column):
        name = line.text("algorithm")
        algorithm = OUR_ALGORITHMS.get(name.casefold(), name)
        seeds[Seed(algorithm, line.text("env_id"), line.whole("seed"))].append(line)

    results = []
    unmarked_episodes = False
    for seed, lines in seeds.items():
        episodes = episodes_of(lines, column)
        series = Series.of_means(np.array([episode.step for episode in episodes]), np.array([*episodes.values()]))
        if len(episodes) > len(series.steps) and "episode" not in lines[0].cells:
            unmarked_episodes = True
        config = seed._asdict() | {"total_timesteps": int(series.steps[-1])}
        results.append(Result(path, Setup(config, origin="CSV"), series))
    if unmarked_episodes:
        note(f"{path} has several lines for one seed and step. They are averaged, as the episodes of one evaluation.")
    return results
