"""OpenAI's completions and chat."""

from collections.abc import AsyncGenerator
from contextlib import aclosing
from typing import TypeVar

from fastapi import APIRouter, Request, Response

from ..access import Caller
from ..errors import ApiError
from ..protocol.bodies import ChatBody, CompletionBody, StreamOptions
from ..protocol.job import Job
from ..service.service import Service
from .calls import Call, chunks
from .http import CallerDep, ServiceDep, event, read_body, takes

router = APIRouter(prefix="/v1", tags=["OpenAI"])

Shape = TypeVar("Shape", CompletionBody, ChatBody)


@router.post("/completions", openapi_extra=takes(CompletionBody))
async def completions(request: Request, service: ServiceDep, caller: CallerDep) -> Response:
    return await _answer(request, service, caller, CompletionBody)


@router.post("/chat/completions", openapi_extra=takes(ChatBody))
async def chat_completions(request: Request, service: ServiceDep, caller: CallerDep) -> Response:
    return await _answer(request, service, caller, ChatBody)


async def _answer(request: Request, service: Service, caller: Caller, shape: type[Shape]) -> Response:
    call = Call(request, service)
    job, stream = await _submit(request, service, caller, shape)
    return await (call.reply(job) if stream is None else call.stream(job, _events(service, job, stream)))


async def _submit(
    request: Request, service: Service, caller: Caller, shape: type[Shape]
) -> tuple[Job, StreamOptions | None]:
    """The body, which may be large, is not kept while the job runs."""
    async with read_body(request, service.pools, shape) as (raw, body):
        job = await service.submit(raw, body, owner=caller.user, attached=True)
        return job, body.stream_options if body.stream else None


async def _events(service: Service, job: Job, options: StreamOptions) -> AsyncGenerator[bytes]:
    try:
        async with aclosing(chunks(service, job, options, event)) as parts:
            async for part in parts:
                yield part
    except ApiError as error:
        yield event({"error": error.problem.body()})
    yield b"data: [DONE]\n\n"
