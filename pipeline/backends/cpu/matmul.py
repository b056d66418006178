"""The matmul kernel over packed weights, dense or grouped by expert, and the kernel that packs its input rows.

Every output is summed over its inputs in one order, whatever the tile or the thread, so a row's result does not depend
on the rows beside it, to the last bit.

A *panel* is the weights of `Target.panel` outputs. A *pair* is a row and one of the experts that it visits. Pairs are
sorted by expert, and each expert's are divided evenly into *tiles*. A dense matrix is one expert that all rows visit.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import ClassVar, NamedTuple, TypeVar

import torch
from torch import Tensor

from ...quantization.tensor import QuantizedTensor
from .jit.compiler import Call, Partition, Slot
from .jit.functions import as_index, divide_up, maximum, minimum
from .jit.language import Index, Pointer, Value, constant, local_array, loop, vector, when
from .jit.target import Target

STRIP = 8  # inputs that a `Reader` gives
CACHE_LINE = 64

_BAND_BYTES = 400_000  # of input rows, which stay in the second-level cache while the weights stream past
_BAND_TILES = 4  # at least, or streaming the weights again for each band would cost more than it saves

Reader = Callable[[Value], Value]  # from a column to the strip of one row that starts there
Count = TypeVar("Count", int, Value)


class RowFormat(ABC):
    """How input rows are laid out in a tile. Subclasses are frozen records, and kernels are compiled for each."""

    @abstractmethod
    def row_bytes(self, width: Count) -> Count: ...

    @abstractmethod
    def pack(self, read: Reader, width: Value, tile: Pointer, height: Value, row: Value) -> None:
        """In a kernel: writes one of a tile's rows."""

    def max_height(self, target: Target) -> int:
        return target.tile


@dataclass(frozen=True, kw_only=True)
class Tile:
    """In a kernel: a tile of packed rows, and the matrix that it meets. Pointers count bytes."""

    target: Target
    rows: Pointer
    width: Value
    weights: Pointer
    num_panels: Value
    # Each panel is visited once for every tile of a band.
    visit: Value
    num_visits: Value


class WeightFormat(ABC):
    """All that the matmul knows of a kind of weight. Kernels are compiled for each, so it is a frozen record."""

    # The places in a matrix from which a thread takes panels at once. A core reads memory faster from several.
    num_streams: ClassVar[int] = 1

    @property
    @abstractmethod
    def rows(self) -> RowFormat: ...

    @abstractmethod
    def panel_bytes(self, target: Target, width: int) -> int: ...

    @abstractmethod
    def store(self, target: Target, weight: Tensor | QuantizedTensor, matrix: Tensor, first_panel: int) -> None:
        """Packs some whole panels into a matrix's bytes."""

    @abstractmethod
    def sum_tile(self, tile: Tile, height: Index, panels: list[Value], sums: Pointer) -> None:
        """In a kernel: the innermost loops, which leave [height, panels, `Target.panel`] in `sums`."""

    @abstractmethod
    def decode_panel(self, tile: Tile, panel: Value, emit: Callable[[Value, list[Value]], None]) -> None:
        """In a kernel: emits each input with the panel's two vectors of weights for it. The tile has no rows."""

    def shapes(self, target: Target, height: Value) -> Iterator[tuple[Index, int]]:
        """In a kernel: branches to code for this height, and gives it with the number of panels to sum at once."""
        for unrolled in range(1, self.rows.max_height(target) + 1):
            with when(height.equals(unrolled)):
                counts = range(1, target.tile // unrolled + 1)
                yield unrolled, max(count for count in counts if self.num_streams % count == 0)


@dataclass(frozen=True, eq=False)
class PackedWeights:
    data: Tensor  # uint8 [experts, bytes]
    permutation: Tensor | None  # int32 [experts, inputs]
    in_features: int
    padded_out_features: int
    format: WeightFormat


class Rows(NamedTuple):
    """Where each pair's floats are."""

    data: Tensor | Slot
    row_stride: int
    pair_stride: int = 0  # between the pairs of one row


class Routing(NamedTuple):
    """Which pairs go to which expert."""

    table: Tensor | Slot  # int64: each expert's first place and the last one's end, and then the pair at each place
    num_experts: int
    top_k: int


def dense_table(max_rows: int) -> Tensor:
    return torch.cat([torch.tensor([0, max_rows]), torch.arange(max_rows)])


def sort_call(routing: Routing, experts: Rows) -> Call:
    """Fills the table from each pair's expert, which is given as a float."""
    return Call(_sort_pairs, *routing, *experts)


def pack_call(weights: PackedWeights, routing: Routing, source: Rows, tiles: Tensor | Slot) -> Call:
    """`tiles` has `row_bytes` for each pair."""
    return Call(_pack_rows, weights.format.rows, tiles, weights.in_features, weights.permutation, *routing, *source)


def multiply_call(weights: PackedWeights, routing: Routing, tiles: Tensor | Slot, out: Rows) -> Call:
    """`out` has room for whole panels."""
    matrix = weights.data, weights.data.stride(0), weights.in_features, weights.padded_out_features
    return Call(_multiply, weights.format, tiles, *matrix, *routing, *out)


def lookup_call(weights: PackedWeights, ids: Slot, out: Slot) -> Call:
    """Decodes the weights of some outputs, with their inputs in the stored order."""
    return Call(_lookup, weights.format, weights.data, weights.in_features, weights.padded_out_features, ids, out)


def _sort_pairs(
    partition: Partition,
    table: Pointer,
    num_experts: Value,
    top_k: Value,
    experts: Pointer,
    row_stride: Value,
    pair_stride: Value,
) -> None:
    """A counting sort, on one thread."""

    def expert_of(pair: Value) -> Value:
        return as_index(experts[pair // top_k * row_stride + pair % top_k * pair_stride], num_experts)

    with when(partition.part.equals(0)):
        for expert in loop(0, num_experts + 1):
            table[expert] = constant(0)
        for pair in loop(0, partition.rows * top_k):
            table[expert_of(pair)] += 1
        for expert in loop(0, num_experts):
            table[expert + 1] += table[expert]
        for pair in loop(0, partition.rows * top_k):  # each expert's end moves down to its start
            expert = expert_of(pair)
            table[expert] -= 1
            table[num_experts + 1 + table[expert]] = pair


class _Group:
    """In a kernel: one expert's pairs."""

    def __init__(self, order: Pointer, top_k: Value, expert: Value, start: Value, count: Value, height: int) -> None:
        self.expert, self.num_tiles = expert, divide_up(count, height)
        self._order, self._top_k, self._start, self._count = order, top_k, start, count

    def tile(self, index: Value) -> tuple[Value, Value]:
        """Its first place and its height."""
        first = index * self._count // self.num_tiles
        return self._start + first, (index + 1) * self._count // self.num_tiles - first

    def offset(self, place: Value, row_stride: Value, pair_stride: Value) -> Value:
        pair = self._order[place]
        return pair // self._top_k * row_stride + pair % self._top_k * pair_stride


def _groups(
    partition: Partition, rows: RowFormat, table: Pointer, num_experts: Value, top_k: Value
) -> Iterator[_Group]:
    for expert in loop(0, num_experts):
        count = minimum(table[expert + 1], partition.rows * top_k) - table[expert]
        with when(count > 0):
            order, height = table + num_experts + 1, rows.max_height(partition.target)
            yield _Group(order, top_k, expert, table[expert], count, height)


def _pack_rows(
    partition: Partition,
    rows: RowFormat,
    tiles: Pointer,
    width: Value,
    permutation: Pointer | None,
    table: Pointer,
    num_experts: Value,
    top_k: Value,
    source: Pointer,
    row_stride: Value,
    pair_stride: Value,
) -> None:
    def reader(row: Pointer, expert: Value) -> Reader:
        if permutation is None:
            return lambda column: (row + column).load(STRIP)
        order = permutation + expert * width
        return lambda column: vector([row[order[column + lane]] for lane in range(STRIP)])

    start, stop = partition.bounds(partition.rows * top_k)
    for group in _groups(partition, rows, table, num_experts, top_k):
        for index in loop(0, group.num_tiles):
            first, height = group.tile(index)
            for place in loop(maximum(first, start), minimum(first + height, stop)):
                read = reader(source + group.offset(place, row_stride, pair_stride), group.expert)
                rows.pack(read, width, tiles + first * rows.row_bytes(width), height, place - first)


def _multiply(
    partition: Partition,
    format: WeightFormat,
    tiles: Pointer,
    weights: Pointer,
    expert_bytes: Value,
    width: Value,
    outputs: Value,
    table: Pointer,
    num_experts: Value,
    top_k: Value,
    out: Pointer,
    row_stride: Value,
    pair_stride: Value,
) -> None:
    """Threads share each expert's panels out between them, so each weight is read by one core."""
    target, row_bytes = partition.target, format.rows.row_bytes(width)
    max_height, num_panels = format.rows.max_height(target), outputs // target.panel
    first_panel, end_panel = partition.bounds(num_panels)
    stream_panels = divide_up(end_panel - first_panel, format.num_streams)
    band_tiles = maximum(constant(_BAND_BYTES) // (row_bytes * max_height), _BAND_TILES)
    sums = local_array(torch.float32, max_height * format.num_streams * target.panel)

    def multiply_tile(group: _Group, tile: Tile, first: Value, height: Value, step: Value) -> None:
        for own_height, count in format.shapes(target, height):
            for lowest in loop(first_panel + step, end_panel, stream_panels * count):
                # A stream that has ended repeats the last panel.
                panels = [minimum(lowest + stream_panels * index, end_panel - 1) for index in range(count)]
                format.sum_tile(tile, own_height, panels, sums)
                for row in loop(0, height):
                    own = out + group.offset(first + row, row_stride, pair_stride)
                    for index, panel in enumerate(panels):
                        own[panel * target.panel] = (sums + (row * count + index) * target.panel).load(target.panel)

    for group in _groups(partition, format.rows, table, num_experts, top_k):
        bands = divide_up(group.num_tiles, band_tiles)
        for band in loop(0, bands):
            first_tile, end_tile = band * group.num_tiles // bands, (band + 1) * group.num_tiles // bands
            for step in loop(0, stream_panels):
                for index in loop(first_tile, end_tile):
                    first, height = group.tile(index)
                    tile = Tile(
                        target=target,
                        rows=tiles + first * row_bytes,
                        width=width,
                        weights=weights + group.expert * expert_bytes,
                        num_panels=num_panels,
                        visit=index - first_tile,
                        num_visits=end_tile - first_tile,
                    )
                    multiply_tile(group, tile, first, height, step)


def _lookup(
    partition: Partition,
    format: WeightFormat,
    weights: Pointer,
    width: Value,
    outputs: Value,
    ids: Pointer,
    out: Pointer,
) -> None:
    target, decoded = partition.target, local_array(torch.float32, partition.target.panel)
    once = {"visit": constant(0), "num_visits": constant(1)}
    tile = Tile(target=target, rows=weights, width=width, weights=weights, num_panels=outputs // target.panel, **once)
    for row in loop(*partition.bounds(partition.rows)):

        def emit(column: Value, halves: list[Value], row: Value = row) -> None:
            decoded[0], decoded[target.lanes] = halves
            out[row * width + column] = decoded[ids[row] % target.panel]

        format.decode_panel(tile, ids[row] // target.panel, emit)
