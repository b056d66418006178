"""A batch's state. Plain data: no store, no sockets, no clock."""

from dataclasses import dataclass
from typing import Literal

from msgspec import Struct

from ..errors import Problem
from .lines import Cursor

MAX_REQUESTS = 50_000

Endpoint = Literal["/v1/completions", "/v1/chat/completions"]
Phase = Literal["counting", "feeding", "draining", "writing", "done"]
BatchStatus = Literal[
    "validating", "in_progress", "finalizing", "completed", "failed", "expired", "cancelling", "cancelled"
]


class Order(Struct, frozen=True, kw_only=True):
    """What the user asked for. It is stored, so a new field needs a default."""

    endpoint: Endpoint
    window: str
    created: float
    expires: float
    metadata: dict[str, str] | None
    output_seconds: int | None  # how long its output files are kept


class Stop(Struct, frozen=True):
    """Why and when a batch was cut short."""

    reason: Literal["cancelled", "expired"]
    time: float

    @property
    def problem(self) -> Problem:
        cause = "was cancelled" if self.reason == "cancelled" else "reached the end of its completion window"
        return Problem(400, f"The batch {cause} before this request had finished.", f"batch_{self.reason}")


class Output(Struct, frozen=True):
    """How much of a result file has been written."""

    file: str
    size: int = 0
    lines: int = 0


class Progress(Struct, frozen=True, kw_only=True):
    """Stored together with each slice of work, so that a restart does none twice. A new field needs a default."""

    phase: Phase = "counting"
    cursor: Cursor = Cursor()  # in the input file, which is read once to count and once to feed
    total: int = 0
    refused: int = 0  # requests that never became jobs
    skipped: int = 0  # those of `refused` that were read after the batch had stopped
    stopped: int | None = None  # lines of the error file that were cancelled or expired; None if never counted
    started: float | None = None
    finalizing: float | None = None
    ended: float | None = None
    problem: Problem | None = None  # with the file as a whole
    results: Output | None = None
    errors: Output | None = None
    copied: int = 0  # bytes of the next request's long reply that are already in the results
    input_tokens: int = 0
    output_tokens: int = 0

    @property
    def stoppable(self) -> bool:
        return self.phase not in ("writing", "done")


@dataclass(frozen=True)
class Batch:
    id: str
    input_file: str
    order: Order
    progress: Progress
    stop: Stop | None = None

    @property
    def status(self) -> BatchStatus:
        phase = self.progress.phase
        if phase == "done":
            return "failed" if self.progress.problem else self.stop.reason if self.stop else "completed"
        if self.stop is not None:
            return "cancelling" if self.stop.reason == "cancelled" else "finalizing"
        return "validating" if phase == "counting" else "finalizing" if phase == "writing" else "in_progress"


@dataclass(frozen=True)
class Entry:
    """One request of a batch: the job that it became, or why it became none."""

    line: int
    custom_id: str | None
    job: str | None = None
    problem: Problem | None = None


@dataclass(frozen=True)
class Outcome:
    """How a request ended. One with neither a result nor a problem was cancelled."""

    entry: Entry
    result: bytes | None
    problem: Problem | None
    prompt_tokens: int
    generated_tokens: int


@dataclass(frozen=True)
class Report:
    """More of both result files: the requests up to and including a line."""

    line: int
    results: bytes
    errors: bytes
    progress: Progress
