"""Allocation of the paged KV cache's blocks, and the prefix cache over them."""

from array import array
from collections import Counter, OrderedDict
from collections.abc import Iterable
from hashlib import blake2b

from ...comm.frames import BLOCK_SIZE

UNSCORED = -1  # the `score_depth` of a block with no prompt logprobs


def num_blocks_for(num_tokens: int) -> int:
    return -(-num_tokens // BLOCK_SIZE)


def hash_block(parent_hash: bytes, tokens: list[int]) -> bytes:
    """Identifies a full block by its tokens and, through the previous block's hash, by its whole prefix."""
    return blake2b(parent_hash + array("q", tokens).tobytes(), digest_size=16).digest()


class BlockPool:
    """Counts references to blocks. An unreferenced block stays in the prefix cache until it is allocated again."""

    def __init__(self, num_blocks: int) -> None:
        self.num_blocks = num_blocks
        self._ref_counts: list[int] = []  # grows as blocks are first used, since a GPU may have millions
        self._empty: list[int] = []  # a stack, so that a light load reuses the same memory pages
        self._evictable: OrderedDict[int, None] = OrderedDict()  # cached but unreferenced, least recently used first
        self._block_of: dict[bytes, int] = {}
        self._hash_of: dict[int, bytes] = {}
        self._score_depths: list[int] = []  # of the prompt logprobs that the last stage keeps for each

    @property
    def num_empty(self) -> int:
        return len(self._empty) + self.num_blocks - len(self._ref_counts)

    @property
    def num_free(self) -> int:
        return self.num_empty + len(self._evictable)

    def allocate(self) -> int:
        """A block to write into. The caller has checked `num_free`."""
        if self._empty:
            block = self._empty.pop()
        elif (block := len(self._ref_counts)) < self.num_blocks:
            self._ref_counts.append(0)
            self._score_depths.append(UNSCORED)
        else:
            block, _ = self._evictable.popitem(last=False)
            del self._block_of[self._hash_of.pop(block)]
        self._ref_counts[block] = 1
        return block

    def cache(self, block: int, block_hash: bytes, score_depth: int = UNSCORED) -> None:
        """Adds a full block to the prefix cache. It replaces a copy that has fewer prompt logprobs.

        It also replaces an equal one that is unreferenced, or a prefix that is computed again would evict itself.
        """
        is_idle = self._block_of.get(block_hash) in self._evictable
        if self.is_cached(block_hash, score_depth + is_idle):
            return
        self.evict(block_hash)
        self._block_of[block_hash], self._hash_of[block] = block, block_hash
        self._score_depths[block] = score_depth

    def evict(self, block_hash: bytes) -> None:
        """Takes a block out of the prefix cache, if it is there. Its references stay good."""
        if (block := self._block_of.pop(block_hash, None)) is not None:
            del self._hash_of[block]
            if block in self._evictable:
                del self._evictable[block]
                self._empty.append(block)

    def is_cached(self, block_hash: bytes, score_depth: int = UNSCORED) -> bool:
        return block_hash in self._block_of and self._score_depths[self._block_of[block_hash]] >= score_depth

    def reuse(self, block_hash: bytes) -> int:
        """A prefix cache hit: the block, with one more reference."""
        block = self._block_of[block_hash]
        self._ref_counts[block] += 1
        self._evictable.pop(block, None)
        return block

    def num_freed_by(self, blocks: Iterable[int]) -> int:
        """How many blocks would become free if these references were released."""
        return sum(self._ref_counts[block] == count for block, count in Counter(blocks).items())

    def release(self, blocks: list[int], evict_first: bool = False) -> None:
        # Last block first: the end of a prefix is useless without its start, so it should be evicted sooner.
        for block in reversed(blocks):
            self._ref_counts[block] -= 1
            if self._ref_counts[block] == 0 and block in self._hash_of:
                self._evictable[block] = None
                self._evictable.move_to_end(block, last=not evict_first)
            elif self._ref_counts[block] == 0:
                self._empty.append(block)
