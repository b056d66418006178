"""A step's spans as index tensors, worked out once and used by every layer."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import accumulate

import torch
from torch import Tensor

from ...comm.frames import BLOCK_SIZE, Span

# These two bound the memory that one attention call takes.
_TILE_QUERIES = 256
_TILE_KEYS = 8192  # over all the sequences of a tile; one longer sequence gets a tile to itself
# A further tile costs about as much as attending to this many padded keys.
_TILE_PADDING = 512


@dataclass(frozen=True, slots=True)
class Tile:
    """Rows that attend in one call: a run of one sequence's rows, or one row each of several sequences."""

    rows: Tensor  # [sequences * queries]
    slots: Tensor  # [sequences, keys]; padding repeats a written slot, as a mask does not stop a stale NaN
    visible: Tensor  # [sequences, 1, queries, keys]


@dataclass(frozen=True, slots=True)
class _Run:
    """Consecutive rows of one span."""

    row: int
    start: int
    end: int
    first_key: int
    blocks: list[int]

    @property
    def keys(self) -> int:
        return self.end - self.first_key


class Batch:
    """The rows of one step. A *slot* is a place in the cache: a block's number times its size, plus an offset."""

    def __init__(self, spans: Sequence[Span], device: torch.device) -> None:
        self.spans = spans
        self.device = device
        *self._first_rows, self.num_rows = accumulate((span.end - span.start for span in spans), initial=0)
        self._tiles: dict[int | None, list[Tile]] = {}

    @cached_property
    def positions(self) -> Tensor:
        positions = [position for span in self.spans for position in range(span.start, span.end)]
        return torch.tensor(positions, device=self.device)

    @cached_property
    def slots(self) -> Tensor:
        """Where each row's key and value go."""
        slots = [
            span.block_table[position // BLOCK_SIZE] * BLOCK_SIZE + position % BLOCK_SIZE
            for span in self.spans
            for position in range(span.start, span.end)
        ]
        return torch.tensor(slots, device=self.device)

    def tiles(self, window: int | None) -> list[Tile]:
        if window not in self._tiles:
            runs = list(self._runs(window))
            groups = [[run] for run in runs if run.end - run.start > 1]
            groups += _by_length([run for run in runs if run.end - run.start == 1])
            self._tiles[window] = [self._tile(group, window) for group in groups]
        return self._tiles[window]

    def _runs(self, window: int | None) -> Iterator[_Run]:
        for row, span in zip(self._first_rows, self.spans, strict=True):
            for start in range(span.start, span.end, _TILE_QUERIES):
                first_key = max(0, start - window + 1) if window else 0
                yield _Run(
                    row + start - span.start, start, min(start + _TILE_QUERIES, span.end), first_key, span.block_table
                )

    def _tile(self, runs: list[_Run], window: int | None) -> Tile:
        row, start, end, first_key = torch.tensor([[run.row, run.start, run.end, run.first_key] for run in runs]).split(
            1, dim=1
        )
        offsets = torch.arange(runs[0].end - runs[0].start)
        keys = first_key + torch.arange(max(run.keys for run in runs))
        distance = (start + offsets)[:, None, :, None] - keys[:, None, None, :]
        visible = (distance >= 0) & (distance < window) if window else distance >= 0
        width = max(len(run.blocks) for run in runs)
        table = torch.tensor([run.blocks + [0] * (width - len(run.blocks)) for run in runs])
        written = torch.minimum(keys, end - 1)
        slots = table.gather(1, written // BLOCK_SIZE) * BLOCK_SIZE + written % BLOCK_SIZE
        return Tile((row + offsets).flatten().to(self.device), slots.to(self.device), visible.to(self.device))


def _by_length(runs: list[_Run]) -> list[list[_Run]]:
    """Groups single rows so that a short sequence is not padded to the length of a long one."""
    groups: list[list[_Run]] = []
    padding = 0
    for run in sorted(runs, key=lambda run: -run.keys):
        longest = groups[-1][0].keys if groups else 0
        padding += longest - run.keys
        if groups and padding <= _TILE_PADDING and longest * (len(groups[-1]) + 1) <= _TILE_KEYS:
            groups[-1].append(run)
        else:
            groups.append([run])
            padding = 0
    return groups
