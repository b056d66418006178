"""The page at `/` and its files. They hold no data, which the page gets from the other routes like any client."""

import hashlib
from dataclasses import dataclass
from pathlib import Path

from fastapi import Request, Response
from starlette.routing import Route

_FOLDER = Path(__file__).parents[1] / "dashboard"
# Not `mimetypes`, whose answers depend on the machine: a browser runs no module of the wrong type.
_TYPES = {".html": "text/html", ".css": "text/css", ".js": "text/javascript", ".svg": "image/svg+xml"}
_POLICY = (
    "default-src 'none'; script-src 'self'; style-src 'self'; img-src 'self'; connect-src 'self'; base-uri 'none'; "
    "form-action 'none'; frame-ancestors 'none'; require-trusted-types-for 'script'; trusted-types 'none'"
)
_HEADERS = {
    "Content-Security-Policy": _POLICY,
    "X-Content-Type-Options": "nosniff",
    "Referrer-Policy": "same-origin",
    "Cache-Control": "no-cache",  # so that an upgrade never mixes old files with new
}


@dataclass(frozen=True)
class _File:
    content: bytes
    media_type: str

    async def serve(self, request: Request) -> Response:
        headers = _HEADERS | {"ETag": f'"{hashlib.sha256(self.content).hexdigest()[:32]}"'}
        if request.headers.get("if-none-match") == headers["ETag"]:
            return Response(status_code=304, headers=headers)
        return Response(self.content, headers=headers, media_type=self.media_type)


_FILES = {
    "/" if path.name == "index.html" else f"/page/{path.name}": _File(path.read_bytes(), _TYPES[path.suffix])
    for path in _FOLDER.glob("*")
    if path.suffix in _TYPES
}

PATHS = frozenset(_FILES)
routes = [Route(path, file.serve) for path, file in _FILES.items()]
