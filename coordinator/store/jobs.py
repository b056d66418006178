"""The jobs table: the queue, leases, results and search. Each method is one transaction."""

from collections.abc import Collection, Iterable, Sequence
from contextlib import closing
from dataclasses import dataclass, fields
from functools import reduce
from itertools import accumulate
from typing import Any

from msgspec import msgpack
from sqlalchemy import (
    ColumnElement,
    Connection,
    Engine,
    Executable,
    LargeBinary,
    Row,
    bindparam,
    cast,
    func,
    literal,
    or_,
    select,
)

from ..access import OPERATORS
from ..errors import Problem
from ..protocol.job import BATCH_LANE, WATCHED_LANES, Job, Status, lane_of
from ..protocol.job_spec import JobSpec, read_spec, write_spec
from .database import unsynced
from .files import INLINE_BYTES, expire_blobs
from .queue import QueueStore, unchecked_rows
from .schema import batches, files, job_counts, jobs, listed_for, long_plans, owned_by, queue_lengths

TRANSIENT = "resp_tmp"  # starts the id of a job that is deleted once its caller has gone

_PREVIEW_CHARACTERS = 100
_LOADED_BYTES = 4 << 20  # of requests or specs, in one read of the store
_LARGE = ("request", "plan", "transcript", "result")
_SMALL = [column for column in jobs.c if column.name not in _LARGE]

# Building a statement costs more than running it, so those that every job needs are built once.
_INSERT = jobs.insert()
_UPDATE = jobs.update().where(jobs.c.id == bindparam("job"))
_LEASE = _UPDATE.values(status="running", started=func.coalesce(jobs.c.started, bindparam("now")))
_SPEC = func.coalesce(jobs.c.plan, select(long_plans.c.plan).filter_by(job=jobs.c.id).scalar_subquery())
_JOBS = select(*_SMALL, _SPEC.label("plan"), jobs.c.transcript, jobs.c.result).order_by(jobs.c.number)
_JOBS_BY_ID = _JOBS.where(jobs.c.id.in_(bindparam("ids", expanding=True)))
_LONG_SIZE = select(func.length(long_plans.c.plan)).filter_by(job=jobs.c.id).scalar_subquery()
_SIZE = func.coalesce(func.length(jobs.c.plan), _LONG_SIZE, 0) + func.coalesce(func.length(jobs.c.transcript), 0)
_SIZES = select(jobs.c.id, _SIZE.label("size"))
_SIZE_BY_ID = select(_SIZE).where(jobs.c.id == bindparam("job"))
_RECORD = select(*_SMALL, jobs.c.request, jobs.c.result)
_RECORD_BY_ID = _RECORD.filter_by(id=bindparam("key"))
_RECORD_BY_KEY = _RECORD.filter_by(idempotency_key=bindparam("key"), owner=bindparam("owner"))
_OWNER_BY_ID = select(jobs.c.owner).filter_by(id=bindparam("job"))
_COUNTS = select(job_counts.c.status, func.sum(job_counts.c.jobs)).group_by(job_counts.c.status)
_QUEUE_LENGTH = select(job_counts.c.jobs).filter_by(status="submitted", bulk=False)
_QUEUE_LENGTH_BY_OWNER = select(queue_lengths.c.jobs).filter_by(owner=bindparam("owner"))

_WHITE_SPACE = " \t\n\r\f\u00a0\u202f\u2028\u2029\u3000"
_ID_CHARACTERS = 4  # a shorter part would be found in many ids by chance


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
    owner: str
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


_PLAIN_FIELDS = [each.name for each in fields(Record) if each.name not in ("preview", "problem", *_LARGE)]


class JobStore:
    def __init__(self, engine: Engine) -> None:
        self._engine = engine
        self.queue = QueueStore(engine)

    def add(self, submissions: Sequence[Submission]) -> None:
        with self._engine.begin() as db:
            insert_jobs(db, submissions)

    def set_specs(self, specs: Sequence[tuple[Job, str | None, JobSpec | None]]) -> None:
        """The output of an earlier spec is discarded with it."""
        blank = {"transcript": None, "generated_tokens": 0}
        rows = [{"job": job.id, "model": model} | blank | _spec_columns(job, spec) for job, model, spec in specs]
        if rows:
            with self._engine.begin() as db:
                db.execute(long_plans.delete().where(long_plans.c.job.in_([row["job"] for row in rows])))
                db.execute(_UPDATE, [_without_long_spec(db, str(row["job"]), row) for row in rows])

    def set_lane(self, job: Job) -> None:
        with unsynced(self._engine) as db:  # its reader will come back
            db.execute(_UPDATE, {"job": job.id, "lane": job.lane})

    def lease(self, leased: Sequence[Job], epoch: int, now: float) -> None:
        with unsynced(self._engine) as db:  # a job whose lease is lost is only leased again
            db.execute(_LEASE, [{"job": job.id, "epoch": epoch, "now": now} for job in leased])

    def requeue(self, returned: Sequence[Job]) -> None:
        queued = {"status": "submitted", "epoch": None}
        self._update([{"job": it.id, "lane": it.lane} | queued | _output(it, True) for it in returned])

    def end(self, ends: Sequence[End], now: float) -> None:
        self._update([_end_row(end, now) for end in ends])

    def delete(self, id: str) -> None:
        """The job must have ended. Its blobs expire, and `FileStore.sweep` deletes them."""
        with self._engine.begin() as db:
            expire_blobs(db, db.execute(select(jobs.c.request, jobs.c.result).filter_by(id=id)).first() or ())
            db.execute(long_plans.delete().filter_by(job=id))
            db.execute(jobs.delete().filter_by(id=id))

    def delete_transient(self) -> None:
        """At a start. It also finds a blob that a crash left without its job."""
        bounds = TRANSIENT, f"{TRANSIENT}~"
        with self._engine.begin() as db:
            db.execute(files.update().where(~files.c.listed, files.c.purpose.between(*bounds)).values(expires=0))
            db.execute(long_plans.delete().where(long_plans.c.job.between(*bounds)))
            db.execute(jobs.delete().where(jobs.c.id.between(*bounds)))

    def owner(self, id: str) -> str | None:
        with self._engine.connect() as db:
            owner: str | None = db.scalar(_OWNER_BY_ID, {"job": id})
        return owner

    def result(self, id: str, owner: str | None) -> bytes | None:
        with self._engine.connect() as db:
            result: bytes | None = db.scalar(select(jobs.c.result).filter_by(id=id).where(owned_by(jobs, owner)))
        return result

    def load(self, id: str) -> Job | None:
        return next(iter(self._load(jobs.c.id == id)), None)

    def size(self, id: str) -> int:
        """The bytes of the job's spec and output."""
        with self._engine.connect() as db:
            return db.scalar(_SIZE_BY_ID, {"job": id}) or 0

    def running(self) -> list[Job]:
        return self._load(jobs.c.status == "running")

    def attached(self) -> list[Job]:
        return self._load(jobs.c.status.in_(["submitted", "running"]), jobs.c.attached)

    def of_batch(self, batch: str, status: Status, limit: int) -> list[Job]:
        """The oldest, and fewer than `limit` if they are large."""
        return self._load_some(_SIZES.filter_by(batch=batch, status=status).order_by(jobs.c.number).limit(limit))

    def waiting(self, model: str | None, calls_only: bool, but: Collection[str], limit: int) -> list[Job]:
        """Any of a model's queued jobs, checked or not, and fewer than `limit` if they are large."""
        query = _SIZES.filter_by(status="submitted", model=model).where(jobs.c.checked.in_([False, True]))
        query = query.where(jobs.c.id.not_in(but)).limit(limit)
        return self._load_some(query.filter_by(bulk=False, attached=True) if calls_only else query)

    def interrupted(self, model: str) -> list[Job]:
        """Its queued jobs that have output. This reads through its whole queue."""
        begun = jobs.c.status == "submitted", jobs.c.checked, jobs.c.started.is_not(None)
        return [job for job in self._load(jobs.c.model == model, *begun) if job.log]

    def _load_some(self, sizes: Executable) -> list[Job]:
        with self._engine.connect() as db:
            rows = db.execute(sizes).all()
        totals = accumulate(row.size for row in rows)
        fitting = [row.id for row, total in zip(rows, totals, strict=True) if total <= _LOADED_BYTES]
        return self.load_many(fitting or [row.id for row in rows[:1]])

    def load_many(self, ids: Sequence[str]) -> list[Job]:
        with self._engine.connect() as db:
            return [_job(row) for row in db.execute(_JOBS_BY_ID, {"ids": ids})]

    def unchecked(self, models: Collection[str | None], limit: int) -> list[tuple[Job, bytes]]:
        """These models' jobs that have no spec yet, each with its request. Owners get equal parts of `limit`."""
        found: list[tuple[Job, bytes]] = []
        size = 0
        with self._engine.connect() as db:
            for model in models:
                with closing(unchecked_rows(db, model, limit)) as rows:
                    for row in rows:
                        found.append((_job(row), row.request))
                        if (size := size + len(row.request)) > _LOADED_BYTES:
                            return found
        return found

    def record(self, id: str) -> Record | None:
        return self._record(_RECORD_BY_ID, key=id)

    def record_by_key(self, idempotency_key: str, owner: str = OPERATORS) -> Record | None:
        return self._record(_RECORD_BY_KEY, key=idempotency_key, owner=owner)

    def page(
        self,
        status: Status | None,
        model: str | None,
        after: str | None,
        limit: int,
        batch: str | None = None,
        search: str | None = None,
        owner: str | None = None,
    ) -> list[Record]:
        """Newest first, after the job with that id. Any thread may call it."""
        # The numbers are chosen first, because an index can give them without a look at the rows.
        numbers = select(jobs.c.number).where(*self._filters(search, model, batch, owner))
        if status is not None:
            numbers = numbers.where(jobs.c.status == status)
        if after is not None:
            numbers = numbers.where(jobs.c.number < select(jobs.c.number).filter_by(id=after).scalar_subquery())
        numbers = listed_for(owner if batch is None else None, numbers, jobs.c.number)  # a batch has its own index
        query = select(*_SMALL).where(jobs.c.number.in_(numbers.limit(limit)))
        with self._engine.connect() as db:
            return [_record(row, None, None) for row in db.execute(query.order_by(jobs.c.number.desc()))]

    def counts(
        self, search: str | None = None, model: str | None = None, batch: str | None = None, owner: str | None = None
    ) -> dict[Status, int]:
        """With a filter it reads every job that matches, so call it off the core's thread."""
        filters = self._filters(search, model, batch, owner) + ([] if owner is None else [jobs.c.owner == owner])
        query = select(jobs.c.status, func.count()).where(*filters).group_by(jobs.c.status) if filters else _COUNTS
        with self._engine.connect() as db:
            return {status: int(count) for status, count in db.execute(query) if count}

    def queue_length(self, owner: str | None = None) -> int:
        """Batches' jobs are left out: a batch limits its own, and must not crowd others out."""
        with self._engine.connect() as db:
            return db.scalar(_QUEUE_LENGTH if owner is None else _QUEUE_LENGTH_BY_OWNER, {"owner": owner}) or 0

    def _filters(
        self, search: str | None, model: str | None, batch: str | None, owner: str | None
    ) -> list[ColumnElement[bool]]:
        """With an owner, `batch` must be theirs, and `model` offers no index that leads through others' jobs."""
        filters = []
        if model is not None:
            filters.append((jobs.c.model if owner is None else jobs.c.model + "") == model)
        if batch is not None:
            own = select(batches.c.id).filter_by(id=batch, owner=owner).scalar_subquery()
            filters.append(jobs.c.batch == (batch if owner is None else own))
        return [*filters, _mentions(search, self._engine.name)] if search else filters

    def _update(self, rows: list[dict[str, Any]]) -> None:
        if rows:
            with self._engine.begin() as db:
                db.execute(_UPDATE, rows)

    def _load(self, *conditions: ColumnElement[bool]) -> list[Job]:
        with self._engine.connect() as db:
            return [_job(row) for row in db.execute(_JOBS.where(*conditions))]

    def _record(self, query: Executable, **values: str) -> Record | None:
        with self._engine.connect() as db:
            row = db.execute(query, values).first()
        return None if row is None else _record(row, row.request, row.result)


def insert_jobs(db: Connection, submissions: Sequence[Submission]) -> None:
    db.execute(_INSERT, [_without_long_spec(db, each.job.id, _new_row(each)) for each in submissions])


def write_problem(problem: Problem | None) -> bytes | None:
    return None if problem is None else msgpack.encode(problem)


def read_problem(stored: bytes | None) -> Problem | None:
    return None if stored is None else msgpack.decode(stored, type=Problem)


def _new_row(submission: Submission) -> dict[str, Any]:
    job = submission.job
    return {
        "id": job.id,
        "owner": job.owner,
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
    } | _spec_columns(job, job.spec if job.checked else None)


def _without_long_spec(db: Connection, job: str, row: dict[str, Any]) -> dict[str, Any]:
    """Moves a long spec to its own table."""
    if len(row["plan"] or b"") <= INLINE_BYTES:
        return row
    db.execute(long_plans.insert(), {"job": job, "plan": row["plan"]})
    return row | {"plan": None}


def _spec_columns(job: Job, spec: JobSpec | None) -> dict[str, Any]:
    if spec is None:
        return {"checked": False, "plan": None, "prompt_tokens": None, "fingerprint": None, "lane": BATCH_LANE}
    return {
        "checked": True,
        "plan": write_spec(spec),
        "prompt_tokens": spec.num_prompt_tokens,
        "fingerprint": spec.fingerprint,
        "lane": lane_of(job, spec),
    }


def _output(job: Job, keep: bool) -> dict[str, Any]:
    return {"transcript": job.transcript() if keep else None, "generated_tokens": job.num_generated}


def _end_row(end: End, now: float) -> dict[str, Any]:
    row = {"job": end.job.id, "status": end.status, "epoch": None, "ended": now, "result": end.result}
    return row | {"problem": write_problem(end.problem)} | _output(end.job, keep=end.job.has_events)


def _job(row: Row[*tuple[Any, ...]]) -> Job:
    job = Job(
        id=row.id,
        model=row.model,
        created=row.created,
        owner=row.owner,
        status=row.status,
        epoch=row.epoch,
        batch=row.batch,
        attached=row.attached,
        watched=row.lane in WATCHED_LANES,
        result=row.result,
        problem=read_problem(row.problem),
    )
    if row.plan is not None:
        job.set_spec(read_spec(row.plan))
    if row.transcript is not None:
        job.restore(row.transcript)
    return job


def _record(row: Row[*tuple[Any, ...]], request: bytes | None, result: bytes | None) -> Record:
    columns = {name: getattr(row, name) for name in _PLAIN_FIELDS}
    problem = read_problem(row.problem)
    return Record(**columns, preview=row.preview.decode(), problem=problem, request=request, result=result)


def _mentions(text: str, dialect: str) -> ColumnElement[bool]:
    """Whether `text` is part of the job's id or preview, alike on both databases. In bytes, as either may hold NUL.

    The case of ASCII letters is ignored, and so is white space, which a list shows differently from how it was sent.
    """
    part = literal(text.translate(dict.fromkeys(map(ord, _WHITE_SPACE))).encode().lower(), LargeBinary)
    if dialect == "sqlite":
        in_preview = func.instr(cast(_folded(jobs.c.preview, _WHITE_SPACE), LargeBinary), part)
        in_id = func.instr(jobs.c.id, text.lower())
    else:
        preview = func.decode(_folded(func.encode(jobs.c.preview, "escape"), map(_escaped, _WHITE_SPACE)), "escape")
        in_preview = func.pg_catalog.position(preview, part)
        in_id = func.strpos(jobs.c.id, literal(text.lower(), jobs.c.id.type))
    return or_(in_preview > 0, in_id > 0) if len(text) >= _ID_CHARACTERS else in_preview > 0


def _folded(text: ColumnElement[Any], spaces: Iterable[str]) -> ColumnElement[Any]:
    lowered: ColumnElement[Any] = func.lower(text)
    return reduce(lambda folded, space: func.replace(folded, space, ""), spaces, lowered)


def _escaped(character: str) -> str:
    """As in PostgreSQL's escape format."""
    return character if character.isascii() else "".join(f"\\{byte:o}" for byte in character.encode())
