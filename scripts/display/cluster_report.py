"""The whole cluster, as `towline status` shows it."""

import msgspec
from rich.console import Group, RenderableType
from rich.text import Text

from ...client import Job
from ...client.records import Json, read_job
from ...client.routes import Routes
from .cluster_records import Cluster, Sample
from .job_report import clock, hindrance, job_line, state
from .load import PLOTTED_SAMPLES, Load
from .plain import one_line
from .stages import measured_lines, pipeline_view, unplaced_view, worker_line
from .tables import table

_RECENT_JOBS = 10
_RECENT_INCIDENTS = 5
_PREVIEW_CHARACTERS = 60


class ClusterReport:
    exit_code: int | None = None

    def __init__(self, url: str, data: Json, samples: list[Json]) -> None:
        self.data = data | {"load": samples[-1] if samples else None}
        self._url = url
        self._cluster = cluster = msgspec.convert(data, Cluster)
        self._workers = sorted(cluster.workers, key=lambda w: (w.rank is None, w.pipeline or "", w.rank or 0))
        pipelines = sorted(cluster.pipelines, key=lambda p: (len(p.id), p.id))
        self._pipelines = [(p, [w for w in self._workers if w.epoch == p.epoch]) for p in pipelines]
        self._incidents = cluster.incidents[-_RECENT_INCIDENTS:]
        self._jobs = [read_job(view) for view in data["recent_jobs"]]
        self._load = Load(msgspec.convert(samples, list[Sample]), cluster.jobs["submitted"])
        self.active = self._load.throughput > 0 or any(w.busy or w.progress is not None for w in self._workers)

    @classmethod
    def fetch(cls, routes: Routes) -> "ClusterReport":
        data = routes.cluster() | {"recent_jobs": routes.jobs(_RECENT_JOBS)["data"]}
        history = routes.connection.call("GET", "/cluster/history", params={"limit": PLOTTED_SAMPLES}).json()
        return cls(routes.connection.url, data, history["samples"])

    def view(self) -> RenderableType:
        """The jobs come last, because a short terminal cuts off the end."""
        parts = [self._load.view(), *(pipeline_view(*pipeline) for pipeline in self._pipelines)]
        if unplaced := [worker for worker in self._workers if worker.rank is None]:
            parts.append(unplaced_view(unplaced))
        if not self._workers:
            parts.append(Text(self._no_workers()))
        if self._incidents:
            parts.append(table(("TIME", "INCIDENT"), [(clock(i.time), i.message) for i in self._incidents]))
        jobs = [table(("JOB", "STATUS", "TOKENS", "PROMPT"), map(_job_row, self._jobs))] if self._jobs else []
        return Group(*(Group(part, Text()) for part in parts), Text(f"Jobs: {self._counts()}"), *jobs)

    def lines(self) -> dict[str, str]:
        lines = {f"incident {i.time} {i.message}": f"incident at {clock(i.time)}: {i.message}" for i in self._incidents}
        lines |= {f"worker {w.id}": worker_line(w) for w in self._workers} or {"no workers": self._no_workers()}
        for p, _ in self._pipelines:
            lines[f"pipeline {p.id}"] = f"pipeline {p.id} {p.state}, epoch {p.epoch}, serving {p.model}"
        for job in reversed(self._jobs):
            lines[job.id] = f"{job.id} running" if job.status == "running" else job_line(job)
        return lines | {"jobs": f"jobs: {self._counts()}"}

    def measurements(self) -> list[str]:
        return [self._load.line(), *(line for pipeline in self._pipelines for line in measured_lines(*pipeline))]

    def _no_workers(self) -> str:
        return f"No workers. Start one with: towline worker --coordinator {self._url} --model MODEL"

    def _counts(self) -> str:
        return ", ".join(f"{count} {status}" for status, count in self._cluster.jobs.items() if count) or "none"


def _job_row(job: Job) -> tuple[str | Text, ...]:
    why = hindrance(job)
    preview = Text(one_line(job.preview)) if why else Text(one_line(job.preview), no_wrap=True, overflow="ellipsis")
    preview.truncate(_PREVIEW_CHARACTERS, overflow="ellipsis")
    if why:
        preview.append(f"\n{one_line(why)}", "yellow")
    return job.id, state(job.status), str(job.completion_tokens), preview
