"""Threads for the work that users' requests cause, apart by its size, so that small work never waits behind large."""

import asyncio
import time
from collections.abc import AsyncIterator, Awaitable, Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import AbstractAsyncContextManager, asynccontextmanager, nullcontext
from typing import TypeVar, TypeVarTuple

T = TypeVar("T")
Arguments = TypeVarTuple("Arguments")

SMALL_BYTES = 16 << 10
MEDIUM_BYTES = 256 << 10
_LONGEST_REST_SECONDS = 0.5


class Pools:
    """A size is the bytes of a request's body, or of a body that would take as long."""

    def __init__(self) -> None:
        self._threads = [
            ThreadPoolExecutor(2, "small"),
            ThreadPoolExecutor(1, "medium"),
            ThreadPoolExecutor(1, "large"),
        ]
        self._turns: list[AbstractAsyncContextManager[None]] = [nullcontext(), asyncio.Semaphore(4), asyncio.Lock()]
        self._streams = OneAtATime("streams")
        self.schemas = OneAtATime("schemas")  # a short one can take a second to compile
        self.parsing = asyncio.Lock()  # held while a slice of an upload is parsed

    def run(self, size: int, function: Callable[[*Arguments], T], *args: *Arguments) -> Awaitable[T]:
        return asyncio.get_running_loop().run_in_executor(self._threads[_class_of(size)], function, *args)

    def write_stream(self, function: Callable[[*Arguments], T], *args: *Arguments) -> Awaitable[T]:
        """Each slice is short, but many readers who catch up at once would queue them before a small request."""
        return self._streams.run(function, *args)

    def turn(self, size: int) -> AbstractAsyncContextManager[None]:
        """Hold this while a body is decoded, which bounds the memory of all that come at once.

        Never hold it while waiting for a caller, or while asking for another.
        """
        return self._turns[_class_of(size)]


class OneAtATime:
    """A thread whose callers wait on the event loop, which would stall if many of their results came at once."""

    def __init__(self, name: str) -> None:
        self._thread = ThreadPoolExecutor(1, name)
        self._turn = asyncio.Lock()

    async def run(self, function: Callable[[*Arguments], T], *args: *Arguments) -> T:
        async with self._turn:
            return await asyncio.get_running_loop().run_in_executor(self._thread, function, *args)


class Pacer:
    """Gives turns a quarter of the time at most. Others need the same thread several times for one request."""

    def __init__(self) -> None:
        self._turn = asyncio.Lock()
        self._next = 0.0

    @asynccontextmanager
    async def turn(self) -> AsyncIterator[None]:
        async with self._turn:
            await asyncio.sleep(self._next - time.monotonic())
            start = time.monotonic()
            yield
            end = time.monotonic()
            self._next = end + min(3 * (end - start), _LONGEST_REST_SECONDS)


def _class_of(size: int) -> int:
    return (size > SMALL_BYTES) + (size > MEDIUM_BYTES)
