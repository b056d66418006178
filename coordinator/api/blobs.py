"""Writes and reads a job's request and reply a chunk at a time. See `store.files.is_blob`."""

import asyncio
import time
from collections.abc import AsyncGenerator, Awaitable, Callable, Iterator
from typing import Any

from fastapi import Response
from fastapi.responses import StreamingResponse

from ..store.files import CHUNK_BYTES, INLINE_BYTES, FileStore, is_blob
from ..store.ids import new_id
from .http import Json
from .pools import Pools


class Blobs:
    def __init__(self, files: FileStore, pools: Pools, call: Callable[..., Awaitable[Any]]) -> None:
        """`call` runs a function on the core's thread."""
        self._files = files
        self._pools = pools
        self._call = call

    async def put(self, job: str, pieces: Iterator[bytes], size: int) -> bytes:
        """What the job's row is to hold for this JSON. The pieces are made on the pool for `size`."""
        chunk = await self._pools.run(size, _next_chunk, pieces)
        if len(chunk) <= INLINE_BYTES:
            return chunk
        id, written = new_id("file-"), 0
        with self._files.hold(id):
            await self._call(self._files.begin, id)
            while chunk:
                await self._pools.run(size, self._files.require_room, len(chunk))
                await self._call(self._files.write, id, written, chunk)
                written += len(chunk)
                chunk = await self._pools.run(size, _next_chunk, pieces)
            await self._call(self._files.attach, id, job, time.time())
        return id.encode()

    async def put_bytes(self, job: str, json: bytes) -> bytes:
        if len(json) <= INLINE_BYTES:
            return json
        return await self.put(job, (json[at : at + CHUNK_BYTES] for at in range(0, len(json), CHUNK_BYTES)), len(json))

    def response(self, *parts: bytes) -> Response:
        """The JSON that the parts join to."""
        if any(map(is_blob, parts)):
            return StreamingResponse(self.read(*parts), media_type=Json.media_type)
        return Response(b"".join(parts), media_type=Json.media_type)

    async def read(self, *parts: bytes) -> AsyncGenerator[bytes]:
        """The parts, with each blob's content in its place. That comes on one line, so that an event can hold it."""
        short = b""
        for part in parts:
            if not is_blob(part):
                short += part
                continue
            id, offset = part.decode(), 0
            with self._files.hold(id):
                while data := await asyncio.to_thread(self._files.read, id, offset):
                    offset += len(data)
                    yield short + data.translate(None, b"\r\n")
                    short = b""
        yield short


def _next_chunk(pieces: Iterator[bytes]) -> bytes:
    chunk = bytearray()
    while len(chunk) < CHUNK_BYTES and (piece := next(pieces, None)) is not None:
        chunk += piece
    return bytes(chunk)
