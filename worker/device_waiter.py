"""A thread that waits for the device in the engine thread's place, so that the engine can queue the next step."""

import threading
from collections.abc import Callable
from queue import SimpleQueue

from ..pipeline.backends.base import Mark, Platform
from .epoch import DeviceDone, Epoch


class DeviceWaiter:
    """For one epoch. Where the host itself computes there is nothing to wait for, and no thread."""

    def __init__(self, epoch: Epoch, platform: Platform) -> None:
        self._epoch, self._platform = epoch, platform
        self._queue: SimpleQueue[tuple[Mark, Callable[[], None]] | None] = SimpleQueue()
        self._thread: threading.Thread | None = None
        self._is_closed = False

    def after(self, mark: Mark, action: Callable[[], None] = lambda: None) -> None:
        """Acts once the device has passed the mark, in the order of these calls, and then tells the epoch's inbox."""
        if not self._platform.is_async:
            action()
            return
        if self._thread is None:
            self._thread = threading.Thread(target=self._run, name="device waiter", daemon=True)
            self._thread.start()
        self._epoch.num_on_device += 1
        self._queue.put((mark, action))

    def close(self) -> None:
        """Drops what is left. If the device hangs then so does this, and the watchdog restarts the worker."""
        self._is_closed = True
        self._queue.put(None)
        if self._thread is not None:
            self._thread.join()

    def _run(self) -> None:
        try:
            self._platform.use_side_stream()  # or a send would queue behind the next step
            while self._take():
                self._epoch.add_done(DeviceDone())
        except Exception as error:
            self._epoch.add_done(DeviceDone(error))

    def _take(self) -> bool:
        if (item := self._queue.get()) is None:
            return False
        mark, action = item
        mark.wait()
        if not self._is_closed:
            action()
        return not self._is_closed
