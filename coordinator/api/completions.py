"""OpenAI's completions and chat. Each call is a job that lives as long as its caller stays on the line."""

from collections.abc import AsyncGenerator, Iterable
from functools import partial
from itertools import chain
from typing import Any

from fastapi import APIRouter, Request, Response

from ...comm.messages import Delta
from ..errors import ApiError, cancelled
from ..jobs.job import Job
from ..text.bodies import ChatBody, CompletionBody, StreamOptions, check_body
from ..text.chat_stream import ChatOpener
from ..text.replies import ChunkWriter, chunk, usage
from .http import EventStream, Json, event, read_json, takes, while_connected
from .service import Served, Service, written

router = APIRouter(prefix="/v1", tags=["OpenAI"])


@router.post("/completions", openapi_extra=takes(CompletionBody))
async def completions(request: Request, service: Served) -> Response:
    return await _answer(request, service, CompletionBody)


@router.post("/chat/completions", openapi_extra=takes(ChatBody))
async def chat_completions(request: Request, service: Served) -> Response:
    return await _answer(request, service, ChatBody)


async def _answer(request: Request, service: Service, shape: type[CompletionBody | ChatBody]) -> Response:
    raw, data = await read_json(request)
    body = check_body(data, shape)
    job = await service.submit(raw, body, attached=True)
    abandon = partial(service.abandon, job)
    try:
        # A stream's status line waits for its first token, so that a job that cannot run gets a real error.
        await while_connected(request.receive, _begun(service, job) if body.stream else service.ended(job))
        _raise_if_unsuccessful(job)
    except BaseException:
        abandon()
        raise
    if body.stream:
        return EventStream(_chunks(service, job, body.stream_options), closed=abandon)
    return Response(job.result, media_type=Json.media_type)


async def _begun(service: Service, job: Job) -> None:
    async for deltas in service.follow(job):
        if deltas:
            return


async def _chunks(service: Service, job: Job, options: StreamOptions) -> AsyncGenerator[bytes]:
    writer = ChunkWriter(job, await service.call(service.core.catalog.require, job.model))
    opener = ChatOpener()

    def events(deltas: list[Delta]) -> bytes:
        choices: Iterable[dict[str, Any]] = filter(None, map(writer.write, deltas))  # lazily, so that usage keeps step
        if job.plan.chat:
            choices = chain.from_iterable(map(opener.parts, choices))
        return b"".join(event(chunk(job, [choice]) | running_usage()) for choice in choices)

    def running_usage() -> dict[str, Any]:
        if options.include_usage and options.continuous_usage_stats:
            return {"usage": usage(job, writer.generated)}
        return {"usage": None} if options.include_usage and job.plan.chat else {}

    try:
        async for deltas in service.follow(job):
            yield await written(events, deltas)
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
