"""Stored jobs. Each method is one transaction."""

from collections.abc import Collection, Sequence
from dataclasses import dataclass
from itertools import accumulate
from typing import Any

from msgspec import msgpack
from sqlalchemy import ColumnElement, Connection, Engine, Executable, Row, bindparam, func, select

from ..errors import Problem
from ..jobs.job import Job, Status
from ..jobs.lanes import BATCH_LANE, WATCHED_LANES, Lane, lane_of
from ..protocol.plan import Plan, read_plan, write_plan
from .files import INLINE_BYTES
from .schema import job_counts, jobs, long_plans
from .search import mentions
from .sqlite import unsynced

_PREVIEW_CHARACTERS = 100
_LOADED_BYTES = 4 << 20  # of requests or plans, in one look at the store
_LARGE = ("request", "plan", "transcript", "result")
_SMALL = [column for column in jobs.c if column.name not in _LARGE]

# Building a statement costs more than running it, so those that every job needs are built once.
_INSERT = jobs.insert()
_UPDATE = jobs.update().where(jobs.c.id == bindparam("job"))
_LEASE = _UPDATE.values(status="running", started=func.coalesce(jobs.c.started, bindparam("now")))
_PLAN = func.coalesce(jobs.c.plan, select(long_plans.c.plan).filter_by(job=jobs.c.id).scalar_subquery())
_JOBS = select(*_SMALL, _PLAN.label("plan"), jobs.c.transcript, jobs.c.result).order_by(jobs.c.number)
_JOBS_BY_ID = _JOBS.where(jobs.c.id.in_(bindparam("ids", expanding=True)))
_LONG_SIZE = select(func.length(long_plans.c.plan)).filter_by(job=jobs.c.id).scalar_subquery()
_SIZE = func.coalesce(func.length(jobs.c.plan), _LONG_SIZE, 0) + func.coalesce(func.length(jobs.c.transcript), 0)
_SIZE_BY_ID = select(_SIZE).where(jobs.c.id == bindparam("job"))
_QUEUED = (
    select(jobs.c.id, jobs.c.prompt_tokens)
    .filter_by(status="submitted", checked=True, model=bindparam("model"))
    .order_by(jobs.c.number)
    .limit(bindparam("limit"))
)
_QUEUED_BY_BULK = _QUEUED.filter_by(bulk=bindparam("bulk"))
_QUEUED_BY_LANE = _QUEUED.filter_by(lane=bindparam("lane"))
_RECORD = select(*_SMALL, jobs.c.request, jobs.c.result)
_RECORD_BY_ID = _RECORD.filter_by(id=bindparam("key"))
_RECORD_BY_KEY = _RECORD.filter_by(idempotency_key=bindparam("key"))
_COUNTS = select(job_counts.c.status, func.sum(job_counts.c.jobs)).group_by(job_counts.c.status)
_QUEUE_LENGTH = select(job_counts.c.jobs).filter_by(status="submitted", bulk=False)


@dataclass(frozen=True)
class Submission:
    job: Job
    request: bytes
    preview: str
    idempotency_key: str | None = None


@dataclass(frozen=True)
class End:
    job: Job
    status: Status
    result: bytes | None = None
    problem: Problem | None = None


@dataclass(frozen=True, kw_only=True)
class Record:
    """A job as users see it. `request` and `result` are left out of lists."""

    id: str
    status: Status
    model: str | None
    fingerprint: str | None
    batch: str | None
    preview: str
    created: float
    started: float | None
    ended: float | None
    prompt_tokens: int | None
    generated_tokens: int
    problem: Problem | None
    request: bytes | None
    result: bytes | None


class JobStore:
    def __init__(self, engine: Engine) -> None:
        self._engine = engine

    def add(self, submissions: Sequence[Submission]) -> None:
        with self._engine.begin() as db:
            insert_jobs(db, submissions)

    def set_plans(self, plans: Sequence[tuple[Job, str | None, Plan | None]]) -> None:
        """The output of an earlier plan goes with it."""
        blank = {"transcript": None, "generated_tokens": 0}
        rows = [{"job": job.id, "model": model} | blank | _plan_columns(job, plan) for job, model, plan in plans]
        if rows:
            with self._engine.begin() as db:
                db.execute(long_plans.delete().where(long_plans.c.job.in_([row["job"] for row in rows])))
                db.execute(_UPDATE, [_without_long_plan(db, str(row["job"]), row) for row in rows])

    def set_lane(self, job: Job) -> None:
        with unsynced(self._engine) as db:  # its reader will come back
            db.execute(_UPDATE, {"job": job.id, "lane": _lane(job)})

    def lease(self, leased: Sequence[Job], epoch: int, now: float) -> None:
        with unsynced(self._engine) as db:  # a job whose lease is lost is only leased again
            db.execute(_LEASE, [{"job": job.id, "epoch": epoch, "now": now} for job in leased])

    def requeue(self, returned: Sequence[Job]) -> None:
        queued = {"status": "submitted", "epoch": None}
        self._update([{"job": it.id, "lane": _lane(it)} | queued | _output(it, True) for it in returned])

    def end(self, ends: Sequence[End], now: float) -> None:
        self._update([_end_row(end, now) for end in ends])

    def load(self, id: str) -> Job | None:
        return next(iter(self._load(jobs.c.id == id)), None)

    def size(self, id: str) -> int:
        """The bytes of its plan and its output."""
        with self._engine.connect() as db:
            return db.scalar(_SIZE_BY_ID, {"job": id}) or 0

    def running(self) -> list[Job]:
        return self._load(jobs.c.status == "running")

    def attached(self) -> list[Job]:
        return self._load(jobs.c.status.in_(["submitted", "running"]), jobs.c.attached)

    def of_batch(self, batch: str, status: Status, limit: int) -> list[Job]:
        """The oldest, and fewer than `limit` if they are large."""
        query = select(jobs.c.id, _SIZE.label("size")).filter_by(batch=batch, status=status).order_by(jobs.c.number)
        with self._engine.connect() as db:
            rows = db.execute(query.limit(limit)).all()
        totals = accumulate(row.size for row in rows)
        fitting = [row.id for row, total in zip(rows, totals, strict=True) if total <= _LOADED_BYTES]
        return self.load_many(fitting or [row.id for row in rows[:1]])

    def load_many(self, ids: Sequence[str]) -> list[Job]:
        with self._engine.connect() as db:
            return [_job(row) for row in db.execute(_JOBS_BY_ID, {"ids": ids})]

    def queued(self, model: str, lane: Lane, limit: int) -> dict[str, int]:
        """The ids of the oldest, each with its prompt tokens."""
        query, key = (_QUEUED_BY_LANE, {"lane": lane}) if lane else (_QUEUED_BY_BULK, {"bulk": lane == BATCH_LANE})
        with self._engine.connect() as db:
            return {row.id: row.prompt_tokens for row in db.execute(query, {"model": model, "limit": limit} | key)}

    def unchecked(self, models: Collection[str | None], limit: int) -> list[tuple[Job, bytes]]:
        """Jobs of these models that have no plan, each with its request. Interactive ones come first."""
        found: list[tuple[Job, bytes]] = []
        size = 0
        with self._engine.connect() as db:
            for model in models:
                waiting = select(jobs).filter_by(status="submitted", checked=False, model=model)
                waiting = waiting.order_by(jobs.c.model, jobs.c.bulk, jobs.c.number).limit(limit)
                with db.execute(waiting.execution_options(yield_per=4)) as rows:
                    for row in rows:
                        found.append((_job(row), row.request))
                        if (size := size + len(row.request)) > _LOADED_BYTES:
                            return found
        return found

    def record(self, id: str) -> Record | None:
        return self._record(_RECORD_BY_ID, id)

    def record_by_key(self, idempotency_key: str) -> Record | None:
        return self._record(_RECORD_BY_KEY, idempotency_key)

    def page(
        self,
        status: Status | None,
        model: str | None,
        after: str | None,
        limit: int,
        batch: str | None = None,
        search: str | None = None,
    ) -> list[Record]:
        """Newest first, starting after the job with that id. Any thread may call it."""
        # The numbers are chosen first, because an index can give them without a look at the rows.
        numbers = select(jobs.c.number).where(*self._filters(search, status=status, model=model, batch=batch))
        if after is not None:
            numbers = numbers.where(jobs.c.number < select(jobs.c.number).filter_by(id=after).scalar_subquery())
        query = select(*_SMALL).where(jobs.c.number.in_(numbers.order_by(jobs.c.number.desc()).limit(limit)))
        with self._engine.connect() as db:
            return [_record(row, None, None) for row in db.execute(query.order_by(jobs.c.number.desc()))]

    def counts(
        self, model: str | None = None, batch: str | None = None, search: str | None = None
    ) -> dict[Status, int]:
        """With a filter it reads every job that matches, so call it off the core's thread."""
        filters = self._filters(search, model=model, batch=batch)
        query = select(jobs.c.status, func.count()).where(*filters).group_by(jobs.c.status) if filters else _COUNTS
        with self._engine.connect() as db:
            return {status: int(count) for status, count in db.execute(query) if count}

    def queue_length(self) -> int:
        """Batches' jobs are left out: a batch limits its own, and must not crowd others out."""
        with self._engine.connect() as db:
            return db.scalar(_QUEUE_LENGTH) or 0

    def _filters(self, search: str | None, **equal: str | None) -> list[ColumnElement[bool]]:
        filters = [jobs.c[name] == value for name, value in equal.items() if value is not None]
        return [*filters, mentions(search, self._engine.name)] if search else filters

    def _update(self, rows: list[dict[str, Any]]) -> None:
        if rows:
            with self._engine.begin() as db:
                db.execute(_UPDATE, rows)

    def _load(self, *conditions: ColumnElement[bool]) -> list[Job]:
        with self._engine.connect() as db:
            return [_job(row) for row in db.execute(_JOBS.where(*conditions))]

    def _record(self, query: Executable, key: str) -> Record | None:
        with self._engine.connect() as db:
            row = db.execute(query, {"key": key}).first()
        return None if row is None else _record(row, row.request, row.result)


def insert_jobs(db: Connection, submissions: Sequence[Submission]) -> None:
    db.execute(_INSERT, [_without_long_plan(db, each.job.id, _new_row(each)) for each in submissions])


def write_problem(problem: Problem | None) -> bytes | None:
    return None if problem is None else msgpack.encode(problem)


def read_problem(stored: bytes | None) -> Problem | None:
    return None if stored is None else msgpack.decode(stored, type=Problem)


def _new_row(submission: Submission) -> dict[str, Any]:
    job = submission.job
    return {
        "id": job.id,
        "status": job.status,
        "model": job.model,
        "bulk": job.batch is not None,
        "batch": job.batch,
        "attached": job.attached,
        "idempotency_key": submission.idempotency_key,
        "created": job.created,
        "generated_tokens": 0,
        "preview": submission.preview[:_PREVIEW_CHARACTERS].encode(),
        "request": submission.request,
    } | _plan_columns(job, job.plan if job.planned else None)


def _without_long_plan(db: Connection, job: str, row: dict[str, Any]) -> dict[str, Any]:
    """Stores a long one apart."""
    if len(row["plan"] or b"") <= INLINE_BYTES:
        return row
    db.execute(long_plans.insert(), {"job": job, "plan": row["plan"]})
    return row | {"plan": None}


def _lane(job: Job) -> int:
    return lane_of(job, job.plan if job.planned else None)


def _plan_columns(job: Job, plan: Plan | None) -> dict[str, Any]:
    if plan is None:
        return {"checked": False, "plan": None, "prompt_tokens": None, "fingerprint": None, "lane": BATCH_LANE}
    return {
        "checked": True,
        "plan": write_plan(plan),
        "prompt_tokens": plan.prompt_tokens,
        "fingerprint": plan.fingerprint,
        "lane": lane_of(job, plan),
    }


def _output(job: Job, keep: bool) -> dict[str, Any]:
    return {"transcript": job.transcript() if keep else None, "generated_tokens": job.generated}


def _end_row(end: End, now: float) -> dict[str, Any]:
    row = {"job": end.job.id, "status": end.status, "epoch": None, "ended": now, "result": end.result}
    return row | {"problem": write_problem(end.problem)} | _output(end.job, keep=end.job.has_events)


def _job(row: Row[*tuple[Any, ...]]) -> Job:
    job = Job(
        id=row.id,
        model=row.model,
        created=row.created,
        status=row.status,
        epoch=row.epoch,
        batch=row.batch,
        attached=row.attached,
        watched=row.lane in WATCHED_LANES,
        result=row.result,
        problem=read_problem(row.problem),
    )
    if row.plan is not None:
        job.set_plan(read_plan(row.plan))
    if row.transcript is not None:
        job.restore(row.transcript)
    return job


def _record(row: Row[*tuple[Any, ...]], request: bytes | None, result: bytes | None) -> Record:
    return Record(
        id=row.id,
        status=row.status,
        model=row.model,
        fingerprint=row.fingerprint,
        batch=row.batch,
        preview=row.preview.decode(),
        created=row.created,
        started=row.started,
        ended=row.ended,
        prompt_tokens=row.prompt_tokens,
        generated_tokens=row.generated_tokens,
        problem=read_problem(row.problem),
        request=request,
        result=result,
    )
