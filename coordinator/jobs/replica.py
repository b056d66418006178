"""A pipeline as a place for jobs."""

from collections.abc import Sequence
from dataclasses import dataclass

from ...comm.messages import Capacity
from ..cluster.worker import Worker
from .affinity import Affinity, prefixes
from .job import Job
from .lanes import Lane, Lanes

_FULL_TOKENS = 4096  # a cached prefix of this length outweighs the difference between an idle replica and a full one


@dataclass(eq=False)
class Replica:
    epoch: int
    lead: Worker  # its rank 0
    capacity: Capacity
    lanes: Lanes
    affinity: Affinity
    closing: bool

    @property
    def is_open(self) -> bool:
        return not (self.closing or self.lead.hung_up)

    def can_take(self, job: Job, lane: Lane) -> bool:
        return self.lanes.room(lane) > 0 and job.room_needed() <= self.capacity.cache_tokens


def seat(job: Job, lane: Lane, replicas: Sequence[Replica]) -> Replica | None:
    """Gives a job to the replica with the most free room, unless another has enough of its prompt cached."""
    prompt = prefixes(job.plan.prompts[0].ids)

    def price(replica: Replica) -> float:
        return _FULL_TOKENS * replica.lanes.load - replica.affinity.cached_tokens(prompt)

    if best := min((each for each in replicas if each.can_take(job, lane)), key=price, default=None):
        best.lanes.add(job)
        best.affinity.remember(prompt)
    return best
