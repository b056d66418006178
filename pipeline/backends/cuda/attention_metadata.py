"""What the attention kernels are told of a step: its rows, and lists of work that the host plans from the lengths.

A *tile* is the work of one program for each KV head: up to 64 consecutive rows of a prefill, or one row of a decode.
Rows with more than their share of a step's keys are several tiles, each with a *split* of those keys. Their sums are
then merged.

A graph's grids are fixed, so it gets lists as long as any step of its `StepShape` could need. Zeros pad them, and a
program that finds zeros exits. It is all one array of integers, which one copy takes to the device.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from itertools import accumulate
from operator import gt
from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from ....comm.frames import BLOCK_SIZE, Span
from ...model.kv_cache import KVCache
from ...scheduler.block_pool import num_blocks_for
from ..ops import to_device
from .block_tables import BlockTables, max_table_length
from .hardware import programs_to_fill

TABLE_ROWS = 512  # by default
PREFILL_ROWS = 64
TILE_WORDS = 6  # its first row, that row's position, its number of rows, its block table, its split, and of how many
MERGE_WORDS = 4  # a first row, its number of rows, their first tile, and their number of splits

_SHORT_SPAN = 8  # up to this length a span's rows attend one by one, as decodes do
_MIN_SPLIT_KEYS = 256  # a tile with no more is never split
_MAX_SHARES = 128
_MAX_TABLE_ENTRIES = 1 << 25  # which makes 128 MiB

Integers = NDArray[np.integer]


class StepShape(NamedTuple):
    """All that a graph knows of the steps that it replays."""

    num_rows: int  # at most
    has_prefills: bool  # whether a step may


class Tiles(NamedTuple):
    """A step's prefills, or its decodes."""

    tiles: Tensor  # [tiles, TILE_WORDS]. Those that are splits come first
    merges: Tensor  # [merges, MERGE_WORDS]
    num_split_tiles: int  # at most
    height: int  # the rows of a tile, at most


@dataclass(frozen=True, slots=True)
class AttentionMetadata:
    """On the device. Rows that pad a step are at position 0, and spans that pad it have no rows and end at 0."""

    positions: Tensor  # [rows], in int64. The rest are int32
    row_tables: Tensor  # [rows], of indices in `block_tables`
    num_rows: Tensor  # [1], without padding
    prefills: Tiles
    decodes: Tiles
    # These three describe whole spans, as attention libraries take them.
    span_tables: Tensor  # [spans], of indices in `block_tables`
    span_ends: Tensor  # [spans]
    span_starts: Tensor  # [spans + 1], the first row of each
    block_tables: Tensor  # [tables, blocks]
    spans: Sequence[Span] = ()  # on the host, if the step runs eagerly

    @property
    def has_prefills(self) -> bool:
        return len(self.prefills.tiles) > 0

    @property
    def max_span_rows(self) -> int:
        return len(self.positions) if self.has_prefills else min(len(self.positions), _SHORT_SPAN)


class _TileCounts(NamedTuple):
    num_tiles: int
    num_merges: int
    num_split_tiles: int

    @classmethod
    def at_most(cls, num_whole: int, num_shares: int) -> "_TileCounts":
        """A tile that is split has more than a share of the keys, and under one split more than it has shares."""
        num_added = num_shares - 1 if num_whole else 0
        num_merges = min(num_whole, num_added)
        return cls(num_whole + num_added, num_merges, num_merges + num_added)


class _Counts(NamedTuple):
    num_rows: int
    prefills: _TileCounts
    decodes: _TileCounts
    num_spans: int

    @property
    def section_words(self) -> list[int]:
        """In the order of `AttentionMetadata`'s tensors."""
        rows, spans, kinds = self.num_rows, self.num_spans, (self.prefills, self.decodes)
        work = (words for each in kinds for words in (each.num_tiles * TILE_WORDS, each.num_merges * MERGE_WORDS))
        return [2 * rows, rows, 1, *work, spans, spans, spans + 1]


class MetadataWriter:
    """For one kind of cache, whose block tables it keeps on the device. All its steps must run on one stream."""

    def __init__(self, cache: KVCache, context_limit: int, max_spans: int = TABLE_ROWS) -> None:
        """Serves any cache with the device, the kind and the heads of this one."""
        self._device, self._is_windowed = cache.keys.device, cache.is_windowed
        self._max_spans = max_spans
        width = min(num_blocks_for(context_limit), _MAX_TABLE_ENTRIES // max_spans)
        self.max_length = width * BLOCK_SIZE  # of a sequence that fits
        self._tables = BlockTables(max_spans, width, self._is_windowed, self._device)
        # Twice what the GPU runs at once, so that the last programs to end leave little of it idle. It has room for
        # half as many of a prefill's.
        programs, kv_heads = programs_to_fill(self._device), cache.keys.shape[1]
        self._prefill_shares, self._decode_shares = (
            max(1, min(each // kv_heads, _MAX_SHARES)) for each in (programs, 2 * programs)
        )
        self._buffers: dict[StepShape, Tensor] = {}

    def fits(self, spans: Sequence[Span]) -> bool:
        """Whether `write` can take them."""
        return self._tables.fits(spans)

    def views(self, shape: StepShape) -> AttentionMetadata:
        """Always of the same memory, which holds only padding until `write`."""
        return _views(self._buffer(shape), self._capacity(shape), self._tables)

    def write(self, spans: Sequence[Span], shape: StepShape) -> None:
        """Pads a step, and puts it in `views(shape)`."""
        if not self.fits(spans):
            raise ValueError("These spans are too many or too long for the block tables")
        self._buffer(shape).copy_(self._send(spans, self._tables, self._capacity(shape))[0])

    def build(self, spans: Sequence[Span]) -> AttentionMetadata:
        """For any step that runs eagerly. The result is good until the next step."""
        tables = self._tables
        if not tables.fits(spans):
            tables = BlockTables(len(spans), max_table_length(spans), self._is_windowed, self._device)
        return replace(_views(*self._send(spans, tables, None), tables), spans=spans)

    def _buffer(self, shape: StepShape) -> Tensor:
        if shape not in self._buffers:
            num_words = sum(self._capacity(shape).section_words)
            with torch.inference_mode(False):
                self._buffers[shape] = torch.zeros(num_words, dtype=torch.int32, device=self._device)
        return self._buffers[shape]

    def _capacity(self, shape: StepShape) -> _Counts:
        rows = shape.num_rows
        prefills = _TileCounts.at_most(rows // (_SHORT_SPAN + 1) if shape.has_prefills else 0, self._prefill_shares)
        return _Counts(rows, prefills, _TileCounts.at_most(rows, self._decode_shares), min(rows, self._max_spans))

    def _send(self, spans: Sequence[Span], tables: BlockTables, capacity: _Counts | None) -> tuple[Tensor, _Counts]:
        try:
            update = tables.update(spans)
            sections, counts = self._plan(spans, update.rows, capacity)
            sections += [np.array(update.indices, np.int32), np.array(update.blocks, np.int32)]
            num_changes = len(update.indices)
            sizes = [*counts.section_words, num_changes, num_changes]
            host = np.zeros(sum(sizes), np.int32)
            for start, section in zip(accumulate([0, *sizes[:-1]]), sections, strict=True):
                host[start : start + len(section)] = section
            # Each step has pinned memory of its own, since the device may not have read that of the step before.
            words = to_device(torch.from_numpy(host), self._device)
            if num_changes:
                words, indices, blocks = words.split([len(host) - 2 * num_changes, num_changes, num_changes])
                tables.apply(indices, blocks)
        except BaseException:
            tables.forget()  # the host's copy is ahead of the device's
            raise
        return words, counts

    def _plan(
        self, spans: Sequence[Span], table_rows: list[int], capacity: _Counts | None
    ) -> tuple[list[Integers], _Counts]:
        starts, ends, tables = (
            np.array(each, np.int64) for each in ([s.start for s in spans], [s.end for s in spans], table_rows)
        )
        lengths = ends - starts
        span_of, offsets = _expand(lengths)
        rows, positions, is_short = np.arange(len(span_of)), starts[span_of] + offsets, lengths[span_of] <= _SHORT_SPAN
        tiles = np.zeros((len(rows), TILE_WORDS), np.int64)  # the one that would start at each row
        tiles[:, 0], tiles[:, 1], tiles[:, 3], tiles[:, 5] = rows, positions, tables[span_of], 1
        tiles[:, 2] = np.where(is_short, 1, np.minimum(ends[span_of] - positions, PREFILL_ROWS))
        num_keys = positions + tiles[:, 2]
        if self._is_windowed:
            in_window = np.array([len(span.window_table or span.block_table) for span in spans], np.int64)
            num_keys = np.minimum(num_keys, in_window[span_of] * BLOCK_SIZE)
        # A GPU starts programs in order, and with the longest first they end at about the same time.
        order = np.argsort(-num_keys, kind="stable")
        long, short = order[(~is_short & (offsets % PREFILL_ROWS == 0))[order]], order[is_short[order]]
        prefills, prefill_counts = _split(tiles[long], num_keys[long], self._prefill_shares)
        decodes, decode_counts = _split(tiles[short], num_keys[short], self._decode_shares)
        counts = _Counts(len(rows), prefill_counts, decode_counts, len(spans))
        if capacity and any(map(gt, counts.section_words, capacity.section_words)):
            raise ValueError(f"A step with {counts} does not fit a graph with {capacity}")
        counts = capacity or counts
        span_starts = np.full(counts.num_spans + 1, len(rows))
        span_starts[: len(spans)] = np.cumsum(lengths) - lengths
        by_row: list[Integers] = [positions.view(np.int32), tiles[:, 3], span_starts[-1:]]
        return [*by_row, *prefills, *decodes, tables, ends, span_starts], counts


def has_prefills(spans: Sequence[Span]) -> bool:
    return any(span.end - span.start > _SHORT_SPAN for span in spans)


def _split(tiles: Integers, num_keys: Integers, num_shares: int) -> tuple[list[Integers], _TileCounts]:
    """Cuts tiles, the longest first, until none has more than an even share of their keys. Their words, and merges'."""
    if not len(tiles):  # most steps have no prefills
        return [tiles.ravel()] * 2, _TileCounts(0, 0, 0)
    share = max(_MIN_SPLIT_KEYS, -(-int(num_keys.sum()) // num_shares))
    num_splits = -(-num_keys // share)
    tile_of, splits = _expand(num_splits)
    merges = np.stack([tiles[:, 0], tiles[:, 2], np.cumsum(num_splits) - num_splits, num_splits], 1)[num_splits > 1]
    tiles = tiles[tile_of]
    tiles[:, 4], tiles[:, 5] = splits, num_splits[tile_of]
    return [tiles.ravel(), merges.ravel()], _TileCounts(len(tiles), len(merges), int(merges[:, 3].sum()))


def _expand(counts: Integers) -> tuple[Integers, Integers]:
    """For groups of these sizes, end to end: each element's group, and its index in that group."""
    groups = np.repeat(np.arange(len(counts)), counts)
    return groups, np.arange(len(groups)) - (np.cumsum(counts) - counts)[groups]


def _views(words: Tensor, counts: _Counts, tables: BlockTables) -> AttentionMetadata:
    def work(tiles: Tensor, merges: Tensor, own: _TileCounts, height: int) -> Tiles:
        tiles, merges = tiles.view(own.num_tiles, TILE_WORDS), merges.view(own.num_merges, MERGE_WORDS)
        return Tiles(tiles, merges, own.num_split_tiles, height)

    positions, row_tables, num_rows, *lists, span_tables, span_ends, span_starts = words.split(counts.section_words)
    return AttentionMetadata(
        positions=positions.view(torch.int64),
        row_tables=row_tables,
        num_rows=num_rows,
        prefills=work(lists[0], lists[1], counts.prefills, PREFILL_ROWS),
        decodes=work(lists[2], lists[3], counts.decodes, 1),
        span_tables=span_tables,
        span_ends=span_ends,
        span_starts=span_starts,
        block_tables=tables.tensor,
    )
