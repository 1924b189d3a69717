"""Made-up results with known values, and `compare` on them."""

import json
from pathlib import Path

import pytest

from helpers import benchmark
from sd3_benchmark.results.curves import Curves
from sd3_benchmark.results.display import plots
from sd3_benchmark.results.display.tables import read_csv


@pytest.fixture
def unrendered(monkeypatch):
    """The figures by name. Their files stay empty, which saves most of a comparison's time."""
    drawn = {}

    def keep(figure, name):
        drawn[name] = figure
        return {f"{name}.png": b"", f"{name}.pdf": b""}

    monkeypatch.setattr(plots, "render", keep)
    return drawn


def fake_run(final, algorithm="sd3", seed=0, folder=None, source="pass", steps=(0, 50, 100), **settings):
    """Its two episodes lie 1 either side of a line that rises from 0 to `final` at step 100."""
    folder = Path(folder or f"runs/{len(list(Path().glob('runs/*')))}")
    folder.mkdir(parents=True)
    config = {"format_version": 1, "algorithm": algorithm, "env_id": "Hopper-v4", "seed": seed, "total_timesteps": 100}
    config |= {"exp_name": f"{algorithm}_continuous", "beta": 0.05, "gamma": 0.99, "eval_frequency": 50}
    (folder / "config.json").write_text(json.dumps(config | {"run_id": str(folder)} | settings))
    rows = [f"{step},{i},{final * step / 100 + offset},9\n" for step in steps for i, offset in enumerate((-1, 1))]
    (folder / "eval.csv").write_text("step,episode,return,length\n" + "".join(rows))
    (folder / "timing.csv").write_text("step,seconds\n" + "".join(f"{step},{36 * step}\n" for step in steps))
    (folder / f"{algorithm}_continuous.py").write_text(source)
    return folder


def compare(*arguments):
    """The label, the number of seeds and the mean in each row of the summary."""
    benchmark("compare", "runs", *arguments)
    return [(row["algorithm"], int(row["n"]), float(row["mean"])) for row in table("summary")]


def table(name):
    return read_csv(Path(f"figures/{name}.csv"))


def written_curves():
    return Curves.from_rows(table("evaluations"))


def cells(name="summary.md"):
    """Every line of the Markdown or LaTeX tables, with single spaces."""
    return [" ".join(line.split()) for line in Path("figures", name).read_text(encoding="utf-8").splitlines()]
