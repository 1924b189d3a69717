"""Replay an agent's methods from recordings, on a CPU or a GPU, for as long as nothing shows that to be wrong.

A replay runs none of the method's Python, so a counter, a schedule or one of numpy's random numbers in it stands still.
"""

import copy
import operator
import random
from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn.parameter import is_lazy
from torch.utils._pytree import tree_leaves, tree_map_only

from sd3_extras.speed.cpu_graph import CpuGraph
from sd3_extras.speed.cuda_graph import CudaGraph, allow_capture

MOST_RECORDINGS = 8  # of one method


def optimizers_of(agent: nn.Module) -> list[torch.optim.Optimizer]:
    return [value for value in tree_leaves(vars(agent)) if isinstance(value, torch.optim.Optimizer)]


def python_state(owners: list[Any]) -> list[Any]:
    """The values, down to the contents of containers, that a method could change behind a recording's back."""
    values = tree_leaves([vars(owner) for owner in owners if hasattr(owner, "__dict__")])
    numpy_generator = np.random.get_state(legacy=False)["state"]
    state = [random.getstate(), numpy_generator["pos"], numpy_generator["key"].tobytes()]
    for value in values:
        if isinstance(value, np.random.Generator):
            state.append(repr(value.bit_generator.state))
        elif isinstance(value, np.ndarray):
            state.append(value.tobytes())
        else:
            state.append(value if isinstance(value, int | float | str) else id(value))
    return state


class Replayer:
    def __init__(self, agent: nn.Module, args: Any) -> None:
        self.agent = agent
        self.args = args
        self.stopped = False
        self.busy = False  # so that a method that another one calls is recorded as a part of it
        if args.cuda:
            allow_capture(optimizers_of(agent))
        groups = [group for optimizer in optimizers_of(agent) for group in optimizer.param_groups]
        self.settings = [vars(args), *groups]
        self.recorded_with = self.current_settings()

    def current_settings(self) -> list[Any]:
        return [*self.agent.children(), *(value for settings in self.settings for value in settings.values())]

    def stop(self, reason: str) -> None:
        print(f"Warning: {reason}, so the run goes on without replaying.", flush=True)
        self.stopped = True

    def check_settings(self) -> None:
        if not all(map(operator.is_, self.current_settings(), self.recorded_with, strict=False)):
            self.stop("a setting, a learning rate or a network has changed")

    def take_over(self, name: str) -> None:
        method = ReplayedMethod(self, name, getattr(self.agent, name))
        setattr(self.agent, name, partial(method))  # a partial, which checkpoints know for code


class Recording:
    """A method on inputs of one kind. Tensors among them are copied to where the recording reads them."""

    def __init__(self, method: Callable, inputs: dict[Any, Any]) -> None:
        self.method = method
        self.inputs = {key: value.clone() if isinstance(value, Tensor) else value for key, value in inputs.items()}
        self.graph: CpuGraph | CudaGraph | None = None

    def step(self) -> Any:
        positional = [value for key, value in self.inputs.items() if isinstance(key, int)]
        named = {key: value for key, value in self.inputs.items() if isinstance(key, str)}
        return tree_map_only(Tensor, Tensor.detach, self.method(*positional, **named))

    def take(self, inputs: dict[Any, Any]) -> None:
        for key, value in inputs.items():
            if isinstance(value, Tensor):
                self.inputs[key].copy_(value)


def kind_of(value: Any) -> Any:
    if isinstance(value, Tensor):
        return value.shape, value.dtype
    return value if isinstance(value, int | float | str) else id(value)


class ReplayedMethod:
    def __init__(self, replayer: Replayer, name: str, method: Callable) -> None:
        self.replayer = replayer
        self.name = name
        self.method = method
        self.recordings: dict[tuple, Recording] = {}

    def __deepcopy__(self, memo: dict) -> Callable:
        """A copy of the agent gets the plain method, on its own networks."""
        return copy.deepcopy(self.method, memo)

    def __call__(self, *positional: Any, **named: Any) -> Any:
        replayer = self.replayer
        if not replayer.stopped:
            replayer.check_settings()
        if replayer.stopped or replayer.busy:
            return self.method(*positional, **named)
        replayer.busy = True
        try:
            return self.run(dict(enumerate(positional)) | named)
        finally:
            replayer.busy = False

    def run(self, inputs: dict[Any, Any]) -> Any:
        """The first call with each kind of input is plain, which makes the optimisers' state. The second records."""
        key = (self.replayer.agent.training, *inputs, *map(kind_of, inputs.values()))
        if key not in self.recordings:
            self.recordings[key] = Recording(self.method, inputs)
            if len(self.recordings) > MOST_RECORDINGS:
                self.replayer.stop(f"`{self.name}` keeps getting other arguments")
            return self.recordings[key].step()

        recording = self.recordings[key]
        recording.take(inputs)
        if recording.graph is None:
            return self.record(recording)
        result = recording.graph.run()
        if recording.graph.obstacle:
            self.replayer.stop(f"`{self.name}` {recording.graph.obstacle}")
        return result

    def record(self, recording: Recording) -> Any:
        agent = self.replayer.agent
        if self.replayer.args.cuda:
            recording.graph = CudaGraph(recording.step)
        else:
            weights = [tensor.data for tensor in [*agent.parameters(), *agent.buffers()] if not is_lazy(tensor)]
            recording.graph = CpuGraph(recording.step, weights)
        owners = [*agent.modules(), *recording.inputs.values()]
        before = python_state(owners)
        result = recording.graph.run()
        if recording.graph.obstacle:
            self.replayer.stop(f"`{self.name}` {recording.graph.obstacle}")
        elif python_state(owners) != before:
            self.replayer.stop(f"`{self.name}` changes a Python value or draws a random number outside PyTorch")
        return result
