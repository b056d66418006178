"""Causal attention over the paged cache, read in place, for prompts and decodes alike.

The unit of work is a run of rows and one key head. Its queries meet the keys a chunk at a time, with a running softmax,
so memory does not grow with the context. Chunks start at fixed positions and masked keys add exactly zero, so a row's
result does not depend on how its prompt was cut into spans.
"""

import math

import torch

from ....comm.frames import BLOCK_SIZE
from .jit.functions import divide_up, exp, fma, fold, maximum, minimum, total, zeros
from .jit.kernel import Share
from .jit.language import Pointer, Value, Variable, constant, local_array, loop, select, when
from .jit.target import Target
from .paging import RUN, Heads, Row

NO_WINDOW = 1 << 30

_CHUNK = 128  # keys
_MASKED = -1e30


def attend(
    share: Share,
    heads: Heads,
    table: Pointer,
    keys: Pointer,
    values: Pointer,
    qkv: Pointer,
    stride: Value,
    out: Pointer,
    scale: Value,
    window: Value,
) -> None:
    """A row sees the last `window` positions, its own included."""
    tile = share.target.tile
    decode_tile = math.ceil(heads.group / math.ceil(heads.group / tile))
    turn = Variable(constant(0))
    for index in loop(0, share.rows):
        row = Row(table, index, heads)
        for head in loop(0, select(row.run > 0, constant(heads.keys), 0)):
            columns = head * (heads.group * heads.width)
            with when((turn.value % share.parts).equals(share.part)):
                for applies, height in ((row.run.equals(1), decode_tile), (row.run > 1, tile)):
                    with when(applies):
                        run = _Run(share.target, heads, row, head, window, height)
                        run.gather(qkv + index * stride + columns, stride, scale)
                        run.attend(keys, values)
                        run.scatter(out + index * (heads.queries * heads.width) + columns)
            turn.value += 1


class _Run:
    """The queries of one run that share a key head, numbered row by row, and worked on `height` at a time."""

    def __init__(self, target: Target, heads: Heads, row: Row, head: Value, window: Value, height: int) -> None:
        self._target, self._heads, self._row, self._head = target, heads, row, head
        self._window, self._height = window, height
        self._count = row.run * heads.group
        room = RUN * heads.group + height
        self._queries = local_array(torch.float32, room * heads.width)
        self._sums = local_array(torch.float32, room * heads.width)  # of values, weighted
        self._totals = local_array(torch.float32, room * target.lanes)  # of weights
        self._peaks = local_array(torch.float32, room)  # the highest score so far, which weights are relative to
        self._scores = local_array(torch.float32, height * _CHUNK)

    def gather(self, source: Pointer, stride: Value, scale: Value) -> None:
        group, width, lanes = self._heads.group, self._heads.width, self._target.lanes
        for query in loop(0, divide_up(self._count, self._height) * self._height):
            real = minimum(query, self._count - 1)  # copies of the last query fill the last tile
            values = (source + real // group * stride + real % group * width).load(width)
            (self._queries + query * width).store(values * scale)
            (self._sums + query * width).store(zeros(width))
            (self._totals + query * lanes).store(zeros(lanes))
            self._peaks[query] = constant(_MASKED, torch.float32)

    def attend(self, keys: Pointer, values: Pointer) -> None:
        for chunk in loop(self._oldest(constant(0)) // _CHUNK * _CHUNK, self._row.position + self._row.run, _CHUNK):
            for first in loop(0, self._count, self._height):
                start = maximum(chunk, self._oldest(first))
                stop = minimum(chunk + _CHUNK, self._position(first + self._height - 1) + 1)
                with when(start < stop):
                    self._score(keys, values, first, start, stop)
                    for offset in loop(0, self._height):
                        self._weigh(first + offset, self._scores + offset * _CHUNK, start, stop)
                    self._add_values(values, first, start, stop)

    def scatter(self, out: Pointer) -> None:
        group, width, lanes = self._heads.group, self._heads.width, self._target.lanes
        for query in loop(0, self._count):
            factor = 1.0 / total((self._totals + query * lanes).load(lanes))
            home = out + (query // group * self._heads.queries + query % group) * width
            home.store((self._sums + query * width).load(width) * factor)

    def _position(self, query: Value) -> Value:
        return self._row.position + minimum(query, self._count - 1) // self._heads.group

    def _oldest(self, query: Value) -> Value:
        return maximum(self._position(query) - self._window + 1, 0)

    def _score(self, keys: Pointer, values: Pointer, first: Value, start: Value, stop: Value) -> None:
        """Dot products with whole blocks of keys. Slots that were never written give garbage, which `_weigh` masks."""
        width, panel = self._heads.width, self._target.panel
        queries, unroll = self._queries + first * width, math.gcd(width, 4)
        for key in loop(start // panel * panel, stop, panel):
            places = [minimum(key + offset, stop - 1) for offset in range(0, panel, BLOCK_SIZE)]
            pages = [self._row.page(self._head, place) for place in places]
            blocks = [keys + page for page in pages]
            # Blocks lie anywhere, so the processor cannot guess what is needed next: these values, and the next keys.
            end = self._row.position + self._row.run - 1
            upcoming = [values + page for page in pages]
            upcoming += [keys + self._row.page(self._head, minimum(place + panel, end)) for place in places]
            sums = [[Variable(zeros(BLOCK_SIZE)) for _ in blocks] for _ in range(self._height)]
            for base in loop(0, width, unroll):
                for element in (base + offset for offset in range(unroll)):
                    for block in upcoming:
                        (block + element * BLOCK_SIZE).prefetch()
                    vectors = [(block + element * BLOCK_SIZE).load(BLOCK_SIZE).to(torch.float32) for block in blocks]
                    for query, cells in enumerate(sums):
                        factor = (queries + element)[query * width].broadcast(BLOCK_SIZE)
                        for cell, vector in zip(cells, vectors, strict=True):
                            cell.value = fma(factor, vector, cell.value)
            for query, cells in enumerate(sums):
                for offset, cell in enumerate(cells):
                    (self._scores + key % _CHUNK + (query * _CHUNK + offset * BLOCK_SIZE)).store(cell.value)

    def _weigh(self, query: Value, scores: Pointer, start: Value, stop: Value) -> None:
        """Turn a query's scores into weights, and shrink what it has summed so far if its peak has risen."""
        width, lanes = self._heads.width, self._target.lanes
        oldest, newest = self._oldest(query).to(torch.int32), self._position(query).to(torch.int32)

        def masked(key: Value, visible: Value, hidden: float) -> Value:
            positions = key.to(torch.int32) + constant(list(range(lanes)), torch.int32)
            return select((positions >= oldest) & (positions <= newest), visible, hidden)

        peaks = Variable(self._peaks[query].broadcast(lanes))
        for key in loop(start // lanes * lanes, stop, lanes):
            peaks.value = maximum(peaks.value, masked(key, (scores + key % _CHUNK).load(lanes), _MASKED))
        peak = fold(peaks.value, maximum)
        totals, sums = self._totals + query * lanes, self._sums + query * width
        with when(peak > self._peaks[query]):
            shrink = exp(self._peaks[query] - peak)
            totals.store(totals.load(lanes) * shrink)
            sums.store(sums.load(width) * shrink)
            self._peaks[query] = peak
        running = Variable(totals.load(lanes))
        for key in loop(start // lanes * lanes, stop, lanes):
            weights = masked(key, exp((scores + key % _CHUNK).load(lanes) - peak), 0.0)
            (scores + key % _CHUNK).store(weights)
            running.value += weights
        totals.store(running.value)

    def _add_values(self, values: Pointer, first: Value, start: Value, stop: Value) -> None:
        """Reads no slot from `stop` on: a zero weight would not hide a NaN there."""
        width = self._heads.width
        lanes = math.gcd(width, self._target.panel)
        for column in loop(0, width, lanes):
            homes = [self._sums + (first * width + column) + query * width for query in range(self._height)]
            sums = [Variable(home.load(lanes)) for home in homes]
            for block in loop(start // BLOCK_SIZE * BLOCK_SIZE, stop, BLOCK_SIZE):
                page, weights = values + self._row.page(self._head, block) + column, self._scores + block % _CHUNK
                for slot in loop(maximum(start - block, 0), minimum(stop - block, BLOCK_SIZE)):
                    value = (page + slot * width).load(lanes).to(torch.float32)
                    for query, cell in enumerate(sums):
                        cell.value = fma((weights + slot)[query * _CHUNK], value, cell.value)
            for home, cell in zip(homes, sums, strict=True):
                home.store(cell.value)
