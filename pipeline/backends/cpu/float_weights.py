"""16-bit and 32-bit float weights, exactly as stored, with float32 sums.

A matrix is laid out as (stream, panel, strip, two inputs by `Target.panel` outputs). Stream 0 holds the first two
inputs of every strip, stream 1 the next two, and so on. A tile holds its rows' first strips, then their next.
"""

from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor

from ...quantization.tensor import QuantizedTensor
from .jit.functions import divide_up, fma, zeros
from .jit.language import Index, Pointer, Value, Variable, constant, in_register, loop
from .jit.target import Target
from .matmul import CACHE_LINE, STRIP, Count, Reader, RowFormat, Tile, WeightFormat

# The axes of a weight matrix as it is cut for packing. A panel's outputs are two vectors, its halves.
_PANEL, HALF, LANE, _STRIP, _STREAM, INPUT = range(6)
_STREAMS = 4  # a core reads memory a fifth faster from several places at once
_LEAD = 2048  # bytes by which prefetching stays ahead of reading


@dataclass(frozen=True)
class FloatRows(RowFormat):
    dtype = torch.float32

    def row_bytes(self, width: Count) -> Count:
        return width * self.dtype.itemsize

    def pack(self, read: Reader, width: Value, tile: Pointer, height: Value, row: Value) -> None:
        for column in loop(0, width, STRIP):
            tile.view(self.dtype)[row * STRIP + column * height] = read(column)


@dataclass(frozen=True)
class FloatFormat(WeightFormat):
    dtype: torch.dtype
    sum_dtype = torch.float32  # of one lane of sums, and of the inputs that are broadcast to it

    @property
    def rows(self) -> FloatRows:
        return FloatRows()

    def panel_bytes(self, target: Target, width: int) -> int:
        return target.panel * width * self.dtype.itemsize

    def store(self, target: Target, weight: Tensor | QuantizedTensor, matrix: Tensor, first_panel: int) -> None:
        assert isinstance(weight, Tensor)
        cut = weight.reshape(-1, 2, target.lanes, weight.shape[1] // STRIP, _STREAMS, 2)
        arranged = cut.permute(_STREAM, _PANEL, _STRIP, *self.axes())
        panels = matrix.view(self.dtype).view(_STREAMS, -1, *arranged.shape[2:])
        panels[:, first_panel : first_panel + len(cut)] = arranged

    def axes(self) -> tuple[int, ...]:
        """The order in which `load` expects the weights of one stream's part of a strip."""
        # In bfloat16 a lane holds two outputs' weights, so that a shift and a mask widen them.
        return (INPUT, LANE, HALF) if self.dtype == torch.bfloat16 else (INPUT, HALF, LANE)

    def load(self, weights: Pointer, lanes: int) -> list[Value]:
        """In a kernel: a panel's two halves of weights, for as many inputs as one `sum_dtype` holds."""
        if weights.dtype == torch.bfloat16:
            pairs = weights.view(torch.int32).load(lanes)
            return [(pairs << 16).view(torch.float32), (pairs & -0x10000).view(torch.float32)]
        return [(weights + half * lanes).load(lanes).to(torch.float32) for half in range(2)]

    def accumulate(self, target: Target, inputs: Value, weights: Value, sums: Value) -> Value:
        return fma(inputs, weights, sums)

    def sum_tile(self, tile: Tile, height: Index, panels: list[Value], sums: Pointer) -> None:
        """All the sums are in registers."""
        assert isinstance(height, int)
        target, panel, rows = tile.target, Panel(tile, panels[0], self.dtype), tile.rows.view(self.rows.dtype)
        cells = [Variable(zeros(target.lanes, self.sum_dtype)) for _ in range(2 * height)]
        for strip in loop(0, panel.num_strips):
            inputs, running = rows + strip * (height * STRIP), [cell.value for cell in cells]
            for offset in range(0, STRIP, self.sum_dtype.itemsize // rows.dtype.itemsize):
                if offset % 2 == 0:
                    panel.prefetch(strip, offset // 2)
                halves = self.load(panel.weights(strip, offset), target.lanes)
                for row in range(height):
                    x = (inputs + (row * STRIP + offset)).view(self.sum_dtype).load().broadcast(target.lanes)
                    for index, half in enumerate(halves, 2 * row):
                        running[index] = in_register(self.accumulate(target, x, half, running[index]), target)
            for cell, summed in zip(cells, running, strict=True):
                cell.value = summed
        for index, cell in enumerate(cells):
            sums[index * target.lanes] = cell.value.to(torch.float32)

    def decode_panel(self, tile: Tile, panel: Value, emit: Callable[[Value, list[Value]], None]) -> None:
        own = Panel(tile, panel, self.dtype)
        for strip in loop(0, own.num_strips):
            for offset in range(STRIP):
                emit(strip * STRIP + offset, self.load(own.weights(strip, offset), tile.target.lanes))


class Panel:
    """Each visit prefetches an equal portion of what comes next, so that memory is busy during all of them."""

    def __init__(self, tile: Tile, index: Value, dtype: torch.dtype) -> None:
        self.num_strips, self._outputs = tile.width // STRIP, tile.target.panel
        size = tile.width // _STREAMS * self._outputs
        self._streams = [tile.weights.view(dtype) + (tile.num_panels * each + index) * size for each in range(_STREAMS)]
        self._strip_bytes = 2 * self._outputs * dtype.itemsize  # in one stream
        self._prefetch_stride = divide_up(constant(self._strip_bytes), tile.num_visits)
        lead = _LEAD + self.num_strips * self._strip_bytes * (tile.num_visits - 1 + tile.visit) // tile.num_visits
        self._ahead = [stream.view(torch.int8) + lead for stream in self._streams]

    def prefetch(self, strip: Value, stream: int) -> None:
        ahead = self._ahead[stream] + strip * self._prefetch_stride
        for offset in range(0, self._strip_bytes, CACHE_LINE):
            (ahead + offset).prefetch()

    def weights(self, strip: Value, offset: int) -> Pointer:
        """Those for input number `offset` of a strip."""
        return self._streams[offset // 2] + (strip * 2 + offset % 2) * self._outputs
