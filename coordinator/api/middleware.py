"""The checks before any route: authentication, the origin of a browser's request, and limits on size.

The middleware is plain ASGI, because Starlette's `BaseHTTPMiddleware` would hide client disconnects from the routes.
"""

import re
from collections.abc import Container

from starlette.datastructures import Headers
from starlette.types import ASGIApp, Message, Receive, Scope, Send
from uvicorn.protocols.http.httptools_impl import HttpToolsProtocol

from ..access import Access, Secrets
from ..errors import ApiError, Problem, too_large
from .files import MAX_FORM_BYTES, TOO_LARGE
from .http import problem_response

MAX_BODY_BYTES = 32 << 20
MAX_WORKER_BYTES = 512 << 20  # model metadata holds a tokenizer, and results pile up in an outage
MAX_HEADER_BYTES = 64 << 10

# The hosts that DNS rebinding cannot point here: localhost, and IP addresses.
_FIXED_HOST = re.compile(r"(([a-z0-9-]+\.)*localhost\.?|[0-9.]+|\[[0-9a-f:.]+\])(:[0-9]+)?")

# By kind of request: the most bytes of its body, and the error past that.
_USERS = MAX_BODY_BYTES, too_large("A request's body", MAX_BODY_BYTES, " Send several.")
_WORKERS = MAX_WORKER_BYTES, too_large("A worker's message", MAX_WORKER_BYTES)
_UPLOADS = MAX_FORM_BYTES, TOO_LARGE


class AccessMiddleware:
    def __init__(self, app: ASGIApp, access: Access, public: Container[str]) -> None:
        """`public` paths need no secret: they hold no data, and a link cannot send a key."""
        self._public = public
        self._app = app
        self._access = access

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        path, headers = scope["path"], Headers(scope=scope)
        if path.startswith("/workers/"):
            secrets, (limit, if_over) = self._access.workers, _WORKERS
        else:
            secrets, (limit, if_over) = self._access.users, _UPLOADS if path == "/v1/files" else _USERS
        problem = None
        if path not in self._public:
            # A browser adds no bearer token by itself, so a secret keeps other sites' pages out too.
            problem = _check_secret(headers, secrets) if secrets else _check_origin(headers, self._access.insecure)
        if problem is None and int(headers.get("content-length", 0)) > limit:
            problem = if_over
        if problem is None:
            await self._app(scope, _counted(receive, limit, if_over), send)
        else:
            await problem_response(problem, path)(scope, receive, send)


def _check_secret(headers: Headers, secrets: Secrets) -> Problem | None:
    scheme, _, token = headers.get("authorization", "").partition(" ")
    # Anthropic's clients use the second header, and may fill both.
    candidates = token.strip() if scheme.lower() == "bearer" else "", headers.get("x-api-key", "").strip()
    given = [secret for secret in candidates if secret]
    if any(secret in secrets for secret in given):
        return None
    complaint = f"The {secrets.name} is wrong" if given else f"This coordinator needs its {secrets.name}"
    remedy = f"Towline's commands take it from {secrets.source}, and HTTP clients send it as a bearer token"
    return Problem(401, f"{complaint}. {remedy}.", f"invalid_{secrets.name.lower().replace(' ', '_')}")


def _check_origin(headers: Headers, any_host: bool) -> Problem | None:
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


def _counted(receive: Receive, limit: int, if_over: Problem) -> Receive:
    """A chunked body states no length."""
    size = 0

    async def counted() -> Message:
        nonlocal size
        message = await receive()
        size += len(message.get("body", b""))
        if size > limit:
            raise ApiError(if_over)
        return message

    return counted


class BoundedProtocol(HttpToolsProtocol):
    """uvicorn's connection handler with a limit on headers, which it would buffer at any length before authentication.

    It counts read by read, so longer headers pass if the read that takes them over the limit also ends them.
    """

    _held = 0

    def data_received(self, data: bytes) -> None:
        self._held += len(data)
        super().data_received(data)
        if self._held > MAX_HEADER_BYTES and not self.transport.is_closing():
            self.send_400_response(f"A request's URL and headers can be {MAX_HEADER_BYTES >> 10} KB at most.")

    def on_body(self, body: bytes) -> None:
        self._held = 0
        super().on_body(body)

    def on_message_complete(self) -> None:
        self._held = 0
        super().on_message_complete()

    def shutdown(self) -> None:
        idle = self.cycle is None or self.cycle.response_complete
        if idle and self.scheme == "https" and not self.transport.get_write_buffer_size():
            self.transport.abort()  # closing would wait for a TLS close_notify, which an idle client never sends
        else:
            super().shutdown()
