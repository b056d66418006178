"""Rank 0's account of a pipeline's caches: blocks for full attention, blocks for windows, and slots of state."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass

from ...comm.cache_size import CacheShape
from ...comm.frames import BLOCK_SIZE, RingLimits
from .block_pool import BlockPool, num_blocks_for
from .states import StatePool
from .windows import WindowPool

_WINDOW_MARGIN = 3  # blocks beyond a window and a chunk, since neither need start with a block


@dataclass(frozen=True)
class Limits:
    num_blocks: int  # in the smallest KV cache of the pipeline
    max_num_sequences: int  # the batch size: how many decode in one round trip, over all micro-batches
    chunk_size: int  # prefill tokens in one step
    num_stages: int
    window: int = 0  # the widest, if any layer has one
    num_window_blocks: int = 0
    num_states: int = 0

    @classmethod
    def of(cls, ring: RingLimits, shape: CacheShape, num_stages: int) -> "Limits":
        size = shape.size(ring.num_blocks * BLOCK_SIZE)
        batch_size = min(ring.max_num_sequences, _max_running(size.num_states) or ring.max_num_sequences)
        chunk_size, num_window_blocks = ring.chunk_size, size.num_window_tokens // BLOCK_SIZE
        if num_window_blocks < ring.num_blocks:
            room = num_window_blocks - num_blocks_for(shape.window) - _WINDOW_MARGIN
            chunk_size = min(chunk_size, room * BLOCK_SIZE)
        return cls(
            ring.num_blocks, batch_size, chunk_size, num_stages, shape.window, num_window_blocks, size.num_states
        )

    @property
    def max_running(self) -> int | None:
        """Each running sequence has a state, even one that waits for its turn to decode."""
        return _max_running(self.num_states) or None

    @property
    def max_window_blocks(self) -> int:
        """That one sequence needs at once."""
        return num_blocks_for(self.window) + num_blocks_for(self.chunk_size) + _WINDOW_MARGIN


def _max_running(num_states: int) -> int:
    """A quarter of the slots are left for snapshots."""
    return num_states - num_states // 4


class CacheManager:
    def __init__(self, limits: Limits) -> None:
        # How many unread prompts start with each prefix. Where that number drops, prompts fork.
        self.wanted: Counter[bytes] = Counter()
        self.blocks = BlockPool(limits.num_blocks)
        self.windows = WindowPool(limits.num_window_blocks, limits.window) if limits.window else None
        self.states = StatePool(limits.num_states, self.wanted) if limits.num_states else None

    @property
    def resumes_anywhere(self) -> bool:
        """Whether a prefix in the cache is all that a sequence needs to go on from its end."""
        return self.windows is None and self.states is None

    @property
    def num_free(self) -> int:
        """By how many blocks the sequences can grow."""
        return min(self.blocks.num_free, self.windows.num_free) if self.windows else self.blocks.num_free

    @property
    def usage(self) -> float:
        """The share of the fullest cache that running sequences hold. Any thread may ask."""
        return max(
            0.0, *(1 - pool.num_free / pool.num_blocks for pool in (self.blocks, self.windows, self.states) if pool)
        )

    @property
    def can_draft(self) -> bool:
        return self.states is None or self.states.can_draft

    def want(self, block_hashes: Sequence[bytes]) -> None:
        self.wanted.update(block_hashes)

    def unwant(self, block_hashes: Sequence[bytes]) -> None:
        for block_hash in block_hashes:
            if (count := self.wanted.pop(block_hash)) > 1:
                self.wanted[block_hash] = count - 1
