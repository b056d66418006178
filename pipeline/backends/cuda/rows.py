"""A step's spans as one array of integers, so that one copy tells the kernels all that they need."""

from array import array
from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from ....comm.frames import BLOCK_SIZE, Span
from ...scheduler.block_pool import num_blocks_for

TILE_WORDS = 4  # its first row, that row's position, its number of rows, and where its blocks start in the table
RUN_ROWS = 64
# Up to this length a span's rows attend one by one, as decodes do, and so can share out a long context.
_SHORT_SPAN = 8


@dataclass(frozen=True, slots=True)
class RowTable:
    """Views of one array on the device. A *tile* is consecutive rows of one span."""

    positions: Tensor  # [rows]
    slots: Tensor  # [rows]
    singles: Tensor  # [tiles, TILE_WORDS], of one row each
    runs: Tensor  # [tiles, TILE_WORDS], of up to `RUN_ROWS`
    blocks: Tensor  # every span's, end to end


@dataclass(frozen=True, slots=True)
class Encoding:
    words: Tensor  # on the host
    rows: int
    singles: int
    runs: int

    def table(self, words: Tensor) -> RowTable:
        """Reads a copy of the words, which may have room to spare at its end."""
        sizes = [self.rows, self.rows, self.singles * TILE_WORDS, self.runs * TILE_WORDS]
        positions, slots, singles, runs, blocks = words.split([*sizes, len(words) - sum(sizes)])
        return RowTable(
            positions, slots, singles.view(self.singles, TILE_WORDS), runs.view(self.runs, TILE_WORDS), blocks
        )


def encode(spans: Sequence[Span]) -> Encoding:
    positions, slots, singles, runs, blocks = (array("q") for _ in range(5))
    for span in spans:
        tiles, height = (singles, 1) if is_short(span) else (runs, RUN_ROWS)
        for start in range(span.start, span.end, height):
            tiles.extend((len(positions) + start - span.start, start, min(height, span.end - start), len(blocks)))
        own = range(span.start, span.end)
        positions.extend(own)
        slots.fromlist(
            [span.block_table[position // BLOCK_SIZE] * BLOCK_SIZE + position % BLOCK_SIZE for position in own]
        )
        blocks.fromlist(span.block_table[: num_blocks_for(span.end)])
    words = torch.frombuffer(positions + slots + singles + runs + blocks, dtype=torch.int64)
    return Encoding(words, len(positions), len(singles) // TILE_WORDS, len(runs) // TILE_WORDS)


def is_short(span: Span) -> bool:
    return span.end - span.start <= _SHORT_SPAN


def most_words(rows: int, blocks_each: int) -> int:
    """The size of the largest encoding of short spans."""
    return rows * (2 + TILE_WORDS + blocks_each)
