"""The product of fed rows and packed weights.

Every output is summed over its inputs in order, whatever the tile or the thread, so a row's result does not depend on
the rows beside it, to the last bit.
"""

from collections.abc import Callable

import torch

from .feed import count_tiles, tile_rows
from .jit.functions import divide_up, fma, maximum, zeros
from .jit.kernel import Call, Share
from .jit.language import Pointer, Value, Variable, constant, in_register, intrinsic, local_array, loop, when
from .jit.target import Target
from .packing import STREAMS, STRIP, PackedMatrix

_LINE = 64
_LEAD = 2048  # bytes by which prefetching stays ahead of reading
_BAND_BYTES = 400_000  # of fed rows, which stay in the second-level cache while the weights stream past
_BAND_TILES = 4  # at least, or streaming the weights again for each band would cost more than it saves


class Product:
    """Builds the two kinds of call that make a matrix product, and owns the buffer between them."""

    def __init__(self, rows: int, inputs: int, int8: bool) -> None:
        self._tiles = torch.empty(rows * inputs, dtype=torch.int16 if int8 else torch.float32)
        self._scales = torch.empty(rows, dtype=torch.float32)

    def feed(self, kernel: Callable[..., None], source: torch.Tensor, *extras: torch.Tensor | float) -> Call:
        """Take rows in through one of the kernels in `feed`."""
        return Call(kernel, self._tiles, self._scales, source.shape[1], source, source.stride(0), *extras)

    def multiply(self, matrix: PackedMatrix, out: torch.Tensor, add: bool = False) -> Call:
        """Write or add the product of the rows last fed to `out`, which has room for whole panels."""
        assert out.shape[1] == matrix.padded_outputs and matrix.int8 == (self._tiles.dtype == torch.int16)
        weights = (matrix.panels, matrix.scales, matrix.bias, matrix.padded_outputs)
        return Call(multiply, self._tiles, self._scales, matrix.inputs, *weights, out, out.stride(0), int(add))


def multiply(
    share: Share,
    tiles: Pointer,
    row_scales: Pointer,
    inputs: Value,
    weights: Pointer,
    column_scales: Pointer | None,
    bias: Pointer,
    outputs: Value,
    out: Pointer,
    stride: Value,
    add: Value,
) -> None:
    """Threads share the panels out between them, so each weight is read by one core."""
    target, tile_count = share.target, count_tiles(share)
    first_panel, end_panel = share.bounds(outputs // target.panel)
    band_tiles = maximum(constant(_BAND_BYTES) // (inputs * target.tile * tiles.dtype.itemsize), _BAND_TILES)
    bands = divide_up(tile_count, band_tiles)
    sums = local_array(torch.float32, target.tile * target.panel)
    for band in loop(0, bands):
        first_tile, end_tile = band * tile_count // bands, (band + 1) * tile_count // bands
        for column in loop(first_panel * target.panel, end_panel * target.panel, target.panel):
            streams = [weights + (stream * outputs + column) * (inputs // STREAMS) for stream in range(STREAMS)]
            for tile in loop(first_tile, end_tile):
                first, height = tile_rows(share, tile)
                panel = _Panel(target, streams, inputs, tile - first_tile, end_tile - first_tile)
                for unrolled in range(1, target.tile + 1):
                    with when(height.equals(unrolled)):
                        _sum_tile(target, tiles + first * inputs, unrolled, panel, sums)
                for row in loop(first, first + height):
                    result = (sums + (row - first) * target.panel).load(target.panel)
                    if column_scales is not None:
                        result *= row_scales[row] * (column_scales + column).load(target.panel)
                    _write(out + row * stride + column, result + (bias + column).load(target.panel), add)


def _write(home: Pointer, result: Value, add: Value) -> None:
    written = Variable(result)
    with when(add > 0):
        written.value += home.load(result.width)
    home.store(written.value)


class _Panel:
    """One panel of weights, on visit number `visit` of `visits`, one for each tile of a band.

    Each visit prefetches an equal portion of what comes next, so that memory is busy during all of them.
    """

    def __init__(self, target: Target, streams: list[Pointer], inputs: Value, visit: Value, visits: Value) -> None:
        self.strips, self.dtype = inputs // STRIP, streams[0].dtype
        self._target, self._streams = target, streams
        self._strip_bytes = 2 * target.panel * self.dtype.itemsize  # in one stream
        self._pace = divide_up(constant(self._strip_bytes), visits)
        lead = _LEAD + self.strips * self._strip_bytes * (visits - 1 + visit) // visits
        self._ahead = [stream.view(torch.int8) + lead for stream in streams]

    def prefetch(self, strip: Value, stream: int) -> None:
        ahead = self._ahead[stream] + strip * self._pace
        for offset in range(0, self._strip_bytes, _LINE):
            (ahead + offset).prefetch()

    def load(self, strip: Value, offset: int) -> list[Value]:
        """The weights for one input of a strip (for int8, for it and the next), widened, as two vectors."""
        lanes = self._target.lanes
        weights = self._streams[offset // 2] + (strip * 2 + offset % 2) * self._target.panel
        if self.dtype == torch.int8:
            return [(weights + half * 2 * lanes).load(2 * lanes).to(torch.int16) for half in range(2)]
        if self.dtype == torch.bfloat16:
            pairs = weights.view(torch.int32).load(lanes)
            return [(pairs << 16).view(torch.float32), (pairs & -0x10000).view(torch.float32)]
        return [(weights + half * lanes).load(lanes).to(torch.float32) for half in range(2)]


def _sum_tile(target: Target, tile: Pointer, height: int, panel: _Panel, out: Pointer) -> None:
    """The innermost loop: `height` rows by one panel, with all the sums in registers."""
    int8 = panel.dtype == torch.int8
    word = torch.int32 if int8 else torch.float32  # two int16 inputs, or one float
    cells = [Variable(zeros(target.lanes, word)) for _ in range(2 * height)]
    for strip in loop(0, panel.strips):
        inputs, sums = tile + strip * (height * STRIP), [cell.value for cell in cells]
        for offset in range(0, STRIP, 2 if int8 else 1):
            if offset % 2 == 0:
                panel.prefetch(strip, offset // 2)
            halves = panel.load(strip, offset)
            for row in range(height):
                x = (inputs + (row * STRIP + offset)).view(word).load().broadcast(target.lanes)
                for index, half in enumerate(halves, 2 * row):
                    summed = sums[index] + _dot_pairs(target, x, half) if int8 else fma(x, half, sums[index])
                    sums[index] = in_register(summed, target)
        for cell, summed in zip(cells, sums, strict=True):
            cell.value = summed
    for index, cell in enumerate(cells):
        (out + index * target.lanes).store(cell.value.to(torch.float32))


def _dot_pairs(target: Target, pairs: Value, weights: Value) -> Value:
    """Multiply int16 by int16 and add neighbours. Where there is VNNI, LLVM fuses this with the sum."""
    values = pairs.view(torch.int16)
    if target.vectors == "portable":
        products = values.to(torch.int32) * weights.to(torch.int32)
        return products.take(range(0, products.width, 2)) + products.take(range(1, products.width, 2))
    name = "llvm.x86.avx512.pmaddw.d.512" if target.vectors == "avx512" else "llvm.x86.avx2.pmadd.wd"
    return intrinsic(name, values, weights, returns=torch.int32)
