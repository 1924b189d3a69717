"""The published results: their figures follow from their tables."""

import runpy
import shutil

from helpers import ROOT

RESULTS = ROOT / "benchmark/results"


def figures(folder):
    return {path.relative_to(folder) for path in folder.rglob("*.png")}


def test_one_command_redraws_every_published_figure_from_the_tables(tmp_path):
    copy = shutil.copytree(RESULTS, tmp_path / "results", ignore=shutil.ignore_patterns("*.png", "*.pdf"))
    runpy.run_path(str(copy / "redraw.py"), run_name="__main__")
    assert figures(copy) == figures(RESULTS) != set()
