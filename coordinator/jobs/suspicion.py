"""Finds the job that breaks pipelines. Plain data, and not stored: a restart costs only a few more tries."""

from collections.abc import Sequence

from .job import Job

_SUSPECT, _ALONE, _GUILTY = 2, 3, 4  # strikes


class Suspicion:
    """A job gets a strike for each broken epoch in which it delivered nothing, and loses them all with one token."""

    def __init__(self) -> None:
        self.suspects: dict[str, Job] = {}  # each runs as its epoch's only suspect, until it delivers
        self._strikes: dict[str, int] = {}
        self._delivered: set[str] = set()  # in their current epoch

    def has_strikes(self, job: Job) -> bool:
        return job.id in self._strikes

    def must_run_alone(self, job: Job) -> bool:
        return self._strikes.get(job.id, 0) >= _ALONE

    def note_delivery(self, job: Job) -> None:
        self.forget(job)
        self._delivered.add(job.id)

    def forget(self, job: Job) -> None:
        self._delivered.discard(job.id)
        self._strikes.pop(job.id, None)
        self.suspects.pop(job.id, None)

    def culprit(self, held: Sequence[Job]) -> Job | None:
        """Among the jobs of an epoch that has just broken."""
        return held[0] if len(held) == 1 and self._strikes.get(held[0].id, 0) + 1 >= _GUILTY else None

    def note_return(self, job: Job, broken: bool) -> None:
        if job.id in self._delivered:
            self._delivered.remove(job.id)
        elif broken:
            self._strikes[job.id] = self._strikes.get(job.id, 0) + 1
            if self._strikes[job.id] >= _SUSPECT:
                self.suspects[job.id] = job
