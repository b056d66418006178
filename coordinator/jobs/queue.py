"""The queue, as dispatch reads it: which owners wait in each lane, in turn, and each one's oldest jobs."""

from collections.abc import Iterable

from ..protocol.job import BATCH_LANE, Job, Lane
from ..store.queue import QueueStore


class JobQueue:
    """The jobs stay in the store. It remembers only who may have some, so that an empty lane costs no query."""

    def __init__(self, store: QueueStore) -> None:
        self._store = store
        self._owners: dict[tuple[str | None, Lane], dict[str, None]] = {}  # by model and lane, once asked for

    def owners(self, model: str, lane: Lane) -> list[str]:
        """All that have a job in the lane, and some that just had. The one that was served last comes last."""
        if (model, lane) not in self._owners:
            self._owners[model, lane] = dict.fromkeys(self._store.owners(model, lane))
        return list(self._owners[model, lane])

    def oldest(self, model: str, lane: Lane, owner: str, limit: int) -> dict[str, int]:
        """The ids of an owner's oldest jobs in a lane, each with its number of prompt tokens."""
        found = self._store.oldest(model, lane, owner, limit)
        if not found:
            self._owners.get((model, lane), {}).pop(owner, None)
        return found

    def has_jobs(self, model: str) -> bool:
        lanes = None, BATCH_LANE
        return any(self.oldest(model, lane, owner, 1) for lane in lanes for owner in self.owners(model, lane))

    def note_queued(self, job: Job) -> None:
        for owners in self._lanes_of(job):
            owners[job.owner] = None

    def note_leased(self, job: Job) -> None:
        for owners in self._lanes_of(job):
            if job.owner in owners:
                owners[job.owner] = owners.pop(job.owner)

    def _lanes_of(self, job: Job) -> Iterable[dict[str, None]]:
        lanes = [BATCH_LANE] if job.batch is not None else [None, job.lane]
        return (self._owners[job.model, lane] for lane in lanes if (job.model, lane) in self._owners)
