"""Which pipeline to form or to replace next. Plain data: no store, no sockets, no clock."""

from collections import defaultdict
from collections.abc import Hashable, Mapping, Sequence
from dataclasses import dataclass

from ..comm.messages import Layers
from .layout import Layout, Links, Node, Shortfall, cost_of, place
from .membership import Group, Membership, Pipeline, Worker
from .model import Model
from .shortage import explain

_RETURN_SECONDS = 1.5  # for which spares give way to an ended epoch's workers, who hold their layers already
_WORTH_A_PAUSE = 0.8  # the share of a pipeline's cost that a new layout must undercut
_HANDOVER_POOL = 32
_UNSOUND = 2  # faults, after which a spare is tried before any job is blamed


@dataclass(frozen=True)
class Formation:
    workers: list[Worker]  # by rank
    layers: list[Layers]
    replaces: Pipeline | None = None


class Forming:
    def __init__(self, members: Membership, models: Mapping[str, Model], replicas: int | None) -> None:
        self._members = members
        self._models = models
        self._replicas = replicas
        self._handovers: dict[int, Formation] = {}  # by the epoch to be replaced, while newcomers load
        # The last failure for each purpose, with all that it depended on, since this is asked several times a second.
        self._tried: dict[Hashable, tuple[Hashable, Shortfall]] = {}

    def is_handing_over(self, pipeline: Pipeline) -> bool:
        return pipeline.epoch in self._handovers

    def next(self, now: float) -> Formation | None:
        """Survivors have the first claim on spares, then pipelines that lack a worker, then new pipelines."""
        self._forget_stale()
        unplaced: dict[Group, list[Worker]] = defaultdict(list)
        for worker in self._members.workers.values():
            if worker.place is None and worker.next_layers is None and not worker.leaving:
                unplaced[worker.group].append(worker)
        pools = {group: [w for w in workers if self._is_free(w, now)] for group, workers in unplaced.items()}
        regrouping = {group for group, workers in unplaced.items() if any(self._is_due(w, now) for w in workers)}
        for pipeline in self._members.pipelines.values():
            pool = [] if pipeline.group in regrouping else pools.get(pipeline.group, [])
            if pipeline.epoch not in self._handovers and (handover := self._plan_handover(pipeline, pool)):
                self._begin(pipeline, handover)
                return self.next(now)
        for handover in self._handovers.values():
            if all(w.place or _has_loaded(w) for w in handover.workers):
                return handover
        for group, workers in unplaced.items():
            found = self._new_pipeline(group, workers, pools[group], now)
            if isinstance(found, Formation):
                return found
            for worker in workers:
                worker.waits_for = found
        return None

    def formed(self, formation: Formation) -> None:
        """Survivors that were left out are spares like any other."""
        for worker in self._members.workers.values():
            if worker.group == formation.workers[0].group and formation.replaces is None:
                worker.survivor = False

    def _new_pipeline(self, group: Group, unplaced: list[Worker], pool: list[Worker], now: float) -> Formation | str:
        """Or else what the group's workers are waiting for."""
        model, wanted = group
        serving = len(self._members.serving(model))
        if self._replicas is not None and serving >= self._replicas:
            return f"a place: {model} has all its pipelines"
        returning = [w for w in unplaced if w.survivor and w not in pool and not w.hung_up]
        shortfall = None
        if pool and not any(self._is_due(w, now) for w in returning):
            # A restart of the coordinator forgets who survived, but not that the model was being served.
            may_shrink = not returning and any(w.survivor or (w.report.served and not serving) for w in pool)
            frugal, sound = serving + 1 != self._replicas, [w for w in pool if w.report.faults < _UNSOUND]
            found = self._place((group, "sound"), sound, [wanted], frugal) if 0 < len(sound) < len(pool) else None
            if not isinstance(found, Formation):
                found = self._place(group, pool, _counts(wanted, len(pool), 1 if may_shrink else wanted or 1), frugal)
            if isinstance(found, Formation):
                return found
            shortfall = found
        return explain(group, unplaced, pool, shortfall, self._members)

    def _plan_handover(self, pipeline: Pipeline, pool: list[Worker]) -> Formation | None:
        """A layout without the workers that are leaving, with more stages after a loss, or much quicker."""
        members, wanted = self._members.of(pipeline), pipeline.group[1]
        staying = [worker for worker in members if not worker.leaving]
        drains = len(staying) < len(members)
        if not drains and not (pool and (pipeline.shrunk or (wanted is None and self._replicas is not None))):
            return None
        candidates = staying + pool[:_HANDOVER_POOL]
        if not candidates or any(worker.report.profile is None or worker.stopping for worker in members):
            return None
        last_replica = len(self._members.serving(pipeline.model)) == self._replicas
        if drains or pipeline.shrunk:
            counts, ceiling = _counts(wanted, len(candidates), 1 if drains else len(members) + 1), float("inf")
        elif last_replica:  # spares can form no pipeline of their own, so they may as well speed this one up
            layers = [assignment.layers for assignment in pipeline.assignments]
            counts, ceiling = [None], _WORTH_A_PAUSE * cost_of(_nodes(members), layers, links_among(members))
        else:
            return None
        found = self._place(pipeline.epoch, candidates, counts, frugal=not last_replica, ceiling=ceiling)
        return Formation(found.workers, found.layers, pipeline) if isinstance(found, Formation) else None

    def _place(
        self,
        purpose: Hashable,
        workers: list[Worker],
        counts: Sequence[int | None],
        frugal: bool,
        ceiling: float = float("inf"),
    ) -> Formation | Shortfall | None:
        """With the first count of stages that works, or else what the first lacks."""
        question = (tuple(counts), frugal, tuple((w.info.id, w.info.incarnation, w.report.serial) for w in workers))
        asked, shortfall = self._tried.get(purpose, (None, None))
        if asked == question:
            return shortfall
        nodes, links, shortfall = _nodes(workers), links_among(workers), None
        for count in counts:
            found = place(nodes, links, count, frugal)
            if isinstance(found, Layout) and found.cost < ceiling:
                return Formation([self._members.workers[id] for id in found.members], found.layers)
            shortfall = shortfall or (found if isinstance(found, Shortfall) else Shortfall("a quicker layout"))
        if shortfall is not None:
            self._tried[purpose] = question, shortfall
        return shortfall

    def _begin(self, pipeline: Pipeline, handover: Formation) -> None:
        self._handovers[pipeline.epoch] = handover
        for worker, layers in zip(handover.workers, handover.layers, strict=True):
            if worker.place is None:
                worker.next_layers, worker.waits_for = layers, f"its place in {pipeline.name}"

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
        for purpose in [key for key in self._tried if isinstance(key, int) and key not in members.pipelines]:
            del self._tried[purpose]

    def _is_due(self, worker: Worker, now: float) -> bool:
        return worker.survivor and now < worker.unplaced_at + _RETURN_SECONDS

    def _is_free(self, worker: Worker, now: float) -> bool:
        """A worker that died with its epoch never says `spare` again, so it is never placed again."""
        report, model = worker.report, self._models.get(worker.info.model)
        standing_by = report.state == "spare" and report.epoch is None and not worker.hung_up
        measured = worker.measured_by is not None and now >= max(worker.measured_by, worker.rest_until)
        return standing_by and measured and model is not None and report.fingerprint == model.card.fingerprint


def links_among(workers: Sequence[Worker]) -> Links:
    return {(worker.info.id, link.peer): link for worker in workers for link in worker.report.links}


def _nodes(workers: Sequence[Worker]) -> list[Node]:
    return [Node(w.info.id, w.report.profile, w.report.held, w.info.layers) for w in workers if w.report.profile]


def _counts(wanted: int | None, workers: int, fewest: int) -> list[int | None]:
    return [None] if wanted is None else [*range(min(wanted, workers), fewest - 1, -1)]


def _has_loaded(worker: Worker) -> bool:
    return worker.report.state == "spare" and worker.report.held == worker.next_layers


def _cannot_load(worker: Worker) -> bool:
    """One that runs out of memory while it loads lowers the memory in its profile."""
    profile = worker.report.profile
    return worker.next_layers is not None and profile is not None and profile.needs(worker.next_layers) > profile.memory
