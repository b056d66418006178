"""Hands calls to another thread."""

from collections import deque
from collections.abc import Callable


class Courier:
    """Waking a thread costs more than most calls do, so one waking serves all that have come by then, in order."""

    def __init__(self, schedule: Callable[[Callable[[], None]], object]) -> None:
        self._schedule = schedule
        self._calls: deque[Callable[[], None]] = deque()
        self._scheduled = False

    def send(self, call: Callable[[], None]) -> None:
        """From any thread. The call must not raise."""
        self._calls.append(call)
        if not self._scheduled:
            self._scheduled = True
            self._schedule(self._deliver)

    def _deliver(self) -> None:
        self._scheduled = False  # first, so that a call which comes too late for this round schedules another
        while self._calls:
            self._calls.popleft()()
