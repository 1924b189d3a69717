"""The softmax operator, by hand and by its properties."""

import math

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from helpers import SCRIPTS, make_agent

softmax_value = SCRIPTS["sd3"].softmax_value
values = st.lists(st.floats(-100, 100), min_size=1, max_size=50).map(lambda q: torch.tensor(q, dtype=torch.float64))
betas = st.floats(0, 500)


@pytest.mark.parametrize(
    ("q", "beta", "density", "expected"),
    [
        ([0, 1], math.log(3), [1, 1], 3 / 4),  # weights 1 and 3
        ([0, 1, 2], math.log(2), [1, 1, 1], 10 / 7),  # 1, 2 and 4
        ([0, 1], math.log(3), [1, 6], 1 / 3),  # 1 and 1/2
        ([4, 8], 0, [1, 3], 5),  # 1 and 1/3
        ([10_000, 10_001, 9_000], 500, [1, 1, 1], 10_001),
    ],
)
def test_values_derived_by_hand(q, beta, density, expected):
    assert softmax_value(torch.tensor(q).float(), beta, torch.tensor(density).log()) == pytest.approx(expected)


@given(values)
def test_it_is_the_mean_at_zero(q):
    assert softmax_value(q, 0) == pytest.approx(q.mean().item(), abs=1e-9)


@given(values, st.floats(1, 1e9))
def test_it_tends_to_the_maximum(q, beta):
    assert -1e-9 <= q.max() - softmax_value(q, beta) <= math.log(len(q)) / beta + 1e-9


@given(values, betas, betas)
def test_it_rises_with_beta(q, beta, more):
    log_density = -torch.arange(len(q)) / 7
    assert softmax_value(q, beta + more, log_density) >= softmax_value(q, beta, log_density) - 1e-9


@given(values, betas, st.floats(-1e4, 1e4))
def test_a_shift_of_q_leaves_the_weights(q, beta, shift):
    assert softmax_value(q + shift, beta) - shift == pytest.approx(softmax_value(q, beta).item(), abs=1e-7)


@given(values, st.sampled_from([1e4, -1e4]), st.floats(-500, 0))
def test_float32_is_enough_at_beta_500_with_q_near_ten_thousand(q, level, log_density):
    q, log_density = (level + q / 1e4).float(), log_density * torch.linspace(0, 1, len(q))
    exact = (torch.softmax(500 * q.double() - log_density, dim=0) * q).sum()
    assert softmax_value(q, 500, log_density) == pytest.approx(exact.item(), abs=4e-3)


def test_samples_are_clipped_twice_and_weighted_at_the_clipped_noise():
    """With Q = a and β = 0, the target is the mean action under weights 1 / p, where p is σ̄ = 1's density."""
    agent = make_agent("sd2", 1, 1, policy_noise=1, num_noise_samples=500, beta=0)
    seen = []
    del agent.target_actor, agent.target_critic
    agent.target_actor = lambda states: states
    agent.target_critic = lambda _, actions: seen.append(actions[..., 0]) or seen[0]
    value = agent.target_value(torch.tensor([[0.0], [0.9]]))
    (actions,) = seen
    assert [bound.item() for row in actions for bound in row.aminmax()] == pytest.approx([-0.5, 0.5, 0.4, 1])
    weights = (actions[0].square() / 2).exp()
    torch.testing.assert_close(value[0], (weights * actions[0]).sum() / weights.sum())
