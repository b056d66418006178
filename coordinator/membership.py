"""Which workers there are, and which pipelines they form. Plain data: no store, no sockets, no clock."""

import itertools
from collections import defaultdict
from collections.abc import Mapping
from dataclasses import dataclass

from msgspec import Struct

from ..comm.messages import POLL_SECONDS, Assignment, Capacity, Report, WorkerInfo
from .errors import conflict, not_found

SILENCE_SECONDS = 10.0  # a worker not heard from for this long is gone
# Or for this long, once a poll's connection has closed. It may have been an old poll, with a new one under way.
HANG_UP_SECONDS = POLL_SECONDS + 1


class Pipeline(Struct, frozen=True):
    """One epoch. It is stored, so a new field needs a default."""

    name: str
    epoch: int
    model: str
    workers: list[WorkerInfo]  # by rank
    assignments: list[Assignment]


@dataclass
class Worker:
    info: WorkerInfo
    report: Report
    deadline: float
    place: Assignment | None = None
    last_rank: int | None = None
    rest_until: float = 0.0  # so that a ring which cannot form is not retried in a tight loop
    stopping: bool = False

    def is_free(self, fingerprint: str | None, now: float) -> bool:
        """A worker that died with its epoch never says `spare` again, so it is never placed again."""
        report = self.report
        standing_by = self.place is None and report.state == "spare" and report.epoch is None
        return standing_by and report.fingerprint == fingerprint and not self.stopping and now >= self.rest_until


class Membership:
    def __init__(self, replicas: int | None) -> None:
        self.workers: dict[str, Worker] = {}  # in the order of joining
        self.pipelines: dict[int, Pipeline] = {}  # by epoch
        self._replicas = replicas

    def predecessor(self, info: WorkerInfo) -> Worker | None:
        """The dead worker that `info` replaces. On one machine a slot's lock proves the old holder dead."""
        old = self.workers.get(info.id)
        if old is None or old.info.incarnation == info.incarnation:
            return None
        if old.info.address != info.address:
            message = f"A worker at {old.info.address} is already called {info.id}. Give this one another --id."
            raise conflict(message, "id_in_use")
        return old

    def add(self, info: WorkerInfo, now: float) -> Worker:
        report = Report(worker=info.id, incarnation=info.incarnation, serial=-1, state="starting")
        return self.workers.setdefault(info.id, Worker(info, report, now + SILENCE_SECONDS))

    def find(self, report: Report) -> Worker:
        worker = self.workers.get(report.worker)
        if worker is not None and worker.info.incarnation == report.incarnation:
            return worker
        if worker is not None:
            raise conflict(f"Another worker has since joined as {report.worker}. Give each its own --id.", "replaced")
        raise not_found(f"Worker {report.worker} has not joined.", "unknown_worker")

    def hear(self, report: Report, now: float) -> Worker:
        worker = self.find(report)
        worker.deadline = now + SILENCE_SECONDS
        if report.serial > worker.report.serial:
            worker.report = report
        return worker

    def form(self, pipeline: Pipeline, now: float) -> None:
        self.pipelines[pipeline.epoch] = pipeline
        for info, place in zip(pipeline.workers, pipeline.assignments, strict=True):
            worker = self.add(info, now)  # unknown only after a restart
            worker.place, worker.last_rank = place, place.rank

    def dissolve(self, epoch: int, rest_until: float) -> None:
        for info in self.pipelines.pop(epoch).workers:
            worker = self.workers[info.id]
            worker.place, worker.rest_until = None, rest_until

    def next_group(self, fingerprints: Mapping[str, str], now: float) -> list[WorkerInfo] | None:
        """Free workers that make a whole pipeline, in rank order."""
        free: dict[tuple[str, int], list[Worker]] = defaultdict(list)
        for worker in self.workers.values():
            if worker.is_free(fingerprints.get(worker.info.model), now):
                free[worker.info.model, worker.info.stages].append(worker)
        for (model, stages), workers in free.items():
            if len(workers) >= stages and not self._has_all_replicas(model):
                return _in_rank_order(workers, stages)
        return None

    def next_name(self) -> str:
        taken = {pipeline.name for pipeline in self.pipelines.values()}
        return next(name for number in itertools.count() if (name := f"p{number}") not in taken)

    def capacity(self, pipeline: Pipeline) -> Capacity | None:
        """None until the ring is whole, which rank 0 is the last to learn."""
        report = self.workers[pipeline.workers[0].id].report
        return report.capacity if report.epoch == pipeline.epoch else None

    def serving(self, model: str | None) -> list[Pipeline]:
        return [pipeline for pipeline in self.pipelines.values() if pipeline.model == model]

    def job_waits_for(self, model: str | None) -> str:
        workers = [worker for worker in self.workers.values() if model in (None, worker.info.model)]
        if not workers:
            return f"a worker that serves {model or 'a model'}"
        pipelines = self.serving(workers[0].info.model)
        if any(map(self.capacity, pipelines)):
            return "its turn"
        return "the pipeline to load" if pipelines else self.worker_waits_for(workers[0])

    def worker_waits_for(self, worker: Worker) -> str:
        """Why a worker has no place."""
        info = worker.info
        if self._has_all_replicas(info.model):
            return f"a place: {info.model} has all its pipelines"
        peers = [other for other in self.workers.values() if other.place is None and other.info.model == info.model]
        missing = info.stages - sum(peer.info.stages == info.stages for peer in peers)
        if missing <= 0:
            return f"the workers of {info.model} to get ready"
        note = f"{missing} more worker{'s' * (missing > 1)} of {info.model} with --stages {info.stages}"
        others = sorted({peer.info.stages for peer in peers} - {info.stages})
        return f"{note} (another was started with --stages {others[0]})" if others else note

    def _has_all_replicas(self, model: str) -> bool:
        return self._replicas is not None and len(self.serving(model)) >= self._replicas


def _in_rank_order(workers: list[Worker], stages: int) -> list[WorkerInfo]:
    """Survivors of an earlier epoch get their old ranks, so they keep the weights that they hold."""
    kept = {worker.last_rank: worker for worker in workers if worker.last_rank is not None}
    others = (worker for worker in workers if worker.last_rank is None or kept[worker.last_rank] is not worker)
    return [(kept.get(rank) or next(others)).info for rank in range(stages)]
