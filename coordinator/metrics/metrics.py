"""What the coordinator has counted and timed since it started. Gauges are read at each scrape, in `api/gauges.py`."""

from collections.abc import Callable, Container

from msgspec.structs import astuple
from prometheus_client import CollectorRegistry, Counter, Histogram, disable_created_metrics

from ...comm.messages import Counters
from ..jobs.job import ENDED, Job
from .history import History

_WAIT_BUCKETS = (0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 5, 10, 30, 60, 300, 1800)
_TOKEN_BUCKETS = (0.0025, 0.005, 0.01, 0.02, 0.04, 0.08, 0.15, 0.3, 0.6, 1.2, 2.5, 5)

disable_created_metrics()  # type: ignore[no-untyped-call]


class Metrics:
    """`models` are those with a card. Only they become labels, since a job may name any model at all."""

    def __init__(self, models: Container[str], clock: Callable[[], float]) -> None:
        self.registry = CollectorRegistry()
        self.history = History(clock())
        self._models = models
        self._clock = clock
        self._started = clock()
        self._counters: list[Counter] = []
        self._generated = self._counter("generated_tokens", "Tokens generated, as in the replies' usage")
        self._prompts = self._counter("prompt_tokens", "Tokens in the prompts of the jobs that have begun to answer")
        self._recoveries = self._counter("recoveries", "Times that a pipeline broke and its jobs were taken back")
        self._swaps = self._counter("model_swaps", "Times that this model took over nodes that it shares")
        self._counts = (  # in the order of `Counters`
            self._counter("prefix_cache_queried_tokens", "Tokens looked up in the prefix cache"),
            self._counter("prefix_cache_hit_tokens", "Tokens found in the prefix cache"),
            self._counter("drafts", "Guessed tokens sent round the ring"),
            self._counter("drafts_accepted", "Guessed tokens that held"),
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
        """After a delta that added so many generated tokens. A repeat or a recomputation adds none."""
        if generated > 0:
            self._generated.labels(job.model).inc(generated)
            self.history.note_tokens(generated)
        if len(job.log) > 1:
            return
        now = self._clock()
        self._prompts.labels(job.model).inc(job.plan.prompt_tokens)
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
            if (later := (job.generated - generated) / job.plan.sequences) >= 1:
                self._per_token.labels(*labels).observe(max(0.0, now - then) / later)

    def note_counts(self, model: str, gain: Counters) -> None:
        if model in self._models:
            for counter, count in zip(self._counts, astuple(gain), strict=True):
                counter.labels(model).inc(count)

    def note_recovery(self, model: str) -> None:
        self._recoveries.labels(model).inc()

    def note_swap(self, model: str) -> None:
        self._swaps.labels(model).inc()

    def _counter(self, name: str, help: str) -> Counter:
        self._counters.append(Counter(f"towline_{name}", help, ("model",), registry=self.registry))
        return self._counters[-1]

    def _histogram(self, name: str, help: str, buckets: tuple[float, ...]) -> Histogram:
        return Histogram(f"towline_{name}_seconds", help, ("model", "kind"), registry=self.registry, buckets=buckets)


def _kind(job: Job) -> str:
    """Only a streamed job's first output is its first token. The others get theirs many at a time."""
    if job.batch is not None:
        return "batch"
    return "streamed" if job.has_events or job.plan.sampling.stream else "whole"
