"""The published results: their numbers and figures follow from their tables."""

import importlib
import re
import shutil
import subprocess
import sys

import numpy as np
import pytest

from helpers import ROOT
from sd3_benchmark.results.curves import Curves
from sd3_benchmark.results.display.tables import read_csv, write_csv

RESULTS = ROOT / "benchmark/results"
PAGES = ("README.md", "docs/results.md")


def figures(folder):
    return {path.relative_to(folder) for path in folder.rglob("*.png")}


def test_one_command_gives_every_published_number_and_figure_from_the_tables(tmp_path):
    copy = shutil.copytree(RESULTS, tmp_path / "benchmark/results", ignore=shutil.ignore_patterns("*.png", "*.pdf"))
    (tmp_path / "docs").mkdir()
    for page in PAGES:
        emptied, places = re.subn(r"(?s)(<!-- \w+ -->\n).*?(<!-- end -->)", r"\1\2", (ROOT / page).read_text())
        assert places > 0
        (tmp_path / page).write_text(emptied)
    subprocess.run([sys.executable, copy / "redraw.py"], check=True)
    assert figures(copy) == figures(RESULTS) != set()
    for page in PAGES:
        assert (tmp_path / page).read_text() == (ROOT / page).read_text()


@pytest.fixture
def pages(monkeypatch, tmp_path):
    """The module that writes the pages, on a folder without runs."""
    monkeypatch.syspath_prepend(RESULTS)
    module = importlib.import_module("pages")
    monkeypatch.setattr(module, "HERE", tmp_path)
    shutil.copy(RESULTS / "paper.csv", tmp_path)
    (tmp_path / "replicate").mkdir()
    return module


def make_up_runs(folder, offsets):
    """On all eight tasks, a seed's return is its offset plus a hundredth of the step."""
    rows = []
    for row in read_csv(folder / "paper.csv"):
        if not row["env"].endswith("-v4"):
            name = row["algorithm"]
            steps = np.arange(0, int(row["step"]) + 5_001, 5_000)
            values = np.add.outer(offsets[name], steps / 100)
            rows += Curves(row["env"], name.upper(), name, [0, 1, 2], steps, values).rows()
    write_csv(folder / "replicate/evaluations.csv", rows)


def test_the_replication_has_the_papers_smoothing_and_the_deviation_between_seeds(pages, tmp_path):
    make_up_runs(tmp_path, {"sd3": [100, 110, 120], "td3": [0, 20, 40]})
    lines = [[cell.strip() for cell in line.split("|")[1:-1]] for line in pages.replication().splitlines()[2:]]
    assert len(lines) == 8
    # The steps from 160,000 to 205,000 have a mean of 182,500.
    assert lines[0] == ["Hopper-v2", "200,000", "1,935 ± 10", "3", "2,587 ± 755", "1,845 ± 20", "3", "2,076 ± 880"]


@pytest.mark.parametrize(
    ("sd3", "verdict", "probability"),
    [([100, 110, 120], "shows", "1.00"), ([0, 20, 40], "doesn't show", "0.50"), ([-3, -2, -1], "doesn't show", "0.00")],
)
def test_the_lead_is_claimed_only_where_its_interval_is_above_a_half(pages, tmp_path, sd3, verdict, probability):
    make_up_runs(tmp_path, {"sd3": sd3, "td3": [0, 20, 40]})
    assert f"TD3 {verdict}** on the 8 tasks" in pages.lead()
    assert f"is {probability}, with a 95% interval" in pages.lead()


def test_an_algorithm_that_has_not_run_is_shown_so_and_supports_no_claim(pages, tmp_path):
    make_up_runs(tmp_path, {"sd3": [100, 110, 120], "td3": [0, 20, 40]})
    rows = read_csv(tmp_path / "replicate/evaluations.csv")
    write_csv(tmp_path / "replicate/evaluations.csv", [row for row in rows if row["algorithm"] == "td3"])
    assert pages.replication().count("not run") == 8
    assert "too few seeds" in pages.lead()
