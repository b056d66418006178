"""The routes that show and control the cluster. The page, `towline status` and the gauges all read one view."""

import asyncio
from collections import Counter
from dataclasses import asdict
from typing import Annotated, Any, get_args

from fastapi import APIRouter, Query, Request, Response
from fastapi.responses import PlainTextResponse
from prometheus_client import generate_latest
from sqlalchemy.exc import OperationalError

from ...comm.messages import without_keys
from ..cluster.membership import Worker
from ..cluster.routing import relay_links
from ..cluster.stats import StatsTracker, link_delay, progress
from ..core import Core
from ..metrics import INTERVAL_SECONDS, KEPT_SAMPLES, Gauges
from ..protocol.bodies import Body, Name
from ..protocol.job import Status
from ..store.cluster import Pipeline
from .http import Json, ServiceDep, read_body, takes

router = APIRouter(tags=["Cluster"])


class DrainBody(Body):
    worker: Name


@router.get("/health")
async def health() -> Response:
    return Json({"status": "ok"})


@router.get("/cluster")
async def cluster(service: ServiceDep, detail: bool = False) -> Response:
    """With `detail`, each worker's measurements too."""
    return Json(await service.call(read_cluster, service.core, service.tracker, detail))


@router.get("/cluster/history")
async def history(service: ServiceDep, limit: Annotated[int, Query(ge=1)] = KEPT_SAMPLES) -> Response:
    """The newest samples of the cluster's load, oldest first."""
    samples = await service.call(list, service.core.metrics.history.samples)
    return Json({"interval": INTERVAL_SECONDS, "samples": samples[-limit:]})


@router.get("/metrics", response_class=PlainTextResponse)
async def metrics(service: ServiceDep) -> Response:
    """In Prometheus's text format."""
    gauges = await service.call(_read_gauges, service.core, service.tracker)
    counters = service.core.metrics.registry
    text = await asyncio.to_thread(lambda: generate_latest(counters) + generate_latest(gauges))
    return Response(text, media_type="text/plain; version=0.0.4")


@router.post("/cluster/drain", status_code=202, openapi_extra=takes(DrainBody))
async def drain(request: Request, service: ServiceDep) -> Response:
    """The worker hands its work over, and then stops."""
    async with read_body(request, service.pools, DrainBody) as (_, body):
        await service.call(service.core.drain, body.worker)
    return Json({"draining": body.worker}, 202)


@router.post("/cluster/stop")
async def stop(service: ServiceDep) -> Response:
    """Sends `break` to every worker. Unfinished jobs wait for the next ones."""
    return Json({"stopping": await service.call(service.core.stop_workers)})


def read_cluster(core: Core, tracker: StatsTracker, detail: bool) -> dict[str, Any]:
    """Runs on the core's thread, like `_read_gauges`."""
    workers = core.members.workers.values()
    pipelines = [_pipeline(core, pipeline, tracker) for pipeline in core.members.pipelines.values()]
    edges = Counter(relay for pipeline in pipelines for relay in pipeline["relays"])
    return {
        "workers": [_worker(worker, tracker) | (_measurements(core, worker) if detail else {}) for worker in workers],
        "pipelines": pipelines,
        "relays": [{"id": id, "url": relay.url, "edges": edges[id]} for id, relay in core.relays.live.items()],
        "jobs": _jobs(core),
        "incidents": [asdict(incident) for incident in core.incidents],
    }


def _read_gauges(core: Core, tracker: StatsTracker) -> Gauges:
    for model in core.catalog.models:
        core.metrics.start_series(model)
    try:
        jobs = _jobs(core)
    except OperationalError:  # the other gauges matter most during an outage
        jobs = None
    pipelines = [_pipeline(core, pipeline, tracker) for pipeline in core.members.pipelines.values()]
    return Gauges([_worker(worker, tracker) for worker in core.members.workers.values()], pipelines, jobs)


def _jobs(core: Core) -> dict[Status, int]:
    return dict.fromkeys(get_args(Status), 0) | core.jobs.store.counts()


def worker_state(worker: Worker) -> tuple[str, str]:
    """With its detail."""
    report, assignment = worker.report, worker.assignment
    state, detail = report.state, report.detail
    if assignment is not None and report.serial < 0:  # known only from the store
        state, detail = "loading", "not heard from since the coordinator started"
    elif assignment is not None and report.epoch != assignment.epoch:  # it has yet to hear of its assignment
        state, detail = "loading", ""
    elif assignment is None and report.epoch is not None:  # it may be dead, and not yet missed
        state, detail = "spare", "not heard from since its pipeline ended"
    elif state in ("ready", "spare") and report.progress:  # beside its work, for requested models
        detail = "; ".join(f"preparing {key}: {done}" for key, done in report.progress.items())
    elif assignment is None and state == "spare":
        detail = f"waiting for {worker.waits_for}"
    return state, without_keys(detail)


def _worker(worker: Worker, tracker: StatsTracker) -> dict[str, Any]:
    info, assignment = worker.info, worker.assignment
    state, detail = worker_state(worker)
    stats, load, status = tracker.stats(worker), tracker.load(worker), worker.model_status
    view = {
        "id": info.id,
        "pid": info.pid,
        "invite": info.invite,
        "model": without_keys(worker.model),
        "models": _names(worker.models),
        "offers": info.offers,
        "offloaded": _names(worker.offloaded),
        "stages": info.stages,
        "state": state,
        "detail": detail,
        "draining": worker.leaving,
        "address": info.address,
        "port": info.port,
        "device": info.device,
        "tensor_parallel": info.tensor_parallel,
        "slow_paths": status.slow_paths if status else [],
        "free_memory": info.free_memory,
        "memory_used": stats and stats.memory_used,
        "memory_limit": stats and stats.memory_limit,
        "busy": load and round(load.busy, 3),
        "link_delay": link_delay(worker),
        "progress": progress(state, detail),
    }
    view |= {name: status and getattr(status, name) for name in ("backend", "dtype", "quantization", "activation_bits")}
    assigned = ("pipeline", "epoch", "rank", "world_size", "prime_ip", "nccl_port", "layers")
    return view | {name: assignment and getattr(assignment, name) for name in assigned}


def _names(keys: list[str]) -> list[str]:
    return list(dict.fromkeys(map(without_keys, keys)))


def _measurements(core: Core, worker: Worker) -> dict[str, Any]:
    model_status, links = worker.model_status, worker.report.links
    return {
        "profile": model_status and model_status.profile,
        "held": model_status and model_status.held,
        "pinned": worker.info.layers,
        "links": links,
        "relay_links": relay_links(worker, core.relays),
        "model_statuses": {without_keys(key): status for key, status in worker.report.model_statuses.items()},
    }


def _pipeline(core: Core, pipeline: Pipeline, tracker: StatsTracker) -> dict[str, Any]:
    capacity, ranks = core.members.capacity(pipeline), core.members.of(pipeline)
    load, assignment = tracker.load(ranks[0]), pipeline.assignments[0]
    relays = {rank: edge.relay.id for rank, edge in assignment.relayed.items()}
    return {
        "id": pipeline.name,
        "epoch": pipeline.epoch,
        "model": pipeline.served_name,
        "state": "ready" if capacity else "forming",
        "workers": [worker.id for worker in pipeline.workers],
        "shrunk": pipeline.shrunk,
        "channels": ["relay" if rank in relays else channel for rank, channel in enumerate(assignment.channels)],
        "relays": [relays.get(rank) for rank in range(len(ranks) if len(ranks) > 1 else 0)],
        "batch_size": capacity and capacity.sequences,
        "cache_tokens": capacity and capacity.cache_tokens,
        "jobs": len(core.jobs.leased(pipeline.epoch)),
        "slowest": tracker.slowest(ranks),
        "kv_use": load and load.kv_use,
    }
