"""The scheduling policy: how owners, and then each one's jobs, share the batch, the KV cache and the prefill budget.

Bulk work yields to any owner's other work. Together it is guaranteed a quarter of the batch, which its owners share.
"""

import itertools
import math
from collections import Counter, defaultdict, deque
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from functools import cached_property
from operator import attrgetter, itemgetter
from typing import NamedTuple

from ...comm.messages import Lease
from .cache_manager import Limits
from .owners import BlockClaims, PrefillTurns, max_min_share
from .sequence import Sequence

_SHORT_TOKENS = 256  # a sequence this short takes only a few blocks from the one that it preempts
_MEDIUM_TOKENS = 2048  # such as a chat with a system prompt
_BULK_DIVISOR = 4  # bulk work is guaranteed one part in so many


@dataclass(eq=False)
class JobState:
    id: str
    owner: str
    arrival: int
    interactive: bool
    bulk: bool
    num_uncached: int  # tokens of its first prompt that missed the prefix cache when it arrived
    waiting: deque[Sequence]  # preempted sequences first
    running: list[Sequence] = field(default_factory=list)  # oldest first
    num_prefilled: int = 0  # tokens so far
    retry_pass: int = 0  # the pass of admission from which it may again try to take others' blocks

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
    optional: bool  # beyond its job's quota and, if there are several owners, beyond its owner's share
    yields: bool  # bulk work, to all other work. This and the next are set only if there are several owners
    excess: int  # how many of its owner's sequences, up to this one, are beyond that owner's share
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
        return not (self.preemptible and self.optional)


Ranked = tuple[Priority, Sequence]


class Standings:
    """The running sequences as every waiting job finds them, worked out once. It is good until one starts or ends."""

    def __init__(self, policy: "FairShare") -> None:
        self._policy = policy
        self._num_reserved: dict[BlockClaims, int] = {}

    @cached_property
    def ranked(self) -> list[Ranked]:
        """Most urgent first, by priorities that know nothing of owners."""
        return sorted(self._policy.running(), key=itemgetter(0))

    def shortfall(self, newcomer: Sequence, claims: BlockClaims) -> int:
        """How many more blocks would have to be free for it to start."""
        if claims not in self._num_reserved:
            running = (sequence for job in self._policy.jobs.values() for sequence in job.running)
            self._num_reserved[claims] = claims.num_reserved(running)
        return claims.num_missing(newcomer) + self._num_reserved[claims] - claims.pool.num_free


class FairShare:
    def __init__(self, limits: Limits) -> None:
        self.jobs: dict[str, JobState] = {}  # oldest first
        self.prefill_turn = 0  # counts the steps that have prefilled
        self._max_running = limits.max_num_sequences
        self._bulk_quota = max(1, limits.max_num_sequences // _BULK_DIVISOR)
        self._arrivals = itertools.count()
        self._num_passes = self._num_waiting = 0  # of admission, and the jobs that waited at the last
        self._num_jobs: Counter[str] = Counter()  # by owner
        self._turns = {bulk: PrefillTurns(limits.chunk_size) for bulk in (False, True)}

    def add(self, lease: Lease, sequences: list[Sequence]) -> None:
        arrival, num_uncached = next(self._arrivals), sequences[0].num_uncached()
        self.jobs[lease.job] = JobState(
            lease.job, lease.owner, arrival, lease.interactive, lease.bulk, num_uncached, deque(sequences)
        )
        self._num_jobs[lease.owner] += 1

    def remove(self, job: JobState) -> None:
        del self.jobs[job.id]
        if (count := self._num_jobs.pop(job.owner)) > 1:
            self._num_jobs[job.owner] = count - 1

    def next_waiting(self, standings: Standings) -> list[Ranked]:
        """Each job's next sequence to admit, most urgent first."""
        found, num_bulk = [], 0
        for job in self.jobs.values():
            num_bulk += len(job.running) * job.bulk
            # One that was preempted with a sample in flight must receive that token first.
            if job.waiting and not job.prefilling and not (sequence := job.waiting[0]).awaits_sample:
                found.append((self._priority(job, sequence, num_bulk if job.bulk else len(job.running)), sequence))
        self._num_passes, self._num_waiting = self._num_passes + 1, len(found)
        if found and self._has_several_owners:
            waiting = {sequence for _, sequence in found}
            found = [entry for entry in self._share_batch([*standings.ranked, *found]) if entry[1] in waiting]
        return sorted(found, key=itemgetter(0))

    def rank_for_batch(self, newcomer: Ranked, standings: Standings) -> tuple[Priority, list[Ranked]]:
        """A waiting sequence's priority for a place in the batch, and the running ones in order if it started."""
        if not self._has_several_owners:
            return newcomer[0], standings.ranked
        return _apart(newcomer[1], self._share_batch(self._running_with(newcomer, standings)))

    def rank_for_blocks(
        self, newcomer: Ranked, cache: BlockClaims, standings: Standings
    ) -> tuple[Priority, list[Ranked]]:
        """The same for a cache's blocks, of which an owner with few sequences may still hold more than its share."""
        if not self._has_several_owners:
            return newcomer[0], standings.ranked
        return _apart(newcomer[1], self._share_blocks(self._running_with(newcomer, standings), cache))

    def may_take_blocks(self, sequence: Sequence) -> bool:
        return self._num_passes >= self.jobs[sequence.job].retry_pass

    def note_no_blocks(self, sequence: Sequence) -> None:
        """Ranking owners reads every block table, so the jobs that wait for blocks take turns: about two in a pass."""
        if self._has_several_owners:
            self.jobs[sequence.job].retry_pass = self._num_passes + self._num_waiting // 2

    def next_to_preempt(self, cache: BlockClaims) -> Sequence:
        """When that cache has run out."""
        ranked = self._share_blocks(self.running(), cache) if self._has_several_owners else self.running()
        return max(ranked, key=itemgetter(0))[1]

    def order_decodes(self, ready: list[Sequence], decoding: list[Sequence]) -> list[Sequence]:
        """Longest waiting first. If the batch cannot hold all, first those of the owners with the fewest in flight."""
        ready = sorted(ready, key=attrgetter("last_step"))
        if len(decoding) <= self._max_running or not self._has_several_owners:
            return ready
        groups = {each: None if job.bulk else job.owner for job in self.jobs.values() for each in job.running}
        share = self._batch_share(Counter(map(groups.__getitem__, decoding)))
        num_ahead = Counter(groups[each] for each in {*decoding}.difference(ready) if each.awaits_sample)
        last_steps = {groups[each]: each.last_step for each in sorted(decoding, key=attrgetter("last_step"))}
        keys = {}
        for sequence in ready:
            num_ahead[group := groups[sequence]] += 1
            keys[sequence] = num_ahead[group] / (self._bulk_quota if group is None else share), last_steps[group]
        return sorted(ready, key=keys.__getitem__)

    def next_to_prefill(self) -> Sequence | None:
        jobs = [job for job in self.jobs.values() if job.running and job.running[-1].needs_prefill]
        if not jobs or not self._has_several_owners:
            return _in_rotation(jobs, self.prefill_turn) if jobs else None
        bulk = self.prefill_turn % _BULK_DIVISOR == _BULK_DIVISOR - 1
        by_owner = defaultdict[str, list[JobState]](list)
        for job in [job for job in jobs if job.bulk == bulk] or jobs:
            by_owner[job.owner].append(job)
        turns = self._turns[job.bulk]
        offers = {owner: _in_rotation(own, turns.num_turns(owner)) for owner, own in by_owner.items()}
        return offers[turns.choose({owner: sequence.num_uncomputed for owner, sequence in offers.items()})]

    def note_prefill(self, sequence: Sequence, num_tokens: int) -> None:
        job = self.jobs[sequence.job]
        job.num_prefilled += num_tokens
        if self._has_several_owners:
            waiting = {each.owner for each in self.jobs.values() if each.bulk == job.bulk and each.prefilling}
            self._turns[job.bulk].charge(job.owner, num_tokens, waiting | {job.owner})

    def running(self) -> Iterator[Ranked]:
        """With priorities that know nothing of owners."""
        num_ahead: Counter[str | None] = Counter()
        for job in self.jobs.values():
            group = None if job.bulk else job.id
            for sequence in job.running:
                yield self._priority(job, sequence, num_ahead[group]), sequence
                num_ahead[group] += 1

    @property
    def _has_several_owners(self) -> bool:
        return len(self._num_jobs) > 1

    def _running_with(self, newcomer: Ranked, standings: Standings) -> list[Ranked]:
        priority, sequence = newcomer
        return [*standings.ranked, (self._priority(self.jobs[sequence.job], sequence, priority.num_ahead), sequence)]

    def _priority(self, job: JobState, sequence: Sequence, num_ahead: int) -> Priority:
        """All bulk work counts as one job. It gets its quota, and then whatever no other job wants."""
        quota = self._bulk_quota if job.bulk else max(1, self._max_running // 8 if job.interactive else 1)
        length, max_length = len(sequence.tokens), sequence.max_num_computed
        # Someone is waiting for an interactive job's first tokens, however many it may go on to generate.
        short = not job.bulk and (length if job.interactive else max_length) <= _SHORT_TOKENS
        preemptible = num_ahead > 0 or job.id != next(iter(self.jobs))
        quota_used = math.inf if job.bulk and num_ahead >= quota else num_ahead / quota
        sizes = not short, job.interactive and length > _MEDIUM_TOKENS, max_length * short
        return Priority(
            preemptible, quota_used >= 1, False, 0, quota_used, not job.interactive, *sizes, job.arrival, num_ahead
        )

    def _share_batch(self, entries: Iterable[Ranked]) -> list[Ranked]:
        """Each owner's share goes to the sequences that are most urgent among its own."""
        demands: Counter[str | None] = Counter()
        for job in self.jobs.values():
            demands[None if job.bulk else job.owner] += len(job.running) + len(job.waiting)
        share = self._batch_share(demands)
        ranked: list[Ranked] = []
        bulk: list[tuple[int, Ranked]] = []
        for (_, is_bulk), own in self._by_owner(entries).items():
            if is_bulk:
                bulk += enumerate(own)
                continue
            for count, (priority, sequence) in enumerate(own, 1):
                excess = max(0, count - share)
                ranked.append((priority._replace(optional=priority.optional and excess > 0, excess=excess), sequence))
        for place, (index, (priority, sequence)) in enumerate(sorted(bulk, key=lambda each: (each[0], each[1][0]))):
            optional = place >= self._bulk_quota
            ranked.append((priority._replace(optional=optional, yields=optional, excess=index), sequence))
        return ranked

    def _batch_share(self, demands: Counter[str | None]) -> int:
        """`demands` counts sequences by owner, with all bulk work under None."""
        room = self._max_running - min(demands.pop(None, 0), self._bulk_quota)
        return max_min_share(room, demands.values())

    def _share_blocks(self, entries: Iterable[Ranked], cache: BlockClaims) -> list[Ranked]:
        """A sequence is within its owner's share or beyond it. By a finer measure, two would keep changing places."""
        totals = {
            group: (own, cache.running_totals(each for _, each in own))
            for group, own in self._by_owner(entries).items()
        }
        ranked: list[Ranked] = []
        for bulk in (False, True):
            groups = [group for (_, is_bulk), group in totals.items() if is_bulk == bulk]
            share = max_min_share(cache.pool.num_blocks, [num_blocks[-1] for _, num_blocks in groups])
            for own, num_blocks in groups:
                excesses = itertools.accumulate(int(total > share) for total in num_blocks)
                for (priority, sequence), excess in zip(own, excesses, strict=True):
                    ranked.append((priority._replace(optional=bulk, yields=bulk, excess=excess), sequence))
        return ranked

    def _by_owner(self, entries: Iterable[Ranked]) -> dict[tuple[str, bool], list[Ranked]]:
        """Each owner's bulk work and its other work, most urgent first."""
        groups = defaultdict[tuple[str, bool], list[Ranked]](list)
        for entry in sorted(entries, key=itemgetter(0)):
            job = self.jobs[entry[1].job]
            groups[job.owner, job.bulk].append(entry)
        return groups


def _in_rotation(jobs: list[JobState], turn: int) -> Sequence:
    """Turns at prefill rotate between the shortest interactive job, the shortest of all, and the oldest."""
    if turn % 3 < 2:
        return min(jobs, key=lambda job: (turn % 3 == 0 and not job.interactive, job.prefill_size)).running[-1]
    return jobs[0].running[-1]


def _apart(sequence: Sequence, ranked: list[Ranked]) -> tuple[Priority, list[Ranked]]:
    own = next(priority for priority, each in ranked if each is sequence)
    return own, sorted((entry for entry in ranked if entry[1] is not sequence), key=itemgetter(0))
