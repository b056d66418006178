"""What file formats and remote sources share: byte ranges, the `Source` interface, and the retry policy."""

from collections.abc import Callable, Generator
from contextvars import ContextVar
from dataclasses import dataclass, field
from time import sleep
from typing import Any, NamedTuple, Protocol

import torch
from loguru import logger

from ..errors import ModelUnavailable

PAUSES = (1.0, 2.0, 4.0, 8.0, 15.0, 30.0)  # seconds, after each attempt in a row that brought nothing
TICK_SECONDS = 0.1
_RATE_LIMIT_SECONDS = 3600  # of consecutive waits. The Hub counts requests over five minutes

# Called while this thread waits for a server on purpose, so that a watchdog can tell that from a hang.
heartbeat: ContextVar[Callable[[], None]] = ContextVar("heartbeat", default=lambda: None)


class ByteRange(NamedTuple):
    start: int
    end: int  # one past the last

    @property
    def size(self) -> int:
        return self.end - self.start


@dataclass(frozen=True, slots=True)
class StoredTensor:
    """What a weight file's header says of one tensor."""

    dtype: torch.dtype
    shape: tuple[int, ...]
    byte_range: ByteRange  # in the file
    block_type: str | None = None  # ggml's name for quantised blocks, which are read as rows of bytes

    @property
    def nbytes(self) -> int:
        return self.byte_range.size


@dataclass(frozen=True, slots=True)
class Header:
    tensors: dict[str, StoredTensor]
    metadata: dict[str, Any] = field(default_factory=dict)  # in GGUF, the config and the tokenizer


class Source(Protocol):
    """A remote file that can be read by byte range. Its content never changes."""

    name: str  # for messages
    size: int

    def read(self, wanted: ByteRange) -> Generator[bytes, None, None]:
        """Yields those bytes, or a prefix of them. Raises `TransientError`, or `ModelError` if no retry could help."""


class TransientError(Exception):
    """A transfer failed, and a retry may succeed."""


class RateLimited(TransientError):
    """The server works, and tells us to come back later."""

    def __init__(self, reason: str, seconds: float) -> None:
        super().__init__(f"{reason}, which asks for a wait" + (f" of {seconds:.0f} s" if seconds else ""))
        self.seconds = seconds  # 0 if it does not say when


class Backoff:
    """Waits longer after each consecutive failure, and raises `ModelUnavailable` after too many."""

    def __init__(self, what: str) -> None:
        self._what = what
        self._num_failures = 0
        self._num_rate_limits = 0
        self._waited = 0.0  # for rate limits

    def wait(self, error: TransientError, tick: Callable[[], None] = lambda: None) -> None:
        """Returns when it is time for another attempt."""
        seconds = self._after_rate_limit(error) if isinstance(error, RateLimited) else self._after_failure(error)
        logger.warning("Cannot download {} ({}). Trying again in {:.0f} s", self._what, error, seconds)
        while True:
            heartbeat.get()()
            tick()
            if seconds <= 0:
                return
            sleep(TICK_SECONDS)
            seconds -= TICK_SECONDS

    def _after_failure(self, error: TransientError) -> float:
        if self._num_failures == len(PAUSES):
            raise ModelUnavailable(
                f"{self._what} is not in the cache, and {self._num_failures + 1} attempts to download it failed "
                f"({error}). Check the connection. What has arrived is kept, and the next start goes on from there."
            ) from error
        self._num_failures += 1
        return PAUSES[self._num_failures - 1]

    def _after_rate_limit(self, error: RateLimited) -> float:
        seconds = max(error.seconds, PAUSES[min(self._num_rate_limits, len(PAUSES) - 1)], TICK_SECONDS)
        self._num_rate_limits += 1
        self._waited += seconds
        if self._waited > _RATE_LIMIT_SECONDS:
            raise ModelUnavailable(
                f"{self._what} is not in the cache, and its download is held up for over an hour ({error}). "
                "Set HF_TOKEN, which raises the Hub's rate limit, or start again later. What has arrived is kept."
            ) from error
        return seconds
