"""The workers that have joined, their heartbeats, and the pipelines that they form. No store, sockets or clock."""

import itertools
import math
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass, field

from ...comm.messages import (
    POLL_SECONDS,
    SILENCE_SECONDS,
    Assignment,
    Capacity,
    Layers,
    ModelStatus,
    Report,
    RequestedModel,
    WorkerInfo,
)
from ..errors import conflict, not_found
from ..store.cluster import Pipeline

RETURN_SECONDS = 1.5  # for which an ended epoch's workers, who hold their layers, go ahead of spares

Group = tuple[str, int | None]  # a model and the stages wanted. Only workers of one group share a pipeline

ID_TAKEN = "id_taken"
_LARGE_CLUSTER = 64  # workers
_MEASURING_SECONDS = 4.0  # the longest that a new worker's assignment waits for its link probes
_PEERS_ON_ARRIVAL, _MOST_PEERS = 8, 16
# A starting worker reads its tokenizer in native calls that hold the GIL, so on a loaded host it cannot poll for long.
# It has no assignment, so waiting for it holds up nobody.
_STARTING_SILENCE_SECONDS = 120.0


@dataclass(eq=False)
class Worker:
    """One worker, as the coordinator knows it."""

    info: WorkerInfo
    report: Report
    deadline: float
    model: str  # that it serves, is loading for a handover, or served last. Empty if it has none
    models: list[str]  # that it can serve: the names that it was started with, or the keys that it has opened
    assignment: Assignment | None = None
    requested: dict[str, RequestedModel] | None = None  # by key: what it should have open, if it offers its device
    download: tuple[str, Layers] | None = None  # to fetch for a model that is to get it, even while it serves another
    num_changes: int = 0  # how many of its reports changed anything, which keys the cache of layouts
    peers: dict[str, "Worker"] = field(default_factory=dict, repr=False)  # whose links to it are measured
    delays: dict[str, float | None] = field(default_factory=dict)  # of its links, by peer
    measured_by: float | None = None  # when its link probes are due. None until it has been given peers
    awaits_relays: bool = False  # it has some to measure, as of its last report
    heard_at: float = float("-inf")
    disconnected: bool = False
    id_claims: dict[str, float] = field(default_factory=dict)  # when each other process first asked for its id
    survivor_of: str | None = None  # the model of an epoch that has yet to be replaced
    unassigned_at: float = float("-inf")
    backoff_until: float = 0.0  # so that a ring which cannot form is not retried in a tight loop
    next_layers: Layers | None = None  # to load for a handover
    told_to_drain: bool = False
    stopping: bool = False
    waits_for: str = "a place"  # why it has no assignment

    @property
    def groups(self) -> list[Group]:
        return [(model, self.stages_for(model)) for model in self.models]

    def stages_for(self, model: str) -> int | None:
        return self.stages_asked(model) or self.info.stages

    def stages_asked(self, model: str) -> int | None:
        """By the model's request, which goes ahead of the worker's own `--stages`."""
        request = self.requested.get(model) if self.requested else None
        return request.stages if request else None

    @property
    def model_status(self) -> ModelStatus | None:
        return self.report.model_statuses.get(self.model)

    @property
    def offloaded(self) -> list[str]:
        return [model for model, model_status in self.report.model_statuses.items() if model_status.offloaded]

    @property
    def leaving(self) -> bool:
        return self.stopping or self.told_to_drain or self.report.draining

    @property
    def is_cut_off(self) -> bool:
        """Whether it has a peer that it cannot dial, and that cannot dial it."""
        blocked = (self.peers.get(id) for id, delay in self.delays.items() if delay is None)
        return any(peer and peer.delays.get(self.info.id, 0) is None for peer in blocked)

    def is_change(self, report: Report) -> bool:
        return report.serial > self.report.serial and _decision_inputs(report) != _decision_inputs(self.report)

    def take(self, report: Report) -> bool:
        """Keeps the report unless a later one has come. Returns whether it changed anything that decisions use."""
        if changed := self.is_change(report):
            self.num_changes += 1
            self.delays = {link.peer: link.delay for link in report.links}
        if report.serial > self.report.serial:
            self.report = report
        return changed

    def has_probed(self, peer: "Worker") -> bool:
        return peer.info.id in self.delays

    def to_prepare(self, report: Report) -> tuple[str, Layers] | None:
        """The model and layers that it has yet to be told to load ahead."""
        wanted = self.download if self.next_layers is None else (self.model, self.next_layers)
        return None if wanted == report.preparing else wanted

    def to_open(self, report: Report) -> list[RequestedModel] | None:
        """All the requested models that it should have open, unless it has been told of just those."""
        is_told = self.requested is None or self.requested.keys() == set(report.requested)
        return None if is_told else list((self.requested or {}).values())

    def reserved_for(self, now: float) -> str | None:
        """The model that has first claim on it, because its epoch of that model has only just ended."""
        return self.survivor_of if now < self.unassigned_at + RETURN_SECONDS else None

    def is_measured(self, now: float) -> bool:
        return self.measured_by is not None and now >= self.measured_by

    def is_free(self, now: float) -> bool:
        """A worker that died with its epoch never reports `spare` again, so it is never assigned again."""
        standing_by = self.report.state == "spare" and self.report.epoch is None and not self.disconnected
        return standing_by and self.is_measured(now) and now >= self.backoff_until


def _decision_inputs(report: Report) -> object:
    """The parts of a report that decisions depend on, unlike the progress of a download."""
    of_models = report.model_statuses, report.requested, report.refusals, report.prepared
    return report.state, report.epoch, of_models, report.links, report.relay_links, report.draining


class Membership:
    def __init__(self, silence: float) -> None:
        self.workers: dict[str, Worker] = {}  # in the order of joining
        self.offering: dict[str, Worker] = {}  # those of them that have no `--model`
        self.pipelines: dict[int, Pipeline] = {}  # by epoch
        self.listed: Counter[str] = Counter()  # for each model, the workers that list it
        self.shared: Counter[str] = Counter()  # and those that list it beside others
        self.queues_wait_for: dict[str, str] = {}  # why shared models with jobs have no pipeline
        self.silence = silence
        self.changed_at = -math.inf  # the time of the last change that forming depends on
        self._first_deadline = math.inf  # a lower bound on the workers' deadlines

    @property
    def is_large(self) -> bool:
        return len(self.workers) > _LARGE_CLUSTER

    @property
    def poll_seconds(self) -> float:
        """How long a poll waits for news. Most of a large cluster's requests are polls that get none."""
        return min(POLL_SECONDS, self.silence / 5) * (2 if self.is_large else 1)

    def mark_changed(self, now: float) -> None:
        self.changed_at = now

    def predecessor(self, info: WorkerInfo, now: float) -> Worker | None:
        """The dead worker that `info` replaces. The new process proves that by holding the lock on their id.

        Without that proof it is told to ask again, until the old worker has been lost or has been heard from.
        """
        old = self.workers.get(info.id)
        if old is None:
            return None
        same_secret = old.info.credential == info.credential  # without which its word proves nothing
        if same_secret and old.info.incarnation == info.incarnation:
            return None
        # A copied disk image has a lock of the same name, but its machine has another address.
        if same_secret and info.id_lock and (info.id_lock, info.address) == (old.info.id_lock, old.info.address):
            return old
        holder = f"A worker at {old.info.address}, with pid {old.info.pid}, is already called {info.id}"
        # Alive if heard from later than any message that it could have sent before dying.
        alive = old.heard_at > old.id_claims.setdefault(info.incarnation, now) + POLL_SECONDS
        if alive and not (old.disconnected or old.leaving):
            del old.id_claims[info.incarnation]
            raise conflict(f"{holder}. Give this one another --id.", ID_TAKEN)
        if old.info.invite == info.invite:
            self._set_deadline(old, min(old.deadline, now + SILENCE_SECONDS))  # however long `silence` is
        raise conflict(f"{holder}, but it may be gone soon.", "id_in_use")

    def add(self, info: WorkerInfo, now: float, assignment: Assignment | None = None) -> Worker:
        if info.id not in self.workers:
            report = Report(worker=info.id, incarnation=info.incarnation, serial=-1, state="starting")
            self.workers[info.id] = worker = Worker(info, report, math.inf, info.model, [], assignment)
            self._set_deadline(worker, now + self._allowed_silence(worker))
            self.set_models(worker, info.models)
            if info.offers:
                self.offering[info.id] = worker
            self.mark_changed(now)
        return self.workers[info.id]

    def remove(self, worker: Worker, now: float) -> None:
        del self.workers[worker.info.id]
        self.offering.pop(worker.info.id, None)
        self.set_models(worker, [])
        self.mark_changed(now)
        for peer in worker.peers.values():
            del peer.peers[worker.info.id]

    def set_models(self, worker: Worker, models: list[str]) -> None:
        if models != worker.models:
            self.listed += Counter(models)
            self.listed -= Counter(worker.models)
            self.shared += _shared(models)
            self.shared -= _shared(worker.models)
            worker.models = models

    def find(self, report: Report) -> Worker:
        worker = self.workers.get(report.worker)
        if worker is not None and worker.info.incarnation == report.incarnation:
            return worker
        if worker is not None:
            raise conflict(f"Another worker has since joined as {report.worker}. Give each its own --id.", "replaced")
        raise not_found(f"Worker {report.worker} has not joined.", "unknown_worker")

    def handle_report(self, worker: Worker, report: Report, now: float) -> bool:
        """Records a heartbeat. Returns whether the report changed anything that decisions depend on."""
        changed = worker.take(report)
        if changed or worker.disconnected:
            self.mark_changed(now)
        worker.disconnected, worker.heard_at = False, now
        self._set_deadline(worker, now + self._allowed_silence(worker))
        return changed

    def disconnect(self, report: Report, now: float) -> None:
        worker = self.find(report)
        # It may have been an old poll, with a new one under way.
        self._set_deadline(worker, min(worker.deadline, now + max(POLL_SECONDS, self.poll_seconds) + 1))
        worker.disconnected = True
        self.mark_changed(now)

    def extend_deadlines(self, seconds: float) -> None:
        """Extends every deadline, after a pause in which the coordinator could hear nobody."""
        for worker in self.workers.values():
            self._set_deadline(worker, worker.deadline + seconds)

    def silent(self, now: float) -> list[Worker]:
        if now > self._first_deadline:
            self._first_deadline = min((worker.deadline for worker in self.workers.values()), default=math.inf)
        return [w for w in self.workers.values() if now > w.deadline] if now > self._first_deadline else []

    def _allowed_silence(self, worker: Worker) -> float:
        starting = worker.report.state == "starting" and worker.assignment is None
        return max(self.silence, _STARTING_SILENCE_SECONDS) if starting else self.silence

    def _set_deadline(self, worker: Worker, deadline: float) -> None:
        worker.deadline, self._first_deadline = deadline, min(self._first_deadline, deadline)

    def choose_peers(self, worker: Worker, now: float) -> None:
        """Picks the peers whose links a new worker probes. All pairs would be too many in a large cluster."""
        others = (other for other in reversed(self.workers.values()) if other.measured_by is not None)
        groups, offers = set(worker.groups), worker.info.offers
        alike = (other for other in others if (other.info.offers if offers else groups & set(other.groups)))
        willing = (other for other in alike if len(other.peers) < _MOST_PEERS)
        for peer in itertools.islice(willing, 0 if worker.info.stages == 1 and not offers else _PEERS_ON_ARRIVAL):
            worker.peers[peer.info.id], peer.peers[worker.info.id] = peer, worker
        worker.measured_by = now + (_MEASURING_SECONDS if worker.peers else 0)

    def introduce(self, one: Worker, other: Worker) -> None:
        """Has two neighbours probe each other. So if their edge fails to form, the next epoch knows why."""
        if other.info.id in one.peers:
            return
        for worker, peer in (one, other), (other, one):
            if len(worker.peers) >= _MOST_PEERS:
                # An unprobed link is taken to work, so forgetting one that does loses the least.
                idle = (each for each in worker.peers.values() if not _are_neighbours(worker, each))
                dropped = min(idle, key=lambda each: worker.delays.get(each.info.id, 0) is None)
                del worker.peers[dropped.info.id], dropped.peers[worker.info.id]
            worker.peers[peer.info.id] = peer

    def note_links(self, reporter: Worker, now: float, has_measured_relays: Callable[[Worker], bool]) -> None:
        """Ends the wait of each worker whose links have now all been probed both ways, and any relays after them.

        A worker that begins to measure a relay starts the wait again, lest placement take it to have no route.
        """
        near = [worker for worker in (reporter, *reporter.peers.values()) if worker.measured_by is not None]
        awaited, reporter.awaits_relays = reporter.awaits_relays, not has_measured_relays(reporter)
        for worker in near:
            if reporter.awaits_relays and not awaited:
                worker.measured_by = now + _MEASURING_SECONDS
            peers = worker.peers.values()
            if worker.is_measured(now) or not all(worker.has_probed(p) and p.has_probed(worker) for p in peers):
                continue
            if all(each.disconnected or has_measured_relays(each) for each in (worker, *peers)):
                worker.measured_by = now

    def form(self, pipeline: Pipeline, now: float) -> None:
        self.pipelines[pipeline.epoch] = pipeline
        for info, assignment in zip(pipeline.workers, pipeline.assignments, strict=True):
            worker = self.add(info, now, assignment)  # unknown only after a restart
            worker.assignment, worker.model, worker.waits_for = assignment, pipeline.model, "a place"
            worker.survivor_of = worker.next_layers = None
        self.mark_changed(now)

    def dissolve(self, epoch: int, now: float, backoff: float) -> None:
        for worker in self.of(self.pipelines.pop(epoch)):
            worker.assignment, worker.survivor_of = None, worker.model if worker.report.served else None
            worker.unassigned_at, worker.backoff_until = now, now + backoff
        self.mark_changed(now)

    def of(self, pipeline: Pipeline) -> list[Worker]:
        return [self.workers[info.id] for info in pipeline.workers]

    def rank0(self, pipeline: Pipeline) -> Worker:
        return self.workers[pipeline.workers[0].id]

    def next_name(self) -> str:
        taken = {pipeline.name for pipeline in self.pipelines.values()}
        return next(name for number in itertools.count() if (name := f"p{number}") not in taken)

    def capacity(self, pipeline: Pipeline) -> Capacity | None:
        """None until the ring is connected, which rank 0 is the last to learn."""
        report = self.rank0(pipeline).report
        return report.capacity if report.epoch == pipeline.epoch else None

    def serving(self, model: str | None) -> list[Pipeline]:
        return [pipeline for pipeline in self.pipelines.values() if pipeline.model == model]

    def job_waits_for(self, model: str | None, needed: int = 0) -> str:
        """Why a job is still queued. `needed` is its tokens of KV cache, if some pipeline has had too few."""
        first = next((w for w in self.workers.values() if model in (None, w.model, *w.models)), None)
        if first is None:
            return f"a worker that serves {model or 'a model'}"
        model = model or first.model or next(iter(first.models), "")
        pipelines = self.serving(model)
        if not pipelines:
            return self.queues_wait_for.get(model, first.waits_for)
        caches = [capacity.cache_tokens for capacity in map(self.capacity, pipelines) if capacity]
        if any(needed <= tokens for tokens in caches):
            return "its turn"
        if len(caches) < len(pipelines):
            return "the pipeline to load"
        return f"a KV cache of {needed} tokens: the largest now holds {max(caches)}. Add a worker with room for it"


def _are_neighbours(worker: Worker, peer: Worker) -> bool:
    if (own := worker.assignment) is None:
        return False
    return any(own.members[(own.rank + step) % own.world_size].id == peer.info.id for step in (1, -1))


def _shared(models: list[str]) -> Counter[str]:
    return Counter(models if len(models) > 1 else [])
