"""How a pipeline's room is shared between the jobs in a model's queue, so that none waits behind a crowd or starves.

Most of the room goes to the oldest jobs, and some to batch work. Besides, each lane of the queue has a little room of
its own. A lane holds jobs of one size class and one kind: OpenAI calls, jobs that someone watches, or other jobs.
"""

from collections import defaultdict
from collections.abc import Iterable

from ...comm.messages import Capacity
from ..protocol.plan import MAX_SENT_TOKENS, Plan
from .job import Job

Lane = int | None  # stored with each job. None is every lane but that of batch work.

BATCH_LANE = 0
_SIZE_CLASSES = 8  # each four times the one before
BACKGROUND_LANES, WATCHED_LANES, ATTACHED_LANES = (range(first, first + _SIZE_CLASSES) for first in (10, 20, 30))

_PROMPT_TOKENS_PER_NEW = 16  # that take about as long
_LIKELY_TOKENS = 256  # of a reply whose length is open


def lane_of(job: Job, plan: Plan | None) -> int:
    if job.batch is not None or plan is None:
        return BATCH_LANE  # a job without a plan is in no queue yet
    # A running job stays in its lane, or watching one after another would get them all leased.
    lanes = ATTACHED_LANES if job.attached else WATCHED_LANES if job.watched and not job.promoted else BACKGROUND_LANES
    # A caller waits for the first token, and clients send a large `max_tokens` as a matter of course.
    new = plan.max_tokens if lanes is BACKGROUND_LANES and not plan.up_to else min(plan.max_tokens, _LIKELY_TOKENS)
    # A few jobs of several sequences fill a lane. Counted double, they are a class above one sequence of their length.
    sequences = plan.sequences * min(2, plan.sequences)
    size = plan.prompt_tokens * plan.choices // _PROMPT_TOKENS_PER_NEW + sequences * max(1, new)
    return lanes[min((size.bit_length() - 1) // 2, _SIZE_CLASSES - 1)]


class Lanes:
    """Counts in sequences. Rank 0 is given a few more than it runs, so that it never waits for the next."""

    def __init__(self, capacity: Capacity, held: Iterable[Job]) -> None:
        self._size = capacity.sequences
        # Prompts that the cache cannot take soon would only fill memory, here and on rank 0.
        self._most_tokens = max(MAX_SENT_TOKENS, 2 * capacity.cache_tokens)
        self._held = defaultdict[Lane, int](int)
        for job in held:
            self.add(job)

    def add(self, job: Job) -> None:
        plan = job.plan
        # Jobs take turns on rank 0, so one with thousands of prompts must not keep the others out.
        weight = min(len(job.open), max(1, self._size // 2))
        weight = max(weight, self._size * plan.prompt_tokens * plan.choices // self._most_tokens)
        self._held[lane_of(job, plan)] += weight
        if job.batch is None:
            self._held[None] += weight

    @property
    def load(self) -> float:
        """1 for as many sequences as rank 0 runs at once."""
        return (self._held[None] + self._held[BATCH_LANE]) / self._size

    def room(self, lane: Lane) -> int:
        size, held, quarter = self._size, self._held, max(1, self._size // 4)
        if lane is None:
            return size + quarter - held[None] - min(held[BATCH_LANE], size)
        if lane == BATCH_LANE:  # it leaves an eighth of the places for newcomers, and never has less than a quarter
            return max(quarter, size - size // 8 - held[None]) - held[lane]
        return (1 if lane in BACKGROUND_LANES else quarter) - held[lane]
