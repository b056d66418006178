"""The routes by which an operator adds, replaces and removes models, and sees how far each has come."""

from typing import Annotated, Any, Literal

from fastapi import APIRouter, Request, Response
from pydantic import Field

from ...comm.messages import RequestedModel, new_key, without_keys
from ...comm.secrets import holds_secret
from ..cluster.membership import Worker
from ..cluster.requests import reserved_name
from ..cluster.stats import progress
from ..core import Core
from ..dialects.registry import DIALECTS
from ..errors import bad_request
from ..protocol.bodies import Body, Name
from ..store.requests import ModelRequest
from .cluster import worker_state
from .http import Json, ServiceDep, read_body, takes

router = APIRouter(prefix="/cluster/models", tags=["Cluster"])

Entry = dict[str, Any]
Source = Annotated[str, Field(min_length=1, max_length=4096)]
Number = Annotated[int, Field(ge=1, le=4096)]

_LONGEST_NAME = 512


class ModelBody(Body):
    model: Source
    served_name: Name | None = None
    stages: Number | None = None
    replicas: Number | None = None
    replace: bool = False
    revision: Name | None = None
    dtype: Literal["auto", "float32", "bfloat16", "float16", "int8"] = "auto"
    quantize: Literal["int8", "int4"] | None = None
    max_model_len: Annotated[int, Field(ge=16, lt=2**31)] | None = None
    adapter: Source | None = None
    tool_parser: Name | None = None


@router.post("", status_code=202, openapi_extra=takes(ModelBody))
async def add_model(request: Request, service: ServiceDep) -> Response:
    """Workers that have no `--model` open it. With `replace`, the name moves to it once it can serve."""
    async with read_body(request, service.pools, ModelBody) as (_, body):
        model = _requested(body)

    def add(core: Core) -> Entry:
        core.request_model(model, body.replicas, body.replace)
        return _requested_entry(core, core.requests.current[without_keys(model.key)])

    return Json(await service.call(add, service.core), 202)


@router.get("")
async def list_models(service: ServiceDep) -> Response:
    """With those that workers were started with."""
    return Json({"data": await service.call(entries, service.core)})


@router.delete("/{name:path}")
async def remove_model(service: ServiceDep, name: str) -> Response:
    """Calls to the name get a 404, and so do its queued jobs. Running ones finish."""
    await service.call(service.core.remove_model, name)
    while await service.call(service.core.retirement.sweep):
        pass
    return Json({"name": name, "removed": True})


def _requested(body: ModelBody) -> RequestedModel:
    for param in ("model", "served_name", "revision", "adapter"):
        text = getattr(body, param) or "-"
        if holds_secret(text):
            remedy = "Give the workers the storage's own variables, such as AWS_ACCESS_KEY_ID."
            raise bad_request(f"`{param}` cannot hold a password, a token or a query. {remedy}", param)
        if not text.isprintable() or text != text.strip():
            raise bad_request(f"`{param}` cannot hold control characters, or begin or end with a space.", param)
    if len(name := body.served_name or body.model) > _LONGEST_NAME:
        raise bad_request(f"A name can have {_LONGEST_NAME} characters at most. Give a `served_name`.", "served_name")
    if name in (".", ".."):  # which no URL could name, to remove it
        raise bad_request(f"A model cannot be called {name!r}. Give another `served_name`.", "served_name")
    if name != without_keys(name):
        raise reserved_name()
    if body.tool_parser not in (None, *DIALECTS):
        raise bad_request(f"`tool_parser` must be one of {', '.join(sorted(DIALECTS))}.", "tool_parser")
    options = body.model_dump(exclude={"model", "served_name", "replicas", "replace"})
    return RequestedModel(key=new_key(name), source=body.model, **options)


def entries(core: Core) -> list[Entry]:
    requested = [_requested_entry(core, request) for request in core.requests.current.values()]
    return requested + [_started_entry(core, name) for name in core.catalog.started_names()]


def _requested_entry(core: Core, request: ModelRequest) -> Entry:
    state, reason = core.rollouts.standings.get(request.key, ("waiting", "its workers"))
    if request.failure is not None:
        state, reason = "failed", request.failure
    entry = _entry(core, request.key, state, reason if state == "failed" else f"waiting for {reason}")
    replacement = core.requests.replacements.get(request.name) if request.role == "current" else None
    if request.role == "replacement" and entry["state"] == "ready":  # the name moves at the next tick
        entry["state"] = "loading"
    return entry | {
        "model": request.model.source,
        "requested": True,
        "stages": request.model.stages,
        "replicas": request.replicas,
        "replacement": replacement and _requested_entry(core, replacement),
    }


def _started_entry(core: Core, name: str) -> Entry:
    workers = [worker for worker in core.members.workers.values() if name in worker.info.models]
    is_loading = core.members.serving(name) or any(worker.report.state == "starting" for worker in workers)
    detail = f"waiting for {core.members.job_waits_for(name)}"
    entry = _entry(core, name, "loading" if is_loading else "waiting", detail)
    return entry | {"stages": next((worker.info.stages for worker in workers), None)}


def _entry(core: Core, key: str, state: str, detail: str) -> Entry:
    pipelines, weights = core.members.serving(key), core.catalog.weights(key)
    if any(map(core.members.capacity, pipelines)):
        state, detail = "ready", ""
    workers = [worker for pipeline in pipelines for worker in core.members.of(pipeline)] or core.rollouts.planned(key)
    if not workers and state in ("loading", "ready") and key in core.requests.by_key:
        answers = core.rollouts.offers.answers(key)
        workers = answers.opened + answers.opening
    return {
        "name": without_keys(key),
        "model": key,
        "requested": False,
        "stages": None,
        "replicas": None,
        "state": state,
        "detail": without_keys(detail),
        "system_fingerprint": weights and weights.metadata.fingerprint,
        "workers": [_worker(worker, key, worker in core.rollouts.planned(key)) for worker in workers],
        "replacement": None,
    }


def _worker(worker: Worker, key: str, is_planned: bool) -> Entry:
    """What it is doing for this model, which may not be the one that it serves."""
    if worker.assignment is not None and worker.model == key:
        state, detail = worker_state(worker)
    elif key not in worker.models:
        state, detail = "starting", worker.report.progress.get(key, "opening the model")
    elif worker.download is None or worker.download[0] != key:
        state, detail = "spare", "has downloaded its layers" if is_planned else "has opened the model"
    elif worker.assignment is None and worker.report.state != "spare":
        state, detail = worker_state(worker)
    else:
        state, detail = "downloading", worker.report.progress.get(key, "")
    return {"id": worker.info.id, "state": state, "detail": without_keys(detail), "progress": progress(state, detail)}
