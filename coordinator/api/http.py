"""HTTP details that the routes share: JSON in and out, server-sent events, and callers who hang up."""

import asyncio
import codecs
from collections.abc import AsyncGenerator, Awaitable, Callable
from contextlib import aclosing, suppress
from typing import Any, TypeVar

import msgspec
from fastapi import Request, Response
from pydantic import BaseModel
from starlette.requests import ClientDisconnect
from starlette.types import Receive, Scope, Send

from ..errors import Problem, bad_request
from ..text.depth import check_depth

T = TypeVar("T")

_HEADERS = {401: {"WWW-Authenticate": "Bearer"}, 429: {"Retry-After": "1"}}


class Json(Response):
    media_type = "application/json"

    def render(self, content: Any) -> bytes:
        return msgspec.json.encode(content)


def problem_response(problem: Problem) -> Response:
    return Json({"error": problem.body()}, problem.status, _HEADERS.get(problem.status))


async def read_json(request: Request) -> tuple[bytes, Any]:
    """The body, and what it says. The content type is not asked for, since `curl -d` gets it wrong."""
    raw = (await request.body()).removeprefix(codecs.BOM_UTF8)
    check_depth(raw)
    try:
        return raw, msgspec.json.decode(raw)
    except ValueError as error:
        raise bad_request(f"The request's body is not valid JSON: {error}.") from None


def takes(*shapes: type[BaseModel]) -> dict[str, Any]:
    """The OpenAPI entry for a body that its route reads with `read_json`."""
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


class EventStream(Response):
    """Notices a hang-up even while it has nothing to send. `closed` is called however it ends."""

    media_type = "text/event-stream"

    def __init__(self, events: AsyncGenerator[bytes], closed: Callable[[], object] = lambda: None) -> None:
        self.status_code = 200
        self.background = None
        self.init_headers({"Cache-Control": "no-cache", "X-Accel-Buffering": "no"})
        self._events = events
        self._closed = closed

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        try:
            with suppress(ClientDisconnect):
                await while_connected(receive, self._send_all(send))
        finally:
            self._closed()

    async def _send_all(self, send: Send) -> None:
        await send({"type": "http.response.start", "status": self.status_code, "headers": self.raw_headers})
        async with aclosing(self._events) as events:
            async for body in events:
                await send({"type": "http.response.body", "body": body, "more_body": True})
        await send({"type": "http.response.body"})
