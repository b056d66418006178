"""The matmul kernel over packed weights, and the kernels that pack its input rows.

Every output is summed over its inputs in order, whatever the tile or the thread, so a row's result does not depend on
the rows beside it, to the last bit.

Input rows are divided evenly into tiles. A tile holds the first `STRIP` inputs of each of its rows, then the next, so
that the matmul reads it from start to end. A norm or an activation is applied on the way, which saves a pass.
"""

from collections.abc import Callable
from dataclasses import dataclass

import torch

from .jit.compiler import Call, Partition
from .jit.functions import divide_up, exp, fma, maximum, minimum, sqrt, total, zeros
from .jit.language import Pointer, Value, Variable, constant, in_register, local_array, loop, when
from .jit.target import Target

STRIP = 8  # inputs that one turn of the innermost loop takes
STREAMS = 4  # a core reads memory a fifth faster from several places at once

_LINE = 64
_LEAD = 2048  # bytes by which prefetching stays ahead of reading
_BAND_BYTES = 400_000  # of input rows, which stay in the second-level cache while the weights stream past
_BAND_TILES = 4  # at least, or streaming the weights again for each band would cost more than it saves

Reader = Callable[[Value], Value]  # from a column to the strip of one row that starts there
# The axes of a weight matrix as it is cut for packing. A panel's outputs are two vectors, its halves.
PANEL, HALF, LANE, STRIP_AXIS, STREAM, INPUT = range(6)


@dataclass(frozen=True)
class WeightFormat:
    """All that the matmul knows of a kind of weight. Kernels are compiled for each subclass.

    This base keeps 16-bit and 32-bit floats exactly as stored, and sums in float32.
    """

    input_dtype = torch.float32  # of packed rows
    sum_dtype = torch.float32  # of one lane of sums, and of the inputs that are broadcast to it
    cache_dtype = torch.float32  # of a fused layer's keys and values
    has_scales = False  # one for each output, and one for each input row

    def packed_dtype(self, stored: torch.dtype) -> torch.dtype:
        return stored

    def encode(self, rows: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor | None]:
        """Some of a matrix's rows in the packed dtype, and their scales."""
        return rows, None

    def axes(self, dtype: torch.dtype) -> tuple[int, ...]:
        """The order in which `load` expects the weights of one stream's part of a strip."""
        # In bfloat16 a lane holds two outputs' weights, so that a shift and a mask widen them.
        return (INPUT, LANE, HALF) if dtype == torch.bfloat16 else (INPUT, HALF, LANE)

    def convert_row(self, read: Reader, width: Value, scale: Pointer) -> Reader:
        """In a kernel: from a row in float32 to that row in `input_dtype`. It stores the row's scale, if any."""
        return read

    def load(self, weights: Pointer, lanes: int) -> list[Value]:
        """In a kernel: a panel's two halves of weights, for as many inputs as one `sum_dtype` holds."""
        if weights.dtype == torch.bfloat16:
            pairs = weights.view(torch.int32).load(lanes)
            return [(pairs << 16).view(torch.float32), (pairs & -0x10000).view(torch.float32)]
        return [(weights + half * lanes).load(lanes).to(torch.float32) for half in range(2)]

    def accumulate(self, target: Target, inputs: Value, weights: Value, sums: Value) -> Value:
        return fma(inputs, weights, sums)


@dataclass(frozen=True)
class PackedMatrix:
    """Weights as (stream, panel, strip, two inputs by `Target.panel` outputs).

    Stream 0 holds the first two inputs of every strip, stream 1 the next two, and so on.
    """

    panels: torch.Tensor
    scales: torch.Tensor | None
    bias: torch.Tensor
    in_features: int
    out_features: int
    format: WeightFormat
    target: Target

    @property
    def padded_out_features(self) -> int:
        return len(self.bias)


class Matmul:
    """Builds the two kernel calls that make a matrix product, and owns the packed rows between them."""

    def __init__(self, format: WeightFormat, num_rows: int, width: int) -> None:
        self._format = format
        self._tiles = torch.empty(num_rows * width, dtype=format.input_dtype)
        self._scales = torch.empty(num_rows, dtype=torch.float32)

    def pack(self, source: torch.Tensor, through: Callable[..., Reader], *extras: torch.Tensor | float) -> Call:
        """Packs rows, through `unchanged`, `rms_normed` or `silu_gated`, which is given the `extras`."""
        rows = source.shape[1], source, source.stride(0)
        return Call(_pack_rows, self._format, self._tiles, self._scales, through, *rows, *extras)

    def multiply(self, matrix: PackedMatrix, out: torch.Tensor, add: bool = False) -> Call:
        """Writes or adds the product of the rows last packed to `out`, which has room for whole panels."""
        assert out.shape[1] == matrix.padded_out_features and matrix.format == self._format
        rows = self._tiles, self._scales, matrix.in_features
        weights = matrix.panels, matrix.scales, matrix.bias, matrix.padded_out_features
        return Call(_multiply, self._format, *rows, *weights, out, out.stride(0), int(add))


def unchanged(source: Pointer, offset: Value, width: Value) -> Reader:
    return lambda column: (source + offset + column).load(STRIP)


def rms_normed(source: Pointer, offset: Value, width: Value, weight: Pointer, eps: Value) -> Reader:
    values, squares = source + offset, Variable(zeros(STRIP))
    for column in loop(0, width, STRIP):
        strip = (values + column).load(STRIP)
        squares.value = fma(strip, strip, squares.value)
    factor = 1.0 / sqrt(total(squares.value) / width.to(torch.float32) + eps)
    return lambda column: (values + column).load(STRIP) * factor * (weight + column).load(STRIP)


def silu_gated(source: Pointer, offset: Value, width: Value, up: Pointer) -> Reader:
    """SiLU of the source, times `up`, which has the same stride."""

    def read(column: Value) -> Value:
        gate = (source + (offset + column)).load(STRIP)
        return gate / (1.0 + exp(0.0 - gate)) * (up + (offset + column)).load(STRIP)

    return read


def _pack_rows(
    partition: Partition,
    format: WeightFormat,
    tiles: Pointer,
    scales: Pointer,
    through: Callable[..., Reader],
    width: Value,
    source: Pointer,
    stride: Value,
    *extras: Pointer | Value,
) -> None:
    start, stop = partition.bounds(partition.rows)
    for tile in loop(0, _count_tiles(partition)):
        first, height = _tile_rows(partition, tile)
        for row in loop(maximum(first, start), minimum(first + height, stop)):
            read, packed = through(source, row * stride, width, *extras), tiles + first * width + (row - first) * STRIP
            read = format.convert_row(read, width, scales + row)
            for column in loop(0, width, STRIP):
                (packed + column * height).store(read(column))


def _count_tiles(partition: Partition) -> Value:
    return divide_up(partition.rows, partition.target.tile)


def _tile_rows(partition: Partition, tile: Value) -> tuple[Value, Value]:
    """A tile's first row and its height."""
    first = tile * partition.rows // _count_tiles(partition)
    return first, (tile + 1) * partition.rows // _count_tiles(partition) - first


def _multiply(
    partition: Partition,
    format: WeightFormat,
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
    target, num_tiles = partition.target, _count_tiles(partition)
    first_panel, end_panel = partition.bounds(outputs // target.panel)
    band_tiles = maximum(constant(_BAND_BYTES) // (inputs * target.tile * tiles.dtype.itemsize), _BAND_TILES)
    bands = divide_up(num_tiles, band_tiles)
    sums = local_array(torch.float32, target.tile * target.panel)
    for band in loop(0, bands):
        first_tile, end_tile = band * num_tiles // bands, (band + 1) * num_tiles // bands
        for column in loop(first_panel * target.panel, end_panel * target.panel, target.panel):
            streams = [weights + (stream * outputs + column) * (inputs // STREAMS) for stream in range(STREAMS)]
            for tile in loop(first_tile, end_tile):
                first, height = _tile_rows(partition, tile)
                panel = _Panel(target, streams, inputs, tile - first_tile, end_tile - first_tile)
                for unrolled in range(1, target.tile + 1):
                    with when(height.equals(unrolled)):
                        _sum_tile(target, format, tiles + first * inputs, unrolled, panel, sums)
                for row in loop(first, first + height):
                    result = (sums + (row - first) * target.panel).load(target.panel)
                    if column_scales is not None:
                        result *= row_scales[row] * (column_scales + column).load(target.panel)
                    _write(out + row * stride + column, result + (bias + column).load(target.panel), add)


def _write(out: Pointer, result: Value, add: Value) -> None:
    written = Variable(result)
    with when(add > 0):
        written.value += out.load(result.width)
    out.store(written.value)


class _Panel:
    """One panel of weights, on visit number `visit` of `visits`, one for each tile of a band.

    Each visit prefetches an equal portion of what comes next, so that memory is busy during all of them.
    """

    def __init__(self, target: Target, streams: list[Pointer], inputs: Value, visit: Value, visits: Value) -> None:
        self.strips, self.dtype = inputs // STRIP, streams[0].dtype
        self._target, self._streams = target, streams
        self._strip_bytes = 2 * target.panel * self.dtype.itemsize  # in one stream
        self._prefetch_stride = divide_up(constant(self._strip_bytes), visits)
        lead = _LEAD + self.strips * self._strip_bytes * (visits - 1 + visit) // visits
        self._ahead = [stream.view(torch.int8) + lead for stream in streams]

    def prefetch(self, strip: Value, stream: int) -> None:
        ahead = self._ahead[stream] + strip * self._prefetch_stride
        for offset in range(0, self._strip_bytes, _LINE):
            (ahead + offset).prefetch()

    def weights(self, strip: Value, offset: int) -> Pointer:
        """Those for input number `offset` of a strip."""
        return self._streams[offset // 2] + (strip * 2 + offset % 2) * self._target.panel


def _sum_tile(target: Target, format: WeightFormat, tile: Pointer, height: int, panel: _Panel, out: Pointer) -> None:
    """The innermost loop: `height` rows by one panel, with all the sums in registers."""
    cells = [Variable(zeros(target.lanes, format.sum_dtype)) for _ in range(2 * height)]
    for strip in loop(0, panel.strips):
        inputs, sums = tile + strip * (height * STRIP), [cell.value for cell in cells]
        for offset in range(0, STRIP, format.sum_dtype.itemsize // format.input_dtype.itemsize):
            if offset % 2 == 0:
                panel.prefetch(strip, offset // 2)
            halves = format.load(panel.weights(strip, offset), target.lanes)
            for row in range(height):
                x = (inputs + (row * STRIP + offset)).view(format.sum_dtype).load().broadcast(target.lanes)
                for index, half in enumerate(halves, 2 * row):
                    sums[index] = in_register(format.accumulate(target, x, half, sums[index]), target)
        for cell, summed in zip(cells, sums, strict=True):
            cell.value = summed
    for index, cell in enumerate(cells):
        (out + index * target.lanes).store(cell.value.to(torch.float32))
