"""The HTTP application: its routes, and one shape for every error."""

import traceback
from importlib.metadata import version
from typing import Any

from fastapi import FastAPI, Request, Response
from fastapi.exceptions import RequestValidationError
from loguru import logger
from pydantic.json_schema import models_json_schema
from sqlalchemy.exc import OperationalError
from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect

from ..access import Access
from ..errors import OWN_ERROR, ApiError, Problem
from ..protocol.bodies import Body, ChatBody, CompletionBody, invalid
from ..store.errors import store_problem
from . import batches, cluster, completions, dashboard, files, jobs, models, workers
from .gate import Gate
from .http import problem_response
from .service import Service

_BODIES: list[type[Body]] = [
    CompletionBody,
    ChatBody,
    models.TokenizeBody,
    models.DetokenizeBody,
    batches.BatchBody,
    cluster.DrainBody,
]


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


def create_app(service: Service, access: Access) -> FastAPI:
    # FastAPI's documentation pages would load scripts from other sites.
    app = _Api(title="Towline", version=version("towline"), docs_url=None, redoc_url=None)
    app.state.service = service
    app.add_middleware(Gate, access)
    app.router.routes[:0] = workers.busy_routes
    for module in (workers, completions, files, batches, jobs, models, cluster):
        app.include_router(module.router)
    app.router.routes += dashboard.routes
    for kind in (ApiError, RequestValidationError, HTTPException, ClientDisconnect, OperationalError, Exception):
        app.add_exception_handler(kind, _handle)
    return app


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
    response = problem_response(problem)
    response.headers.update(getattr(error, "headers", None) or {})
    return response
