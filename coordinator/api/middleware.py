"""The checks before any route: who calls, whether they may, the origin of a browser's request, and limits on size.

The middleware is plain ASGI, because Starlette's `BaseHTTPMiddleware` would hide client disconnects from the routes.
"""

import asyncio
import re
from collections.abc import Container
from contextlib import suppress
from functools import partial

from starlette.datastructures import Headers
from starlette.routing import Match, compile_path
from starlette.types import ASGIApp, Message, Receive, Scope, Send
from uvicorn.protocols.http.httptools_impl import HttpToolsProtocol

from ...comm.invite import BEARER_PREFIX, holds_invite
from ..access import Access, Caller, Grant, Secrets, current_owner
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

# What a user's key opens. Each of these routes keeps its caller to their own data.
_USERS_ROUTES = {
    "GET": """
        /me /openapi.json /tokenizer_info /v1/models /v1/models/{id:path}
        /jobs /jobs/counts /jobs/{id} /jobs/{id}/events /v1/responses/{id} /v1/responses/{id}/input_items
        /v1/files /v1/files/{id} /v1/files/{id}/content /v1/batches /v1/batches/{id} /v1/batches/{id}/errors
    """,
    "POST": """
        /tokenize /detokenize /v1/completions /v1/chat/completions /v1/messages /v1/messages/count_tokens
        /jobs /jobs/{id}/cancel /v1/files /v1/batches /v1/batches/{id}/cancel
        /v1/responses /v1/responses/compact /v1/responses/input_tokens /v1/responses/{id}/cancel
    """,
    "DELETE": "/v1/files/{id} /v1/responses/{id}",
}
_USERS_PATHS = {method: [compile_path(path)[0] for path in paths.split()] for method, paths in _USERS_ROUTES.items()}
_ANYONE = Grant(Caller())  # where no secret is asked for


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
        try:
            grant = _ANYONE if path in self._public else self._admit(scope, headers, secrets)
            if int(headers.get("content-length", 0)) > limit:
                raise ApiError(if_over)
        except ApiError as error:
            await problem_response(error.problem, path)(scope, receive, send)
            return
        scope["caller"], receive = grant.caller, _counted(receive, limit, if_over)
        current_owner.set(grant.caller.user)
        if grant.revocable:
            await _UntilRevoked(grant, secrets, scope, receive, send).run(self._app)
        else:
            await self._app(scope, receive, send)

    def _admit(self, scope: Scope, headers: Headers, secrets: Secrets) -> Grant:
        for given in _secrets_in(headers):  # even where no secret is asked for, so that revoking works there too
            if given.startswith(BEARER_PREFIX) and secrets is self._access.workers:
                return Grant(scope["app"].state.service.core.invites.identify(given))
            if given.startswith(BEARER_PREFIX) or holds_invite(given):
                message = f"That is an invite, not the {secrets.name}. It is only for workers, in TOWLINE_INVITE."
                raise ApiError(_unauthorized(secrets, message))
        if not secrets:  # a browser adds no bearer token by itself, so a secret keeps other sites' pages out too
            if problem := _check_origin(headers, self._access.insecure):
                raise ApiError(problem)
            return _ANYONE
        grant = _grant_for(headers, secrets)
        if not grant.caller.is_operator and _is_for_operators(scope):
            message = f"{scope['method']} {scope['path']} needs an operator's key, and this is {grant.caller.user}'s."
            raise ApiError(Problem(403, message, "operator_only"))
        return grant


def _secrets_in(headers: Headers) -> list[str]:
    scheme, _, token = headers.get("authorization", "").partition(" ")
    # Anthropic's clients use the second header, and may fill both, one of them with a key for another service.
    candidates = token.strip() if scheme.lower() == "bearer" else "", headers.get("x-api-key", "").strip()
    return [secret for secret in candidates if secret]


def _grant_for(headers: Headers, secrets: Secrets) -> Grant:
    given = _secrets_in(headers)
    grants = [grant for grant in map(secrets.find, given) if grant]
    if len({grant.caller for grant in grants}) > 1:
        message = f"`Authorization` and `x-api-key` each hold the {secrets.name} of a different caller. Send only one."
        raise ApiError(_unauthorized(secrets, message))
    if grants:
        return grants[0]
    complaint = f"The {secrets.name} is wrong or revoked" if given else f"This coordinator needs its {secrets.name}"
    remedy = f"Towline's commands take it from {secrets.source}, and HTTP clients send it as a bearer token"
    raise ApiError(_unauthorized(secrets, f"{complaint}. {remedy}. {secrets.alternative}".rstrip()))


def _unauthorized(secrets: Secrets, message: str) -> Problem:
    return Problem(401, message, f"invalid_{secrets.name.lower().replace(' ', '_')}")


def _is_for_operators(scope: Scope) -> bool:
    """Every route that is not listed as a user's. A request that no route takes goes on to its 404 or 405."""
    method = "GET" if scope["method"] == "HEAD" else scope["method"]
    if any(pattern.fullmatch(scope["path"]) for pattern in _USERS_PATHS.get(method, ())):
        return False
    return any(route.matches(dict(scope))[0] is Match.FULL for route in scope["app"].routes)


class _UntilRevoked:
    """Ends a request if its secret is revoked while it waits or streams.

    Its route sees a disconnect, and cleans up as after any. The caller gets a 401, or a body that breaks off.
    """

    def __init__(self, grant: Grant, secrets: Secrets, scope: Scope, receive: Receive, send: Send) -> None:
        self._grant = grant
        self._secrets = secrets
        self._scope = scope
        self._receive = receive
        self._send = send
        self._is_started = False
        self._is_cut = False

    async def run(self, app: ASGIApp) -> None:
        await app(self._scope, self._receive_or_disconnect, self._send_unless_cut)
        if self._is_cut and not self._is_started:
            problem = _unauthorized(self._secrets, f"The {self._secrets.name} has been revoked.")
            await problem_response(problem, self._scope["path"])(self._scope, self._receive, self._send)

    async def _receive_or_disconnect(self) -> Message:
        if not self._grant.revoked:
            with suppress(TimeoutError):
                async with asyncio.timeout(None) as timeout:
                    self._grant.on_revoke.add(end := partial(timeout.reschedule, 0))
                    try:
                        return await self._receive()
                    finally:
                        self._grant.on_revoke.remove(end)
        self._is_cut = True
        return {"type": "http.disconnect"}

    async def _send_unless_cut(self, message: Message) -> None:
        self._is_cut |= self._grant.revoked and message.get("more_body", False)
        if not self._is_cut:
            self._is_started = True
            await self._send(message)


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
