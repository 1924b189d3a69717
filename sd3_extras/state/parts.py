"""What the parts of a state are, and when one counts as that of a new run."""

import inspect
import logging
import random
import re
import weakref
from collections import defaultdict, deque
from contextlib import suppress
from enum import Enum
from functools import partial
from pathlib import PurePath
from types import ModuleType
from typing import Any, NamedTuple

import gymnasium as gym
import numpy as np
import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from sd3_extras.script import Script
from sd3_extras.state.classes import is_users

NUMBERS = {bool, int, float, complex}
PLAIN = NUMBERS | {type(None), str, torch.Size, torch.dtype, torch.device}  # `torch.load` takes these as they are
HANDLES = (gym.Env, logging.Logger, weakref.ref, nn.UninitializedParameter, nn.UninitializedBuffer)
CONSTANTS = (type, partial, ModuleType, Enum, PurePath, range, slice, re.Pattern, np.dtype, np.ufunc, *HANDLES)
GENERATORS = {
    "numpy": np.random.Generator,
    "legacy numpy": np.random.RandomState,
    "torch": torch.Generator,
    "python": random.Random,
}
MODULE_INTERNALS = vars(nn.Module()).keys() - {"training"}
WRAPPER_INTERNALS = {"env", "_cached_spec", "_saved_kwargs", "_metadata"}


class Part(NamedTuple):
    """What a new run has at one path."""

    value: Any
    form: Any  # as it was then


def is_constant(value: Any) -> bool:
    """Whether it is code, or something else that a checkpoint can point to but not hold."""
    return isinstance(value, CONSTANTS) or inspect.isroutine(value)


def enclosed_values(function: Any) -> list[Any]:
    values = []
    for cell in function.__closure__ or ():
        with suppress(ValueError):  # the variable has no value yet
            values.append(cell.cell_contents)
    return [value for value in values if type(value) in PLAIN]


def form(value: Any) -> Any:
    """What must be equal for a part to stand in for another. The rest is its content."""
    if isinstance(value, partial):
        return [form(value.func), *map(form, value.args), *map(form, value.keywords.values())]
    if inspect.isfunction(value) or inspect.ismethod(value):
        function = inspect.unwrap(getattr(value, "__func__", value))
        return [function.__code__, *enclosed_values(function)] if inspect.isfunction(function) else type(function)
    if isinstance(value, HANDLES):
        return type(value)
    if type(value) in PLAIN or is_constant(value):
        return [type(value), value]
    if isinstance(value, Tensor | np.ndarray):
        return [type(value), value.shape, value.dtype]
    return type(value)


def named_constants(script: Script) -> dict[str, Part]:
    """Those that training may come to use: the script's own, and a defaultdict's usual factories."""
    constants: dict[str, Any] = {kind.__name__: kind for kind in (int, float, list, set, dict, deque)}
    for name, value in script.names.items():
        if isinstance(value, type) and issubclass(value, Enum):
            constants |= {f"{name}.{member.name}": member for member in value}
        if is_constant(value) and is_users(value, script):
            constants[name] = value
    return {f"script.{name}": Part(value, form(value)) for name, value in constants.items()}


def instance_variables(value: Any) -> dict[str, Any]:
    variables: Any = object.__getstate__(value) or {}
    if isinstance(variables, tuple):  # its class has __slots__
        in_dict, in_slots = variables
        return (in_dict or {}) | in_slots
    return variables


def registered(module: nn.Module) -> dict[str, Any]:
    """A module's own children, parameters and buffers, also those that are None."""
    descendants = module.named_modules(remove_duplicate=False)
    children = {name: child for name, child in descendants if name and "." not in name}
    parameters = dict(module.named_parameters(recurse=False, remove_duplicate=False))
    buffers = dict(module.named_buffers(recurse=False, remove_duplicate=False))
    others = set(dir(module)) - set(dir(type(module))) - set(vars(module))
    return children | parameters | buffers | {name: None for name in sorted(others) if getattr(module, name, 0) is None}


def attributes(owner: Any) -> dict[str, Any]:
    """Its attributes, less its library's bookkeeping and any method that a speed-up or a scheduler has wrapped."""
    found = {}
    for name, value in instance_variables(owner).items():
        wraps_a_method = callable(value) and inspect.isroutine(getattr(type(owner), name, None))
        if not wraps_a_method:
            found[name] = value
    match owner:
        case nn.Module():
            return registered(owner) | {name: value for name, value in found.items() if name not in MODULE_INTERNALS}
        case Optimizer():
            return {name: value for name, value in found.items() if not name.endswith("_hooks")}
        case gym.Wrapper():
            return {name: value for name, value in found.items() if name not in WRAPPER_INTERNALS}
        case defaultdict():
            return found | {"default_factory": owner.default_factory}
    return found


def entry_path(path: str, key: Any, index: int) -> str:
    """The path of a dictionary's value."""
    return f"{path}[{key!r}]" if type(key) is str else f"{path}.values()[{index}]"
