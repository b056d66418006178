"""Streams files and blobs, a job's long request or reply, to and from the store. See `store.files.is_blob`."""

import sys
import time
from collections.abc import AsyncGenerator, Awaitable, Callable, Iterator
from dataclasses import dataclass
from typing import Any

from fastapi import Response
from fastapi.responses import StreamingResponse
from starlette.datastructures import UploadFile

from ..store.files import CHUNK_BYTES, INLINE_BYTES, FileStore, is_blob, new_id
from .pools import Pools, SerialThread
from .turns import FairSemaphore

# A caller who stops reading leaves a few pieces in memory, so with many readers pieces are smaller, though slower.
_FEW_READERS = 6
_SMALL_PIECE_BYTES = 64 << 10


@dataclass(frozen=True)
class BlobStart:
    """The first `size` bytes of a blob."""

    id: str
    size: int


Part = bytes | BlobStart  # of a reply. Bytes are JSON, or a whole blob's id


class Blobs:
    def __init__(self, files: FileStore, pools: Pools, call: Callable[..., Awaitable[Any]]) -> None:
        """`call` runs a function on the core's thread."""
        self._files = files
        self._pools = pools
        self._call = call
        self._uploading = FairSemaphore()
        self._num_readers = 0
        self._thread = SerialThread("download")  # so that many downloads block no other read of the store

    async def put(self, job: str, pieces: Iterator[bytes], size: int) -> bytes:
        """Returns what the job's row is to hold: the JSON or a blob's id. `pieces` runs on the pool for `size`."""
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

    def response(self, *parts: Part) -> Response:
        """A response whose JSON is the parts joined, with each blob read in."""
        short = [part for part in parts if isinstance(part, bytes) and not is_blob(part)]
        if len(short) < len(parts):
            return StreamingResponse(self.read(*parts), media_type="application/json")
        return Response(b"".join(short), media_type="application/json")

    async def read(self, *parts: Part) -> AsyncGenerator[bytes]:
        """The parts, with each blob's id replaced by its content, on one line so that an event can hold it."""
        short = b""
        for part in parts:
            if isinstance(part, bytes) and not is_blob(part):
                short += part
                continue
            id, size = (part.decode(), sys.maxsize) if isinstance(part, bytes) else (part.id, part.size)
            with self._files.hold(id):
                async for data in self.pieces(id, size):
                    yield short + data.translate(None, b"\r\n")
                    short = b""
        yield short

    async def pieces(self, id: str, size: int = sys.maxsize) -> AsyncGenerator[bytes]:
        """The caller must hold the file meanwhile."""
        offset = 0
        self._num_readers += 1
        try:
            while data := (await self._read(id, offset))[: size - offset]:
                offset += len(data)
                yield data
        finally:
            self._num_readers -= 1

    async def upload(self, id: str, upload: UploadFile) -> int:
        """Returns its size. Uploads take turns, or each would have a chunk in memory and in the core's queue."""
        size = 0
        while True:
            async with self._uploading:
                data = await upload.read(CHUNK_BYTES)
                if not data:
                    return size
                await self._call(self._files.write, id, size, data)
                size += len(data)
                del data

    def _read(self, id: str, offset: int) -> Awaitable[bytes]:
        most = CHUNK_BYTES if self._num_readers <= _FEW_READERS else _SMALL_PIECE_BYTES
        return self._thread.run(self._files.read, id, offset, most)


def _next_chunk(pieces: Iterator[bytes]) -> bytes:
    chunk = bytearray()
    while len(chunk) < CHUNK_BYTES and (piece := next(pieces, None)) is not None:
        chunk += piece
    return bytes(chunk)
