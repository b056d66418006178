"""Which queued jobs are leased next."""

from collections.abc import Callable

from ..errors import Problem
from ..store.jobs import End
from ..text.model import Model
from ..text.plan import too_long
from .job import Job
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
        self._largest_cache = largest_cache

    def deal(self, others: Callable[[], list[Replica]]) -> dict[int, list[Job]]:
        """Shares out as many of the oldest jobs as it has room for. Returns them by the epoch that is to run them."""
        own, suspicion = self._own, self._ledger.suspicion
        suspects = [job for job in suspicion.suspects.values() if job.planned and job.model == self._model.name]
        if any(job.epoch == own.epoch for job in suspects):
            return {}
        if untried := self._runnable([job for job in suspects if job.epoch is None]):
            if self._ledger.leased(own.epoch) and suspicion.must_run_alone(untried[0]):
                return {}
            return {own.epoch: untried[:1]}
        replicas, dealt = [own], dict[int, list[Job]]()
        for bulk in (False, True):
            jobs = self._oldest(bulk, own.lanes.room(bulk))
            if jobs and len(replicas) == 1 and not suspects:  # the others may be keeping clear for a suspect
                replicas += others()
            for job in jobs:
                if replica := seat(job, replicas):
                    dealt.setdefault(replica.epoch, []).append(job)
        return dealt

    def _oldest(self, bulk: bool, count: int) -> list[Job]:
        """Looks past jobs that wait for a larger cache."""
        limit, found = count, list[Job]()
        while count > len(found):
            queued = self._ledger.queued(self._model.name, bulk, limit)
            found = self._runnable(queued)
            if len(queued) < limit or limit > _FURTHEST_LOOK:
                break
            limit *= 4
        return found

    def _runnable(self, queued: list[Job]) -> list[Job]:
        needs, cache = {job: job.room_needed() for job in self._weed(queued)}, self._capacity.cache_tokens
        self._ledger.passed_over |= {job.id: room for job, room in needs.items() if room > cache}
        return [job for job, room in needs.items() if room <= cache]

    def _weed(self, queued: list[Job]) -> list[Job]:
        """Takes out jobs that no pipeline can run as planned, and returns the rest."""
        ledger, model, cache = self._ledger, self._model, self._capacity.cache_tokens
        stale = [job for job in queued if job.plan.fingerprint != model.card.fingerprint]
        ledger.set_plans([(job, job.model, None) for job in stale if not job.log])
        changed = Problem(409, f"{model.name} was replaced while this job was under way. Submit it again.", "replaced")
        ledger.end([End(job, "failed", problem=changed) for job in stale if job.log])
        current = [job for job in queued if job not in stale]
        if long := [job for job in current if job.room_needed() > cache and not job.log]:  # one under way waits
            largest = self._largest_cache()
            ledger.end([_never_fits(job, int(largest)) for job in long if job.room_needed() > largest])
        return [job for job in current if not job.ended]


def _never_fits(job: Job, cache_tokens: int) -> End:
    message = too_long(job.plan, f"the pipeline's KV cache holds {cache_tokens} tokens (its workers' --cache-tokens)")
    return End(job, "failed", problem=Problem(400, message, "context_length_exceeded"))
