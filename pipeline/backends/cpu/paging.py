"""How kernels find a row's keys and values.

A layer's values are laid out as (block, head, slot, element) and its keys as (block, head, element, slot), so that one
vector holds the same element of all a block's keys.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import chain

import numpy as np
import torch

from ....comm.frames import BLOCK_SIZE, Span
from .jit.language import Pointer, Value

RUN = 32  # most rows of one span that attend together, and so read the cache once between them

_POSITION, _BLOCKS, _RUN = range(3)
ROW_WORDS = 3


@dataclass(frozen=True)
class Heads:
    """The shape of attention, which its kernels are compiled for."""

    queries: int
    keys: int
    width: int

    @property
    def group(self) -> int:
        return self.queries // self.keys


class RowTable:
    """A step's spans as one record for each row. Kernels trust it, so it checks every block number."""

    def __init__(self, spans: Sequence[Span], cache_blocks: int) -> None:
        self._blocks = np.fromiter(chain.from_iterable(span.block_table for span in spans), np.int64)
        if self._blocks.view(np.uint64).max(initial=0) >= cache_blocks:
            raise ValueError(f"a step names a block outside the cache, which has {cache_blocks}")
        records: list[int] = []
        address = self._blocks.ctypes.data
        for span in spans:
            if not 0 <= span.start <= span.end <= len(span.block_table) * BLOCK_SIZE:
                raise ValueError(f"sequence {span.sequence} has no blocks for positions {span.start} to {span.end}")
            for position in range(span.start, span.end):
                run = 0 if (position - span.start) % RUN else min(RUN, span.end - position)
                records += (position, address, run)
            address += len(span.block_table) * self._blocks.itemsize
        self.records = torch.from_numpy(np.array(records, np.int64).reshape(-1, ROW_WORDS))

    def passes(self, most: int) -> list[slice]:
        """Cut the rows into even pieces of at most `most`, never inside a run."""
        rows = len(self.records)
        if rows <= most:
            return [slice(0, rows)]
        count = -(-rows // (most - RUN))
        starts = self.records[:, _RUN].nonzero().flatten().numpy()
        cuts = starts[np.searchsorted(starts, np.arange(count) * rows // count, side="right") - 1].tolist()
        return [slice(start, stop) for start, stop in zip(cuts, [*cuts[1:], rows], strict=True)]


class Row:
    """One record of a `RowTable`, inside a kernel."""

    def __init__(self, table: Pointer, row: Value, heads: Heads) -> None:
        record = table + row * ROW_WORDS
        self.position = record[_POSITION]
        self.run = record[_RUN]  # rows in the run that starts here, or 0 inside one
        self._blocks = Pointer.at(record[_BLOCKS], torch.int64)
        self._heads = heads

    def page(self, head: Value, position: Value) -> Value:
        """Where a head's part of the block that holds a position of this sequence starts, in keys and in values."""
        return (self._blocks[position // BLOCK_SIZE] * self._heads.keys + head) * (BLOCK_SIZE * self._heads.width)
