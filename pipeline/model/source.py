"""A file somewhere else that can be read by byte range, and how long to keep trying it."""

import time
from collections.abc import Callable, Generator
from typing import Protocol

from .errors import ModelError
from .header import ByteRange

PAUSES = (1.0, 2.0, 4.0, 8.0, 15.0, 30.0)  # seconds, after each attempt in a row that brought nothing
TICK = 0.1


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


class Retries:
    """Counts the failures in a row."""

    def __init__(self, what: str) -> None:
        self._what = what
        self._failures = 0

    def wait(self, error: Interrupted, tick: Callable[[], None] = lambda: None) -> None:
        """Returns when it is time for another attempt."""
        if self._failures == len(PAUSES):
            raise ModelError(
                f"{self._what} is not in the cache, and {self._failures + 1} attempts to download it failed "
                f"({error}). Check the connection. What has arrived is kept, and the next start goes on from there."
            ) from error
        deadline = time.monotonic() + PAUSES[self._failures]
        self._failures += 1
        tick()
        while (left := deadline - time.monotonic()) > 0:
            time.sleep(min(left, TICK))
            tick()
