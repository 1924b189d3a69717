"""The fast paths of the networks against the ordinary forward pass."""

from unittest.mock import patch

import pytest
import torch
import torch.nn.functional as F
from hypothesis import given
from hypothesis import strategies as st
from torch import nn
from torch.testing import assert_close

from helpers import SCRIPTS, edited_script, make_agent, run_updates

sd3 = SCRIPTS["sd3"]


class Scaled(nn.Sequential):
    def forward(self, x):
        return super().forward(x / 7)


def check(net, batch=20, samples=50, sizes=(5, 3), spread=0.05):
    """Compare the two, and return whether the sparse correction ran."""
    states = torch.randn(batch, 1, sizes[0]).expand(-1, samples, -1)
    actions = torch.randn(batch, 1, sizes[1]) + spread * torch.randn(batch, samples, sizes[1])
    with torch.no_grad(), patch.object(F, "embedding_bag", wraps=F.embedding_bag) as correction:
        expected = net(torch.cat([states, actions], dim=-1))
        assert_close(sd3.sweep(net, states, actions), expected, rtol=1e-5, atol=1e-5 * max(1, spread))
    return correction.called


@given(
    st.lists(st.integers(1, 70), min_size=1, max_size=4),
    st.integers(1, 40),
    st.integers(1, 120),
    st.tuples(st.integers(1, 20), st.integers(1, 8)),
    st.sampled_from([0, 0.01, 0.2, 1, 50]),
    st.integers(0, 1000),
)
def test_random_shapes_and_depths(hidden, batch, samples, sizes, spread, seed):
    torch.manual_seed(seed)
    check(sd3.mlp(sum(sizes), *hidden, 1), batch, samples, sizes, spread)


@pytest.mark.parametrize(("spread", "sparse"), [(0, True), (0.2, True), (50, False)])
def test_no_few_and_most_units_switching(spread, sparse):
    torch.manual_seed(0)
    assert check(sd3.mlp(8, 400, 300, 1), batch=103, spread=spread) == sparse


def test_the_correction_is_exact_when_most_units_switch():
    """The first sample, by which the sweep chooses its method, lies at the centre."""
    torch.manual_seed(0)
    net, states, half = sd3.mlp(8, 64, 64, 1), torch.randn(9, 1, 5).expand(-1, 41, -1), 30 * torch.randn(9, 20, 3)
    actions = torch.cat([torch.zeros(9, 1, 3), half, -half], dim=1)
    with torch.no_grad(), patch.object(F, "embedding_bag", wraps=F.embedding_bag) as correction:
        assert_close(sd3.sweep(net, states, actions), net(torch.cat([states, actions], dim=-1)), atol=1e-4, rtol=1e-5)
    assert len(correction.call_args.args[0]) > 0.4 * 9 * 40 * 64


@pytest.mark.parametrize(
    "edit",
    [
        lambda net: net.insert(1, nn.LayerNorm(16)),
        lambda net: net.insert(3, nn.BatchNorm1d(50)),
        lambda net: net.__setitem__(1, nn.LeakyReLU()),
        lambda net: net.__setitem__(2, sd3.Linear(16, 16, bias=False)),
        lambda net: setattr(net, "__class__", Scaled),
        lambda net: nn.utils.spectral_norm(net[2]).eval(),
        lambda net: nn.utils.parametrizations.weight_norm(net[0]),
    ],
)
def test_other_architectures_take_the_ordinary_pass(edit):
    edit(net := sd3.mlp(8, 16, 16, 1))
    assert not check(net)


@pytest.mark.parametrize("name", ["sd2", "td3k", "sd3"])
@pytest.mark.parametrize(
    "edit",
    [
        {"nn.ReLU(True))][:-1]": "nn.LayerNorm(shape[1]), nn.ReLU(True))][:-2]"},
        {"nn.ReLU(True)": "nn.SiLU()"},
        {"sweep(self.net, states, actions)": "sweep(self.net, states / 7, actions)"},
        {"sweep(self.net, states, actions)": "sweep(self.net, states, actions**3)"},
        {"sweep(self.net, states, actions)": "sweep(self.net, states * actions[..., :1], actions)"},
    ],
)
def test_a_copy_with_another_critic_gets_right_targets(name, edit):
    script = edited_script(name, "mine.py", edit)
    targets = run_updates(make_agent(script, hidden_sizes=(32, 32)), 2)[1]
    with patch.object(script, "sweep", lambda net, *inputs: net(torch.cat(inputs, dim=-1))):
        assert_close(targets, run_updates(make_agent(script, hidden_sizes=(32, 32)), 2)[1])


@pytest.mark.skipif(not torch.backends.mkldnn.is_available(), reason="no oneDNN")
def test_onednn_gives_the_same_values_and_gradients():
    layer, x = sd3.Linear(400, 300), torch.randn(100, 400, requires_grad=True)
    results = []
    for avx512 in (True, False):
        with patch.object(sd3, "AVX512", avx512):
            results.append([y := layer(x), *torch.autograd.grad(y.sin().sum(), [x, *layer.parameters()])])
    assert results[0][0].grad_fn.name() != results[1][0].grad_fn.name()
    assert_close(*results, rtol=1e-4, atol=1e-4)
