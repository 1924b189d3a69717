"""Intervals across seeds, and the aggregates of Agarwal et al. (NeurIPS 2021) with their stratified bootstrap."""

from collections.abc import Sequence

import numpy as np
from scipy.special import stdtrit

RESAMPLES = 2000
Estimate = tuple[float, float, float]  # a value and its 95% interval, which is NaN where it can't be known


def mean_interval(values: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """The mean over the first axis, with Student's 95% interval."""
    mean, n = values.mean(axis=0), len(values)
    half = stdtrit(n - 1, 0.975) * values.std(axis=0, ddof=1) / np.sqrt(n) if n > 1 else np.nan
    return mean, mean - half, mean + half


def resampled_weights(strata: Sequence[np.ndarray]) -> list[np.ndarray]:
    """For each stratum, its runs' weights: in row 0 equal, and in each other row those of one resample."""
    rng, weights = np.random.default_rng(0), []
    for n in map(len, strata):
        weights.append(np.vstack([np.ones(n), rng.multinomial(n, np.full(n, 1 / n), RESAMPLES)]) / n)
    return weights


def estimate(values: np.ndarray, strata: Sequence[np.ndarray]) -> Estimate:
    low, high = np.quantile(values[1:], [0.025, 0.975]) if min(map(len, strata)) > 1 else (np.nan, np.nan)
    return float(values[0]), float(low), float(high)


def interquartile_mean(scores: Sequence[np.ndarray]) -> Estimate:
    """The mean of the middle half of the scores, given per environment. Every environment weighs the same."""
    pooled = np.concatenate(scores)
    order = pooled.argsort()
    quantiles = (np.hstack(resampled_weights(scores))[:, order] / len(scores)).cumsum(axis=1)
    return estimate(2 * np.diff(quantiles.clip(0.25, 0.75), prepend=0.25) @ pooled[order], scores)


def probability_of_improvement(x: Sequence[np.ndarray], y: Sequence[np.ndarray]) -> Estimate:
    """The chance that a run of x beats a run of y on a random environment, with a tie counting half."""
    weights = resampled_weights([*x, *y])
    wins = [(1 + np.sign(a[:, None] - b)) / 2 for a, b in zip(x, y, strict=True)]
    chances = [(weights[i] @ win * weights[len(x) + i]).sum(axis=1) for i, win in enumerate(wins)]
    return estimate(np.mean(chances, axis=0), [*x, *y])
