"""Logprobs of prompt tokens, kept beside the KV cache so that a shared prefix is scored once."""

from collections.abc import Callable, Sequence

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from ...comm.frames import BLOCK_SIZE, Span
from ...comm.messages import MAX_ALTERNATIVES
from ..transfer import indices, to_device
from .sampler import describe

LOGIT_ROWS = 64  # logits are computed this many rows at a time, to bound their memory


class PromptScores:
    """For each slot of the cache: the last layer's output, and the score that it gave the token after it."""

    def __init__(self, logits: Callable[[Tensor], Tensor], blocks: int) -> None:
        self._logits = logits
        self._size = blocks * BLOCK_SIZE
        self._hidden: Tensor | None = None
        self._spare: dict[int, Tensor] = {}  # logits that came with this step's scores, by slot
        self._rows = np.zeros((self._size, 2 + 2 * MAX_ALTERNATIVES), dtype=np.float32)  # as `describe` makes them
        self._alternatives = np.full(self._size, -1, dtype=np.int8)  # in each row; -1 while it is unscored

    def remember(self, spans: Sequence[Span], hidden: Tensor) -> None:
        if self._hidden is None:
            self._hidden = hidden.new_empty(self._size, hidden.shape[1])
        slots = [slot for span in spans for slot in _slots(span.block_table, range(span.start, span.end))]
        self._hidden.index_copy_(0, indices(slots, hidden.device), hidden)
        self._alternatives[slots] = -1
        self._spare = {}

    def score(
        self, blocks: list[int], tokens: Sequence[int], positions: range, alternatives: int, sampled: bool
    ) -> NDArray[np.float32]:
        """Scores `tokens` at `positions`, each by the slot before it, in rows as `describe` makes them.

        `sampled`: a token will be drawn next.
        """
        before = np.arange(positions.start - 1, positions.stop - 1)  # with a cached prefix, far more than a step's rows
        slots = np.array(blocks)[before // BLOCK_SIZE] * BLOCK_SIZE + before % BLOCK_SIZE
        ids = np.array(tokens[positions.start : positions.stop])
        # A shared block's last slot can be followed by a different token in each sequence.
        missing = np.flatnonzero((self._alternatives[slots] < alternatives) | (self._rows[slots, 0] != ids))
        if len(missing):
            # The prompt's last slot is about to be sampled from, and alone it would cost another read of the head.
            last = _slots(blocks, range(len(tokens) - 1, len(tokens))) if sampled else []
            self._compute(slots[missing], ids[missing], alternatives, last)
        return np.asarray(self._rows[np.ix_(slots, _columns(alternatives))])

    def take_logits(self, blocks: list[int], position: int) -> Tensor | None:
        return self._spare.pop(_slots(blocks, range(position, position + 1))[0], None) if self._spare else None

    def _compute(self, slots: NDArray[np.int64], ids: NDArray[np.int64], alternatives: int, last: list[int]) -> None:
        assert self._hidden is not None
        pairs = to_device(
            torch.from_numpy(np.array([[*slots, *last], [*ids, *(0 for _ in last)]])), self._hidden.device
        )
        rows = []
        for places, following in pairs.split(LOGIT_ROWS, dim=1):
            logits = self._logits(self._hidden[places])
            rows.append(describe(logits.log_softmax(dim=-1), following, alternatives))
        if last and len(self._spare) < LOGIT_ROWS:
            self._spare[last[0]] = logits[-1].clone()
        described = torch.cat(rows)[: len(slots)].cpu()  # one wait for the device
        self._rows[np.ix_(slots, _columns(alternatives))] = described.numpy()
        self._alternatives[slots] = alternatives


def _slots(blocks: list[int], positions: range) -> list[int]:
    return [blocks[position // BLOCK_SIZE] * BLOCK_SIZE + position % BLOCK_SIZE for position in positions]


def _columns(alternatives: int) -> NDArray[np.int64]:
    values = 2 + MAX_ALTERNATIVES
    return np.array([*range(2 + alternatives), *range(values, values + alternatives)])
