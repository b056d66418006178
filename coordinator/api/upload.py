"""Reads the form that carries a file, without ever holding the file in memory."""

import asyncio
from collections.abc import AsyncGenerator, AsyncIterator
from contextlib import aclosing, asynccontextmanager
from tempfile import SpooledTemporaryFile
from typing import IO, Annotated, Literal

from fastapi import Request
from pydantic import Field
from starlette.datastructures import FormData, UploadFile
from starlette.formparsers import MultiPartException, MultiPartParser

from ..errors import ApiError, Problem, bad_request
from ..protocol.bodies import Body, check_body
from .pools import Pools
from .reading import SPOOLED_BYTES, no_temporary_room, receive_into

MAX_FILE_BYTES = 200 * 2**20
MAX_FORM_BYTES = MAX_FILE_BYTES + 2**16  # with all that a form holds beside its file
TOO_LARGE = Problem(
    413, f"A file can be {MAX_FILE_BYTES // 2**20} MB at most. Split it into several.", "file_too_large", "file"
)
_NAME_CHARACTERS = 255
_SLICE_BYTES = 16 << 10

Lifetime = Annotated[int, Field(ge=3600, le=30 * 86400)]


class UploadFields(Body):
    purpose: Literal["batch"]
    anchor: Literal["created_at"] = Field("created_at", alias="expires_after[anchor]")
    seconds: Annotated[Lifetime, Field(strict=False)] | None = Field(None, alias="expires_after[seconds]")


@asynccontextmanager
async def read_upload(request: Request, pools: Pools) -> AsyncIterator[tuple[UploadFields, str, UploadFile]]:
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


class _WholeForm(MultiPartParser):
    """Starlette's own takes a form that was cut short for a whole one."""

    closed = False
    spool_max_size = SPOOLED_BYTES

    def on_end(self) -> None:
        self.closed = True


async def _read_form(request: Request, pools: Pools) -> FormData:
    if not request.headers.get("content-type", "").lower().startswith("multipart/form-data"):
        raise bad_request("Send multipart/form-data. With curl: -F purpose=batch -F file=@requests.jsonl")
    try:
        # It is received first, or all that waited for their turn at the parser would wait in memory.
        with SpooledTemporaryFile(SPOOLED_BYTES) as body:
            await receive_into(body, request)
            async with aclosing(_slices(body, pools.parsing)) as slices:
                parser = _WholeForm(request.headers, slices, max_files=1, max_fields=16, max_part_size=1024)
                form = await parser.parse()
    except (MultiPartException, ValueError) as error:
        raise bad_request(f"The form cannot be read: {error}") from None
    except OSError as error:
        raise no_temporary_room(error) from None
    if not parser.closed:
        await form.close()
        raise bad_request("The form breaks off before its closing boundary. Send it again.")
    return form


async def _slices(body: IO[bytes], turn: asyncio.Lock) -> AsyncGenerator[bytes]:
    """The parser runs on the event loop, and goes byte by byte through data that looks like the form's boundary."""
    body.seek(0)
    while True:
        async with turn:
            if not (data := body.read(_SLICE_BYTES)):
                return
            yield data
            await asyncio.sleep(0)


def _text(text: str) -> str:
    """A form names its own charset, and some of those can spell half a character."""
    return text.encode(errors="replace").decode()
