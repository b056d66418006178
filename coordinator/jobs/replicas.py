"""Load balancing between a model's replicas: each one's free capacity by lane, and its likely prefix cache hits.

No store, no sockets, no clock.
"""

import heapq
from collections import Counter, OrderedDict, defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from itertools import takewhile
from typing import TypeGuard

from ...comm.messages import Capacity
from ..access import OPERATORS
from ..cluster.membership import Worker
from ..protocol.job import BACKGROUND_LANES, BATCH_LANE, Job, Lane
from ..protocol.job_spec import MAX_SENT_TOKENS
from ..store.cluster import Pipeline
from ..topics import Notify, epoch_topic

_PREFIX_BLOCK = 32  # tokens

_FULL_TOKENS = 4096  # a cached prefix of this length outweighs the difference between an idle replica and a full one

_MAX_CANDIDATES = 16  # replicas between which one poll routes jobs

_MAX_OVERBOOKING = 4  # times a pipeline's limit of prompt tokens, beyond which no owner gets leases for its share


class LaneQuotas:
    """Shares a pipeline's batch size between the queue's lanes, so that no job waits behind a crowd or starves.

    Most of it goes to the oldest jobs and some to batch work, and each lane has a small quota of its own. It counts
    sequences. Rank 0 is leased a few more than it runs, so that it never waits for the next.

    An owner counts each other's leases only up to the number that it would have itself. So it gets an equal share
    without waiting for any job to end, and rank 0 preempts for it. A quota still bounds the number of owners.
    """

    def __init__(self, capacity: Capacity, held: Iterable[Job]) -> None:
        self._batch_size = capacity.sequences
        # Prompts that the cache cannot take soon would only fill memory, here and on rank 0.
        self._max_tokens = max(MAX_SENT_TOKENS, 2 * capacity.cache_tokens)
        self._num_tokens = 0
        self._held = defaultdict[Lane, Counter[str]](Counter)  # by owner
        for job in held:
            self.add(job)

    def add(self, job: Job) -> None:
        self._num_tokens += job.spec.num_prompt_tokens * job.spec.num_choices
        self._held[job.lane][job.owner] += (weight := self.weight(job))
        if job.batch is None:
            self._held[None][job.owner] += weight

    def weight(self, job: Job) -> int:
        # Jobs take turns on rank 0, so one with thousands of prompts must not keep the others out.
        weight = min(len(job.open), max(1, self._batch_size // 2))
        return max(weight, self._batch_size * job.spec.num_prompt_tokens * job.spec.num_choices // self._max_tokens)

    @property
    def load(self) -> float:
        """1.0 when it holds a full batch."""
        return (self._held[None].total() + self._held[BATCH_LANE].total()) / self._batch_size

    def num_held(self, lane: Lane, owner: str) -> int:
        return self._held[lane].get(owner, 0)

    def num_free(self, lane: Lane, owner: str | None = None) -> int:
        """With no `owner`, every lease counts."""
        size, quarter, held = self._batch_size, max(1, self._batch_size // 4), self._counted(lane, owner)
        if lane is None:
            num_bulk = self._held[BATCH_LANE].total()
            if self._may_overbook(owner):  # others' batch work yields all but its quarter
                num_bulk = min(num_bulk, self.num_held(BATCH_LANE, owner) + quarter)
            return size + quarter - held - min(num_bulk, size)
        if lane == BATCH_LANE:  # it leaves an eighth of the batch for new jobs, and always has a quarter
            return max(quarter, size - size // 8 - self._held[None].total()) - held
        return (1 if lane in BACKGROUND_LANES else quarter) - held

    def _may_overbook(self, owner: str | None) -> TypeGuard[str]:
        return owner is not None and self._num_tokens <= _MAX_OVERBOOKING * self._max_tokens

    def _counted(self, lane: Lane, owner: str | None) -> int:
        if not self._may_overbook(owner):
            return self._held[lane].total()
        most = self.num_held(lane, owner) + 1
        return sum(min(held, most) for held in self._held[lane].values())


def prefix_hashes(ids: Sequence[int], owner: str = OPERATORS) -> list[int]:
    """A hash of the owner and the prompt up to the end of each whole block. A collision costs only a cache miss."""
    found = [hash(owner)]
    for end in range(_PREFIX_BLOCK, len(ids) + 1, _PREFIX_BLOCK):
        found.append(hash((found[-1], *ids[end - _PREFIX_BLOCK : end])))
    return found[1:]


class PrefixAffinity:
    """An estimate of what a pipeline has in its prefix cache, from the prompts that were routed to it."""

    def __init__(self, cache_tokens: int) -> None:
        self._max_blocks = cache_tokens // _PREFIX_BLOCK
        self._known: OrderedDict[int, None] = OrderedDict()  # least recently used first

    def cached_tokens(self, prompt: Sequence[int]) -> int:
        """`prompt` is a result of `prefix_hashes`."""
        return _PREFIX_BLOCK * len(list(takewhile(self._known.__contains__, prompt)))

    def remember(self, prompt: Sequence[int]) -> None:
        for prefix in reversed(prompt):  # so that a prompt is evicted from its end
            self._known[prefix] = None
            self._known.move_to_end(prefix)
        while len(self._known) > self._max_blocks:
            self._known.popitem(last=False)


@dataclass(eq=False)
class Replica:
    epoch: int
    rank0: Worker
    capacity: Capacity
    lanes: LaneQuotas
    affinity: PrefixAffinity
    closing: bool

    @property
    def is_open(self) -> bool:
        return not (self.closing or self.rank0.disconnected)

    def can_take(self, job: Job, lane: Lane) -> bool:
        return self.lanes.num_free(lane, job.owner) > 0 and job.min_cache_tokens() <= self.capacity.cache_tokens


def route(job: Job, lane: Lane, replicas: Sequence[Replica]) -> Replica | None:
    """Gives a job to the least loaded replica, unless another has enough of its prompt cached."""
    prompt = prefix_hashes(job.spec.prompts[0].ids, job.owner)

    def cost(replica: Replica) -> float:
        return _FULL_TOKENS * replica.lanes.load - replica.affinity.cached_tokens(prompt)

    if best := min((each for each in replicas if each.can_take(job, lane)), key=cost, default=None):
        best.lanes.add(job)
        best.affinity.remember(prompt)
    return best


class ReplicaSet:
    """Each model's ready pipelines as of their last polls. Never stale for long: freeing capacity wakes the poll."""

    def __init__(self, notify: Notify) -> None:
        self._notify = notify
        self._replicas: dict[str | None, dict[int, Replica]] = defaultdict(dict)  # by model and epoch

    def update(
        self, pipeline: Pipeline, rank0: Worker, capacity: Capacity, held: Iterable[Job], closing: bool
    ) -> Replica:
        replicas, epoch = self._replicas[pipeline.model], pipeline.epoch
        affinity = replicas[epoch].affinity if epoch in replicas else PrefixAffinity(capacity.cache_tokens)
        replicas[epoch] = Replica(epoch, rank0, capacity, LaneQuotas(capacity, held), affinity, closing)
        return replicas[epoch]

    def remove(self, pipeline: Pipeline) -> None:
        self._replicas[pipeline.model].pop(pipeline.epoch, None)

    def offer(self, model: str | None) -> None:
        """Wakes the least loaded replica, since the model's queue may have a job. A poll that leases calls it again."""
        if replicas := self._replicas[model].values():
            self._notify(epoch_topic(min(replicas, key=lambda each: (not each.is_open, each.lanes.load)).epoch))

    def candidates(self, model: str, own: Replica) -> list[Replica]:
        others = (each for each in self._replicas[model].values() if each.is_open and each is not own)
        return heapq.nsmallest(_MAX_CANDIDATES - 1, others, key=lambda each: each.lanes.load)
