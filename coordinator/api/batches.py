"""OpenAI's batches."""

import asyncio
import re
import time
from functools import partial
from typing import Annotated, Any, Literal

from fastapi import APIRouter, Query, Request, Response
from pydantic import Field

from ..batches.jsonl import error_line
from ..errors import bad_request
from ..protocol.bodies import Body, Name, at_most
from ..protocol.job import ENDED
from ..store.batches import Batch, BatchOptions, BatchStore, Endpoint, Progress, Stop
from ..store.files import new_id
from ..topics import NEW_BATCH
from .files import Lifetime
from .http import CallerDep, Json, ListedOwnerDep, ServiceDep, page, read_body, takes, user_field

router = APIRouter(prefix="/v1/batches", tags=["OpenAI"])

_UNITS = {"s": 1, "m": 60, "h": 3600, "d": 86400}
_LONGEST_WINDOW_DAYS = 30
_MOST_ERRORS = 100

Metadata = dict[Annotated[str, Field(max_length=64)], Annotated[str, Field(max_length=512)]]


class Expiry(Body):
    anchor: Literal["created_at"]
    seconds: Lifetime


class BatchBody(Body):
    input_file_id: Name
    endpoint: Endpoint
    completion_window: str = Field(max_length=64, examples=["24h"])
    metadata: Annotated[Metadata, Field(max_length=16), at_most(16, "pairs")] | None = None
    output_expires_after: Expiry | None = None


@router.post("", openapi_extra=takes(BatchBody))
async def create_batch(request: Request, service: ServiceDep, caller: CallerDep) -> Response:
    async with read_body(request, service.pools, BatchBody) as (_, body):
        now = time.time()
    options = BatchOptions(
        endpoint=body.endpoint,
        window=body.completion_window,
        created=now,
        expires=now + _seconds(body.completion_window),
        metadata=body.metadata,
        output_seconds=body.output_expires_after.seconds if body.output_expires_after else None,
    )
    batch = Batch(new_id("batch_"), body.input_file_id, options, Progress(), owner=caller.user)

    def add() -> None:  # as one call, so that the file cannot be deleted between the two
        if service.files.find(batch.input_file, time.time(), caller.sees, "input_file_id").purpose != "batch":
            raise bad_request(f"{batch.input_file} holds a batch's results, not requests.", "input_file_id")
        service.batches.add(batch)
        service.signals.notify(NEW_BATCH)

    await service.call(add)
    return Json(await asyncio.to_thread(_view, service.batches, batch))


@router.get("")
async def list_batches(
    service: ServiceDep,
    owner: ListedOwnerDep,
    after: str | None = None,
    limit: Annotated[int, Query(ge=1, le=100)] = 20,
) -> Response:
    store = service.batches
    found = await asyncio.to_thread(store.page, after or None, limit + 1, owner)
    return await asyncio.to_thread(page, found, limit, partial(_view, store))


@router.get("/{id}")
async def get_batch(service: ServiceDep, caller: CallerDep, id: str) -> Response:
    return Json(await asyncio.to_thread(lambda: _view(service.batches, service.batches.find(id, caller.sees))))


@router.get("/{id}/errors")
async def errors_so_far(service: ServiceDep, caller: CallerDep, id: str) -> Response:
    """Not OpenAI's. The first 100 errors that are yet to be written to the error file, as its lines."""

    def lines() -> bytes:
        batch = service.batches.find(id, caller.sees)
        return b"".join(error_line(batch, it) for it in service.batches.outcomes(id, _MOST_ERRORS, only_failed=True))

    return Response(await asyncio.to_thread(lines), media_type="application/jsonl")


@router.post("/{id}/cancel")
async def cancel_batch(service: ServiceDep, caller: CallerDep, id: str) -> Response:
    """What has finished is kept. A batch whose requests have all ended stays as it is."""

    def stop() -> Batch:
        batch = service.batches.stop(id, Stop("cancelled", time.time()), caller.sees)
        service.signals.notify(id)
        return batch

    return Json(await asyncio.to_thread(_view, service.batches, await service.call(stop)))


def _seconds(window: str) -> int:
    """OpenAI has only 24h, but a small cluster can need longer."""
    match = re.fullmatch(r"([0-9]{1,7})([smhd])", window)
    seconds = int(match[1]) * _UNITS[match[2]] if match else 0
    if not 0 < seconds <= _LONGEST_WINDOW_DAYS * _UNITS["d"]:
        message = f"`completion_window` must be a time such as '24h', '90m' or '7d', up to {_LONGEST_WINDOW_DAYS} days."
        raise bad_request(message, "completion_window")
    return seconds


def _view(store: BatchStore, batch: Batch) -> dict[str, Any]:
    options, progress = batch.options, batch.progress
    times = {
        "created_at": options.created,
        "expires_at": options.expires,
        "in_progress_at": progress.started,
        "finalizing_at": progress.finalizing,
        "cancelling_at": batch.stop.time if batch.stop and batch.stop.reason == "cancelled" else None,
    }
    view: dict[str, Any] = {
        "id": batch.id,
        "object": "batch",
        "endpoint": options.endpoint,
        "input_file_id": batch.input_file,
        "completion_window": options.window,
        "status": batch.status,
        **_counts(store, batch),
        "metadata": options.metadata,
        **user_field(batch.owner),
    }
    if progress.phase == "done":
        times[f"{batch.status}_at"] = progress.ended
        view |= _ending(progress)
    return view | {name: int(at) for name, at in times.items() if at is not None}


def _counts(store: BatchStore, batch: Batch) -> dict[str, Any]:
    """OpenAI does not count cancelled or expired requests apart, so `failed` includes `stopped_requests`."""
    progress = batch.progress
    if progress.phase == "done":
        completed, failed = (output.lines if output else 0 for output in (progress.results, progress.errors))
        stopped = progress.stopped
    else:
        jobs = store.count_jobs(batch.id, ENDED)
        completed, failed = jobs["finished"], progress.refused + jobs["failed"] + jobs["cancelled"]
        stopped = progress.skipped + jobs["cancelled"]
    total = 0 if progress.phase == "counting" else progress.total
    counts = {"request_counts": {"total": total, "completed": completed, "failed": failed}}
    return counts if stopped is None else counts | {"stopped_requests": stopped}


def _ending(progress: Progress) -> dict[str, Any]:
    if problem := progress.problem:
        error = {"code": problem.code, "message": problem.message, "param": problem.param}
        return {"errors": {"object": "list", "data": [error | {"line": progress.cursor.line or None}]}}
    usage = {
        "input_tokens": progress.input_tokens,
        "input_tokens_details": {"cached_tokens": progress.cached_tokens},
        "output_tokens": progress.output_tokens,
        "output_tokens_details": {"reasoning_tokens": progress.reasoning_tokens},
        "total_tokens": progress.input_tokens + progress.output_tokens,
    }
    outputs = {"output_file_id": progress.results, "error_file_id": progress.errors}
    return {"usage": usage} | {name: output.file for name, output in outputs.items() if output and output.lines}
