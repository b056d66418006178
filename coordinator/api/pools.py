"""Threads for the work that users' requests cause, apart by its size, so that small work never waits behind large."""

import asyncio
from collections.abc import Awaitable, Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import AbstractAsyncContextManager, nullcontext
from typing import TypeVar, TypeVarTuple

T = TypeVar("T")
Arguments = TypeVarTuple("Arguments")

SMALL_BYTES = 16 << 10
MEDIUM_BYTES = 256 << 10


class Pools:
    """A size is the bytes of a request's body, or of a body that would take as long."""

    def __init__(self) -> None:
        self._threads = [
            ThreadPoolExecutor(2, "small"),
            ThreadPoolExecutor(1, "medium"),
            ThreadPoolExecutor(1, "large"),
        ]
        self._turns: list[AbstractAsyncContextManager[None]] = [nullcontext(), asyncio.Semaphore(4), asyncio.Lock()]
        self._streams = ThreadPoolExecutor(1, "streams")
        self.parsing = asyncio.Lock()  # held while a slice of an upload is parsed

    def run(self, size: int, function: Callable[[*Arguments], T], *args: *Arguments) -> Awaitable[T]:
        return asyncio.get_running_loop().run_in_executor(self._threads[_class_of(size)], function, *args)

    def write_stream(self, function: Callable[[*Arguments], T], *args: *Arguments) -> Awaitable[T]:
        """Each slice is short, but many readers who catch up at once would queue them before a small request."""
        return asyncio.get_running_loop().run_in_executor(self._streams, function, *args)

    def turn(self, size: int) -> AbstractAsyncContextManager[None]:
        """Hold this while a body is decoded, which bounds the memory of all that come at once.

        Never hold it while waiting for a caller, or while asking for another.
        """
        return self._turns[_class_of(size)]


def _class_of(size: int) -> int:
    return (size > SMALL_BYTES) + (size > MEDIUM_BYTES)
