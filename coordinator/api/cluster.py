"""The routes that watch and steer the cluster."""

import asyncio
from typing import Annotated

from fastapi import APIRouter, Query, Request, Response
from fastapi.responses import PlainTextResponse
from prometheus_client import generate_latest

from ..metrics.history import INTERVAL_SECONDS, KEPT_SAMPLES
from ..protocol.bodies import Body, Name
from .http import Json, takes
from .overview import read_cluster, read_gauges
from .reading import read_body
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
    return Json(await service.call(read_cluster, service.core, service.readings, detail))


@router.get("/cluster/history")
async def history(service: Served, limit: Annotated[int, Query(ge=1)] = KEPT_SAMPLES) -> Response:
    """The newest samples of the cluster's load, oldest first."""
    samples = await service.call(list, service.core.ledger.metrics.history.samples)
    return Json({"interval": INTERVAL_SECONDS, "samples": samples[-limit:]})


@router.get("/metrics", response_class=PlainTextResponse)
async def metrics(service: Served) -> Response:
    """In Prometheus's text format."""
    gauges = await service.call(read_gauges, service.core, service.readings)
    counters = service.core.ledger.metrics.registry
    text = await asyncio.to_thread(lambda: generate_latest(counters) + generate_latest(gauges))
    return Response(text, media_type="text/plain; version=0.0.4")


@router.post("/cluster/drain", status_code=202, openapi_extra=takes(DrainBody))
async def drain(request: Request, service: Served) -> Response:
    """The worker hands its work over, and then stops."""
    async with read_body(request, service.pools, DrainBody) as (_, body):
        await service.call(service.core.drain, body.worker)
    return Json({"draining": body.worker}, 202)


@router.post("/cluster/stop")
async def stop(service: Served) -> Response:
    """Sends `break` to every worker. Unfinished jobs wait for the next ones."""
    return Json({"stopping": await service.call(service.core.stop_workers)})
