"""Paged causal attention that reads the KV cache in place, for prompts and decodes alike, and the kernel that fills it.

A layer's values are laid out as (block, head, slot, element) and its keys as (block, head, element, slot), so that one
vector holds the same element of all a block's keys.

The unit of work is a run of rows and a group of heads that share a KV head. Its queries meet the keys a chunk at a
time, with an online softmax, so memory does not grow with the context. Chunks start at fixed positions and masked keys
add exactly zero, so a row's result does not depend on how its prompt was chunked.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import accumulate, chain, pairwise
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from ....comm.frames import BLOCK_SIZE
from ...model.hf_attention import AttentionInputs
from ...model.kv_cache import Batch
from ...slow_paths import NoFastPath
from .jit.compiler import Call, Partition, Slot
from .jit.functions import divide_up, exp, fma, fold, maximum, minimum, tanh, total, zeros
from .jit.language import Pointer, Value, Variable, constant, local_array, loop, select, when
from .jit.target import Target

_MAX_GROUP_FLOATS = 4096  # in the queries of a group of heads, which are kept on the stack
RUN = 32  # most rows of one span that attend together, and so read the cache once between them

ROW_WORDS = 3
_POSITION, _BLOCK_TABLE, _RUN = range(ROW_WORDS)
_NO_WINDOW = 1 << 30
_CHUNK = 128  # keys
_MASKED = -1e30


@dataclass(frozen=True)
class AttentionShape:
    """The shape of attention, which its kernels are compiled for."""

    num_heads: int
    num_kv_heads: int
    key_dim: int
    value_dim: int
    is_chunked: bool = False
    is_latent: bool = False

    @property
    def query_dim(self) -> int:
        return self.key_dim + self.is_latent * self.value_dim

    @property
    def group_size(self) -> int:
        """The heads that attend together: those that share a KV head, or as many of them as the stack has room for."""
        sharing, most = self.num_heads // self.num_kv_heads, _MAX_GROUP_FLOATS // max(self.query_dim, self.value_dim)
        return max(size for size in range(1, max(most, 1) + 1) if sharing % size == 0)


@dataclass(frozen=True)
class Attention:
    """All of a call of attention but its rows."""

    shape: AttentionShape
    scale: float
    window: int | None = None  # positions that a row sees, its own included
    softcap: float | None = None
    sinks: Tensor | None = None

    @classmethod
    def of(cls, inputs: AttentionInputs) -> "Attention":
        widths = inputs.query.shape[1], inputs.key.shape[1], inputs.key.shape[2], inputs.value.shape[2]
        shape = AttentionShape(*widths, inputs.is_chunked, inputs.is_latent)
        if max(shape.query_dim, shape.value_dim) > _MAX_GROUP_FLOATS or (shape.is_latent and inputs.softcap):
            raise NoFastPath("its heads are too wide, or are both latent and capped")
        if inputs.query.shape[2] != shape.query_dim or shape.num_heads % shape.num_kv_heads:
            raise NoFastPath("its queries do not fit its keys")
        sinks = None if inputs.sinks is None else inputs.sinks.detach().float().reshape(shape.num_heads).contiguous()
        return cls(shape, float(inputs.scale), inputs.window, inputs.softcap and float(inputs.softcap), sinks)


class AttentionMetadata:
    """A step's spans as one record for each row. Kernels trust it, so it checks every block number."""

    def __init__(self, batch: Batch, num_blocks: int) -> None:
        spans = batch.spans
        self._block_tables = np.fromiter(chain.from_iterable(span.block_table for span in spans), np.int64)
        if self._block_tables.view(np.uint64).max(initial=0) >= num_blocks:
            raise ValueError(f"a step names a block outside the cache, which has {num_blocks}")
        records: list[int] = []
        address = self._block_tables.ctypes.data
        for span in spans:
            if not 0 <= span.start <= span.end <= len(span.block_table) * BLOCK_SIZE:
                raise ValueError(f"sequence {span.sequence} has no blocks for positions {span.start} to {span.end}")
            for position in range(span.start, span.end):
                run = 0 if (position - span.start) % RUN else min(RUN, span.end - position)
                records += (position, address, run)
            address += len(span.block_table) * self._block_tables.itemsize
        self.records = torch.from_numpy(np.array(records, np.int64).reshape(-1, ROW_WORDS))


def passes(batch: Batch, max_rows: int) -> list[slice]:
    """Cuts the rows into even pieces of at most `max_rows`, never inside a run."""
    if (rows := batch.num_rows) <= max_rows:
        return [slice(0, rows)]
    count, ends = -(-rows // (max_rows - RUN)), accumulate((span.end - span.start for span in batch.spans), initial=0)
    starts = np.array([start for first, end in pairwise(ends) for start in range(first, end, RUN)])
    cuts = starts[np.searchsorted(starts, np.arange(count) * rows // count, side="right") - 1].tolist()
    return [slice(start, stop) for start, stop in zip(cuts, [*cuts[1:], rows], strict=True)]


class _RowMetadata:
    """One record of an `AttentionMetadata`, inside a kernel."""

    def __init__(self, table: Pointer, row: Value, shape: AttentionShape) -> None:
        record = table + row * ROW_WORDS
        self.position = record[_POSITION]
        self.run = record[_RUN]  # rows in the run that starts here, or 0 inside one
        self._block_tables = Pointer.at(record[_BLOCK_TABLE], torch.int64)
        self._shape = shape

    def page(self, head: Value, position: Value) -> Value:
        """Where a head's part of the block that holds a position of this sequence starts, in whole keys or values."""
        return (self._block_tables[position // BLOCK_SIZE] * self._shape.num_kv_heads + head) * BLOCK_SIZE


class Heads(NamedTuple):
    """Where the rows' queries, keys, values or results are."""

    data: Tensor | Slot
    stride: int


def attention_calls(
    attention: Attention, table: Tensor | Slot, cache: Sequence[Tensor | Slot], heads: Sequence[Heads]
) -> list[Call]:
    """`cache` is the keys and the values. `heads` are the queries, keys, values and results."""
    (query, key, value, out), shape = heads, attention.shape
    limits = attention.scale, min(attention.window or _NO_WINDOW, _NO_WINDOW), attention.softcap, attention.sinks
    return [
        Call(_store, shape, table, *cache, *key, *value),
        Call(_attend, shape, table, *cache, *query, *out, *limits),
    ]


def _store(
    partition: Partition,
    shape: AttentionShape,
    table: Pointer,
    key_cache: Pointer,
    value_cache: Pointer,
    keys: Pointer,
    key_stride: Value,
    values: Pointer,
    value_stride: Value,
) -> None:
    """A head goes to the thread that attends to it in a decode, whose cache then holds it."""
    key = local_array(key_cache.dtype, shape.key_dim)
    for turn in loop(partition.part, partition.rows * shape.num_kv_heads, partition.parts):
        index, head = turn // shape.num_kv_heads, turn % shape.num_kv_heads
        row = _RowMetadata(table, index, shape)
        page, slot = row.page(head, row.position), row.position % BLOCK_SIZE
        key.store(_saturated((keys + index * key_stride + head * shape.key_dim).load(shape.key_dim), key_cache.dtype))
        for element in loop(0, shape.key_dim):
            key_cache[page * shape.key_dim + element * BLOCK_SIZE + slot] = key[element]
        value = (values + index * value_stride + head * shape.value_dim).load(shape.value_dim)
        value_cache[(page + slot) * shape.value_dim] = _saturated(value, value_cache.dtype)


def _saturated(x: Value, dtype: torch.dtype) -> Value:
    largest = torch.finfo(dtype).max
    return x if dtype == x.dtype else minimum(maximum(x, -largest), largest).to(dtype)


def _attend(
    partition: Partition,
    shape: AttentionShape,
    table: Pointer,
    keys: Pointer,
    values: Pointer,
    queries: Pointer,
    stride: Value,
    out: Pointer,
    out_stride: Value,
    scale: Value,
    window: Value,
    softcap: Value | None,
    sinks: Pointer | None,
) -> None:
    tile = partition.target.tile
    decode_tile = math.ceil(shape.group_size / math.ceil(shape.group_size / tile))
    turn = Variable(constant(0))
    for index in loop(0, partition.rows):
        row = _RowMetadata(table, index, shape)
        for first in loop(0, select(row.run > 0, constant(shape.num_heads), 0), shape.group_size):
            with when((turn.value % partition.parts).equals(partition.part)):
                for applies, height in ((row.run.equals(1), decode_tile), (row.run > 1, tile)):
                    with when(applies):
                        run = _Run(partition.target, shape, row, first, window, softcap, height)
                        run.gather(queries + index * stride + first * shape.query_dim, stride, scale, sinks)
                        run.attend(keys, values)
                        run.scatter(out + index * out_stride + first * shape.value_dim, out_stride)
            turn.value += 1


class _Run:
    """The queries of one run and one group of heads, numbered row by row, and worked on `height` at a time."""

    def __init__(
        self,
        target: Target,
        shape: AttentionShape,
        row: _RowMetadata,
        first_head: Value,
        window: Value,
        softcap: Value | None,
        height: int,
    ) -> None:
        self._target, self._shape, self._row, self._first_head = target, shape, row, first_head
        self._head = first_head // (shape.num_heads // shape.num_kv_heads)  # of the cache
        self._window, self._softcap, self._height = window, softcap, height
        self._count = row.run * shape.group_size
        room = RUN * shape.group_size + height
        self._queries = local_array(torch.float32, room * shape.query_dim)
        self._sums = local_array(torch.float32, room * shape.value_dim)  # of values, weighted
        self._totals = local_array(torch.float32, room * target.lanes)  # of weights
        self._maxima = local_array(torch.float32, room)  # the highest score so far, which weights are relative to
        self._scores = local_array(torch.float32, height * _CHUNK)

    def gather(self, source: Pointer, stride: Value, scale: Value, sinks: Pointer | None) -> None:
        """A sink is a first score, with a weight of 1 and no value."""
        group, width, lanes = self._shape.group_size, self._shape.query_dim, self._target.lanes
        for query in loop(0, divide_up(self._count, self._height) * self._height):
            real = minimum(query, self._count - 1)  # copies of the last query fill the last tile
            values = (source + real // group * stride + real % group * width).load(width)
            (self._queries + query * width).store(values * scale)
            self._sums[query * self._shape.value_dim] = zeros(self._shape.value_dim)
            self._totals[query * lanes] = constant([float(sinks is not None)] + [0.0] * (lanes - 1), torch.float32)
            sink = constant(_MASKED, torch.float32) if sinks is None else sinks[self._first_head + real % group]
            self._maxima[query] = sink

    def attend(self, keys: Pointer, values: Pointer) -> None:
        for chunk in loop(self._oldest(constant(0)) // _CHUNK * _CHUNK, self._row.position + self._row.run, _CHUNK):
            for first in loop(0, self._count, self._height):
                start = maximum(chunk, self._oldest(first))
                stop = minimum(chunk + _CHUNK, self._position(first + self._height - 1) + 1)
                with when(start < stop):
                    self._score(keys, values, first, start, stop)
                    if self._shape.is_latent:
                        self._score_latents(values, first, start, stop)
                    for offset in loop(0, self._height):
                        self._softmax(first + offset, self._scores + offset * _CHUNK, start, stop)
                    self._add_values(values, first, start, stop)

    def scatter(self, out: Pointer, stride: Value) -> None:
        group, width, lanes = self._shape.group_size, self._shape.value_dim, self._target.lanes
        for query in loop(0, self._count):
            factor = 1.0 / total((self._totals + query * lanes).load(lanes))
            address = out + query // group * stride + query % group * width
            address.store((self._sums + query * width).load(width) * factor)

    def _position(self, query: Value) -> Value:
        return self._row.position + minimum(query, self._count - 1) // self._shape.group_size

    def _oldest(self, query: Value) -> Value:
        position = self._position(query)
        return position - position % self._window if self._shape.is_chunked else maximum(position - self._window + 1, 0)

    def _score(self, keys: Pointer, values: Pointer, first: Value, start: Value, stop: Value) -> None:
        """Dot products with whole blocks of keys. Unwritten slots give garbage, which `_softmax` masks."""
        width, stride, panel = self._shape.key_dim, self._shape.query_dim, self._target.panel
        queries, unroll = self._queries + first * stride + (stride - width), math.gcd(width, 4)
        for key in loop(start // panel * panel, stop, panel):
            positions = [minimum(key + offset, stop - 1) for offset in range(0, panel, BLOCK_SIZE)]
            pages = [self._row.page(self._head, position) for position in positions]
            blocks = [keys + page * width for page in pages]
            # Blocks lie anywhere, so the processor cannot guess what is needed next: these values, and the next keys.
            end = self._row.position + self._row.run - 1
            upcoming = [values + page * self._shape.value_dim for page in pages]
            upcoming += [keys + self._row.page(self._head, minimum(each + panel, end)) * width for each in positions]
            sums = [[Variable(zeros(BLOCK_SIZE)) for _ in blocks] for _ in range(self._height)]
            for base in loop(0, width, unroll):
                for element in (base + offset for offset in range(unroll)):
                    for block in upcoming:
                        (block + element * BLOCK_SIZE).prefetch()
                    vectors = [(block + element * BLOCK_SIZE).load(BLOCK_SIZE).to(torch.float32) for block in blocks]
                    for query, cells in enumerate(sums):
                        factor = (queries + element)[query * stride].broadcast(BLOCK_SIZE)
                        for cell, vector in zip(cells, vectors, strict=True):
                            cell.value = fma(factor, vector, cell.value)
            for query, cells in enumerate(sums):
                for offset, cell in enumerate(cells):
                    score = cell.value if self._softcap is None else tanh(cell.value / self._softcap) * self._softcap
                    self._scores[key % _CHUNK + (query * _CHUNK + offset * BLOCK_SIZE)] = score

    def _score_latents(self, values: Pointer, first: Value, start: Value, stop: Value) -> None:
        """Adds the dot products with the values, two at a time."""
        width, stride = self._shape.value_dim, self._shape.query_dim
        lanes = math.gcd(width, self._target.lanes)
        for key in loop(start // 2 * 2, stop, 2):
            page = values + (self._row.page(self._head, key) + key % BLOCK_SIZE) * width
            sums = [[Variable(zeros(lanes)) for _ in range(2)] for _ in range(self._height)]
            for element in loop(0, width, lanes):
                latents = [(page + element + offset * width).load(lanes).to(torch.float32) for offset in range(2)]
                for query, cells in enumerate(sums):
                    factors = (self._queries + first * stride + element + query * stride).load(lanes)
                    for cell, latent in zip(cells, latents, strict=True):
                        cell.value = fma(factors, latent, cell.value)
            for query, cells in enumerate(sums):
                for offset, cell in enumerate(cells):
                    self._scores[key % _CHUNK + (query * _CHUNK + offset)] += total(cell.value)

    def _softmax(self, query: Value, scores: Pointer, start: Value, stop: Value) -> None:
        """Turn a query's scores into weights, and shrink what it has summed so far if its maximum has risen."""
        width, lanes = self._shape.value_dim, self._target.lanes
        oldest, newest = self._oldest(query).to(torch.int32), self._position(query).to(torch.int32)

        def masked(key: Value, visible: Value, hidden: float) -> Value:
            positions = key.to(torch.int32) + constant(list(range(lanes)), torch.int32)
            return select((positions >= oldest) & (positions <= newest), visible, hidden)

        maxima = Variable(self._maxima[query].broadcast(lanes))
        for key in loop(start // lanes * lanes, stop, lanes):
            maxima.value = maximum(maxima.value, masked(key, (scores + key % _CHUNK).load(lanes), _MASKED))
        peak = fold(maxima.value, maximum)
        totals, sums = self._totals + query * lanes, self._sums + query * width
        with when(peak > self._maxima[query]):
            shrink = exp(self._maxima[query] - peak)
            totals.store(totals.load(lanes) * shrink)
            sums.store(sums.load(width) * shrink)
            self._maxima[query] = peak
        running = Variable(totals.load(lanes))
        for key in loop(start // lanes * lanes, stop, lanes):
            weights = masked(key, exp((scores + key % _CHUNK).load(lanes) - peak), 0.0)
            (scores + key % _CHUNK).store(weights)
            running.value += weights
        totals.store(running.value)

    def _add_values(self, values: Pointer, first: Value, start: Value, stop: Value) -> None:
        """Reads no slot from `stop` on: a zero weight would not hide a NaN there."""
        width = self._shape.value_dim
        fit = self._target.tile // self._height  # few queries leave registers for more columns, which hides latency
        lanes = math.gcd(width, self._target.panel << fit.bit_length() - 1)
        for column in loop(0, width, lanes):
            sums_at = [self._sums + (first * width + column) + query * width for query in range(self._height)]
            sums = [Variable(address.load(lanes)) for address in sums_at]
            for block in loop(start // BLOCK_SIZE * BLOCK_SIZE, stop, BLOCK_SIZE):
                page, weights = (
                    values + self._row.page(self._head, block) * width + column,
                    self._scores + block % _CHUNK,
                )
                for slot in loop(maximum(start - block, 0), minimum(stop - block, BLOCK_SIZE)):
                    value = (page + slot * width).load(lanes).to(torch.float32)
                    for query, cell in enumerate(sums):
                        cell.value = fma((weights + slot)[query * _CHUNK], value, cell.value)
            for address, cell in zip(sums_at, sums, strict=True):
                address.store(cell.value)
