"""Floating-point rows times int8 weights, in Triton. The weights are widened only once they are on the chip.

torch's own `_weight_int8pack_mm` gives each output to one CUDA thread, in float32, with reads that do not coalesce.
"""

from dataclasses import dataclass

import torch
import triton
import triton.language as tl
from torch import Tensor


@dataclass(frozen=True)
class _Tiling:
    rows: int
    outputs: int
    inputs: int
    warps: int
    stages: int


# Few rows wait for memory, and want many narrow programs with long reads. Many rows wait for arithmetic.
_TILINGS = (_Tiling(16, 32, 256, 4, 4), _Tiling(64, 64, 128, 4, 3), _Tiling(128, 128, 64, 8, 3))
_FLOAT32_TILING = _Tiling(16, 32, 32, 4, 2)  # no tensor cores
PROBE_ROWS = tuple(tiling.rows - 3 for tiling in _TILINGS)  # one for each kernel that can be chosen


def int8_product(rows: Tensor, codes: Tensor, scales: Tensor, bias: Tensor | None) -> Tensor:
    """`rows` [count, inputs] by `codes` [outputs, inputs], each output times its scale, plus its bias."""
    count, (outputs, inputs) = len(rows), codes.shape
    tiling = next((tiling for tiling in _TILINGS if count <= tiling.rows), _TILINGS[-1])
    if rows.dtype == torch.float32:
        tiling = _FLOAT32_TILING
    result = rows.new_empty(count, outputs)
    with torch.cuda.device_of(rows):
        # Rows vary fastest, so that the programs which read the same weights run together.
        _product_kernel[triton.cdiv(count, tiling.rows), triton.cdiv(outputs, tiling.outputs)](
            *(rows.contiguous(), codes, scales, bias, result),
            *(count, outputs, inputs),
            TILE_ROWS=tiling.rows,
            TILE_OUTPUTS=tiling.outputs,
            TILE_INPUTS=tiling.inputs,
            num_warps=tiling.warps,
            num_stages=tiling.stages,
        )
    return result


@triton.jit(do_not_specialize=["count"])
def _product_kernel(
    rows: tl.tensor,
    codes: tl.tensor,
    scales: tl.tensor,
    bias: tl.tensor,
    result: tl.tensor,
    count: tl.tensor,
    outputs: tl.tensor,
    inputs: tl.tensor,
    TILE_ROWS: tl.constexpr,
    TILE_OUTPUTS: tl.constexpr,
    TILE_INPUTS: tl.constexpr,
) -> None:
    row = tl.program_id(0).to(tl.int64) * TILE_ROWS + tl.arange(0, TILE_ROWS)[None, :]
    output = tl.program_id(1).to(tl.int64) * TILE_OUTPUTS + tl.arange(0, TILE_OUTPUTS)[:, None]
    # Transposed, because tensor cores take only their left operand from registers, which is where it is widened.
    total = tl.full([TILE_OUTPUTS, TILE_ROWS], 0.0, tl.float32)
    for start in range(0, inputs, TILE_INPUTS):
        at = start + tl.arange(0, TILE_INPUTS)
        weights = tl.load(codes + output * inputs + at[None, :], (output < outputs) & (at[None, :] < inputs), 0)
        values = tl.load(rows + row * inputs + at[:, None], (row < count) & (at[:, None] < inputs), 0.0)
        total = tl.dot(weights.to(values.dtype), values, total, input_precision="ieee")
    total *= tl.load(scales + output, output < outputs, 0.0)
    if bias is not None:
        total += tl.load(bias + output, output < outputs, 0.0).to(tl.float32)
    tl.store(result + row * outputs + output, total, (row < count) & (output < outputs))
