"""What `/cluster` shows, and so the page, `towline status` and the gauges. It is read on the core's thread."""

from dataclasses import asdict
from typing import Any, get_args

from sqlalchemy.exc import OperationalError

from ..cluster.membership import Pipeline
from ..cluster.worker import Worker
from ..core import Core
from ..jobs.job import Status
from ..metrics.readings import Readings, link_delay, progress
from .gauges import Gauges


def read_cluster(core: Core, readings: Readings, detail: bool) -> dict[str, Any]:
    return {
        "workers": [_worker(w, readings) | (_measurements(w) if detail else {}) for w in core.members.workers.values()],
        "pipelines": _pipelines(core, readings),
        "jobs": _jobs(core),
        "incidents": [asdict(incident) for incident in core.incidents],
    }


def read_gauges(core: Core, readings: Readings) -> Gauges:
    for model in core.catalog.models:
        core.ledger.metrics.start_series(model)
    try:
        jobs = _jobs(core)
    except OperationalError:  # an outage is when the rest is most wanted
        jobs = None
    return Gauges([_worker(w, readings) for w in core.members.workers.values()], _pipelines(core, readings), jobs)


def _jobs(core: Core) -> dict[Status, int]:
    return dict.fromkeys(get_args(Status), 0) | core.ledger.store.counts()


def _worker(worker: Worker, readings: Readings) -> dict[str, Any]:
    info, report, place = worker.info, worker.report, worker.place
    state, detail = report.state, report.detail
    if place is not None and report.serial < 0:  # only the store has told of it
        state, detail = "loading", "not heard from since the coordinator started"
    elif place is not None and report.epoch != place.epoch:  # it has yet to hear of its place
        state, detail = "loading", ""
    elif place is None and report.epoch is not None:  # it may be dead, and not yet missed
        state, detail = "spare", "not heard from since its pipeline ended"
    elif place is None and state == "spare":
        detail = f"waiting for {worker.waits_for}"
    stats, load, model_status = readings.stats(worker), readings.load(worker), worker.model_status
    view = {
        "id": info.id,
        "pid": info.pid,
        "model": worker.model,
        "models": info.models,
        "offloaded": worker.offloaded,
        "stages": info.stages,
        "state": state,
        "detail": detail,
        "draining": worker.leaving,
        "address": info.address,
        "port": info.port,
        "device": info.device,
        "tensor_parallel": info.tensor_parallel,
        "dtype": model_status and model_status.dtype,
        "quantize": model_status and model_status.quantization,
        "activation_bits": model_status and model_status.activation_bits,
        "free_memory": info.free_memory,
        "memory_used": stats and stats.memory_used,
        "memory_limit": stats and stats.memory_limit,
        "busy": load and round(load.busy, 3),
        "link_delay": link_delay(worker),
        "progress": progress(state, detail),
    }
    placed = ("pipeline", "epoch", "rank", "world_size", "prime_ip", "nccl_port", "layers")
    return view | {name: place and getattr(place, name) for name in placed}


def _measurements(worker: Worker) -> dict[str, Any]:
    model_status, links = worker.model_status, worker.report.links
    return {
        "profile": model_status and model_status.profile,
        "held": model_status and model_status.held,
        "pinned": worker.info.layers,
        "links": links,
        "stocks": worker.report.model_statuses,
    }


def _pipelines(core: Core, readings: Readings) -> list[dict[str, Any]]:
    return [_pipeline(core, pipeline, readings) for pipeline in core.members.pipelines.values()]


def _pipeline(core: Core, pipeline: Pipeline, readings: Readings) -> dict[str, Any]:
    capacity, ranks = core.members.capacity(pipeline), core.members.of(pipeline)
    load = readings.load(ranks[0])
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
        "slowest": readings.slowest(ranks),
        "kv_use": load and load.kv_use,
    }
