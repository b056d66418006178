"""The thread that listens to a crew's helpers. At the first trouble it ends them all, which frees the engine."""

import signal
import threading
from contextlib import suppress
from multiprocessing.connection import Pipe, wait
from queue import Empty, SimpleQueue

from ..errors import ShardLost
from .group import Group
from .nursery import Helper
from .orders import Reply

_TICK_SECONDS = 0.5


class Watch:
    def __init__(self, helpers: list[Helper], group: Group) -> None:
        self.failure: Exception | None = None  # set before the group is aborted
        self._helpers = list(helpers)
        self._group = group
        self._replies: SimpleQueue[Reply | None] = SimpleQueue()
        self._dismissed, self._dismissal = Pipe(duplex=False)
        self._thread = threading.Thread(target=self._run, name="helpers", daemon=True)
        self._thread.start()

    @property
    def found_trouble(self) -> bool:
        return self.failure is not None and not isinstance(self.failure, _Dismissed)

    def check(self) -> None:
        if self.failure is not None:
            # A copy, because the traceback of a kept error would keep the stage's weights.
            raise type(self.failure)(*self.failure.args)

    def reply(self, seconds: float) -> Reply | None:
        self.check()
        with suppress(Empty):
            return self._replies.get(timeout=seconds)
        return None

    def dismiss(self) -> None:
        """Has the helpers ended. It does not wait, so a finalizer may call it."""
        self._dismissal.close()

    def join(self) -> None:
        self._thread.join()

    def _run(self) -> None:
        self.failure = self._listen()
        for helper in self._helpers:
            helper.nursery.end(helper.pid)
        self._group.abort()
        self._replies.put(None)

    def _listen(self) -> Exception:
        while True:
            ready = wait([self._dismissed, *(helper.line for helper in self._helpers)], _TICK_SECONDS)
            for rank, helper in enumerate(self._helpers, 1):
                if helper.line in ready and (failure := self._hear(rank, helper)):
                    return failure
            if self._dismissed in ready:
                return _Dismissed("The helpers of the stage have been ended.")
            # Counted and not read from a clock, which would run on while the whole worker is stopped.
            if not ready and (pending := self._group.wait):
                pending.seconds -= _TICK_SECONDS
                if pending.seconds < 0:
                    return ShardLost("A helper of the stage stopped answering.")

    def _hear(self, rank: int, helper: Helper) -> Exception | None:
        try:
            message: Reply | Exception = helper.line.recv()
        except (EOFError, OSError):
            self._helpers.remove(helper)
            code = helper.nursery.end(helper.pid) or 0
            ended = f"was killed by {signal.Signals(-code).name}" if code < 0 else "exited"
            return ShardLost(f"The helper with shard {rank} of the stage {ended}.")
        if isinstance(message, Exception):
            return message
        self._replies.put(message)
        return None


class _Dismissed(ShardLost):
    """The helpers did nothing wrong."""
