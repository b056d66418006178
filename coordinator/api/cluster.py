"""The state of the cluster."""

from dataclasses import asdict
from typing import Any, get_args

from fastapi import APIRouter, Request, Response

from ..bodies import Body, Name, check_body
from ..core import Core
from ..job import Status
from ..membership import Pipeline, Worker
from .http import Json, read_json, takes
from .service import Served

router = APIRouter(tags=["Cluster"])


class DrainBody(Body):
    worker: Name


@router.get("/health")
async def health() -> Response:
    return Json({"status": "ok"})


@router.get("/cluster")
async def cluster(service: Served, detail: bool = False) -> Response:
    """With `detail`, each worker's measurements too."""
    return Json(await service.call(_cluster, service.core, detail))


@router.post("/cluster/drain", status_code=202, openapi_extra=takes(DrainBody))
async def drain(request: Request, service: Served) -> Response:
    """The worker hands its work over, and then stops."""
    _, data = await read_json(request)
    worker = check_body(data, DrainBody).worker
    await service.call(service.core.drain, worker)
    return Json({"draining": worker}, 202)


@router.post("/cluster/stop")
async def stop(service: Served) -> Response:
    """Sends `break` to every worker. Unfinished jobs wait for the next ones."""
    return Json({"stopping": await service.call(service.core.stop_workers)})


def _cluster(core: Core, detail: bool) -> dict[str, Any]:
    return {
        "workers": [_worker(w) | (_measurements(w) if detail else {}) for w in core.members.workers.values()],
        "pipelines": [_pipeline(core, pipeline) for pipeline in core.members.pipelines.values()],
        "jobs": dict.fromkeys(get_args(Status), 0) | core.ledger.store.counts(),
        "incidents": [asdict(incident) for incident in core.incidents],
    }


def _worker(worker: Worker) -> dict[str, Any]:
    info, report, place = worker.info, worker.report, worker.place
    state, detail = report.state, report.detail
    if place is not None and report.epoch != place.epoch:  # it has yet to hear of its place
        state, detail = "loading", ""
    elif place is None and (state == "spare" or report.epoch is not None):
        state, detail = "spare", f"waiting for {worker.waits_for}"
    view = {
        "id": info.id,
        "pid": info.pid,
        "model": info.model,
        "stages": info.stages,
        "state": state,
        "detail": detail,
        "draining": worker.leaving,
        "address": info.address,
        "port": info.port,
        "device": info.device,
        "free_memory": info.free_memory,
    }
    placed = ("pipeline", "epoch", "rank", "world_size", "prime_ip", "nccl_port", "layers")
    return view | {name: place and getattr(place, name) for name in placed}


def _measurements(worker: Worker) -> dict[str, Any]:
    report = worker.report
    return {"profile": report.profile, "held": report.held, "pinned": worker.info.layers, "links": report.links}


def _pipeline(core: Core, pipeline: Pipeline) -> dict[str, Any]:
    capacity = core.members.capacity(pipeline)
    return {
        "id": pipeline.name,
        "epoch": pipeline.epoch,
        "model": pipeline.model,
        "state": "ready" if capacity else "forming",
        "workers": [worker.id for worker in pipeline.workers],
        "shrunk": pipeline.shrunk,
        "channels": pipeline.assignments[0].channels,
        "batch_size": capacity and capacity.sequences,
        "cache_tokens": capacity and capacity.cache_tokens,
        "jobs": len(core.ledger.leased(pipeline.epoch)),
    }
