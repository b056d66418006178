"""What the routes share: JSON bodies in and out, lists, server-sent events, and client disconnects."""

import asyncio
import codecs
import math
import time
from collections.abc import AsyncGenerator, AsyncIterator, Awaitable, Callable, Sequence
from contextlib import aclosing, asynccontextmanager, suppress
from functools import partial
from tempfile import SpooledTemporaryFile, TemporaryFile
from typing import IO, Annotated, Any, TypeVar

import msgspec
from fastapi import Depends, Request, Response
from fastapi.responses import StreamingResponse
from pydantic import BaseModel
from starlette.requests import ClientDisconnect
from starlette.types import Receive, Scope, Send

from ..access import OPERATORS, Caller
from ..errors import ApiError, Problem, bad_request
from ..protocol.bodies import Shape, check_body
from ..protocol.json_limits import decode_json
from ..service.pools import Pools
from ..service.service import Service

T = TypeVar("T")

KEEP_ALIVE_SECONDS = 15.0  # nginx and most load balancers cut a connection that is silent for 60

_PROXY_HEADERS = ("forwarded", "via", "x-forwarded-for", "x-real-ip")
_HEADERS = {401: {"WWW-Authenticate": "Bearer"}, 429: {"Retry-After": "1"}}

SPOOLED_BYTES = 32 << 10  # of a body in memory. A larger one waits on disk for its turn to be decoded
_PIECE_BYTES = 64 << 10
_INLINE_BYTES = 4096  # for less, the trip to a thread would cost more than the work


async def _service(request: Request) -> Service:
    service: Service = request.app.state.service
    return service


async def _caller(request: Request) -> Caller:
    caller: Caller = request.scope["caller"]
    return caller


ServiceDep = Annotated[Service, Depends(_service)]
CallerDep = Annotated[Caller, Depends(_caller)]


async def _listed_owner(caller: CallerDep, user: str | None = None) -> str | None:
    """Whose items a list holds, or None for everyone's. An empty `user` names the operators."""
    if caller.is_operator:
        return user
    if user not in (None, caller.user):
        raise ApiError(Problem(403, "Only an operator's key can name another `user`.", "operator_only", "user"))
    return caller.user


ListedOwnerDep = Annotated[str | None, Depends(_listed_owner)]


def user_field(owner: str) -> dict[str, str | None]:
    return {"user": None if owner == OPERATORS else owner}


class Json(Response):
    media_type = "application/json"

    def render(self, content: Any) -> bytes:
        return msgspec.json.encode(content)


def problem_response(problem: Problem, path: str) -> Response:
    return Json(_error_body(problem, path), problem.status, _HEADERS.get(problem.status))


def _error_body(problem: Problem, path: str) -> dict[str, Any]:
    """In the format of the API that the path belongs to."""
    return problem.anthropic_body() if f"{path}/".startswith("/v1/messages/") else {"error": problem.body()}


def page(found: Sequence[T], limit: int, view: Callable[[T], dict[str, Any]]) -> Response:
    """One page of a list in OpenAI's format. `found` has one item over the limit if there are more."""
    data = [view(item) for item in found[:limit]]
    first, last = (data[0]["id"], data[-1]["id"]) if data else ("", "")
    return Json({"object": "list", "data": data, "first_id": first, "last_id": last, "has_more": len(found) > limit})


def takes(*shapes: type[BaseModel]) -> dict[str, Any]:
    """The OpenAPI entry for a body that its route reads with `read_body`."""
    schemas = [{"$ref": f"#/components/schemas/{shape.__name__}"} for shape in shapes]
    schema = schemas[0] if len(schemas) == 1 else {"anyOf": schemas}
    return {"requestBody": {"required": True, "content": {"application/json": {"schema": schema}}}}


async def while_connected(receive: Receive, work: Awaitable[T]) -> T:
    """Raises `ClientDisconnect`, and cancels the work, if the caller disconnects. The body must have been read."""

    async def disconnect() -> None:
        while (await receive())["type"] != "http.disconnect":
            pass
        timeout.reschedule(0)

    try:
        async with asyncio.timeout(None) as timeout:
            listening = asyncio.create_task(disconnect())
            try:
                return await work
            finally:
                listening.cancel()
    except TimeoutError:
        if timeout.expired():
            raise ClientDisconnect from None
        raise


def event(data: Any, name: str | None = None, id: str | None = None) -> bytes:
    fields = "".join(f"{field}: {value}\n" for field, value in (("event", name), ("id", id)) if value is not None)
    return fields.encode() + b"data: " + msgspec.json.encode(data) + b"\n\n"


def is_proxied(request: Request) -> bool:
    """Stock nginx adds no header. Before 1.29.7 it speaks HTTP/1.0, which clients do not."""
    return request.scope["http_version"] == "1.0" or any(name in request.headers for name in _PROXY_HEADERS)


class _KeptAlive(Response):
    """Sends `filler` while it has nothing else to send, and notices a disconnect. `closed` is called however it ends.

    While its reader is stalled, it asks `must_disconnect` now and then whether to disconnect that reader.
    """

    filler: bytes

    def __init__(
        self,
        parts: AsyncGenerator[bytes],
        closed: Callable[[], object] = lambda: None,
        must_disconnect: Callable[[], bool] = lambda: False,
    ) -> None:
        self.status_code = 200
        self.background = None
        self.init_headers({"Cache-Control": "no-cache", "X-Accel-Buffering": "no"})
        self._parts = parts
        self._closed = closed
        self._sent_at = time.monotonic()
        self._may_fill = True
        self._must_disconnect = must_disconnect
        self._waiting_since = math.inf  # for the reader to take a part

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        try:
            with suppress(ClientDisconnect):
                await while_connected(receive, self._send_all(send, scope["path"]))
        finally:
            self._closed()

    async def _send_all(self, send: Send, path: str) -> None:
        await send({"type": "http.response.start", "status": self.status_code, "headers": self.raw_headers})
        cut = asyncio.timeout(None)
        filling, watching = asyncio.create_task(self._fill(send)), asyncio.create_task(self._watch_reader(cut))
        try:
            async with cut, aclosing(self._parts) as parts:
                async for part in parts:
                    self._may_fill, self._waiting_since = False, time.monotonic()
                    await self._send(send, part)
                    self._waiting_since = math.inf
                    self._may_fill = part.endswith(b"\n\n")  # never inside an event or a JSON value
        except TimeoutError:
            if not cut.expired():
                raise
            return
        except ApiError as error:
            # The status is already sent. An unterminated body makes a client raise, not take the error for a reply.
            await self._send(send, msgspec.json.encode(_error_body(error.problem, path)))
            return
        finally:
            filling.cancel()
            watching.cancel()
        await send({"type": "http.response.body"})

    async def _fill(self, send: Send) -> None:
        while True:
            quiet_since = self._sent_at
            await asyncio.sleep(quiet_since + KEEP_ALIVE_SECONDS - time.monotonic())
            if self._sent_at == quiet_since:
                await self._send(send, self.filler if self._may_fill else b"")

    async def _watch_reader(self, cut: asyncio.Timeout) -> None:
        while self._waiting_since > time.monotonic() - KEEP_ALIVE_SECONDS or not self._must_disconnect():
            await asyncio.sleep(KEEP_ALIVE_SECONDS / 3)
        cut.reschedule(0)

    async def _send(self, send: Send, body: bytes) -> None:
        self._sent_at = time.monotonic()
        await send({"type": "http.response.body", "body": body, "more_body": True})


class EventStream(_KeptAlive):
    media_type = "text/event-stream"
    filler = b":\n\n"  # a comment


class SlowJson(_KeptAlive):
    media_type = Json.media_type
    filler = b"\n"


@asynccontextmanager
async def read_body(
    request: Request, pools: Pools, shape: type[Shape] | Callable[[Any], Shape]
) -> AsyncIterator[tuple[bytes, Shape]]:
    """Yields the raw and the validated body. Do costly work inside the block, but never wait for a job.

    The content type is not asked for, since `curl -d` gets it wrong.
    """
    check = partial(check_body, shape=shape) if isinstance(shape, type) else shape
    with SpooledTemporaryFile(SPOOLED_BYTES) as file:
        size = await receive_into(file, request)
        async with pools.acquire(size):
            yield _checked(file, check) if size <= _INLINE_BYTES else await pools.run(size, _checked, file, check)


async def receive_into(file: IO[bytes], request: Request) -> int:
    """Returns the body's size. Unlike `request.stream()`, it keeps nothing while it waits for more."""
    more = True
    while more:
        message = await request.receive()
        if message["type"] == "http.disconnect":
            raise ClientDisconnect
        more = message.get("more_body", False)
        try:
            # On the event loop, into the page cache: waiting for a thread would let every caller's data pile up.
            file.write(message.pop("body", b""))
            file.flush()
        except OSError as error:
            raise temporary_file_error(error) from None
    return file.tell()


def spooled_json(value: object) -> Response:
    """A long reply waits on disk, since its caller may never read it."""
    data = msgspec.json.encode(value)
    if len(data) <= _PIECE_BYTES:
        return Response(data, media_type=Json.media_type)
    try:
        file = TemporaryFile()  # noqa: SIM115
        file.write(data)
        file.seek(0)
    except OSError as error:
        raise temporary_file_error(error) from None

    async def pieces() -> AsyncIterator[bytes]:
        with file:
            while piece := file.read(_PIECE_BYTES):
                yield piece

    return StreamingResponse(pieces(), headers={"Content-Length": str(len(data))}, media_type=Json.media_type)


def temporary_file_error(error: OSError) -> ApiError:
    return ApiError(Problem(503, f"The coordinator cannot write a temporary file: {error}."))


def _checked(file: IO[bytes], check: Callable[[Any], Shape]) -> tuple[bytes, Shape]:
    size = file.tell()
    file.seek(0)
    if file.read(len(codecs.BOM_UTF8)) != codecs.BOM_UTF8:
        file.seek(0)
    raw = file.read(size)  # without a size, it would be copied once more
    try:
        data = decode_json(raw)
    except ValueError as error:
        raise bad_request(f"The request's body is not valid JSON: {error}.") from None
    return raw, check(data)
