"""The product of fed rows and packed weights.

Every output is summed over its inputs in order, whatever the tile or the thread, so a row's result does not depend on
the rows beside it, to the last bit.
"""

from collections.abc import Callable
from dataclasses import dataclass

import torch

from .feed import count_tiles, tile_rows
from .jit.functions import divide_up, fma, maximum, zeros
from .jit.kernel import Call, Share
from .jit.language import Pointer, Value, Variable, intrinsic, local_array, loop, when
from .jit.target import Target
from .packing import STRIP, PackedMatrix

_LINE = 64
_LEAD = 4096  # bytes by which prefetching stays ahead of reading
_BAND_BYTES = 400_000  # of fed rows, which stay in the second-level cache while the weights stream past
_BAND_TILES = 4  # at least, or streaming the weights again for each band would cost more than it saves


class Product:
    """Builds the calls of matrix products, and owns the buffer between their two halves."""

    def __init__(self, rows: int, inputs: int, int8: bool) -> None:
        self._tiles = torch.empty(rows * inputs, dtype=torch.int16 if int8 else torch.float32)
        self._scales = torch.empty(rows, dtype=torch.float32)

    def calls(
        self,
        feed: Callable[..., None],
        source: torch.Tensor,
        matrix: PackedMatrix,
        out: torch.Tensor,
        *extras: torch.Tensor | float,
        add: bool = False,
    ) -> list[Call]:
        """`out = feed(source, *extras) @ matrix.T + bias`, or `out += ...`. Rows of `out` hold whole panels."""
        assert out.shape[1] == matrix.padded_outputs and len(out) * matrix.inputs <= len(self._tiles)
        fed = (self._tiles, self._scales, matrix.inputs)
        weights = (matrix.panels, matrix.scales, matrix.bias, matrix.padded_outputs)
        return [Call(feed, *fed, source, source.stride(0), *extras), Call(multiply, *fed, *weights, out, int(add))]


def multiply(
    share: Share,
    tiles: Pointer,
    row_scales: Pointer,
    inputs: Value,
    panels: Pointer,
    column_scales: Pointer | None,
    bias: Pointer,
    outputs: Value,
    out: Pointer,
    add: Value,
) -> None:
    target, tile_count = share.target, count_tiles(share)
    first_panel, end_panel = share.bounds(outputs // target.panel)
    band_tiles = maximum((inputs * 0 + _BAND_BYTES) // (inputs * target.tile * tiles.dtype.itemsize), _BAND_TILES)
    bands = divide_up(tile_count, band_tiles)
    sums = local_array(torch.float32, target.tile * target.panel)
    for band in loop(0, bands):
        first_tile, end_tile = band * tile_count // bands, (band + 1) * tile_count // bands
        for column in loop(first_panel * target.panel, end_panel * target.panel, target.panel):
            panel = panels + column * inputs
            for tile in loop(first_tile, end_tile):
                first, height = tile_rows(share, tile)
                stream = _Stream.during(panel, inputs, target, tile - first_tile, end_tile - first_tile)
                for unrolled in range(1, target.tile + 1):
                    with when(height.equals(unrolled)):
                        _sum_tile(target, tiles + first * inputs, unrolled, panel, inputs, stream, sums)
                for row in loop(first, first + height):
                    result = (sums + (row - first) * target.panel).load(target.panel)
                    if column_scales is not None:
                        result *= row_scales[row] * (column_scales + column).load(target.panel)
                    home = out + row * outputs + column
                    written = Variable(result + (bias + column).load(target.panel))
                    with when(add > 0):
                        written.value += home.load(target.panel)
                    home.store(written.value)


@dataclass(frozen=True)
class _Stream:
    """Prefetches weights at an even pace, so that memory is busy during all the tiles of a panel, not only the first."""

    position: Pointer
    pace: Value  # bytes prefetched for each line of weights that is read

    @staticmethod
    def during(panel: Pointer, inputs: Value, target: Target, tile: Value, tiles: Value) -> "_Stream":
        portion = inputs * (target.panel * panel.dtype.itemsize) // tiles
        return _Stream(panel.view(torch.int8) + _LEAD + portion * (tiles - 1 + tile), (tiles + _LINE - 1) // tiles)


def _sum_tile(
    target: Target, tile: Pointer, height: int, panel: Pointer, inputs: Value, stream: _Stream, out: Pointer
) -> None:
    """The innermost loop: `height` rows by one panel, with all the sums in registers."""
    int8 = panel.dtype == torch.int8
    depth = 2 if int8 else 1  # inputs that one instruction takes
    sums = [
        [Variable(zeros(target.lanes, torch.int32 if int8 else torch.float32)) for _ in range(2)] for _ in range(height)
    ]
    ahead = Variable(inputs * 0)
    for start in loop(0, inputs, STRIP):
        strip, weights = tile + start * height, panel + start * target.panel
        for offset in range(0, STRIP, depth):
            size = target.panel * panel.dtype.itemsize
            for _ in range(divide(offset * size), divide((offset + depth) * size)):
                (stream.position + ahead.value).prefetch()
                ahead.value += stream.pace
            halves = _load_weights(weights + offset * target.panel, target.lanes)
            for row in range(height):
                x = strip + (row * STRIP + offset)
                value = (x.view(torch.int32) if int8 else x).load().broadcast(target.lanes)
                for half, cell in zip(halves, sums[row], strict=True):
                    cell.value = cell.value + _dot_pairs(target, value, half) if int8 else fma(value, half, cell.value)
    for index, cell in enumerate(cell for row_sums in sums for cell in row_sums):
        (out + index * target.lanes).store(cell.value.to(torch.float32))


def divide(n):
    return n // _LINE


def _load_weights(weights: Pointer, lanes: int) -> list[Value]:
    """The two halves of a panel's next weights, widened."""
    if weights.dtype == torch.int8:
        return [(weights + half * 2 * lanes).load(2 * lanes).to(torch.int16) for half in range(2)]
    if weights.dtype == torch.bfloat16:
        pairs = weights.view(torch.int32).load(lanes)
        return [(pairs << 16).view(torch.float32), (pairs & -0x10000).view(torch.float32)]
    return [(weights + half * lanes).load(lanes).to(torch.float32) for half in range(2)]


def _dot_pairs(target: Target, pairs: Value, weights: Value) -> Value:
    """Multiply int16 by int16 and add neighbours. Where there is VNNI, LLVM may fuse this with the sum."""
    values = pairs.view(torch.int16)
    if target.vectors == "portable":
        products = values.to(torch.int32) * weights.to(torch.int32)
        return products.take(range(0, products.width, 2)) + products.take(range(1, products.width, 2))
    name = "llvm.x86.avx512.pmaddw.d.512" if target.vectors == "avx512" else "llvm.x86.avx2.pmadd.wd"
    return intrinsic(name, values, weights, returns=torch.int32)
