"""The kernels that prepare rows for `matmul`. Each applies its function on the way, which saves a pass over memory.

Rows are dealt evenly into tiles. A tile holds the first `STRIP` inputs of each of its rows, then the next, so that the
product reads it from start to end. For int8 weights, each row is scaled by itself and rounded to int16.
"""

from collections.abc import Callable

import torch

from .jit.functions import absolute, divide_up, exp, fma, fold, maximum, minimum, round_to_int16, sqrt, total, zeros
from .jit.kernel import Share
from .jit.language import Pointer, Value, Variable, loop
from .packing import STRIP

_LARGEST = 32_000.0  # of an int16 input
_LARGEST_SUM = 16_000_000.0  # of a row's magnitudes: times 127, with rounding, it still fits the product's int32 sums

Reader = Callable[[Value], Value]  # from a column to the strip of one row that starts there


def count_tiles(share: Share) -> Value:
    return divide_up(share.rows, share.target.tile)


def tile_rows(share: Share, tile: Value) -> tuple[Value, Value]:
    """A tile's first row and its height."""
    first = tile * share.rows // count_tiles(share)
    return first, (tile + 1) * share.rows // count_tiles(share) - first


def feed_plain(share: Share, tiles: Pointer, scales: Pointer, width: Value, source: Pointer, stride: Value) -> None:
    def reader(row: Value) -> Reader:
        return lambda column: (source + row * stride + column).load(STRIP)

    _feed(share, tiles, scales, width, reader)


def feed_normed(
    share: Share,
    tiles: Pointer,
    scales: Pointer,
    width: Value,
    source: Pointer,
    stride: Value,
    weight: Pointer,
    epsilon: Value,
) -> None:
    """RMSNorm."""

    def reader(row: Value) -> Reader:
        values, squares = source + row * stride, Variable(zeros(STRIP))
        for column in loop(0, width, STRIP):
            strip = (values + column).load(STRIP)
            squares.value = fma(strip, strip, squares.value)
        factor = 1.0 / sqrt(total(squares.value) / width.to(torch.float32) + epsilon)
        return lambda column: (values + column).load(STRIP) * factor * (weight + column).load(STRIP)

    _feed(share, tiles, scales, width, reader)


def feed_gated(
    share: Share, tiles: Pointer, scales: Pointer, width: Value, source: Pointer, stride: Value, up: Pointer
) -> None:
    """SiLU of the source, times `up`, which has the same stride."""

    def read(offset: Value) -> Value:
        gate = (source + offset).load(STRIP)
        return gate / (1.0 + exp(0.0 - gate)) * (up + offset).load(STRIP)

    _feed(share, tiles, scales, width, lambda row: lambda column: read(row * stride + column))


def _feed(share: Share, tiles: Pointer, scales: Pointer, width: Value, reader: Callable[[Value], Reader]) -> None:
    start, stop = share.bounds(share.rows)
    for tile in loop(0, count_tiles(share)):
        first, height = tile_rows(share, tile)
        for row in loop(maximum(first, start), minimum(first + height, stop)):
            read, home = reader(row), tiles + first * width + (row - first) * STRIP
            if tiles.dtype == torch.int16:
                scales[row], read = _quantized(read, width)
            for column in loop(0, width, STRIP):
                (home + column * height).store(read(column))


def _quantized(read: Reader, width: Value) -> tuple[Value, Reader]:
    peaks, sums = Variable(zeros(STRIP)), Variable(zeros(STRIP))
    for column in loop(0, width, STRIP):
        magnitudes = absolute(read(column))
        peaks.value = maximum(peaks.value, magnitudes)
        sums.value += magnitudes
    scale = maximum(maximum(total(sums.value) / _LARGEST_SUM, fold(peaks.value, maximum) / _LARGEST), 1e-30)
    inverse = 1.0 / scale
    return scale, lambda column: round_to_int16(read(column) * inverse)
