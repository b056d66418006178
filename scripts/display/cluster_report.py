"""`towline status`: the load, pipelines, workers, incidents and recent jobs, as a screen or as lines."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from math import ceil
from statistics import fmean

import msgspec
from rich.console import Console, ConsoleOptions, Group, RenderableType, RenderResult
from rich.table import Table
from rich.text import Text

from ...client.records import Json, read_job
from ...client.routes import Routes
from ..console import escape_line
from .job_report import RECENT_JOBS, clock, counts_line, job_lines, jobs_table, state
from .tables import table

PLOTTED_SAMPLES = 45
_SMOOTHED_SAMPLES = 3  # tokens of jobs that are not streamed arrive in bursts
_RECENT_INCIDENTS = 5
_NO_WORKERS = "No workers. Start one with `towline worker`. If it asks for an invite, `towline invite` prints one."
_BARS = " ▁▂▃▄▅▆▇█"
_PROGRESS_CELLS = 20


@dataclass(frozen=True)
class _Worker:
    """This record and the next four hold the fields of `/cluster` and `/cluster/history` that are shown."""

    id: str
    model: str
    state: str
    detail: str
    draining: bool
    offloaded: list[str]
    device: str
    tensor_parallel: int
    dtype: str | None
    activation_bits: int | None
    epoch: int | None
    pipeline: str | None
    rank: int | None
    prime_ip: str | None
    nccl_port: int | None
    layers: tuple[int, int] | None
    memory_used: int | None
    memory_limit: int | None
    busy: float | None
    link_delay: float | None
    progress: float | None
    backend: str | None = None  # None, like the next two, until the worker has measured its model
    quantization: str | None = None
    slow_paths: list[str] | None = None

    @property
    def labels(self) -> list[str]:
        offloaded = [f"{name} offloaded" for name in self.offloaded]
        return ["draining", *offloaded] if self.draining else offloaded

    @property
    def devices(self) -> str:
        return self.device if self.tensor_parallel == 1 else f"{self.device} x{self.tensor_parallel}"

    @property
    def precision(self) -> str:
        bits = f"{self.activation_bits}-bit activations" if self.activation_bits else None
        return " + ".join(filter(None, [self.dtype, self.quantization, bits])) or "-"

    @property
    def layer_range(self) -> str:
        return "-" if self.layers is None else f"{self.layers[0]}-{self.layers[1] - 1}"

    @property
    def prime(self) -> str:
        host = f"[{self.prime_ip}]" if ":" in str(self.prime_ip) else self.prime_ip
        return f"{host}:{self.nccl_port}"


@dataclass(frozen=True)
class _Pipeline:
    id: str
    epoch: int
    model: str
    state: str
    jobs: int
    slowest: int | None
    kv_use: float | None
    relays: list[str | None] = field(default_factory=list)  # by each edge's source rank

    @property
    def relayed_edges(self) -> list[str]:
        """A phrase for each relay in use."""
        edges: dict[str, list[str]] = {}
        for rank, relay in enumerate(self.relays):
            if relay is not None:
                edges.setdefault(relay, []).append(f"{rank} to {(rank + 1) % len(self.relays)}")
        return [f"relay {relay} carries rank {' and '.join(each)}" for relay, each in edges.items()]


@dataclass(frozen=True)
class _Incident:
    time: float
    message: str


@dataclass(frozen=True)
class _Cluster:
    workers: list[_Worker]
    pipelines: list[_Pipeline]
    jobs: dict[str, int]
    incidents: list[_Incident]


@dataclass(frozen=True)
class _Sample:
    tokens_per_second: float
    queue_length: int
    first_token_seconds: float | None


class ClusterReport:
    exit_code: int | None = None

    def __init__(self, data: Json, samples: list[Json]) -> None:
        self.data = data | {"load": samples[-1] if samples else None}
        self._cluster = cluster = msgspec.convert(data, _Cluster)
        self._workers = sorted(cluster.workers, key=lambda w: (w.rank is None, w.pipeline or "", w.rank or 0))
        pipelines = sorted(cluster.pipelines, key=lambda p: (len(p.id), p.id))
        self._pipelines = [(p, [w for w in self._workers if w.epoch == p.epoch]) for p in pipelines]
        self._incidents = cluster.incidents[-_RECENT_INCIDENTS:]
        self._jobs = [read_job(view) for view in data["recent_jobs"]]
        self._load = _Load(msgspec.convert(samples, list[_Sample]), cluster.jobs["submitted"])
        self.active = self._load.throughput > 0 or any(w.busy or w.progress is not None for w in self._workers)

    @classmethod
    def fetch(cls, routes: Routes) -> "ClusterReport":
        data = routes.cluster() | {"recent_jobs": routes.jobs(RECENT_JOBS)["data"]}
        history = routes.connection.call("GET", "/cluster/history", params={"limit": PLOTTED_SAMPLES}).json()
        return cls(data, history["samples"])

    def view(self) -> RenderableType:
        """The jobs come last, because a short terminal cuts off the end."""
        parts = [self._load.view(), *(_pipeline_view(*pipeline) for pipeline in self._pipelines)]
        if unassigned := [worker for worker in self._workers if worker.rank is None]:
            parts.append(_unassigned_view(unassigned))
        if not self._workers:
            parts.append(Text(_NO_WORKERS))
        if self._incidents:
            parts.append(table(("TIME", "INCIDENT"), [(clock(i.time), i.message) for i in self._incidents]))
        jobs = [jobs_table(self._jobs, with_users=any(job.user for job in self._jobs))] if self._jobs else []
        return Group(*(Group(part, Text()) for part in parts), Text(f"Jobs: {counts_line(self._cluster.jobs)}"), *jobs)

    def lines(self) -> dict[str, str]:
        lines = {f"incident {i.time} {i.message}": f"incident at {clock(i.time)}: {i.message}" for i in self._incidents}
        lines |= {f"worker {w.id}": _worker_line(w) for w in self._workers} or {"no workers": _NO_WORKERS}
        lines |= {line: f"worker {line}" for w in self._workers for line in _slow_paths(w)}
        for p, _ in self._pipelines:
            facts = [f"pipeline {p.id} {p.state}", f"epoch {p.epoch}", f"serving {p.model}", *p.relayed_edges]
            lines[f"pipeline {p.id}"] = ", ".join(facts)
        return lines | job_lines(self._jobs) | {"jobs": f"jobs: {counts_line(self._cluster.jobs)}"}

    def measurements(self) -> list[str]:
        return [self._load.line(), *(line for pipeline in self._pipelines for line in _measured_lines(*pipeline))]


class _Load:
    """Throughput, queue length and time to first token: the current values, and plots of the recent ones."""

    def __init__(self, samples: Sequence[_Sample], queue_length: int) -> None:
        self._samples = samples
        self._queue_length = queue_length
        self.throughput = fmean([sample.tokens_per_second for sample in samples[-_SMOOTHED_SAMPLES:]] or [0])
        waits = (sample.first_token_seconds for sample in reversed(samples))
        self._first_token = next((wait for wait in waits if wait is not None), None)

    def view(self) -> RenderableType:
        grid, samples = Table.grid(padding=(0, 2)), self._samples
        grid.add_column(style="bold", no_wrap=True)
        grid.add_column(min_width=15, no_wrap=True)  # so that the plots stay still
        grid.add_row("Throughput", self._rate, _Plot([sample.tokens_per_second for sample in samples]))
        grid.add_row("Queue", f"{self._queue_length:,} waiting", _Plot([sample.queue_length for sample in samples]))
        grid.add_row("First token", _duration(self._first_token), _Plot([s.first_token_seconds or 0 for s in samples]))
        return grid

    def line(self) -> str:
        return f"throughput {self._rate}, queue {self._queue_length}, first token {_duration(self._first_token)}"

    @property
    def _rate(self) -> str:
        return f"{self.throughput:,.{int(0 < self.throughput < 10)}f} tokens/s"


def _duration(value: float | None) -> str:
    if value is None:
        return "-"
    return f"{value:.1f} s" if value >= 1 else f"{value * 1000:.{int(value < 0.01)}f} ms"


@dataclass(frozen=True)
class _Plot:
    """As many of the newest values as fit."""

    values: Sequence[float]

    def __rich_console__(self, _: Console, options: ConsoleOptions) -> RenderResult:
        shown = self.values[-options.max_width :]
        top = max(shown, default=0) or 1
        yield Text("".join(_BARS[ceil(value / top * (len(_BARS) - 1))] for value in shown), "cyan")


def _pipeline_view(pipeline: _Pipeline, stages: Sequence[_Worker]) -> RenderableType:
    name = escape_line(f"Pipeline {pipeline.id}")
    title = Text.assemble((name, "bold"), " ", state(pipeline.state), escape_line(f", serving {pipeline.model}"))
    facts = [f"epoch {pipeline.epoch}", *(f"prime {w.prime}" for w in stages[:1]), _pipeline_use(pipeline)]
    if pipeline.slowest is not None:
        facts.append("* slowest")
    headers = ("RANK", "WORKER", "LAYERS", "DEVICE", "MEMORY", "BUSY", "LINK", "STATE")
    rows = [_stage_row(worker, pipeline) for worker in stages]
    # The table has no room for these.
    backends = _by_rank([(w.backend or "-", w) for w in stages])
    precisions = _by_rank([(w.precision, w) for w in stages])
    lines = [", ".join(facts), f"backend {backends}", f"precision {precisions}", *pipeline.relayed_edges]
    return Group(title, *map(Text, map(escape_line, lines)), table(headers, rows, wrapping="WORKER"), *_remarks(stages))


def _stage_row(w: _Worker, pipeline: _Pipeline) -> tuple[str | Text, ...]:
    measured = _memory(w), _busy(w, pipeline), _duration(w.link_delay)
    return str(w.rank), w.id, w.layer_range, w.devices, *measured, state(w.state)


def _unassigned_view(workers: Sequence[_Worker]) -> RenderableType:
    rows = [(w.id, w.devices, w.precision, _memory(w), state(w.state), w.model or "on request") for w in workers]
    backends = [Text(escape_line(f"{w.id}: backend {w.backend}")) for w in workers if w.backend]
    headers = ("WORKER", "DEVICE", "PRECISION", "MEMORY", "STATE", "MODEL")
    return Group(table(headers, rows), *_remarks(workers), *backends)


def _worker_line(worker: _Worker) -> str:
    """Has no measurements, and progress only in tenths, so that noise does not change it."""
    line = f"worker {worker.id} {worker.state}"
    if worker.layers:
        line += f", pipeline {worker.pipeline}, rank {worker.rank}, layers {worker.layer_range}, prime {worker.prime}"
    line = ", ".join([line, *worker.labels])
    detail = worker.detail if worker.progress is None else f"{int(worker.progress * 10) * 10}%"
    return f"{line}: {detail}" if detail else line


def _measured_lines(pipeline: _Pipeline, stages: Sequence[_Worker]) -> Iterator[str]:
    yield f"pipeline {pipeline.id}: {_pipeline_use(pipeline)}"
    for w in stages:
        facts = {"device": w.devices, "memory": _memory(w), "busy": _share(w.busy), "link": _duration(w.link_delay)}
        facts |= {"backend": w.backend or "-", "precision": w.precision if w.dtype else "-"}
        known = [f"{name} {value}" for name, value in facts.items() if value != "-"]
        known += filter(None, ["slowest" if w.rank == pipeline.slowest else "", w.detail])
        yield f"pipeline {pipeline.id} rank {w.rank}: {', '.join(known)}"


def _remarks(workers: Sequence[_Worker]) -> Iterator[Text]:
    """Details, progress and slow paths, which go under the table."""
    for worker in workers:
        if remark := ", ".join(filter(None, [worker.detail, *worker.labels])):
            line = Text(escape_line(f"{worker.id}: "))
            if worker.progress is not None:
                done = round(worker.progress * _PROGRESS_CELLS)
                line.append(f"[{'#' * done}{'.' * (_PROGRESS_CELLS - done)}] {worker.progress:.0%}  ", "cyan")
            yield line.append(escape_line(remark), "red" if worker.state == "failed" else "yellow")
        yield from (Text(escape_line(line), "yellow") for line in _slow_paths(worker))


def _slow_paths(worker: _Worker) -> list[str]:
    return [f"{worker.id}: slow path: {sentence}" for sentence in worker.slow_paths or ()]


def _by_rank(values: Sequence[tuple[str, _Worker]]) -> str:
    """The value if all stages share it, or else each value with its ranks."""
    ranks: dict[str, list[str]] = {}
    for value, worker in values:
        ranks.setdefault(value, []).append(str(worker.rank))
    if len(ranks) == 1:
        return next(iter(ranks))
    return "; ".join(f"{value} on rank {', '.join(each)}" for value, each in ranks.items())


def _pipeline_use(pipeline: _Pipeline) -> str:
    jobs = f"{pipeline.jobs} job{'s' * (pipeline.jobs != 1)}"
    return jobs if pipeline.kv_use is None else f"{jobs}, KV cache {pipeline.kv_use:.0%} used"


def _busy(worker: _Worker, pipeline: _Pipeline) -> Text:
    share = _share(worker.busy).rjust(4)
    return Text(f"{share}*", "bold magenta") if worker.rank == pipeline.slowest else Text(f"{share} ")


def _share(value: float | None) -> str:
    return "-" if value is None else f"{value:.0%}"


def _memory(worker: _Worker) -> str:
    if worker.memory_used is None or worker.memory_limit is None:
        return "-"
    used, limit = worker.memory_used / 1e9, worker.memory_limit / 1e9
    return f"{used:.1f}/{limit:.{int(limit < 10)}f} GB"
