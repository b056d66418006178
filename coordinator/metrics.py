"""Prometheus counters, histograms and gauges, and the history behind the page's plots. No decision uses them."""

import collections
from collections.abc import Callable, Container, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from msgspec.structs import astuple
from prometheus_client import CollectorRegistry, Counter, Histogram, disable_created_metrics
from prometheus_client.core import GaugeMetricFamily, Metric
from prometheus_client.registry import Collector

from ..comm.messages import Counters
from .protocol.job import ENDED, Job, Status

_WAIT_BUCKETS = (0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 5, 10, 30, 60, 300, 1800)
_TOKEN_BUCKETS = (0.0025, 0.005, 0.01, 0.02, 0.04, 0.08, 0.15, 0.3, 0.6, 1.2, 2.5, 5)
INTERVAL_SECONDS = 2.0  # of one sample in the history
KEPT_SAMPLES = 450

View = Mapping[str, Any]
# From each label to the field that fills it.
_WORKER = {"model": "model", "worker": "id"}
_STAGE = _WORKER | {"pipeline": "pipeline", "rank": "rank"}
_PIPELINE = {"model": "model", "pipeline": "id"}

disable_created_metrics()  # type: ignore[no-untyped-call]


class Metrics:
    """`models` are those with metadata. Only they become labels, since a job may name any model at all."""

    def __init__(self, models: Container[str], clock: Callable[[], float]) -> None:
        self.registry = CollectorRegistry()
        self.history = History(clock())
        self._models = models
        self._clock = clock
        self._started = clock()
        self._counters: list[Counter] = []
        self._generated = self._counter("generated_tokens", "Tokens generated, as in the replies' usage")
        self._prompts = self._counter("prompt_tokens", "Tokens in the prompts of the jobs that have begun to answer")
        self.recoveries = self._counter("recoveries", "Times that a pipeline broke and its jobs were taken back")
        self.swaps = self._counter("model_swaps", "Times that this model took over nodes that it shares")
        self._counts = (  # in the order of `Counters`
            self._counter("prefix_cache_queried_tokens", "Tokens looked up in the prefix cache"),
            self._counter("prefix_cache_hit_tokens", "Tokens found in the prefix cache"),
            self._counter("drafts", "Draft tokens sent round the ring"),
            self._counter("drafts_accepted", "Draft tokens that were accepted"),
        )
        self._ended = Counter("towline_jobs_ended", "Jobs that have ended", ("model", "status"), registry=self.registry)
        self._first_token = self._histogram("time_to_first_token", "From submission to first output", _WAIT_BUCKETS)
        self._per_token = self._histogram("time_per_output_token", "A job's mean, after first output", _TOKEN_BUCKETS)
        self._duration = self._histogram("job_duration", "From submission to a finished job", _WAIT_BUCKETS)

    def start_series(self, model: str) -> None:
        """A rate would miss the first rise of a counter that had never been seen at zero."""
        for counter in self._counters:
            counter.labels(model)
        for status in ENDED:
            self._ended.labels(model, status)

    def note_output(self, job: Job, generated: int) -> None:
        """Counts a delta that added so many generated tokens. A repeated or recomputed one adds none."""
        if generated > 0:
            self._generated.labels(job.model).inc(generated)
            self.history.note_tokens(generated)
        if len(job.log) > 1:
            return
        now = self._clock()
        self._prompts.labels(job.model).inc(job.spec.num_prompt_tokens)
        job.first_output = now, generated
        if job.created >= self._started:  # an older one may have been answering long before the restart
            waited = max(0.0, now - job.created)
            self._first_token.labels(job.model, _kind(job)).observe(waited)
            if job.batch is None:
                self.history.note_first_token(waited)

    def note_end(self, job: Job) -> None:
        self._ended.labels(job.model if job.model in self._models else "", job.status).inc()
        if job.status != "finished":
            return
        now, labels = self._clock(), (job.model, _kind(job))
        self._duration.labels(*labels).observe(max(0.0, now - job.created))
        if job.first_output is not None:
            then, generated = job.first_output
            if (later := (job.num_generated - generated) / job.spec.num_sequences) >= 1:
                self._per_token.labels(*labels).observe(max(0.0, now - then) / later)

    def note_counts(self, model: str, gain: Counters) -> None:
        if model in self._models:
            for counter, count in zip(self._counts, astuple(gain), strict=True):
                counter.labels(model).inc(count)

    def _counter(self, name: str, help: str) -> Counter:
        self._counters.append(Counter(f"towline_{name}", help, ("model",), registry=self.registry))
        return self._counters[-1]

    def _histogram(self, name: str, help: str, buckets: tuple[float, ...]) -> Histogram:
        return Histogram(f"towline_{name}_seconds", help, ("model", "kind"), registry=self.registry, buckets=buckets)


def _kind(job: Job) -> str:
    """Only a streamed job's first output is its first token. Other jobs get their tokens many at a time."""
    if job.batch is not None:
        return "batch"
    return "streamed" if job.has_events or job.spec.sampling.stream else "whole"


@dataclass(frozen=True)
class Sample:
    time: float  # at the end of its interval
    tokens_per_second: float
    queue_length: int
    first_token_seconds: float | None  # the mean


class History:
    """The cluster's recent load, for plots. It is not stored."""

    def __init__(self, now: float) -> None:
        self.samples: collections.deque[Sample] = collections.deque(maxlen=KEPT_SAMPLES)
        self._begin(now)

    def note_tokens(self, count: int) -> None:
        self._num_tokens += count

    def note_first_token(self, seconds: float) -> None:
        self._num_first_tokens += 1
        self._waited += seconds

    def close_interval(self, now: float, queue_length: int) -> None:
        rate = self._num_tokens / max(now - self._since, INTERVAL_SECONDS)  # the clock may have been set back
        wait = round(self._waited / self._num_first_tokens, 4) if self._num_first_tokens else None
        self.samples.append(Sample(round(now, 3), round(rate, 2), queue_length, wait))
        self._begin(now)

    def _begin(self, now: float) -> None:
        self._since = now
        self._num_tokens = self._num_first_tokens = 0
        self._waited = 0.0


@dataclass(frozen=True)
class Gauges(Collector):
    """Built at each scrape from what `/cluster` shows, so that a series disappears with its worker."""

    workers: Sequence[View]
    pipelines: Sequence[View]
    jobs: Mapping[Status, int] | None  # None while the store does not answer

    def collect(self) -> Iterator[Metric]:
        workers, pipelines = self.workers, self.pipelines
        if self.jobs is not None:
            yield GaugeMetricFamily("towline_queue_length", "Jobs that wait for a pipeline", self.jobs["submitted"])
        yield _count_by_state("workers", "Workers in each state", workers)
        yield _count_by_state("pipelines", "Pipelines in each state", pipelines)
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


def _count_by_state(name: str, help: str, views: Iterable[View]) -> Metric:
    family = GaugeMetricFamily(f"towline_{name}", help, labels=["model", "state"])
    for labels, count in collections.Counter((view["model"], view["state"]) for view in views).items():
        family.add_metric(labels, count)
    return family
