"""`--quantize int8`: laid out as float weights are, and followed by a scale for each output.

Activations become int16 with a scale for each row, never for the batch, so that the sequences of a batch cannot change
each other. fbgemm's int8 matmul scales over the batch.
"""

from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor

from ...quantization.tensor import QuantizedTensor
from .float_weights import HALF, INPUT, LANE, FloatFormat, FloatRows, Panel
from .jit.functions import absolute, fold, maximum, rounded, total, zeros
from .jit.language import Index, Pointer, Value, Variable, intrinsic, loop
from .jit.target import Target
from .matmul import STRIP, Count, Reader, Tile

_MAX_INPUT = 32_000.0
_MAX_INPUT_SUM = 16_000_000.0  # of a row's magnitudes: times 127, with rounding, it still fits the int32 sums
_FLOAT = torch.float32.itemsize


@dataclass(frozen=True)
class Int16Rows(FloatRows):
    """The rows' scales follow them."""

    dtype = torch.int16

    def row_bytes(self, width: Count) -> Count:
        return width * self.dtype.itemsize + _FLOAT

    def pack(self, read: Reader, width: Value, tile: Pointer, height: Value, row: Value) -> None:
        peaks, sums = Variable(zeros(STRIP)), Variable(zeros(STRIP))
        for column in loop(0, width, STRIP):
            magnitudes = absolute(read(column))
            peaks.value = maximum(peaks.value, magnitudes)
            sums.value += magnitudes
        unit = maximum(maximum(total(sums.value) / _MAX_INPUT_SUM, fold(peaks.value, maximum) / _MAX_INPUT), 1e-30)
        inverse = 1.0 / unit
        self.scales(tile, width, height)[row] = unit
        super().pack(lambda column: rounded(read(column) * inverse, self.dtype), width, tile, height, row)

    def scales(self, tile: Pointer, width: Value, height: Index) -> Pointer:
        return (tile.view(self.dtype) + width * height).view(torch.float32)


@dataclass(frozen=True)
class Int8Format(FloatFormat):
    dtype: torch.dtype = torch.int8
    sum_dtype = torch.int32

    @property
    def rows(self) -> Int16Rows:
        return Int16Rows()

    def panel_bytes(self, target: Target, width: int) -> int:
        return target.panel * (width + _FLOAT)

    def store(self, target: Target, weight: Tensor | QuantizedTensor, matrix: Tensor, first_panel: int) -> None:
        assert isinstance(weight, QuantizedTensor)
        count, width = weight.shape
        size = len(matrix) // (width + _FLOAT) * width
        super().store(target, (weight.parts["codes"][:, :width] ^ 128).view(torch.int8), matrix[:size], first_panel)
        matrix[size:].view(torch.float32)[first_panel * target.panel :][:count] = weight.parts["scales"][:, 0]

    def axes(self) -> tuple[int, ...]:
        return HALF, LANE, INPUT  # a lane holds one output's weights for two inputs, whose products are summed

    def load(self, weights: Pointer, lanes: int) -> list[Value]:
        return [(weights + half * 2 * lanes).load(2 * lanes).to(torch.int16) for half in range(2)]

    def accumulate(self, target: Target, inputs: Value, weights: Value, sums: Value) -> Value:
        """Where there is VNNI, LLVM fuses the product with the sum."""
        return sums + multiply_add_pairs(target, inputs.view(torch.int16), weights)

    def sum_tile(self, tile: Tile, height: Index, panels: list[Value], sums: Pointer) -> None:
        super().sum_tile(tile, height, panels, sums)
        size, row_scales = tile.target.panel, self.rows.scales(tile.rows, tile.width, height)
        scales = _scales(tile, *panels).load(size)
        for row in loop(0, height):
            sums[row * size] = (sums + row * size).load(size) * (row_scales[row] * scales)

    def decode_panel(self, tile: Tile, panel: Value, emit: Callable[[Value, list[Value]], None]) -> None:
        own, lanes = Panel(tile, panel, self.dtype), tile.target.lanes
        scales = [(_scales(tile, panel) + half * lanes).load(lanes) for half in range(2)]
        for strip in loop(0, own.num_strips):
            for offset in range(STRIP):
                pairs = self.load(own.weights(strip, offset - offset % 2), lanes)
                codes = [each.take(range(offset % 2, 2 * lanes, 2)).to(torch.float32) for each in pairs]
                emit(strip * STRIP + offset, [each * scale for each, scale in zip(codes, scales, strict=True)])


def multiply_add_pairs(target: Target, first: Value, second: Value) -> Value:
    """Multiplies int16 by int16, and adds neighbours in int32."""
    if target.vectors == "portable":
        products = first.to(torch.int32) * second.to(torch.int32)
        return products.take(range(0, products.width, 2)) + products.take(range(1, products.width, 2))
    name = "llvm.x86.avx512.pmaddw.d.512" if target.vectors == "avx512" else "llvm.x86.avx2.pmadd.wd"
    return intrinsic(name, first, second, returns=torch.int32)


def _scales(tile: Tile, panel: Value) -> Pointer:
    size = tile.target.panel
    return (tile.weights + tile.num_panels * tile.width * size).view(torch.float32) + panel * size
