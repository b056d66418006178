"""Each model's ready pipelines, as they were when they last polled. Plain data: no store, no sockets, no clock."""

import heapq
from collections import defaultdict
from collections.abc import Iterable

from ...comm.messages import Capacity
from ..cluster.membership import Pipeline
from ..cluster.worker import Worker
from ..topics import Notify, epoch_topic
from .affinity import Affinity
from .job import Job
from .lanes import Lanes
from .replica import Replica

_RIVALS = 16  # the most replicas between which one poll shares jobs out


class Roster:
    """It is never far behind, since whatever frees room in a pipeline wakes that pipeline's poll."""

    def __init__(self, notify: Notify) -> None:
        self._notify = notify
        self._replicas: dict[str | None, dict[int, Replica]] = defaultdict(dict)  # by model and epoch

    def update(
        self, pipeline: Pipeline, lead: Worker, capacity: Capacity, held: Iterable[Job], closing: bool
    ) -> Replica:
        replicas, epoch = self._replicas[pipeline.model], pipeline.epoch
        affinity = replicas[epoch].affinity if epoch in replicas else Affinity(capacity.cache_tokens)
        replicas[epoch] = Replica(epoch, lead, capacity, Lanes(capacity, held), affinity, closing)
        return replicas[epoch]

    def remove(self, pipeline: Pipeline) -> None:
        self._replicas[pipeline.model].pop(pipeline.epoch, None)

    def offer(self, model: str | None) -> None:
        """Wakes the least loaded replica, since the model's queue may have a job. A poll that leases passes it on."""
        if replicas := self._replicas[model].values():
            self._notify(epoch_topic(min(replicas, key=lambda each: (not each.is_open, each.lanes.load)).epoch))

    def rivals(self, model: str, own: Replica) -> list[Replica]:
        others = (each for each in self._replicas[model].values() if each.is_open and each is not own)
        return heapq.nsmallest(_RIVALS - 1, others, key=lambda each: each.lanes.load)
