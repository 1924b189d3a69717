"""Find where two runs that should be the same first part."""

from enum import Enum, auto
from pathlib import Path
from typing import NamedTuple

import torch
from torch import Tensor

from sd3_extras import folder
from sd3_extras.checkpoints import load_tensors


class Origin(Enum):
    ENVIRONMENT = auto()
    ACTING = auto()
    NETWORKS = auto()
    EVALUATION = auto()


class Difference(NamedTuple):
    step: int
    origin: Origin
    text: str


def same_bits(first: Tensor, second: Tensor) -> bool:
    return first.shape == second.shape and first.allclose(second, rtol=0, atol=0, equal_nan=True)


def in_transitions(first: Path, second: Path, columns: list[str]) -> Difference | None:
    """Where the buffer has a row for each step, in the usual layout."""
    checkpoints = [load_tensors(run_dir / "checkpoint.pt") for run_dir in (first, second)]
    tables = [checkpoint.get("rows", torch.empty(0)) for checkpoint in checkpoints]
    if any(rows.shape != (checkpoints[0]["steps"], len(columns)) for rows in tables):
        return None
    places = (tables[0] != tables[1]).nonzero().tolist()
    if not places:
        return None
    row, column = places[0]
    origin = Origin.ACTING if columns[column] == "action" else Origin.ENVIRONMENT
    values = " against ".join(f"{rows[row, column]:.8g}" for rows in tables)
    return Difference(row + 1, origin, f"the {columns[column]} of step {row + 1} is {values}")


def differing_tensor(first: Path, second: Path) -> str | None:
    ours = load_tensors(first)
    theirs = load_tensors(second)
    if ours.keys() != theirs.keys():
        return min(ours.keys() ^ theirs.keys())
    for name, tensor in ours.items():
        if isinstance(tensor, Tensor) and not same_bits(tensor, theirs[name]):
            return name
    return None


def in_weights(first: Path, second: Path, last_step: int) -> Difference | None:
    """Its step is the first at which they may have differed, which is just after the last snapshot that agrees."""
    agreed_until = 0
    for step, path in (folder.snapshots(first) | {last_step: first / "model.pt"}).items():
        name = differing_tensor(path, second / path.relative_to(first))
        if name:
            text = f"the weights part between steps {agreed_until} and {step}, as in {name}"
            return Difference(agreed_until + 1, Origin.NETWORKS, text)
        agreed_until = step
    return None


def in_evaluations(first: Path, second: Path) -> Difference | None:
    tables = [folder.read_table(run_dir, "eval.csv").splitlines() for run_dir in (first, second)]
    for ours, theirs in zip(*tables, strict=False):
        if ours != theirs:
            step = int(ours.partition(",")[0])
            return Difference(step, Origin.EVALUATION, f"eval.csv has the row {ours} against {theirs}")
    return None


def first_difference(first: Path, second: Path, columns: list[str], steps: int) -> Difference | None:
    """An evaluation counts only where training agrees. The weights are known only at snapshots, and so come second."""
    transition = in_transitions(first, second, columns)
    weights = in_weights(first, second, steps)
    if transition and weights and transition.origin is Origin.ACTING and weights.step <= transition.step:
        return Difference(weights.step, Origin.NETWORKS, f"{transition.text}, and {weights.text}")
    return transition or weights or in_evaluations(first, second)
