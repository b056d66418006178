"""Wakes the requests that wait for something to change."""

import asyncio
from collections import deque
from collections.abc import Iterator
from contextlib import contextmanager, suppress

from ..errors import ApiError, Problem


class Listener:
    """Remembers a change from the moment it is made, so none is missed between a look and a wait."""

    def __init__(self, signals: "Signals") -> None:
        self.changed = asyncio.Event()
        self._signals = signals

    async def wait(self, deadline: float | None = None) -> bool:
        """Whether a change came before the deadline, which is in the event loop's time."""
        if not self._signals.closed:
            with suppress(TimeoutError):
                async with asyncio.timeout_at(deadline):
                    await self.changed.wait()
        if self._signals.closed:
            raise ApiError(Problem(503, "The coordinator is shutting down.", "shutting_down"))
        changed = self.changed.is_set()
        self.changed.clear()
        return changed


class Signals:
    def __init__(self) -> None:
        self.closed = False
        self._loop = asyncio.get_running_loop()
        self._listeners: dict[str, set[Listener]] = {}
        self._due: deque[str] = deque()
        self._rung = False

    def notify(self, topic: str) -> None:
        """From any thread."""
        if topic in self._listeners:
            self._due.append(topic)
            if not self._rung:  # waking the event loop is a system call, and one serves for many topics
                self._rung = True
                self._loop.call_soon_threadsafe(self._wake_due)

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

    def _wake_due(self) -> None:
        self._rung = False  # first, so that a topic which comes too late for this round rings again
        while self._due:
            self._wake(self._due.popleft())

    def _wake(self, topic: str) -> None:
        for listener in self._listeners.get(topic, ()):
            listener.changed.set()


def after(seconds: float) -> float:
    """A deadline for `Listener.wait`."""
    return asyncio.get_running_loop().time() + seconds
