"""A run folder's scalars as rows of wandb's history, one for each step."""

import csv
from collections import defaultdict
from pathlib import Path
from statistics import fmean

from sd3_extras import folder
from sd3_extras.events import EventReader, Point

STEP = "global_step"
EVALUATION = "eval/episodic_return"


def evaluations(run_dir: Path) -> dict[int, float]:
    """The mean return by step. eval.csv has every digit, and stays when the event files are deleted."""
    whole_lines, _, _ = folder.read_table(run_dir, "eval.csv").rpartition("\n")
    returns = defaultdict(list)
    for row in csv.DictReader(whole_lines.splitlines()):
        returns[int(row["step"])].append(float(row["return"]))
    return {step: fmean(values) for step, values in returns.items()}


class History:
    def __init__(self, run_dir: Path, next_step: int) -> None:
        self.run_dir = run_dir
        self.next_step = next_step
        self.reader = EventReader(run_dir)
        self.waiting: list[Point] = []

    def take(self, before: int) -> list[dict[str, float]]:
        """The rows from `next_step` up to the step before `before`. Each is given once."""
        steps = range(self.next_step, before)
        if not steps:
            return []
        points = self.reader.points_after(self.waiting)
        self.waiting = [point for point in points if point.step >= before]
        self.next_step = before

        rows: dict[int, dict[str, float]] = defaultdict(dict)
        for point in points:
            if point.step in steps and point.tag != EVALUATION:
                rows[point.step] |= {point.tag: point.value, "_timestamp": point.wall_time}
        for step, mean in evaluations(self.run_dir).items():
            if step in steps:
                rows[step][EVALUATION] = mean
        return [rows[step] | {STEP: step} for step in sorted(rows)]
