"""Block tables that stay on the device. The host keeps a copy of each, and so sends only the entries that differ.

Nothing has to tell it of a preemption, a rejected draft or a sequence's end, and a span may name any `sequence`.
"""

from collections import OrderedDict
from collections.abc import Hashable, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from ....comm.frames import BLOCK_SIZE, Span

_TAIL = 2  # blocks at a table's end, which drafts replace often


class TableUpdate(NamedTuple):
    rows: list[int]  # for each span
    indices: list[int]  # into the flattened tables, each at most once
    blocks: list[int]


@dataclass(slots=True)
class _Row:
    """The host's copy of the entries from `first` on. The others are stale, and no span's attention reaches them."""

    index: int
    first: int = 0
    blocks: list[int] = field(default_factory=list)
    source: list[int] | None = None  # the span's own list, which nothing changes
    last_step: int = 0

    def replace(self, first: int, blocks: list[int]) -> list[int]:
        """Returns the indices in `blocks` that the device lacks."""
        if blocks is self.source and first == self.first:
            return []
        known, self.source = self.blocks, blocks
        if first != self.first:
            del known[: first - self.first if first > self.first else None]
            self.first = first
        if known == blocks:  # quick, since they mostly hold the same objects
            return []
        tail = max(0, min(len(known), len(blocks)) - _TAIL)
        changed = [at for at in range(tail, len(blocks)) if at >= len(known) or known[at] != blocks[at]]
        known[tail:] = blocks[tail:]
        if known != blocks:
            changed += np.flatnonzero(np.array(known) != np.array(blocks)).tolist()
            known[:] = blocks
        return changed


class BlockTables:
    """A row for each recent sequence, reused least recently used first."""

    def __init__(self, num_rows: int, width: int, is_windowed: bool, device: torch.device) -> None:
        with torch.inference_mode(False):  # or it could be written only in that mode
            self.tensor = torch.zeros(num_rows, width, dtype=torch.int32, device=device)
        self._num_rows, self._width = num_rows, width
        self._is_windowed = is_windowed
        self._rows: OrderedDict[Hashable, _Row] = OrderedDict()
        self._step = 0

    def fits(self, spans: Sequence[Span]) -> bool:
        return len(spans) <= self._num_rows and max_table_length(spans) <= self._width

    def update(self, spans: Sequence[Span]) -> TableUpdate:
        """For spans that fit. The caller must then `apply` the result, or `forget`."""
        self._step += 1
        update = TableUpdate([], [], [])
        for number, span in enumerate(spans):
            length = len(span.block_table)
            if span.end > length * BLOCK_SIZE:  # the kernels would take a stale entry for its block
                raise ValueError(f"A span ends at {span.end}, past its {length} blocks")
            blocks = (self._is_windowed and span.window_table) or span.block_table
            row = self._row(span.sequence)
            if row.last_step == self._step:  # a probe's spans may name one sequence, and differ in their tables
                row = self._row((span.sequence, number))
            row.last_step = self._step
            update.rows.append(row.index)
            if changed := row.replace(length - len(blocks), blocks):
                offset = row.index * self._width + row.first
                update.indices.extend([offset + at for at in changed])
                update.blocks.extend([blocks[at] for at in changed])
        return update

    def apply(self, indices: Tensor, blocks: Tensor) -> None:
        """Queued behind the steps before it, which still see their own tables."""
        self.tensor.view(-1).index_put_((indices,), blocks)

    def forget(self) -> None:
        self._rows.clear()

    def _row(self, key: Hashable) -> _Row:
        rows = self._rows
        if key in rows:
            rows.move_to_end(key)
        else:
            rows[key] = _Row(len(rows)) if len(rows) < self._num_rows else rows.popitem(last=False)[1]
        return rows[key]


def max_table_length(spans: Sequence[Span]) -> int:
    return max([len(span.block_table) for span in spans], default=0)
