"""Intervals across seeds, and the aggregates of Agarwal et al. (NeurIPS 2021) with their stratified bootstrap."""

from collections.abc import Sequence
from functools import lru_cache
from typing import Any, Literal, NamedTuple

import numpy as np
from scipy.special import stdtrit

RESAMPLES = 2000
Band = Literal["ci", "se", "sd"]
BAND_NAMES = {"ci": "95% interval", "se": "standard error", "sd": "standard deviation"}


class Estimate(NamedTuple):
    """Numbers or arrays. The bounds are NaN where they can't be known."""

    value: Any
    low: Any
    high: Any


def spread(values: np.ndarray, band: Band) -> Any:
    """Over the first axis: half of Student's 95% interval, the standard error, or the standard deviation."""
    n = len(values)
    if n < 2:
        return np.nan
    factors = {"ci": stdtrit(n - 1, 0.975) / np.sqrt(n), "se": 1 / np.sqrt(n), "sd": 1}
    return factors[band] * values.std(axis=0, ddof=1)


def mean_interval(values: np.ndarray, band: Band = "ci") -> Estimate:
    mean = values.mean(axis=0)
    half = spread(values, band)
    return Estimate(mean, mean - half, mean + half)


@lru_cache(maxsize=2)  # most algorithms have the same numbers of seeds
def resampled_weights(*sizes: int) -> list[np.ndarray]:
    """For strata of these sizes, their runs' weights: in row 0 equal, and in each other row those of one resample."""
    rng = np.random.default_rng(0)
    weights = []
    for n in sizes:
        resamples = rng.multinomial(n, np.full(n, 1 / n), RESAMPLES)
        weights.append(np.vstack([np.ones(n), resamples]) / n)
    return weights


def estimate(values: np.ndarray, strata: Sequence[np.ndarray]) -> Estimate:
    if min(map(len, strata)) < 2:
        return Estimate(float(values[0]), np.nan, np.nan)
    low, high = np.quantile(values[1:], [0.025, 0.975])
    return Estimate(float(values[0]), float(low), float(high))


def interquartile_mean(scores: Sequence[np.ndarray]) -> Estimate:
    """The mean of the middle half of the scores, given per environment. Every environment weighs the same."""
    pooled = np.concatenate(scores)
    order = pooled.argsort()
    weights = np.hstack(resampled_weights(*map(len, scores)))[:, order] / len(scores)
    middle_weights = np.diff(weights.cumsum(axis=1).clip(0.25, 0.75), prepend=0.25)
    return estimate(2 * middle_weights @ pooled[order], scores)


def probability_of_improvement(x: Sequence[np.ndarray], y: Sequence[np.ndarray]) -> Estimate:
    """The chance that a run of x beats a run of y on a random environment, with a tie counting half."""
    weights = resampled_weights(*map(len, x), *map(len, y))
    chances = []
    for i, (mine, theirs) in enumerate(zip(x, y, strict=True)):
        wins = (1 + np.sign(mine[:, None] - theirs)) / 2
        chances.append((weights[i] @ wins * weights[len(x) + i]).sum(axis=1))
    return estimate(np.mean(chances, axis=0), [*x, *y])
