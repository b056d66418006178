"""HTTP details that the routes share: JSON in and out, server-sent events, and callers who hang up."""

import asyncio
import math
import time
from collections.abc import AsyncGenerator, Awaitable, Callable
from contextlib import aclosing, suppress
from typing import Any, TypeVar

import msgspec
from fastapi import Request, Response
from pydantic import BaseModel
from starlette.requests import ClientDisconnect
from starlette.types import Receive, Scope, Send

from ..errors import ApiError, Problem

T = TypeVar("T")

KEEP_ALIVE_SECONDS = 15.0  # nginx and most load balancers cut a connection that is silent for 60

_PROXY_HEADERS = ("forwarded", "via", "x-forwarded-for", "x-real-ip")
_HEADERS = {401: {"WWW-Authenticate": "Bearer"}, 429: {"Retry-After": "1"}}


class Json(Response):
    media_type = "application/json"

    def render(self, content: Any) -> bytes:
        return msgspec.json.encode(content)


def problem_response(problem: Problem) -> Response:
    return Json({"error": problem.body()}, problem.status, _HEADERS.get(problem.status))


def takes(*shapes: type[BaseModel]) -> dict[str, Any]:
    """The OpenAPI entry for a body that its route reads with `read_body`."""
    schemas = [{"$ref": f"#/components/schemas/{shape.__name__}"} for shape in shapes]
    schema = schemas[0] if len(schemas) == 1 else {"anyOf": schemas}
    return {"requestBody": {"required": True, "content": {"application/json": {"schema": schema}}}}


async def while_connected(receive: Receive, work: Awaitable[T]) -> T:
    """Raises `ClientDisconnect`, and cancels the work, if the caller hangs up. The body must have been read."""

    async def hang_up() -> None:
        while (await receive())["type"] != "http.disconnect":
            pass
        patience.reschedule(0)

    try:
        async with asyncio.timeout(None) as patience:
            listening = asyncio.create_task(hang_up())
            try:
                return await work
            finally:
                listening.cancel()
    except TimeoutError:
        if patience.expired():
            raise ClientDisconnect from None
        raise


def event(data: Any, name: str | None = None, id: str | None = None) -> bytes:
    fields = "".join(f"{field}: {value}\n" for field, value in (("event", name), ("id", id)) if value is not None)
    return fields.encode() + b"data: " + msgspec.json.encode(data) + b"\n\n"


def is_proxied(request: Request) -> bool:
    """Stock nginx adds no header. Before 1.29.7 it speaks HTTP/1.0, which clients do not."""
    return request.scope["http_version"] == "1.0" or any(name in request.headers for name in _PROXY_HEADERS)


class _KeptAlive(Response):
    """Sends `filler` while it has nothing else to send, and notices a hang-up. `closed` is called however it ends.

    While its reader takes nothing, it asks `must_go` now and then whether to cut that reader off.
    """

    filler: bytes

    def __init__(
        self,
        parts: AsyncGenerator[bytes],
        closed: Callable[[], object] = lambda: None,
        must_go: Callable[[], bool] = lambda: False,
    ) -> None:
        self.status_code = 200
        self.background = None
        self.init_headers({"Cache-Control": "no-cache", "X-Accel-Buffering": "no"})
        self._parts = parts
        self._closed = closed
        self._sent_at = time.monotonic()
        self._may_fill = True
        self._must_go = must_go
        self._waiting_since = math.inf  # for the reader to take a part

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        try:
            with suppress(ClientDisconnect):
                await while_connected(receive, self._send_all(send))
        finally:
            self._closed()

    async def _send_all(self, send: Send) -> None:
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
            # The status has gone. A body that never ends makes a client raise, and not take the error for a reply.
            await self._send(send, msgspec.json.encode({"error": error.problem.body()}))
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
        while self._waiting_since > time.monotonic() - KEEP_ALIVE_SECONDS or not self._must_go():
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
