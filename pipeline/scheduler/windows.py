"""The blocks of layers with a sliding window. A sequence holds only those that its next tokens can see."""

from collections.abc import Callable, Collection

from ...comm.frames import BLOCK_SIZE
from .block_pool import BlockPool, num_blocks_for


class WindowPool(BlockPool):
    def __init__(self, num_blocks: int, window: int) -> None:
        super().__init__(num_blocks)
        self.window_blocks = num_blocks_for(window - 1)  # that a block's first token sees before its own

    def visible_from(self, index: int) -> range:
        return range(max(0, index - self.window_blocks), index)

    def last_missing(self, index: int, hash_of: Callable[[int], bytes]) -> int | None:
        """Of the blocks that a sequence needs to go on from the start of this one."""
        return next((each for each in reversed(self.visible_from(index)) if not self.is_cached(hash_of(each))), None)


class WindowTable:
    """One running sequence's. It ends where the sequence's block table does."""

    def __init__(self, pool: WindowPool) -> None:
        self.blocks: list[int] = []
        self._first = 0  # the index, in the block table, that goes with `blocks[0]`
        self._pool = pool

    def up_to(self, num_blocks: int) -> list[int]:
        return self.blocks[: num_blocks - self._first]

    def resume(self, index: int, hash_of: Callable[[int], bytes]) -> None:
        visible = self._pool.visible_from(index)
        cached = [self._pool.reuse(hash_of(each)) for each in visible]
        self._pool.release(self.blocks)
        self.blocks, self._first = cached, visible.start

    def resize(self, num_blocks: int) -> None:
        count = num_blocks - self._first
        self._pool.release(self.blocks[count:])
        self.blocks[count:] = [self._pool.allocate() for _ in range(count - len(self.blocks))]

    def cache(self, index: int, block_hash: bytes) -> None:
        self._pool.cache(self.blocks[index - self._first], block_hash)

    def slide(self, position: int, kept: Collection[int]) -> None:
        """Releases what no token from `position`'s block on can see.

        Those blocks are the first to be evicted, or one long prompt would push every other's window out of the prefix
        cache. But not those that are visible from the start of a block in `kept`.
        """
        while self._first < self._pool.visible_from(position // BLOCK_SIZE).start:
            is_useful = any(self._first in self._pool.visible_from(index) for index in kept)
            self._pool.release([self.blocks.pop(0)], evict_first=not is_useful)
            self._first += 1

    def release(self) -> None:
        self._pool.release(self.blocks)
