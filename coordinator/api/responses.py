"""OpenAI's Responses API. A response is a chat job: a call, or with `background` one that outlives its request."""

import time
from collections.abc import AsyncGenerator, Iterable, Iterator
from contextlib import AsyncExitStack, aclosing
from dataclasses import replace
from functools import partial
from typing import Annotated, Literal

import msgspec
from fastapi import APIRouter, Query, Request, Response

from ...comm.messages import Delta
from ..access import Caller
from ..errors import ApiError, Problem, bad_request, cancelled, conflict, not_found
from ..protocol.job import Job
from ..protocol.replies import ChunkWriter, reply_cost, usage
from ..protocol.response_bodies import ResponseBody
from ..protocol.response_output import OutputWriter, State, output_items, read_reply, response, status_of
from ..protocol.response_request import Settings, in_own_words
from ..protocol.translation import Json
from ..service import responses
from ..service.pools import MEDIUM_BYTES
from ..service.responses import NewResponse, Stored
from ..service.service import Service
from .calls import Call, translated
from .http import CallerDep, EventStream, ServiceDep, event, page, read_body, spooled_json, takes
from .jobs import watch

router = APIRouter(prefix="/v1/responses", tags=["OpenAI"])

_STATUSES = {"submitted": "queued", "running": "in_progress", "failed": "failed", "cancelled": "cancelled"}


@router.post("", openapi_extra=takes(ResponseBody))
async def create_response(request: Request, service: ServiceDep, caller: CallerDep) -> Response:
    call = Call(request, service)
    job, settings, stream = await _submit(request, service, caller)
    if settings.background and stream:
        return await _watched(service, job.id, settings)
    if settings.background:
        queued = response(job.id, settings, _state(job, "queued"), [])
        return await service.pools.run(len(settings.echoed), spooled_json, queued)
    call.in_own_words = partial(in_own_words, settings)
    if stream:
        return await call.stream(job, _Events(service, job, settings).all())
    return await call.reply(job, lambda result: _finished(job.id, settings, _state(job, "", time.time()), result))


@router.post("/compact", include_in_schema=False)
@router.post("/input_tokens", include_in_schema=False)
async def refuse(request: Request) -> Response:
    """Otherwise these would be taken for ids, with a wrong method."""
    raise not_found(f"`{request.scope['path']}` is not supported.", "unsupported_route")


@router.get("/{id}")
async def get_response(
    service: ServiceDep,
    caller: CallerDep,
    id: str,
    stream: bool = False,
    starting_after: Annotated[int | None, Query(ge=0)] = None,
) -> Response:
    """With `stream`, its events: from the start, or those after a sequence number."""
    if not stream:
        return await responses.read(service, caller, id, _whole)
    settings, ended = await responses.read(
        service, caller, id, lambda stored: (stored.saved.settings, stored.record.ended)
    )
    if starting_after is not None and not settings.background:
        raise bad_request("Only a `background` response keeps the events to resume from.", "starting_after")
    return await _watched(service, id, settings, starting_after, ended)


@router.delete("/{id}")
async def delete_response(service: ServiceDep, caller: CallerDep, id: str) -> Response:
    """Its job goes too, and is cancelled if it has not ended."""
    await responses.find(service, caller, id)
    await service.call_on_job(id, partial(service.core.jobs.delete, id))
    return spooled_json({"id": id, "object": "response.deleted", "deleted": True})


@router.post("/{id}/cancel")
async def cancel_response(service: ServiceDep, caller: CallerDep, id: str) -> Response:
    """A response that has already ended stays as it is."""
    await responses.find(service, caller, id)
    await service.cancel(id)
    return await responses.read(service, caller, id, _whole)


@router.get("/{id}/input_items")
async def list_input_items(
    service: ServiceDep,
    caller: CallerDep,
    id: str,
    after: str | None = None,
    limit: Annotated[int, Query(ge=1, le=100)] = 20,
    order: Literal["asc", "desc"] = "desc",
) -> Response:
    """The conversation that it answers, with the items of previous responses."""

    def listed(stored: Stored) -> Response:
        items = msgspec.json.decode(stored.saved.items)[:: 1 if order == "asc" else -1]
        ids = [None, *(item["id"] for item in items)]
        if after not in ids:
            raise not_found(f"Response {id} has no input item {after!r}.", "item_not_found", "after")
        return page(items[ids.index(after) :], limit, dict)

    return await responses.read(service, caller, id, listed)


async def _submit(request: Request, service: Service, caller: Caller) -> tuple[Job, Settings, bool]:
    async with AsyncExitStack() as held:
        raw, body = await held.enter_async_context(read_body(request, service.pools, ResponseBody))
        new = await NewResponse.of(service, caller, body, len(raw))
        if len(raw) < new.size and len(raw) <= MEDIUM_BYTES:  # it takes its turn by the size of its conversation
            await held.aclose()
            await held.enter_async_context(service.pools.acquire(new.size))
        return *await new.submit(), body.stream


async def _watched(
    service: Service, id: str, settings: Settings, starting_after: int | None = None, ended: float | None = None
) -> Response:
    """A stream whose reader may hang up without cancelling the job."""
    job = await watch(service, id)
    if job.checked:
        service.admission.admit(job, job.spec)
    events = _Events(service, job, settings, starting_after, ended).all()
    return EventStream(events, must_disconnect=partial(service.admission.must_disconnect, job))


def _state(job: Job, status: str, ended: float | None = None) -> State:
    """Until a job has output, its model may be replaced."""
    has_begun = status != "queued" and (job.log or job.result is not None)
    fingerprint = job.spec.fingerprint if has_begun else None
    return State(status=status, model=job.model, created=job.created, ended=ended, fingerprint=fingerprint)


def _finished(id: str, settings: Settings, state: State, result: bytes) -> Json:
    reply = read_reply(result)
    state = replace(state, status=status_of(reply["choices"][0]["finish_reason"]), usage=reply["usage"])
    return response(id, settings, state, output_items(id, settings.tools, reply))


def _whole(stored: Stored) -> Response:
    record, settings = stored.record, stored.saved.settings
    state = State(
        status=_STATUSES.get(record.status, ""),
        model=record.model,
        created=record.created,
        ended=record.ended,
        fingerprint=record.fingerprint,
        problem=record.problem,
    )
    if record.result is None:
        return spooled_json(response(record.id, settings, state, []))
    return spooled_json(_finished(record.id, settings, state, stored.result()))


class _Events:
    """A response's events. They are written token by token, so each has the same number whenever it is read."""

    def __init__(
        self,
        service: Service,
        job: Job,
        settings: Settings,
        starting_after: int | None = None,
        ended: float | None = None,
    ) -> None:
        self._service = service
        self._job = job
        self._settings = settings
        self._seen = -1 if starting_after is None else starting_after
        self._ended = ended
        self._number = -1  # of the last event
        self._output = OutputWriter(job.id, settings.tools)
        self._usage: Json | None = None

    async def all(self) -> AsyncGenerator[bytes]:
        job, service = self._job, self._service
        try:
            with service.admission.reading(job), responses.holding(service, job.result):
                if self._settings.background:
                    yield await self._announce(_state(job, "queued"), "created", "queued")
                else:
                    yield await self._announce(_state(job, "in_progress"), "created")
                await service.begun(job)  # until then its model may be replaced, and its spec with it
                yield await self._announce(_state(job, "in_progress"), "in_progress")
                async with aclosing(self._follow()) as parts:
                    async for part in parts:
                        if part:
                            yield part
                yield await self._end()
        except ApiError as error:
            yield self._error(error.problem)

    async def _follow(self) -> AsyncGenerator[bytes]:
        job, service, log = self._job, self._service, self._job.log
        if log and (model := await service.made_by(job)):
            writer = ChunkWriter(job, model)

            def write(deltas: list[Delta]) -> bytes:
                return self._written(filter(None, map(writer.write, _token_by_token(deltas))))

            async for deltas in service.follow(job):
                if deltas and deltas[-1].ending:  # the last events repeat all the text
                    yield await service.pools.run(reply_cost(job), write, deltas)
                else:
                    yield await service.written(job, write, deltas)
            if job.log is not log:
                raise conflict("The model was replaced, so the response starts again. Retrieve it anew.", "restarted")
            if job.result is None:  # half a call comes back as text
                yield await service.pools.streams.run(lambda: self._written(writer.write_held()))
            self._usage = usage(job, writer.num_reasoning_tokens)
            return
        # Its tokens were not kept, or another tokenizer would read them.
        await service.ended(job)
        if job.result is not None and self._seen >= 0:
            raise conflict("Its model has been replaced, so this response can only be read from its start.", "replaced")
        if job.result is not None:
            yield await translated(service, job.result, self._replay)

    def _replay(self, result: bytes) -> bytes:
        reply = read_reply(result)
        self._usage = reply["usage"]
        return self._written(reply["choices"])

    def _written(self, choices: Iterable[Json]) -> bytes:
        return self._numbered(each for choice in choices for each in self._output.write(choice))

    async def _end(self) -> bytes:
        job = self._job
        if job.status == "cancelled":  # the API has no event for that
            raise ApiError(cancelled(job.id))
        if job.result is None:
            closing = self._numbered(self._output.break_off())
            if self._number + 1 < self._seen:  # its tokens are lost, but the reader must learn of the end
                self._number = self._seen
            return closing + await self._announce(replace(_state(job, "failed"), problem=job.problem), "failed")
        state = replace(_state(job, self._output.status, self._ended or time.time()), usage=self._usage)
        return await self._announce(state, state.status)

    async def _announce(self, state: State, *names: str) -> bytes:
        """The events that hold the whole response."""

        def write() -> bytes:
            whole = response(self._job.id, self._settings, state, self._output.items)
            return self._numbered({"type": f"response.{name}", "response": whole} for name in names)

        size = len(self._settings.echoed) + (reply_cost(self._job) if self._output.items else 0)
        return await self._service.pools.run(size, write)

    def _numbered(self, events: Iterable[Json]) -> bytes:
        parts = []
        for each in events:
            self._number += 1
            if self._number > self._seen:
                parts.append(event(each | {"sequence_number": self._number}, each["type"]))
        return b"".join(parts)

    def _error(self, problem: Problem) -> bytes:
        """It takes no number of its own, so a reader who resumes after it misses nothing.

        The `openai` package's type has the fields at the top, but the package raises only if they are under `error`.
        """
        body = problem.body()
        return event(body | {"type": "error", "error": body, "sequence_number": max(self._number, self._seen)}, "error")


def _token_by_token(deltas: list[Delta]) -> Iterator[Delta]:
    for delta in deltas:
        for at in range(len(delta.tokens) or 1):
            ending = delta.ending if at + 1 >= len(delta.tokens) else None
            yield Delta(delta.job, delta.index, delta.number + at, delta.tokens[at : at + 1], ending)
