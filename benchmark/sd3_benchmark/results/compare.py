"""`sd3-benchmark compare`: tables and learning curves from run folders and other code's results."""

import re
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Literal

from tyro.conf import Positional

from sd3_benchmark import BenchmarkError
from sd3_benchmark.results import summary
from sd3_benchmark.results.curves import Curves, by_env, labels_of, relabelled
from sd3_benchmark.results.display import figures, layouts, output, plots, tables
from sd3_benchmark.results.display.tables import Row, Table
from sd3_benchmark.results.groups import group_results
from sd3_benchmark.results.sources.collect import collect
from sd3_benchmark.results.sources.result import EVALUATION, TRAINING
from sd3_benchmark.results.sources.search import search
from sd3_benchmark.results.stats import Band

MEASURES = {EVALUATION: "Evaluation return", TRAINING: "Training return"}


@dataclass
class Args:
    """Print the final returns across seeds, and write the tables and the figures."""

    folders: Positional[tuple[Path, ...]]  # run folders (ours or CleanRL's), folders that hold them, and CSV files
    out: Path = Path("figures")  # the folder for the tables and figures
    metric: str = EVALUATION  # the TensorBoard scalar or CSV column to compare
    lower_is_better: bool = False  # for a --metric such as a loss or a cost
    last: int = 1  # a run's final value is the mean of this many evaluations
    at_step: int | None = None  # compare all runs, finished or not, as they were at this step
    solved: float | None = None  # also give the share of seeds whose final value reaches this
    pool: tuple[str, ...] = ()  # average over runs that differ in these settings, in env_version or in script
    labels: tuple[str, ...] = ()  # the labels to put first, in order; OLD=NEW also renames one
    band: Band = "ci"  # the spread in figures and tables: 95% interval, standard error or standard deviation
    x_axis: Literal["steps", "time"] = "steps"  # what the curves run along
    smooth: bool = False  # smooth the curves, over a twentieth of their length
    smooth_width: int | Literal["paper"] | None = None  # smooth over this many steps, or exactly as the paper does
    paper: bool = False  # add the paper's curves and returns, and smooth ours to match
    size: tuple[float, float] | None = None  # the figure's width and height in inches
    columns: int = 4  # panels in a row
    legend: figures.Legend = "below"  # where the shared legend goes

    @property
    def sign(self) -> int:
        return -1 if self.lower_is_better else 1

    @property
    def measure(self) -> str:
        return MEASURES.get(self.metric, self.metric)


def check(args: Args) -> None:
    if not args.folders:
        raise BenchmarkError("Name at least one folder or CSV file.")
    if min(args.last, args.columns) < 1 or (isinstance(args.smooth_width, int) and args.smooth_width < 1):
        raise BenchmarkError("--last, --columns and --smooth-width must be 1 or more.")
    if args.at_step is not None and args.at_step < 0:
        raise BenchmarkError("--at-step must be 0 or more.")
    if args.size and not all(1 <= inches <= 50 for inches in args.size):
        raise BenchmarkError("--size takes a width and a height in inches, each from 1 to 50.")
    if args.paper and (args.x_axis == "time" or args.metric != EVALUATION):
        raise BenchmarkError("The paper gives evaluation returns by step. Drop --paper, or --x-axis and --metric.")


def numbers_of(curves: list[Curves], args: Args) -> dict[str, list[Row]]:
    """The rows of each CSV file, by its name."""
    scores = summary.normalised_scores(curves, args.last, args.sign)
    return {
        "summary": summary.finals(curves, args.last, args.solved, args.sign),
        "paper": summary.beside_the_paper(curves) if args.paper else [],
        "iqm": summary.interquartile_means(scores),
        "improvement": summary.improvements(scores),
        "evaluations": [row for one in curves for row in one.rows()],
    }


def tables_of(numbers: dict[str, list[Row]], labels: list[str], args: Args) -> dict[str, Table]:
    measure = f"{args.measure} at the end" if args.last == 1 else f"{args.measure} over the last {args.last} points"
    printed = {"summary": layouts.finals(numbers["summary"], labels, measure, args.band, args.sign)}
    if args.solved is not None:
        printed["solved"] = layouts.solved(numbers["summary"], labels, args.solved)
    if numbers["paper"]:
        printed["paper"] = layouts.beside_the_paper(numbers["paper"], args.band)
    if numbers["iqm"]:
        printed["iqm"] = layouts.interquartile_means(numbers["iqm"])
        printed["improvement"] = layouts.improvements(numbers["improvement"])
    return printed


def figures_of(curves: list[Curves], numbers: dict[str, list[Row]], args: Args) -> dict[str, bytes]:
    smoothing: figures.Smoothing = args.smooth_width
    if args.smooth and not args.paper and smoothing is None:
        smoothing = "fitting"
    look = figures.Look(args.measure, args.band, smoothing, args.paper, args.size, args.columns, args.legend)
    styles = figures.styles_of(curves)
    files = plots.render(figures.learning_curves(curves, look, styles), "curves")
    envs = by_env(curves)
    if len(envs) > 1:
        for number, env in enumerate(envs, 1):
            name = re.sub(r"[^\w.-]+", "_", f"curves-{number}-{env[:60]}")
            files |= plots.render(figures.learning_curves(envs[env], replace(look, size=None), styles), name)
    if numbers["iqm"]:
        width = args.size[0] if args.size else None
        files |= plots.render(figures.aggregates(numbers["iqm"], numbers["improvement"], styles, width), "aggregates")
    return files


def main(args: Args) -> None:
    check(args)
    found = search(args.folders)
    results = collect(found, args.metric, args.at_step)
    groups = group_results(results, args.pool, any_length=args.at_step is not None)
    curves = relabelled([Curves.of(group, timed=args.x_axis == "time") for group in groups], args.labels)

    numbers = numbers_of(curves, args)
    printed = tables_of(numbers, labels_of(curves), args)
    markdown = "\n".join(table.markdown() for table in printed.values())
    print(markdown)

    files = {f"{name}.csv": tables.as_csv(rows) for name, rows in numbers.items() if rows}
    files |= {f"{name}.tex": table.latex().encode() for name, table in printed.items()}
    files["summary.md"] = markdown.encode()
    files |= figures_of(curves, numbers, args)
    output.write_all(args.out, files, found.files)
    print(f"Wrote the tables and figures to {args.out}.")
