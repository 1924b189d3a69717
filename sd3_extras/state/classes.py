"""Which classes a checkpoint may name, and how to find one again. Loading imports nothing and calls no `__init__`."""

import site
import sys
import sysconfig
from argparse import Namespace
from collections import Counter, OrderedDict, defaultdict, deque
from functools import cache
from pathlib import Path
from types import SimpleNamespace
from typing import Any

from torch import nn
from torch.optim import Optimizer
from torch.optim.lr_scheduler import LRScheduler

from sd3_extras.script import Script

COLLECTIONS = (list, deque, set, tuple, frozenset, dict)
STANDARD = (*COLLECTIONS, OrderedDict, defaultdict, Counter, SimpleNamespace, Namespace)
IMMUTABLE_TYPE = 1 << 8  # the flag of a class that is written in C
LIBRARY_FOLDERS = [sysconfig.get_path("stdlib"), *site.getsitepackages(), site.getusersitepackages()]


@cache
def is_library(module_name: str) -> bool:
    file = getattr(sys.modules.get(module_name), "__file__", None)
    if file is None:
        return module_name != "__main__"  # which has no file in a notebook
    return module_name.startswith("sd3_extras.") or any(Path(file).is_relative_to(folder) for folder in LIBRARY_FOLDERS)


def is_users(definition: Any, script: Script) -> bool:
    """Whether a class or a function comes from the script, or from other code that isn't installed."""
    module_name = str(getattr(definition, "__module__", ""))
    return module_name == script.names["__name__"] or not is_library(module_name)


def can_build(kind: type, script: Script) -> bool:
    """Whether an instance may be made from a file's data. A library's could act on them, as by deleting a file."""
    is_named_tuple = issubclass(kind, tuple) and hasattr(kind, "_fields")
    is_torch = issubclass(kind, nn.Module | Optimizer | LRScheduler)
    is_standard = any(kind is standard for standard in STANDARD)  # `in` would run a metaclass's own comparison
    return is_standard or is_named_tuple or is_torch or is_users(kind, script)


def label(kind: type, script: Script) -> str:
    """A class's name, which is the same whether the script is run or imported."""
    module_name = "script" if kind.__module__ == script.names["__name__"] else kind.__module__
    return f"{module_name}:{kind.__qualname__}"


def buildable_classes(script: Script) -> dict[str, type]:
    """By label, also those that a function has defined. Of two with one label, the later definition counts."""
    found: list[type] = [object]
    known = {id(object)}
    for kind in found:  # which grows meanwhile
        subclasses: list[type] = type.__subclasses__(kind)
        found += [subclass for subclass in subclasses if id(subclass) not in known]
        known.update(map(id, subclasses))
    return {label(kind, script): kind for kind in found if can_build(kind, script)}


def base_of(kind: type) -> Any:
    """The built-in class that holds an instance's content. It is `object` if all of that is in the attributes."""
    bases = (OrderedDict, defaultdict, *COLLECTIONS, SimpleNamespace, object)
    return next(base for base in bases if issubclass(kind, base))


def is_transparent(kind: type) -> bool:
    """Whether an instance keeps all of its state where Python can see it, and none in compiled code."""
    compiled_bases = [base for base in kind.__mro__ if base.__flags__ & IMMUTABLE_TYPE]
    has_compiled_fields = any(base.__basicsize__ > object.__basicsize__ for base in compiled_bases)
    return base_of(kind) is not object or (kind.__new__ is object.__new__ and not has_compiled_fields)
