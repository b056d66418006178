"""Decode steps as replays of recorded graphs: one launch in place of hundreds, and no Python between the layers."""

from collections.abc import Callable, Sequence
from functools import partial

import torch
from torch import Tensor

from ....comm.frames import BLOCK_SIZE, Span
from ...model.batch import Batch
from ...model.cache import Pages
from ...scheduler.block_pool import num_blocks_for
from ...transfer import to_device
from .card import Work
from .rows import Encoding, encode, is_short, most_words
from .runner import KernelRunner

_BUCKETS = (1, 2, 4, 8, 16, 32, 48, 64, 96, 128, 192, 256, 384, 512)


def buckets_for(sequences: int) -> list[int]:
    """The sizes of graph, in rows, that the decodes of so many sequences need."""
    return list(_BUCKETS[: 1 + sum(size < sequences for size in _BUCKETS)])


class GraphRunner:
    """A step of short spans is padded to the next size of graph. Any other step runs eagerly.

    The last block of the cache is its scratch block, to which padding rows write. No span may name it.
    """

    def __init__(
        self,
        eager: KernelRunner,
        cache: Sequence[Pages],
        blank: Tensor,
        context_limit: int,
        capture: Callable[[Work], Work],
    ) -> None:
        """`blank` is a valid input, with a row for each sequence that may run. The graphs keep `cache`'s addresses."""
        self.buckets = buckets_for(len(blank))
        self.replays = 0
        self._eager = eager
        self._cache = cache
        self._padding = Span(-1, 0, 1, [len(cache[0].keys) // BLOCK_SIZE - 1])
        self._inputs = blank.new_zeros(self.buckets[-1], *blank.shape[1:])
        blocks_each = num_blocks_for(min(context_limit, len(cache[0].keys)))
        self._words = blank.new_zeros(most_words(self.buckets[-1], blocks_each), dtype=torch.int64)
        self._graphs: dict[int, Work] = {}
        for size in reversed(self.buckets):  # the smaller ones then fit in the memory of the first
            table = self._write([], size).table(self._words)
            self._graphs[size] = capture(partial(eager.run_table, self._inputs[:size], table, cache))

    def run(self, inputs: Tensor, batch: Batch, cache: Sequence[Pages]) -> Tensor:
        """The result of a replay is good only until the next step."""
        rows = batch.num_rows
        if rows > self.buckets[-1] or cache is not self._cache or not all(map(is_short, batch.spans)):
            return self._eager.run(inputs, batch, cache)
        size = next(size for size in self.buckets if size >= rows)
        self._write(batch.spans, size - rows)
        self._inputs[:rows].copy_(inputs)
        if rows < size:  # what an earlier step left there may be NaN, or send work to further experts
            self._inputs[rows:size].zero_()
        self.replays += 1
        return self._graphs[size]()[:rows]

    def _write(self, spans: Sequence[Span], padding: int) -> Encoding:
        encoding = encode([*spans, *[self._padding] * padding])
        self._words[: len(encoding.words)].copy_(to_device(encoding.words, self._words.device))
        return encoding
