"""Which pipeline gets which jobs."""

import math
from collections.abc import Callable

from ...comm.messages import Instruction
from ..cluster.catalog import Catalog
from ..cluster.membership import Membership, Pipeline
from ..protocol.model import Model
from ..topics import Notify, epoch_topic
from .leasing import Leasing
from .ledger import Ledger
from .replica import Replica
from .roster import Roster

_RETURN_SECONDS = 600  # for which the cache of a pipeline that may come back still counts


class Dispatch:
    def __init__(
        self,
        members: Membership,
        catalog: Catalog,
        ledger: Ledger,
        roster: Roster,
        notify: Notify,
        clock: Callable[[], float],
    ) -> None:
        self._clock = clock
        self._lost: dict[str, tuple[int, float]] = {}  # by model: tokens of cache, and until when they count
        self._members = members
        self._catalog = catalog
        self._ledger = ledger
        self._roster = roster
        self._notify = notify

    def hand_out(self, pipeline: Pipeline, held: list[str], closing: bool) -> Instruction | None:
        """Brings what rank 0 holds into line with what is leased to its epoch. A `closing` one gets no more."""
        capacity = self._members.capacity(pipeline)
        if capacity is None:
            return None
        model, lead = self._catalog.models[pipeline.model], self._members.lead(pipeline)
        own = self._roster.update(pipeline, lead, capacity, self._ledger.leased(pipeline.epoch).values(), closing)
        if not closing:
            self._lease(model, own)
        leased = self._ledger.leased(pipeline.epoch)
        room = min(capacity.cache_tokens, model.metadata.context_limit)
        holding, watched = set(held), self._ledger.suspicion.has_strikes
        leases = [job.lease(room, watched(job)) for job in leased.values() if job.id not in holding]
        dropped = list(holding - leased.keys())
        promoted = [id for id in self._ledger.take_promoted(pipeline.epoch) if id in holding]
        if not (leases or dropped or promoted):
            return None
        return Instruction(action="continue", leases=leases, dropped=dropped, promoted=promoted)

    def note_loss(self, pipeline: Pipeline) -> None:
        """It is ending, but may come back: after a fault, or in its model's next turn."""
        if (capacity := self._members.capacity(pipeline)) and capacity.cache_tokens >= self._lost_cache(pipeline.model):
            self._lost[pipeline.model] = capacity.cache_tokens, self._clock() + _RETURN_SECONDS

    def note_end(self, pipeline: Pipeline) -> None:
        self._roster.remove(pipeline)
        self._roster.offer(pipeline.model)

    def _lease(self, model: Model, own: Replica) -> None:
        leasing = Leasing(self._ledger, model, own, lambda: self._largest_cache(model.name))
        dealt = leasing.deal(lambda: self._roster.rivals(model.name, own))
        for epoch, jobs in dealt.items():
            self._ledger.lease(jobs, epoch)
            if epoch != own.epoch:
                self._notify(epoch_topic(epoch))
        if dealt:
            self._roster.offer(model.name)

    def _lost_cache(self, model: str) -> int:
        tokens, until = self._lost.get(model, (0, 0.0))
        return tokens if self._clock() < until else 0

    def _largest_cache(self, model: str) -> float:
        """Unknown while a pipeline is forming or short of workers, and then no job is refused for its length."""
        capacities = [None if each.shrunk else self._members.capacity(each) for each in self._members.serving(model)]
        return max(self._lost_cache(model), *(each.cache_tokens if each else math.inf for each in capacities))
