"""A call: a job that lives as long as its caller stays connected. Every route that answers with a reply makes one.

The status line waits for the first token or the reply, so that a job that cannot run gets a real error. But a proxy
cuts a silent call, so after a while it is sent anyway, and the body is kept alive.
"""

from collections.abc import AsyncGenerator, Awaitable, Callable, Iterable
from functools import partial
from itertools import chain
from typing import TypeVar

import msgspec
from fastapi import Request, Response

from ...comm.messages import Delta
from ..errors import ApiError, Problem, cancelled, reworded
from ..protocol.bodies import StreamOptions
from ..protocol.job import Job
from ..protocol.replies import ChatOpener, ChunkWriter, Json, chunk, token_counts, usage
from ..service.bridge import after
from ..service.pools import MEDIUM_BYTES
from ..service.service import Service
from ..store.files import is_blob
from . import http
from .http import EventStream, SlowJson, is_proxied, spooled_json, while_connected

T = TypeVar("T")
Translate = Callable[[bytes], object]  # from the JSON of OpenAI's reply to another API's. It runs on a thread


class Call:
    """Make it when the request arrives, since a proxy counts the silence from then."""

    def __init__(self, request: Request, service: Service) -> None:
        self.in_own_words: Callable[[Problem], Problem] = lambda problem: problem  # for the job's error
        self._request = request
        self._service = service
        self._stream_due = after(http.KEEP_ALIVE_SECONDS)
        self._reply_due = after(3 * http.KEEP_ALIVE_SECONDS) if is_proxied(request) else None

    async def stream(self, job: Job, events: AsyncGenerator[bytes], filler: bytes = EventStream.filler) -> Response:
        """`events` makes server-sent events of `chunks` and of their `ApiError`. `filler` fills pauses."""
        service = self._service
        await self._wait(job, service.begun(job, self._stream_due))
        stream = EventStream(events, partial(service.abandon, job), partial(service.admission.must_disconnect, job))
        stream.filler = filler
        return stream

    async def reply(self, job: Job, translate: Translate | None = None) -> Response:
        service = self._service
        if not await self._wait(job, service.ended(job, self._reply_due)):
            return SlowJson(self._late_reply(job, translate), closed=partial(service.abandon, job))
        if translate is None:
            return service.blobs.response(job.result or b"")
        try:
            return await translated(service, job.result or b"", lambda reply: spooled_json(translate(reply)))
        finally:
            service.abandon(job)

    async def _wait(self, job: Job, until: Awaitable[None]) -> bool:
        """Returns whether the job has finished."""
        try:
            await while_connected(self._request.receive, until)
            ended = job.ended
            self._raise_if_unsuccessful(job)
        except BaseException:
            self._service.abandon(job)
            raise
        return ended

    async def _late_reply(self, job: Job, translate: Translate | None) -> AsyncGenerator[bytes]:
        service = self._service
        await service.ended(job)
        self._raise_if_unsuccessful(job)
        if translate is not None:
            yield await translated(service, job.result or b"", lambda reply: msgspec.json.encode(translate(reply)))
            return
        async for part in service.blobs.read(job.result or b""):
            yield part

    def _raise_if_unsuccessful(self, job: Job) -> None:
        with reworded(self.in_own_words):
            raise_if_unsuccessful(job)


async def translated(service: Service, result: bytes, translate: Callable[[bytes], T]) -> T:
    """Reads a finished job's `result` and translates it, on a thread, since it may be long."""
    size = MEDIUM_BYTES + 1 if is_blob(result) else len(result)
    return await service.pools.run(size, lambda: translate(service.files.whole(result)))


async def chunks(
    service: Service, job: Job, options: StreamOptions, encode: Callable[[Json], bytes]
) -> AsyncGenerator[bytes]:
    """Passes each of a job's OpenAI chunks to `encode`, in order and maybe on a thread, and yields what that returns.

    With `include_usage`, the last chunk has the usage and no choices. Raises `ApiError` if the job does not finish.
    """

    def write(deltas: list[Delta]) -> bytes:
        choices: Iterable[Json] = filter(None, map(writer.write, deltas))  # lazily, so that usage is current
        if job.spec.chat:
            choices = chain.from_iterable(map(opener.parts, choices))
        return b"".join(encode(chunk(job, [choice]) | running_usage()) for choice in choices)

    def running_usage() -> Json:
        if options.include_usage and options.continuous_usage_stats:
            return {"usage": token_counts(job, writer.num_generated)}
        return {"usage": None} if options.include_usage and job.spec.chat else {}

    await service.begun(job)  # until then its model may be replaced, and its spec with it
    raise_if_unsuccessful(job)
    assert job.made_by is not None  # a call's job is never loaded from the store, so it has kept that
    opener, writer = ChatOpener(job.spec.may_call), ChunkWriter(job, job.made_by)
    with service.admission.reading(job):
        async for deltas in service.follow(job):
            if deltas and (part := await service.written(job, write, deltas)):
                yield part
    raise_if_unsuccessful(job)
    if options.include_usage and (part := encode(chunk(job, []) | {"usage": usage(job, writer.num_reasoning_tokens)})):
        yield part


def raise_if_unsuccessful(job: Job) -> None:
    if job.status == "cancelled":
        raise ApiError(cancelled(job.id))
    if job.problem is not None:
        raise ApiError(job.problem)
