"""The paper's published learning curves, and its way to smooth them."""

import csv
import re
from functools import cache
from pathlib import Path

import numpy as np

from sd3_benchmark.results.curves import Curves
from sd3_benchmark.results.runs import Series

# The paper's value at step t is the mean of the evaluations from t - BEFORE to t + AFTER.
BEFORE = 40_000
AFTER = 5_000
LENGTH = 1_000_000
SPACING = 25_000  # between the values that we quote


@cache
def table() -> list[dict[str, str]]:
    lines = Path(__file__).with_name("paper_returns.csv").read_text(encoding="utf-8").splitlines()
    return list(csv.DictReader(line for line in lines if not line.startswith("#")))


def published(env: str, algorithm: str) -> Series | None:
    """The paper's mean return, where it has this algorithm on some version of this environment."""
    task = re.sub(r"^[\w.]+:|-v\d+$", "", env)
    for row in table():
        if row["env"] == task and row["algorithm"] == algorithm:
            steps = np.arange(0, LENGTH + 1, SPACING)
            return Series(steps, np.array([row[str(step)] for step in steps], float))
    return None


def smoothed(curves: Curves) -> Curves:
    return curves.averaged(BEFORE, AFTER)


def last_comparable_step(end: int) -> int:
    """The last step that we quote at which a run of this length has the paper's whole window, or else 0."""
    if end >= LENGTH:
        return LENGTH
    return max(0, end - AFTER) // SPACING * SPACING
