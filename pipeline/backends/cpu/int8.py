"""`--quantize int8` on the CPU kernels.

Weights have a scale for each output. Activations become int16 with a scale for each row, never for the batch, so that
the sequences of a batch cannot change each other. fbgemm's int8 matmul scales over the batch.
"""

import torch

from ..reference.int8 import quantize
from .jit.functions import absolute, fold, maximum, round_to_int16, total, zeros
from .jit.language import Pointer, Value, Variable, intrinsic, loop
from .jit.target import Target
from .linear import PackedLinearMethod
from .matmul import HALF, INPUT, LANE, STRIP, Reader, WeightFormat

_MAX_INPUT = 32_000.0
_MAX_INPUT_SUM = 16_000_000.0  # of a row's magnitudes: times 127, with rounding, it still fits the int32 sums


class Int8Format(WeightFormat):
    input_dtype = torch.int16
    sum_dtype = torch.int32
    cache_dtype = torch.float16  # beside int8 weights, a float32 cache would be half of what a step reads
    has_scales = True

    def packed_dtype(self, stored: torch.dtype) -> torch.dtype:
        return torch.int8

    def encode(self, rows: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
        return quantize(rows)

    def axes(self, dtype: torch.dtype) -> tuple[int, ...]:
        return HALF, LANE, INPUT  # a lane holds one output's weights for two inputs, whose products are summed

    def convert_row(self, read: Reader, width: Value, scale: Pointer) -> Reader:
        peaks, sums = Variable(zeros(STRIP)), Variable(zeros(STRIP))
        for column in loop(0, width, STRIP):
            magnitudes = absolute(read(column))
            peaks.value = maximum(peaks.value, magnitudes)
            sums.value += magnitudes
        unit = maximum(maximum(total(sums.value) / _MAX_INPUT_SUM, fold(peaks.value, maximum) / _MAX_INPUT), 1e-30)
        inverse = 1.0 / unit
        scale.store(unit)
        return lambda column: round_to_int16(read(column) * inverse)

    def load(self, weights: Pointer, lanes: int) -> list[Value]:
        return [(weights + half * 2 * lanes).load(2 * lanes).to(torch.int16) for half in range(2)]

    def accumulate(self, target: Target, inputs: Value, weights: Value, sums: Value) -> Value:
        """Multiplies int16 by int16 and adds neighbours. Where there is VNNI, LLVM fuses this with the sum."""
        values = inputs.view(torch.int16)
        if target.vectors == "portable":
            products = values.to(torch.int32) * weights.to(torch.int32)
            return sums + (products.take(range(0, products.width, 2)) + products.take(range(1, products.width, 2)))
        name = "llvm.x86.avx512.pmaddw.d.512" if target.vectors == "avx512" else "llvm.x86.avx2.pmadd.wd"
        return sums + intrinsic(name, values, weights, returns=torch.int32)


class Int8LinearMethod(PackedLinearMethod):
    format = Int8Format()
