"""What lies around a mixture's matmuls, in one kernel each: the sort, the SwiGLU gate, and the sum over experts."""

from collections.abc import Iterable
from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor, nn

from ...model import hf_experts
from ...slow_paths import SlowPaths
from ..verify import KERNEL_LIMITS, noise, row_errors, verify
from .fused_layer import silu_and_mul
from .matmul import sorted_once

_COLUMNS = 512
_PROBE_ROWS, _PROBE_EXPERTS = 2, 3


def fuse_experts(layers: Iterable[nn.Module], slow_paths: SlowPaths) -> None:
    found: list[Any] = [module for layer in layers for module in layer.modules() if hf_experts.uses_interface(module)]
    with slow_paths.attempt("the Triton kernels around experts", "Their gates and sums run in plain PyTorch."):
        for module in {(type(module), module.down_proj.shape): module for module in found}.values():
            _verify(module)
        for module in found:
            hf_experts.use_kernels(module, sorted_once, silu_and_mul, combine)


def _verify(module: Any) -> None:
    down = module.down_proj
    (_, width, inner), limit = down.shape, KERNEL_LIMITS[down.dtype]
    shapes = (_PROBE_ROWS, _PROBE_EXPERTS, width), (_PROBE_ROWS, _PROBE_EXPERTS), (_PROBE_ROWS, 2 * inner)
    outputs, weights, gate_up = (noise(shape).to(down.device, down.dtype) for shape in shapes)
    verify(row_errors(combine(outputs, weights), hf_experts.weighted_sum(outputs, weights)).max(), limit)
    if hf_experts.is_swiglu(module):
        verify(row_errors(silu_and_mul(gate_up), type(module)._apply_gate(module, gate_up)).max(), limit)


def combine(outputs: Tensor, weights: Tensor) -> Tensor:
    """From the experts' outputs [rows, k, width] and their weights [rows, k] to [rows, width]."""
    rows, count, width = outputs.shape
    if weights.shape != (rows, count):
        raise ValueError(f"cannot weigh outputs {tuple(outputs.shape)} by {tuple(weights.shape)}")
    result = outputs.new_empty(rows, width)
    with torch.cuda.device_of(outputs):
        _combine_kernel[rows, triton.cdiv(width, _COLUMNS)](
            outputs.contiguous(), weights.contiguous(), result, COUNT=count, WIDTH=width, COLUMNS=_COLUMNS
        )
    return result


@triton.jit
def _combine_kernel(
    outputs: tl.tensor,
    weights: tl.tensor,
    result: tl.tensor,
    COUNT: tl.constexpr,
    WIDTH: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    row, column = tl.program_id(0).to(tl.int64), tl.program_id(1) * COLUMNS + tl.arange(0, COLUMNS)
    sums = tl.zeros((COLUMNS,), tl.float32)
    for visit in tl.static_range(COUNT):
        pair = row * COUNT + visit
        output = tl.load(outputs + pair * WIDTH + column, column < WIDTH, 0.0)
        sums += output.to(tl.float32) * tl.load(weights + pair).to(tl.float32)
    tl.store(result + row * WIDTH + column, sums, column < WIDTH)
