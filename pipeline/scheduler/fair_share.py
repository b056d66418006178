"""The scheduling policy: how jobs share the batch, the KV cache and the prefill budget."""

import itertools
import math
from collections import Counter, deque
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import NamedTuple

from .sequence import Sequence

_SHORT_TOKENS = 256  # a sequence this short takes only a few blocks from the one that it preempts
_MEDIUM_TOKENS = 2048  # such as a chat with a system prompt


@dataclass(eq=False)
class JobState:
    id: str
    arrival: int
    interactive: bool
    bulk: bool
    num_uncached: int  # tokens of its first prompt that missed the prefix cache when it arrived
    waiting: deque[Sequence]  # preempted sequences first
    running: list[Sequence] = field(default_factory=list)  # oldest first
    num_prefilled: int = 0  # tokens so far

    @property
    def prefilling(self) -> Sequence | None:
        """A job prefills one prompt at a time, so that each finds the previous one's blocks in the prefix cache."""
        return self.running[-1] if self.running and self.running[-1].needs_prefill else None

    @property
    def prefill_size(self) -> int:
        """Grows with every prompt, so that a job of many short prompts does not count as a short job."""
        return max(self.num_uncached, self.num_prefilled + (self.prefilling.num_uncomputed if self.prefilling else 0))


class Priority(NamedTuple):
    """A sequence's sort key for admission and preemption. One that sorts earlier may preempt any that sorts later."""

    preemptible: bool  # all but the oldest job's first sequence, so that every job ends
    quota_used: float  # `num_ahead` over the number of sequences that its job is guaranteed
    background: bool
    long: bool
    very_long: bool  # among interactive jobs
    max_length: int  # among short sequences
    arrival: int
    num_ahead: int  # its job's running sequences that started before it

    @property
    def guaranteed(self) -> bool:
        """Whether it runs even when the batch is full."""
        return not self.preemptible or self.quota_used < 1


class FairShare:
    def __init__(self, max_num_sequences: int) -> None:
        self.jobs: dict[str, JobState] = {}  # oldest first
        self.prefill_turn = 0  # counts the steps that have prefilled
        self._max_running = max_num_sequences
        self._arrivals = itertools.count()

    def add(self, id: str, sequences: list[Sequence], interactive: bool, bulk: bool, num_uncached: int) -> None:
        self.jobs[id] = JobState(id, next(self._arrivals), interactive, bulk, num_uncached, deque(sequences))

    def running(self) -> Iterator[tuple[Priority, Sequence]]:
        num_ahead: Counter[str | None] = Counter()
        for job in self.jobs.values():
            group = None if job.bulk else job.id
            for sequence in job.running:
                yield self._priority(job, sequence, num_ahead[group]), sequence
                num_ahead[group] += 1

    def next_waiting(self) -> list[tuple[Priority, Sequence]]:
        """Each job's next sequence to admit, most urgent first."""
        found, num_bulk = [], 0
        for job in self.jobs.values():
            num_bulk += len(job.running) * job.bulk
            # One that was preempted with a sample in flight must receive that token first.
            if job.waiting and not job.prefilling and not (sequence := job.waiting[0]).awaits_sample:
                found.append((self._priority(job, sequence, num_bulk if job.bulk else len(job.running)), sequence))
        return sorted(found, key=lambda entry: entry[0])

    def next_to_prefill(self) -> Sequence | None:
        """Steps rotate between the shortest interactive job, the shortest of all, and the oldest."""
        jobs, turn = [job for job in self.jobs.values() if job.prefilling], self.prefill_turn % 3
        if turn < 2:
            jobs.sort(key=lambda job: (turn == 0 and not job.interactive, job.prefill_size))
        return jobs[0].prefilling if jobs else None

    def _priority(self, job: JobState, sequence: Sequence, num_ahead: int) -> Priority:
        """All bulk work counts as one job. It gets a quarter of the batch, and then whatever no other job wants."""
        quota = max(1, self._max_running // 4 if job.bulk else self._max_running // 8 if job.interactive else 1)
        length, max_length = len(sequence.tokens), sequence.max_num_computed
        # Someone is waiting for an interactive job's first tokens, however many it may go on to generate.
        short = not job.bulk and (length if job.interactive else max_length) <= _SHORT_TOKENS
        preemptible = num_ahead > 0 or job.id != next(iter(self.jobs))
        quota_used = math.inf if job.bulk and num_ahead >= quota else num_ahead / quota
        sizes = not short, job.interactive and length > _MEDIUM_TOKENS, max_length * short
        return Priority(preemptible, quota_used, not job.interactive, *sizes, job.arrival, num_ahead)
