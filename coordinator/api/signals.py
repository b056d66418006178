"""Wakes the requests that wait for something to change."""

import asyncio
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial

from ..errors import ApiError, Problem
from .courier import ToLoop


class Listener:
    """Remembers a change from the moment it is made, so none is missed between a look and a wait."""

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
        self.to_loop = ToLoop(self.loop)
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
