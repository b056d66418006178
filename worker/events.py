"""The events that the worker's threads send to its main thread, which alone holds its state."""

from dataclasses import dataclass

from ..comm import messages
from ..comm.messages import Capacity, Link, ModelMetadata, ModelStatus, WorkerState


@dataclass(frozen=True)
class Measured:
    """Every model has been profiled."""

    metadata_by_model: dict[str, ModelMetadata]
    model_statuses: dict[str, ModelStatus]


@dataclass(frozen=True)
class Holding:
    """A model's stage was loaded, offloaded or dropped."""

    model: str
    status: ModelStatus


@dataclass(frozen=True)
class Probed:
    links: list[Link]


@dataclass(frozen=True)
class Progress:
    epoch: int | None  # None while it preloads layers for a handover
    state: WorkerState
    detail: str = ""
    capacity: Capacity | None = None


@dataclass(frozen=True)
class Failed:
    epoch: int
    cause: str
    own: bool  # this worker's fault, and not a neighbour's


@dataclass(frozen=True)
class Relaxed:
    """The step size, which was halved after running out of memory, is back to its full value."""

    model: str


@dataclass(frozen=True)
class Drain:
    """SIGTERM: hand the work over, then exit."""


@dataclass(frozen=True)
class Exit:
    reason: str
    failed: bool
    restart: bool = False  # only a new process can recover


_Message = messages.Instruction | messages.JoinResponse | messages.WorkerStats
Event = _Message | Measured | Holding | Probed | Progress | Failed | Relaxed | Drain | Exit
