"""A coordinator and workers that one command has started: watched, and stopped together."""

import signal
import sys
import time
from collections.abc import Callable
from contextlib import suppress
from typing import Self, TypeVar

from ...comm.http import Unavailable
from ..console import CommandError
from ..display.plain import many_lines
from .children import Supervised, stop_all

_LOOK_SECONDS = 0.2
T = TypeVar("T")


class Supervisor:
    """A context manager that Ctrl-C, SIGTERM and SIGHUP end quietly. However it ends, all that it holds is stopped."""

    def __init__(self) -> None:
        self.coordinator: Supervised | None = None
        self.workers: list[Supervised] = []
        under_nohup = signal.getsignal(signal.SIGHUP) is signal.SIG_IGN
        self._stops = [signal.SIGINT, signal.SIGTERM, *([] if under_nohup else [signal.SIGHUP])]

    def __enter__(self) -> Self:
        for number in self._stops:
            signal.signal(number, signal.default_int_handler)
        return self

    def __exit__(self, kind: type[BaseException] | None, *_: object) -> bool:
        for number in self._stops:
            signal.signal(number, signal.SIG_IGN)
        stop_all(self.workers)  # first, so that they can take their leave
        stop_all([self.coordinator] if self.coordinator else [])
        return kind is KeyboardInterrupt

    def wait_until(self, condition: Callable[[], T | None]) -> T:
        """Returns the first true value of `condition`. The end of any process meanwhile is an error."""
        while True:
            for each in (self.coordinator, *self.workers):
                _require_running(each)
            with suppress(Unavailable):
                if value := condition():
                    return value
            time.sleep(_LOOK_SECONDS)

    def watch(self) -> None:
        """Until no worker is left. It goes on without a lost one, whose jobs move to the others or wait."""
        left = list(self.workers)
        while left:
            time.sleep(_LOOK_SECONDS)
            _require_running(self.coordinator)
            for worker in [worker for worker in left if worker.poll() is not None]:
                left.remove(worker)
                if worker.poll() and not left:
                    raise CommandError(worker.epitaph())
                if worker.poll():
                    print(f"{many_lines(worker.epitaph())}\n", end="", file=sys.stderr, flush=True)


def _require_running(command: Supervised | None) -> None:
    if command is not None and command.poll() is not None:
        raise CommandError(command.epitaph())
