"""Begins and ends epochs, as forming and sharing decide. The store is written first."""

from collections.abc import Callable

from loguru import logger

from ..jobs.dispatch import Dispatch
from ..jobs.ledger import Ledger
from ..store.cluster import ClusterStore
from .assignments import assign
from .channels import Channels
from .forming import Forming
from .incidents import Incidents
from .membership import Membership, Pipeline
from .placer import Formation, links_among
from .sharing import Sharing
from .worker import Worker


class Epochs:
    def __init__(
        self,
        store: ClusterStore,
        members: Membership,
        ledger: Ledger,
        dispatch: Dispatch,
        forming: Forming,
        sharing: Sharing,
        wake: Callable[..., None],
        clock: Callable[[], float],
    ) -> None:
        self.incidents = Incidents(store, clock)
        self.channels = Channels()
        self._store = store
        self._members = members
        self._ledger = ledger
        self._dispatch = dispatch
        self._forming = forming
        self._sharing = sharing
        self._wake = wake
        self._clock = clock

    def form(self) -> None:
        """Begins every epoch that can begin. It looks at every worker."""
        self.swap()
        while formation := self._forming.next(self._clock()):
            if formation.replaces is not None:
                self.dissolve(formation.replaces.epoch, "it was handed over", fault=False)
            self._begin(formation)
        self._wake(*(worker for worker in self._members.workers.values() if worker.must_prepare(worker.report)))

    def swap(self) -> None:
        """Gives models that share nodes their turns. A swap is neither a fault nor an incident."""
        while formation := self._sharing.next(self._clock()):
            ending = [self._members.pipelines[e] for e in {w.place.epoch for w in formation.workers if w.place}]
            for pipeline in ending:
                self._dispatch.note_loss(pipeline)
                self._end(pipeline, fault=None)
                for worker in self._members.of(pipeline):
                    worker.survivor_of = None
                logger.info("Epoch {} of pipeline {} gives way to {}", pipeline.epoch, pipeline.name, formation.model)
            self._begin(formation)
            if ending:
                self._ledger.metrics.note_swap(formation.model)

    def is_closing(self, pipeline: Pipeline) -> bool:
        """It is losing a worker and nobody can take over, so it only finishes its jobs."""
        return any(w.leaving for w in self._members.of(pipeline)) and not self._forming.is_handing_over(pipeline)

    def close(self) -> None:
        """Ends the closing epochs whose jobs are done, or can go to a replica."""
        for pipeline in list(filter(self.is_closing, self._members.pipelines.values())):
            self._members.stir(self._clock())  # to be looked at again
            self._wake(self._members.lead(pipeline))  # so that other replicas stop dealing jobs to it
            replicas = (other for other in self._members.serving(pipeline.model) if not self.is_closing(other))
            if not self._ledger.leased(pipeline.epoch) or any(map(self._members.capacity, replicas)):
                self.dissolve(pipeline.epoch, "a worker is leaving", fault=False)

    def dissolve(self, epoch: int, cause: str, fault: bool, rest: float = 0) -> None:
        pipeline = self._members.pipelines[epoch]
        self._end(pipeline, cause if fault else None, rest)
        self.incidents.note(f"Epoch {epoch} of pipeline {pipeline.name} ended: {cause}")

    def release(self, worker: Worker, cause: str, fault: bool) -> None:
        """Ends the epoch of a worker that is gone."""
        if worker.place is not None:
            self.dissolve(worker.place.epoch, f"worker {worker.info.id} {cause}", fault)
        else:
            self.incidents.note(f"Worker {worker.info.id} {cause}")

    def _begin(self, formation: Formation) -> None:
        workers, model = [worker.info for worker in formation.workers], formation.model
        name = formation.replaces.name if formation.replaces else self._members.next_name()
        epoch = self._store.next_epoch()
        channels, fallbacks = self.channels.choose(workers, links_among(formation.workers))
        places = assign(name, epoch, workers, formation.layers, channels, self._members.silence)
        pipeline = Pipeline(name, epoch, model, workers, places)
        self._store.begin_epoch(pipeline)
        self._members.form(pipeline, self._clock())
        self._forming.formed(formation)
        logger.info("Pipeline {}, epoch {}: {} on {}", name, epoch, model, ", ".join(w.id for w in workers))
        for fallback in fallbacks:
            self.incidents.note_once(fallback)
        self._wake(*formation.workers)

    def _end(self, pipeline: Pipeline, fault: str | None, rest: float = 0) -> None:
        self._store.end_epoch(pipeline.epoch)
        self._ledger.requeue(pipeline.epoch, fault)
        self._wake(*self._members.of(pipeline))
        if fault is not None:
            self._dispatch.note_loss(pipeline)
            self._ledger.metrics.note_recovery(pipeline.model)
        self._members.dissolve(pipeline.epoch, self._clock(), rest)
        self._dispatch.note_end(pipeline)
