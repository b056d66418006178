"""What a request passes before any route sees it: who sent it, and how large it is.

This is plain ASGI, because Starlette's `BaseHTTPMiddleware` would hide from the routes that a caller has hung up.
"""

import re
from dataclasses import dataclass

from starlette.datastructures import Headers
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from ..access import Access, Secrets
from ..errors import ApiError, Problem
from . import dashboard
from .http import problem_response
from .upload import MAX_FORM_BYTES, TOO_LARGE

MAX_BODY_BYTES = 32 << 20
MAX_WORKER_BYTES = 512 << 20  # a model card holds a tokenizer, and results pile up through an outage

_OPEN = {"/health", *dashboard.PATHS}  # they hold no data, and a link cannot send a key

# The hosts that no stranger's DNS can point here: localhost, and addresses.
_FIXED_HOST = re.compile(r"(([a-z0-9-]+\.)*localhost\.?|[0-9.]+|\[[0-9a-f:.]+\])(:[0-9]+)?")


@dataclass(frozen=True)
class _Limit:
    size: int
    problem: Problem


def _body_limit(size: int, whose: str, remedy: str) -> _Limit:
    return _Limit(size, Problem(413, f"{whose} can be {size >> 20} MB at most.{remedy}", "request_too_large"))


_USERS = _body_limit(MAX_BODY_BYTES, "A request's body", " Send several.")
_WORKERS = _body_limit(MAX_WORKER_BYTES, "A worker's message", "")
_UPLOADS = _Limit(MAX_FORM_BYTES, TOO_LARGE)


class Gate:
    def __init__(self, app: ASGIApp, access: Access) -> None:
        self._app = app
        self._access = access

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        path, headers = scope["path"], Headers(scope=scope)
        if path.startswith("/workers/"):
            secrets, limit = self._access.workers, _WORKERS
        else:
            secrets, limit = self._access.users, _UPLOADS if path == "/v1/files" else _USERS
        problem = None
        if path not in _OPEN:
            # A browser adds no bearer token by itself, so a secret keeps other sites' pages out too.
            problem = _stranger(headers, secrets) if secrets else _foreign_page(headers, self._access.insecure)
        if problem is None and int(headers.get("content-length", 0)) > limit.size:
            problem = limit.problem
        if problem is None:
            await self._app(scope, _counted(receive, limit), send)
        else:
            await problem_response(problem)(scope, receive, send)


def _stranger(headers: Headers, secrets: Secrets) -> Problem | None:
    scheme, _, given = headers.get("authorization", "").partition(" ")
    given = given.strip() if scheme.lower() == "bearer" else ""
    if given in secrets:
        return None
    complaint = f"The {secrets.name} is wrong" if given else f"This coordinator needs its {secrets.name}"
    remedy = f"Towline's commands take it from {secrets.source}, and HTTP clients send it as a bearer token"
    return Problem(401, f"{complaint}. {remedy}.", f"invalid_{secrets.name.lower().replace(' ', '_')}")


def _foreign_page(headers: Headers, any_host: bool) -> Problem | None:
    """Browsers say where a request comes from, and a page cannot make them lie. Other clients say nothing."""
    host = headers.get("host", "localhost").lower()
    if not any_host and not _FIXED_HOST.fullmatch(host):  # by DNS rebinding, a page would be its own origin
        message = "Without keys, call this coordinator by its address or as localhost. Other names need --insecure."
        return Problem(403, message, "foreign_host")
    own_origin = "origin" not in headers or headers["origin"].lower() in (f"http://{host}", f"https://{host}")
    site = headers.get("sec-fetch-site", "none")
    if site == "same-origin" or (site == "none" and own_origin):  # the first holds behind a proxy that rewrites Host
        return None
    message = "A web page from another origin cannot use this coordinator. Behind a proxy, give it an API key."
    return Problem(403, message, "foreign_origin")


def _counted(receive: Receive, limit: _Limit) -> Receive:
    """A chunked body states no length."""
    size = 0

    async def counted() -> Message:
        nonlocal size
        message = await receive()
        size += len(message.get("body", b""))
        if size > limit.size:
            raise ApiError(limit.problem)
        return message

    return counted
