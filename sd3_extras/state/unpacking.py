"""From plain data to objects."""

import copy
import random
from collections import deque
from contextlib import suppress
from functools import cached_property
from typing import Any

import numpy as np
import torch
from numpy.lib.format import descr_to_dtype
from torch import Tensor, nn
from torch.optim import Optimizer

from sd3_extras.script import Script
from sd3_extras.state import classes
from sd3_extras.state.parts import GENERATORS, Part, entry_path

BIT_GENERATORS = {
    kind.__name__: kind
    for kind in (np.random.PCG64, np.random.PCG64DXSM, np.random.MT19937, np.random.Philox, np.random.SFC64)
}


class NoPlace(Exception):
    """The script has been edited, and no longer has what a saved part needs."""


def set_attribute(owner: Any, name: str, value: Any) -> None:
    if not isinstance(owner, nn.Module):
        object.__setattr__(owner, name, value)  # also where a dataclass is frozen
    elif not hasattr(owner, name) or getattr(owner, name) is not value:
        setattr(owner, name, value)


def revive(optimizer: Optimizer) -> None:
    """Let PyTorch add its bookkeeping, and any option that it has gained since, as it does for a copy."""
    optimizer.__setstate__(dict(vars(optimizer)))
    if "capturable" in optimizer.defaults:
        for group in optimizer.param_groups:
            group["capturable"] = optimizer.defaults["capturable"]  # the speed-ups of each start set it for themselves


class Unpacker:
    """Each `unpack_KIND` takes what a new run has to fill in, or None if it is to make a new one."""

    def __init__(self, script: Script, device: str, initial: dict[str, Part], roots: dict[str, Any]) -> None:
        self.script = script
        self.device = device
        self.initial = initial
        self.by_path = dict(roots)
        self.dropped: list[str] = []

    @cached_property
    def classes(self) -> dict[str, type]:
        return classes.buildable_classes(self.script)

    def initial_value(self, path: str) -> Any:
        if path not in self.initial:
            raise NoPlace
        return self.initial[path].value

    def unpack(self, packed: Any, path: str) -> Any:
        if not isinstance(packed, dict):
            return packed
        match packed["kind"]:
            case "unchanged":
                return self.initial[path].value if path in self.initial else None
            case "constant":
                return self.initial_value(packed["of"])
            case "alias" if packed["of"] in self.by_path:
                return self.by_path[packed["of"]]
            case "alias":
                raise NoPlace
            case "scalar":
                return self.unpack_array(packed, None, path)[()]
            case "bytes":
                return (bytearray if packed["mutable"] else bytes).fromhex(packed["data"])
        fresh = self.initial_value(path) if packed["in_place"] else None
        self.by_path[path] = getattr(self, f"unpack_{packed['kind']}")(packed, fresh, path)
        return self.by_path[path]

    def unpack_tensor(self, packed: dict, fresh: Any, path: str) -> Tensor:
        data = packed["data"]
        if not packed["in_place"]:
            tensor = data.to("cpu" if packed["stays_on_cpu"] else self.device, copy=True)
            fresh = nn.Parameter(tensor, requires_grad=False) if packed["parameter"] else tensor
        elif not isinstance(fresh, Tensor) or fresh.shape != data.shape:
            raise NoPlace
        elif not torch.equal(fresh.cpu(), data):  # an expanded tensor can't be written, but follows its source
            fresh.detach().copy_(data)
        if fresh.is_leaf:
            fresh.requires_grad_(packed["learns"])
        if packed["gradient"] is not None:
            fresh.grad = packed["gradient"].to(fresh.device, copy=True)
        return fresh

    def unpack_array(self, packed: dict, fresh: Any, path: str) -> np.ndarray:
        data = packed["data"]
        if isinstance(data, list):
            array = np.fromiter(self.unpack_items(data, path), object, len(data))
        elif isinstance(data, str):
            array = np.frombuffer(bytes.fromhex(data), descr_to_dtype(packed["dtype"]))
        else:
            array = data.numpy()
        array = array.reshape(packed["shape"])
        if fresh is None:
            return array.copy()
        if not isinstance(fresh, np.ndarray) or fresh.shape != array.shape:
            raise NoPlace
        if fresh.flags.writeable:
            fresh[...] = array
        return fresh

    def unpack_generator(self, packed: dict, fresh: Any, path: str) -> Any:
        kind = GENERATORS[packed["library"]]
        state = self.unpack(packed["state"], f"{path}.state")
        if type(fresh) is not kind:
            fresh = kind(BIT_GENERATORS[state["bit_generator"]]()) if kind is np.random.Generator else kind()
        match fresh:
            case np.random.Generator():
                fresh.bit_generator.state = state
            case torch.Generator():
                fresh.set_state(state.cpu())
            case random.Random():
                fresh.setstate(state)
            case _:
                fresh.set_state(state)
        return fresh

    def unpack_stateful(self, packed: dict, fresh: Any, path: str) -> Any:
        if not hasattr(fresh, "load_state_dict"):
            raise NoPlace
        self.by_path[path] = fresh
        state = self.unpack(packed["state"], f"{path}.state_dict()")
        fresh.load_state_dict(copy.deepcopy(state))  # without the copy, it might be given its own containers to empty
        return fresh

    def unpack_items(self, items: list[Any], path: str) -> list[Any]:
        return [self.unpack(item, f"{path}[{i}]") if isinstance(item, dict) else item for i, item in enumerate(items)]

    def class_for(self, packed: dict, fresh: Any) -> type:
        if packed["in_place"]:
            renamed_network = "persistent" in packed and isinstance(fresh, nn.Module)
            if renamed_network or classes.label(type(fresh), self.script) == packed["class"]:
                return type(fresh)
        elif packed["class"] in self.classes:
            return self.classes[packed["class"]]
        raise NoPlace

    def unpack_object(self, packed: dict, fresh: Any, path: str) -> Any:
        kind = self.class_for(packed, fresh)
        base = classes.base_of(kind)
        if base in (tuple, frozenset):
            fresh = base.__new__(kind, self.unpack_items(packed["items"], path))
        elif fresh is None:
            fresh = base.__new__(kind)
            if isinstance(fresh, nn.Module):
                nn.Module.__init__(fresh)
        self.by_path[path] = fresh  # for whatever within it refers back to it

        if isinstance(fresh, dict):
            keys = [self.unpack(key, f"{path}.keys()[{i}]") for i, key in enumerate(packed["keys"])]
            values = [self.unpack(packed["values"][i], entry_path(path, key, i)) for i, key in enumerate(keys)]
            base.clear(fresh)
            for key, value in zip(keys, values, strict=True):
                base.__setitem__(fresh, key, value)
        elif base is deque:
            deque.__init__(fresh, self.unpack_items(packed["items"], path), packed["maxlen"])
        elif base in (list, set):
            base.__init__(fresh, self.unpack_items(packed["items"], path))
        for name, persistent in packed.get("persistent", {}).items():
            if not hasattr(fresh, name):
                fresh.register_buffer(name, None, persistent)
        self.unpack_attributes(packed["attributes"], fresh, path)
        if isinstance(fresh, Optimizer):
            revive(fresh)
        return fresh

    def unpack_attributes(self, packed: dict[str, Any], owner: Any, path: str) -> None:
        for name, item in packed.items():
            if isinstance(item, dict) and item["kind"] == "deleted":
                with suppress(AttributeError):
                    delattr(owner, name)
                continue
            try:
                set_attribute(owner, name, self.unpack(item, f"{path}.{name}"))
            except NoPlace:
                self.dropped.append(f"{path}.{name}")
