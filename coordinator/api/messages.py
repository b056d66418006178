"""Anthropic's Messages API. A request is translated to a chat, which is the job, and its reply is translated back."""

from collections.abc import AsyncGenerator
from contextlib import aclosing

import msgspec
from fastapi import APIRouter, Request, Response

from ..access import Caller
from ..errors import ApiError, reworded
from ..protocol.anthropic_bodies import CountTokensBody, MessagesBody
from ..protocol.anthropic_reply import MessageWriter
from ..protocol.anthropic_request import Translation
from ..protocol.bodies import ChatBody, StreamOptions, check_body
from ..protocol.job import Job
from ..service.service import Service
from .calls import Call, chunks
from .http import CallerDep, Json, ServiceDep, event, read_body, takes

router = APIRouter(prefix="/v1/messages", tags=["Anthropic"])

_PING = event({"type": "ping"}, "ping")


@router.post("", openapi_extra=takes(MessagesBody))
async def create_message(request: Request, service: ServiceDep, caller: CallerDep) -> Response:
    call = Call(request, service)
    job, writer, stream = await _submit(request, service, caller, call)
    if stream:
        return await call.stream(job, _events(service, call, job, writer), _PING)
    return await call.reply(job, writer.message)


@router.post("/count_tokens", openapi_extra=takes(CountTokensBody))
async def count_tokens(request: Request, service: ServiceDep) -> Response:
    async with read_body(request, service.pools, CountTokensBody) as (raw, body):
        model = await service.call(service.core.catalog.require, body.model)
        translation = await service.pools.run(len(raw), Translation, body)
        with reworded(translation.in_own_words):
            count = await service.pools.run(len(raw), lambda: model.count_chat(check_body(translation.chat, ChatBody)))
    return Json({"input_tokens": count})


async def _submit(request: Request, service: Service, caller: Caller, call: Call) -> tuple[Job, MessageWriter, bool]:
    """The body, which may be large, is not kept while the job runs."""
    async with read_body(request, service.pools, MessagesBody) as (raw, body):
        translation = await service.pools.run(len(raw), Translation, body)
        call.in_own_words = translation.in_own_words
        with reworded(translation.in_own_words):
            stored, chat = await service.pools.run(len(raw), _as_chat, translation)
            job = await service.submit(stored, chat, owner=caller.user, attached=True)
    omit_thinking = body.thinking is not None and body.thinking.display == "omitted"
    return job, MessageWriter(body.max_tokens, omit_thinking), body.stream


def _as_chat(translation: Translation) -> tuple[bytes, ChatBody]:
    return msgspec.json.encode(translation.chat), check_body(translation.chat, ChatBody)


async def _events(service: Service, call: Call, job: Job, writer: MessageWriter) -> AsyncGenerator[bytes]:
    def encode(chunk: dict[str, object]) -> bytes:
        return b"".join(event(each, each["type"]) for each in writer.events(chunk))

    yield event(writer.start(job.id, job.model, job.spec.num_prompt_tokens if job.checked else 0), "message_start")
    try:
        async with aclosing(chunks(service, job, StreamOptions(include_usage=True), encode)) as parts:
            async for part in parts:
                yield part
    except ApiError as error:
        yield event(call.in_own_words(error.problem).anthropic_body(), "error")
