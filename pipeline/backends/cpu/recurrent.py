"""The kernels of mixers: a causal convolution, the gated delta rule and Mamba 2's scan, on the state cache in place.

Each takes a segment's rows one at a time, with the same arithmetic for a prompt as for a decode, so a row's result does
not depend on chunking. A thread has the same part of every state, so a segment can read what an earlier one wrote.
"""

import math
from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from ...model.kv_cache import Batch, StateName
from .jit.compiler import Call, Partition
from .jit.functions import fma, minimum, total, zeros
from .jit.language import Index, Pointer, Value, Variable, local_array, loop, when, without_denormals

SEGMENT_WORDS = 4
_FIRST, _END, _SOURCE, _TARGET = range(SEGMENT_WORDS)
_NO_SOURCE = -1

_LINE = 16  # floats
_STRIP = 4096  # floats of a state that stay in L1 while a segment's rows pass
_CHANNELS = 512  # of a convolution, likewise


class SegmentMetadata:
    """A step's segments as records. Kernels trust them, so it checks every row and slot number."""

    def __init__(self, batch: Batch, num_slots: int) -> None:
        records = []
        for row, length, source, target in batch.segments:
            if not (0 <= target < num_slots and 0 <= (source or 0) < num_slots):
                raise ValueError(f"a step names a state slot outside the cache, which has {num_slots}")
            records.append((row, row + length, _NO_SOURCE if source is None else source, target))
        if any(end <= first for first, end, _, _ in records) or (records and records[-1][_END] != batch.num_rows):
            raise ValueError("a step's checkpoints are out of order, or the last is not at the end of its span")
        self._records = np.array(records, np.int64).reshape(-1, SEGMENT_WORDS)

    def write(self, table: Tensor, rows: slice) -> None:
        """For one pass: a count, and from the next record on those among `rows`. One that was cut goes on in place."""
        own = self._records[(self._records[:, _END] > rows.start) & (self._records[:, _FIRST] < rows.stop)]
        own[:, _SOURCE] = np.where(own[:, _FIRST] < rows.start, own[:, _TARGET], own[:, _SOURCE])
        own[:, :_SOURCE] = own[:, :_SOURCE].clip(rows.start, rows.stop) - rows.start
        words = table.numpy()
        words[0], words[1 : 1 + len(own)] = len(own), own


def segment_table(max_rows: int) -> Tensor:
    return torch.zeros(1 + max_rows, SEGMENT_WORDS, dtype=torch.int64)


class _Segment:
    """One record of a `SegmentMetadata`, inside a kernel."""

    def __init__(self, record: Pointer, states: Pointer, size: int, stride: Value) -> None:
        self.first, self.end = record[_FIRST] * stride, record[_END] * stride  # as offsets in the frames
        self.stride = stride
        self.target = states + record[_TARGET] * size
        self.source = self.target.where(record[_SOURCE] < 0, states + record[_SOURCE] * size)
        self._is_new = record[_SOURCE] < 0

    def clear_if_new(self, start: Value, count: Index, width: int, step: int) -> None:
        """So many vectors, `step` apart. A new sequence reads them from its target, which may hold anything."""
        with when(self._is_new):
            for index in loop(0, count):
                self.target[start + index * step] = zeros(width)


class Kernel(ABC):
    """A frozen record of the sizes that it is compiled for."""

    @property
    @abstractmethod
    def state_shape(self) -> tuple[int, ...]: ...

    @abstractmethod
    def advance(self, partition: Partition, segment: _Segment, out: Pointer, operands: Sequence[Pointer]) -> None:
        """Takes this part of the state through the segment's rows."""


class Recurrence(NamedTuple):
    """All of one sequential function of a mixer but its rows."""

    kernel: Kernel
    state: StateName
    weights: tuple[Tensor, ...] = ()


def recurrence_call(
    recurrence: Recurrence, table: Tensor, states: dict[StateName, Tensor], out: Tensor, inputs: Sequence[Tensor]
) -> Call:
    """`out` and the `inputs` are columns of the same frames."""
    kernel, name, weights = recurrence
    own = states.get(name)
    if own is None or (own.shape[1:], own.dtype, own.is_contiguous()) != (kernel.state_shape, torch.float32, True):
        raise ValueError(f"the cache has no {name[0]} state of float32 {list(kernel.state_shape)}")
    return Call(_run, kernel, table, own, out.stride(0), out, *inputs, *weights)


def _run(
    partition: Partition,
    kernel: Kernel,
    table: Pointer,
    states: Pointer,
    stride: Value,
    out: Pointer,
    *operands: Pointer,
) -> None:
    with without_denormals(partition.target):  # what a state forgets decays through them
        for index in loop(1, table[0] + 1):
            segment = _Segment(table + index * SEGMENT_WORDS, states, math.prod(kernel.state_shape), stride)
            kernel.advance(partition, segment, out, operands)


@dataclass(frozen=True)
class Convolution(Kernel):
    """Of the inputs, with weights [size, channels] and a bias. Its state is each channel's last `size` inputs."""

    num_channels: int
    size: int

    @property
    def state_shape(self) -> tuple[int, ...]:
        return self.num_channels, self.size

    def advance(self, partition: Partition, segment: _Segment, out: Pointer, operands: Sequence[Pointer]) -> None:
        (inputs, weights, bias), size = operands, self.size
        width = math.gcd(self.num_channels, partition.target.lanes)
        first, end = (each * width for each in partition.bounds(self.num_channels // width))
        window = local_array(torch.float32, _CHANNELS * size)  # for each vector of channels, its inputs by age

        def vectors(start: Value) -> Iterator[tuple[Value, Pointer]]:
            for channel in loop(start, minimum(start + _CHANNELS, end), width):
                yield channel, window + (channel - start) * size

        segment.clear_if_new(first * size, (end - first) // width, width * size, width * size)
        for start in loop(first, end, _CHANNELS):
            for channel, own in vectors(start):
                own.store(_transposed((segment.source + channel * size).load(width * size), width))
            for row in loop(segment.first, segment.end, segment.stride):
                for channel, own in vectors(start):
                    (inputs + row + segment.stride + channel).prefetch()
                    taps = [(own + tap * width).load(width) for tap in range(1, size)]
                    result = (bias + channel).load(width)
                    for tap, value in enumerate([*taps, (inputs + row + channel).load(width)]):
                        result = fma(value, (weights + channel + tap * self.num_channels).load(width), result)
                        own[tap * width] = value
                    out[row + channel] = result
            for channel, own in vectors(start):
                segment.target[channel * size] = _transposed(own.load(width * size), size)


@dataclass(frozen=True)
class DeltaRule(Kernel):
    """Of queries, keys, values, decays and betas. For each row and head:

    state *= decay;  state += key ⊗ beta (value - key · state);  result = query · state
    """

    num_key_heads: int
    num_heads: int
    key_dim: int
    value_dim: int
    decays_by_channel: bool  # otherwise a head has one decay

    @property
    def state_shape(self) -> tuple[int, ...]:
        return self.num_heads, self.key_dim, self.value_dim

    def advance(self, partition: Partition, segment: _Segment, out: Pointer, operands: Sequence[Pointer]) -> None:
        width = math.gcd(self.value_dim, 2 * _LINE)
        for index in loop(*partition.bounds(self.num_heads * self.value_dim // width)):
            strip = _DeltaStrip(self, segment, index, width, out, operands)
            last = segment.end - segment.stride
            strip.sweep(None, segment.first)
            for row in loop(segment.first, last, segment.stride):
                strip.sweep(row, row + segment.stride)
            strip.sweep(last, None)


class _DeltaStrip:
    """Some columns of one head's state. Between rows they are on the stack: in place they would use few sets of L1."""

    def __init__(
        self, shape: DeltaRule, segment: _Segment, index: Value, width: int, out: Pointer, operands: Sequence[Pointer]
    ) -> None:
        self._shape, self._segment, self._width = shape, segment, width
        queries, keys, values, decays, betas = operands
        head, column = index * width // shape.value_dim, index * width % shape.value_dim
        key_head = head // (shape.num_heads // shape.num_key_heads)
        self._queries, self._keys = queries + key_head * shape.key_dim, keys + key_head * shape.key_dim
        self._values, self._out, self._betas = values + index * width, out + index * width, betas + head
        self._decays = decays + head * (shape.key_dim if shape.decays_by_channel else 1)
        self._start = head * shape.key_dim * shape.value_dim + column
        self._upcoming = (index * width + shape.value_dim) * shape.key_dim  # its share of the next head, to prefetch
        self._held = local_array(torch.float32, shape.key_dim * width)  # decayed for the next row
        self._recalled = Variable(zeros(width))  # that row's key · state
        segment.clear_if_new(self._start, shape.key_dim, width, shape.value_dim)

    def sweep(self, row: Value | None, following: Value | None) -> None:
        """One pass over the strip finishes a row and begins the next. The first reads the cache, the last writes it."""
        shape, segment, width = self._shape, self._segment, self._width
        results, recalled = Variable(zeros(width)), Variable(zeros(width))
        if row is not None:
            change = ((self._values + row).load(width) - self._recalled.value) * self._betas[row]
        if following is not None:
            decay = self._decays[following]
            self._prefetch(following, following + segment.stride)
        for element in loop(0, shape.key_dim):
            place = self._start + element * shape.value_dim
            if row is None or following is None:
                half = self._upcoming + (element + shape.key_dim * (following is None)) * width // 2
                (segment.source + half).prefetch()
                (segment.target + half).prefetch()
            if row is None:
                state = (segment.source + place).load(width)
            else:
                state = fma((self._keys + row)[element], change, (self._held + element * width).load(width))
                results.value = fma((self._queries + row)[element], state, results.value)
            if following is None:
                segment.target[place] = state
            else:
                state *= (self._decays + following)[element] if shape.decays_by_channel else decay
                recalled.value = fma((self._keys + following)[element], state, recalled.value)
                self._held[element * width] = state
        self._recalled.value = recalled.value
        if row is not None:
            self._out[row] = results.value

    def _prefetch(self, following: Value, after: Value) -> None:
        """Frames lie far apart, so the processor cannot guess what the next sweep reads."""
        key_dim = self._shape.key_dim
        for each in (self._queries + following, self._keys + after):
            _prefetch(each, key_dim)
        for each in (self._values + following, self._out + following):
            _prefetch(each, self._width)
        _prefetch(self._decays + after, key_dim if self._shape.decays_by_channel else 1)
        _prefetch(self._betas + following, 1)


@dataclass(frozen=True)
class Scan(Kernel):
    """Mamba 2's, of inputs that are scaled by their time steps, B, C and decays. For each row and head:

    state = decay * state + input ⊗ B;  result = state · C
    """

    num_groups: int
    num_heads: int
    head_dim: int
    state_size: int

    @property
    def state_shape(self) -> tuple[int, ...]:
        return self.num_heads, self.head_dim, self.state_size

    def advance(self, partition: Partition, segment: _Segment, out: Pointer, operands: Sequence[Pointer]) -> None:
        (inputs, b, c, decays), size = operands, self.state_size
        height = math.gcd(self.head_dim, 1 << max(_STRIP // size, 1).bit_length() - 1)  # channels in a strip
        tile, width = math.gcd(height, 4), math.gcd(size, partition.target.lanes)
        for index in loop(*partition.bounds(self.num_heads * self.head_dim // height)):
            first, head = index * height, index * height // self.head_dim
            group = head // (self.num_heads // self.num_groups) * size
            segment.clear_if_new(first * size, height * size // width, width, width)
            for row in loop(segment.first, segment.end, segment.stride):
                for each, count in (b + group, size), (c + group, size), (inputs + first, height), (decays + head, 1):
                    _prefetch(each + row + segment.stride, count)
                decay, earlier = decays[row + head], segment.source.where(row.equals(segment.first), segment.target)
                for channel in loop(first, first + height, tile):
                    factors = [(inputs + row + channel)[offset] for offset in range(tile)]
                    sums = [Variable(zeros(width)) for _ in factors]
                    source, target = earlier + channel * size, segment.target + channel * size
                    for at in loop(0, size, width):
                        _prefetch(source + at * tile + height * size, tile * width)
                        written, read = ((each + row + group + at).load(width) for each in (b, c))
                        for offset, (factor, cell) in enumerate(zip(factors, sums, strict=True)):
                            state = fma(factor, written, (source + at + offset * size).load(width) * decay)
                            (target + at)[offset * size] = state
                            cell.value = fma(state, read, cell.value)
                    for offset, cell in enumerate(sums):
                        (out + row + channel)[offset] = total(cell.value)


def _transposed(matrix: Value, height: int) -> Value:
    """Of a vector that holds `height` rows."""
    if matrix.width == 1:
        return matrix
    return matrix.take(np.arange(matrix.width).reshape(height, -1).T.flatten().tolist())


def _prefetch(start: Pointer, count: int) -> None:
    for offset in range(0, count, _LINE):
        (start + offset).prefetch()
