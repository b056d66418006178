"""JSON bodies in and out. A large one waits on disk, for its turn to be decoded or for its reader."""

import codecs
from collections.abc import AsyncIterator, Callable
from contextlib import asynccontextmanager
from functools import partial
from tempfile import SpooledTemporaryFile, TemporaryFile
from typing import IO, Any, TypeVar

import msgspec
from fastapi import Request, Response
from fastapi.responses import StreamingResponse
from starlette.requests import ClientDisconnect

from ..errors import ApiError, Problem, bad_request
from ..protocol.bodies import Body, check_body
from ..protocol.json_text import decode_json
from .http import Json
from .pools import Pools

Shape = TypeVar("Shape", bound=Body)

SPOOLED_BYTES = 32 << 10  # of a body, in memory while the rest is awaited
_PIECE_BYTES = 64 << 10
_INLINE_BYTES = 4096  # for less, the trip to a thread would cost more than the work


@asynccontextmanager
async def read_body(
    request: Request, pools: Pools, shape: type[Shape] | Callable[[Any], Shape]
) -> AsyncIterator[tuple[bytes, Shape]]:
    """The body, and what it says. Do the request's costly work inside the block, and no waiting for a job.

    The content type is not asked for, since `curl -d` gets it wrong.
    """
    check = partial(check_body, shape=shape) if isinstance(shape, type) else shape
    with SpooledTemporaryFile(SPOOLED_BYTES) as file:
        size = await receive_into(file, request)
        async with pools.turn(size):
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
            # Into the page cache; waiting for a thread would let every caller's data pile up.
            file.write(message.pop("body", b""))
            file.flush()
        except OSError as error:
            raise no_temporary_room(error) from None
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
        raise no_temporary_room(error) from None

    async def pieces() -> AsyncIterator[bytes]:
        with file:
            while piece := file.read(_PIECE_BYTES):
                yield piece

    return StreamingResponse(pieces(), headers={"Content-Length": str(len(data))}, media_type=Json.media_type)


def no_temporary_room(error: OSError) -> ApiError:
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
