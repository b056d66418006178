"""OpenAI's files: what batches read and write."""

import asyncio
import time
from typing import Annotated, Any, Literal
from urllib.parse import quote

from fastapi import APIRouter, Query, Request, Response
from fastapi.responses import StreamingResponse
from starlette.types import Receive, Scope, Send

from ..store.files import File
from ..store.ids import new_id
from .http import Json
from .paging import page
from .service import Served, Service
from .upload import UploadFields, read_upload

router = APIRouter(prefix="/v1/files", tags=["OpenAI"])


def _form() -> dict[str, Any]:
    schema = UploadFields.model_json_schema()
    schema["properties"]["file"] = {"type": "string", "format": "binary"}
    schema["required"].append("file")
    return {"requestBody": {"required": True, "content": {"multipart/form-data": {"schema": schema}}}}


@router.post("", openapi_extra=_form())
async def upload_file(request: Request, service: Served) -> Response:
    async with read_upload(request, service.pools) as (fields, name, upload):
        id, now = new_id("file-"), time.time()
        await asyncio.to_thread(service.files.require_room, upload.size or 0)
        with service.files.hold(id):
            await service.call(service.files.begin, id)
            size = await service.blobs.upload(id, upload)
            file = File(id, name, fields.purpose, size, now, None if fields.seconds is None else now + fields.seconds)
            await service.call(service.files.finish, file)
    return Json(_view(file))


@router.get("")
async def list_files(
    service: Served,
    purpose: str | None = None,
    after: str | None = None,
    order: Literal["asc", "desc"] = "desc",
    limit: Annotated[int, Query(ge=1, le=10_000)] = 10_000,
) -> Response:
    def listing() -> Response:
        return page(service.files.page(purpose, after or None, order == "desc", limit + 1, time.time()), limit, _view)

    return await asyncio.to_thread(listing)


@router.get("/{id}")
async def get_file(service: Served, id: str) -> Response:
    return Json(_view(await asyncio.to_thread(service.files.find, id, time.time())))


@router.get("/{id}/content")
async def download_file(service: Served, id: str) -> Response:
    return _Download(service, id)


@router.delete("/{id}")
async def delete_file(service: Served, id: str) -> Response:
    """A batch that reads the file goes on unharmed."""
    await service.call(service.files.delete, id, time.time())
    return Json({"id": id, "object": "file", "deleted": True})


class _Download(Response):
    """Holds its file from before it is looked up until the last byte has gone, so that deleting cannot cut it short."""

    def __init__(self, service: Service, id: str) -> None:
        super().__init__()
        self._store = service.files
        self._pieces = service.blobs.pieces(id)
        self._id = id

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        with self._store.hold(self._id):
            file = await asyncio.to_thread(self._store.find, self._id, time.time())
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
    } | ({} if file.expires is None else {"expires_at": int(file.expires)})
