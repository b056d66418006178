"""`--quantize int8` on a GPU: the reference's weights, with a Triton matmul that widens them only on the chip.

torch's own `_weight_int8pack_mm` gives each output to one CUDA thread, in float32, with reads that do not coalesce.
"""

from collections.abc import Iterable
from dataclasses import dataclass

import torch
import triton
import triton.language as tl
from torch import Tensor, nn

from ...slow_paths import SlowPaths
from ..reference import int8 as reference
from ..verify import KERNEL_LIMITS, noise, row_errors, verify


@dataclass(frozen=True)
class _Tiling:
    rows: int
    outputs: int
    inputs: int
    warps: int
    stages: int


# Few rows are bound by memory, and want many narrow programs with long reads. Many are bound by arithmetic.
_TILINGS = (_Tiling(16, 32, 256, 4, 4), _Tiling(64, 64, 128, 4, 3), _Tiling(128, 128, 64, 8, 3))
_FLOAT32_TILING = _Tiling(16, 32, 32, 4, 2)  # no tensor cores
PROBE_ROWS = tuple(tiling.rows - 3 for tiling in _TILINGS)  # one for each kernel that can be chosen


class Int8LinearMethod(reference.Int8LinearMethod):
    def enable_kernels(self, modules: Iterable[nn.Module], slow_paths: SlowPaths) -> None:
        linears = [module for module in modules if isinstance(module, reference.Int8Linear)]
        with slow_paths.attempt("the Triton int8 matmul", "Weights are widened for each step."):
            for linear in {(each.codes.shape, each.dtype, each.bias is None): each for each in linears}.values():
                for num_rows in PROBE_ROWS:
                    rows = noise((num_rows, linear.in_features), num_rows).to(self.device, linear.dtype)
                    actual = triton_matmul(rows, linear.codes, linear.scales, linear.bias)
                    verify(row_errors(actual, linear.multiply(rows)).max(), KERNEL_LIMITS[linear.dtype])
            for linear in linears:
                linear.matmul = triton_matmul


def triton_matmul(rows: Tensor, codes: Tensor, scales: Tensor, bias: Tensor | None) -> Tensor:
    """`rows` [num_rows, inputs] by `codes` [outputs, inputs], each output times its scale, plus its bias."""
    num_rows, (outputs, inputs) = len(rows), codes.shape
    tiling = next((tiling for tiling in _TILINGS if num_rows <= tiling.rows), _TILINGS[-1])
    if rows.dtype == torch.float32:
        tiling = _FLOAT32_TILING
    result = rows.new_empty(num_rows, outputs)
    with torch.cuda.device_of(rows):
        # Rows vary fastest, so that the programs which read the same weights run together.
        _int8_matmul_kernel[triton.cdiv(num_rows, tiling.rows), triton.cdiv(outputs, tiling.outputs)](
            *(rows.contiguous(), codes, scales, bias, result),
            *(num_rows, outputs, inputs),
            TILE_ROWS=tiling.rows,
            TILE_OUTPUTS=tiling.outputs,
            TILE_INPUTS=tiling.inputs,
            num_warps=tiling.warps,
            num_stages=tiling.stages,
        )
    return result


@triton.jit(do_not_specialize=["num_rows"])
def _int8_matmul_kernel(
    rows: tl.tensor,
    codes: tl.tensor,
    scales: tl.tensor,
    bias: tl.tensor,
    result: tl.tensor,
    num_rows: tl.tensor,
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
        values = tl.load(rows + row * inputs + at[:, None], (row < num_rows) & (at[:, None] < inputs), 0.0)
        total = tl.dot(weights.to(values.dtype), values, total, input_precision="ieee")
    total *= tl.load(scales + output, output < outputs, 0.0)
    if bias is not None:
        total += tl.load(bias + output, output < outputs, 0.0).to(tl.float32)
    tl.store(result + row * outputs + output, total, (row < num_rows) & (output < outputs))
