"""How a pipeline's room is shared between interactive jobs and batch work, so that neither starves."""

from collections.abc import Iterable

from .job import Job


class Lanes:
    """Counts in sequences. Rank 0 is given a few more than it runs, so that it never waits for the next."""

    def __init__(self, batch_size: int, held: Iterable[Job]) -> None:
        self._size = batch_size
        self._interactive = 0
        self._bulk = 0
        for job in held:
            self.add(job)

    def add(self, job: Job) -> None:
        # Jobs take turns on rank 0, so one with thousands of prompts must not keep the others out.
        weight = min(len(job.open), max(1, self._size // 2))
        if job.batch is None:
            self._interactive += weight
        else:
            self._bulk += weight

    @property
    def load(self) -> float:
        """1 for as many sequences as rank 0 runs at once."""
        return (self._interactive + self._bulk) / self._size

    def room(self, bulk: bool) -> int:
        quarter = max(1, self._size // 4)
        if not bulk:
            return self._size + quarter - self._interactive - min(self._bulk, self._size)
        # Batch work leaves an eighth of the running places free for newcomers, and is never left less than a quarter.
        return max(quarter, self._size - self._size // 8 - self._interactive) - self._bulk
