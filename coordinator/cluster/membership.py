"""Which workers there are, and which pipelines they form. Plain data: no store, no sockets, no clock."""

import itertools
import math
from collections import Counter

from msgspec import Struct

from ...comm.messages import POLL_SECONDS, SILENCE_SECONDS, Assignment, Capacity, Report, WorkerInfo
from ..errors import conflict, not_found
from .worker import Group, Worker

ID_TAKEN = "id_taken"
_LARGE = 64  # workers
_MEASURING_SECONDS = 4.0  # the longest that a newcomer's place waits for its links
_PEERS_ON_ARRIVAL, _MOST_PEERS = 8, 16
# A starting worker reads its tokenizer in native calls that hold the GIL, so on a loaded host it cannot poll for long.
# It has no place, and waiting for it holds up nobody.
_STARTING_SILENCE_SECONDS = 120.0


class Pipeline(Struct, frozen=True):
    """One epoch. It is stored, so a new field needs a default."""

    name: str
    epoch: int
    model: str
    workers: list[WorkerInfo]  # by rank
    assignments: list[Assignment]

    @property
    def group(self) -> Group:
        return self.model, self.workers[0].stages

    @property
    def shrunk(self) -> bool:
        return len(self.workers) < (self.workers[0].stages or 0)


class Membership:
    def __init__(self, silence: float) -> None:
        self.workers: dict[str, Worker] = {}  # in the order of joining
        self.pipelines: dict[int, Pipeline] = {}  # by epoch
        self.listed: Counter[str] = Counter()  # for each model, the workers that list it
        self.shared: Counter[str] = Counter()  # and those that list it beside others
        self.queues_wait_for: dict[str, str] = {}  # why shared models with jobs have no pipeline
        self.silence = silence
        self.stirred_at = -math.inf  # when anything last changed that forming depends on
        self._first_deadline = math.inf  # none comes sooner

    @property
    def is_large(self) -> bool:
        return len(self.workers) > _LARGE

    @property
    def poll_seconds(self) -> float:
        """How long a poll waits for news. Most of a large cluster's requests are polls that get none."""
        return min(POLL_SECONDS, self.silence / 5) * (2 if self.is_large else 1)

    def stir(self, now: float) -> None:
        self.stirred_at = now

    def predecessor(self, info: WorkerInfo, now: float) -> Worker | None:
        """The dead worker that `info` replaces, as holding its lock proves.

        Without that proof the newcomer is told to ask again, until the old worker has been lost or has been heard from.
        """
        old = self.workers.get(info.id)
        if old is None or old.info.incarnation == info.incarnation:
            return None
        # A copied disk image has a lock of the same name, but its machine has another address.
        if info.id_lock is not None and (info.id_lock, info.address) == (old.info.id_lock, old.info.address):
            return old
        holder = f"A worker at {old.info.address}, with pid {old.info.pid}, is already called {info.id}"
        # Later than any message that it could have sent before it died.
        alive = old.heard_at > old.rivals.setdefault(info.incarnation, now) + POLL_SECONDS
        if alive and not (old.hung_up or old.leaving):
            del old.rivals[info.incarnation]
            raise conflict(f"{holder}. Give this one another --id.", ID_TAKEN)
        self._expect(old, min(old.deadline, now + SILENCE_SECONDS))  # however long `silence` is
        raise conflict(f"{holder}, but it may be gone soon.", "id_in_use")

    def add(self, info: WorkerInfo, now: float, place: Assignment | None = None) -> Worker:
        if info.id not in self.workers:
            report = Report(worker=info.id, incarnation=info.incarnation, serial=-1, state="starting")
            self.workers[info.id] = worker = Worker(info, report, math.inf, info.model, place)
            self._expect(worker, now + self._allowed_silence(worker))
            self.listed += Counter(info.models)
            self.shared += _shared_by(info)
            self.stir(now)
        return self.workers[info.id]

    def remove(self, worker: Worker, now: float) -> None:
        del self.workers[worker.info.id]
        self.listed -= Counter(worker.info.models)
        self.shared -= _shared_by(worker.info)
        self.stir(now)
        for peer in worker.peers.values():
            del peer.peers[worker.info.id]

    def find(self, report: Report) -> Worker:
        worker = self.workers.get(report.worker)
        if worker is not None and worker.info.incarnation == report.incarnation:
            return worker
        if worker is not None:
            raise conflict(f"Another worker has since joined as {report.worker}. Give each its own --id.", "replaced")
        raise not_found(f"Worker {report.worker} has not joined.", "unknown_worker")

    def hear(self, worker: Worker, report: Report, now: float) -> bool:
        """Whether it was news."""
        news = worker.take(report)
        if news or worker.hung_up:
            self.stir(now)
        worker.hung_up, worker.heard_at = False, now
        self._expect(worker, now + self._allowed_silence(worker))
        return news

    def hang_up(self, report: Report, now: float) -> None:
        worker = self.find(report)
        # It may have been an old poll, with a new one under way.
        self._expect(worker, min(worker.deadline, now + max(POLL_SECONDS, self.poll_seconds) + 1))
        worker.hung_up = True
        self.stir(now)

    def forgive(self, seconds: float) -> None:
        """Moves every deadline, after a time in which nobody could be heard."""
        for worker in self.workers.values():
            self._expect(worker, worker.deadline + seconds)

    def silent(self, now: float) -> list[Worker]:
        if now > self._first_deadline:
            self._first_deadline = min((worker.deadline for worker in self.workers.values()), default=math.inf)
        return [w for w in self.workers.values() if now > w.deadline] if now > self._first_deadline else []

    def _allowed_silence(self, worker: Worker) -> float:
        starting = worker.report.state == "starting" and worker.place is None
        return max(self.silence, _STARTING_SILENCE_SECONDS) if starting else self.silence

    def _expect(self, worker: Worker, deadline: float) -> None:
        worker.deadline, self._first_deadline = deadline, min(self._first_deadline, deadline)

    def introduce(self, worker: Worker, now: float) -> None:
        """Pairs a worker with some of its groups, since all pairs would be too many in a large one."""
        others = (other for other in reversed(self.workers.values()) if other.measured_by is not None)
        groups = set(worker.groups)
        willing = (other for other in others if groups & set(other.groups) and len(other.peers) < _MOST_PEERS)
        for peer in itertools.islice(willing, 0 if worker.info.stages == 1 else _PEERS_ON_ARRIVAL):
            worker.peers[peer.info.id], peer.peers[worker.info.id] = peer, worker
        worker.measured_by = now + (_MEASURING_SECONDS if worker.peers else 0)

    def note_links(self, reporter: Worker, now: float) -> None:
        """Ends the wait of whoever now has all its links measured both ways."""
        for worker in (reporter, *reporter.peers.values()):
            waiting = worker.measured_by is not None and worker.measured_by > now
            if waiting and all(worker.has_dialled(peer) and peer.has_dialled(worker) for peer in worker.peers.values()):
                worker.measured_by = now

    def form(self, pipeline: Pipeline, now: float) -> None:
        self.pipelines[pipeline.epoch] = pipeline
        for info, place in zip(pipeline.workers, pipeline.assignments, strict=True):
            worker = self.add(info, now, place)  # unknown only after a restart
            worker.place, worker.model, worker.waits_for = place, pipeline.model, "a place"
            worker.survivor_of = worker.next_layers = None
        self.stir(now)

    def dissolve(self, epoch: int, now: float, rest: float) -> None:
        for worker in self.of(self.pipelines.pop(epoch)):
            worker.place, worker.survivor_of = None, worker.model if worker.report.served else None
            worker.unplaced_at, worker.rest_until = now, now + rest
        self.stir(now)

    def of(self, pipeline: Pipeline) -> list[Worker]:
        return [self.workers[info.id] for info in pipeline.workers]

    def lead(self, pipeline: Pipeline) -> Worker:
        return self.workers[pipeline.workers[0].id]

    def next_name(self) -> str:
        taken = {pipeline.name for pipeline in self.pipelines.values()}
        return next(name for number in itertools.count() if (name := f"p{number}") not in taken)

    def capacity(self, pipeline: Pipeline) -> Capacity | None:
        """None until the ring is whole, which rank 0 is the last to learn."""
        report = self.lead(pipeline).report
        return report.capacity if report.epoch == pipeline.epoch else None

    def serving(self, model: str | None) -> list[Pipeline]:
        return [pipeline for pipeline in self.pipelines.values() if pipeline.model == model]

    def job_waits_for(self, model: str | None, room: int = 0) -> str:
        """`room` is the KV cache that the job needs, if a pipeline has had too little."""
        first = next((worker for worker in self.workers.values() if model in (None, *worker.info.models)), None)
        if first is None:
            return f"a worker that serves {model or 'a model'}"
        model = model or first.model
        pipelines = self.serving(model)
        if not pipelines:
            return self.queues_wait_for.get(model, first.waits_for)
        caches = [capacity.cache_tokens for capacity in map(self.capacity, pipelines) if capacity]
        if any(room <= tokens for tokens in caches):
            return "its turn"
        if len(caches) < len(pipelines):
            return "the pipeline to load"
        return f"a KV cache of {room} tokens: the largest now holds {max(caches)}. Add a worker with room for it"


def _shared_by(info: WorkerInfo) -> Counter[str]:
    return Counter(info.models if info.other_models else [])
