"""A CUDA graph's twin for the CPU: a step's operators, recorded once, and run again on the same tensors.

A replay skips the script's Python, autograd, the optimisers' bookkeeping, every view and every allocation. It runs the
same kernels in the same order, so it gives the same bits.
"""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map_only


def tensors_in(values: Any) -> list[Tensor]:
    return [value for value in tree_leaves(values) if isinstance(value, Tensor)]


def memory_of(tensor: Tensor) -> int:
    return tensor.untyped_storage().data_ptr()


def into_results(operator: Any, inputs: tuple, options: dict, results: list[Tensor]) -> Callable:
    """The operator as a call that writes into its old results: by its `out` form, where it has one."""
    signature = [(argument.name, argument.type) for argument in operator._schema.arguments]
    for name in operator.overloadpacket.overloads():
        form = getattr(operator.overloadpacket, name)
        outs = [argument.name for argument in form._schema.arguments if argument.is_out]
        others = [(argument.name, argument.type) for argument in form._schema.arguments if not argument.is_out]
        if others == signature and len(outs) == len(results) and results[0].dim():  # a loss's would resize its result
            return partial(form, *inputs, **options, **dict(zip(outs, results, strict=True)))

    def compute_and_copy() -> None:
        for old, new in zip(results, tensors_in(operator(*inputs, **options)), strict=True):
            old.copy_(new)

    return compute_and_copy


class Recorder(TorchDispatchMode):
    def __init__(self) -> None:
        super().__init__()
        self.calls: list[Callable] = []
        self.made: dict[int, Tensor] = {}  # by their memory, the tensors that the step makes
        self.changed: list[Tensor] = []  # older ones that it writes to: the weights, and the optimisers' state
        self.obstacle: str | None = None

    def __torch_dispatch__(self, operator: Any, types: Any, inputs: tuple = (), options: dict | None = None) -> Any:
        result = operator(*inputs, **options or {})
        if operator.namespace != "profiler" and torch.Tag.inplace_view not in operator.tags:
            # Detached, they keep their memory alive without autograd taking them for still in use.
            self.note(operator, *tree_map_only(Tensor, Tensor.detach, (inputs, options or {}, result)))
        return result

    def note(self, operator: Any, inputs: tuple, options: dict, result: Any) -> None:
        results = tensors_in(result)
        masked = any(tensor.dtype == torch.bool for tensor in tensors_in(inputs[1:]))
        indexed = operator is torch.ops.aten.index.Tensor and not masked
        if torch.Tag.data_dependent_output in operator.tags:
            self.obstacle = "reads a tensor's value into Python"
        elif torch.Tag.dynamic_output_shape in operator.tags and not indexed:
            self.obstacle = "makes a tensor whose shape depends on data"
        elif operator._schema.is_mutable:
            arguments = operator._schema.arguments
            given = dict(zip((argument.name for argument in arguments), inputs, strict=False)) | options
            written = [given.get(argument.name) for argument in arguments if argument.is_write]
            self.changed += [tensor for tensor in tensors_in(written) if memory_of(tensor) not in self.made]
            self.calls.append(partial(operator, *inputs, **options))
        elif not set(map(memory_of, results)) <= set(map(memory_of, tensors_in((inputs, options)))):  # not a view
            self.made |= {memory_of(tensor): tensor for tensor in results}
            self.calls.append(into_results(operator, inputs, options, results))


class CpuGraph:
    """Its first run takes the step and records it, its second proves the recording, and all later ones replay it."""

    def __init__(self, step: Callable, statistics: list[Tensor]) -> None:
        """The step may change `statistics` without declaring it, as BatchNorm does."""
        self.step = step
        self.changed = statistics
        self.calls: list[Callable] = []
        self.obstacle: str | None = None  # why it must not run again
        self.run = self.record

    def record(self) -> Any:
        with Recorder() as recorder:
            self.result = self.step()
        self.calls = recorder.calls
        self.changed = self.changed + recorder.changed
        self.obstacle = recorder.obstacle
        self.run = self.prove
        return tree_map_only(Tensor, Tensor.clone, self.result)

    def outcome(self, result: Any) -> list[Tensor]:
        return [tensor.clone() for tensor in [*self.changed, *tensors_in(result), torch.get_rng_state()]]

    def prove(self) -> Any:
        """Replay, undo that, and take the plain step, whose outcome stands."""
        *before, generator_state = self.outcome(None)
        replayed = self.outcome(self.replay())
        for tensor, value in zip(self.changed, before, strict=True):
            tensor.copy_(value)
        torch.set_rng_state(generator_state)

        result = self.step()
        plain = self.outcome(result)
        if len(plain) != len(replayed) or not all(map(torch.equal, plain, replayed)):
            self.obstacle = "gives other numbers when it is replayed"
        self.run = self.replay
        return result

    def replay(self) -> Any:
        with torch.inference_mode():
            for call in self.calls:
                call()
        if isinstance(self.result, Tensor):  # as the next line does, in less time
            return self.result.clone()
        return tree_map_only(Tensor, Tensor.clone, self.result)
