"""Logprobs of prompt tokens, kept beside the KV cache so that a prefix cache hit need not score them again."""

from collections.abc import Callable, Sequence

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from ...comm.frames import BLOCK_SIZE, Span
from ...comm.messages import MAX_ALTERNATIVES, RANKED, SamplingParams
from ..backends.base import HostCopy
from ..backends.ops import indices, to_device
from .sampler import Sampler

MAX_LOGIT_ROWS = 64  # of prompts' last rows, whose logits are kept to sample from

ToHost = Callable[[Tensor], HostCopy]


class PromptLogprobs:
    """For each slot of the KV cache: the last layer's output, and the logprobs that it gave the next position."""

    def __init__(
        self, lm_head: Callable[[Tensor], Tensor], num_blocks: int, sampler: Sampler, to_host: ToHost | None = None
    ) -> None:
        self._lm_head, self._sampler, self._to_host = lm_head, sampler, to_host
        self._pending: list[Callable[[], None]] = []  # writes and reads of `_packed`, in order
        self._hidden: Tensor | None = None
        self._last_logits: dict[int, Tensor] = {}  # by slot, of the prompts that this step has finished scoring
        self._packed = np.zeros((num_blocks * BLOCK_SIZE, 3 + 2 * MAX_ALTERNATIVES), dtype=np.float32)
        # Each slot's score depth plus one, so 0 while it is unscored: zeros take no memory until they are used.
        self._levels = np.zeros(len(self._packed), dtype=np.int8)

    def store_hidden(self, spans: Sequence[Span], hidden: Tensor) -> None:
        if self._hidden is None:
            self._hidden = hidden.new_empty(len(self._packed), hidden.shape[1])
        slots = step_slots(spans)
        self._hidden.index_copy_(0, to_device(torch.from_numpy(slots), hidden.device), hidden)
        self._levels[slots] = 0
        self._last_logits = {}

    def hidden_states(self, slots: list[int]) -> Tensor:
        assert self._hidden is not None
        return self._hidden.index_select(0, indices(slots, self._hidden.device))

    def score_ahead(self, prompts: Sequence[tuple[list[int], Sequence[int], range, SamplingParams]]) -> None:
        """Given what `score` will be for each of a step's prompts, scores them all in the same passes."""
        if len(prompts) < 2 or self._sampler.max_rows <= MAX_LOGIT_ROWS:  # with small slices, little would be shared
            return
        wanted = []
        for block_table, tokens, positions, sampling in prompts:
            slots, ids = _slots_and_ids(block_table, tokens, positions)
            if len(missing := self._missing(slots, ids, sampling.score_depth)):
                wanted.append((slots[missing], ids[missing], sampling.score_depth))
        if wanted:
            all_slots, all_ids, depths = zip(*wanted, strict=True)
            slots, first = np.unique(np.concatenate(all_slots), return_index=True)
            self._compute(slots, np.concatenate(all_ids)[first], max(depths), [])

    def score(
        self,
        block_table: list[int],
        tokens: Sequence[int],
        positions: range,
        sampling: SamplingParams,
        will_sample: bool,
    ) -> NDArray[np.float32]:
        """For each of `tokens` at `positions`, from the slot before it: a row of `pack_logprobs`, then any rank.

        The rows are filled in by `collect`, which must come before the next step's `store_hidden`.
        """
        slots, ids = _slots_and_ids(block_table, tokens, positions)
        if len(missing := self._missing(slots, ids, sampling.score_depth)):
            # The prompt's last slot is about to be sampled from, and alone it would cost another pass of the LM head.
            last = [_slot(block_table, len(tokens) - 1)] if will_sample else []
            self._compute(slots[missing], ids[missing], sampling.score_depth, last)
        columns = _columns(sampling.logprobs)
        rows = np.empty((len(slots), len(columns)), dtype=np.float32)

        def read() -> None:
            rows[:] = self._packed[np.ix_(slots, columns)]
            rows[:, 0] = ids  # a later prompt of the step may have claimed a shared slot
            rows[:, -1] *= sampling.rank_prompt  # or it would depend on which job had scored them first

        self._pending.append(read)
        return rows

    def collect(self) -> None:
        """Waits for what has been scored."""
        pending, self._pending = self._pending, []
        for access in pending:
            access()

    def take_logits(self, block_table: list[int], position: int) -> Tensor | None:
        return self._last_logits.pop(_slot(block_table, position), None) if self._last_logits else None

    def _missing(self, slots: NDArray[np.intp], ids: NDArray[np.intp], depth: int) -> NDArray[np.intp]:
        # A shared block's last slot can be followed by a different token in each sequence.
        return np.flatnonzero((self._levels[slots] <= depth) | (self._packed[slots, 0] != ids))

    def _compute(self, slots: NDArray[np.intp], ids: NDArray[np.intp], depth: int, last: list[int]) -> None:
        assert self._hidden is not None
        pairs = torch.from_numpy(np.array([[*slots, *last], [*ids, *(0 for _ in last)]]))
        packed = []
        for rows, next_ids in to_device(pairs, self._hidden.device).split(self._sampler.max_rows, dim=1):
            logits = self._lm_head(self._hidden[rows])
            num_alternatives = min(depth, MAX_ALTERNATIVES, logits.shape[1])
            packed.append(self._sampler.score(logits, next_ids, num_alternatives, depth == RANKED))
        if last and len(self._last_logits) < MAX_LOGIT_ROWS:
            self._last_logits[last[0]] = logits[-1].clone()
        scores = torch.cat(packed)[: len(slots)]
        fetch = self._to_host(scores).wait if self._to_host else scores.cpu
        self._packed[slots, 0], self._levels[slots] = ids, depth + 1  # now, so that they are not scored again

        def write() -> None:
            on_host = fetch().numpy()
            self._packed[slots, -1] = 0  # no rank
            self._packed[np.ix_(slots, _columns(num_alternatives)[: on_host.shape[1]])] = on_host

        self._pending.append(write)


def step_slots(spans: Sequence[Span]) -> NDArray[np.int64]:
    """Of each of a step's rows."""
    slots = [
        span.block_table[position // BLOCK_SIZE] * BLOCK_SIZE + position % BLOCK_SIZE
        for span in spans
        for position in range(span.start, span.end)
    ]
    return np.array(slots, dtype=np.int64)


def _slot(block_table: list[int], position: int) -> int:
    return block_table[position // BLOCK_SIZE] * BLOCK_SIZE + position % BLOCK_SIZE


def _slots_and_ids(
    block_table: list[int], tokens: Sequence[int], positions: range
) -> tuple[NDArray[np.intp], NDArray[np.intp]]:
    """The slot before each position, and the token at it."""
    before = np.arange(positions.start - 1, positions.stop - 1)  # with a cached prefix, far more than a step's rows
    slots = np.array(block_table)[before // BLOCK_SIZE] * BLOCK_SIZE + before % BLOCK_SIZE
    return slots, np.array(tokens[positions.start : positions.stop])


def _columns(num_alternatives: int) -> NDArray[np.int64]:
    values = 2 + MAX_ALTERNATIVES
    return np.array([*range(2 + num_alternatives), *range(values, values + num_alternatives), -1])
