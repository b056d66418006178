"""Takes requested weights from their request to their first pipeline, and old ones from their last. No clock.

Weights that fit on spares are placed by `Forming`, like any others. If they need busy workers, those first download
their layers while they serve. Then the name's own pipelines finish their jobs and end, and other models' give a turn.
A name moves only once a pipeline of its new weights is ready, so weights that fail leave it as it was.
"""

from collections import Counter
from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass, field
from typing import Literal, NamedTuple

from ...comm.messages import without_keys
from ..errors import Problem
from ..store.cluster import Pipeline
from ..store.requests import ModelRequest
from .forming import Formation, ReplicaLimits
from .membership import Membership, Worker
from .offers import Answers, Offers, idle, staying
from .relays import Relays
from .requests import Failure, Requests

OPENING_SECONDS = 20.0  # the longest that a first placement waits for more workers to open the model
FAILING_SECONDS = 3.0  # for which weights must be unservable to have failed, since workers come back one at a time
ABSENCE_SECONDS = 60.0  # the same, for weights that have served
_MAX_BROKEN_EPOCHS = 2  # of a replacement, each of which may be a pause
_NUM_SHOWN_REFUSALS = 3
_NO_OFFERS = "a worker that offers its device. Start one with `towline worker` and no --model"


class Standing(NamedTuple):
    """Of weights that have no pipeline."""

    state: Literal["waiting", "loading", "ready", "failed"]
    reason: str  # completes "waiting for", unless they have failed


@dataclass
class _Plan:
    formation: Formation
    downloaded: set[Worker] = field(default_factory=set)

    @property
    def is_due(self) -> bool:
        return len(self.downloaded) == len(self.formation.workers)


class Rollouts:
    def __init__(
        self,
        members: Membership,
        requests: Requests,
        limits: ReplicaLimits,
        relays: Relays,
        interrupted: Callable[[str], Mapping[str, str]],
    ) -> None:
        """`interrupted` gives a name's queued jobs that have output, each with the fingerprint of its weights."""
        self.standings: dict[str, Standing] = {}  # by key, like the other tables
        self.offers = Offers(members, requests, relays)
        self._members = members
        self._requests = requests
        self._limits = limits
        self._interrupted = interrupted
        self._plans: dict[str, _Plan] = {}
        self._opened_at: dict[str, float] = {}
        self._failing_since: dict[str, float] = {}
        self._broken_epochs = Counter[str]()
        self._closed: set[int] = set()  # epochs that take no new jobs

    def advance(self, now: float) -> list[str]:
        """Call it before forming. Returns the names that have lost weights or have failed, whose jobs may be stuck."""
        requests, stuck = self._requests, []
        for request in list(requests.by_key.values()):
            is_new = request.role != "outgoing" and not request.has_served and request.failure is None
            if is_new and any(map(self._members.capacity, self._members.serving(request.key))):
                requests.note_ready(request)
        self.offers.evict_layouts()
        wanted = {key: request for key, request in requests.by_key.items() if self._is_wanted(request)}
        self.offers.take_reports(wanted)
        self.standings = {key: self._advance(request, now) for key, request in wanted.items()}
        for request in list(requests.by_key.values()):
            if self._conclude(request, now):
                stuck.append(request.name)
        wanted = {key: request for key, request in requests.by_key.items() if self._is_wanted(request)}
        if wanted.keys() != self.standings.keys():
            self.offers.take_reports(wanted)
        for table in (self._plans, self._opened_at, self._failing_since, self._broken_epochs):
            for key in table.keys() - wanted.keys():
                del table[key]
        self._order_downloads()
        self._limits.requested = {key: self._max_pipelines(each, now) for key, each in requests.by_key.items()}
        self._limits.untried = {key for key, request in requests.by_key.items() if not request.has_served}
        if self._plans or self._failing_since or self._closed:
            self._members.mark_changed(now)  # jobs end and time passes without any report from a worker
        return stuck

    def next(self, now: float) -> Formation | None:
        """A planned pipeline whose workers have all become free."""
        for key, plan in self._plans.items():
            if plan.is_due and all(w.assignment is None and w.is_free(now) for w in plan.formation.workers):
                return self._plans.pop(key).formation
        return None

    def planned(self, key: str) -> list[Worker]:
        return self._plans[key].formation.workers if key in self._plans else []

    def takes_new_jobs(self, pipeline: Pipeline) -> bool:
        request = self._requests.by_key.get(pipeline.model)
        return request is None or (request.role == "current" and not self._is_winding_down(pipeline))

    def unfinished(self, key: str) -> Collection[str]:
        """The queued jobs that only these weights can finish."""
        request, weights = self._requests.by_key[key], self._requests.weights.get(key)
        if weights is None or not request.has_served:
            return ()
        current, fingerprint = self._requests.current.get(request.name), weights.metadata.fingerprint
        successor = self._requests.weights.get(current.key) if current and current.key != key else None
        if successor and successor.metadata.fingerprint == fingerprint:
            return ()
        return [id for id, made_by in self._interrupted(request.name).items() if made_by == fingerprint]

    def wants_turn(self, has_queued: Callable[[str], bool], key: str) -> bool:
        """On nodes that it shares. New weights take one without any job, to show that they can serve."""
        if (request := self._requests.by_key.get(key)) is None:
            return has_queued(key)
        if not request.has_served:
            return self._is_wanted(request) and (self._is_due(key) or bool(self._members.serving(key)))
        if request.role == "current" and not self._gives_way(request):
            return has_queued(request.name)
        return bool(self.unfinished(key))

    def drained(self, leased: Callable[[int], Collection[str]]) -> list[Pipeline]:
        """The pipelines that are to end, and have finished their jobs."""
        winding_down = filter(self._is_winding_down, self._pipelines())
        return [each for each in winding_down if not leased(each.epoch) and not self.unfinished(each.model)]

    def reopened(self) -> list[Pipeline]:
        """Those that may have jobs to take now, with nothing else to wake their polls."""
        pipelines, before = self._pipelines(), self._closed
        self._closed = {each.epoch for each in pipelines if not self.takes_new_jobs(each)}
        waiting = (each for each in pipelines if each.epoch in before)
        return [each for each in waiting if each.epoch not in self._closed or self.unfinished(each.model)]

    def release(self, workers: list[Worker]) -> None:
        """Those of a drained pipeline. Any that a plan has waited for are kept for it."""
        claims = {worker: key for key in self._plans if self._is_due(key) for worker in self.planned(key)}
        for worker in workers:
            worker.survivor_of = claims.get(worker)

    def note_fault(self, pipeline: Pipeline, cause: str) -> None:
        request = self._requests.by_key.get(pipeline.model)
        if request is not None and request.role == "replacement" and request.failure is None:
            self._broken_epochs[request.key] += 1
            if self._broken_epochs[request.key] >= _MAX_BROKEN_EPOCHS:
                self._requests.give_up(request, f"The new weights could not be loaded: {cause}")

    def job_waits_for(self, key: str | None, needed: int) -> str:
        if key is None or key not in self.standings or self._members.serving(key):
            return without_keys(self._members.job_waits_for(key, needed))
        state, reason = self.standings[key]
        return f"a worker that can serve {without_keys(key)}. {reason}" if state == "failed" else reason

    def _pipelines(self) -> list[Pipeline]:
        return [each for each in self._members.pipelines.values() if each.model in self._requests.by_key]

    def _is_wanted(self, request: ModelRequest) -> bool:
        """Whether workers should have it open."""
        if request.role == "outgoing":
            return request.has_served and bool(self._members.serving(request.key) or self.unfinished(request.key))
        return request.failure is None

    def _advance(self, request: ModelRequest, now: float) -> Standing:
        key, name = request.key, request.name
        answers = self.offers.recruit(request, request.replicas if request.role == "current" else 1, now)
        if key in self._requests.weights:
            self._opened_at.setdefault(key, now)
        if (plan := self._plans.get(key)) and (self._members.serving(key) or not _is_intact(plan, answers)):
            del self._plans[key]
        if self._members.serving(key):
            return Standing("loading", "the pipeline to load")
        if key in self._plans:
            return self._follow(self._plans[key])
        workers = staying(answers.opened)
        fits = self.offers.layout(key, workers, self._fewest_stages(request))
        if answers.opening and (not fits or self._is_opening(request, now)):
            return Standing("loading", f"its workers to open {name}")
        if not fits:
            return self._unplaced(request, answers)
        may_shrink = request.has_served and idle(workers) == workers  # it does not for want of a turn
        if self.offers.layout(key, idle(workers), 1 if may_shrink else None):
            return Standing("loading", f"the workers of {name} to get ready")
        if request.has_served:
            turn = self._members.queues_wait_for.get(key, "its turn on the nodes that it shares")
            return Standing("ready", without_keys(turn))
        own = [worker for worker in workers if worker.assignment is None or without_keys(worker.model) == name]
        self._plans[key] = _Plan(self.offers.layout(key, own, self._fewest_stages(request)) or fits)
        return self._follow(self._plans[key])

    def _follow(self, plan: _Plan) -> Standing:
        key, workers = plan.formation.model, plan.formation.workers
        for worker, layers in zip(workers, plan.formation.layers, strict=True):
            if worker.report.prepared == (key, layers) or worker.report.model_statuses[key].held == layers:
                plan.downloaded.add(worker)
        if not plan.is_due:
            return Standing("loading", "its workers to download their layers")
        if any(worker.assignment and without_keys(worker.model) != without_keys(key) for worker in workers):
            return Standing("loading", "its turn on the nodes that it shares")
        return Standing("loading", "the jobs on the old weights to finish")

    def _unplaced(self, request: ModelRequest, answers: Answers) -> Standing:
        workers, refused = staying(answers.opened), _refused(answers.refusals)
        if not workers:
            is_final = answers.refusals and not (answers.opened or answers.unasked)
            return Standing("failed", f"Every worker refused it. {refused}") if is_final else _waiting(_NO_OFFERS)
        missing = self.offers.missing(request.key, workers) + (f". {refused}" if refused else "")
        if request.role == "replacement" and not answers.unasked:
            # Unless the old weights lack workers too, as after a loss, nothing is going to change.
            old = self._requests.current[request.name].key
            if self.offers.layout(old, staying(self.offers.answers(old).opened)):
                return Standing("failed", f"The new weights do not fit. They need {missing}")
        return _waiting(missing)

    def _conclude(self, request: ModelRequest, now: float) -> bool:
        """Gives up on weights that have failed or are done. Returns whether that leaves jobs with nowhere to go."""
        key, name, requests = request.key, request.name, self._requests
        standing = self.standings.get(key)
        if request.role == "outgoing":
            is_lost = standing is not None and standing.state in ("waiting", "failed")
            patience = 0 if name in requests.retired else ABSENCE_SECONDS
            is_over = self._has_lasted(key, is_lost, patience, now) or not (standing or self._members.serving(key))
            if is_over:
                requests.forget(request)
            return is_over
        if standing is None:
            return False
        patience = ABSENCE_SECONDS if request.has_served else FAILING_SECONDS
        if request.role == "current" and standing.state == "failed" and name in requests.failures:
            return False
        if not self._has_lasted(key, standing.state == "failed", patience, now):
            if standing.state == "failed":
                self.standings[key] = _waiting(f"a worker that can serve {name}. {standing.reason}")
            if request.role == "current":
                requests.failures.pop(name, None)
            return False
        if request.role == "replacement":
            requests.give_up(request, standing.reason)
            return False
        # Their reasons name workers and paths, which are the operators' business.
        message = f"{name} cannot be served, because every worker refused it. `towline models list` says why."
        problem = Problem(503, message, "model_failed", "model")
        requests.failures[name] = Failure(problem, calls_only=request.has_served)
        return True

    def _has_lasted(self, key: str, is_failing: bool, seconds: float, now: float) -> bool:
        since = self._failing_since.pop(key, now)
        if is_failing and now < since + seconds:
            self._failing_since[key] = since
        return is_failing and now >= since + seconds

    def _order_downloads(self) -> None:
        """A worker that is in several plans downloads for the oldest first."""
        for worker in self._members.offering.values():
            worker.download = None
        for key, plan in self._plans.items():
            for worker, layers in zip(plan.formation.workers, plan.formation.layers, strict=True):
                if worker not in plan.downloaded and worker.download is None:
                    worker.download = key, layers

    def _max_pipelines(self, request: ModelRequest, now: float) -> int:
        if not self._is_wanted(request):
            return 0
        if self._is_opening(request, now) and self.offers.answers(request.key).opening:
            self._members.mark_changed(now)
            return 0
        if request.role == "outgoing" or self._gives_way(request):
            return int(bool(self.unfinished(request.key)))
        return request.replicas if request.role == "current" else 1

    def _is_opening(self, request: ModelRequest, now: float) -> bool:
        """Until all have answered, the first to do so would get the model, however slow it is."""
        return not request.has_served and now < self._opened_at.get(request.key, now) + OPENING_SECONDS

    def _fewest_stages(self, request: ModelRequest) -> int | None:
        """Weights that have served may shrink after a loss, and their replacement as far as they have."""
        if request.role != "replacement":
            return 1 if request.has_served else None
        old = self._members.serving(self._requests.current[request.name].key)
        return min((len(pipeline.workers) for pipeline in old if pipeline.shrunk), default=None)

    def _is_due(self, key: str) -> bool:
        return key in self._plans and self._plans[key].is_due

    def _gives_way(self, request: ModelRequest) -> bool:
        """Whether these are a name's weights, and their replacement only waits for workers."""
        replacement = self._requests.replacements.get(request.name) if request.role == "current" else None
        return replacement is not None and self._is_due(replacement.key)

    def _is_winding_down(self, pipeline: Pipeline) -> bool:
        if (request := self._requests.by_key.get(pipeline.model)) is None:
            return False
        if request.role != "current":
            return request.role == "outgoing" or request.failure is not None
        if self._gives_way(request):
            planned = self.planned(self._requests.replacements[request.name].key)
            return any(worker in planned for worker in self._members.of(pipeline))
        return pipeline in self._members.serving(request.key)[request.replicas :]


def _is_intact(plan: _Plan, answers: Answers) -> bool:
    """A worker that runs out of memory while it loads lowers the memory in its profile."""
    formation, usable = plan.formation, set(staying(answers.opened))
    if not usable.issuperset(formation.workers):
        return False
    profiles = (worker.report.model_statuses[formation.model].profile for worker in formation.workers)
    return all(profile.needs(own) <= profile.memory for profile, own in zip(profiles, formation.layers, strict=True))


def _waiting(reason: str) -> Standing:
    return Standing("waiting", reason)


def _refused(refusals: dict[str, str]) -> str:
    """Workers mostly give the same reason, so each is given once."""
    by_reason: dict[str, list[str]] = {}
    for worker, reason in refusals.items():
        by_reason.setdefault(reason.rstrip("."), []).append(worker)
    shown = list(by_reason.items())[:_NUM_SHOWN_REFUSALS]
    return ". ".join(f"{ids[0]}{f' and {len(ids) - 1} more' * (len(ids) > 1)}: {reason}" for reason, ids in shown)
