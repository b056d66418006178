"""The events that the worker's threads send to its main thread, which alone holds its state."""

import threading
from collections.abc import Callable
from dataclasses import dataclass

from loguru import logger

from ..comm import messages
from ..comm.http import TowlineError
from ..comm.messages import Capacity, Layers, Link, ModelMetadata, ModelStatus, WorkerState
from ..pipeline.errors import FilesChanged, ModelError, ModelUnavailable, is_out_of_memory, summary
from .opening import OpenedModel
from .options import WorkerError


@dataclass(frozen=True)
class Profiled:
    """Every model has been profiled."""

    metadata_by_model: dict[str, ModelMetadata]
    model_statuses: dict[str, ModelStatus]


@dataclass(frozen=True)
class StageChanged:
    """A model's stage was loaded, offloaded or dropped."""

    model: str
    status: ModelStatus


@dataclass(frozen=True)
class Refusal:
    """Why a requested model is not served."""

    cause: str
    may_pass: bool = False

    @classmethod
    def of(cls, error: BaseException) -> "Refusal":
        may_pass = isinstance(error, ModelUnavailable) or is_out_of_memory(error)
        if isinstance(error, FilesChanged):
            return cls(f"{error.problem} To serve the files as they are now, run `towline models add` with --replace.")
        if isinstance(error, ModelError | WorkerError):
            return cls(str(error), may_pass)
        logger.opt(exception=error).warning("A requested model failed")
        return cls(f"It failed with {summary(error)}.", may_pass)


@dataclass(frozen=True)
class Fetched:
    """From the process that opens or downloads a requested model: its result, or as text its progress."""

    model: str
    cancelled: threading.Event  # set once nobody waits for it
    result: OpenedModel | Layers | Refusal | str


@dataclass(frozen=True)
class Timed:
    """A requested model has had its profile run."""

    model: str
    opened: OpenedModel
    status: ModelStatus
    memory: int  # that the device has free for stages


@dataclass(frozen=True)
class ModelRefused:
    """A requested model that was open has failed."""

    model: str
    refusal: Refusal


@dataclass(frozen=True)
class Prepared:
    """Layers that were asked for ahead of an assignment are on the disk."""

    model: str
    layers: Layers


@dataclass(frozen=True)
class Probed:
    links: list[Link]


@dataclass(frozen=True)
class RelaysProbed:
    """The prober has other links, or has broken."""

    error: Exception | None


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
class StepSizeReset:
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
_ModelEvent = Profiled | StageChanged | Fetched | Timed | ModelRefused | Prepared
Event = _Message | _ModelEvent | Probed | RelaysProbed | Progress | Failed | StepSizeReset | Drain | Exit


def start_thread(name: str, work: Callable[[], None], emit: Callable[[Event], None]) -> None:
    """An exception in the thread becomes an `Exit` with its cause, so the worker is never left half alive."""

    def run() -> None:
        try:
            work()
        except (ModelError, WorkerError, TowlineError) as error:
            emit(Exit(str(error), failed=True))
        except Exception as error:
            logger.exception("The {} thread failed", name)
            emit(Exit(f"{type(error).__name__}: {error}", failed=True))

    threading.Thread(target=run, name=name, daemon=True).start()
