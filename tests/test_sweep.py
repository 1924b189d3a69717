"""The sweep against the ordinary forward pass, on our networks and on edited ones."""

import copy
import os
import sys
from contextlib import contextmanager

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch import nn
from torch.testing import assert_close

from helpers import SCRIPTS, execute, make_agent, run_updates, variant
from sd3_extras.speed import kernel, sweep

sd3 = SCRIPTS["sd3"]


@contextmanager
def operators():
    """The names of the operators that ran."""
    names = set()
    with torch.profiler.profile() as profile:
        yield names
    names.update(event.name for event in profile.events())


def samples(batch=20, k=50, sizes=(5, 3), spread=0.2):
    states = torch.randn(batch, 1, sizes[0]).expand(-1, k, -1)
    actions = torch.randn(batch, 1, sizes[1]) + spread * torch.randn(batch, k, sizes[1])
    return states, actions


@torch.no_grad()
def is_swept(critic, edit=lambda critic: None):
    """Whether the sweep served the critic, edited after it was attached. Either way, the values must be right."""
    plain = copy.deepcopy(critic)
    sweep.attach(critic)
    for network in (critic, plain):
        torch.manual_seed(0)
        edit(network)
    states, actions = samples()
    with operators() as names:
        values = critic(states, actions)
    assert_close(values, plain(states, actions))
    return "sd3::sweep" in names


@given(
    st.lists(st.integers(1, 128), min_size=1, max_size=4),
    st.integers(1, 40),
    st.integers(1, 120),
    st.tuples(st.integers(1, 20), st.integers(1, 20)),
    st.sampled_from([0, 0.01, 0.2, 1, 50]),
    st.integers(0, 1000),
)
def test_random_shapes_and_depths(hidden, batch, k, sizes, spread, seed):
    torch.manual_seed(seed)
    critic = sd3.Critic(*sizes, hidden)
    states, actions = samples(batch, k, sizes, spread)
    with torch.no_grad():
        expected = critic(states, actions)
        sweep.attach(critic)
        assert_close(critic(states, actions), expected, rtol=1e-5, atol=1e-5 * max(1, spread))


@pytest.mark.parametrize("hidden", [(400, 300), (256, 256), (70, 700)])
@pytest.mark.parametrize("spread", [0, 0.2, 50])
@torch.no_grad()
def test_the_compiled_loop_is_as_near_to_float64_as_pytorch(hidden, spread):
    torch.manual_seed(0)
    critic = sd3.Critic(5, 3, hidden)
    states, actions = samples(spread=spread)
    exact = copy.deepcopy(critic).double()(states.double(), actions.double())
    ours = kernel.two_layers(states[:, 0], actions, list(critic.parameters()))[..., 0]
    assert (ours - exact).abs().max() < 4 * (critic(states, actions) - exact).abs().max()


class Scaled(nn.Sequential):
    def forward(self, x):
        return super().forward(x / 7)


@pytest.mark.parametrize(
    "edit",
    [
        lambda net: net.insert(1, nn.LayerNorm(16)),
        lambda net: net.insert(3, nn.BatchNorm1d(50)),
        lambda net: net.__setitem__(1, nn.LeakyReLU()),
        lambda net: net.__setitem__(2, nn.Linear(16, 16, bias=False)),
        lambda net: setattr(net, "__class__", Scaled),
        lambda net: nn.utils.spectral_norm(net[2]).eval(),
        lambda net: nn.utils.parametrizations.weight_norm(net[0]),
        lambda net: net[0].register_forward_pre_hook(lambda _, inputs: inputs[0] / 7),
        lambda net: net[1].register_forward_hook(lambda _, inputs, output: 2 * output),
        lambda net: setattr(net[1], "forward", torch.sin),
    ],
)
def test_other_architectures_take_the_ordinary_pass(edit):
    torch.manual_seed(0)
    assert not is_swept(sd3.Critic(5, 3, (16, 16)), lambda critic: edit(critic.net))


@pytest.mark.parametrize(
    "edit",
    [
        lambda critic: None,
        lambda critic: critic.net.append(nn.Tanh()),
        lambda critic: critic.net.insert(4, nn.LayerNorm(16)),
        lambda critic: critic.net.__setitem__(4, nn.Linear(16, 25)),
        lambda critic: critic.net.register_forward_pre_hook(lambda _, inputs: inputs[0] / 7),
        lambda critic: critic.register_forward_pre_hook(lambda _, inputs: (inputs[0] / 7, inputs[1])),
    ],
)
def test_what_surrounds_two_plain_layers_may_be_anything(edit):
    assert is_swept(sd3.Critic(5, 3, (16, 16)), edit)


@pytest.mark.parametrize("name", ["sd2", "td3k", "sd3"])
@pytest.mark.parametrize(
    "transform",
    [
        lambda states, actions: [states / 7, actions],
        lambda states, actions: [states, actions**3],
        lambda states, actions: [states * actions[..., :1], actions],
        lambda states, actions: [actions, states],
    ],
)
def test_a_copy_with_another_forward_gets_right_targets(name, transform):
    class Critic(sd3.Critic):
        def forward(self, states, actions):
            return self.net(torch.cat(transform(states, actions), dim=-1)).squeeze(-1)

    script = variant(name, "mine.py", Critic=Critic)
    plain, fast = (make_agent(script, hidden_sizes=(32, 32)) for _ in range(2))
    assert sweep.attach(fast)
    assert_close(run_updates(fast, 2)[1], run_updates(plain, 2)[1])


def test_gradients_take_the_ordinary_pass():
    critic = sd3.Critic(5, 3, (16, 16))
    sweep.attach(critic)
    critic(*samples()).sum().backward()
    assert all(parameter.grad.any() for parameter in critic.parameters())


def test_a_loop_that_gives_wrong_values_steps_aside(monkeypatch, capsys):
    two_layers = kernel.two_layers
    monkeypatch.setattr(sweep, "two_layers", lambda *inputs: 1.01 * two_layers(*inputs))
    is_swept(sd3.Critic(5, 3, (131, 17)))  # sizes that no other test has proven
    assert "goes on without it" in capsys.readouterr().out


def test_the_loop_runs_on_avx2_and_without_a_cache_folder():
    """numba takes a locator class that it can't use for a read-only installation and home."""
    check = (
        "import torch, sd3_extras.speed.sweep as sweep;"
        "print(sweep.is_exact(3, *map(torch.Size, [(400, 14), (400,), (300, 400), (300,), (1, 300), (1,)])))"
    )
    narrow = {"ATEN_CPU_CAPABILITY": "avx2"} if os.uname().machine == "x86_64" else {}
    output, _ = execute([sys.executable, "-c", check], NUMBA_CACHE_LOCATOR_CLASSES="IPythonCacheLocator", **narrow)
    assert output == "True\n"
