"""Switch one speed-up off in a worker's process, so that `sd3-benchmark speed --without` can show what it gives."""

import torch

from sd3_extras.speed import arithmetic, cpu_graph, replay, sweep

# Each speed-up, by the function that takes it.
SWITCHES = {
    "sweep": (sweep, "attach"),
    "onednn": (arithmetic, "onednn_is_safe"),
    "small-products": (arithmetic, "spare_narrow_layers"),
    "replay": (replay.Replayer, "take_over"),
    "shared-scratch": (cpu_graph, "share_memory"),
    "denormals": (torch, "set_flush_denormal"),
}


def switch_off(speedup: str) -> None:
    owner, function = SWITCHES[speedup]
    setattr(owner, function, lambda *_: False)
