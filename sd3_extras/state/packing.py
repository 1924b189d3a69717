"""From objects to plain data."""

import random
from collections.abc import Iterable
from typing import Any

import numpy as np
import torch
from numpy.lib.format import dtype_to_descr
from torch import Tensor, nn
from torch.optim import Optimizer
from torch.optim.lr_scheduler import LRScheduler

from sd3_extras.script import Script
from sd3_extras.state import classes
from sd3_extras.state.parts import GENERATORS, NUMBERS, PLAIN, Part, attributes, entry_path, form, is_constant

LONGEST_PATH = 600  # a longer one, as in a linked list, would exhaust the stack
LARGE_ARRAY = 1024  # bytes, from which an array is worth an entry of its own in the file
UNCHANGED = {"kind": "unchanged"}
DELETED = {"kind": "deleted"}


class CantSave(Exception):
    pass


def on_cpu(tensor: Tensor) -> Tensor:
    """Ready for `torch.save`, which would write the whole of a tensor of which this is a view."""
    tensor = tensor.detach().cpu()
    return tensor.clone() if tensor.untyped_storage().nbytes() > tensor.nbytes else tensor


def generator_state(generator: Any) -> Any:
    match generator:
        case np.random.Generator():
            return generator.bit_generator.state
        case random.Random():
            return generator.getstate()
    return generator.get_state()


def has_state_dict(value: Any) -> bool:
    """PyTorch's own classes are better saved by their attributes, which say whose parameters they hold."""
    is_torch = isinstance(value, nn.Module | Optimizer | LRScheduler)
    return hasattr(type(value), "state_dict") and hasattr(type(value), "load_state_dict") and not is_torch


def has_hooks(value: Any) -> bool:
    return isinstance(value, nn.Module) and any(vars(value)[name] for name in ("_forward_hooks", "_forward_pre_hooks"))


class Packer:
    """One pass through a state. The first is `surveying`: it notes in `initial` what a new run has."""

    def __init__(
        self,
        script: Script,
        device: str,
        initial: dict[str, Part],
        roots: dict[str, Any],
        for_acting: bool,
        surveying: bool,
    ) -> None:
        self.script = script
        self.device = device
        self.initial = initial
        self.for_acting = for_acting
        self.surveying = surveying
        self.paths = {id(value): path for path, value in roots.items()}
        self.seen: list[Any] = []  # holding a value keeps its id from being used again
        self.packed: dict[str, Any] = {}
        self.unsaved: list[str] = []

    def found(self, kind: type) -> dict[str, Any]:
        """The packed values of one class, by path."""
        return {self.paths[id(value)]: value for value in self.seen if isinstance(value, kind)}

    def pack_owners(self, owners: dict[str, Any]) -> None:
        self.packed = {name: self.pack_attributes(owner, name, in_parts=True) for name, owner in owners.items()}

    def pack(self, value: Any, path: str) -> Any:
        if id(value) in self.paths:
            return {"kind": "alias", "of": self.paths[id(value)]}
        if self.surveying:
            self.initial[path] = Part(value, form(value))
        initial = self.initial.get(path)
        same_form = initial is not None and initial.form == form(value)

        if type(value) in PLAIN:
            return UNCHANGED if same_form else value
        if is_constant(value):
            return UNCHANGED if same_form else self.pack_constant(value)
        if self.for_acting and isinstance(value, Optimizer | LRScheduler):
            return UNCHANGED
        if len(path) > LONGEST_PATH:
            raise CantSave
        if isinstance(value, np.generic):
            return self.pack_array(np.asarray(value), path) | {"kind": "scalar"}
        if type(value) in (bytes, bytearray):
            return {"kind": "bytes", "data": value.hex(), "mutable": type(value) is bytearray}
        if not isinstance(value, tuple | frozenset):
            self.paths[id(value)] = path
            self.seen.append(value)

        # Data that training replaced are replaced on loading too. Any other object is filled in if one is there.
        is_data = isinstance(value, (Tensor, np.ndarray, *classes.COLLECTIONS))
        in_place = same_form and initial is not None and (initial.value is value or not is_data)
        return self.pack_content(value, path, in_place) | {"in_place": in_place}

    def pack_constant(self, value: Any) -> dict[str, Any]:
        """A function or the like, where a new run has none or another: say where a new run does have it."""
        for path, part in self.initial.items():
            if is_constant(part.value) and part.form == form(value):
                return {"kind": "constant", "of": path}
        raise CantSave

    def pack_content(self, value: Any, path: str, in_place: bool) -> dict[str, Any]:
        if isinstance(value, Tensor):
            return self.pack_tensor(value)
        if type(value) is np.ndarray:
            return self.pack_array(value, path)
        for library, kind in GENERATORS.items():
            if type(value) is kind:
                state = self.pack(generator_state(value), f"{path}.state")
                return {"kind": "generator", "library": library, "state": state}
        if in_place and has_state_dict(value):
            return {"kind": "stateful", "state": self.pack(value.state_dict(), f"{path}.state_dict()")}
        return self.pack_object(value, path, in_place)

    def pack_tensor(self, tensor: Tensor) -> dict[str, Any]:
        if tensor.layout != torch.strided:
            raise CantSave
        learns = tensor.is_leaf and tensor.requires_grad
        gradient = tensor.grad if learns and not self.for_acting else None  # it may add up over several steps
        return {
            "kind": "tensor",
            "data": on_cpu(tensor),
            "gradient": None if gradient is None else gradient.detach().to("cpu", copy=True),
            "learns": learns,
            "parameter": isinstance(tensor, nn.Parameter),
            "stays_on_cpu": tensor.device.type != self.device,
        }

    def pack_array(self, array: np.ndarray, path: str) -> dict[str, Any]:
        data: Any
        if array.dtype == object:
            data = self.pack_items(array.flat, path)
        elif array.dtype.hasobject:
            raise CantSave
        elif array.nbytes >= LARGE_ARRAY and array.dtype.char in "?bBhilqefdFD" and array.dtype.isnative:
            data = torch.from_numpy(np.require(array, requirements=["C", "W"]))
        else:
            data = array.tobytes().hex()
        return {"kind": "array", "dtype": dtype_to_descr(array.dtype), "shape": array.shape, "data": data}

    def pack_items(self, items: Iterable[Any], path: str) -> list[Any]:
        return [item if type(item) in NUMBERS else self.pack(item, f"{path}[{i}]") for i, item in enumerate(items)]

    def pack_object(self, value: Any, path: str, in_place: bool) -> dict[str, Any]:
        kind = type(value)
        can_build = classes.can_build(kind, self.script) and not has_hooks(value)
        if not classes.is_transparent(kind) or not (can_build or (in_place and not isinstance(value, tuple))):
            raise CantSave
        packed: dict[str, Any] = {"kind": "object", "class": classes.label(kind, self.script)}
        if isinstance(value, dict):
            packed["keys"] = [
                key if type(key) in PLAIN else self.pack(key, f"{path}.keys()[{i}]") for i, key in enumerate(value)
            ]
            packed["values"] = [self.pack(value[key], entry_path(path, key, i)) for i, key in enumerate(list(value))]
        elif isinstance(value, classes.COLLECTIONS):
            packed["items"] = self.pack_items(value, path)
            packed["maxlen"] = getattr(value, "maxlen", None)
        elif isinstance(value, nn.Module):
            buffers = value.named_buffers(recurse=False, remove_duplicate=False)
            packed["persistent"] = {name: name in value.state_dict() for name, _ in buffers}
        # A library's object is saved whole or not at all, but for PyTorch's, where a new run has one to fill in.
        in_parts = classes.is_users(kind, self.script) or (can_build and in_place)
        return packed | {"attributes": self.pack_attributes(value, path, in_parts)}

    def pack_attributes(self, owner: Any, path: str, in_parts: bool) -> dict[str, Any]:
        """`in_parts`, what can't be saved is left out and noted."""
        current = attributes(owner)
        if self.surveying:
            self.initial[f"{path}.*"] = Part(list(current), None)
        names_at_the_start = self.initial.get(f"{path}.*", Part([], None)).value
        packed = {name: DELETED for name in names_at_the_start if name not in current}
        for name, value in current.items():
            known = len(self.seen)
            try:
                packed[name] = self.pack(value, f"{path}.{name}")
            except CantSave:
                if not in_parts:
                    raise
                self.unsaved.append(f"{path}.{name}")
                while len(self.seen) > known:
                    del self.paths[id(self.seen.pop())]
        return packed
