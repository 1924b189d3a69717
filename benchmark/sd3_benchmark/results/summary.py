"""The numbers of a comparison: final values by environment, aggregates across them, and ours beside the paper's."""

import itertools

import numpy as np

from sd3_benchmark import BenchmarkError
from sd3_benchmark.console import note
from sd3_benchmark.results import paper, stats
from sd3_benchmark.results.curves import Curves, by_env, labels_of
from sd3_benchmark.results.display.tables import Row

Scores = dict[str, list[np.ndarray]]  # by label, and then by environment and seed


def final_values(curves: Curves, last: int) -> np.ndarray:
    if last > len(curves.steps):
        raise BenchmarkError(f"{curves.label} on {curves.env} has {len(curves.steps)} evaluations. Lower --last.")
    return curves.values[:, -last:].mean(axis=1)


def columns(name: str, estimate: stats.Estimate) -> Row:
    return {name: float(estimate.value), "ci_low": float(estimate.low), "ci_high": float(estimate.high)}


def describe(curves: Curves, step: int, values: np.ndarray) -> Row:
    names = {"env": curves.env, "algorithm": curves.label, "step": int(step), "n": len(values)}
    return names | columns("mean", stats.mean_interval(values)) | {"sd": float(stats.spread(values, "sd"))}


def finals(curves: list[Curves], last: int, solved: float | None = None, sign: int = 1) -> list[Row]:
    """A row per environment and label. `sign` is -1 where lower is better."""
    rows = []
    for one in itertools.chain(*by_env(curves).values()):
        values = final_values(one, last)
        row = describe(one, one.steps[-1], values)
        if solved is not None:
            row["solved_percent"] = 100 * float(np.mean(sign * values >= sign * solved))
        rows.append(row | {"se": float(stats.spread(values, "se"))})
    return rows


def beside_the_paper(curves: list[Curves]) -> list[Row]:
    """Our returns by the paper's own measure, at the last step where both have it."""
    rows = []
    for one in itertools.chain(*by_env(curves).values()):
        theirs = paper.published(one.env, one.algorithm)
        step = paper.last_comparable_step(one.steps[-1])
        if theirs and step > 0 and step in one.steps:
            values = paper.smoothed(one).values[:, np.searchsorted(one.steps, step)]
            row = describe(one, step, values) | {"se": float(stats.spread(values, "se"))}
            rows.append(row | {"paper": float(theirs.values[step // paper.SPACING])})
    return rows


def comparable_labels(envs: dict[str, dict[str, Curves]]) -> list[str]:
    """The labels of one environment, chosen so that most comparisons remain across all of them."""

    def comparisons(labels: list[str]) -> int:
        return (len(labels) - 1) * sum(here.keys() >= set(labels) for here in envs.values())

    return max((list(here) for here in envs.values()), key=comparisons)


def normalised_scores(curves: list[Curves], last: int, sign: int = 1) -> Scores:
    """The final values, scaled so that in each environment the worst run is 0 and the best is 1."""
    envs = {env: {one.label: one for one in here} for env, here in by_env(curves).items()}
    labels = comparable_labels(envs)
    if len(labels) < 2:
        return {}
    others = [label for label in labels_of(curves) if label not in labels]
    if others:
        note(f"The aggregates leave out {'; '.join(others)}, which some environments lack.")
    scores: Scores = {}
    for env, here in envs.items():
        missing = [label for label in labels if label not in here]
        if missing:
            note(f"The aggregates leave out {env}, which lacks {'; '.join(missing)}.")
            continue
        if len({here[label].steps[-1] for label in labels}) > 1:
            note(f"The aggregates leave out {env}, whose runs differ in length. Use --at-step.")
            continue
        by_label = {label: sign * final_values(here[label], last) for label in labels}
        worst = min(values.min() for values in by_label.values())
        best = max(values.max() for values in by_label.values())
        for label, values in by_label.items():
            scaled = (values - worst) / (best - worst) if best > worst else np.full_like(values, 0.5)
            scores.setdefault(label, []).append(scaled)
    return scores


def interquartile_means(scores: Scores) -> list[Row]:
    rows = []
    for label, strata in scores.items():
        sizes = {"environments": len(strata), "n": sum(map(len, strata))}
        rows.append({"algorithm": label} | sizes | columns("iqm", stats.interquartile_mean(strata)))
    return rows


def improvements(scores: Scores) -> list[Row]:
    rows = []
    for earlier, later in itertools.combinations(scores, 2):
        chance = stats.probability_of_improvement(scores[later], scores[earlier])
        rows.append({"algorithm": later, "over": earlier} | columns("probability", chance))
    return rows
