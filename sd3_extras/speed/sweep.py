"""The sweep: a network's values of K actions for each state, at a fraction of the cost (kernel.py has the method).

It stands in for the forward pass of an `nn.Sequential` that begins with two plain ReLU layers, on an input [B, K, D]
whose first columns don't vary with K. It checks all that at every call, so no edit can make it wrong.
"""

from functools import cache, partial
from typing import Any

import torch
from torch import Tensor, nn

from sd3_extras.speed.arithmetic import narrow_forward
lazy from sd3_extras.speed.kernel import two_layers  # numba takes a moment to import, and only three scripts need it

TOLERANCE = 1e-4  # of the largest value

torch.library.define("sd3::sweep", "(Tensor states, Tensor inputs, Tensor[] parameters) -> Tensor")


def ordinary(states: Tensor, inputs: Tensor, parameters: list[Tensor]) -> Tensor:
    """What the operator computes: layers on `states` [B, S] joined to each of `inputs` [B, K, D]."""
    x = torch.cat([states[:, None].expand(-1, inputs.shape[1], -1), inputs], dim=-1)
    x = nn.functional.linear(x, *parameters[:2]).relu_()
    x = nn.functional.linear(x, *parameters[2:4]).relu_()
    return nn.functional.linear(x, *parameters[4:]) if parameters[4:] else x


@cache
def is_exact(action_size: int, *shapes: torch.Size) -> bool:
    """Whether the compiled loop gives the ordinary pass's values at these sizes, on made-up weights and inputs."""
    generator = torch.Generator().manual_seed(0)
    parameters = [torch.randn(shape, generator=generator) for shape in shapes]
    states = torch.randn(4, shapes[0][1] - action_size, generator=generator)
    actions = torch.randn(4, 16, action_size, generator=generator)
    expected = ordinary(states, actions, parameters)
    error = two_layers(states, actions, parameters) - expected
    if error.abs().max() <= TOLERANCE * expected.abs().max():
        return True
    print("Warning: the sweep gives other values than PyTorch on this machine, so the run goes on without it.")
    return False


@torch.library.impl("sd3::sweep", "cpu")
def sweep(states: Tensor, inputs: Tensor, parameters: list[Tensor]) -> Tensor:
    """An operator of its own, so that a recording replays it whole, with the choices that depend on its data."""
    if states.numel() == 0:  # they are still joined to the actions
        varies = (inputs != inputs[:, :1]).flatten(0, 1).any(dim=0)
        varies[-1] = True
        shared = int(varies.int().argmax())
        states = inputs[:, 0, :shared]
        inputs = inputs[..., shared:]
    _, samples, action_size = inputs.shape
    if samples > 1 + action_size and is_exact(action_size, *(parameter.shape for parameter in parameters)):
        return two_layers(states, inputs, parameters)
    return ordinary(states, inputs, parameters)


def is_plain(layer: nn.Module, kind: type) -> bool:
    """Whether calling the layer does just what PyTorch's class does. It has no public list of a module's hooks."""
    patched = "forward" in vars(layer) and getattr(layer.forward, "func", None) not in (narrow_forward, net_forward)
    return type(layer) is kind and not (layer._forward_hooks or layer._forward_pre_hooks or patched)


def is_linear(layer: nn.Module) -> bool:
    return is_plain(layer, nn.Linear) and layer.bias is not None and layer.weight.dtype == torch.float32


def fits(layers: list[nn.Module]) -> bool:
    """Whether they begin with two plain ReLU layers."""
    if len(layers) < 4:
        return False
    return all(map(is_linear, layers[0:4:2])) and all(is_plain(layer, nn.ReLU) for layer in layers[1:4:2])


def has_samples(x: Tensor) -> bool:
    if x.dim() != 3 or torch.is_grad_enabled() or torch.is_autocast_enabled("cpu"):
        return False
    return x.is_cpu and x.dtype == torch.float32 and x.numel() > 0


def run_layers(layers: list[Any], states: Tensor, inputs: Tensor) -> Tensor:
    ends_in_one_value = len(layers) > 4 and is_linear(layers[4]) and layers[4].out_features == 1
    taken = 5 if ends_in_one_value else 4
    parameters = [tensor for layer in layers[:taken:2] for tensor in (layer.weight, layer.bias)]
    x = torch.ops.sd3.sweep(states, inputs, parameters)
    for layer in layers[taken:]:
        x = layer(x)
    return x


def net_forward(net: nn.Sequential, x: Tensor) -> Tensor:
    if isinstance(x, Tensor) and has_samples(x) and type(net) is nn.Sequential and fits(list(net)):
        return run_layers(list(net), x.new_empty(len(x), 0), x)
    return type(net).forward(net, x)


def unedited_forward(self: Any, states: Tensor, actions: Tensor) -> Tensor:
    return self.net(torch.cat([states, actions], dim=-1)).squeeze(-1)


def is_unedited(critic: nn.Module) -> bool:
    """Whether its `forward` is, instruction for instruction, the one above."""
    theirs = getattr(type(critic).forward, "__code__", None)
    parts = ("co_code", "co_names", "co_consts", "co_varnames")
    return all(getattr(theirs, part, None) == getattr(unedited_forward.__code__, part) for part in parts)


def critic_forward(critic: Any, states: Tensor, actions: Tensor) -> Tensor:
    """Spares an unedited critic the joining of K copies of each state, which on Humanoid costs more than the rest."""
    repeated = has_samples(actions) and states.shape[:-1] == actions.shape[:-1] and states.stride(1) == 0
    if repeated and is_unedited(critic) and is_plain(critic.net, nn.Sequential) and fits(list(critic.net)):
        return run_layers(list(critic.net), states[:, 0], actions).squeeze(-1)
    return type(critic).forward(critic, states, actions)


def attach(agent: nn.Module) -> bool:
    """Put the sweep before each forward pass that it might serve, and return whether there is one."""
    found = False
    for module in agent.modules():
        if type(module) is nn.Sequential and fits(list(module)):
            vars(module).setdefault("forward", partial(net_forward, module))
            found = True
        elif is_unedited(module):
            vars(module).setdefault("forward", partial(critic_forward, module))
    return found
