"""Whatever a script keeps on its agent, buffer and wrappers, as plain data and back again.

`Packer` turns an object into numbers, text, tensors, lists and dictionaries, which load without running any code.
`Unpacker` walks the same path through a newly built object, and fills it in place wherever it can.
"""

import inspect
import io
import random
from collections import deque
from functools import partial
from pathlib import PurePath
from types import ModuleType, SimpleNamespace
from typing import Any

import gymnasium as gym
import numpy as np
import torch
from torch import Tensor, nn
from torch.optim.lr_scheduler import LRScheduler

from sd3_extras import Refusal
from sd3_extras.script import Script

PLAIN = (type(None), bool, int, float, complex, str)
CONSTANT = (type, partial, ModuleType, PurePath, range, slice, np.dtype, np.ufunc, torch.dtype, torch.device, gym.Space)
SEQUENCES = {kind.__name__: kind for kind in (list, deque, set, tuple, frozenset, bytes, bytearray)}
TORCH_INTERNALS = vars(nn.Module()).keys() - {"training"}


class CantSave(Exception):
    pass


def generator_state(value: Any) -> Any:
    """The state of a random generator, and None for anything else."""
    match value:
        case np.random.Generator():
            return value.bit_generator.state
        case np.random.RandomState() | torch.Generator():
            return value.get_state()
        case random.Random() if not isinstance(value, random.SystemRandom):
            return value.getstate()
    return None


def set_generator_state(generator: Any, state: Any) -> None:
    match generator:
        case np.random.Generator():
            generator.bit_generator.state = state
        case random.Random():
            generator.setstate(state)
        case _:
            generator.set_state(state)


def attributes(value: Any) -> dict[str, Any]:
    if isinstance(value, nn.Module):
        tensors = dict(value.named_parameters(recurse=False)) | dict(value.named_buffers(recurse=False))
        others = {name: item for name, item in vars(value).items() if name not in TORCH_INTERNALS}
        return dict(value.named_children()) | tensors | others
    if isinstance(value, gym.Wrapper):
        return {name: item for name, item in vars(value).items() if name != "env" and not name.startswith("_")}
    return vars(value)


def is_plain_object(value: Any) -> bool:
    """Whether all of its state is in its attributes, and none in compiled code or a simulator."""
    in_python = type(value).__new__ is object.__new__ or isinstance(value, SimpleNamespace)
    return in_python and hasattr(value, "__dict__") and not isinstance(value, gym.Env)


class Packer:
    def __init__(self, script: Script, settings: dict[str, Any], elsewhere: dict[str, Any]) -> None:
        """`settings` are the run's at its start. What is saved `elsewhere`, by path, is only referred to."""
        self.script = script
        self.settings = settings
        self.seen = {id(value): (path, value) for path, value in elsewhere.items()}  # holding a value keeps its id
        self.optimizers: dict[str, torch.optim.Optimizer] = {}
        self.prebuilt: set[str] = set()  # the paths of what can be filled in, but not built from its data
        self.unsaved: list[str] = []

    def scheduled(self) -> list[torch.optim.Optimizer]:
        """The optimisers of the learning-rate schedulers that have been packed."""
        return [value.optimizer for _, value in self.seen.values() if isinstance(value, LRScheduler)]

    def pack(self, value: Any, path: str) -> Any:
        if type(value) in PLAIN:
            return value
        if isinstance(value, CONSTANT) or inspect.isroutine(value):
            return {"kind": "constant"}
        if id(value) in self.seen:
            return {"kind": "alias", "of": self.seen[id(value)][0]}
        if not isinstance(value, tuple | frozenset):
            self.seen[id(value)] = path, value

        if isinstance(value, Tensor):
            return {
                "kind": "tensor",
                "data": value.detach().cpu(),
                "requires_grad": value.is_leaf and value.requires_grad,
            }
        if isinstance(value, np.ndarray | np.generic) and not value.dtype.hasobject:
            file = io.BytesIO()
            np.save(file, value, allow_pickle=False)
            data = torch.frombuffer(file.getbuffer(), dtype=torch.uint8)
            return {"kind": "array", "data": data, "scalar": isinstance(value, np.generic)}
        if isinstance(value, dict):
            keys = [self.pack(key, f"{path}.keys()[{i}]") for i, key in enumerate(value)]
            values = [self.pack(item, f"{path}.values()[{i}]") for i, item in enumerate(value.values())]
            return {"kind": "dict", "keys": keys, "values": values}
        for name, kind in SEQUENCES.items():
            if isinstance(value, kind):
                items = [self.pack(item, f"{path}[{i}]") for i, item in enumerate(value)]
                packed = {"kind": "sequence", "base": name, "class": type(value).__name__, "items": items}
                return packed | {"maxlen": getattr(value, "maxlen", None)}
        return self.pack_object(value, path)

    def pack_object(self, value: Any, path: str) -> dict[str, Any]:
        if isinstance(value, nn.Module) or not self.script.defines(value):
            self.prebuilt.add(path)
        if isinstance(value, torch.optim.Optimizer):
            self.optimizers[path] = value
        if generator_state(value) is not None:
            return {"kind": "generator", "state": self.pack(generator_state(value), f"{path}.state")}
        if hasattr(value, "state_dict") and hasattr(value, "load_state_dict") and not isinstance(value, nn.Module):
            return {"kind": "stateful", "state": self.pack(value.state_dict(), f"{path}.state_dict()")}
        if not is_plain_object(value):
            raise CantSave
        return {"kind": "object", "class": type(value).__name__, "attributes": self.pack_attributes(value, path)}

    def pack_attributes(self, owner: Any, path: str) -> dict[str, Any]:
        """A library's object is saved whole or not at all. Of any other, what can't be saved is left out and noted."""
        in_parts = isinstance(owner, nn.Module | gym.Wrapper) or self.script.defines(owner)
        packed = {}
        for name, value in attributes(owner).items():
            if isinstance(owner, self.script.names["Args"]) and value is self.settings.get(name):
                continue  # only a schedule's changes are saved, so that a resume can change --total-timesteps
            known = len(self.seen)
            try:
                packed[name] = self.pack(value, f"{path}.{name}")
            except CantSave:
                if not in_parts:
                    raise
                self.unsaved.append(f"{path}.{name}")
                while len(self.seen) > known:
                    self.seen.popitem()
        return packed


class Unpacker:
    def __init__(self, script: Script, device: str, elsewhere: dict[str, Any]) -> None:
        self.script = script
        self.device = device
        self.by_path = dict(elsewhere)
        self.filled: set[int] = set()

    def unpack(self, packed: Any, fresh: Any, path: str) -> Any:
        """The saved value. `fresh` is what a new run has in its place, or None."""
        if not isinstance(packed, dict):
            return packed
        if packed["kind"] == "constant":
            return fresh
        if packed["kind"] == "alias":
            return self.by_path[packed["of"]]
        if id(fresh) in self.filled:  # two names that began as one object have since parted
            fresh = None
        self.by_path[path] = fresh  # for whatever within it refers back to it
        value = getattr(self, f"unpack_{packed['kind']}")(packed, fresh, path)
        self.by_path[path] = value
        self.filled.add(id(value))
        return value

    def missing(self, path: str) -> Refusal:
        return Refusal(f"The checkpoint has {path}, and a new run has nothing to load it into. Make one in __init__.")

    def unpack_tensor(self, packed: dict, fresh: Any, path: str) -> Tensor:
        data = packed["data"]
        if not isinstance(fresh, Tensor):
            return data.to(self.device, copy=True).requires_grad_(packed["requires_grad"])
        if fresh.shape != data.shape and isinstance(fresh, nn.Parameter):
            raise Refusal(f"{path} has the shape {list(fresh.shape)}, and {list(data.shape)} in the checkpoint.")
        if fresh.shape != data.shape or fresh.dtype != data.dtype or not fresh.is_leaf or 0 in fresh.stride():
            return data.to(fresh.device, copy=True).requires_grad_(packed["requires_grad"])
        with torch.no_grad():
            return fresh.copy_(data).requires_grad_(packed["requires_grad"])

    def unpack_array(self, packed: dict, fresh: Any, path: str) -> Any:
        array = np.load(io.BytesIO(packed["data"].numpy()), allow_pickle=False)
        if packed["scalar"]:
            return array[()]
        fits = isinstance(fresh, np.ndarray) and fresh.shape == array.shape and fresh.dtype == array.dtype
        if not (fits and fresh.flags.writeable):
            return array
        fresh[...] = array
        return fresh

    def unpack_dict(self, packed: dict, fresh: Any, path: str) -> dict:
        result = fresh if isinstance(fresh, dict) else {}
        fresh_keys = dict(enumerate(result))
        fresh_values = dict(result)
        keys = [self.unpack(key, fresh_keys.get(i), f"{path}.keys()[{i}]") for i, key in enumerate(packed["keys"])]
        result.clear()
        for i, (key, value) in enumerate(zip(keys, packed["values"], strict=True)):
            result[key] = self.unpack(value, fresh_values.get(key), f"{path}.values()[{i}]")
        return result

    def unpack_sequence(self, packed: dict, fresh: Any, path: str) -> Any:
        base = SEQUENCES[packed["base"]]
        fresh_items: dict[int, Any] = dict(enumerate(fresh)) if isinstance(fresh, base) else {}
        items = [self.unpack(item, fresh_items.get(i), f"{path}[{i}]") for i, item in enumerate(packed["items"])]
        if base is list and isinstance(fresh, list):
            fresh[:] = items
            return fresh
        if base is deque:
            return deque(items, packed["maxlen"])
        own_class: Any = self.script.names.get(packed["class"])
        if hasattr(own_class, "_fields"):  # a named tuple
            return own_class._make(items)
        return base(items)

    def unpack_generator(self, packed: dict, fresh: Any, path: str) -> Any:
        if generator_state(fresh) is None:
            raise self.missing(path)
        set_generator_state(fresh, self.unpack(packed["state"], generator_state(fresh), f"{path}.state"))
        return fresh

    def unpack_stateful(self, packed: dict, fresh: Any, path: str) -> Any:
        if not hasattr(fresh, "load_state_dict"):
            raise self.missing(path)
        capturable = [group.get("capturable") for group in getattr(fresh, "param_groups", [])]
        fresh.load_state_dict(self.unpack(packed["state"], fresh.state_dict(), f"{path}.state_dict()"))
        for group, flag in zip(getattr(fresh, "param_groups", []), capturable, strict=True):
            if flag is not None:
                group["capturable"] = flag  # it goes by this start's device
        return fresh

    def unpack_object(self, packed: dict, fresh: Any, path: str) -> Any:
        if not is_plain_object(fresh) or isinstance(fresh, CONSTANT):
            own_class = self.script.names.get(packed["class"])
            if not isinstance(own_class, type) or issubclass(own_class, nn.Module):
                raise self.missing(path)
            fresh = object.__new__(own_class)
            self.by_path[path] = fresh
        self.unpack_attributes(packed["attributes"], fresh, path)
        return fresh

    def unpack_attributes(self, packed: dict[str, Any], owner: Any, path: str) -> None:
        for name, item in packed.items():
            if item == {"kind": "constant"}:
                continue
            fresh = attributes(owner).get(name)
            value = self.unpack(item, fresh, f"{path}.{name}")
            if isinstance(owner, nn.Module):
                setattr(owner, name, value)
            else:
                vars(owner)[name] = value  # also where a dataclass is frozen
