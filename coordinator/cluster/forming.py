"""Which pipeline to form or to replace next, and why workers wait if none can. No store, no sockets, no clock."""

import math
from collections import defaultdict
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass, field, replace

from ...comm.messages import Layers
from ..placement import Infeasible, Layout, Node, cost_of, find_layout
from ..store.cluster import Pipeline
from .catalog import Catalog
from .membership import Group, Membership, Worker
from .relays import Relays
from .routing import has_needless_relay, links_among, network_of, relay_links

_MAX_COST_RATIO = 0.8  # of a new layout to the running one, for the handover's pause to be worth it
_MAX_HANDOVER_SPARES = 32
_UNRELIABLE_FAULTS = 2  # after so many, a spare is tried instead before any job is blamed


@dataclass(frozen=True)
class Formation:
    model: str
    workers: list[Worker]  # by rank. Any that are in other pipelines leave them
    layers: list[Layers]
    replaces: Pipeline | None = None


@dataclass
class ReplicaLimits:
    """How many pipelines each model may have."""

    default: int | None  # for models that workers were started with. None is as many as they can form
    requested: dict[str, int] = field(default_factory=dict)  # by key
    untried: set[str] = field(default_factory=set)  # requested models that have never served, and so cannot shrink

    def of(self, model: str) -> float:
        return self.requested.get(model, math.inf if self.default is None else self.default)

    def is_frugal(self, model: str, number: int) -> bool:
        """Whether the model's `number`th pipeline should leave workers for others."""
        return model in self.requested or number != self.default


class LayoutCache:
    """Calls `find_layout` for workers and caches the results, since the same calls recur several times a second."""

    def __init__(self, relays: Relays) -> None:
        self._relays = relays
        self._results: dict[Hashable, Layout | Infeasible] = {}
        self._older: dict[Hashable, Layout | Infeasible] = {}

    def evict_unused(self) -> None:
        """Evicts the results that have not been used since the last call."""
        self._older, self._results = self._results, {}

    def find_layout(
        self, model: str, workers: list[Worker], counts: Sequence[int | None], frugal: bool, max_cost: float = math.inf
    ) -> Formation | None:
        """Uses the first of the stage `counts` that has a layout cheaper than `max_cost`."""
        for count in counts:
            found = self._result(model, workers, count, frugal)
            if isinstance(found, Layout) and found.cost < max_cost:
                by_id = {worker.info.id: worker for worker in workers}
                return Formation(model, [by_id[id] for id in found.members], found.layers)
        return None

    def missing(self, model: str, workers: list[Worker], counts: Sequence[int | None], frugal: bool) -> str | None:
        """What the first infeasible count lacks, after `find_layout` has found nothing."""
        results = (self._result(model, workers, count, frugal) for count in counts)
        return next((found.reason for found in results if isinstance(found, Infeasible)), None)

    def _result(self, model: str, workers: list[Worker], count: int | None, frugal: bool) -> Layout | Infeasible:
        key = model, count, frugal, tuple((w, w.num_changes, relay_links(w, self._relays)) for w in workers)
        found = self._results.get(key) or self._older.get(key)
        found = found or find_layout(_nodes_for(model, workers, self._relays), links_among(workers), count, frugal)
        self._results[key] = found
        return found


def stage_counts(wanted: int | None, workers: int, fewest: int) -> list[int | None]:
    """The numbers of stages to try, largest first, and none above the number of workers."""
    if wanted is None:
        return [None] if workers else []
    return [*range(min(wanted, workers), fewest - 1, -1)]


def _nodes_for(model: str, workers: Sequence[Worker], relays: Relays) -> list[Node]:
    return [
        Node(worker.info.id, status.profile, status.held, worker.info.layers, relay_links(worker, relays))
        for worker in workers
        if (status := worker.report.model_statuses.get(model))
    ]


class Forming:
    def __init__(self, members: Membership, catalog: Catalog, relays: Relays, limits: ReplicaLimits) -> None:
        self._relays = relays
        self._members = members
        self._catalog = catalog
        self._limits = limits
        self._handovers: dict[int, Formation] = {}  # by the epoch to be replaced, while newcomers load
        self._layouts = LayoutCache(relays)

    def is_handing_over(self, pipeline: Pipeline) -> bool:
        return pipeline.epoch in self._handovers

    def next(self, now: float) -> Formation | None:
        """Spares go to survivors first, then to pipelines that lack a worker, new pipelines, and faster layouts."""
        self._forget_stale()
        unassigned: dict[Group, list[Worker]] = defaultdict(list)
        for worker in self._members.workers.values():
            if worker.assignment is None and worker.next_layers is None and not worker.leaving:
                for group in worker.groups:
                    unassigned[group].append(worker)
        pools = {group: [w for w in each if self._is_free(w, group[0], now)] for group, each in unassigned.items()}
        regrouping = {group for group, each in unassigned.items() if any(w.reserved_for(now) == group[0] for w in each)}
        spares = {group: pool[:_MAX_HANDOVER_SPARES] for group, pool in pools.items() if group not in regrouping}
        if self._begin_handover(self._repaired, spares):
            return self.next(now)
        for handover in self._handovers.values():
            if all(w.assignment or _has_loaded(w) for w in handover.workers):
                return handover
        reasons: dict[Worker, str] = {}
        for group in sorted(unassigned, key=lambda group: self._precedence(group[0], unassigned[group])):
            found = self._new_pipeline(group, unassigned[group], pools[group], now)
            if isinstance(found, Formation):
                return found
            for worker in unassigned[group]:
                worker.waits_for = reasons.setdefault(worker, found)
        if self._begin_handover(self._faster, spares) or self._begin_handover(self._direct, spares):
            return self.next(now)
        self._layouts.evict_unused()
        return None

    def formed(self, formation: Formation) -> None:
        """Survivors that were left out of the new pipeline become ordinary spares."""
        group = formation.model, formation.workers[0].stages_for(formation.model)
        for worker in self._members.workers.values():
            if (worker.survivor_of, worker.stages_for(formation.model)) == group and formation.replaces is None:
                worker.survivor_of = None

    def _precedence(self, model: str, unassigned: list[Worker]) -> tuple[bool, int]:
        """Workers that list several models go back to the one that they served, or else to one with few pipelines."""
        return not any(worker.survivor_of == model for worker in unassigned), len(self._members.serving(model))

    def _new_pipeline(self, group: Group, unassigned: list[Worker], pool: list[Worker], now: float) -> Formation | str:
        """A new pipeline for the group, or else what its workers are waiting for."""
        model, wanted = group
        serving = len(self._members.serving(model))
        if serving >= self._limits.of(model):
            return f"a place: {model} has all its pipelines" if serving else f"the other workers of {model}"
        returning = [w for w in unassigned if w.survivor_of == model and w not in pool and not w.disconnected]
        shared_out, missing = self._is_shared_out(group, pool), None
        if pool and not any(w.reserved_for(now) for w in returning):
            # A restart of the coordinator forgets who survived, but not that the model was being served.
            lost = any(w.survivor_of == model or (w.report.served and not serving and not shared_out) for w in pool)
            may_shrink = lost and not returning and model not in self._limits.untried
            counts = stage_counts(wanted, len(pool), 1 if may_shrink else wanted or 1)
            frugal = self._limits.is_frugal(model, serving + 1)
            reliable = [w for w in pool if w.report.faults < _UNRELIABLE_FAULTS]
            found = (
                self._layouts.find_layout(model, reliable, [wanted], frugal) if 0 < len(reliable) < len(pool) else None
            )
            if found := found or self._layouts.find_layout(model, pool, counts, frugal):
                return found
            missing = self._layouts.missing(model, pool, counts, frugal)
        reason = waiting_reason(group, unassigned, pool, missing, self._members, self._relays)
        return f"{reason}, or a turn of {model} on the nodes that it shares" if shared_out else reason

    def _is_shared_out(self, group: Group, pool: list[Worker]) -> bool:
        """Whether some of the group's workers are busy with another model."""
        workers = self._members.workers.values() if group[0] in self._members.shared else ()
        busy = (w for w in workers if (w.assignment or w.survivor_of) and w.model != group[0] and w not in pool)
        return any(group in worker.groups for worker in busy)

    def _repaired(self, pipeline: Pipeline, spares: list[Worker]) -> Formation | None:
        """A layout without the workers that are leaving, or with more stages after a loss."""
        members, (model, wanted) = self._members.of(pipeline), pipeline.group
        staying = [worker for worker in members if not worker.leaving]
        drains = len(staying) < len(members)
        if not (drains or (spares and pipeline.shrunk)) or not _can_hand_over(members):
            return None
        counts = stage_counts(wanted, len(staying + spares), 1 if drains else len(members) + 1)
        return self._layouts.find_layout(model, staying + spares, counts, self._is_frugal(model))

    def _faster(self, pipeline: Pipeline, spares: list[Worker]) -> Formation | None:
        """A much faster layout that uses spares, if they may form no pipeline of their own."""
        model, wanted = pipeline.group
        if not spares or wanted is not None or not self._has_all_replicas(model):
            return None
        members, layers = self._members.of(pipeline), [assignment.layers for assignment in pipeline.assignments]
        if not _can_hand_over(members) or any(worker.leaving for worker in members):
            return None
        max_cost = _MAX_COST_RATIO * cost_of(_nodes_for(model, members, self._relays), layers, links_among(members))
        return self._layouts.find_layout(model, members + spares, [None], self._is_frugal(model), max_cost)

    def _direct(self, pipeline: Pipeline, _: list[Worker]) -> Formation | None:
        """The same layout again, once a relayed edge has found a direct route. Nobody has anything to load."""
        if not pipeline.assignments[0].relayed:
            return None
        members = self._members.of(pipeline)
        if not has_needless_relay(pipeline, members) or not _can_hand_over(members) or any(w.leaving for w in members):
            return None
        return Formation(pipeline.model, members, [assignment.layers for assignment in pipeline.assignments])

    def _has_all_replicas(self, model: str) -> bool:
        return len(self._members.serving(model)) == self._limits.of(model)

    def _is_frugal(self, model: str) -> bool:
        return self._limits.is_frugal(model, len(self._members.serving(model)))

    def _begin_handover(
        self, propose: Callable[[Pipeline, list[Worker]], Formation | None], spares: dict[Group, list[Worker]]
    ) -> bool:
        """Begins one for the first pipeline for which `propose` has a layout."""
        for pipeline in self._members.pipelines.values():
            if not self._limits.of(pipeline.model):  # it is only finishing its jobs
                continue
            if pipeline.epoch not in self._handovers and (found := propose(pipeline, spares.get(pipeline.group, []))):
                self._handovers[pipeline.epoch] = replace(found, replaces=pipeline)
                for worker, layers in zip(found.workers, found.layers, strict=True):
                    if worker.assignment is None:
                        worker.model, worker.next_layers = pipeline.model, layers
                        worker.waits_for = f"its place in {pipeline.name}"
                return True
        return False

    def _forget_stale(self) -> None:
        members = self._members
        for epoch, handover in list(self._handovers.items()):
            intact = all(
                members.workers.get(w.info.id) is w and not w.leaving and not _cannot_load(w, handover.model)
                for w in handover.workers
            )
            if not intact or epoch not in members.pipelines:
                del self._handovers[epoch]
                for worker in handover.workers:
                    worker.next_layers = None

    def _is_free(self, worker: Worker, model: str, now: float) -> bool:
        known = self._catalog.missing_metadata(worker) is None
        return known and worker.is_free(now) and worker.reserved_for(now) in (None, model)


def _can_hand_over(members: list[Worker]) -> bool:
    return all(worker.model_status and worker.model in worker.models and not worker.stopping for worker in members)


def _has_loaded(worker: Worker) -> bool:
    status = worker.model_status
    return worker.report.state == "spare" and status is not None and status.held == worker.next_layers


def _cannot_load(worker: Worker, model: str) -> bool:
    """A worker that runs out of memory while it loads lowers the memory in its profile."""
    if model not in worker.models:
        return True
    layers, status = worker.next_layers, worker.model_status
    return layers is not None and status is not None and status.profile.needs(layers) > status.profile.memory


def waiting_reason(
    group: Group, unassigned: list[Worker], free: list[Worker], missing: str | None, members: Membership, relays: Relays
) -> str:
    """Why a group's workers have no assignment, as a phrase that completes "waiting for"."""
    model, wanted = group
    shrunk = [w for each in members.serving(model) if each.shrunk and each.group == group for w in members.of(each)]
    if shrunk and free and (link := _missing_link(shrunk + free, relays)):
        return link
    if (num_short := (wanted or 1) - len(unassigned)) > 0:
        note = f"{num_short} more worker{'s' * (num_short > 1)} of {model}"
        is_workers_own = all(worker.stages_asked(model) is None for worker in unassigned)
        note += f" with --stages {wanted}" if is_workers_own else f", for its {wanted} stages"
        return note + (f", or {missing}" if missing else "") + _other_stage_counts(group, members)
    if missing is None or len(free) < len(unassigned):
        return f"the workers of {model} to get ready"
    return _missing_link(free, relays) or f"{missing} for {model}" + _other_stage_counts(group, members)


def _missing_link(workers: list[Worker], relays: Relays) -> str | None:
    network, by_id = network_of(workers, relays), {worker.info.id: worker for worker in workers}
    for one, other in links_among(workers):
        if not network.joins(one, other):
            ends = f"{_where(by_id[one])} and {_where(by_id[other])}"
            why = "neither can dial the other, and there is no relay that both reach"
            return f"a link between {ends}: {why}. Open either port, or start `towline relay` where both can dial it"
    return None


def _other_stage_counts(group: Group, members: Membership) -> str:
    unassigned = (worker for worker in members.workers.values() if worker.assignment is None)
    other = next((w for w in unassigned if group[0] in w.models and group not in w.groups), None)
    if other is None:
        return ""
    return f" (another was started {f'with --stages {other.info.stages}' if other.info.stages else 'without --stages'})"


def _where(worker: Worker) -> str:
    return f"{worker.info.id} ({worker.info.address}, port {worker.info.port})"
