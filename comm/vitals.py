"""How a worker is doing, for status and metrics. No decision depends on it."""

from msgspec import Struct


class Counts(Struct, frozen=True, array_like=True):
    """What a worker has counted as rank 0, over all its epochs. As totals, they survive a lost or repeated poll."""

    prompt_tokens: int = 0  # looked up in the prefix cache
    cached_tokens: int = 0  # found there
    drafts_made: int = 0
    drafts_accepted: int = 0


class Load(Struct, frozen=True, array_like=True):
    """Of a stage that is serving."""

    epoch: int
    busy: float  # the share of the last few seconds in which it was not waiting for work
    worked: float  # seconds, in this epoch
    kv_use: float | None  # the share of blocks that running sequences hold, which only rank 0 knows


class Vitals(Struct, frozen=True, kw_only=True):
    memory_used: int  # bytes, on its device
    memory_limit: int
    counts: dict[str, Counts] = {}  # by model
    load: Load | None = None
