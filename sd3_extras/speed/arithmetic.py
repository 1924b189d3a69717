"""Faster float32 on a CPU: oneDNN's matrix products, and no denormal numbers."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

MATMUL = torch.backends.mkldnn.matmul  # type: ignore[attr-defined]
# This setting sends products to oneDNN, which unlike MKL uses AVX-512 on every CPU that has it. It also permits
# bfloat16, but oneDNN takes that only on CPUs with AMX, and on some of Arm's.
ONEDNN = "bf16"
MKL = "ieee"
SMALL = 1_000_000  # multiplications, which MKL finishes in the time that oneDNN takes to start
NARROW = 32  # inputs or outputs
TOLERANCE = 2e-5  # of the largest value: float32 is off by 1e-6, and bfloat16 by 1e-3


def call(precision: str | None, function: Callable, *inputs: Any, **options: Any) -> Any:
    """Both settings are global, so they hold only for the call, and never for an environment."""
    previous = MATMUL.fp32_precision
    MATMUL.fp32_precision = precision or previous
    torch.set_flush_denormal(True)
    try:
        return function(*inputs, **options)
    finally:
        torch.set_flush_denormal(False)
        MATMUL.fp32_precision = previous


def set_precision(precision: str) -> None:
    MATMUL.fp32_precision = precision


def narrow_forward(layer: nn.Linear, x: Tensor) -> Tensor:
    """Leave a small product to MKL, and with few outputs its backward ones too."""
    if MATMUL.fp32_precision != ONEDNN or x.numel() * layer.out_features > SMALL:
        return type(layer).forward(layer, x)
    set_precision(MKL)
    y = type(layer).forward(layer, x)
    set_precision(ONEDNN)
    if y.grad_fn and layer.out_features <= NARROW:
        precisions = []

        def before_backward(*_: Any) -> None:
            precisions.append(MATMUL.fp32_precision)
            set_precision(MKL)

        y.grad_fn.register_prehook(before_backward)
        y.grad_fn.register_hook(lambda *_: set_precision(precisions.pop()))
    return y


def spare_narrow_layers(agent: nn.Module) -> None:
    for layer in agent.modules():
        if isinstance(layer, nn.Linear) and min(layer.in_features, layer.out_features) <= NARROW:
            vars(layer).setdefault("forward", partial(narrow_forward, layer))


def is_exact(rows: int, inputs: int, outputs: int) -> bool:
    """Whether a layer's product and its two backward ones are true float32."""
    generator = torch.Generator().manual_seed(0)
    x = torch.randn(rows, inputs, generator=generator)
    weight = torch.randn(outputs, inputs, generator=generator)
    gradient = torch.randn(rows, outputs, generator=generator)
    for left, right in [(x, weight.T), (gradient, weight), (gradient.T, x)]:
        expected = left.double() @ right.double()
        error = call(ONEDNN, torch.mm, left, right) - expected
        if error.abs().max() > TOLERANCE * expected.abs().max():
            return False
    return True


def onednn_is_safe(agent: nn.Module, batch_size: int) -> bool:
    cpu = torch.cpu.get_capabilities()
    if torch.backends.cpu.get_cpu_capability() != "AVX512" or cpu.get("amx_tile") or not cpu.get("avx512_bf16"):
        return False
    layers = [layer for layer in agent.modules() if isinstance(layer, nn.Linear)]
    shapes = {(layer.in_features, layer.out_features) for layer in layers if layer.in_features}  # a lazy one has none
    return torch.backends.mkldnn.is_available() and all(is_exact(batch_size, *shape) for shape in shapes)
