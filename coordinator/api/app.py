"""The FastAPI application: its routes, the files of the page at `/`, and an answer for every error."""

import hashlib
import traceback
from collections.abc import Callable
from functools import partial
from importlib.metadata import version
from pathlib import Path
from typing import Any

from fastapi import FastAPI, Request, Response
from fastapi.exceptions import RequestValidationError
from loguru import logger
from pydantic.json_schema import models_json_schema
from sqlalchemy.exc import OperationalError
from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect
from starlette.routing import Route

from ..access import Access
from ..errors import OWN_ERROR, ApiError, Problem
from ..invite_url import Site
from ..protocol.anthropic_bodies import CountTokensBody, MessagesBody
from ..protocol.bodies import Body, ChatBody, CompletionBody, invalid
from ..protocol.response_bodies import ResponseBody
from ..service.service import Service
from ..store.errors import store_problem
from . import (
    batches,
    cluster,
    completions,
    files,
    invites,
    jobs,
    keys,
    messages,
    model_requests,
    models,
    responses,
    workers,
)
from .batches import BatchBody
from .cluster import DrainBody
from .http import problem_response
from .invites import InviteBody
from .keys import KeyBody
from .middleware import AccessMiddleware
from .model_requests import ModelBody
from .models import DetokenizeBody, TokenizeBody

_BODIES: list[type[Body]] = [CompletionBody, ChatBody, TokenizeBody, DetokenizeBody, BatchBody, DrainBody]
_BODIES += [ResponseBody, MessagesBody, CountTokensBody, KeyBody, InviteBody, ModelBody]

# Not `mimetypes`, whose answers depend on the machine: a browser runs no module of the wrong type.
_MEDIA_TYPES = {".html": "text/html", ".css": "text/css", ".js": "text/javascript", ".svg": "image/svg+xml"}
_PAGE_FILES = {
    "/" if path.name == "index.html" else f"/page/{path.name}": (path.read_bytes(), _MEDIA_TYPES[path.suffix])
    for path in (Path(__file__).parents[1] / "dashboard").glob("*")
    if path.suffix in _MEDIA_TYPES
}
_POLICY = (
    "default-src 'none'; script-src 'self'; style-src 'self'; img-src 'self'; connect-src 'self'; base-uri 'none'; "
    "form-action 'none'; frame-ancestors 'none'; require-trusted-types-for 'script'; trusted-types 'none'"
)
_PAGE_HEADERS = {
    "Content-Security-Policy": _POLICY,
    "X-Content-Type-Options": "nosniff",
    "Referrer-Policy": "same-origin",
    "Cache-Control": "no-cache",  # so that an upgrade never mixes old files with new
}


class _Api(FastAPI):
    def openapi(self) -> dict[str, Any]:
        if self.openapi_schema is not None:
            return self.openapi_schema
        document = super().openapi()
        _, bodies = models_json_schema(
            [(body, "validation") for body in _BODIES], ref_template="#/components/schemas/{model}"
        )
        document["components"]["schemas"] |= bodies["$defs"]
        return document


def create_app(service: Service, access: Access, site: Site, make_join_token: Callable[[], str]) -> FastAPI:
    # FastAPI's documentation pages would load scripts from other sites.
    app = _Api(title="Towline", version=version("towline"), docs_url=None, redoc_url=None)
    app.state.service, app.state.access, app.state.site = service, access, site
    app.state.make_join_token = make_join_token
    app.add_middleware(AccessMiddleware, access, {"/health", *_PAGE_FILES})
    app.router.routes[:0] = workers.busy_routes
    for_users = completions, responses, messages, files, batches, jobs, models
    for module in (workers, *for_users, cluster, model_requests, keys, invites):
        app.include_router(module.router)
    app.router.routes += [Route(path, partial(_serve_page_file, file)) for path, file in _PAGE_FILES.items()]
    for kind in (ApiError, RequestValidationError, HTTPException, ClientDisconnect, OperationalError, Exception):
        app.add_exception_handler(kind, _handle)
    return app


async def _serve_page_file(file: tuple[bytes, str], request: Request) -> Response:
    content, media_type = file
    headers = _PAGE_HEADERS | {"ETag": f'"{hashlib.sha256(content).hexdigest()[:32]}"'}
    if request.headers.get("if-none-match") == headers["ETag"]:
        return Response(status_code=304, headers=headers)
    return Response(content, headers=headers, media_type=media_type)


async def _handle(request: Request, error: Exception) -> Response:
    match error:
        case ApiError():
            problem = error.problem
        case RequestValidationError():
            problem = invalid([detail | {"loc": detail["loc"][1:]} for detail in error.errors()]).problem
        case HTTPException():
            problem = Problem(error.status_code, f"{request.method} {request.url.path}: {error.detail}")
        case ClientDisconnect():
            problem = Problem(499, "The caller hung up.")
        case OperationalError():
            problem = store_problem(error)
            logger.error(problem.message)
        case _:
            problem = OWN_ERROR
    if problem is not OWN_ERROR:
        traceback.clear_frames(error.__traceback__)  # or a refused body would stay until a full garbage collection
    response = problem_response(problem, request.scope["path"])
    response.headers.update(getattr(error, "headers", None) or {})
    return response
