"""Redraw every figure in this folder from the tables beside it: `python benchmark/results/redraw.py`."""

import shutil
import tempfile
from pathlib import Path

from sd3_benchmark.analyses import bias, landscape, theory
from sd3_benchmark.results import curves
from sd3_benchmark.results.tables import read_csv

HERE = Path(__file__).parent

if __name__ == "__main__":
    for table in HERE.glob("*/evaluations.csv"):
        groups = curves.Curves.from_rows(read_csv(table))
        paper = any(group.steps[-1] in curves.published(group.env, group.algorithm) for group in groups)
        curves.draw(groups, table.parent, smooth=paper, paper=paper)
    for table in HERE.glob("*/bias.csv"):
        bias.draw(read_csv(table), table.parent)
    for table in HERE.rglob("perturbations.csv"):
        landscape.draw(read_csv(table), read_csv(table.with_name("interpolation.csv")), table.parent)
    with tempfile.TemporaryDirectory() as scratch:  # it needs no runs, so its tables aren't kept
        theory.main(theory.Args(out=Path(scratch)))
        shutil.copy(Path(scratch, "theory.png"), HERE)
