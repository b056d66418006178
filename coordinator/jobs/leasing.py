"""Which queued jobs are leased next."""

from collections.abc import Callable, Iterator
from functools import cache
from itertools import accumulate

from ..errors import Problem
from ..protocol.model import Model
from ..protocol.plan import MAX_SENT_TOKENS, is_sampled, too_long
from ..store.jobs import End
from .job import Job
from .lanes import ATTACHED_LANES, BACKGROUND_LANES, BATCH_LANE, WATCHED_LANES, Lane
from .ledger import Ledger
from .replica import Replica, seat

_FURTHEST_LOOK = 1000  # into the queue


class Leasing:
    """One look at a model's queue, for the replica that polled. `largest_cache` is among all the model's pipelines."""

    def __init__(self, ledger: Ledger, model: Model, own: Replica, largest_cache: Callable[[], float]) -> None:
        self._ledger = ledger
        self._model = model
        self._own = own
        self._capacity = own.capacity
        self._largest_cache = cache(largest_cache)
        self._dealt: set[str] = set()

    def deal(self, others: Callable[[], list[Replica]]) -> dict[int, list[Job]]:
        """Shares out as many jobs as it has room for. Returns them by the epoch that is to run them."""
        own, suspicion = self._own, self._ledger.suspicion
        suspects = [job for job in suspicion.suspects.values() if job.planned and job.model == self._model.name]
        if any(job.epoch == own.epoch for job in suspects):
            return {}
        if untried := self._runnable([job for job in suspects if job.epoch is None]):
            if self._ledger.leased(own.epoch) and suspicion.must_run_alone(untried[0]):
                return {}
            return {own.epoch: untried[:1]}
        replicas, dealt = [own], dict[int, list[Job]]()
        for lane in self._lanes():
            jobs = self._oldest(lane, own.lanes.room(lane))
            if jobs and len(replicas) == 1 and not suspects:  # the others may be keeping clear for a suspect
                replicas += others()
            for job in jobs:
                if replica := seat(job, lane, replicas):
                    dealt.setdefault(replica.epoch, []).append(job)
                    self._dealt.add(job.id)
        return dealt

    def _lanes(self) -> Iterator[Lane]:
        yield None
        if self._own.lanes.room(None) <= 0:  # or else no job is waiting for room
            yield from (*ATTACHED_LANES, *WATCHED_LANES, *BACKGROUND_LANES)
        yield BATCH_LANE

    def _oldest(self, lane: Lane, count: int) -> list[Job]:
        """Looks past jobs that wait for a larger cache. It reads only so many tokens; the next poll reads more."""
        limit, found = count + len(self._dealt), list[Job]()
        while count > len(found):
            queued = self._ledger.queued(self._model.name, lane, limit)
            wanted = [id for id in queued if id not in self._dealt and not self._waits_for_cache(id)]
            before = accumulate((queued[id] for id in wanted), initial=0)
            ids = [id for id, tokens in zip(wanted, before, strict=False) if tokens < MAX_SENT_TOKENS]
            found = self._runnable(self._ledger.find_all(ids))
            if len(queued) < limit or limit > _FURTHEST_LOOK or len(ids) < len(wanted):
                break
            limit *= 4
        return found

    def _waits_for_cache(self, id: str) -> bool:
        room = self._ledger.passed_over.get(id, 0)
        return room > self._capacity.cache_tokens and room <= self._largest_cache()

    def _runnable(self, queued: list[Job]) -> list[Job]:
        needs, cache = {job: job.room_needed() for job in self._weed(queued)}, self._capacity.cache_tokens
        self._ledger.passed_over |= {job.id: room for job, room in needs.items() if room > cache}
        return [job for job, room in needs.items() if room <= cache]

    def _weed(self, queued: list[Job]) -> list[Job]:
        """Takes out jobs that no pipeline can run as planned, and returns the rest."""
        ledger, model, cache = self._ledger, self._model, self._capacity.cache_tokens
        stale = [job for job in queued if job.plan.fingerprint != model.metadata.fingerprint]
        # An upgrade gives every model another fingerprint, and must fail no job.
        anew = [job for job in stale if not job.log or is_sampled(job.plan.fingerprint)]
        ledger.set_plans([(job, job.model, None) for job in anew])
        changed = Problem(409, f"{model.name} was replaced while this job was under way. Submit it again.", "replaced")
        ledger.end([End(job, "failed", problem=changed) for job in stale if job not in anew])
        current = [job for job in queued if job not in stale]
        if long := [job for job in current if job.room_needed() > cache and not job.log]:  # one under way waits
            largest = self._largest_cache()
            ledger.end([_never_fits(job, int(largest)) for job in long if job.room_needed() > largest])
        return [job for job in current if not job.ended]


def _never_fits(job: Job, cache_tokens: int) -> End:
    message = too_long(job.plan, f"the pipeline's KV cache holds {cache_tokens} tokens (its workers' --cache-tokens)")
    return End(job, "failed", problem=Problem(400, message, "context_length_exceeded"))
