"""Which pipeline to form or to replace next. Plain data: no store, no sockets, no clock."""

from collections import defaultdict
from collections.abc import Callable
from dataclasses import replace

from ..placement import cost_of
from .catalog import Catalog
from .membership import Membership, Pipeline
from .placer import Formation, Placer, links_among, nodes_for, stage_counts
from .shortage import explain
from .worker import Group, Worker

_WORTH_A_PAUSE = 0.8  # the share of a pipeline's cost that a new layout must undercut
_HANDOVER_POOL = 32
_UNSOUND = 2  # faults, after which a spare is tried before any job is blamed


class Forming:
    def __init__(self, members: Membership, catalog: Catalog, replicas: int | None) -> None:
        self._members = members
        self._catalog = catalog
        self._replicas = replicas
        self._handovers: dict[int, Formation] = {}  # by the epoch to be replaced, while newcomers load
        self._placer = Placer()

    def is_handing_over(self, pipeline: Pipeline) -> bool:
        return pipeline.epoch in self._handovers

    def next(self, now: float) -> Formation | None:
        """Survivors have the first claim on spares, then pipelines that lack a worker, new ones, and quicker ones."""
        self._forget_stale()
        unplaced: dict[Group, list[Worker]] = defaultdict(list)
        for worker in self._members.workers.values():
            if worker.place is None and worker.next_layers is None and not worker.leaving:
                for group in worker.groups:
                    unplaced[group].append(worker)
        pools = {group: [w for w in each if self._is_free(w, group[0], now)] for group, each in unplaced.items()}
        regrouping = {group for group, each in unplaced.items() if any(w.due_for(now) == group[0] for w in each)}
        spares = {group: pool[:_HANDOVER_POOL] for group, pool in pools.items() if group not in regrouping}
        if self._begin_handover(self._mended, spares):
            return self.next(now)
        for handover in self._handovers.values():
            if all(w.place or _has_loaded(w) for w in handover.workers):
                return handover
        reasons: dict[Worker, str] = {}
        for group in sorted(unplaced, key=lambda group: self._precedence(group[0], unplaced[group])):
            found = self._new_pipeline(group, unplaced[group], pools[group], now)
            if isinstance(found, Formation):
                return found
            for worker in unplaced[group]:
                worker.waits_for = reasons.setdefault(worker, found)
        if self._begin_handover(self._quickened, spares):
            return self.next(now)
        self._placer.forget_unasked()
        return None

    def formed(self, formation: Formation) -> None:
        """Survivors that were left out are spares like any other."""
        group = formation.model, formation.workers[0].info.stages
        for worker in self._members.workers.values():
            if (worker.survivor_of, worker.info.stages) == group and formation.replaces is None:
                worker.survivor_of = None

    def _precedence(self, model: str, unplaced: list[Worker]) -> tuple[bool, int]:
        """Workers that list several models go back to the one that they served, or else to one with few pipelines."""
        return not any(worker.survivor_of == model for worker in unplaced), len(self._members.serving(model))

    def _new_pipeline(self, group: Group, unplaced: list[Worker], pool: list[Worker], now: float) -> Formation | str:
        """Or else what the group's workers are waiting for."""
        model, wanted = group
        serving = len(self._members.serving(model))
        if self._replicas is not None and serving >= self._replicas:
            return f"a place: {model} has all its pipelines"
        returning = [w for w in unplaced if w.survivor_of == model and w not in pool and not w.hung_up]
        lent, shortfall = self._lent(group, pool), None
        if pool and not any(w.due_for(now) for w in returning):
            # A restart of the coordinator forgets who survived, but not that the model was being served.
            lost = any(w.survivor_of == model or (w.report.served and not serving and not lent) for w in pool)
            counts = stage_counts(wanted, len(pool), 1 if lost and not returning else wanted or 1)
            frugal, sound = serving + 1 != self._replicas, [w for w in pool if w.report.faults < _UNSOUND]
            found = self._placer.place(model, sound, [wanted], frugal) if 0 < len(sound) < len(pool) else None
            if found := found or self._placer.place(model, pool, counts, frugal):
                return found
            shortfall = self._placer.shortfall(model, pool, counts, frugal)
        reason = explain(group, unplaced, pool, shortfall, self._members)
        return f"{reason}, or a turn of {model} on the nodes that it shares" if lent else reason

    def _lent(self, group: Group, pool: list[Worker]) -> bool:
        """Whether some of its workers are busy with another model."""
        workers = self._members.workers.values() if group[0] in self._members.shared else ()
        busy = (w for w in workers if (w.place or w.survivor_of) and w.model != group[0] and w not in pool)
        return any(group in worker.groups for worker in busy)

    def _mended(self, pipeline: Pipeline, spares: list[Worker]) -> Formation | None:
        """A layout without the workers that are leaving, or with more stages after a loss."""
        members, (model, wanted) = self._members.of(pipeline), pipeline.group
        staying = [worker for worker in members if not worker.leaving]
        drains = len(staying) < len(members)
        if not (drains or (spares and pipeline.shrunk)) or not _can_hand_over(members):
            return None
        counts = stage_counts(wanted, len(staying + spares), 1 if drains else len(members) + 1)
        return self._placer.place(model, staying + spares, counts, frugal=not self._has_all_replicas(model))

    def _quickened(self, pipeline: Pipeline, spares: list[Worker]) -> Formation | None:
        """Spares that can form no pipeline of their own may as well speed this one up, if it is by much."""
        model, wanted = pipeline.group
        if not spares or wanted is not None or not self._has_all_replicas(model):
            return None
        members, layers = self._members.of(pipeline), [assignment.layers for assignment in pipeline.assignments]
        if not _can_hand_over(members) or any(worker.leaving for worker in members):
            return None
        ceiling = _WORTH_A_PAUSE * cost_of(nodes_for(model, members), layers, links_among(members))
        return self._placer.place(model, members + spares, [None], frugal=False, ceiling=ceiling)

    def _has_all_replicas(self, model: str) -> bool:
        return len(self._members.serving(model)) == self._replicas

    def _begin_handover(
        self, plan: Callable[[Pipeline, list[Worker]], Formation | None], spares: dict[Group, list[Worker]]
    ) -> bool:
        """For the first pipeline for which `plan` has a layout."""
        for pipeline in self._members.pipelines.values():
            if pipeline.epoch not in self._handovers and (found := plan(pipeline, spares.get(pipeline.group, []))):
                self._handovers[pipeline.epoch] = replace(found, replaces=pipeline)
                for worker, layers in zip(found.workers, found.layers, strict=True):
                    if worker.place is None:
                        worker.model, worker.next_layers = pipeline.model, layers
                        worker.waits_for = f"its place in {pipeline.name}"
                return True
        return False

    def _forget_stale(self) -> None:
        members = self._members
        for epoch, handover in list(self._handovers.items()):
            intact = all(
                members.workers.get(w.info.id) is w and not w.leaving and not _cannot_load(w) for w in handover.workers
            )
            if not intact or epoch not in members.pipelines:
                del self._handovers[epoch]
                for worker in handover.workers:
                    worker.next_layers = None

    def _is_free(self, worker: Worker, model: str, now: float) -> bool:
        known = self._catalog.missing_card(worker) is None
        return known and worker.is_free(now) and worker.due_for(now) in (None, model)


def _can_hand_over(members: list[Worker]) -> bool:
    return not any(worker.model_status is None or worker.stopping for worker in members)


def _has_loaded(worker: Worker) -> bool:
    return (
        worker.report.state == "spare"
        and worker.model_status is not None
        and worker.model_status.held == worker.next_layers
    )


def _cannot_load(worker: Worker) -> bool:
    """One that runs out of memory while it loads lowers the memory in its profile."""
    layers, model_status = worker.next_layers, worker.model_status
    return (
        layers is not None
        and model_status is not None
        and model_status.profile.needs(layers) > model_status.profile.memory
    )
