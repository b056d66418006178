"""How large each of a pipeline's three caches is, given its capacity in tokens.

Layers with full attention keep every token, those with a window keep the latest, and recurrent layers keep a state for
each sequence. One number fixes all three sizes, so the stages, rank 0 and placement agree on them.
"""

from bisect import bisect_right
from collections.abc import Iterable
from typing import NamedTuple

from msgspec import Struct

# The windows' cache has room for sequences of this mean length, or of so many windows if that is shorter.
_MEAN_LENGTH, _MEAN_WINDOWS = 8192, 8
_WINDOW_SLACK = 4096  # tokens beyond one window, for a prefill chunk and for short sequences
_WINDOW_UNIT = 256  # a whole number of blocks
_MIN_STATES, _MAX_STATES = 4, 2048
_MAX_TOKENS = 1 << 40


class CacheSize(NamedTuple):
    num_tokens: int
    num_window_tokens: int
    num_states: int


class CacheShape(Struct, frozen=True):
    """What a whole model has besides full attention."""

    window: int = 0  # its widest
    tokens_per_state: int = 0  # of capacity, for each slot of recurrent state. 0 if it has no recurrent layer

    @property
    def window_share(self) -> float:
        """Of a large cache's tokens."""
        return min(1, max(self.window / _MEAN_LENGTH, 1 / _MEAN_WINDOWS)) if self.window else 1

    def size(self, num_tokens: int) -> CacheSize:
        in_windows = (
            -(-max(int(num_tokens * self.window_share), self.window + _WINDOW_SLACK) // _WINDOW_UNIT) * _WINDOW_UNIT
        )
        num_states = min(_MIN_STATES + num_tokens // self.tokens_per_state, _MAX_STATES) if self.tokens_per_state else 0
        return CacheSize(num_tokens, min(num_tokens, in_windows), num_states)

    def tokens_within(self, memory: int, cost: "CacheCost") -> int:
        """The largest capacity whose caches fit."""
        return max(0, bisect_right(range(_MAX_TOKENS), memory, key=lambda tokens: cost.total(self.size(tokens))) - 1)


class CacheCost(Struct, frozen=True):
    """The bytes that some layers take in each cache."""

    per_token: int = 0
    per_window_token: int = 0
    per_state: int = 0

    @classmethod
    def sum(cls, costs: Iterable["CacheCost"]) -> "CacheCost":
        columns = zip(*((cost.per_token, cost.per_window_token, cost.per_state) for cost in costs), strict=True)
        return cls(*map(sum, columns))

    @property
    def per_kept_token(self) -> int:
        """Where windows keep every token, as full attention does."""
        return self.per_token + self.per_window_token

    def scaled(self, factor: float) -> "CacheCost":
        return CacheCost(
            int(self.per_token * factor), int(self.per_window_token * factor), int(self.per_state * factor)
        )

    def total(self, size: CacheSize) -> int:
        in_blocks = self.per_token * size.num_tokens + self.per_window_token * size.num_window_tokens
        return in_blocks + self.per_state * size.num_states
