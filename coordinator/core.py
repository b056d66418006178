"""The coordinator's decisions. One thread makes every call, so nothing here needs a lock."""

import time
from collections import deque
from collections.abc import Callable
from dataclasses import dataclass

from loguru import logger
from sqlalchemy import Engine

from ..comm.messages import SILENCE_SECONDS, Instruction, Poll, Report, Welcome, WorkerInfo
from .catalog import Catalog
from .dispatch import Dispatch
from .errors import conflict, not_found
from .forming import Formation, Forming, links_among
from .ledger import Ledger
from .membership import Membership, Pipeline, Worker
from .model import Model
from .placement import assign, member_for
from .store.cluster import ClusterStore
from .store.jobs import JobStore
from .topics import UNCHECKED, Notify, worker_topic

_REST_SECONDS = 3.0
_PAUSE_SECONDS = 2.0  # a longer gap between ticks means that it was we who were silent


@dataclass(frozen=True)
class Incident:
    time: float
    message: str


class Core:
    def __init__(
        self,
        engine: Engine,
        notify: Notify,
        replicas: int | None = None,
        clock: Callable[[], float] = time.time,
        silence: float = SILENCE_SECONDS,
    ) -> None:
        self._store = ClusterStore(engine)
        self._notify = notify
        self._clock = clock
        self._ticked = clock()
        self.incidents: deque[Incident] = deque(maxlen=20)
        self.members = Membership(silence)
        self.catalog = Catalog(self._store.models(), self.members)
        self.ledger = Ledger(JobStore(engine), self.catalog.models, notify, clock)
        self._forming = Forming(self.members, self.catalog.models, replicas)
        self._dispatch = Dispatch(self.members, self.catalog, self.ledger, notify, clock)
        self.ledger.offer = self._dispatch.offer
        for pipeline in self._store.pipelines():  # it has been computing all along
            self.members.form(pipeline, clock())
        self.ledger.requeue_all_but(self.members.pipelines)

    def join(self, info: WorkerInfo) -> Welcome:
        if old := self.members.predecessor(info):
            self._remove(old, "was restarted", fault=True)
        if info.id not in self.members.workers:
            logger.info("Worker {} joined from {} to serve {}", info.id, info.address, info.model)
        self.members.add(info, self._clock())
        self._form_soon()
        self._notify(UNCHECKED)
        model = self.catalog.models.get(info.model)
        return Welcome(model.card.revision if model and self._holder_of(model) else None)

    def add_model(self, report: Report, model: Model) -> None:
        """A name moves to another model only while no worker serves the old one."""
        self.hear(report)
        old = self.catalog.models.get(model.name)
        if old is not None and old.card.fingerprint == model.card.fingerprint:
            return
        if old is not None and (other := self._holder_of(old)):
            raise conflict(
                f"Worker {other.info.id} serves {model.name} with another config, tokenizer or weights. Give "
                "both the same revision or copies of one folder, or this one another --served-name.",
                "model_differs",
            )
        self._store.put_model(model)
        self.catalog.put(model)
        self._form()
        self._notify(UNCHECKED)

    def hear(self, report: Report) -> Worker:
        before = self.members.find(report).report
        worker = self.members.hear(report, self._clock())
        now = worker.report
        if now.profile is not None and worker.measured_by is None:
            self.members.introduce(worker, self._clock())
            self._wake(worker, *worker.peers.values())
        if worker.place is not None and now.epoch == worker.place.epoch and now.state == "failed":
            formed = self.members.capacity(self.members.pipelines[now.epoch]) or before.state == "ready"
            cause = f"worker {now.worker} reports: {now.detail}"
            self._dissolve(now.epoch, cause, fault=True, rest=0 if formed else _REST_SECONDS)
        if _gist(now) != _gist(before):
            self.members.note_links(worker, self._clock())
            self._wake(worker)
            if worker.place is None or now.draining or now.links != before.links:
                self._form_soon()
        return worker

    def is_routine(self, poll: Poll) -> bool:
        """Whether answering it needs no store: it tells nothing new, and no job can be leased to its worker."""
        worker = self.members.workers.get(poll.report.worker)
        if worker is None or worker.report.state == "failed" or _gist(poll.report) != _gist(worker.report):
            return False
        return worker.place is None or worker.place.rank > 0

    def poll(self, poll: Poll) -> Instruction | None:
        self.hear(poll.report)
        return self.instruct(poll)

    def instruct(self, poll: Poll) -> Instruction | None:
        """The answer to a poll, or None while there is no news for its worker."""
        worker = self.members.find(poll.report)
        place, model = worker.place, self.catalog.models.get(worker.info.model)
        if worker.stopping or (worker.leaving and place is None):
            note = "the coordinator said to stop" if worker.stopping else "it has been drained"
            return Instruction(action="break", note=note)
        note = "" if place or worker.report.state == "starting" else f"Waiting for {worker.waits_for}"
        if (place.epoch if place else None) != poll.report.epoch:
            return Instruction(action="run", assignment=place, note=note)
        if worker.report.fingerprint not in (None, model.card.fingerprint if model else None):
            return Instruction(action="continue", note=note, card_wanted=True)
        if {peer.info.public_key for peer in worker.peers.values()} != set(poll.report.peers):
            peers = [member_for(peer.info, [worker.info]) for peer in worker.peers.values()]
            return Instruction(action="continue", note=note, peers=peers)
        if worker.next_layers not in (None, poll.report.preparing):
            return Instruction(action="continue", note=note, prepare=worker.next_layers)
        if place is not None and place.rank == 0:
            pipeline = self.members.pipelines[place.epoch]
            return self._dispatch.hand_out(pipeline, poll.held, self._is_closing(pipeline))
        return None if note == poll.note else Instruction(action="continue", note=note)

    def hang_up(self, report: Report) -> None:
        """A poll's connection closed early, as it does when its process is killed."""
        self.members.hang_up(report, self._clock())

    def leave(self, report: Report) -> None:
        failed = report.state == "failed"
        self._remove(self.members.find(report), f"{'failed' if failed else 'left'}: {report.detail}", fault=failed)
        self._form_soon()

    def drain(self, id: str) -> None:
        worker = self.members.workers.get(id)
        if worker is None:
            raise not_found(f"There is no worker {id!r}. `towline status` lists them.", "worker_not_found", "worker")
        worker.told_to_drain = True
        self._wake(worker)
        self._form()

    def stop_workers(self) -> list[str]:
        for worker in self.members.workers.values():
            worker.stopping = True
            self._wake(worker)
        return list(self.members.workers)

    def tick(self) -> None:
        now, gap = self._clock(), self._clock() - self._ticked
        self._ticked = now
        if not 0 <= gap < _PAUSE_SECONDS:
            for worker in self.members.workers.values():
                worker.deadline += gap
        for worker in [worker for worker in self.members.workers.values() if now > worker.deadline]:
            self._remove(worker, "was lost: it stopped answering", fault=True)
        self._form()
        for pipeline in list(filter(self._is_closing, self.members.pipelines.values())):
            replicas = (other for other in self.members.serving(pipeline.model) if not self._is_closing(other))
            if not self.ledger.leased(pipeline.epoch) or any(map(self.members.capacity, replicas)):
                self._dissolve(pipeline.epoch, "a worker is leaving", fault=False)

    def _is_closing(self, pipeline: Pipeline) -> bool:
        """It is losing a worker and nobody can take over, so it only finishes its jobs."""
        return any(w.leaving for w in self.members.of(pipeline)) and not self._forming.is_handing_over(pipeline)

    def _holder_of(self, model: Model) -> Worker | None:
        named = (worker for worker in self.members.workers.values() if worker.info.model == model.name)
        return next((w for w in named if w.place or w.report.fingerprint == model.card.fingerprint), None)

    def _form_soon(self) -> None:
        """Forming looks at every worker, so a large cluster leaves it to the next tick."""
        if not self.members.is_large:
            self._form()

    def _form(self) -> None:
        while formation := self._forming.next(self._clock()):
            if formation.replaces is not None:
                self._dissolve(formation.replaces.epoch, "it was handed over", fault=False)
            self._begin(formation)
            self._forming.formed(formation)
        self._wake(*(w for w in self.members.workers.values() if w.next_layers not in (None, w.report.preparing)))

    def _begin(self, formation: Formation) -> None:
        workers = [worker.info for worker in formation.workers]
        name = formation.replaces.name if formation.replaces else self.members.next_name()
        epoch, model = self._store.next_epoch(), workers[0].model
        places = assign(name, epoch, workers, formation.layers, links_among(formation.workers), self.members.silence)
        pipeline = Pipeline(name, epoch, model, workers, places)
        self._store.begin_epoch(pipeline)
        self.members.form(pipeline, self._clock())
        logger.info("Pipeline {}, epoch {}: {} on {}", name, epoch, model, ", ".join(w.id for w in workers))
        self._wake(*formation.workers)

    def _remove(self, worker: Worker, cause: str, fault: bool) -> None:
        if worker.place is not None:
            self._dissolve(worker.place.epoch, f"worker {worker.info.id} {cause}", fault)
        else:
            self._note(f"Worker {worker.info.id} {cause}")
        self.members.remove(worker)
        self._notify(UNCHECKED)
        self._wake(worker, *worker.peers.values())

    def _dissolve(self, epoch: int, cause: str, fault: bool, rest: float = 0) -> None:
        pipeline = self.members.pipelines[epoch]
        self._store.end_epoch(epoch)
        self.ledger.requeue(epoch, cause if fault else None)
        self._note(f"Epoch {epoch} of pipeline {pipeline.name} ended: {cause}")
        self._wake(*self.members.of(pipeline))
        if fault:
            self._dispatch.note_loss(pipeline)
        self.members.dissolve(epoch, self._clock(), rest)
        self._dispatch.offer(pipeline.model)

    def _wake(self, *workers: Worker) -> None:
        for worker in workers:
            self._notify(worker_topic(worker.info.id))

    def _note(self, message: str) -> None:
        logger.warning("{}", message)
        self.incidents.append(Incident(self._clock(), message))


def _gist(report: Report) -> object:
    """What decisions depend on, unlike the progress of a download."""
    return report.state, report.epoch, report.fingerprint, report.held, report.links, report.draining
