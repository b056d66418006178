"""A guess at which prompts a pipeline has in its prefix cache, from those that it was given."""

from collections import OrderedDict
from collections.abc import Sequence
from itertools import takewhile

_PIECE = 32  # tokens


def prefixes(ids: Sequence[int]) -> list[int]:
    """A hash of the prompt up to the end of each whole piece. A collision costs only a cache miss."""
    found = [0]
    for end in range(_PIECE, len(ids) + 1, _PIECE):
        found.append(hash((found[-1], *ids[end - _PIECE : end])))
    return found[1:]


class Affinity:
    def __init__(self, cache_tokens: int) -> None:
        self._most = cache_tokens // _PIECE
        self._known: OrderedDict[int, None] = OrderedDict()  # least recently used first

    def cached_tokens(self, prompt: Sequence[int]) -> int:
        """`prompt` is as `prefixes` gives it."""
        return _PIECE * len(list(takewhile(self._known.__contains__, prompt)))

    def remember(self, prompt: Sequence[int]) -> None:
        for prefix in reversed(prompt):  # so that a prompt is forgotten from its end
            self._known[prefix] = None
            self._known.move_to_end(prefix)
        while len(self._known) > self._most:
            self._known.popitem(last=False)
