"""What the worker's threads tell its main thread, which alone holds its state."""

from dataclasses import dataclass

from ..comm.messages import (
    Capacity,
    Instruction,
    JoinResponse,
    Layers,
    Link,
    ModelMetadata,
    ModelStatus,
    Profile,
    WorkerState,
    WorkerStats,
)


@dataclass(frozen=True)
class Measured:
    metadata_by_model: dict[str, ModelMetadata]
    model_statuses: dict[str, ModelStatus]


@dataclass(frozen=True)
class Holding:
    model: str
    layers: Layers | None
    offloaded: bool
    profile: Profile  # with less memory, once a stage has not fitted


@dataclass(frozen=True)
class Probed:
    links: list[Link]


@dataclass(frozen=True)
class Progress:
    epoch: int | None  # None while it loads ahead of a place
    state: WorkerState
    detail: str = ""
    capacity: Capacity | None = None


@dataclass(frozen=True)
class Failed:
    epoch: int
    cause: str
    own: bool  # rather than a neighbour's doing


@dataclass(frozen=True)
class Relaxed:
    """Steps may be of full size again."""

    model: str


@dataclass(frozen=True)
class Drain:
    pass


@dataclass(frozen=True)
class Exit:
    reason: str
    failed: bool
    restart: bool = False  # only a new process can be rid of the trouble


News = Instruction | JoinResponse | Measured | Holding | Probed | Progress | Failed | Relaxed | Drain | WorkerStats
Event = News | Exit
