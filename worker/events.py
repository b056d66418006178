"""What the worker's threads tell its main thread, which alone holds its state."""

from dataclasses import dataclass

from ..comm.messages import Capacity, Instruction, Layers, Link, ModelCard, Profile, Stock, Welcome, WorkerState
from ..comm.vitals import Vitals


@dataclass(frozen=True)
class Measured:
    cards: dict[str, ModelCard]
    stocks: dict[str, Stock]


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


News = Instruction | Welcome | Measured | Holding | Probed | Progress | Failed | Relaxed | Drain | Vitals
Event = News | Exit
