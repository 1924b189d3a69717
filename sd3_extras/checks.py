"""Refuse settings that can't work."""

from dataclasses import fields
from itertools import pairwise
from typing import Any, get_type_hints

import numpy as np
import psutil
import torch
from pydantic import ConfigDict, TypeAdapter, ValidationError

from sd3_extras import Refusal
from sd3_extras.script import Script

ANY_TYPE = ConfigDict(arbitrary_types_allowed=True)
FLOAT_BYTES = 4


def flag(setting: str) -> str:
    return "--" + setting.replace("_", "-")


def validate(args: Any, script: Script) -> None:
    """Check each setting against its annotation, and convert it to that type in place."""
    annotations = get_type_hints(type(args), localns=script.names, include_extras=True)
    for setting in fields(args):
        value = getattr(args, setting.name)
        if value is None and setting.default is None:
            continue
        annotation = annotations[setting.name]
        adapter = TypeAdapter(list[annotation], config=ANY_TYPE)  # type: ignore[valid-type]  # a list takes any config
        try:
            (converted,) = adapter.validate_python([value])
        except ValidationError as error:
            raise Refusal(f"{flag(setting.name)} can't be {value}. {error.errors()[0]['msg']}.") from error
        setattr(args, setting.name, converted)
    if getattr(args, "hidden_sizes", None) == ():
        raise Refusal("--hidden-sizes can't be empty. Give one size for each layer.")


def check_memory(args: Any, state_size: int, action_size: int) -> None:
    """Refuse what is certain to exceed the device's memory. The estimates are lower bounds."""
    memory = torch.cuda.mem_get_info()[0] if args.cuda else psutil.virtual_memory().total
    hidden_sizes = np.ravel(getattr(args, "hidden_sizes", None) or ()).tolist()
    layers = [state_size + action_size, *hidden_sizes, 1]
    weights = sum(inputs * outputs for inputs, outputs in pairwise(layers))
    activations = getattr(args, "batch_size", 1) * sum(layers)
    floats = {
        "--buffer-size": getattr(args, "buffer_size", 0) * (2 * state_size + action_size + 2),
        "--hidden-sizes": 2 * 4 * weights,  # an actor and a critic, each with its gradients and Adam's two moments
        "--batch-size": 2 * activations,
        "--num-noise-samples or --batch-size": getattr(args, "num_noise_samples", 0) * activations,
    }
    for flags, count in floats.items():
        if FLOAT_BYTES * count > memory:
            need = f"{FLOAT_BYTES * count / 1e9:,.0f} GB, and there are {memory / 1e9:,.0f}"
            raise Refusal(f"With observations of size {state_size}, this run needs {need}. Cut {flags}.")
