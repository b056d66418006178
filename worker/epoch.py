"""This worker's part in one epoch: its assignment, its ring, and the engine thread's inbox."""

import threading
import time
from collections.abc import Callable
from dataclasses import dataclass
from queue import Empty, SimpleQueue
from typing import Literal

import torch

from ..comm.frames import Frame, Step, StepOutput
from ..comm.messages import Assignment, Lease
from ..comm.ring import Arrival, Endpoint, Ring, RingBroken, RingError
from ..comm.tunnel import RelayClient
from .watchdog import Watchdog


class EpochEnded(Exception):
    """Unwinds the engine thread from wherever it is."""


@dataclass(frozen=True)
class JobChanges:
    """Changes to rank 0's jobs."""

    leases: list[Lease]
    dropped: list[str]
    promoted: list[str]


@dataclass(frozen=True)
class Chore:
    """Short work that only the engine thread may do, and that it does between two steps."""

    run: Callable[[], None]


@dataclass(frozen=True)
class DeviceDone:
    """The device has finished the oldest step that was queued on it, or that step has failed."""

    error: Exception | None = None


Message = Arrival | JobChanges | DeviceDone
_Message = Message | RingBroken | None


class Epoch:
    """The engine thread receives through it, and one thread at a time sends. Any may add to its inbox, or end it."""

    def __init__(
        self,
        model: str,
        assignment: Assignment,
        endpoint: Endpoint,
        device: torch.device,
        watchdog: Watchdog,
        bits: Literal[8, 16] | None,
        relays: RelayClient,
    ) -> None:
        self.model = model
        self.assignment = assignment
        self.ended = threading.Event()
        self.num_on_device = 0  # steps whose `DeviceDone` the engine thread has yet to receive
        self._watchdog = watchdog
        self._inbox: SimpleQueue[_Message | Chore] = SimpleQueue()
        self._taken: list[_Message] = []  # from the inbox by `has_messages`, and not yet received
        alone = assignment.world_size == 1
        self.ring = None if alone else Ring(endpoint, assignment, device, self._inbox.put, bits=bits, relays=relays)
        self._num_sent = self._num_returned = 0  # steps, on rank 0. Two counts, since two threads may keep them
        self._last_progress = 0.0

    def add_jobs(self, jobs: JobChanges) -> None:
        self._inbox.put(jobs)

    def add_chore(self, chore: Chore) -> None:
        self._inbox.put(chore)

    def add_done(self, done: DeviceDone) -> None:
        self._inbox.put(done)

    def send(self, frame: Frame, tensor: torch.Tensor | None = None) -> None:
        assert self.ring is not None
        if self.assignment.rank == 0 and isinstance(frame, Step):
            self._last_progress = self._last_progress if self._has_steps_out else time.monotonic()
            self._num_sent += 1
        self.ring.send(frame, tensor)

    def end(self) -> bool:
        """False if NCCL's abort hangs, so that the process must be restarted."""
        self.ended.set()
        self._inbox.put(None)
        return self.ring is None or self.ring.close()

    def check(self) -> None:
        if self.ended.is_set():
            raise EpochEnded

    @property
    def has_messages(self) -> bool:
        if not self.num_on_device:
            self._watchdog.work()
        while not self._taken and not self._inbox.empty():
            self._take(None)
        return bool(self._taken)

    def receive(self) -> Message:
        """While steps are on the device, waiting counts as work, and only their ends as progress."""
        # Each stage's watchdog times its own work. This timeout catches a step that is stuck between two stages.
        seconds = 2 * self.assignment.world_size * self._watchdog.limit
        while not self._taken:
            if not self.num_on_device:
                self._watchdog.idle()
            try:
                self._take(max(0, self._last_progress + seconds - time.monotonic()) if self._has_steps_out else None)
            except Empty:
                raise RingError(f"No step has come back round the ring for {seconds:.0f} s.") from None
        message = self._taken.pop()
        if message is None or self.ended.is_set():
            raise EpochEnded
        if isinstance(message, RingBroken):
            raise RingError(message.cause)
        if isinstance(message, Arrival) and isinstance(message.frame, StepOutput):
            self._num_returned, self._last_progress = self._num_returned + 1, time.monotonic()
        if isinstance(message, DeviceDone):
            self.num_on_device -= 1
            if message.error:
                raise message.error
        return message

    @property
    def _has_steps_out(self) -> bool:
        return self._num_sent > self._num_returned

    def _take(self, timeout: float | None) -> None:
        message = self._inbox.get(timeout=timeout)
        if isinstance(message, Chore):
            self._watchdog.work(loading=True)
            message.run()
        else:
            self._taken.append(message)
        if not self.num_on_device or isinstance(message, Chore | DeviceDone):
            self._watchdog.work()
