"""Finds workers for the models that `turns.py` says may have them, among those that list several."""

from ..jobs.job import Job
from ..jobs.ledger import Ledger
from .catalog import Catalog
from .membership import Membership, Pipeline
from .placer import Formation, Placer, stage_counts
from .shortage import explain
from .turns import Claim, Sight, Turns
from .worker import RETURN_SECONDS, Group, Worker


class Sharing:
    def __init__(
        self, members: Membership, catalog: Catalog, ledger: Ledger, replicas: int | None, swap_wait: float
    ) -> None:
        self._members = members
        self._catalog = catalog
        self._ledger = ledger
        self._turns = Turns(swap_wait)
        self._replicas = replicas
        self._placer = Placer()
        self._oldest: dict[int, tuple[Job, int]] = {}  # that each epoch first held, with the length of its log then

    def next(self, now: float) -> Formation | None:
        """A pipeline for a model whose jobs wait, from spares and from pipelines whose turn is over."""
        self._look(now)
        self._placer.forget_unasked()
        self._members.queues_wait_for.clear()
        promised: set[Worker] = set()
        for claim in self._turns.claims(now):
            groups: dict[Group, list[Worker]] = {}
            for worker in self._members.workers.values():
                if claim.model in worker.info.models and not (worker.leaving or worker.hung_up):
                    groups.setdefault((claim.model, worker.info.stages), []).append(worker)
            for group, workers in groups.items():
                if formation := self._press(claim, group, workers, promised, now):
                    return formation
        return None

    def note_work(self, pipeline: Pipeline, now: float) -> None:
        """Its rank 0 has just been told of jobs to take or to drop."""
        if pipeline.model in self._members.shared:
            self._watch(pipeline)
            self._turns.note_work(pipeline.epoch, now)

    def _look(self, now: float) -> None:
        shared = self._members.shared
        pipelines = [each for each in self._members.pipelines.values() if each.model in shared] if shared else []
        self._oldest = {epoch: job for epoch, job in self._oldest.items() if epoch in self._members.pipelines}
        queued = [model for model in shared if self._ledger.has_queued(model)]
        self._turns.look(now, {pipeline.epoch: self._sight(pipeline) for pipeline in pipelines}, queued)

    def _watch(self, pipeline: Pipeline) -> None:
        if pipeline.epoch not in self._oldest and (held := self._ledger.leased(pipeline.epoch)):
            first = min(held.values(), key=lambda job: job.created)
            self._oldest[pipeline.epoch] = first, len(first.log)

    def _sight(self, pipeline: Pipeline) -> Sight:
        self._watch(pipeline)  # it may have held its jobs since before a restart
        held = self._ledger.leased(pipeline.epoch)
        job, logged = self._oldest.get(pipeline.epoch, (None, 0))
        delivered = job is not None and (job.ended or len(job.log) > logged)
        return Sight(pipeline.model, self._members.capacity(pipeline) is not None, bool(held), delivered)

    def _press(
        self, claim: Claim, group: Group, workers: list[Worker], promised: set[Worker], now: float
    ) -> Formation | None:
        """If an overdue claim must wait on, it adds the workers that it needs to those `promised`."""
        model, wanted = group
        serving = len(self._members.serving(model))
        if self._replicas is not None and serving >= self._replicas:
            return None
        if any(worker.due_for(now) == model for worker in workers):  # its survivors are about to form again
            return None
        able = [w for w in workers if w.is_measured(now) and self._catalog.missing_card(w) is None]
        frugal = serving + 1 != self._replicas
        if serving:  # so nobody asks what it waits for, and a layout of all its workers would be wasted
            return self._gather(claim, [w for w in able if w not in promised], wanted, frugal, now)
        # It shrinks only for want of workers, and not before those that a restart has hidden can have joined again.
        settled = len(able) == len(workers) and claim.waited >= RETURN_SECONDS
        may_shrink = settled and any(worker.report.served for worker in able)
        counts = stage_counts(wanted, len(able), 1 if may_shrink else wanted or 1)
        best = self._placer.place(model, able, counts, frugal)
        if best is None:
            shortfall = self._placer.shortfall(model, able, counts, frugal)
            self._members.queues_wait_for.setdefault(model, explain(group, workers, able, shortfall, self._members))
            return None
        size = len(best.workers) if wanted else None
        if found := self._gather(claim, [w for w in able if w not in promised], size, frugal, now):
            return found
        self._members.queues_wait_for[model] = _turn_after(best)
        if claim.overdue:
            promised.update(best.workers)
        return None

    def _gather(self, claim: Claim, able: list[Worker], size: int | None, frugal: bool, now: float) -> Formation | None:
        """From spares alone, or else with one pipeline's workers, or else with those of several."""
        for epochs in [[], *([epoch] for epoch in claim.any_of), claim.all_of]:
            pool = [worker for worker in able if _is_at_hand(worker, epochs, claim.overdue, now)]
            if len(pool) >= (size or 1) and (found := self._placer.place(claim.model, pool, [size], frugal)):
                return found
        return None


def _is_at_hand(worker: Worker, ending: list[int], overdue: bool, now: float) -> bool:
    """Survivors go to an overdue model, or a pipeline that breaks again and again would keep them for ever."""
    if worker.place is not None:
        return worker.place.epoch in ending
    return worker.next_layers is None and worker.is_free(now) and (overdue or worker.due_for(now) is None)


def _turn_after(formation: Formation) -> str:
    others = sorted({worker.model for worker in formation.workers if worker.place} - {formation.model})
    return "its turn on the nodes that it shares" + (f" with {', '.join(others)}" if others else "")
