"""Jobs that outlive the request that made them."""

import asyncio
from collections.abc import AsyncGenerator, Callable
from contextlib import suppress
from functools import cache, partial
from typing import Annotated, Any

import msgspec
from fastapi import APIRouter, Header, Query, Request, Response
from sqlalchemy.exc import OperationalError

from ..core import Core
from ..errors import ApiError
from ..jobs.job import Job, Status
from ..protocol.bodies import ChatBody, CompletionBody, parse_body
from ..store.jobs import Record
from .http import EventStream, Json, takes, while_connected
from .job_events import JobEvents
from .reading import read_body
from .service import Served, Service
from .signals import after

router = APIRouter(prefix="/jobs", tags=["Jobs"])


@router.post("", status_code=202, openapi_extra=takes(CompletionBody, ChatBody))
async def submit(
    request: Request, service: Served, idempotency_key: Annotated[str | None, Header(max_length=255)] = None
) -> Response:
    async with read_body(request, service.pools, parse_body) as (raw, body):
        job = await service.submit(raw, body, attached=False, idempotency_key=idempotency_key or None)
    return Json({"id": job.id, "status": job.status}, 202)


@router.get("")
async def list_jobs(
    service: Served,
    status: Status | None = None,
    model: str | None = None,
    batch: str | None = None,
    search: Annotated[str | None, Query(max_length=100)] = None,
    after: str | None = None,
    limit: Annotated[int, Query(ge=1, le=1000)] = 50,
) -> Response:
    """Newest first. For the next page, pass the last job's id as `after`."""
    # Not on the core's thread, which a search of every job would hold up.
    records = await asyncio.to_thread(service.core.ledger.store.page, status, model, after, limit + 1, batch, search)

    def page(core: Core) -> list[dict[str, Any]]:
        if after is not None:
            core.ledger.record(after)
        waits_for = waiting_reasons(core)
        return [_view(core.ledger.with_progress(record), waits_for) for record in records]

    views = await service.call(page, service.core)
    return Json({"object": "list", "data": views[:limit], "has_more": len(views) > limit})


@router.get("/counts")
async def count_jobs(
    service: Served,
    model: str | None = None,
    batch: str | None = None,
    search: Annotated[str | None, Query(max_length=100)] = None,
) -> Response:
    """How many jobs of each status the list has under these filters."""
    return Json(await asyncio.to_thread(service.core.ledger.store.counts, model, batch, search))


@router.get("/{id}")
async def get_job(
    request: Request, service: Served, id: str, wait: Annotated[float, Query(ge=0, le=86400)] = 0
) -> Response:
    """With `wait`, answers when the job has ended or so many seconds have passed."""
    if wait:
        await while_connected(request.receive, _wait(service, id, after(wait)))
    return service.blobs.response(*await _look_up(service, id))


@router.post("/{id}/cancel")
async def cancel(service: Served, id: str) -> Response:
    """A job that has already ended stays as it is."""
    await service.cancel(id)
    return service.blobs.response(*await _look_up(service, id))


@router.get("/{id}/events")
async def events(service: Served, id: str, last_event_id: Annotated[str, Header()] = "") -> Response:
    """`status` events, `tokens` events that hold OpenAI chunks, and last an `end` event with the whole job.

    After a `reset` event the tokens so far do not count, and come again from the start.
    """
    job = await _watch(service, id)
    if job.planned:
        service.callers.admit(job, job.plan)
    parts = _events(service, job, JobEvents(service, job, last_event_id))
    return EventStream(parts, must_go=partial(service.callers.must_go, job))


async def _watch(service: Service, id: str) -> Job:
    def make_interactive() -> Job:
        job = service.core.ledger.find(id)
        with suppress(OperationalError):  # a store that cannot be written must not stop reading
            service.core.ledger.make_interactive(job)
        return job

    return await service.call_on_job(id, make_interactive)


async def _wait(service: Service, id: str, deadline: float) -> None:
    with service.signals.listen(id) as listener:
        while (job := await _watch(service, id)).status == "submitted":
            del job  # a queued job stays on disk, however many are waited for
            if not await listener.wait(deadline):
                return
    await service.ended(job, deadline)


async def _events(service: Service, job: Job, events: JobEvents) -> AsyncGenerator[bytes]:
    # After an error the coordinator is shutting down, and the reader will come back.
    with service.callers.reading(job), suppress(ApiError):
        async for part in events.until_the_end():
            yield part
        async for part in service.blobs.read(b"event: end\ndata: ", *await _look_up(service, job.id), b"\n\n"):
            yield part


async def _look_up(service: Service, id: str) -> list[bytes]:
    """The job's JSON, in parts of which the request and the result may be blobs."""
    core = service.core
    record, view = await service.call_on_job(
        id, lambda: (it := core.ledger.record(id), _view(it, waiting_reasons(core)))
    )
    # A request may span lines, which an event may not. Inside JSON strings, line ends are escaped.
    request = (record.request or b"null").translate(None, b"\r\n")
    return [msgspec.json.encode(view)[:-1], b',"request":', request, b',"result":', record.result or b"null", b"}"]


def waiting_reasons(core: Core) -> Callable[[Record], str]:
    """What each queued job waits for, at this moment."""
    reason = cache(core.members.job_waits_for)  # it looks at every worker
    return lambda record: reason(record.model, core.ledger.passed_over.get(record.id, 0))


def _view(record: Record, waits_for: Callable[[Record], str]) -> dict[str, Any]:
    return {
        "id": record.id,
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
