"""The statistics, on known answers."""

import numpy as np
import pytest
import scipy.stats

from sd3_benchmark.results.stats import interquartile_mean, mean_interval, probability_of_improvement


def arrays(*rows):
    return [np.array(row, float) for row in rows]


def test_students_interval():
    assert mean_interval(np.array([1.0, 2, 3])) == pytest.approx((2, 2 - 4.302653 / 3**0.5, 2 + 4.302653 / 3**0.5))
    assert mean_interval(np.array([7.0])) == pytest.approx((7, np.nan, np.nan), nan_ok=True)


@pytest.mark.parametrize(
    ("scores", "expected"),
    [
        ([[-100, 1, 2, 3], [4, 5, 6, 1000]], 3.5),
        ([[0, 1, 2, 3, 100]], (0.15 * 1 + 0.2 * 2 + 0.15 * 3) / 0.5),  # the quartiles cut through two runs
        ([[0, 0], [1] * 20], 0.5),  # more seeds give an environment no more weight
    ],
)
def test_interquartile_mean(scores, expected):
    assert interquartile_mean(arrays(*scores))[0] == pytest.approx(expected)


def test_probability_of_improvement():
    x, y = arrays([1, 3], [5, 5]), arrays([2, 3], [0, 1, 2])
    assert probability_of_improvement(x, y)[0] == pytest.approx((1.5 / 4 + 1) / 2)
    assert probability_of_improvement(y, x)[0] == pytest.approx((2.5 / 4 + 0) / 2)
    assert probability_of_improvement(arrays([1]), arrays([0, 2])) == pytest.approx((0.5, np.nan, np.nan), nan_ok=True)


def test_the_bootstrap_resamples_within_environments():
    assert interquartile_mean(arrays([0, 0, 0], [1, 1, 1])) == pytest.approx((0.5, 0.5, 0.5))


def test_the_intervals_agree_with_scipys_bootstrap():
    rng = np.random.default_rng(1)
    x, y = list(rng.normal([[0], [1]], 1, (2, 20))), list(rng.normal([[0.5], [0]], 1, (2, 12)))

    def iqm(*strata, axis):
        return scipy.stats.trim_mean(np.concatenate(strata, axis), 0.25, axis)

    def improvement(a, b, c, d, axis):
        return np.mean([(p[..., None] > q[..., None, :]).mean((-1, -2)) for p, q in ((a, c), (b, d))], axis=0)

    for ours, statistic, data in [
        (interquartile_mean(x), iqm, x),
        (probability_of_improvement(x, y), improvement, x + y),
    ]:
        interval = scipy.stats.bootstrap(data, statistic, method="percentile", rng=rng).confidence_interval
        assert ours[0] == pytest.approx(statistic(*data, axis=-1))
        assert ours[1:] == pytest.approx(interval, abs=0.05 * (interval.high - interval.low))
