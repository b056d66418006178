"""A file somewhere else that can be read by byte range, and how long to keep trying it."""

from collections.abc import Callable, Generator
from contextvars import ContextVar
from time import sleep
from typing import Protocol

from loguru import logger

from ..errors import ModelError
from .header import ByteRange

PAUSES = (1.0, 2.0, 4.0, 8.0, 15.0, 30.0)  # seconds, after each attempt in a row that brought nothing
TICK = 0.1
_RATE_LIMIT_SECONDS = 3600  # waited in a row. The Hub counts requests over five minutes

# Called while this thread waits for a server on purpose, so that a watchdog can tell that from a hang.
heartbeat: ContextVar[Callable[[], None]] = ContextVar("heartbeat", default=lambda: None)


class Source(Protocol):
    """Its content never changes."""

    @property
    def name(self) -> str:
        """For messages."""

    @property
    def size(self) -> int: ...

    def read(self, wanted: ByteRange) -> Generator[bytes, None, None]:
        """Those bytes in order, or their start. Raises `Interrupted`, or `ModelError` if no retry could help."""


class Interrupted(Exception):
    """The reason that a transfer failed, when it may work the next time."""


class RateLimited(Interrupted):
    """The server works, and tells us to come back later."""

    def __init__(self, reason: str, seconds: float) -> None:
        super().__init__(f"{reason}, which asks for a wait" + (f" of {seconds:.0f} s" if seconds else ""))
        self.seconds = seconds  # 0 if it does not say when


class Retries:
    """Counts the failures in a row."""

    def __init__(self, what: str) -> None:
        self._what = what
        self._failures = 0
        self._rate_limits = 0
        self._waited = 0.0  # for rate limits

    def wait(self, error: Interrupted, tick: Callable[[], None] = lambda: None) -> None:
        """Returns when it is time for another attempt."""
        seconds = self._after_rate_limit(error) if isinstance(error, RateLimited) else self._after_failure(error)
        logger.warning("Cannot download {} ({}). Trying again in {:.0f} s", self._what, error, seconds)
        while True:
            heartbeat.get()()
            tick()
            if seconds <= 0:
                return
            sleep(TICK)
            seconds -= TICK

    def _after_failure(self, error: Interrupted) -> float:
        if self._failures == len(PAUSES):
            raise ModelError(
                f"{self._what} is not in the cache, and {self._failures + 1} attempts to download it failed "
                f"({error}). Check the connection. What has arrived is kept, and the next start goes on from there."
            ) from error
        self._failures += 1
        return PAUSES[self._failures - 1]

    def _after_rate_limit(self, error: RateLimited) -> float:
        seconds = max(error.seconds, PAUSES[min(self._rate_limits, len(PAUSES) - 1)], TICK)
        self._rate_limits += 1
        self._waited += seconds
        if self._waited > _RATE_LIMIT_SECONDS:
            raise ModelError(
                f"{self._what} is not in the cache, and its download is held up for over an hour ({error}). "
                "Set HF_TOKEN, which raises the Hub's rate limit, or start again later. What has arrived is kept."
            ) from error
        return seconds
