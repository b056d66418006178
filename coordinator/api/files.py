"""OpenAI's files, which batches read and write. An upload is never held in memory."""

import asyncio
import time
from collections.abc import AsyncGenerator, AsyncIterator
from contextlib import aclosing, asynccontextmanager
from tempfile import SpooledTemporaryFile
from typing import IO, Annotated, Any, Literal
from urllib.parse import quote

from fastapi import APIRouter, Query, Request, Response
from fastapi.responses import StreamingResponse
from pydantic import Field
from starlette.datastructures import FormData, UploadFile
from starlette.formparsers import MultiPartException, MultiPartParser
from starlette.types import Receive, Scope, Send

from ..errors import ApiError, Problem, bad_request
from ..protocol.bodies import Body, check_body
from ..service.pools import Pools
from ..service.service import Service
from ..service.turns import FairSemaphore
from ..store.files import File, new_id
from .http import (
    SPOOLED_BYTES,
    CallerDep,
    Json,
    ListedOwnerDep,
    ServiceDep,
    page,
    receive_into,
    temporary_file_error,
    user_field,
)

MAX_FILE_BYTES = 200 * 2**20
MAX_FORM_BYTES = MAX_FILE_BYTES + 2**16  # with all that a form holds beside its file
TOO_LARGE = Problem(
    413, f"A file can be {MAX_FILE_BYTES // 2**20} MB at most. Split it into several.", "file_too_large", "file"
)
_NAME_CHARACTERS = 255
_SLICE_BYTES = 16 << 10

Lifetime = Annotated[int, Field(ge=3600, le=30 * 86400)]

router = APIRouter(prefix="/v1/files", tags=["OpenAI"])


class UploadFields(Body):
    purpose: Literal["batch"]
    anchor: Literal["created_at"] = Field("created_at", alias="expires_after[anchor]")
    seconds: Annotated[Lifetime, Field(strict=False)] | None = Field(None, alias="expires_after[seconds]")


@asynccontextmanager
async def _read_upload(request: Request, pools: Pools) -> AsyncIterator[tuple[UploadFields, str, UploadFile]]:
    """The fields, the file's name, and the file, which waits in a temporary one: the fields may come after it."""
    form = await _read_form(request, pools)
    try:
        file = form.get("file")
        if not isinstance(file, UploadFile):
            raise bad_request("`file` is required, as a file with a name. With curl: -F file=@requests.jsonl", "file")
        if (file.size or 0) > MAX_FILE_BYTES:
            raise ApiError(TOO_LARGE)
        name = _text(file.filename or "")
        if len(name) > _NAME_CHARACTERS:
            raise bad_request(f"A file's name can be {_NAME_CHARACTERS} characters at most.", "file")
        fields = {_text(key): _text(value) for key, value in form.items() if isinstance(value, str)}
        yield check_body(fields, UploadFields), name, file
    finally:
        await form.close()


class _CompleteFormParser(MultiPartParser):
    """Starlette's parser accepts a truncated form as complete."""

    closed = False
    spool_max_size = SPOOLED_BYTES

    def on_end(self) -> None:
        self.closed = True


async def _read_form(request: Request, pools: Pools) -> FormData:
    if not request.headers.get("content-type", "").lower().startswith("multipart/form-data"):
        raise bad_request("Send multipart/form-data. With curl: -F purpose=batch -F file=@requests.jsonl")
    try:
        # It is spooled first, or the uploads that queue for the parser would wait in memory.
        with SpooledTemporaryFile(SPOOLED_BYTES) as body:
            await receive_into(body, request)
            async with aclosing(_slices(body, pools.parsing)) as slices:
                parser = _CompleteFormParser(request.headers, slices, max_files=1, max_fields=16, max_part_size=1024)
                form = await parser.parse()
    except (MultiPartException, ValueError) as error:
        raise bad_request(f"The form cannot be read: {error}") from None
    except OSError as error:
        raise temporary_file_error(error) from None
    if not parser.closed:
        await form.close()
        raise bad_request("The form breaks off before its closing boundary. Send it again.")
    return form


async def _slices(body: IO[bytes], lock: FairSemaphore) -> AsyncGenerator[bytes]:
    """The parser runs on the event loop, and goes byte by byte through data that looks like the form's boundary."""
    body.seek(0)
    while True:
        async with lock:
            if not (data := body.read(_SLICE_BYTES)):
                return
            yield data
            await asyncio.sleep(0)


def _text(text: str) -> str:
    """A form names its own charset, and some of those can decode to a lone surrogate."""
    return text.encode(errors="replace").decode()


def _form() -> dict[str, Any]:
    schema = UploadFields.model_json_schema()
    schema["properties"]["file"] = {"type": "string", "format": "binary"}
    schema["required"].append("file")
    return {"requestBody": {"required": True, "content": {"multipart/form-data": {"schema": schema}}}}


@router.post("", openapi_extra=_form())
async def upload_file(request: Request, service: ServiceDep, caller: CallerDep) -> Response:
    async with _read_upload(request, service.pools) as (fields, name, upload):
        id, now = new_id("file-"), time.time()
        await asyncio.to_thread(service.files.require_room, upload.size or 0)
        with service.files.hold(id):
            await service.call(service.files.begin, id)
            size = await service.blobs.upload(id, upload)
            expires = None if fields.seconds is None else now + fields.seconds
            file = File(id, name, fields.purpose, size, now, expires, caller.user)
            await service.call(service.files.finish, file)
    return Json(_view(file))


@router.get("")
async def list_files(
    service: ServiceDep,
    owner: ListedOwnerDep,
    purpose: str | None = None,
    after: str | None = None,
    order: Literal["asc", "desc"] = "desc",
    limit: Annotated[int, Query(ge=1, le=10_000)] = 10_000,
) -> Response:
    def listing() -> Response:
        found = service.files.page(purpose, after or None, order == "desc", limit + 1, time.time(), owner)
        return page(found, limit, _view)

    return await asyncio.to_thread(listing)


@router.get("/{id}")
async def get_file(service: ServiceDep, caller: CallerDep, id: str) -> Response:
    return Json(_view(await asyncio.to_thread(service.files.find, id, time.time(), caller.sees)))


@router.get("/{id}/content")
async def download_file(service: ServiceDep, caller: CallerDep, id: str) -> Response:
    return _Download(service, id, caller.sees)


@router.delete("/{id}")
async def delete_file(service: ServiceDep, caller: CallerDep, id: str) -> Response:
    """A batch that reads the file goes on unharmed."""
    await service.call(service.files.delete, id, time.time(), caller.sees)
    return Json({"id": id, "object": "file", "deleted": True})


class _Download(Response):
    """Holds its file from before it is looked up until the last byte has gone, so that deleting cannot cut it short."""

    def __init__(self, service: Service, id: str, owner: str | None) -> None:
        super().__init__()
        self._store = service.files
        self._pieces = service.blobs.pieces(id)
        self._id = id
        self._owner = owner

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        with self._store.hold(self._id):
            file = await asyncio.to_thread(self._store.find, self._id, time.time(), self._owner)
            headers = {
                "Content-Length": str(file.size),
                "Content-Disposition": f"attachment; filename*=UTF-8''{quote(file.name, safe='')}",
                "X-Content-Type-Options": "nosniff",
            }
            await StreamingResponse(self._pieces, 200, headers, "application/octet-stream")(scope, receive, send)


def _view(file: File) -> dict[str, Any]:
    return {
        "id": file.id,
        "object": "file",
        "bytes": file.size,
        "created_at": int(file.created),
        "filename": file.name,
        "purpose": file.purpose,
        "status": "processed",
        **user_field(file.owner),
    } | ({} if file.expires is None else {"expires_at": int(file.expires)})
