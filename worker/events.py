"""What the worker's threads tell its main thread, which alone holds its state."""

from dataclasses import dataclass

from ..comm.messages import Capacity, Instruction, ModelCard, WorkerState


@dataclass(frozen=True)
class CardRead:
    card: ModelCard


@dataclass(frozen=True)
class Progress:
    epoch: int
    state: WorkerState
    detail: str = ""
    capacity: Capacity | None = None


@dataclass(frozen=True)
class Exit:
    reason: str
    failed: bool


Event = Instruction | CardRead | Progress | Exit
