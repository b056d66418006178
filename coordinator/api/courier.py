"""Hands calls between the event loop and the core's thread."""

import asyncio
from collections import deque
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import suppress

_YIELD_SECONDS = 0.004


class ToLoop:
    """Waking a thread costs more than most calls do, so one waking serves all that have come by then, in order."""

    def __init__(self, loop: asyncio.AbstractEventLoop) -> None:
        self._loop = loop
        self._calls: deque[Callable[[], None]] = deque()
        self._scheduled = False

    def send(self, call: Callable[[], None]) -> None:
        """From any thread. The call must not raise."""
        self._calls.append(call)
        if not self._scheduled:
            self._scheduled = True
            self._loop.call_soon_threadsafe(self._deliver)

    def _deliver(self) -> None:
        self._scheduled = False  # first, so that a call which comes too late for this round schedules another
        _make(self._calls)


class ToThread:
    """Sends the calls of one turn of the loop together, and stands back for a moment while they run.

    A database driver lets go of the GIL dozens of times in a query. Beside a busy loop it would wait for it each time.
    """

    def __init__(self, loop: asyncio.AbstractEventLoop, thread: ThreadPoolExecutor) -> None:
        self._loop = loop
        self._thread = thread
        self._calls: deque[Callable[[], None]] = deque()
        self._last: Future[None] | None = None

    @property
    def idle(self) -> bool:
        """Only the loop gives the thread work, so it stays idle until the loop next waits."""
        return not self._calls and (self._last is None or self._last.done())

    def send(self, call: Callable[[], None]) -> None:
        """From the loop. The call must not raise."""
        if not self._calls:
            self._loop.call_soon(self._deliver)
        self._calls.append(call)

    def _deliver(self) -> None:
        calls, self._calls = self._calls, deque()
        with suppress(TimeoutError, RuntimeError):  # the second, once the thread has been shut down
            self._last = self._thread.submit(_make, calls)
            self._last.result(_YIELD_SECONDS)


def _make(calls: deque[Callable[[], None]]) -> None:
    while calls:
        calls.popleft()()
