"""Which pipeline gets which jobs."""

import heapq
import math
from collections.abc import Callable

from ..comm.messages import Capacity, Instruction
from .affinity import Affinity
from .catalog import Catalog
from .lanes import Lanes
from .leasing import Leasing
from .ledger import Ledger
from .membership import Membership, Pipeline
from .model import Model
from .replica import Replica
from .topics import Notify, epoch_topic

_RETURN_SECONDS = 600  # for which a broken pipeline's cache still counts
_RIVALS = 16  # the most replicas between which one poll shares jobs out


class Dispatch:
    def __init__(
        self, members: Membership, catalog: Catalog, ledger: Ledger, notify: Notify, clock: Callable[[], float]
    ) -> None:
        self._clock = clock
        self._lost: dict[str, tuple[int, float]] = {}  # by model: tokens of cache, and until when they count
        self._open: dict[int, Affinity] = {}  # by epoch, for the pipelines that took jobs at their last poll
        self._members = members
        self._catalog = catalog
        self._ledger = ledger
        self._notify = notify

    def offer(self, model: str | None) -> None:
        """Wakes the least loaded open pipeline, or all if none is known. A poll that leases passes the offer on."""
        epochs = [epoch for epoch, _ in self._least_loaded(model, 1)]
        for epoch in epochs or [pipeline.epoch for pipeline in self._members.serving(model)]:
            self._notify(epoch_topic(epoch))

    def hand_out(self, pipeline: Pipeline, held: list[str], closing: bool) -> Instruction | None:
        """Brings what rank 0 holds into line with what is leased to its epoch. A `closing` one gets no more."""
        capacity = self._members.capacity(pipeline)
        if capacity is None:
            return None
        model = self._catalog.models[pipeline.model]
        if closing:
            self._open.pop(pipeline.epoch, None)
        else:
            self._lease(model, pipeline.epoch, capacity)
        leased = self._ledger.leased(pipeline.epoch)
        room = min(capacity.cache_tokens, model.card.context_limit)
        holding, watched = set(held), self._ledger.suspicion.has_strikes
        leases = [job.lease(room, watched(job)) for job in leased.values() if job.id not in holding]
        dropped = list(holding - leased.keys())
        return Instruction(action="continue", leases=leases, dropped=dropped) if leases or dropped else None

    def note_loss(self, pipeline: Pipeline) -> None:
        if (capacity := self._members.capacity(pipeline)) and capacity.cache_tokens >= self._lost_cache(pipeline.model):
            self._lost[pipeline.model] = capacity.cache_tokens, self._clock() + _RETURN_SECONDS

    def _lease(self, model: Model, epoch: int, capacity: Capacity) -> None:
        if epoch not in self._open:
            self._open = {other: known for other, known in self._open.items() if other in self._members.pipelines}
            self._open[epoch] = Affinity(capacity.cache_tokens)

        def others() -> list[Replica]:
            return [self._replica(*other) for other in self._least_loaded(model.name, _RIVALS) if other[0] != epoch]

        leasing = Leasing(self._ledger, model, self._replica(epoch, capacity), lambda: self._largest_cache(model.name))
        takers = leasing.deal(others)
        for replica in takers:
            self._ledger.lease(replica.taken, replica.epoch)
            if replica.epoch != epoch:
                self._notify(epoch_topic(replica.epoch))
        if takers:
            self.offer(model.name)

    def _replica(self, epoch: int, capacity: Capacity) -> Replica:
        lanes = Lanes(capacity.sequences, self._ledger.leased(epoch).values())
        return Replica(epoch, capacity, lanes, self._open[epoch])

    def _least_loaded(self, model: str | None, count: int) -> list[tuple[int, Capacity]]:
        """Counted in jobs, which is quick."""
        members = self._members
        serving = (each for each in members.serving(model) if each.epoch in self._open)
        answering = (each for each in serving if not members.workers[each.workers[0].id].hung_up)
        found = [(each.epoch, capacity) for each in answering if (capacity := members.capacity(each))]
        return heapq.nsmallest(count, found, key=lambda each: len(self._ledger.leased(each[0])) / each[1].sequences)

    def _lost_cache(self, model: str) -> int:
        tokens, until = self._lost.get(model, (0, 0.0))
        return tokens if self._clock() < until else 0

    def _largest_cache(self, model: str) -> float:
        """Unknown while a pipeline is forming or short of workers, and then no job is refused for its length."""
        capacities = [None if each.shrunk else self._members.capacity(each) for each in self._members.serving(model)]
        return max(self._lost_cache(model), *(each.cache_tokens if each else math.inf for each in capacities))
