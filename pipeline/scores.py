"""Logprobs of prompt tokens, kept beside the KV cache so that a shared prefix is scored once."""

from collections.abc import Callable, Sequence

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from ..comm.frames import BLOCK_SIZE, Span
from ..comm.messages import MAX_ALTERNATIVES, Token
from .sampling import describe, to_token
from .transfer import indices, to_device

LOGIT_ROWS = 64  # logits are computed this many rows at a time, to bound their memory


class PromptScores:
    """For each slot of the cache: the last layer's output, and the score that it gave the token after it."""

    def __init__(self, logits: Callable[[Tensor], Tensor], blocks: int) -> None:
        self._logits = logits
        self._size = blocks * BLOCK_SIZE
        self._hidden: Tensor | None = None
        self._rows = np.zeros((self._size, 2 + 2 * MAX_ALTERNATIVES), dtype=np.float32)  # as `describe` makes them
        self._alternatives = np.full(self._size, -1, dtype=np.int8)  # in each row; -1 while it is unscored

    def remember(self, spans: Sequence[Span], hidden: Tensor) -> None:
        if self._hidden is None:
            self._hidden = hidden.new_empty(self._size, hidden.shape[1])
        slots = [slot for span in spans for slot in _slots(span.blocks, range(span.start, span.end))]
        self._hidden.index_copy_(0, indices(slots, hidden.device), hidden)
        self._alternatives[slots] = -1

    def score(self, blocks: list[int], tokens: list[int], positions: range, alternatives: int) -> list[Token]:
        """Scores `tokens` at `positions`, each by the slot before it."""
        slots = np.array(_slots(blocks, range(positions.start - 1, positions.stop - 1)))
        ids = np.array(tokens[positions.start : positions.stop])
        # A shared block's last slot can be followed by a different token in each sequence.
        missing = np.flatnonzero((self._alternatives[slots] < alternatives) | (self._rows[slots, 0] != ids))
        if len(missing):
            self._compute(slots[missing], ids[missing], alternatives)
        return [to_token(row, alternatives) for row in self._rows[np.ix_(slots, _columns(alternatives))].tolist()]

    def _compute(self, slots: NDArray[np.int64], ids: NDArray[np.int64], alternatives: int) -> None:
        assert self._hidden is not None
        pairs = to_device(torch.from_numpy(np.stack([slots, ids])), self._hidden.device)
        rows = [
            describe(self._logits(self._hidden[places]).log_softmax(dim=-1), following, alternatives)
            for places, following in pairs.split(LOGIT_ROWS, dim=1)
        ]
        self._rows[np.ix_(slots, _columns(alternatives))] = torch.cat(rows).cpu().numpy()  # one wait for the device
        self._alternatives[slots] = alternatives


def _slots(blocks: list[int], positions: range) -> list[int]:
    return [blocks[position // BLOCK_SIZE] * BLOCK_SIZE + position % BLOCK_SIZE for position in positions]


def _columns(alternatives: int) -> NDArray[np.int64]:
    values = 2 + MAX_ALTERNATIVES
    return np.array([*range(2 + alternatives), *range(values, values + alternatives)])
