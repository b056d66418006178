"""The bridge between the event loop and the core's thread, and the signals that wake waiting requests."""

import asyncio
from collections import deque
from collections.abc import Callable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import contextmanager, suppress
from functools import partial

from ..errors import ApiError, Problem

_YIELD_SECONDS = 0.004


class LoopBridge:
    """Batches calls onto the event loop, in order. Waking it costs more than most calls, so one wake-up serves many."""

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
        _run_all(self._calls)


class ThreadBridge:
    """Sends one loop iteration's calls to the thread together, and blocks the loop for a moment while they run.

    A database driver releases the GIL dozens of times in a query. Beside a busy loop it would wait for it each time.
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
            self._last = self._thread.submit(_run_all, calls)
            self._last.result(_YIELD_SECONDS)


def _run_all(calls: deque[Callable[[], None]]) -> None:
    while calls:
        calls.popleft()()


class Listener:
    """Remembers any change since it was created, so that none is missed between a check and a wait."""

    def __init__(self, signals: "Signals") -> None:
        self._signals = signals
        self._changed = False
        self._waiter: asyncio.Future[None] | None = None

    async def wait(self, deadline: float | None = None) -> bool:
        """Whether a change came before the deadline, which is in the event loop's time."""
        if not (self._changed or self._signals.closed):
            loop = self._signals.loop
            self._waiter = loop.create_future()  # this runs for every token, and an event with a timeout is slower
            timer = None if deadline is None else loop.call_at(deadline, self._release)
            try:
                await self._waiter
            finally:
                if timer is not None:
                    timer.cancel()
        if self._signals.closed:
            raise ApiError(Problem(503, "The coordinator is shutting down.", "shutting_down"))
        changed, self._changed = self._changed, False
        return changed

    def wake(self) -> None:
        self._changed = True
        self._release()

    def _release(self) -> None:
        if self._waiter is not None and not self._waiter.done():
            self._waiter.set_result(None)


class Signals:
    def __init__(self) -> None:
        self.closed = False
        self.loop = asyncio.get_running_loop()
        self.to_loop = LoopBridge(self.loop)
        self._listeners: dict[str, set[Listener]] = {}

    def notify(self, topic: str) -> None:
        """From any thread."""
        if topic in self._listeners:
            self.to_loop.send(partial(self._wake, topic))

    def close(self) -> None:
        self.closed = True
        for topic in self._listeners:
            self._wake(topic)

    @contextmanager
    def listen(self, *topics: str) -> Iterator[Listener]:
        listener = Listener(self)
        for topic in topics:
            self._listeners.setdefault(topic, set()).add(listener)
        try:
            yield listener
        finally:
            for topic in topics:
                self._listeners[topic].discard(listener)
                if not self._listeners[topic]:
                    del self._listeners[topic]

    def _wake(self, topic: str) -> None:
        for listener in self._listeners.get(topic, ()):
            listener.wake()


def after(seconds: float) -> float:
    """A deadline for `Listener.wait`."""
    return asyncio.get_running_loop().time() + seconds
