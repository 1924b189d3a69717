"""Redo every published figure and number from the tables in this folder: `python benchmark/results/redraw.py`."""

import shutil
import tempfile
from pathlib import Path

import pages

from sd3_benchmark.analyses import bias, landscape, theory
from sd3_benchmark.results.curves import Curves
from sd3_benchmark.results.display import figures, plots
from sd3_benchmark.results.display.tables import read_csv

HERE = Path(__file__).parent
ROOT = HERE.parents[1]
# The paper's smoothing trails by up to 40,000 steps, which would hide most of what a shorter run has learned.
SHORTEST_BESIDE_THE_PAPER = 100_000


def draw_curves(table: Path) -> None:
    curves = Curves.from_rows(read_csv(table))
    with_paper = min(one.steps[-1] for one in curves) >= SHORTEST_BESIDE_THE_PAPER
    look = figures.Look(band="se", paper=with_paper)
    plots.save(figures.learning_curves(curves, look), table.parent, "curves")


if __name__ == "__main__":
    pages.fill(ROOT / "README.md")
    pages.fill(ROOT / "docs/results.md")
    for table in HERE.rglob("evaluations.csv"):
        draw_curves(table)
    for table in HERE.rglob("bias.csv"):
        bias.draw(read_csv(table), table.parent)
    for table in HERE.rglob("perturbations.csv"):
        landscape.draw(read_csv(table), read_csv(table.with_name("interpolation.csv")), table.parent)
    with tempfile.TemporaryDirectory() as scratch:  # it needs no runs, so its tables aren't kept
        theory.main(theory.Args(out=Path(scratch)))
        shutil.copy(Path(scratch, "theory.png"), HERE)
