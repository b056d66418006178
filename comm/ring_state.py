"""What a ring's threads share: how far it has formed, why it ended, and the one way out for what it delivers."""

import threading
import time
from collections.abc import Callable
from dataclasses import dataclass, field
from enum import Enum, auto

import torch

from .edge import Edge, RingError, summary
from .frames import Frame
from .tensor_channel import TensorChannel


@dataclass(frozen=True)
class Arrival:
    frame: Frame
    tensor: torch.Tensor | None
    at: float = field(default_factory=time.monotonic, compare=False)  # when all of it was in


@dataclass(frozen=True)
class RingBroken:
    """The last thing that a ring delivers."""

    cause: str


class Milestone(Enum):
    CALLED = auto()
    RECEIVING = auto()
    ANSWERED = auto()
    SENDING = auto()
    CONNECTED = auto()


class RingState:
    def __init__(self, deliver: Callable[[Arrival | RingBroken], None]) -> None:
        self.lock = threading.Condition()  # guards what follows, and every call of `deliver`
        self.reached: set[Milestone] = set()
        self.ending: str | None = None  # why nothing more is sent or delivered
        self._deliver = deliver
        self._threads: list[threading.Thread] = []

    def reach(self, milestone: Milestone) -> None:
        with self.lock:
            self.reached.add(milestone)
            self.lock.notify_all()

    def wait_for(self, milestone: Milestone, limit: float | None = None) -> bool:
        """False if the time runs out. Raises `RingError` if the ring ends."""
        with self.lock:
            self.lock.wait_for(lambda: milestone in self.reached or self.ending, limit)
            self.check()
            return milestone in self.reached

    def check(self) -> None:
        if self.ending is not None:
            raise RingError(self.ending)

    def deliver(self, arrival: Arrival) -> None:
        with self.lock:
            if self.ending is None:
                self._deliver(arrival)

    def fail(self, edge: Edge, what: str) -> None:
        with self.lock:
            cause = f"The {edge} failed: {what.rstrip('.')}."
            if self.end(cause) and Milestone.CONNECTED in self.reached:
                self._deliver(RingBroken(cause))

    def end(self, cause: str) -> bool:
        """False if it had ended already."""
        with self.lock:
            if self.ending is not None:
                return False
            self.ending = cause
            self.lock.notify_all()
            return True

    def start(self, name: str, edge: Edge, work: Callable[[], None], channel: TensorChannel | None = None) -> None:
        def run() -> None:
            try:
                work()
            except Exception as error:  # whatever it is, the ring must not go quiet without a word
                self.fail(edge, summary(error))
            if channel is not None:
                channel.abort()  # its group may have formed after `close`

        thread = threading.Thread(target=run, name=f"ring-{name}", daemon=True)
        thread.start()
        self._threads.append(thread)

    def join(self, seconds: float) -> None:
        deadline = time.monotonic() + seconds
        for thread in self._threads:
            if thread is not threading.current_thread():
                thread.join(max(deadline - time.monotonic(), 0))
