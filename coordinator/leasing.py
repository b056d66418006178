"""Which queued jobs a pipeline takes next."""

from collections.abc import Callable

from ..comm.messages import Capacity
from .errors import Problem
from .job import Job
from .lanes import Lanes
from .ledger import Ledger
from .model import Model
from .plan import too_long
from .store.jobs import End

_FURTHEST_LOOK = 1000  # into the queue


class Leasing:
    """One pipeline's look at the queue. `largest_cache` is among all the model's pipelines."""

    def __init__(self, ledger: Ledger, model: Model, capacity: Capacity, largest_cache: Callable[[], float]) -> None:
        self._ledger = ledger
        self._model = model
        self._capacity = capacity
        self._largest_cache = largest_cache

    def choose(self, epoch: int) -> list[Job]:
        """The oldest jobs that the epoch has room for. A suspect is tried before any other."""
        suspicion, held = self._ledger.suspicion, self._ledger.leased(epoch)
        suspects = suspicion.suspects.values()
        if any(job.epoch == epoch for job in suspects):
            return []
        waiting = [job for job in suspects if job.epoch is None and job.planned and job.model == self._model.name]
        if untried := self._runnable(waiting):
            return [] if held and suspicion.must_run_alone(untried[0]) else untried[:1]
        lanes, taken = Lanes(self._capacity.sequences, held.values()), []
        for bulk in (False, True):
            for job in self._oldest(bulk, lanes.room(bulk)):
                if lanes.room(bulk) > 0:
                    lanes.add(job)
                    taken.append(job)
        return taken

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
        return [job for job in self._weed(queued) if job.room_needed() <= self._capacity.cache_tokens]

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
