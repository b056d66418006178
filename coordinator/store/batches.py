"""Batches: their records, and their tables.

Each method of the store is one transaction. Only the core's thread writes; any thread may read.
"""

from collections.abc import Collection, Generator, Sequence
from dataclasses import dataclass
from typing import Any, Literal

from msgspec import Struct, msgpack
from msgspec.structs import replace
from sqlalchemy import Connection, Engine, Row, func, select

from ..access import OPERATORS
from ..errors import Problem, not_found
from ..protocol.job import Status
from .files import File, add_chunk, new_id, publish, reserve
from .jobs import Submission, insert_jobs, read_problem, write_problem
from .schema import batch_entries, batches, jobs, listed_for, owned_by

MAX_REQUESTS = 50_000

Endpoint = Literal["/v1/completions", "/v1/chat/completions"]
Phase = Literal["counting", "feeding", "draining", "writing", "done"]
BatchStatus = Literal[
    "validating", "in_progress", "finalizing", "completed", "failed", "expired", "cancelling", "cancelled"
]


class Cursor(Struct, frozen=True):
    """A position in the input file, after a line: in bytes, and that line's number."""

    offset: int = 0
    line: int = 0


class BatchOptions(Struct, frozen=True, kw_only=True):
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
    cached_tokens: int = 0
    reasoning_tokens: int = 0

    @property
    def stoppable(self) -> bool:
        return self.phase not in ("writing", "done")


@dataclass(frozen=True)
class Batch:
    id: str
    input_file: str
    options: BatchOptions
    progress: Progress
    stop: Stop | None = None
    owner: str = OPERATORS  # of its jobs and its result files too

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
class OutputChunk:
    """The next part of both result files: the requests up to and including `line`."""

    line: int
    results: bytes
    errors: bytes
    progress: Progress


class BatchStore:
    def __init__(self, engine: Engine) -> None:
        self._engine = engine

    def add(self, batch: Batch) -> None:
        row = batches.insert().values(id=batch.id, input_file=batch.input_file, active=True, owner=batch.owner)
        with self._engine.begin() as db:
            db.execute(row.values(ordered=msgpack.encode(batch.options), progress=msgpack.encode(batch.progress)))

    def stop(self, id: str, stop: Stop, owner: str | None = None) -> Batch:
        """A batch that was stopped before, or whose requests have all ended, stays as it is."""
        batch = self.find(id, owner)
        if batch.stop is None and batch.progress.stoppable:
            with self._engine.begin() as db:
                db.execute(batches.update().filter_by(id=id).values(stop=msgpack.encode(stop)))
        return self.find(id)

    def advance(self, id: str, progress: Progress) -> None:
        with self._engine.begin() as db:
            _advance(db, id, progress)

    def feed(self, id: str, entries: Sequence[Entry], submissions: Sequence[Submission], progress: Progress) -> None:
        with self._engine.begin() as db:
            if entries:
                db.execute(batch_entries.insert(), [_entry_row(id, entry) for entry in entries])
            if submissions:
                insert_jobs(db, submissions)
            _advance(db, id, progress)

    def begin_writing(self, batch: Batch, now: float) -> None:
        results, errors = Output(new_id("file-")), Output(new_id("file-"))
        progress = replace(batch.progress, phase="writing", finalizing=now, results=results, errors=errors)
        with self._engine.begin() as db:
            reserve(db, results.file, expires=None)
            reserve(db, errors.file, expires=None)
            _advance(db, batch.id, progress)

    def append(self, batch: Batch, chunk: OutputChunk) -> None:
        """Entries are deleted in the transaction that reports them, so each is reported once."""
        with self._engine.begin() as db:
            for output, data in zip(_outputs(batch), (chunk.results, chunk.errors), strict=True):
                if data:
                    add_chunk(db, output.file, output.size, data)
            db.execute(batch_entries.delete().filter_by(batch=batch.id).where(batch_entries.c.line <= chunk.line))
            _advance(db, batch.id, chunk.progress)

    def finish(self, batch: Batch, now: float) -> None:
        created, seconds = batch.progress.finalizing or now, batch.options.output_seconds
        with self._engine.begin() as db:
            for output, kind in zip(_outputs(batch), ("output", "error"), strict=True):
                expires = 0 if not output.lines else None if seconds is None else created + seconds
                name = f"{batch.id}_{kind}.jsonl"
                publish(db, File(output.file, name, "batch_output", output.size, created, expires, batch.owner))
            _advance(db, batch.id, replace(batch.progress, phase="done", ended=now))

    def find(self, id: str, owner: str | None = None) -> Batch:
        """With an `owner`, the batch of any other is not found."""
        with self._engine.connect() as db:
            row = db.execute(select(batches).filter_by(id=id).where(owned_by(batches, owner))).first()
        if row is None:
            raise not_found(f"There is no batch {id!r}.", "batch_not_found")
        return _batch(row)

    def page(self, after: str | None, limit: int, owner: str | None = None) -> list[Batch]:
        """Newest first."""
        query = listed_for(owner, select(batches), batches.c.id).limit(limit)
        if after is not None:
            query = query.where(batches.c.id < after)
        with self._engine.connect() as db:
            return [_batch(row) for row in db.execute(query)]

    def active(self) -> list[str]:
        with self._engine.connect() as db:
            return list(db.scalars(select(batches.c.id).filter_by(active=True).order_by(batches.c.id)))

    def count_jobs(self, id: str, statuses: Collection[Status]) -> dict[Status, int]:
        query = select(jobs.c.status, func.count()).where(jobs.c.batch == id, jobs.c.status.in_(statuses))
        with self._engine.connect() as db:
            return dict.fromkeys(statuses, 0) | {row[0]: row[1] for row in db.execute(query.group_by(jobs.c.status))}

    def first_lines(self, id: str, custom_ids: Collection[str]) -> dict[str, int]:
        custom_id = batch_entries.c.custom_id
        query = select(custom_id, func.min(batch_entries.c.line)).filter_by(batch=id).group_by(custom_id)
        with self._engine.connect() as db:
            rows = db.execute(query.where(custom_id.in_([text.encode() for text in custom_ids])))
            return {row[0].decode(): row[1] for row in rows}

    def outcomes(self, id: str, limit: int, *, only_failed: bool = False) -> Generator[Outcome]:
        """Of the requests yet to be reported, in the file's order. Fetched as they are taken: a result can be large."""
        of_job = (jobs.c.result, jobs.c.problem.label("failure"), jobs.c.prompt_tokens, jobs.c.generated_tokens)
        query = select(batch_entries, *of_job).outerjoin(jobs, jobs.c.id == batch_entries.c.job)
        query = query.where(batch_entries.c.batch == id).order_by(batch_entries.c.line).limit(limit)
        if only_failed:
            query = query.where(batch_entries.c.problem.is_not(None) | (jobs.c.status == "failed"))
        with self._engine.connect() as db, db.execution_options(yield_per=8).execute(query) as rows:
            for row in rows:
                custom_id = None if row.custom_id is None else row.custom_id.decode()
                entry = Entry(row.line, custom_id, row.job, read_problem(row.problem))
                problem = entry.problem or read_problem(row.failure)
                yield Outcome(entry, row.result, problem, row.prompt_tokens or 0, row.generated_tokens or 0)


def _advance(db: Connection, id: str, progress: Progress) -> None:
    row = batches.update().filter_by(id=id).values(active=progress.phase != "done", ended=progress.ended)
    db.execute(row.values(progress=msgpack.encode(progress)))


def _outputs(batch: Batch) -> tuple[Output, Output]:
    assert batch.progress.results is not None and batch.progress.errors is not None
    return batch.progress.results, batch.progress.errors


def _entry_row(batch: str, entry: Entry) -> dict[str, Any]:
    return {
        "batch": batch,
        "line": entry.line,
        "custom_id": None if entry.custom_id is None else entry.custom_id.encode(),
        "job": entry.job,
        "problem": write_problem(entry.problem),
    }


def _batch(row: Row[*tuple[Any, ...]]) -> Batch:
    options, progress = msgpack.decode(row.ordered, type=BatchOptions), msgpack.decode(row.progress, type=Progress)
    stop = None if row.stop is None else msgpack.decode(row.stop, type=Stop)
    return Batch(row.id, row.input_file, options, progress, stop, row.owner)
