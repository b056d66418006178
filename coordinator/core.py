"""The coordinator's decisions. One thread makes every call, so nothing here needs a lock."""

import time
from collections import deque
from collections.abc import Callable
from dataclasses import dataclass

from loguru import logger
from sqlalchemy import Engine

from ..comm.messages import Instruction, Poll, Report, WorkerInfo
from .catalog import Catalog
from .errors import conflict
from .ledger import Ledger
from .membership import HANG_UP_SECONDS, Membership, Pipeline, Worker
from .model import Model
from .placement import assign
from .store.cluster import ClusterStore
from .store.jobs import JobStore
from .topics import UNCHECKED, WORKERS, Notify

_REST_SECONDS = 3.0
_PAUSE_SECONDS = 2.0  # a longer gap between ticks means that it was we who were silent


@dataclass(frozen=True)
class Incident:
    time: float
    message: str


class Core:
    def __init__(
        self, engine: Engine, notify: Notify, replicas: int | None = None, clock: Callable[[], float] = time.time
    ) -> None:
        self._store = ClusterStore(engine)
        self._notify = notify
        self._clock = clock
        self._ticked = clock()
        self.incidents: deque[Incident] = deque(maxlen=20)
        self.members = Membership(replicas)
        self.catalog = Catalog(self._store.models(), self.members)
        self.ledger = Ledger(JobStore(engine), self.catalog.models, notify, clock)
        for pipeline in self._store.pipelines():  # it has been computing all along
            self.members.form(pipeline, clock())
        self.ledger.requeue_all_but(self.members.pipelines)

    def join(self, info: WorkerInfo) -> None:
        if old := self.members.predecessor(info):
            self._remove(old, "was restarted")
        if info.id not in self.members.workers:
            logger.info("Worker {} joined from {} to serve {}", info.id, info.address, info.model)
        self.members.add(info, self._clock())
        self._settle()

    def add_model(self, report: Report, model: Model) -> None:
        """A name moves to another model only while no worker serves the old one."""
        self.hear(report)
        old = self.catalog.models.get(model.name)
        if old is not None and old.card.fingerprint == model.card.fingerprint:
            return
        for other in self.members.workers.values():
            holds_old = old and (other.place or other.report.fingerprint == old.card.fingerprint)
            if holds_old and other.info.model == model.name:
                raise conflict(
                    f"Worker {other.info.id} serves {model.name} with another config, tokenizer or weights. Give "
                    "both the same revision or copies of one folder, or this one another --served-name.",
                    "model_differs",
                )
        self._store.put_model(model)
        self.catalog.put(model)
        self._settle()

    def hear(self, report: Report) -> Worker:
        before = self.members.find(report).report
        worker = self.members.hear(report, self._clock())
        now = worker.report
        if worker.place is not None and now.epoch == worker.place.epoch and now.state == "failed":
            formed = self.members.capacity(self.members.pipelines[now.epoch]) or before.state == "ready"
            self._dissolve(now.epoch, f"worker {now.worker} reports: {now.detail}", 0 if formed else _REST_SECONDS)
        if (now.state, now.epoch, now.fingerprint) != (before.state, before.epoch, before.fingerprint):
            self._settle()
        return worker

    def instruct(self, poll: Poll) -> Instruction | None:
        """The answer to a poll, or None while there is no news for its worker."""
        worker = self.members.find(poll.report)
        place, model = worker.place, self.catalog.models.get(worker.info.model)
        if worker.stopping:
            return Instruction(action="break", note="the coordinator said to stop")
        note = "" if place else f"Waiting for {self.members.worker_waits_for(worker)}"
        if (place.epoch if place else None) != poll.report.epoch:
            return Instruction(action="run", assignment=place, note=note)
        if worker.report.fingerprint not in (None, model.card.fingerprint if model else None):
            return Instruction(action="continue", note=note, card_wanted=True)
        if place is not None and place.rank == 0:
            return self._hand_out(self.members.pipelines[place.epoch], poll.held)
        return None if note == poll.note else Instruction(action="continue", note=note)

    def hang_up(self, report: Report) -> None:
        """A poll's connection closed early, as it does when its process is killed."""
        worker = self.members.find(report)
        worker.deadline = min(worker.deadline, self._clock() + HANG_UP_SECONDS)

    def leave(self, report: Report) -> None:
        self._remove(self.members.find(report), f"{'failed' if report.state == 'failed' else 'left'}: {report.detail}")
        self._settle()

    def stop_workers(self) -> list[str]:
        for worker in self.members.workers.values():
            worker.stopping = True
        self._notify(WORKERS)
        return list(self.members.workers)

    def tick(self) -> None:
        now, gap = self._clock(), self._clock() - self._ticked
        self._ticked = now
        for worker in list(self.members.workers.values()):
            if not 0 <= gap < _PAUSE_SECONDS:
                worker.deadline += gap
            if now > worker.deadline:
                self._remove(worker, "was lost: it stopped answering")
        self._form()

    def _hand_out(self, pipeline: Pipeline, held: list[str]) -> Instruction | None:
        """Brings what rank 0 holds into line with what is leased to its epoch."""
        capacity = self.members.capacity(pipeline)
        if capacity is None:
            return None
        model = self.catalog.models[pipeline.model]
        replicas = filter(None, map(self.members.capacity, self.members.serving(pipeline.model)))
        self.ledger.lease(model, pipeline.epoch, capacity, max(replica.cache_tokens for replica in replicas))
        leased = self.ledger.leased(pipeline.epoch)
        room = min(capacity.cache_tokens, model.card.context_limit)
        holding = set(held)
        leases = [job.lease(room) for job in leased.values() if job.id not in holding]
        dropped = list(holding - leased.keys())
        return Instruction(action="continue", leases=leases, dropped=dropped) if leases or dropped else None

    def _settle(self) -> None:
        self._form()
        self._notify(WORKERS)
        self._notify(UNCHECKED)

    def _form(self) -> None:
        fingerprints = {name: model.card.fingerprint for name, model in self.catalog.models.items()}
        while workers := self.members.next_group(fingerprints, self._clock()):
            name, epoch, model = self.members.next_name(), self._store.next_epoch(), workers[0].model
            places = assign(name, epoch, workers, self.catalog.models[model].card)
            pipeline = Pipeline(name, epoch, model, workers, places)
            self._store.begin_epoch(pipeline)
            self.members.form(pipeline, self._clock())
            logger.info("Pipeline {}, epoch {}: {} on {}", name, epoch, model, ", ".join(w.id for w in workers))
            self._notify(WORKERS)

    def _remove(self, worker: Worker, cause: str) -> None:
        self._note(f"Worker {worker.info.id} {cause}")
        if worker.place is not None:
            self._dissolve(worker.place.epoch, f"worker {worker.info.id} is gone", 0)
        del self.members.workers[worker.info.id]
        self._notify(WORKERS)

    def _dissolve(self, epoch: int, cause: str, rest: float) -> None:
        self._store.end_epoch(epoch)
        self.ledger.requeue(epoch)
        self._note(f"Epoch {epoch} of pipeline {self.members.pipelines[epoch].name} ended: {cause}")
        self.members.dissolve(epoch, self._clock() + rest)
        self._notify(WORKERS)

    def _note(self, message: str) -> None:
        logger.warning("{}", message)
        self.incidents.append(Incident(self._clock(), message))
