"""Thread pools for the work that requests cause, separated by size so that small work never waits behind large.

Within each, owners take turns.
"""

import asyncio
import time
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import AbstractAsyncContextManager, asynccontextmanager, nullcontext
from typing import TypeVar, TypeVarTuple

from .turns import FairSemaphore, FairThreads

T = TypeVar("T")
Arguments = TypeVarTuple("Arguments")

SMALL_BYTES = 16 << 10
MEDIUM_BYTES = 256 << 10
_MAX_PAUSE_SECONDS = 0.5


class Pools:
    """A size is the bytes of a request's body, or of a body that would take as long."""

    def __init__(self) -> None:
        self._threads = [FairThreads(*pool) for pool in ((2, "small"), (1, "medium"), (1, "large"))]
        self._limits: list[AbstractAsyncContextManager[None]] = [nullcontext(), FairSemaphore(4), FairSemaphore()]
        # A slice of a stream is quick to render, but many readers who catch up at once would delay a small request.
        self.streams = SerialThread("streams")
        self.schemas = SerialThread("schemas")  # even a short schema can take a second to compile
        self.parsing = FairSemaphore()  # held while a slice of an upload is parsed

    def run(self, size: int, function: Callable[[*Arguments], T], *args: *Arguments) -> Awaitable[T]:
        return self._threads[_class_of(size)].run(function, *args)

    def acquire(self, size: int) -> AbstractAsyncContextManager[None]:
        """Hold this while a body is decoded. It bounds the memory of all the bodies that arrive at once.

        Never hold it while waiting for a caller, or while acquiring another.
        """
        return self._limits[_class_of(size)]


class SerialThread:
    """A single thread whose callers queue on the event loop, which would stall if many results came at once."""

    def __init__(self, name: str) -> None:
        self._thread = FairThreads(1, name)
        self._lock = FairSemaphore()

    async def run(self, function: Callable[[*Arguments], T], *args: *Arguments) -> T:
        async with self._lock:
            return await self._thread.run(function, *args)


class Throttle:
    """Limits its holders to a quarter of the time, since other requests need the same thread several times each."""

    def __init__(self) -> None:
        self._lock = FairSemaphore()
        self._next = 0.0

    @asynccontextmanager
    async def acquire(self) -> AsyncIterator[None]:
        async with self._lock:
            await asyncio.sleep(self._next - time.monotonic())
            start = time.monotonic()
            yield
            end = time.monotonic()
            self._next = end + min(3 * (end - start), _MAX_PAUSE_SECONDS)


def _class_of(size: int) -> int:
    return (size > SMALL_BYTES) + (size > MEDIUM_BYTES)
