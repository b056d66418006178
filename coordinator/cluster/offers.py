"""Which of the workers that have no `--model` open which requested models. No store, sockets or clock.

Opening a model takes a worker's time and memory, so only as many are asked as it takes to place it and to fail over.
"""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass

from msgspec.structs import replace

from ...comm.messages import without_keys
from ..store.requests import ModelRequest
from .forming import Formation, LayoutCache, stage_counts, waiting_reason
from .membership import Membership, Worker
from .relays import Relays
from .requests import Requests

_ASKED_AT_ONCE = 8
_PATIENCE_SECONDS = 30.0
_NUM_STANDBYS = 2  # spares that keep a model open while it has all its pipelines
_NO_MODEL = "a model to serve"
_DIFFERS = (
    "it has other weights, files or precision than the worker that first opened the model. "
    "If the files were changed on purpose, run `towline models add` with --replace"
)


@dataclass(frozen=True)
class Answers:
    """What the offering workers have said of one requested model."""

    opened: list[Worker]
    opening: list[Worker]
    refusals: dict[str, str]  # by worker
    unasked: list[Worker]


class Offers:
    def __init__(self, members: Membership, requests: Requests, relays: Relays) -> None:
        self._members = members
        self._requests = requests
        self._relays = relays
        self._layouts = LayoutCache(relays)
        self._opening_since: dict[str, float] = {}  # by key

    def take_reports(self, wanted: dict[str, ModelRequest]) -> None:
        """Takes back the keys that are not `wanted`, and notes which of the others each worker can serve."""
        self._opening_since = {key: since for key, since in self._opening_since.items() if key in wanted}
        for worker in self._members.offering.values():
            report, in_use = worker.report, [worker.model] if worker.assignment else []
            if report.serial < 0:  # after a restart, only its report says what it has open
                continue
            keys = dict.fromkeys([*(worker.requested or ()), *report.requested, *in_use])
            worker.requested = worker.requested or {}
            for key in keys:
                if key in wanted or (key in in_use and key in self._requests.by_key):
                    self._ask(self._requests.by_key[key], [worker])
                else:
                    worker.requested.pop(key, None)
            self._members.set_models(worker, [key for key in worker.requested if self._has_opened(worker, key)])
            if not worker.models:
                worker.waits_for = _NO_MODEL
            if worker.model not in (*worker.requested, *in_use):
                worker.model, worker.survivor_of = "", None

    def evict_layouts(self) -> None:
        self._layouts.evict_unused()

    def answers(self, key: str) -> Answers:
        answers = Answers([], [], {}, [])
        for worker in self._members.offering.values():
            if worker.leaving and worker.assignment is None:
                continue
            if key in worker.models:
                answers.opened.append(worker)
            elif worker.requested is not None and key not in worker.requested:
                answers.unasked.append(worker)
            elif refusal := self._refusal(worker, key):
                answers.refusals[worker.info.id] = without_keys(refusal)
            else:
                answers.opening.append(worker)
        return answers

    def recruit(self, request: ModelRequest, num_pipelines: int, now: float) -> Answers:
        """Asks as many more workers to open the model as it needs to have so many whole pipelines."""
        key, answers = request.key, self.answers(request.key)
        unasked = sorted(staying(answers.unasked), key=lambda worker: _preference(worker, request))
        idle_unasked, num_idle = idle(unasked), len(idle(answers.opened + answers.opening))
        pipelines = self._members.serving(key)
        whole = [p for p in pipelines if not p.shrunk and not any(w.leaving for w in self._members.of(p))]
        at_once = max(_ASKED_AT_ONCE, (request.model.stages or 1) * (num_pipelines - len(whole)))
        if key not in self._requests.weights:
            chosen = unasked[: self._num_first_openers(key, answers, now)]
        elif len(whole) >= num_pipelines:
            chosen = idle_unasked[: max(0, _NUM_STANDBYS - num_idle)]
        elif idle_unasked and num_idle < at_once:
            chosen = idle_unasked[: at_once - num_idle]
        elif not unasked or answers.opening or self.layout(key, idle(answers.opened)):
            chosen = []
        elif idle_unasked or pipelines:
            chosen = idle_unasked[:at_once]
        else:  # it will have to share workers, or take those of the weights that it replaces
            own = [worker for worker in unasked if without_keys(worker.model) == request.name][:at_once]
            has_own = any(without_keys(worker.model) == request.name for worker in answers.opened if worker.assignment)
            fits = self.layout(key, staying(answers.opened))
            chosen = unasked[:at_once] if not fits else [] if has_own else own
        self._ask(request, chosen)
        return self.answers(key) if chosen else answers

    def layout(self, key: str, workers: Sequence[Worker], fewest: int | None = None) -> Formation | None:
        """On these workers, whatever they serve now. It has all its stages, or at least `fewest`."""
        for wanted, group in _by_stages(key, workers).items():
            counts = stage_counts(wanted, len(group), min(fewest or wanted or 1, wanted or 1))
            if found := self._layouts.find_layout(key, group, counts, frugal=True):
                return found
        return None

    def missing(self, key: str, workers: Sequence[Worker]) -> str:
        """Why `layout` found none, as a phrase that completes "waiting for"."""
        wanted, group = max(_by_stages(key, workers).items(), key=lambda each: len(each[1]))
        missing = self._layouts.missing(key, group, stage_counts(wanted, len(group), wanted or 1), frugal=True)
        return without_keys(waiting_reason((key, wanted), group, group, missing, self._members, self._relays))

    def _num_first_openers(self, key: str, answers: Answers, now: float) -> int:
        """One goes first, so that the others can be held to its revision. More follow if it refuses or is slow."""
        if answers.opening and answers.unasked:
            self._members.mark_changed(now)
        since = self._opening_since[key] = self._opening_since.get(key, now) if answers.opening else now
        wanted = 1 + len(answers.refusals) + int((now - since) / _PATIENCE_SECONDS)
        return max(0, min(_ASKED_AT_ONCE, wanted) - len(answers.opening))

    def _ask(self, request: ModelRequest, workers: Iterable[Worker]) -> None:
        weights = self._requests.weights.get(request.key)
        for worker in workers:
            assert worker.requested is not None
            if request.key not in worker.requested:
                revision = (weights and weights.metadata.revision) or request.model.revision
                worker.requested[request.key] = replace(request.model, revision=revision)

    def _has_opened(self, worker: Worker, key: str) -> bool:
        known = key in worker.report.model_statuses and key in self._requests.weights
        return known and self._refusal(worker, key) is None

    def _refusal(self, worker: Worker, key: str) -> str | None:
        status, weights = worker.report.model_statuses.get(key), self._requests.weights.get(key)
        differs = status and weights and not status.serves(weights.metadata)
        return worker.report.refusals.get(key, _DIFFERS if differs else None)


def staying(workers: Iterable[Worker]) -> list[Worker]:
    return [worker for worker in workers if not (worker.leaving or worker.disconnected)]


def idle(workers: Iterable[Worker]) -> list[Worker]:
    return [worker for worker in staying(workers) if worker.assignment is None and worker.next_layers is None]


def _preference(worker: Worker, request: ModelRequest) -> tuple[int, ...]:
    """Spares first, then whole pipelines, the name's own before others. Rank 0 is leased no jobs while it uploads."""
    if worker.assignment is None:
        return 0, -worker.info.free_memory.bit_length(), len(worker.requested or ())
    return 1, without_keys(worker.model) != request.name, worker.assignment.epoch, -worker.assignment.rank


def _by_stages(key: str, workers: Sequence[Worker]) -> dict[int | None, list[Worker]]:
    groups: dict[int | None, list[Worker]] = {}
    for worker in workers:
        groups.setdefault(worker.stages_for(key), []).append(worker)
    return groups
