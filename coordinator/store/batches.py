"""Stored batches. Each method is one transaction. Only the core's thread writes; any thread may read."""

from collections.abc import Collection, Generator, Sequence
from typing import Any

from msgspec import msgpack
from msgspec.structs import replace
from sqlalchemy import Connection, Engine, Row, func, select

from ..batches.batch import Batch, Entry, Order, Outcome, Output, Progress, Report, Stop
from ..errors import not_found
from ..jobs.job import Status
from .files import File, add_chunk, publish, reserve
from .ids import new_id
from .jobs import Submission, insert_jobs, read_problem, write_problem
from .schema import batch_entries, batches, jobs


class BatchStore:
    def __init__(self, engine: Engine) -> None:
        self._engine = engine

    def add(self, batch: Batch) -> None:
        row = batches.insert().values(id=batch.id, input_file=batch.input_file, active=True)
        with self._engine.begin() as db:
            db.execute(row.values(ordered=msgpack.encode(batch.order), progress=msgpack.encode(batch.progress)))

    def stop(self, id: str, stop: Stop) -> Batch:
        """A batch that was stopped before, or whose requests have all ended, stays as it is."""
        batch = self.find(id)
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

    def append(self, batch: Batch, report: Report) -> None:
        """An entry leaves in the transaction that reports it, so it is reported once."""
        with self._engine.begin() as db:
            for output, data in zip(_outputs(batch), (report.results, report.errors), strict=True):
                if data:
                    add_chunk(db, output.file, output.size, data)
            db.execute(batch_entries.delete().filter_by(batch=batch.id).where(batch_entries.c.line <= report.line))
            _advance(db, batch.id, report.progress)

    def finish(self, batch: Batch, now: float) -> None:
        created, seconds = batch.progress.finalizing or now, batch.order.output_seconds
        with self._engine.begin() as db:
            for output, kind in zip(_outputs(batch), ("output", "error"), strict=True):
                expires = 0 if not output.lines else None if seconds is None else created + seconds
                name = f"{batch.id}_{kind}.jsonl"
                publish(db, File(output.file, name, "batch_output", output.size, created, expires))
            _advance(db, batch.id, replace(batch.progress, phase="done", ended=now))

    def find(self, id: str) -> Batch:
        with self._engine.connect() as db:
            row = db.execute(select(batches).filter_by(id=id)).first()
        if row is None:
            raise not_found(f"There is no batch {id!r}.", "batch_not_found")
        return _batch(row)

    def page(self, after: str | None, limit: int) -> list[Batch]:
        """Newest first."""
        query = select(batches).order_by(batches.c.id.desc()).limit(limit)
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

    def open_jobs(self, id: str) -> tuple[int, int]:
        """How many are queued, and how many running."""
        counts = self.count_jobs(id, ["submitted", "running"])
        return counts["submitted"], counts["running"]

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
    order, progress = msgpack.decode(row.ordered, type=Order), msgpack.decode(row.progress, type=Progress)
    stop = None if row.stop is None else msgpack.decode(row.stop, type=Stop)
    return Batch(row.id, row.input_file, order, progress, stop)
