"""Ends the queued jobs whose model has been removed or has failed, and settles those whose weights are gone."""

from collections.abc import Iterable

from ..cluster.catalog import Catalog
from ..errors import Problem
from ..protocol.job import Job
from ..store.jobs import End
from .manager import JobManager

_ENDED_AT_ONCE = 128


class Retirement:
    def __init__(self, jobs: JobManager, catalog: Catalog) -> None:
        self._jobs = jobs
        self._catalog = catalog

    def note_loss(self, names: Iterable[str]) -> None:
        """These names have lost weights, or have failed."""
        for name in names:
            self._jobs.unswept |= {name, None}
            if self._catalog.refusal(name) is None:
                begun = self._jobs.interrupted(name)
                orphans = [id for id, fingerprint in begun.items() if not self._catalog.find(name, fingerprint)]
                start_over(self._jobs, self._jobs.find_all(orphans))

    def note_removal(self, name: str, was_default: bool) -> None:
        """Jobs that name no model, and were waiting for this one, are its own."""
        while was_default and (nameless := self._jobs.waiting(None, False, (), _ENDED_AT_ONCE)):
            self._jobs.set_specs([(job, name, None) for job in nameless])
        self._jobs.unswept.add(name)

    def sweep(self) -> bool:
        """Ends a slice of the jobs that wait in vain. Returns whether there may be more."""
        jobs = self._jobs
        for name in list(jobs.unswept):
            if failure := self._catalog.refusal(name):
                # A job that has begun is finished, for as long as its weights are there.
                begun = [id for id, made in jobs.interrupted(name).items() if self._catalog.outgoing(name, made)]
                if found := jobs.waiting(name, failure.calls_only, begun, _ENDED_AT_ONCE):
                    jobs.end([End(job, "failed", problem=failure.problem) for job in found])
                    return True
            jobs.unswept.remove(name)
        return False


def start_over(jobs: JobManager, interrupted: list[Job]) -> None:
    """For queued jobs whose weights cannot finish them. Only a call's stream cannot take its tokens back."""
    streams = [job for job in interrupted if job.attached and job.spec.sampling.stream]
    jobs.set_specs([(job, job.model, None) for job in interrupted if job not in streams])
    jobs.end([End(job, "failed", problem=replaced(job)) for job in streams])


def replaced(job: Job) -> Problem:
    return Problem(409, f"{job.model} was replaced while this job was under way. Submit it again.", "replaced")
