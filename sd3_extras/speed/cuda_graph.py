"""A step's GPU kernels, recorded once and launched again as one."""

import warnings
from collections.abc import Callable, Iterable
from typing import Any

import torch


def allow_capture(optimizers: Iterable[torch.optim.Optimizer]) -> None:
    warnings.filterwarnings("ignore", ".*capturable=True")  # about the one step before the capture
    for optimizer in optimizers:
        for group in optimizer.param_groups:
            if "capturable" in group:
                group["capturable"] = True


class CudaGraph:
    """Capturing runs the step's Python but not its kernels, so the first run replays too."""

    obstacle = None

    def __init__(self, step: Callable) -> None:
        self.step = step
        self.graph: torch.cuda.CUDAGraph | None = None

    def run(self) -> Any:
        if self.graph is None:
            self.graph = torch.cuda.CUDAGraph()
            with torch.cuda.graph(self.graph):
                self.result = self.step()
        self.graph.replay()
        return self.result
