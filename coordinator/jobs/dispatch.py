"""Leases queued jobs to pipelines, in answer to the polls of their rank 0."""

import heapq
import math
from collections import Counter, deque
from collections.abc import Callable, Collection, Iterator
from dataclasses import dataclass, field
from functools import cache, partial
from itertools import accumulate

from ...comm.messages import Instruction
from ..cluster.catalog import Catalog
from ..cluster.membership import Membership
from ..errors import Problem
from ..protocol.job import ATTACHED_LANES, BACKGROUND_LANES, BATCH_LANE, WATCHED_LANES, Job, Lane
from ..protocol.job_spec import MAX_SENT_TOKENS, is_legacy_fingerprint, too_long
from ..protocol.model import RegisteredModel
from ..store.cluster import Pipeline
from ..store.jobs import End
from ..topics import Notify, epoch_topic
from .manager import JobManager
from .replicas import Replica, ReplicaSet, route
from .retirement import replaced, start_over

_LOST_CACHE_SECONDS = 600  # for which the KV cache of a pipeline that may come back still counts
_MAX_SCANNED_JOBS = 1000  # from the front of a lane
_MAX_RECHECKED_JOBS = 64  # in one scan, of those that were tokenized for a name's earlier weights


@dataclass
class Dispatcher:
    _members: Membership
    _catalog: Catalog
    _jobs: JobManager
    _replica_set: ReplicaSet
    _notify: Notify
    _clock: Callable[[], float]
    _owner_key: bytes = field(repr=False)  # stored, since pipelines and their caches outlive a coordinator
    _lost: dict[str, tuple[int, float]] = field(default_factory=dict)  # by model: tokens of cache, and their expiry

    def leases_for(self, pipeline: Pipeline, held: list[str], closing: bool) -> Instruction | None:
        """The difference between the jobs that rank 0 holds and those leased to it. A `closing` one gets no more."""
        capacity = self._members.capacity(pipeline)
        if capacity is None:
            return None
        model, rank0 = self._catalog.weights(pipeline.model), self._members.rank0(pipeline)
        assert model is not None
        own = self._replica_set.update(pipeline, rank0, capacity, self._jobs.leased(pipeline.epoch).values(), closing)
        if not closing:
            self._lease(model, own)
        leased = self._jobs.leased(pipeline.epoch)
        max_length = min(capacity.cache_tokens, model.metadata.context_limit)
        holding, has_strikes = set(held), self._jobs.poison.has_strikes
        new = [job for job in leased.values() if job.id not in holding]
        leases = [job.lease(max_length, has_strikes(job), self._owner_key) for job in new]
        dropped = list(holding - leased.keys())
        promoted = [id for id in self._jobs.take_promoted(pipeline.epoch) if id in holding]
        if not (leases or dropped or promoted):
            return None
        return Instruction(action="continue", leases=leases, dropped=dropped, promoted=promoted)

    def resume(self, pipeline: Pipeline, unfinished: Collection[str]) -> None:
        """Leases a pipeline that takes no new jobs those that its weights have begun."""
        if not unfinished or (capacity := self._members.capacity(pipeline)) is None:
            return
        jobs, leased = self._jobs.find_all(list(unfinished)), self._jobs.leased(pipeline.epoch)
        start_over(self._jobs, [job for job in jobs if job.min_cache_tokens() > capacity.cache_tokens])
        jobs = [job for job in jobs if job.log and not job.ended]
        if any(id in self._jobs.poison.suspects for id in [*unfinished, *leased]):
            jobs = [] if leased else jobs[:1]
        if jobs:
            self._jobs.lease(jobs, pipeline.epoch)

    def note_loss(self, pipeline: Pipeline) -> None:
        """The pipeline is ending, but may come back: after a fault, or in its model's next turn."""
        if (capacity := self._members.capacity(pipeline)) and capacity.cache_tokens >= self._lost_cache(pipeline.model):
            self._lost[pipeline.model] = capacity.cache_tokens, self._clock() + _LOST_CACHE_SECONDS

    def note_end(self, pipeline: Pipeline) -> None:
        self._replica_set.remove(pipeline)
        self._replica_set.offer(pipeline.model)

    def _lease(self, model: RegisteredModel, own: Replica) -> None:
        scan = _QueueScan(self._jobs, self._catalog, model, own, lambda: self._largest_cache(model.key))
        routed = scan.distribute(lambda: self._replica_set.candidates(model.key, own))
        for epoch, jobs in routed.items():
            self._jobs.lease(jobs, epoch)
            if epoch != own.epoch:
                self._notify(epoch_topic(epoch))
        if routed:
            self._replica_set.offer(model.key)

    def _lost_cache(self, model: str) -> int:
        tokens, until = self._lost.get(model, (0, 0.0))
        return tokens if self._clock() < until else 0

    def _largest_cache(self, model: str) -> float:
        """Infinite while a pipeline is forming or short of workers, so that no job is refused for its length."""
        capacities = [None if each.shrunk else self._members.capacity(each) for each in self._members.serving(model)]
        return max(self._lost_cache(model), *(each.cache_tokens if each else math.inf for each in capacities))


class _QueueScan:
    """One scan of a model's queue, for the replica that polled. `max_cache` is the largest of any of its pipelines."""

    def __init__(
        self, jobs: JobManager, catalog: Catalog, model: RegisteredModel, own: Replica, max_cache: Callable[[], float]
    ) -> None:
        self._jobs = jobs
        self._catalog = catalog
        self._model = model
        self._own = own
        self._capacity = own.capacity
        self._largest_cache = cache(max_cache)
        self._routed: set[str] = set()
        self._num_rechecked = 0
        self._num_routed: Counter[str] = Counter()  # by owner

    def distribute(self, others: Callable[[], list[Replica]]) -> dict[int, list[Job]]:
        """Routes as many jobs as the polling replica has capacity for. Returns them by their new epoch."""
        own, poison = self._own, self._jobs.poison
        suspects = [job for job in poison.suspects.values() if job.checked and job.model == self._model.name]
        if any(job.epoch == own.epoch for job in suspects):
            return {}
        if untried := self._runnable([job for job in suspects if job.epoch is None]):
            if self._jobs.leased(own.epoch) and poison.must_run_alone(untried[0]):
                return {}
            return {own.epoch: untried[:1]}
        # The others may be emptying to run a suspect alone.
        replicas, routed = cache(lambda: [own] if suspects else [own, *others()]), dict[int, list[Job]]()
        for lane in self._lanes():
            for job in self._in_turn(lane):
                if replica := route(job, lane, replicas()):
                    routed.setdefault(replica.epoch, []).append(job)
                    self._routed.add(job.id)
                    self._num_routed[job.owner] += 1
        return routed

    def _lanes(self) -> Iterator[Lane]:
        yield None
        if self._own.lanes.num_free(None) <= 0:  # otherwise no job is waiting for capacity
            yield from (*ATTACHED_LANES, *WATCHED_LANES, *BACKGROUND_LANES)
        yield BATCH_LANE

    def _in_turn(self, lane: Lane) -> Iterator[Job]:
        """Each is the oldest job of the owner that holds the least. Among equals, the one served longest ago."""
        lanes = self._own.lanes
        owners = sorted(self._jobs.queue.owners(self._model.name, lane), key=partial(lanes.num_held, lane))
        turns = [(lanes.num_held(lane, owner), place, owner) for place, owner in enumerate(owners)]  # a heap
        loaded, exhausted = dict[str, deque[Job]](), set[str]()
        num_left, num_tokens = lanes.num_free(lane, owners[0]) if owners else 0, 0
        while turns and num_left > 0:
            held, place, owner = heapq.heappop(turns)
            if not loaded.get(owner):
                count = min(num_left, lanes.num_free(lane, owner))
                if count <= 0 or num_tokens >= MAX_SENT_TOKENS:  # the next poll loads more
                    return
                count = math.ceil(count / (len(turns) + 1))
                loaded[owner] = deque(self._oldest(lane, owner, count, MAX_SENT_TOKENS - num_tokens))
                num_tokens += sum(job.spec.num_prompt_tokens for job in loaded[owner])
                if len(loaded[owner]) < count:
                    exhausted.add(owner)
            if loaded[owner]:
                yield (job := loaded[owner].popleft())
                num_left -= 1
                if loaded[owner] or (job.id in self._routed and owner not in exhausted):
                    heapq.heappush(turns, (held + lanes.weight(job), place, owner))

    def _oldest(self, lane: Lane, owner: str, count: int, max_tokens: int) -> list[Job]:
        """Skips jobs that wait for a larger KV cache, and loads none once it has loaded `max_tokens`."""
        limit, found = count + self._num_routed[owner], list[Job]()
        while count > len(found):
            queued = self._jobs.queue.oldest(self._model.name, lane, owner, limit)
            wanted = [id for id in queued if id not in self._routed and not self._waits_for_cache(id)]
            before = accumulate((queued[id] for id in wanted), initial=0)
            ids = [id for id, tokens in zip(wanted, before, strict=False) if tokens < max_tokens]
            found = self._runnable(self._jobs.find_all(ids))
            if len(queued) < limit or limit > _MAX_SCANNED_JOBS or len(ids) < len(wanted):
                break
            if self._num_rechecked >= _MAX_RECHECKED_JOBS:  # their new specs will wake the poll
                break
            limit *= 4
        return found

    def _waits_for_cache(self, id: str) -> bool:
        needed = self._jobs.too_long_for_cache.get(id, 0)
        return needed > self._capacity.cache_tokens and needed <= self._largest_cache()

    def _runnable(self, queued: list[Job]) -> list[Job]:
        cache = self._capacity.cache_tokens
        needs = {job: job.min_cache_tokens() for job in self._drop_unrunnable(queued)}
        self._jobs.too_long_for_cache |= {job.id: needed for job, needed in needs.items() if needed > cache}
        return [job for job, needed in needs.items() if needed <= cache]

    def _drop_unrunnable(self, queued: list[Job]) -> list[Job]:
        """Fails the jobs that no pipeline can run, or sends them back to be checked again. Returns the rest."""
        jobs, model, cache = self._jobs, self._model, self._capacity.cache_tokens
        stale = [job for job in queued if job.spec.fingerprint != model.metadata.fingerprint]
        # An upgrade gives every model another fingerprint, and must fail no job.
        recheck = [job for job in stale if not job.log or is_legacy_fingerprint(job.spec.fingerprint)]
        jobs.set_specs([(job, job.model, None) for job in recheck])
        self._num_rechecked += len(recheck)
        orphans = [job for job in stale if job.log and not self._catalog.outgoing(job.model, job.spec.fingerprint)]
        jobs.end([End(job, "failed", problem=replaced(job)) for job in orphans])
        current = [job for job in queued if job not in stale]
        if long := [job for job in current if job.min_cache_tokens() > cache and not job.log]:  # a started job waits
            largest = self._largest_cache()
            jobs.end([_never_fits(job, int(largest)) for job in long if job.min_cache_tokens() > largest])
        return [job for job in current if not job.ended]


def _never_fits(job: Job, cache_tokens: int) -> End:
    message = too_long(job.spec, f"the pipeline's KV cache holds {cache_tokens} tokens (its workers' --cache-tokens)")
    return End(job, "failed", problem=Problem(400, message, "context_length_exceeded"))
