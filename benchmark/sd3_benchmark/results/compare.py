"""`sd3-benchmark compare`: tables and learning curves from run folders."""

import itertools
import math
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

import numpy as np
from tyro.conf import Positional

from sd3_benchmark import BenchmarkError
from sd3_benchmark.results import stats, tables
from sd3_benchmark.results.curves import Curves, draw
from sd3_benchmark.results.groups import group_runs, note
from sd3_benchmark.results.runs import Run, find_runs
from sd3_benchmark.results.tables import Row


@dataclass
class Args:
    """Print the final returns with 95% intervals across seeds, and write the tables and the learning curves."""

    folders: Positional[tuple[Path, ...]]  # run folders, or folders that hold them at any depth
    out: Path = Path("figures")  # the folder for the tables and plots
    last: int = 1  # a run's final return is the mean of this many evaluations
    at_step: int | None = None  # compare all runs, finished or not, as they were at this step
    solved: float | None = None  # also give the share of seeds whose final return is at least this
    pool: tuple[str, ...] = ()  # average over runs that differ in these settings, in env_version or in script
    x_axis: Literal["steps", "time"] = "steps"  # what the curves run along
    smooth: bool = False  # smooth the curves as the paper does, over 50,000 steps
    paper: bool = False  # mark the paper's published returns, and smooth the curves to match


def usable(runs: list[Run], at_step: int | None) -> list[Run]:
    kept = []
    for run in runs:
        if run.finished if at_step is None else at_step in run.curve[0]:
            kept.append(run)
        elif at_step is None:
            note(f"Left out {run.folder}: unfinished, at step {run.last_step} of {run.total_timesteps}.")
        else:
            note(f"Left out {run.folder}: it has no evaluation at step {at_step}.")
    if not kept:
        raise BenchmarkError("No run is left to compare. Finish them, or choose an --at-step that they have reached.")
    return kept


def final_returns(curves: Curves, last: int) -> np.ndarray:
    if last > len(curves.steps):
        raise BenchmarkError(f"{curves.label} on {curves.env} has {len(curves.steps)} evaluations. Lower --last.")
    return curves.returns[:, -last:].mean(axis=1)


def with_interval(name: str, estimate: tuple) -> Row:
    return dict(zip((name, "ci_low", "ci_high"), map(float, estimate), strict=True))


def summary(curves: list[Curves], last: int, solved: float | None = None) -> list[Row]:
    rows = []
    for c in curves:
        finals = final_returns(c, last)
        row = {"env": c.env, "algorithm": c.label, "step": int(c.steps[-1]), "n": len(finals)}
        spread = float(finals.std(ddof=1)) if len(finals) > 1 else math.nan
        rows.append(row | with_interval("mean", stats.mean_interval(finals)) | {"sd": spread})
        if solved is not None:
            rows[-1]["solved_percent"] = 100 * float(np.mean(finals >= solved))
    return rows


def normalised_scores(curves: list[Curves], last: int) -> dict[str, list[np.ndarray]]:
    """By label and then environment, the final returns scaled so that the worst run there is 0 and the best is 1."""
    envs = {env: {c.label: c for c in here} for env, here in itertools.groupby(curves, lambda c: c.env)}

    def covering(labels: list[str]) -> list[str]:
        return [env for env, here in envs.items() if here.keys() >= set(labels)]

    labels = max(map(list, envs.values()), key=lambda labels: (len(labels) - 1) * len(covering(labels)))
    if len(labels) < 2:
        return {}
    if others := [label for label in dict.fromkeys(c.label for c in curves) if label not in labels]:
        note(f"The aggregates leave out {'; '.join(others)}, which some environments lack.")
    scores: dict[str, list[np.ndarray]] = {}
    for env, here in envs.items():
        if missing := [label for label in labels if label not in here]:
            note(f"The aggregates leave out {env}, which lacks {'; '.join(missing)}.")
        elif len({here[label].steps[-1] for label in labels}) > 1:
            note(f"The aggregates leave out {env}, whose runs differ in length. Use --at-step.")
        else:
            finals = {label: final_returns(here[label], last) for label in labels}
            worst, best = min(map(np.min, finals.values())), max(map(np.max, finals.values()))
            for label, values in finals.items():
                scaled = (values - worst) / (best - worst) if best > worst else np.full_like(values, 0.5)
                scores.setdefault(label, []).append(scaled)
    return scores


def aggregates(scores: dict[str, list[np.ndarray]]) -> dict[str, list[Row]]:
    iqm = [
        {"algorithm": label, "environments": len(x), "n": sum(map(len, x))}
        | with_interval("iqm", stats.interquartile_mean(x))
        for label, x in scores.items()
    ]
    improvement = [
        {"algorithm": x, "over": y}
        | with_interval("probability", stats.probability_of_improvement(scores[x], scores[y]))
        for y, x in itertools.combinations(scores, 2)
    ]
    return {"iqm": iqm, "improvement": improvement}


def readable(row: Row, digits: int) -> Row:
    def number(value: float) -> str:
        return "" if math.isnan(value) else f"{value:.{digits}f}"

    result = {key: number(value) if isinstance(value, float) else value for key, value in row.items()}
    low, high = result.pop("ci_low"), result.pop("ci_high")
    return result | {"95% interval": low and f"{low} to {high}"}


def main(args: Args) -> None:
    if not args.folders or args.last < 1:
        raise BenchmarkError("Name at least one folder, and keep --last at 1 or more.")
    if args.paper and args.x_axis == "time":
        raise BenchmarkError("The paper gives no wall times. Drop --paper or --x-axis time.")
    groups = group_runs(usable(find_runs(args.folders), args.at_step), args.pool, args.at_step)
    curves = [Curves.of(group, args.at_step, args.x_axis == "time") for group in groups]
    results = {"summary": summary(curves, args.last, args.solved)} | aggregates(normalised_scores(curves, args.last))

    args.out.mkdir(parents=True, exist_ok=True)
    shown = []
    for name, rows in results.items():
        if rows:
            tables.write_csv(args.out / f"{name}.csv", rows)
            shown.append([readable(row, 1 if name == "summary" else 2) for row in rows])
        else:
            (args.out / f"{name}.csv").unlink(missing_ok=True)  # an earlier comparison's would pass for this one's
    tables.write_csv(args.out / "evaluations.csv", [row for c in curves for row in c.rows()])
    (args.out / "summary.md").write_text(text := "\n".join(map(tables.markdown, shown)), encoding="utf-8")
    (args.out / "summary.tex").write_text("\n".join(map(tables.latex, shown)), encoding="utf-8")
    print(text)
    draw(curves, args.out, args.smooth or args.paper, args.paper)
    print(f"Wrote the tables and plots to {args.out}.")
