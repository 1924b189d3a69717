"""A CUDA graph's twin for the CPU: a step's operators, recorded once, and run again on the same tensors.

A replay skips the script's Python, autograd, the optimisers' bookkeeping, every view and every allocation. It runs the
same kernels in the same order, so it gives the same bits.
"""

from collections import defaultdict
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map_only

from sd3_extras.speed.arithmetic import MATMUL, set_precision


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
            return partial(form.op, *inputs, **options, **dict(zip(outs, results, strict=True)))

    def compute_and_copy() -> None:
        for old, new in zip(results, tensors_in(operator(*inputs, **options)), strict=True):
            old.copy_(new)

    return compute_and_copy


def share_memory(uses: list[list[Tensor]], scratch: set[int]) -> None:
    """Move each tensor that the step makes off its memory, which the agent may have kept, as Adam keeps new moments.

    Where it can, it takes memory that an earlier one is done with, which the cache is likely to hold still.
    """
    views = defaultdict(list)
    first: dict[int, int] = {}
    last = {}
    for position, tensors in enumerate(uses):
        for tensor in tensors:
            views[memory_of(tensor)].append(tensor)
            first.setdefault(memory_of(tensor), position)
            last[memory_of(tensor)] = position

    blocks: dict[torch.UntypedStorage, int] = {}  # each with the position of its last use
    for memory in sorted(scratch & views.keys(), key=first.__getitem__):
        block = views[memory][0].untyped_storage()
        free = [old for old in blocks if blocks[old] < first[memory] and 1 <= old.nbytes() / block.nbytes() <= 2]
        block = max(free, key=blocks.__getitem__) if free else block.clone()
        for view in views[memory]:
            view.set_(block, view.storage_offset(), view.shape, view.stride())
        blocks[block] = last[memory]


class Recorder(TorchDispatchMode):
    def __init__(self) -> None:
        super().__init__()
        self.calls: list[Callable] = []
        self.uses: list[list[Tensor]] = []  # the tensors of each operator
        self.made: set[int] = set()  # the memory of those that the step makes
        self.changed: list[Tensor] = []  # older ones that it writes to: the weights, and the optimisers' state
        self.obstacle: str | None = None
        self.precision = MATMUL.fp32_precision

    def __torch_dispatch__(self, operator: Any, types: Any, inputs: tuple = (), options: dict | None = None) -> Any:
        result = operator(*inputs, **options or {})
        if operator.namespace != "profiler" and torch.Tag.inplace_view not in operator.tags:
            # Detached, they keep their memory alive without autograd taking them for still in use.
            self.note(operator, *tree_map_only(Tensor, Tensor.detach, (inputs, options or {}, result)))
        return result

    def note_precision(self) -> None:
        if self.precision != MATMUL.fp32_precision:
            self.precision = MATMUL.fp32_precision
            self.calls.append(partial(set_precision, self.precision))

    def note(self, operator: Any, inputs: tuple, options: dict, result: Any) -> None:
        sources = tensors_in((inputs, options))
        results = tensors_in(result)
        masked = any(tensor.dtype == torch.bool for tensor in sources[1:])
        indexed = operator is torch.ops.aten.index.Tensor and not masked
        self.uses.append(sources + results)
        self.note_precision()
        if torch.Tag.data_dependent_output in operator.tags:
            self.obstacle = "reads a tensor's value into Python"
        elif torch.Tag.dynamic_output_shape in operator.tags and not indexed:
            self.obstacle = "makes a tensor whose shape depends on data"
        elif operator._schema.is_mutable:
            arguments = operator._schema.arguments
            given = dict(zip((argument.name for argument in arguments), inputs, strict=False)) | options
            written = [given.get(argument.name) for argument in arguments if argument.is_write]
            self.changed += [tensor for tensor in tensors_in(written) if memory_of(tensor) not in self.made]
            self.calls.append(partial(operator.op, *inputs, **options))
        elif not set(map(memory_of, results)) <= set(map(memory_of, sources)):  # not a view
            self.made |= {memory_of(tensor) for tensor in results if tensor.numel()}
            self.calls.append(into_results(operator, inputs, options, results))


class CpuGraph:
    """Its first run takes the step and records it, its second proves the recording, and all later ones replay it."""

    def __init__(self, step: Callable, weights: list[Tensor]) -> None:
        """The proof watches all `weights`: BatchNorm changes some unannounced, and a later step may take a branch."""
        self.step = step
        self.changed = weights
        self.calls: list[Callable] = []
        self.obstacle: str | None = None  # why it must not run again
        self.run = self.record

    def record(self) -> Any:
        with Recorder() as recorder:
            result = self.step()
        recorder.note_precision()
        self.result = tree_map_only(Tensor, Tensor.detach, result)
        share_memory([*recorder.uses, tensors_in(self.result)], recorder.made)
        self.calls = recorder.calls
        self.changed = self.changed + recorder.changed
        self.obstacle = recorder.obstacle
        self.run = self.prove
        return tree_map_only(Tensor, Tensor.clone, result)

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
        if len(plain) != len(replayed) or not all(map(torch.equal, plain, replayed, strict=True)):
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
