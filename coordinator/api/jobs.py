"""The routes under `/jobs`, for jobs that outlive the request that made them."""

import asyncio
import re
import zlib
from collections.abc import AsyncGenerator, Callable
from contextlib import suppress
from functools import cache, partial
from typing import Annotated, Any

import msgspec
from fastapi import APIRouter, Depends, Header, Query, Request, Response
from sqlalchemy.exc import OperationalError

from ..access import Caller
from ..core import Core
from ..errors import ApiError, bad_request
from ..protocol.bodies import ChatBody, CompletionBody, parse_body
from ..protocol.job import Job, Status
from ..protocol.replies import ChunkWriter, chunk
from ..service import responses
from ..service.blobs import Part
from ..service.bridge import after
from ..service.service import Service
from ..store.jobs import Record
from .http import (
    CallerDep,
    EventStream,
    Json,
    ListedOwnerDep,
    ServiceDep,
    event,
    read_body,
    takes,
    user_field,
    while_connected,
)

router = APIRouter(prefix="/jobs", tags=["Jobs"])

_EVENT_ID = re.compile(r"(?P<counts>\d{1,11}(?:\.\d{1,11})*)(?:-(?P<checksum>[0-9a-f]{8}))?", re.ASCII)


async def _visible_id(service: ServiceDep, caller: CallerDep, id: str) -> str:
    await service.require_visible(id, caller)
    return id


JobId = Annotated[str, Depends(_visible_id)]


@router.post("", status_code=202, openapi_extra=takes(CompletionBody, ChatBody))
async def submit(
    request: Request,
    service: ServiceDep,
    caller: CallerDep,
    idempotency_key: Annotated[str | None, Header(max_length=255)] = None,
) -> Response:
    async with read_body(request, service.pools, parse_body) as (raw, body):
        job = await service.submit(
            raw, body, owner=caller.user, attached=False, idempotency_key=idempotency_key or None
        )
    return Json({"id": job.id, "status": job.status}, 202)


@router.get("")
async def list_jobs(
    service: ServiceDep,
    caller: CallerDep,
    owner: ListedOwnerDep,
    status: Status | None = None,
    model: str | None = None,
    batch: str | None = None,
    search: Annotated[str | None, Query(max_length=100)] = None,
    after: str | None = None,
    limit: Annotated[int, Query(ge=1, le=1000)] = 50,
) -> Response:
    """Newest first. For the next page, pass the last job's id as `after`."""
    if after is not None:
        await service.require_visible(after, caller)
    store = service.core.jobs.store
    # Not on the core's thread, which a search of every job would hold up.
    records = await asyncio.to_thread(store.page, status, model, after, limit + 1, batch, search, owner)

    def page(core: Core) -> list[dict[str, Any]]:
        if after is not None:
            core.jobs.record(after)
        waits_for = waiting_reasons(core, caller)
        return [_view(core.jobs.with_progress(record), waits_for) for record in records]

    views = await service.call(page, service.core)
    return Json({"object": "list", "data": views[:limit], "has_more": len(views) > limit})


@router.get("/counts")
async def count_jobs(
    service: ServiceDep,
    owner: ListedOwnerDep,
    model: str | None = None,
    batch: str | None = None,
    search: Annotated[str | None, Query(max_length=100)] = None,
) -> Response:
    """How many jobs of each status the list has under these filters."""
    return Json(await asyncio.to_thread(service.core.jobs.store.counts, search, model, batch, owner))


@router.get("/{id}")
async def get_job(
    request: Request,
    service: ServiceDep,
    caller: CallerDep,
    id: JobId,
    wait: Annotated[float, Query(ge=0, le=86400)] = 0,
) -> Response:
    """With `wait`, answers when the job has ended or so many seconds have passed."""
    if wait:
        await while_connected(request.receive, _wait(service, id, after(wait)))
    return service.blobs.response(*await _look_up(service, caller, id))


@router.post("/{id}/cancel")
async def cancel(service: ServiceDep, caller: CallerDep, id: JobId) -> Response:
    """A job that has already ended stays as it is."""
    await service.cancel(id)
    return service.blobs.response(*await _look_up(service, caller, id))


@router.get("/{id}/events")
async def events(
    service: ServiceDep, caller: CallerDep, id: JobId, last_event_id: Annotated[str, Header()] = ""
) -> Response:
    """`status` events, `tokens` events that hold OpenAI chunks, and last an `end` event with the whole job.

    After a `reset` event the tokens so far do not count, and come again from the start.
    """
    job = await watch(service, id)
    if job.checked:
        service.admission.admit(job, job.spec)
    parts = _events(service, caller, job, _JobEvents(service, job, last_event_id))
    return EventStream(parts, must_disconnect=partial(service.admission.must_disconnect, job))


class _JobEvents:
    """A job's resumable event stream. An event's id holds each sequence's number of tokens, and their checksum.

    Tokens that were lost and recomputed can differ in 16-bit arithmetic, which the checksum reveals on resuming.
    """

    def __init__(self, service: Service, job: Job, last_event_id: str) -> None:
        self._service = service
        self._job = job
        self._status: Status | None = None  # that the reader was told
        self._seen: list[int] = []  # for each sequence: its tokens, and one more once it has ended
        self._claimed: str | None = None
        self._checksums: list[int] = []
        self._checksum = 0
        if last_event_id:
            match = _EVENT_ID.fullmatch(last_event_id)
            if match is None or (job.checked and match["counts"].count(".") + 1 != len(job.outputs)):
                raise bad_request(f"That Last-Event-ID is not one of job {job.id}.", "Last-Event-ID")
            self._seen, self._claimed = list(map(int, match["counts"].split("."))), match["checksum"]

    async def until_the_end(self) -> AsyncGenerator[bytes]:
        job, service = self._job, self._service
        with service.signals.listen(job.id) as listener:
            while self._seen and not job.ended and not self._caught_up():
                if status := self._status_event():
                    yield status
                await listener.wait()
        if self._seen and not self._caught_up():
            return  # it failed or was cancelled, and so has no result to contradict
        log = job.log
        if self._seen and not self._matches():
            yield self._reset()
        while True:
            if job.log is not log:  # it has been checked again, against another model
                log = job.log
                if self._seen:
                    yield self._reset()
            async for part in self._follow():
                yield part
            if job.log is log:
                return

    async def _follow(self) -> AsyncGenerator[bytes]:
        job, service = self._job, self._service
        writer: ChunkWriter | None = None
        log = job.log
        async for deltas in service.follow(job):
            if status := self._status_event():
                yield status
            # Under `best_of`, which choices are kept is known only at the end.
            if not deltas or job.spec.num_kept < job.spec.num_choices:
                continue
            if writer is None:
                if (model := await service.made_by(job)) is None:  # its weights and their tokenizer are gone
                    if self._seen:
                        yield self._reset()
                    continue
                writer = ChunkWriter(job, model, self._seen)
            if choices := await service.written(job, writer.write_all, deltas):
                yield self._tokens_event(choices, writer.position)
        is_cut_short = job.log is log and job.status != "finished"
        if writer is not None and is_cut_short and (choices := await service.pools.streams.run(writer.write_held)):
            yield self._tokens_event(choices, writer.position)

    def _tokens_event(self, choices: list[dict[str, Any]], position: list[int]) -> bytes:
        self._advance(position, {choice["index"] for choice in choices})
        return event(chunk(self._job, choices), "tokens", f"{'.'.join(map(str, self._seen))}-{self._checksum:08x}")

    def _status_event(self) -> bytes | None:
        if self._job.ended or self._status == (status := self._job.status):
            return None
        self._status = status
        return event({"id": self._job.id, "status": status}, "status")

    def _reset(self) -> bytes:
        self._seen, self._checksums = [], []
        return event({"id": self._job.id, "status": self._job.status}, "reset", "")

    def _caught_up(self) -> bool:
        """Whether the job has again as much as the reader, or has ended those sequences sooner."""
        outputs = self._job.outputs
        pairs = zip(outputs, self._seen, strict=False)
        return bool(outputs) and all(output.ending or len(output.tokens) >= seen for output, seen in pairs)

    def _matches(self) -> bool:
        outputs = self._job.outputs
        if len(outputs) != len(self._seen):
            return False
        if any(seen > len(output.tokens) + 1 for output, seen in zip(outputs, self._seen, strict=True)):
            return False
        self._start_checksum()
        return self._claimed == f"{self._checksum:08x}"

    def _start_checksum(self) -> None:
        job = self._job
        self._checksums = [zlib.crc32(job.outputs[n].tokens.ids[:seen], n) for n, seen in enumerate(self._seen)]
        self._checksum = sum(self._checksums, zlib.crc32(job.spec.fingerprint.encode())) % 2**32

    def _advance(self, position: list[int], advanced: set[int]) -> None:
        before, self._seen = self._seen, position
        if not self._checksums:
            self._start_checksum()
            return
        for index in advanced:
            old = self._checksums[index]
            new = zlib.crc32(self._job.outputs[index].tokens.ids[before[index] : position[index]], old)
            self._checksums[index], self._checksum = new, (self._checksum + new - old) % 2**32


async def watch(service: Service, id: str) -> Job:
    def make_interactive() -> Job:
        job = service.core.jobs.find(id)
        with suppress(OperationalError):  # a store that cannot be written must not stop reading
            service.core.jobs.make_interactive(job)
        return job

    return await service.call_on_job(id, make_interactive)


async def _wait(service: Service, id: str, deadline: float) -> None:
    with service.signals.listen(id) as listener:
        while (job := await watch(service, id)).status == "submitted":
            del job  # a queued job stays on disk, however many are waited for
            if not await listener.wait(deadline):
                return
    await service.ended(job, deadline)


async def _events(service: Service, caller: Caller, job: Job, events: _JobEvents) -> AsyncGenerator[bytes]:
    # After an error the coordinator is shutting down, and the reader will come back.
    with service.admission.reading(job), suppress(ApiError):
        async for part in events.until_the_end():
            yield part
        whole = await _look_up(service, caller, job.id)
        async for part in service.blobs.read(b"event: end\ndata: ", *whole, b"\n\n"):
            yield part


async def _look_up(service: Service, caller: Caller, id: str) -> list[Part]:
    """The job's JSON, in parts of which the request and the result may be blobs."""

    def look_up() -> tuple[Record, dict[str, Any]]:
        record = service.core.jobs.record(id)
        return record, _view(record, waiting_reasons(service.core, caller))

    record, view = await service.call_on_job(id, look_up)
    # A request may span lines, which an event may not. Inside JSON strings, line ends are escaped.
    request = await responses.without_saved(service, record) or [(record.request or b"null").translate(None, b"\r\n")]
    return [msgspec.json.encode(view)[:-1], b',"request":', *request, b',"result":', record.result or b"null", b"}"]


def waiting_reasons(core: Core, caller: Caller) -> Callable[[Record], str]:
    """What each queued job waits for, at this moment."""

    @cache  # it looks at every worker
    def reason(model: str | None, needed: int) -> str:
        key = core.catalog.key_of(model)
        if caller.is_operator or (key is not None and core.members.serving(key)):
            return core.rollouts.job_waits_for(key, needed)
        # Why there is none may name workers and their addresses, which are the operators' business.
        return f"a pipeline that serves {model or 'a model'}"

    return lambda record: reason(record.model, core.jobs.too_long_for_cache.get(record.id, 0))


def _view(record: Record, waits_for: Callable[[Record], str]) -> dict[str, Any]:
    return {
        "id": record.id,
        **user_field(record.owner),
        "status": record.status,
        "model": record.model,
        "system_fingerprint": record.fingerprint,
        "batch": record.batch,
        "preview": record.preview,
        "created_at": record.created,
        "started_at": record.started,
        "ended_at": record.ended,
        "progress": {"prompt_tokens": record.prompt_tokens, "completion_tokens": record.generated_tokens},
        "waiting_for": waits_for(record) if record.status == "submitted" else None,
        "error": record.problem and record.problem.body(),
    }
