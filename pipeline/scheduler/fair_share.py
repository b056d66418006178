"""How rank 0 shares running places, the KV cache and the prefill budget between the jobs that it holds."""

import itertools
import math
from collections import Counter, deque
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import NamedTuple

from .sequence import Sequence

SHORT_TOKENS = 256  # a sequence this short costs the one that it preempts only a few blocks
MEDIUM_TOKENS = 2048  # such as a chat with a system prompt


@dataclass(eq=False)
class HeldJob:
    id: str
    number: int  # in the order of arrival
    interactive: bool
    bulk: bool
    first_prefill: int  # tokens of its first prompt that were not cached when it arrived
    waiting: deque[Sequence]  # the preempted first
    running: list[Sequence] = field(default_factory=list)  # oldest first
    prefilled: int = 0  # tokens so far

    @property
    def prefilling(self) -> Sequence | None:
        """A job reads one prompt at a time, so that each finds the blocks of the one before in the prefix cache."""
        return self.running[-1] if self.running and self.running[-1].needs_prefill else None

    @property
    def prefill_size(self) -> int:
        """It grows with every prompt, so that a job of many short prompts does not pass for a short job."""
        return max(self.first_prefill, self.prefilled + (self.prefilling.gap if self.prefilling else 0))


class Priority(NamedTuple):
    """A sequence's claim to a place and to blocks. The lowest is the strongest, and may preempt any higher one."""

    junior: bool  # all but the oldest job's first sequence, which nothing preempts, so that every job ends
    usage: float  # its job's running sequences ahead of it, over the job's guaranteed places
    background: bool
    long: bool
    very_long: bool  # among interactive jobs
    length: int  # that a short one may reach
    arrival: int
    ahead: int

    @property
    def guaranteed(self) -> bool:
        """Whether it runs even when every place is taken."""
        return not self.junior or self.usage < 1


class FairShare:
    def __init__(self, places: int) -> None:
        self.jobs: dict[str, HeldJob] = {}  # oldest first
        self._places = places
        self._arrivals = itertools.count()
        self._prefill_turn = 0

    def add(self, id: str, sequences: list[Sequence], interactive: bool, bulk: bool, first_prefill: int) -> None:
        self.jobs[id] = HeldJob(id, next(self._arrivals), interactive, bulk, first_prefill, deque(sequences))

    def running(self) -> Iterator[tuple[Priority, Sequence]]:
        ahead: Counter[str | None] = Counter()
        for job in self.jobs.values():
            group = None if job.bulk else job.id
            for sequence in job.running:
                yield self._priority(job, sequence, ahead[group]), sequence
                ahead[group] += 1

    def startable(self) -> list[tuple[Priority, Sequence]]:
        """Each job's next sequence, strongest first."""
        found, bulk_ahead = [], 0
        for job in self.jobs.values():
            bulk_ahead += len(job.running) * job.bulk
            # One that was preempted with a token on its way must have that token first.
            if job.waiting and not job.prefilling and not (sequence := job.waiting[0]).sampling:
                found.append((self._priority(job, sequence, bulk_ahead if job.bulk else len(job.running)), sequence))
        return sorted(found, key=lambda entry: entry[0])

    def next_to_prefill(self) -> Sequence | None:
        """Steps take turns between the shortest interactive job, the shortest of all, and the oldest."""
        jobs = [job for job in self.jobs.values() if job.prefilling]
        if not jobs:
            return None
        if self._prefill_turn == 2:
            return jobs[0].prefilling
        return min(jobs, key=lambda job: (self._prefill_turn == 0 and not job.interactive, job.prefill_size)).prefilling

    def end_prefill_turn(self) -> None:
        self._prefill_turn = (self._prefill_turn + 1) % 3

    def _priority(self, job: HeldJob, sequence: Sequence, ahead: int) -> Priority:
        """All batch work counts as one job. It has a quarter of the places, and then those that no other job wants."""
        guaranteed = max(1, self._places // 4 if job.bulk else self._places // 8 if job.interactive else 1)
        # Someone is waiting for an interactive job's first tokens, however many it may go on to.
        short = not job.bulk and (len(sequence.tokens) if job.interactive else sequence.most_rows) <= SHORT_TOKENS
        junior = ahead > 0 or job.id != next(iter(self.jobs))
        usage = math.inf if job.bulk and ahead >= guaranteed else ahead / guaranteed
        sizes = not short, job.interactive and len(sequence.tokens) > MEDIUM_TOKENS, sequence.most_rows * short
        return Priority(junior, usage, not job.interactive, *sizes, job.number, ahead)
