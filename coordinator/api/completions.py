"""OpenAI's completions and chat. Each call is a job that lives as long as its caller stays connected."""

from collections.abc import AsyncGenerator, Iterable
from functools import partial
from itertools import chain
from typing import Any, TypeVar

from fastapi import APIRouter, Request, Response

from ...comm.messages import Delta
from ..errors import ApiError, cancelled
from ..protocol.bodies import ChatBody, CompletionBody, StreamOptions
from ..protocol.job import Job
from ..protocol.replies import ChatOpener, ChunkWriter, chunk, usage
from ..service.bridge import after
from ..service.service import Service
from . import http
from .http import EventStream, ServiceDep, SlowJson, event, is_proxied, read_body, takes, while_connected

router = APIRouter(prefix="/v1", tags=["OpenAI"])

Shape = TypeVar("Shape", CompletionBody, ChatBody)


@router.post("/completions", openapi_extra=takes(CompletionBody))
async def completions(request: Request, service: ServiceDep) -> Response:
    return await _answer(request, service, CompletionBody)


@router.post("/chat/completions", openapi_extra=takes(ChatBody))
async def chat_completions(request: Request, service: ServiceDep) -> Response:
    return await _answer(request, service, ChatBody)


async def _answer(request: Request, service: Service, shape: type[Shape]) -> Response:
    """The status line waits for the first token or the reply, so that a job that cannot run gets a real error.

    But a proxy cuts a silent call, so after a while it is sent anyway, and the body is kept alive.
    """
    stream_due, proxy_due = after(http.KEEP_ALIVE_SECONDS), after(3 * http.KEEP_ALIVE_SECONDS)
    job, stream = await _submit(request, service, shape)
    abandon = partial(service.abandon, job)
    try:
        if stream is None:
            await while_connected(request.receive, service.ended(job, proxy_due if is_proxied(request) else None))
        else:
            await while_connected(request.receive, service.begun(job, stream_due))
        ended = job.ended
        _raise_if_unsuccessful(job)
    except BaseException:
        abandon()
        raise
    if stream is not None:
        return EventStream(_chunks(service, job, stream), abandon, partial(service.admission.must_disconnect, job))
    if not ended:
        return SlowJson(_late_reply(service, job), closed=abandon)
    return service.blobs.response(job.result or b"")


async def _submit(request: Request, service: Service, shape: type[Shape]) -> tuple[Job, StreamOptions | None]:
    """The body, which may be large, is not kept while the job runs."""
    async with read_body(request, service.pools, shape) as (raw, body):
        return await service.submit(raw, body, attached=True), body.stream_options if body.stream else None


async def _late_reply(service: Service, job: Job) -> AsyncGenerator[bytes]:
    await service.ended(job)
    _raise_if_unsuccessful(job)
    async for part in service.blobs.read(job.result or b""):
        yield part


async def _chunks(service: Service, job: Job, options: StreamOptions) -> AsyncGenerator[bytes]:
    opener = ChatOpener()

    def events(deltas: list[Delta]) -> bytes:
        choices: Iterable[dict[str, Any]] = filter(None, map(writer.write, deltas))  # lazily, so that usage is current
        if job.spec.chat:
            choices = chain.from_iterable(map(opener.parts, choices))
        return b"".join(event(chunk(job, [choice]) | running_usage()) for choice in choices)

    def running_usage() -> dict[str, Any]:
        if options.include_usage and options.continuous_usage_stats:
            return {"usage": usage(job, writer.num_generated)}
        return {"usage": None} if options.include_usage and job.spec.chat else {}

    try:
        await service.begun(job)  # until then its model may be replaced, and its spec with it
        _raise_if_unsuccessful(job)
        writer = ChunkWriter(job, await service.call(service.core.catalog.require, job.model))
        with service.admission.reading(job):
            async for deltas in service.follow(job):
                if deltas:
                    yield await service.written(job, events, deltas)
        _raise_if_unsuccessful(job)
        if options.include_usage:
            yield event(chunk(job, []) | {"usage": usage(job)})
    except ApiError as error:
        yield event({"error": error.problem.body()})
    yield b"data: [DONE]\n\n"


def _raise_if_unsuccessful(job: Job) -> None:
    if job.status == "cancelled":
        raise ApiError(cancelled(job.id))
    if job.problem is not None:
        raise ApiError(job.problem)
