"""The whole cluster, as `towline status` shows it."""

from dataclasses import dataclass

import msgspec
from rich.console import Group, RenderableType
from rich.text import Text

from ...client import Job
from ...client.records import Json, read_job
from ...client.routes import Routes
from .job_report import clock, hindrance, job_line, state
from .plain import one_line
from .tables import table

_RECENT_JOBS = 10
_RECENT_INCIDENTS = 5
_PREVIEW_CHARACTERS = 60


@dataclass(frozen=True)
class _Worker:
    id: str
    model: str
    state: str
    detail: str
    draining: bool
    pipeline: str | None
    rank: int | None
    prime_ip: str | None
    nccl_port: int | None
    layers: tuple[int, int] | None

    @property
    def place(self) -> tuple[str, str, str, str]:
        """Its pipeline, rank, first and last layer, and prime."""
        if self.layers is None:
            return ("-", "-", "-", "-")
        first, end = self.layers
        host = f"[{self.prime_ip}]" if ":" in str(self.prime_ip) else self.prime_ip
        return (str(self.pipeline), str(self.rank), f"{first}-{end - 1}", f"{host}:{self.nccl_port}")

    @property
    def remark(self) -> str:
        return (", draining" if self.draining else "") + (f": {self.detail}" if self.detail else "")

    def line(self) -> str:
        place = ", pipeline {}, rank {}, layers {}, prime {}".format(*self.place) if self.layers else ""
        return f"worker {self.id} {self.state}{place}{self.remark}"


@dataclass(frozen=True)
class _Pipeline:
    id: str
    epoch: int
    model: str
    state: str
    workers: list[str]
    jobs: int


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


class ClusterReport:
    exit_code: int | None = None

    def __init__(self, url: str, data: Json) -> None:
        self.data = data
        self._url = url
        self._cluster = msgspec.convert(data, _Cluster)
        self._workers = sorted(self._cluster.workers, key=lambda w: (w.rank is None, w.pipeline or "", w.rank or 0))
        self._incidents = self._cluster.incidents[-_RECENT_INCIDENTS:]
        self._jobs = [read_job(view) for view in data["recent_jobs"]]

    @classmethod
    def fetch(cls, routes: Routes) -> "ClusterReport":
        return cls(routes.connection.url, routes.cluster() | {"recent_jobs": routes.jobs(_RECENT_JOBS)["data"]})

    def view(self) -> RenderableType:
        parts: list[RenderableType] = [self._worker_table() if self._workers else Text(self._no_workers())]
        if pipelines := self._cluster.pipelines:
            rows = [(p.id, state(p.state), str(len(p.workers)), str(p.epoch), str(p.jobs), p.model) for p in pipelines]
            parts += [Text(), table(("PIPELINE", "STATE", "STAGES", "EPOCH", "JOBS", "MODEL"), rows)]
        parts += [Text(), Text(f"Jobs: {self._counts()}")]
        if self._jobs:
            parts.append(table(("JOB", "STATUS", "TOKENS", "PROMPT"), map(_job_row, self._jobs)))
        if self._incidents:
            parts += [Text(), table(("TIME", "INCIDENT"), [(clock(i.time), i.message) for i in self._incidents])]
        return Group(*parts)

    def lines(self) -> dict[str, str]:
        lines = {f"incident {i.time} {i.message}": f"incident at {clock(i.time)}: {i.message}" for i in self._incidents}
        lines |= {f"worker {w.id}": w.line() for w in self._workers} or {"no workers": self._no_workers()}
        for p in self._cluster.pipelines:
            lines[f"pipeline {p.id}"] = f"pipeline {p.id} {p.state}, epoch {p.epoch}, serving {p.model}"
        return lines | {job.id: job_line(job) for job in reversed(self._jobs)} | {"jobs": f"jobs: {self._counts()}"}

    def _worker_table(self) -> RenderableType:
        rows = [(w.id, *w.place, _worker_state(w)) for w in self._workers]
        return table(("WORKER", "PIPELINE", "RANK", "LAYERS", "PRIME", "STATE"), rows)

    def _no_workers(self) -> str:
        return f"No workers. Start one with: towline worker --coordinator {self._url} --model MODEL"

    def _counts(self) -> str:
        return ", ".join(f"{count} {status}" for status, count in self._cluster.jobs.items() if count) or "none"


def _worker_state(worker: _Worker) -> Text:
    model = "" if worker.pipeline else f" ({worker.model})"  # otherwise the pipeline's row names it
    return Text.assemble(state(worker.state), one_line(model + worker.remark))


def _job_row(job: Job) -> tuple[str | Text, ...]:
    preview = Text(one_line(job.preview))
    preview.truncate(_PREVIEW_CHARACTERS, overflow="ellipsis")
    if why := hindrance(job):
        preview.append(f"\n{one_line(why)}", "yellow")
    return job.id, state(job.status), str(job.completion_tokens), preview
