"""Time-sharing of nodes between models: when a pipeline's turn is over, and which workers the next model gets."""

import math
from collections import Counter
from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass, field

from ..protocol.job import Job
from ..store.cluster import Pipeline
from .catalog import Catalog
from .forming import Formation, LayoutCache, ReplicaLimits, stage_counts, waiting_reason
from .membership import RETURN_SECONDS, Group, Membership, Worker
from .relays import Relays

MIN_WAIT_SECONDS = 1.0  # a client that sends one request at a time is back by then
WORK_PER_SWAP = 4  # a busy turn lasts at least so many times as long as the swap that began it


@dataclass(frozen=True)
class Snapshot:
    """A pipeline at one moment."""

    model: str
    ready: bool
    has_jobs: bool
    has_delivered: bool  # for the oldest job that it first held


@dataclass(frozen=True)
class Claim:
    """A model whose jobs wait, and the epochs that may end for it."""

    model: str
    waited: float
    overdue: bool  # it has no pipeline and has waited too long, so later claims must leave it its workers
    any_of: list[int]  # one of these, best first
    all_of: list[int]  # or as many of these as it takes


@dataclass
class _Turn:
    snapshot: Snapshot
    began: float
    ready_at: float = math.inf
    delivered_at: float = math.inf
    busy_at: float = -math.inf
    swap_seconds: float = 0.0

    def is_idle(self, now: float, least: float) -> bool:
        """It stays for as long as swapping back would take, so at worst half the time goes on swaps."""
        return now - self.busy_at >= max(least, self.swap_seconds)

    def has_lasted(self, now: float, least: float) -> bool:
        """Counted from its first tokens, or a prompt whose prefill takes a whole turn would never be answered."""
        waits_for_tokens = self.snapshot.has_jobs or self.snapshot.has_delivered
        start = self.delivered_at if waits_for_tokens else self.ready_at
        return now - start >= max(least, MIN_WAIT_SECONDS, WORK_PER_SWAP * self.swap_seconds)


class Turns:
    """The policy: which epochs may end so that a waiting model gets their workers. No store, no sockets, no clock."""

    def __init__(self, swap_wait: float) -> None:
        self._swap_wait = swap_wait
        self._turns: dict[int, _Turn] = {}  # by epoch
        self._waiting_since: dict[str, float] = {}  # for each model with a queue
        self._last_start: dict[str, float] = {}  # the seconds that its last pipeline took to get ready

    def observe(self, now: float, pipelines: Mapping[int, Snapshot], queued: Collection[str]) -> None:
        """Updates the turns from the pipelines, by epoch, and from the models that have queued jobs."""
        for epoch in self._turns.keys() - pipelines.keys():
            self._waiting_since.pop(self._turns.pop(epoch).snapshot.model, None)
        for epoch, snapshot in pipelines.items():
            if epoch not in self._turns:
                self._turns[epoch] = _Turn(snapshot, now)
                self._waiting_since.pop(snapshot.model, None)
            self._update(self._turns[epoch], snapshot, now, snapshot.model in queued)
        since = {model: began for model, began in self._waiting_since.items() if model in queued}
        self._waiting_since = since | {model: now for model in queued if model not in since}

    def note_work(self, epoch: int, now: float) -> None:
        """A job can come and go between two snapshots."""
        if turn := self._turns.get(epoch):
            turn.busy_at = now

    def claims(self, now: float) -> list[Claim]:
        """Models with no pipeline come first, and then those that have waited longest."""
        counts = Counter(turn.snapshot.model for turn in self._turns.values())
        loading = {turn.snapshot.model for turn in self._turns.values() if not turn.snapshot.ready}
        unserved = sum(not counts[model] for model in self._waiting_since)
        claims = [
            self._claim(model, now, counts, unserved)
            for model, since in self._waiting_since.items()
            if not counts[model] or (model not in loading and now - since >= MIN_WAIT_SECONDS)
        ]
        return sorted(claims, key=lambda claim: (counts[claim.model], -claim.waited))

    def _update(self, turn: _Turn, snapshot: Snapshot, now: float, has_queue: bool) -> None:
        turn.snapshot = snapshot
        if snapshot.has_jobs or has_queue:
            turn.busy_at = now
        if snapshot.has_delivered:
            turn.delivered_at = min(turn.delivered_at, now)
        if snapshot.ready and turn.ready_at == math.inf:
            # The lesser of the last two, so that a download or a first load does not pass for the cost of a swap.
            turn.ready_at, turn.swap_seconds = now, min(now - turn.began, self._last_start.get(snapshot.model, 0.0))
            self._last_start[snapshot.model] = now - turn.began

    def _claim(self, model: str, now: float, counts: Counter[str], unserved: int) -> Claim:
        waited = now - self._waiting_since[model]
        overdue = not counts[model] and waited >= self._swap_wait
        min_idle = self._swap_wait if counts[model] else MIN_WAIT_SECONDS  # a further replica is not urgent
        others = [(epoch, turn) for epoch, turn in self._turns.items() if turn.snapshot.model != model]
        others.sort(key=lambda other: other[1].busy_at)
        idle = [epoch for epoch, turn in others if turn.is_idle(now, min_idle)]
        larger = {other for other, count in counts.items() if count > counts[model] + 1}
        surplus = [epoch for epoch, turn in others if turn.snapshot.model in larger and turn.has_lasted(now, 0)]
        # The more models wait, the shorter each turn, so that a whole round takes about one wait.
        spent = [epoch for epoch, turn in others if overdue and turn.has_lasted(now, self._swap_wait / unserved)]
        return Claim(model, waited, overdue, [*dict.fromkeys(idle + surplus + spent)], [*dict.fromkeys(idle + spent)])


@dataclass
class Sharing:
    """Finds workers, among those that list several models, for the claims that `Turns` grants."""

    _members: Membership
    _catalog: Catalog
    _relays: Relays
    _has_queued: Callable[[str], bool]
    _leased: Callable[[int], Mapping[str, Job]]
    _limits: ReplicaLimits
    _turns: Turns
    _layouts: LayoutCache = field(init=False)
    _oldest: dict[int, tuple[Job, int]] = field(default_factory=dict)  # by epoch: its first job, and its log's length

    def __post_init__(self) -> None:
        self._layouts = LayoutCache(self._relays)

    def next(self, now: float) -> Formation | None:
        """A pipeline for a model whose jobs wait, from spares and from pipelines whose turn is over."""
        self._observe(now)
        self._layouts.evict_unused()
        self._members.queues_wait_for.clear()
        reserved: set[Worker] = set()
        for claim in self._turns.claims(now):
            groups: dict[Group, list[Worker]] = {}
            for worker in self._members.workers.values():
                if claim.model in worker.models and not (worker.leaving or worker.disconnected):
                    groups.setdefault((claim.model, worker.stages_for(claim.model)), []).append(worker)
            for group, workers in groups.items():
                if formation := self._try_claim(claim, group, workers, reserved, now):
                    return formation
        return None

    def note_work(self, pipeline: Pipeline, now: float) -> None:
        """Called when the pipeline's rank 0 has been told of jobs to take or to drop."""
        if pipeline.model in self._members.shared:
            self._watch(pipeline)
            self._turns.note_work(pipeline.epoch, now)

    def _observe(self, now: float) -> None:
        shared = self._members.shared
        pipelines = [each for each in self._members.pipelines.values() if each.model in shared] if shared else []
        self._oldest = {epoch: job for epoch, job in self._oldest.items() if epoch in self._members.pipelines}
        queued = [model for model in shared if self._has_queued(model)]
        self._turns.observe(now, {pipeline.epoch: self._snapshot(pipeline) for pipeline in pipelines}, queued)

    def _watch(self, pipeline: Pipeline) -> None:
        if pipeline.epoch not in self._oldest and (held := self._leased(pipeline.epoch)):
            first = min(held.values(), key=lambda job: job.created)
            self._oldest[pipeline.epoch] = first, len(first.log)

    def _snapshot(self, pipeline: Pipeline) -> Snapshot:
        self._watch(pipeline)  # it may have held its jobs since before a restart
        held = self._leased(pipeline.epoch)
        job, logged = self._oldest.get(pipeline.epoch, (None, 0))
        delivered = job is not None and (job.ended or len(job.log) > logged)
        return Snapshot(pipeline.model, self._members.capacity(pipeline) is not None, bool(held), delivered)

    def _try_claim(
        self, claim: Claim, group: Group, workers: list[Worker], reserved: set[Worker], now: float
    ) -> Formation | None:
        """A pipeline for the claim. An overdue claim that cannot be met yet reserves the workers that it needs."""
        model, wanted = group
        serving = len(self._members.serving(model))
        if serving >= self._limits.of(model):
            return None
        if any(worker.reserved_for(now) == model for worker in workers):  # its survivors are about to form again
            return None
        eligible = [w for w in workers if w.is_measured(now) and self._catalog.missing_metadata(w) is None]
        frugal = self._limits.is_frugal(model, serving + 1)
        if serving:  # nobody asks what it waits for, so placing all its workers would be wasted
            return self._find_workers(claim, [w for w in eligible if w not in reserved], wanted, frugal, now)
        # It shrinks only for lack of workers, and not before all can have rejoined after a restart of the coordinator.
        settled = len(eligible) == len(workers) and claim.waited >= RETURN_SECONDS
        may_shrink = settled and model not in self._limits.untried and any(worker.report.served for worker in eligible)
        counts = stage_counts(wanted, len(eligible), 1 if may_shrink else wanted or 1)
        best = self._layouts.find_layout(model, eligible, counts, frugal)
        if best is None:
            missing = self._layouts.missing(model, eligible, counts, frugal)
            reason = waiting_reason(group, workers, eligible, missing, self._members, self._relays)
            self._members.queues_wait_for.setdefault(model, reason)
            return None
        size = len(best.workers) if wanted else None
        if found := self._find_workers(claim, [w for w in eligible if w not in reserved], size, frugal, now):
            return found
        self._members.queues_wait_for[model] = _turn_after(best)
        if claim.overdue:
            reserved.update(best.workers)
        return None

    def _find_workers(
        self, claim: Claim, eligible: list[Worker], size: int | None, frugal: bool, now: float
    ) -> Formation | None:
        """Tries spares alone, then with one pipeline's workers, then with those of several."""
        for epochs in [[], *([epoch] for epoch in claim.any_of), claim.all_of]:
            pool = [worker for worker in eligible if _is_available(worker, epochs, claim.overdue, now)]
            if len(pool) >= (size or 1) and (found := self._layouts.find_layout(claim.model, pool, [size], frugal)):
                return found
        return None


def _is_available(worker: Worker, ending: list[int], overdue: bool, now: float) -> bool:
    """Survivors go to an overdue model, or a pipeline that breaks again and again would keep them for ever."""
    if worker.assignment is not None:
        return worker.assignment.epoch in ending
    return worker.next_layers is None and worker.is_free(now) and (overdue or worker.reserved_for(now) is None)


def _turn_after(formation: Formation) -> str:
    others = sorted({worker.model for worker in formation.workers if worker.assignment} - {formation.model})
    return "its turn on the nodes that it shares" + (f" with {', '.join(others)}" if others else "")
