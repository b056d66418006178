"""The gauges of `/metrics`. They are made afresh from what `/cluster` shows, so a series goes when its worker does."""

from collections import Counter
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from prometheus_client.core import GaugeMetricFamily, Metric
from prometheus_client.registry import Collector

from ..jobs.job import Status

View = Mapping[str, Any]

# From each label to the field that fills it.
_WORKER = {"model": "model", "worker": "id"}
_STAGE = _WORKER | {"pipeline": "pipeline", "rank": "rank"}
_PIPELINE = {"model": "model", "pipeline": "id"}


@dataclass(frozen=True)
class Gauges(Collector):
    workers: Sequence[View]
    pipelines: Sequence[View]
    jobs: Mapping[Status, int] | None  # None while the store does not answer

    def collect(self) -> Iterator[Metric]:
        workers, pipelines = self.workers, self.pipelines
        if self.jobs is not None:
            yield GaugeMetricFamily("towline_queue_length", "Jobs that wait for a pipeline", self.jobs["submitted"])
        yield _census("workers", "Workers in each state", workers)
        yield _census("pipelines", "Pipelines in each state", pipelines)
        yield _each("running_jobs", "Jobs that a pipeline holds", pipelines, "jobs", _PIPELINE)
        yield _each("kv_cache_use_ratio", "The KV cache held by running sequences", pipelines, "kv_use", _PIPELINE)
        yield _each("stage_busy_ratio", "The share of the last seconds spent working", workers, "busy", _STAGE)
        yield _each("stage_link_delay_seconds", "One way, to the next rank", workers, "link_delay", _STAGE)
        yield _each("worker_memory_used_bytes", "What a worker holds on its device", workers, "memory_used", _WORKER)
        yield _each("worker_memory_limit_bytes", "The most that its device has", workers, "memory_limit", _WORKER)


def _each(name: str, help: str, views: Iterable[View], field: str, labels: Mapping[str, str]) -> Metric:
    family = GaugeMetricFamily(f"towline_{name}", help, labels=list(labels))
    for view in views:
        if view[field] is not None:
            family.add_metric([str(view[source]) for source in labels.values()], view[field])
    return family


def _census(name: str, help: str, views: Iterable[View]) -> Metric:
    family = GaugeMetricFamily(f"towline_{name}", help, labels=["model", "state"])
    for labels, count in Counter((view["model"], view["state"]) for view in views).items():
        family.add_metric(labels, count)
    return family
