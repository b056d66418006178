"""Quantised weights of any scheme, multiplied from their packed codes, with float32 inputs and sums.

A panel is a run of *records*, each with all the parts of up to 256 inputs, so that it is read from start to end. In a
part, the panel's outputs lie side by side, and a vector's lane holds a 32-bit word of one output's codes.

Weights are never formed. A *chunk* of 16 or 32 inputs is summed against the bare codes, and its scale, zero and min are
applied to that sum. A code is not even shifted out of its word: it is masked where it lies, and its input was divided
by the same power of two when the rows were packed. That leaves three instructions for each vector of weights: mask,
convert, and multiply-add. Where denormal floats cost no time there are two, since the masked word is such a float.
"""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from functools import cache, cached_property
from itertools import accumulate, product

import torch
from torch import Tensor

from ...quantization.tensor import QuantizedTensor, Scheme, byte_mask
from .jit.functions import fma, maximum, total, zeros
from .jit.language import (
    Index,
    Pointer,
    Value,
    Variable,
    constant,
    in_register,
    intrinsic,
    local_array,
    loop,
    select,
    when,
)
from .jit.target import Target
from .matmul import CACHE_LINE, STRIP, Count, Reader, RowFormat, Tile, WeightFormat

RUN = 32  # inputs whose codes fill whole words in every plane
QUADS = RUN // 4  # a quad is a word with four codes, one to a byte

_SPANS = (256, 128, 64, RUN)
_LEAD = 1024  # bytes by which prefetching stays ahead of the next record
_LEAST_DENORMAL = 2.0**-149
_DENORMAL_GAIN = 2.0**96  # of inputs, which keeps their products normal. An input may be up to 2^32
_E4M3_FACTOR = 256.0  # by which an FP8 value exceeds the float16 that has its bits


@dataclass(frozen=True)
class ChunkedRows(RowFormat):
    """For each chunk, each row's inputs, and then each row's sum of them, negated."""

    chunk: int
    field_bits: int  # of a code in the words that these inputs meet, or 0 if the codes are floats
    uses_denormals: bool

    @property
    def unit(self) -> float:
        """What a product of 1 comes to in the sums."""
        return _DENORMAL_GAIN * _LEAST_DENORMAL if self.uses_denormals else 1.0

    def max_height(self, target: Target) -> int:
        """With a row fewer, narrow codes stay in registers, which is quicker where they need no converting."""
        return target.tile - (self.uses_denormals and self.field_bits < 8)

    def row_bytes(self, width: Count) -> Count:
        return width // self.chunk * (self.chunk + 1) * torch.float32.itemsize

    def pack(self, read: Reader, width: Value, tile: Pointer, height: Value, row: Value) -> None:
        gain = _DENORMAL_GAIN if self.uses_denormals else 1.0
        for index in loop(0, width // self.chunk):
            inputs, sums = self.locate(tile, height, index)
            strips = [read(index * self.chunk + start) for start in range(0, self.chunk, STRIP)]
            sums[row] = total(sum(strips[1:], strips[0])) * -self.unit
            for start, strip in zip(range(0, self.chunk, STRIP), strips, strict=True):
                factors = [gain / 2 ** self._places(start + lane)[1] for lane in range(STRIP)]
                inputs[row * self.chunk + start] = strip * constant(factors, torch.float32)

    def locate(self, tile: Pointer, height: Index, index: Value) -> tuple[Pointer, Pointer]:
        inputs = tile.view(torch.float32) + index * (self.chunk + 1) * height
        return inputs, inputs + height * self.chunk

    def field(self, words: Value, index: int) -> Value:
        """The codes of a word's input number `index`, times the power of two that `pack` divided it by."""
        stored, used = self._places(index)
        moved = words >> stored - used if stored > used else words
        kept = moved if stored + self.field_bits == 32 else moved & (1 << self.field_bits) - 1 << used
        return kept.view(torch.float32) if self.uses_denormals else kept.to(torch.float32)

    def _places(self, index: int) -> tuple[int, int]:
        """A code's lowest bit as it is stored, and as it is used: it must stay clear of a sign or an exponent."""
        stored = 8 * (index % 4) + self.field_bits * (index // 4) % 8
        return stored, stored if self.field_bits and stored + self.field_bits <= (
            24 if self.uses_denormals else 31
        ) else 0


@dataclass(frozen=True)
class QuantizedFormat(WeightFormat):
    scheme: Scheme  # with no group or block longer than a record: a longer one's parts are repeated in each
    span: int  # inputs in a record
    uses_denormals: bool
    num_streams = 4

    @classmethod
    def of(cls, scheme: Scheme, width: int, target: Target) -> "QuantizedFormat | None":
        """None if the kernels cannot take it."""
        sizes = [size for size in (scheme.group_size, scheme.block_size) if 0 < size < width]
        spans = (span for span in _SPANS if not width % span and all(not max(span, s) % min(span, s) for s in sizes))
        if (span := next(spans, None)) is None or min(sizes, default=RUN) < 16:
            return None
        group, block = min(scheme.group_size, span), min(scheme.block_size, span)
        if block % min(group, RUN) or (isinstance(scheme.values, tuple) and not _as_bytes(scheme.values)):
            return None
        return cls(
            replace(scheme, group_size=group, block_size=block, is_permuted=False), span, target.has_fast_denormals
        )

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
        if self.scheme.values == "e4m3":
            return ChunkedRows(self.chunk, 0, uses_denormals=False)
        return ChunkedRows(self.chunk, self.scheme.bits if self.is_direct else 8, self.uses_denormals)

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
                yield index * num_runs + run, run, records

    def sum_tile(self, tile: Tile, height: Index, panels: list[Value], sums: Pointer) -> None:
        assert isinstance(height, int)
        lanes, count = tile.target.lanes, 2 * len(panels)
        for index in loop(0, height * count):
            sums[index * lanes] = zeros(lanes)
        quads = local_array(torch.int32, QUADS * count * lanes)
        for number, run, records in self.runs(tile, panels):
            if not self.is_direct:
                for vector, record in enumerate(records):
                    for place, quad in enumerate(record.quads(run)):
                        quads[(place * count + vector) * lanes] = quad
            for start in loop(0, RUN, self.chunk):
                inputs, input_sums = self._rows.locate(tile.rows, height, (number * RUN + start) // self.chunk)
                at = run * RUN + start
                cells = []
                for row in range(height):
                    cells.append([Variable(_start(input_sums[row], record.zero(at), lanes)) for record in records])
                self._sum_chunk(tile.target, inputs, records, at, quads + start // 4 * count * lanes, cells)
                for vector, record in enumerate(records):
                    scale = record.scale(at)
                    for row in range(height):
                        own = sums + (row * count + vector) * lanes
                        own.store(fma(cells[row][vector].value, scale, own.load(lanes)))
            if self.scheme.has_mins:
                with when(run.equals(self.span // RUN - 1)):
                    self._take_mins(tile, height, records, number // (self.span // RUN), sums)
        for index in loop(0, height * count):
            sums[index * lanes] = (sums + index * lanes).load(lanes) * (1 / self._rows.unit)

    def _take_mins(self, tile: Tile, height: int, records: list["Record"], number: Value, sums: Pointer) -> None:
        """A whole record's at once, since that keeps the sums in registers."""
        lanes, num_chunks = tile.target.lanes, self.span // self.chunk
        cells = [Variable((sums + index * lanes).load(lanes)) for index in range(height * len(records))]
        for chunk in loop(0, num_chunks):
            _, input_sums = self._rows.locate(tile.rows, height, number * num_chunks + chunk)
            for vector, record in enumerate(records):
                low = record.min(chunk * self.chunk)
                assert low is not None
                for row, cell in enumerate(cells[vector :: len(records)]):
                    cell.value = in_register(fma(input_sums[row], low, cell.value), tile.target)
        for index, cell in enumerate(cells):
            sums[index * lanes] = cell.value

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

        # Words stay in the registers that the sums leave free. The others are read again for each input.
        num_held = 2 * target.tile - len(cells) * len(records) if rows.field_bits else 0
        # Likewise the fewer of inputs and weights stay, and with no register free, a pair of weights.
        order = sorted(
            product(range(len(cells)), range(len(records))),
            key=lambda cell: cell[1] if num_held > 0 and len(cells) < len(records) else (cell[1] // 2, cell[0]),
        )

        def words(vector: int, word: Value) -> Value:
            if self.is_direct:
                return records[vector].load("codes", at // per_word + word, torch.int32)
            return (quads + (word * len(records) + vector) * lanes).load(lanes)

        def add_input(word: Value, index: int, held: list[Value]) -> None:
            @cache  # so that each is made just before its first use
            def x(row: int) -> Value:
                return (inputs + word * per_word)[row * self.chunk + index].broadcast(lanes)

            @cache
            def weights(vector: int) -> Value:
                if not rows.field_bits:
                    return records[vector].floats(at + word * per_word + index)
                return rows.field(held[vector] if vector < len(held) else words(vector, word), index)

            for row, vector in order:
                if vector % 2 == 0 and row == 0 and (num_held <= 0 or len(cells) >= len(records)):
                    weights(vector), weights(vector + 1)
                    x.cache_clear()
                cells[row][vector].value = in_register(fma(x(row), weights(vector), cells[row][vector].value), target)

        for word in loop(0, self.chunk // per_word):
            for record in records[::2]:
                record.prefetch(at + word * per_word, per_word)
            held = [in_register(words(vector, word), target) for vector in range(min(num_held, len(records)))]
            for index in range(per_word):
                add_input(word, index, held)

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

    def prefetch(self, at: Value, count: int) -> None:
        """The share of what follows the panel's record that falls to `count` inputs. Many at once would stall."""
        size, span = self._format.offsets["end"] * self._target.panel, self._format.span
        for offset in range(0, -(-size * count // span), CACHE_LINE):
            (self._start + at * size // span + (size + _LEAD + offset)).prefetch()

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
    return zeros(lanes) if zero is None else (input_sum * zero).broadcast(lanes)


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
