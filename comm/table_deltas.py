"""Sends only what has changed in each span's block tables, which for a decode is one block in sixteen steps.

Both ends of an ordered connection keep each sequence's latest tables, and forget them by the same rule.
"""

from collections.abc import Sequence
from itertools import compress, count
from operator import ne

from msgspec.structs import replace

from .frames import Span

# A generation ends at either limit. Tables that two generations have not used are forgotten.
_GENERATION_STEPS = 256
_GENERATION_BLOCKS = 1 << 20

_Tables = tuple[list[int], list[int]]  # a span's `block_table` and `window_table`


class TableDeltas:
    """One end, which either encodes or decodes. It keeps the spans' lists, so nothing may change those later."""

    def __init__(self) -> None:
        self._recent: dict[int, _Tables] = {}  # by sequence
        self._older: dict[int, _Tables] = {}
        self._num_steps = self._num_blocks = 0

    def encode(self, spans: Sequence[Span]) -> list[Span]:
        encoded = []
        for span in spans:
            blocks, window = span.block_table, span.window_table
            old_blocks, old_window = self._recall(span.sequence)
            num_same = _common_length(old_blocks, blocks)
            first = old_window.index(window[0]) if window and window[0] in old_window else 0  # it slides
            end = first + _common_length(old_window[first:], window) if window else 0
            reused = num_same, first, end
            encoded.append(
                replace(span, block_table=blocks[num_same:], window_table=window[end - first :], reused=reused)
            )
            self._keep(span)
        self._end_step()
        return encoded

    def decode(self, spans: Sequence[Span]) -> list[Span]:
        decoded = []
        for span in spans:
            num_same, first, end = span.reused or (0, 0, 0)
            blocks, window = self._recall(span.sequence)
            if not (0 <= num_same <= len(blocks) and 0 <= first <= end <= len(window)):
                raise ValueError(f"sequence {span.sequence} reuses blocks that were never sent")
            if span.block_table or num_same < len(blocks):
                blocks = blocks[:num_same] + span.block_table
            whole = replace(span, block_table=blocks, window_table=window[first:end] + span.window_table, reused=None)
            decoded.append(whole)
            self._keep(whole)
        self._end_step()
        return decoded

    def _recall(self, sequence: int) -> _Tables:
        if (tables := self._recent.get(sequence)) is None:
            return self._older.pop(sequence, ([], []))
        self._num_blocks -= len(tables[0]) + len(tables[1])
        return tables

    def _keep(self, span: Span) -> None:
        self._recent[span.sequence] = span.block_table, span.window_table
        self._num_blocks += len(span.block_table) + len(span.window_table)

    def _end_step(self) -> None:
        self._num_steps += 1
        if self._num_steps >= _GENERATION_STEPS or self._num_blocks >= _GENERATION_BLOCKS:
            self._older, self._recent = self._recent, {}
            self._num_steps = self._num_blocks = 0


def _common_length(old: list[int], new: list[int]) -> int:
    if old is new or old == new or old == new[: len(old)]:  # many times quicker than the search
        return len(old)
    return next(compress(count(), map(ne, old, new)), len(new))
