"""One forming of a pipeline, as one worker takes part in it."""

import threading
from dataclasses import dataclass
from queue import SimpleQueue

import torch

from ..comm.frames import Frame
from ..comm.messages import Assignment, Lease
from ..comm.ring import Arrival, Endpoint, Ring, RingBroken, RingError


class EpochEnded(Exception):
    """Unwinds the engine thread from wherever it is."""


@dataclass(frozen=True)
class Jobs:
    leases: list[Lease]
    dropped: list[str]


class Epoch:
    """The engine thread receives from it. Any thread may put into it, or end it."""

    def __init__(self, assignment: Assignment, endpoint: Endpoint, device: torch.device) -> None:
        self.assignment = assignment
        self.ended = threading.Event()
        self._inbox: SimpleQueue[Arrival | RingBroken | Jobs | None] = SimpleQueue()
        self.ring = Ring(endpoint, assignment, device, self._inbox.put) if assignment.world_size > 1 else None

    def give(self, leases: list[Lease], dropped: list[str]) -> None:
        self._inbox.put(Jobs(leases, dropped))

    def send(self, frame: Frame, tensor: torch.Tensor | None = None) -> None:
        assert self.ring is not None
        self.ring.send(frame, tensor)

    def end(self) -> None:
        self.ended.set()
        self._inbox.put(None)
        if self.ring is not None:
            self.ring.close()

    def check(self) -> None:
        if self.ended.is_set():
            raise EpochEnded

    @property
    def has_mail(self) -> bool:
        return not self._inbox.empty()

    def receive(self) -> Arrival | Jobs:
        message = self._inbox.get()
        if message is None or self.ended.is_set():
            raise EpochEnded
        if isinstance(message, RingBroken):
            raise RingError(message.cause)
        return message
