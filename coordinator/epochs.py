"""Begins and ends epochs, as `cluster/` decides: it stores each, gives its jobs back, and wakes its workers."""

import math
from collections.abc import Callable
from dataclasses import dataclass, field

from loguru import logger

from ..comm.messages import Instruction, without_keys
from .cluster.assignments import Channels, assign
from .cluster.forming import Formation, Forming
from .cluster.membership import Membership, Worker
from .cluster.relays import Relays
from .cluster.rollouts import Rollouts
from .cluster.routing import links_among, relayed_edges, ring_edges
from .cluster.sharing import Sharing
from .jobs.dispatch import Dispatcher
from .jobs.manager import JobManager
from .jobs.retirement import Retirement
from .metrics import Metrics
from .protocol.replies import write_replies
from .store.cluster import ClusterStore, Incidents, Pipeline
from .topics import RELAYED, UNCHECKED, Notify, worker_topic

_BACKOFF_SECONDS = 3.0  # before the workers of a ring that failed to form are assigned again
_SETTLING_SECONDS = 5.0  # after a change, every timer that forming waits on has expired by then


@dataclass(kw_only=True)
class Epochs:
    _store: ClusterStore
    _members: Membership
    _relays: Relays
    _forming: Forming
    _sharing: Sharing
    _rollouts: Rollouts
    _jobs: JobManager
    _dispatcher: Dispatcher
    _retirement: Retirement
    _metrics: Metrics
    _incidents: Incidents
    _notify: Notify
    _clock: Callable[[], float]
    channels: Channels = field(default_factory=Channels)
    _formed_at: float = -math.inf

    def restore(self) -> None:
        """The stored pipelines have kept computing while the coordinator was down."""
        for pipeline in self._store.pipelines():
            self._members.form(pipeline, self._clock())
        for epoch in self._jobs.epochs() - self._members.pipelines.keys():
            self._requeue(epoch)

    def tick(self, was_stalled: bool) -> None:
        now = self._clock()
        self._end_broken()
        if not was_stalled and self._formed_at > self._members.changed_at + _SETTLING_SECONDS:
            self._swap()  # queues and turns change without any report from a worker
            return
        self._form_all()
        self._close_drained()
        self._formed_at = now

    def leases_for(self, pipeline: Pipeline, held: list[str]) -> Instruction | None:
        """The news of jobs for rank 0. An epoch that is about to end gets no new ones."""
        closing, takes_new = self._is_closing(pipeline), self._rollouts.takes_new_jobs(pipeline)
        if not (closing or takes_new):
            self._dispatcher.resume(pipeline, self._rollouts.unfinished(pipeline.model))
        if jobs := self._dispatcher.leases_for(pipeline, held, closing or not takes_new):
            self._sharing.note_work(pipeline, self._clock())
        return jobs

    def form_soon(self) -> None:
        """Forming looks at every worker, so a large cluster leaves it to the next tick."""
        if not self._members.is_large:
            self.form()

    def form(self) -> None:
        self._members.mark_changed(self._clock())
        self._form_all()

    def handle_failure(self, worker: Worker, epoch: int, was_ready: bool) -> None:
        if worker.report.relay_failure is not None:
            self._relays.suspect(worker, self._clock())
            self._end_broken()
            return
        formed = self._members.capacity(self._members.pipelines[epoch]) or was_ready
        cause = f"worker {worker.info.id} reports: {worker.report.detail}"
        self.dissolve(epoch, cause, fault=True, backoff=0 if formed else _BACKOFF_SECONDS)

    def remove_worker(self, worker: Worker, cause: str, fault: bool, keep_channels: bool = False) -> None:
        if worker.assignment is not None:
            self.dissolve(worker.assignment.epoch, f"worker {worker.info.id} {cause}", fault)
        else:
            self._incidents.note(f"Worker {worker.info.id} {cause}")
        if not keep_channels:
            self.channels.forget(worker.info.id)
        self._members.remove(worker, self._clock())
        self._notify(UNCHECKED)
        wake(self._notify, worker, *worker.peers.values())

    def _form_all(self) -> None:
        """Begins every epoch that can begin. It looks at every worker."""
        self._roll_out()
        self._swap()
        while formation := self._forming.next(self._clock()):
            if formation.replaces is not None:
                self.dissolve(formation.replaces.epoch, "it was handed over", fault=False)
            self._begin_epoch(formation)
        wake(self._notify, *(w for w in self._members.workers.values() if w.to_prepare(w.report)))
        wake(self._notify, *(w for w in self._members.offering.values() if w.to_open(w.report) is not None))

    def _roll_out(self) -> None:
        """Moves requested models on. Neither the end of old weights nor the start of new ones is an incident."""
        self._retirement.note_loss(self._rollouts.advance(self._clock()))
        for pipeline in self._rollouts.drained(self._jobs.leased):
            workers = self._members.of(pipeline)
            self._end_epoch(pipeline, fault=None)
            self._rollouts.release(workers)
            logger.info("Epoch {} of pipeline {} has finished its jobs, and ends", pipeline.epoch, pipeline.name)
        while formation := self._rollouts.next(self._clock()):
            self._begin_epoch(formation)
        for pipeline in self._rollouts.reopened():
            wake(self._notify, self._members.rank0(pipeline))

    def _swap(self) -> None:
        """Gives models that share nodes their turns. A swap is neither a fault nor an incident."""
        while formation := self._sharing.next(self._clock()):
            epochs = {worker.assignment.epoch for worker in formation.workers if worker.assignment}
            ending = [self._members.pipelines[epoch] for epoch in epochs]
            for pipeline in ending:
                self._dispatcher.note_loss(pipeline)
                self._end_epoch(pipeline, fault=None)
                for worker in self._members.of(pipeline):
                    worker.survivor_of = None
                name = without_keys(formation.model)
                logger.info("Epoch {} of pipeline {} gives way to {}", pipeline.epoch, pipeline.name, name)
            self._begin_epoch(formation)
            if ending:
                self._metrics.swaps.labels(without_keys(formation.model)).inc()

    def _is_closing(self, pipeline: Pipeline) -> bool:
        """Whether a worker is leaving with nobody to take over, so that the pipeline only finishes its jobs."""
        return any(w.leaving for w in self._members.of(pipeline)) and not self._forming.is_handing_over(pipeline)

    def _close_drained(self) -> None:
        """Ends the closing epochs whose jobs are done, or can go to a replica."""
        for pipeline in list(filter(self._is_closing, self._members.pipelines.values())):
            self._members.mark_changed(self._clock())  # so that the next tick checks it again
            wake(self._notify, self._members.rank0(pipeline))  # so that other replicas stop routing jobs to it
            replicas = (other for other in self._members.serving(pipeline.model) if not self._is_closing(other))
            if not self._jobs.leased(pipeline.epoch) or any(map(self._members.capacity, replicas)):
                self.dissolve(pipeline.epoch, "a worker is leaving", fault=False)

    def _end_broken(self) -> None:
        """Ends each epoch that has lost a relayed link, once it is known whose fault that was."""
        while broken := self._relays.next_break(self._members, self._clock()):
            pipeline = broken.pipeline
            if not broken.is_workers_fault:  # it is a recovery all the same
                self._note_loss(pipeline)
            self.dissolve(pipeline.epoch, broken.cause, broken.is_workers_fault, _BACKOFF_SECONDS * broken.backs_off)

    def _begin_epoch(self, formation: Formation) -> None:
        workers, model = [worker.info for worker in formation.workers], formation.model
        name = formation.replaces.name if formation.replaces else self._members.next_name()
        epoch = self._store.next_epoch()
        relayed = relayed_edges(formation.workers, self._relays)
        channels, notices = self.channels.choose(workers, links_among(formation.workers), relayed)
        assignments = assign(name, epoch, workers, formation.layers, channels, relayed, self._members.silence)
        stages = formation.workers[0].stages_for(model)
        pipeline = Pipeline(name, epoch, model, workers, self._relays.with_tickets(assignments), stages)
        self._store.begin_epoch(pipeline)
        self._members.form(pipeline, self._clock())
        self._forming.formed(formation)
        if relayed:
            self._notify(RELAYED)
        for source, target in ring_edges(formation.workers):
            self._members.introduce(source, target)
        ids = ", ".join(worker.id for worker in workers)
        logger.info("Pipeline {}, epoch {}: {} on {}", name, epoch, pipeline.served_name, ids)
        for notice in notices:
            self._incidents.note_once(notice)
        wake(self._notify, *formation.workers)

    def dissolve(self, epoch: int, cause: str, fault: bool, backoff: float = 0) -> None:
        """Ends an epoch and records an incident."""
        pipeline = self._members.pipelines[epoch]
        self._end_epoch(pipeline, without_keys(cause) if fault else None, backoff)
        self._incidents.note(f"Epoch {epoch} of pipeline {pipeline.name} ended: {cause}")

    def _end_epoch(self, pipeline: Pipeline, fault: str | None, backoff: float = 0) -> None:
        self._store.end_epoch(pipeline.epoch)
        self._requeue(pipeline.epoch, fault)
        wake(self._notify, *self._members.of(pipeline))
        if fault is not None:
            self._note_loss(pipeline)
        self._members.dissolve(pipeline.epoch, self._clock(), backoff)
        self._dispatcher.note_end(pipeline)
        if pipeline.assignments[0].relayed:
            self._notify(RELAYED)
        if fault is not None:
            self._rollouts.note_fault(pipeline, fault)

    def _requeue(self, epoch: int, fault: str | None = None) -> None:
        """Jobs that have all their tokens are finished here, and need no other pipeline."""
        self._jobs.requeue(epoch, write_replies(self._jobs.complete(self._jobs.leased(epoch).values())), fault)

    def _note_loss(self, pipeline: Pipeline) -> None:
        self._dispatcher.note_loss(pipeline)
        self._metrics.recoveries.labels(pipeline.served_name).inc()


def wake(notify: Notify, *workers: Worker) -> None:
    """Has their polls look for news."""
    for worker in workers:
        notify(worker_topic(worker.info.id))
