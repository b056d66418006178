"""Threads that work off a queue. Unlike the standard pool's, they do not hold up Python's exit after Ctrl-C."""

import threading
from collections.abc import Callable
from queue import SimpleQueue


class Crew:
    """Gains a thread with each task, up to `size`. `on_error` hears of whatever a task raises."""

    def __init__(self, size: int, on_error: Callable[[BaseException], None]) -> None:
        self._size = size
        self._on_error = on_error
        self._tasks: SimpleQueue[Callable[[], None] | None] = SimpleQueue()
        self._threads = 0
        self._closed = False

    def give(self, task: Callable[[], None]) -> None:
        """From one thread at a time."""
        self._tasks.put(task)
        if self._threads < self._size:
            self._threads += 1
            threading.Thread(target=self._work, name="towline-flow", daemon=True).start()

    def close(self) -> None:
        """Tasks that have not started never will."""
        self._closed = True
        self._tasks.put(None)

    def _work(self) -> None:
        while not self._closed and (task := self._tasks.get()) and not self._closed:
            try:
                task()
            except BaseException as error:
                self._on_error(error)
        self._tasks.put(None)  # wakes the next
