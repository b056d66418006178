"""Quantised weights of any scheme, multiplied from their packed codes, with float32 inputs and sums.

A panel is a run of *records*, each with all the parts of up to 256 inputs, so that it is read from start to end. In a
part, the panel's outputs lie side by side, and a vector's lane holds a 32-bit word of one output's codes.

Weights are never formed. A *chunk* of 16 or 32 inputs is summed against the bare codes, and its scale, zero and min are
applied to that sum. A code is not even shifted out of its word: it is masked where it lies, and its input was divided
by the same power of two when the rows were packed. That leaves three instructions for each vector of weights.
"""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import accumulate

import torch
from torch import Tensor

from ...quantization.tensor import QuantizedTensor, Scheme, byte_mask
from .jit.functions import fma, maximum, total, zeros
from .jit.language import Index, Pointer, Value, Variable, constant, in_register, intrinsic, local_array, loop, select
from .jit.target import Target
from .matmul import CACHE_LINE, STRIP, Count, Reader, RowFormat, Tile, WeightFormat

RUN = 32  # inputs whose codes fill whole words in every plane
QUADS = RUN // 4  # a quad is a word with four codes, one to a byte

_SPANS = (256, 128, 64, RUN)
_LEAD = 1024  # bytes by which prefetching stays ahead of the next record
_E4M3_FACTOR = 256.0  # by which an FP8 value exceeds the float16 that has its bits


@dataclass(frozen=True)
class ChunkedRows(RowFormat):
    """For each chunk, each row's inputs, and then each row's sum of them."""

    chunk: int
    field_bits: int  # of a code in the words that these inputs meet, or 0 if the codes are floats

    def row_bytes(self, width: Count) -> Count:
        return width // self.chunk * (self.chunk + 1) * torch.float32.itemsize

    def pack(self, read: Reader, width: Value, tile: Pointer, height: Value, row: Value) -> None:
        for index in loop(0, width // self.chunk):
            inputs, sums = self.locate(tile, height, index)
            strips = [read(index * self.chunk + start) for start in range(0, self.chunk, STRIP)]
            sums[row] = total(sum(strips[1:], strips[0]))
            for start, strip in zip(range(0, self.chunk, STRIP), strips, strict=True):
                factors = [2.0 ** -self._place(start + lane) for lane in range(STRIP)]
                inputs[row * self.chunk + start] = strip * constant(factors, torch.float32)

    def locate(self, tile: Pointer, height: Index, index: Value) -> tuple[Pointer, Pointer]:
        inputs = tile.view(torch.float32) + index * (self.chunk + 1) * height
        return inputs, inputs + height * self.chunk

    def field(self, words: Value, index: int) -> Value:
        """The codes of a word's input number `index`, times the power of two that `pack` divided it by."""
        shift = self._shift(index)
        kept = words & ((1 << self.field_bits) - 1 << shift) if self._place(index) == shift else words >> shift
        return kept.to(torch.float32)

    def _shift(self, index: int) -> int:
        return 8 * (index % 4) + self.field_bits * (index // 4) % 8

    def _place(self, index: int) -> int:
        """A word's highest code is shifted down, since it would be taken for negative."""
        shift = self._shift(index)
        return shift if self.field_bits and shift + self.field_bits < 32 else 0


@dataclass(frozen=True)
class QuantizedFormat(WeightFormat):
    scheme: Scheme  # with no group or block longer than a record: a longer one's parts are repeated in each
    span: int  # inputs in a record
    num_streams = 4

    @classmethod
    def of(cls, scheme: Scheme, width: int) -> "QuantizedFormat | None":
        """None if the kernels cannot take it."""
        sizes = [size for size in (scheme.group_size, scheme.block_size) if 0 < size < width]
        spans = (span for span in _SPANS if not width % span and all(not max(span, s) % min(span, s) for s in sizes))
        if (span := next(spans, None)) is None or min(sizes, default=RUN) < 16:
            return None
        group, block = min(scheme.group_size, span), min(scheme.block_size, span)
        if block % min(group, RUN) or (isinstance(scheme.values, tuple) and not _as_bytes(scheme.values)):
            return None
        return cls(replace(scheme, group_size=group, block_size=block, is_permuted=False), span)

    @property
    def chunk(self) -> int:
        return min(self.scheme.group_size, RUN)

    @property
    def is_direct(self) -> bool:
        """Whether the stored words hold the numbers to multiply by. Otherwise quads are put together first."""
        return len(self.scheme.planes) == 1 and not isinstance(self.scheme.values, tuple)

    @property
    def rows(self) -> RowFormat:
        return self._rows

    @cached_property
    def _rows(self) -> ChunkedRows:
        return ChunkedRows(self.chunk, 0 if self.scheme.values == "e4m3" else self.scheme.bits if self.is_direct else 8)

    @cached_property
    def offsets(self) -> dict[str, int]:
        """In bytes for each output: where each part starts in a record, and where the record ends."""
        parts = self.scheme.parts(self.span)
        sizes = (length * dtype.itemsize for length, dtype in parts.values())
        return dict(zip([*parts, "end"], accumulate(sizes, initial=0), strict=True))

    def panel_bytes(self, target: Target, width: int) -> int:
        return width // self.span * self.offsets["end"] * target.panel

    def store(self, target: Target, weight: Tensor | QuantizedTensor, matrix: Tensor, first_panel: int) -> None:
        assert isinstance(weight, QuantizedTensor)
        num_panels, num_records = weight.shape[0] // target.panel, weight.in_features // self.span
        records = matrix.view(-1, num_records, self.offsets["end"] * target.panel)[first_panel:][:num_panels]
        for name, (length, dtype) in self.scheme.parts(self.span).items():
            is_words = name.endswith("codes") and self.scheme.values != "e4m3"
            unit = {1: torch.int8, 2: torch.int16, 4: torch.int32}[4 if is_words else dtype.itemsize]
            part = weight.parts[name].contiguous().view(unit)
            size = weight.scheme.block_size if name.startswith("block") else weight.scheme.group_size
            if not name.endswith("codes") and size > self.span:
                part = part[:, torch.arange(num_records) * self.span // size]
            room = records[..., self.offsets[name] * target.panel :][..., : length * dtype.itemsize * target.panel]
            arranged = part.view(num_panels, target.panel, num_records, -1).permute(0, 2, 3, 1)
            room.view(unit).unflatten(-1, (-1, target.panel)).copy_(arranged)

    def runs(self, tile: Tile, panels: list[Value]) -> Iterator[tuple[Value, Value, list["Record"]]]:
        """In a kernel: each run's number in the row and in its record, and that record's vectors of outputs."""
        target, num_records = tile.target, tile.width // self.span
        size, num_runs = self.offsets["end"] * target.panel, self.span // RUN
        firsts = [tile.weights + panel * num_records * size for panel in panels]
        for index in loop(0, num_records):
            starts = [first + index * size for first in firsts]
            records = [Record(self, target, start, half) for start in starts for half in range(2)]
            for run in loop(0, num_runs):
                for start in starts:
                    for offset in range(0, size // num_runs, CACHE_LINE):
                        (start + run * (size // num_runs) + (size + _LEAD + offset)).prefetch()
                yield index * num_runs + run, run, records

    def sum_tile(self, tile: Tile, height: Index, panels: list[Value], sums: Pointer) -> None:
        assert isinstance(height, int)
        lanes, count = tile.target.lanes, 2 * len(panels)
        for index in range(height * count):
            sums[index * lanes] = zeros(lanes)
        quads = local_array(torch.int32, QUADS * count * lanes)
        for number, run, records in self.runs(tile, panels):
            if not self.is_direct:
                for vector, record in enumerate(records):
                    for index, quad in enumerate(record.quads(run)):
                        quads[(index * count + vector) * lanes] = quad
            for start in loop(0, RUN, self.chunk):
                inputs, input_sums = self._rows.locate(tile.rows, height, (number * RUN + start) // self.chunk)
                at = run * RUN + start
                cells = []
                for row in range(height):
                    cells.append([Variable(_start(input_sums[row], record.zero(at), lanes)) for record in records])
                self._sum_chunk(tile.target, inputs, records, at, quads + start // 4 * count * lanes, cells)
                for vector, record in enumerate(records):
                    scale, low = record.scale(at), record.min(at)
                    for row in range(height):
                        own = sums + (row * count + vector) * lanes
                        summed = fma(cells[row][vector].value, scale, own.load(lanes))
                        own.store(summed if low is None else fma(input_sums[row] * -1.0, low, summed))

    def _sum_chunk(
        self,
        target: Target,
        inputs: Pointer,
        records: list["Record"],
        at: Value,
        quads: Pointer,
        cells: list[list[Variable]],
    ) -> None:
        """The innermost loop, a word of codes at a time, with all of the chunk's sums in registers."""
        rows, lanes, per_word = self._rows, target.lanes, 32 // (self._rows.field_bits or 8)

        def values(vector: int, word: Value, index: int) -> Value:
            if not rows.field_bits:
                return records[vector].floats(at + word * per_word + index)
            if self.is_direct:
                return rows.field(records[vector].load("codes", at // per_word + word, torch.int32), index)
            return rows.field((quads + (word * len(records) + vector) * lanes).load(lanes), index)

        def add(row: int, vector: int, x: Value, weights: Value) -> None:
            cells[row][vector].value = in_register(fma(x, weights, cells[row][vector].value), target)

        for word in loop(0, self.chunk // per_word):
            own = inputs + word * per_word
            for index in range(per_word):
                # The fewer of inputs and weights stay in registers.
                if len(cells) < len(records):
                    xs = [own[row * self.chunk + index].broadcast(lanes) for row in range(len(cells))]
                    for vector in range(len(records)):
                        weights = values(vector, word, index)
                        for row, x in enumerate(xs):
                            add(row, vector, x, weights)
                else:
                    held = [values(vector, word, index) for vector in range(len(records))]
                    for row in range(len(cells)):
                        x = own[row * self.chunk + index].broadcast(lanes)
                        for vector, weights in enumerate(held):
                            add(row, vector, x, weights)

    def decode_panel(self, tile: Tile, panel: Value, emit: Callable[[Value, list[Value]], None]) -> None:
        lanes = tile.target.lanes
        quads = local_array(torch.int32, QUADS * 2 * lanes)

        def weights(record: Record, half: int, run: Value, offset: Value) -> Value:
            at = run * RUN + offset
            if self.scheme.values == "e4m3":
                values = record.floats(at)
            else:
                quad = (quads + (offset // 4 * 2 + half) * lanes).load(lanes)
                values = (quad >> (offset % 4 * 8).to(torch.int32) & 255).to(torch.float32)
            zero, low = record.zero(at), record.min(at)
            scaled = (values if zero is None else values - zero) * record.scale(at)
            return scaled if low is None else scaled - low

        for number, run, records in self.runs(tile, [panel]):
            for half, record in enumerate(records if self.scheme.values != "e4m3" else []):
                for index, quad in enumerate(record.quads(run)):
                    quads[(index * 2 + half) * lanes] = quad
            for offset in loop(0, RUN):
                emit(number * RUN + offset, [weights(record, half, run, offset) for half, record in enumerate(records)])


class Record:
    """In a kernel: one vector of outputs in a record. `at` is an input's number in the record."""

    def __init__(self, format: QuantizedFormat, target: Target, start: Pointer, half: int) -> None:
        self._format, self._scheme, self._target = format, format.scheme, target
        self._start, self._half = start, half
        values = self._scheme.values
        self._table, self._table_zero, self._factor = (isinstance(values, tuple) and _as_bytes(values)) or ([], 0, 1.0)
        if values == "e4m3":
            self._factor = _E4M3_FACTOR

    def load(self, name: str, index: Value, dtype: torch.dtype) -> Value:
        lanes, panel = self._target.lanes, self._target.panel
        part = (self._start + self._format.offsets[name] * panel).view(dtype)
        return (part + self._half * lanes + index * panel).load(lanes)

    def quads(self, run: Value) -> list[Value]:
        """A run's codes, or their values if there is a table, as unsigned bytes."""

        def plane(name: str, bits: int, place: int) -> list[Value]:
            words = [self.load(name, run * bits + index, torch.int32) for index in range(bits)]
            if bits == 8:
                return words
            moves = range(-place, 8 - place, bits)
            return [(word >> m if m >= 0 else word << -m) & byte_mask(bits) << place for word in words for m in moves]

        low, *high = self._scheme.planes
        quads = plane("codes", low, 0)
        if high:
            quads = [quad | bits for quad, bits in zip(quads, plane("high_codes", high[0], low), strict=True)]
        return [_look_up(self._target, self._table, quad) for quad in quads] if self._table else quads

    def floats(self, at: Value) -> Value:
        return _from_e4m3(self.load("codes", at, torch.int8))

    def zero(self, at: Value) -> Value | float | None:
        if self._scheme.zero is None:
            return self._number("zeros", at, torch.uint8)
        return float(self._scheme.zero / self._factor + self._table_zero) or None

    def scale(self, at: Value) -> Value:
        scheme = self._scheme
        if scheme.mins_in_scales:
            scale = (self.load("scales", at // scheme.group_size, torch.uint8).to(torch.int32) & 15).to(torch.float32)
        else:
            scale = self._number("scales", at, scheme.scale_dtype)
        if scheme.block_size:
            block = self._number("block_scales", at, scheme.block_dtype)
            scale = scale / block if scheme.block_divides else scale * block
        return scale if self._factor == 1 else scale * self._factor

    def min(self, at: Value) -> Value | None:
        scheme = self._scheme
        if not scheme.has_mins:
            return None
        if scheme.mins_in_scales:
            low = (self.load("scales", at // scheme.group_size, torch.uint8).to(torch.int32) >> 4).to(torch.float32)
        else:
            low = self._number("mins", at, scheme.scale_dtype)
        return low * self._number("block_mins", at, scheme.block_dtype) if scheme.block_size else low

    def _number(self, name: str, at: Value, dtype: torch.dtype) -> Value:
        size = self._scheme.block_size if name.startswith("block") else self._scheme.group_size
        index = constant(0) if size == self._format.span else at // size
        if dtype == torch.float8_e4m3fn:
            return _from_e4m3(self.load(name, index, torch.int8)) * _E4M3_FACTOR
        if dtype == torch.float8_e8m0fnu:  # its least value is a denormal float32
            return maximum(self.load(name, index, torch.uint8).to(torch.int32) << 23, 1 << 22).view(torch.float32)
        if dtype == torch.bfloat16:
            return (self.load(name, index, torch.int16).to(torch.int32) << 16).view(torch.float32)
        return self.load(name, index, dtype).to(torch.float32)


def _start(input_sum: Value, zero: Value | float | None, lanes: int) -> Value:
    """What a chunk's sum starts from, so that the zero need not be taken from each code."""
    return zeros(lanes) if zero is None else (input_sum * -1.0 * zero).broadcast(lanes)


def _from_e4m3(codes: Value) -> Value:
    """Through float16, where the smallest values are denormal at no cost in time."""
    return (codes.to(torch.int16) << 7 & ~0x4000).view(torch.float16).to(torch.float32)


def _as_bytes(values: tuple[float, ...]) -> tuple[list[int], int, float] | None:
    """A table as unsigned bytes, with the zero and the factor that give its values back."""
    for factor in (1.0, 0.5):
        steps = [value / factor for value in values]
        if all(step == int(step) for step in steps) and max(steps) - min(steps) < 256:
            return [int(step - min(steps)) for step in steps], -int(min(steps)), factor
    return None


def _look_up(target: Target, table: list[int], quad: Value) -> Value:
    codes = quad.view(torch.int8)
    if target.vectors != "portable":
        name = "llvm.x86.avx512.pshuf.b.512" if target.vectors == "avx512" else "llvm.x86.avx2.pshuf.b"
        repeated = constant(table * (codes.width // len(table)), torch.int8)
        return intrinsic(name, repeated, codes, returns=torch.int8).view(torch.int32)
    choices = [constant(entry, torch.int8).broadcast(codes.width) for entry in table]
    for bit in range(4):
        is_set = (codes & 1 << bit) > 0
        choices = [select(is_set, odd, even) for even, odd in zip(choices[::2], choices[1::2], strict=True)]
    return choices[0].view(torch.int32)
