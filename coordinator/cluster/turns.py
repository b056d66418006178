"""When one model's pipeline gives its workers up to another's. Plain data: no store, no sockets, no clock."""

import math
from collections import Counter
from collections.abc import Collection, Mapping
from dataclasses import dataclass

SWAP_WAIT_SECONDS = 30.0
LEAST_SECONDS = 1.0  # of any wait here: a client that sends one request at a time is back by then
WORK_PER_SWAP = 4  # a busy turn lasts at least so many times as long as the swap that began it


@dataclass(frozen=True)
class Sight:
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
    sight: Sight
    began: float
    ready_at: float = math.inf
    delivered_at: float = math.inf
    busy_at: float = -math.inf
    swap_seconds: float = 0.0

    def is_idle(self, now: float, least: float) -> bool:
        """It stays for as long as coming back would take, so at worst half the time goes on swaps."""
        return now - self.busy_at >= max(least, self.swap_seconds)

    def has_lasted(self, now: float, least: float) -> bool:
        """Counted from its first tokens, or a prompt that takes a whole turn to read would never be answered."""
        waits_for_tokens = self.sight.has_jobs or self.sight.has_delivered
        start = self.delivered_at if waits_for_tokens else self.ready_at
        return now - start >= max(least, LEAST_SECONDS, WORK_PER_SWAP * self.swap_seconds)


class Turns:
    def __init__(self, swap_wait: float) -> None:
        self._swap_wait = swap_wait
        self._turns: dict[int, _Turn] = {}  # by epoch
        self._waiting_since: dict[str, float] = {}  # for each model with a queue
        self._last_start: dict[str, float] = {}  # the seconds that its last pipeline took to get ready

    def look(self, now: float, pipelines: Mapping[int, Sight], queued: Collection[str]) -> None:
        """Takes in the pipelines by epoch, and the models that have jobs in the queue."""
        for epoch in self._turns.keys() - pipelines.keys():
            self._waiting_since.pop(self._turns.pop(epoch).sight.model, None)
        for epoch, sight in pipelines.items():
            if epoch not in self._turns:
                self._turns[epoch] = _Turn(sight, now)
                self._waiting_since.pop(sight.model, None)
            self._update(self._turns[epoch], sight, now, sight.model in queued)
        since = {model: began for model, began in self._waiting_since.items() if model in queued}
        self._waiting_since = since | {model: now for model in queued if model not in since}

    def note_work(self, epoch: int, now: float) -> None:
        """A job can come and go between two looks."""
        if turn := self._turns.get(epoch):
            turn.busy_at = now

    def claims(self, now: float) -> list[Claim]:
        """Models with no pipeline come first, and then those that have waited longest."""
        counts = Counter(turn.sight.model for turn in self._turns.values())
        loading = {turn.sight.model for turn in self._turns.values() if not turn.sight.ready}
        unserved = sum(not counts[model] for model in self._waiting_since)
        claims = [
            self._claim(model, now, counts, unserved)
            for model, since in self._waiting_since.items()
            if not counts[model] or (model not in loading and now - since >= LEAST_SECONDS)
        ]
        return sorted(claims, key=lambda claim: (counts[claim.model], -claim.waited))

    def _update(self, turn: _Turn, sight: Sight, now: float, has_queue: bool) -> None:
        turn.sight = sight
        if sight.has_jobs or has_queue:
            turn.busy_at = now
        if sight.has_delivered:
            turn.delivered_at = min(turn.delivered_at, now)
        if sight.ready and turn.ready_at == math.inf:
            # The lesser of the last two, so that a download or a first load does not pass for the cost of a swap.
            turn.ready_at, turn.swap_seconds = now, min(now - turn.began, self._last_start.get(sight.model, 0.0))
            self._last_start[sight.model] = now - turn.began

    def _claim(self, model: str, now: float, counts: Counter[str], unserved: int) -> Claim:
        waited = now - self._waiting_since[model]
        overdue = not counts[model] and waited >= self._swap_wait
        patience = self._swap_wait if counts[model] else LEAST_SECONDS  # a further replica is in no hurry
        others = [(epoch, turn) for epoch, turn in self._turns.items() if turn.sight.model != model]
        others.sort(key=lambda other: other[1].busy_at)
        idle = [epoch for epoch, turn in others if turn.is_idle(now, patience)]
        surplus = [e for e, turn in others if counts[turn.sight.model] > counts[model] + 1 and turn.has_lasted(now, 0)]
        # The more models wait, the shorter each turn, so that a whole round takes about one wait.
        spent = [epoch for epoch, turn in others if overdue and turn.has_lasted(now, self._swap_wait / unserved)]
        return Claim(model, waited, overdue, [*dict.fromkeys(idle + surplus + spent)], [*dict.fromkeys(idle + spent)])
