"""Who uses which block of the KV cache, and which prefixes the blocks hold."""

from array import array
from collections import Counter, OrderedDict
from collections.abc import Iterable
from hashlib import blake2b

from ...comm.frames import BLOCK_SIZE

UNSCORED = -1


def num_blocks_for(tokens: int) -> int:
    return -(-tokens // BLOCK_SIZE)


def prefix_key(parent: bytes, tokens: list[int]) -> bytes:
    """Names a full block by its tokens and, through its parent's key, by all that came before."""
    return blake2b(parent + array("q", tokens).tobytes(), digest_size=16).digest()


class BlockPool:
    """Counts each block's users. A full block that nobody uses keeps its prefix until its room is needed."""

    def __init__(self, count: int) -> None:
        self.count = count
        self._users = [0] * count
        # A stack, so that a light load keeps reusing the same few pages of memory.
        self._blank = list(reversed(range(count)))
        self._idle: OrderedDict[int, None] = OrderedDict()  # least recently used first
        self._block_of: dict[bytes, int] = {}
        self._key_of: dict[int, bytes] = {}
        self._scored = [UNSCORED] * count  # alternatives that the last stage keeps for a published block's tokens

    @property
    def available(self) -> int:
        return len(self._blank) + len(self._idle)

    def take(self) -> int:
        """A block to write into. The caller has checked `available`."""
        if self._blank:
            block = self._blank.pop()
        else:
            block, _ = self._idle.popitem(last=False)
            del self._block_of[self._key_of.pop(block)]
        self._users[block] = 1
        return block

    def publish(self, block: int, key: bytes, scored: int = UNSCORED) -> None:
        """Offers a block, now full, to later sequences with the same prefix. It replaces one with poorer scores."""
        if self.holds(key, scored):
            return
        if (poorer := self._block_of.get(key)) is not None:
            del self._key_of[poorer]
            if poorer in self._idle:
                del self._idle[poorer]
                self._blank.append(poorer)
        self._block_of[key], self._key_of[block], self._scored[block] = block, key, scored

    def holds(self, key: bytes, scored: int = UNSCORED) -> bool:
        return key in self._block_of and self._scored[self._block_of[key]] >= scored

    def share(self, key: bytes) -> int:
        """The block that holds this prefix, with one more user."""
        block = self._block_of[key]
        self._users[block] += 1
        self._idle.pop(block, None)
        return block

    def freed_by(self, blocks: Iterable[int]) -> int:
        """How many blocks would become available if each of these lost a user."""
        return sum(self._users[block] == count for block, count in Counter(blocks).items())

    def release(self, blocks: list[int]) -> None:
        # Last block first: the end of a prefix is useless without its start, so it should be evicted sooner.
        for block in reversed(blocks):
            self._users[block] -= 1
            if self._users[block] > 0:
                continue
            if block in self._key_of:
                self._idle[block] = None
            else:
                self._blank.append(block)
