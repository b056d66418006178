"""Bounds the memory of calls that wait for their reply. Their jobs stay in memory, where a queued job's is on disk."""

import sys
from weakref import WeakKeyDictionary

from ..errors import ApiError, Problem
from ..jobs.job import Job
from ..text.plan import Plan

MAX_HELD_BYTES = 48 << 20
_LIGHT_BYTES = 64 << 10  # about what a connection itself takes, so such a call is never refused


class Callers:
    def __init__(self) -> None:
        self._held = WeakKeyDictionary[Job, int]()

    def admit(self, job: Job, plan: Plan) -> None:
        """A call needs twice its size free, so that large calls leave room for smaller ones."""
        if (size := _bytes_of(plan)) <= _LIGHT_BYTES:
            return
        held = sum(size for other, size in self._held.items() if not other.ended)
        if held and held + 2 * size > MAX_HELD_BYTES:
            message = "Too many large calls are waiting for their replies. Try again later, or send this one to /jobs."
            raise ApiError(Problem(429, message, "too_many_large_calls"))
        self._held[job] = size


def _bytes_of(plan: Plan) -> int:
    sampling = plan.sampling
    texts = sum(sys.getsizeof(prompt.text) for prompt in plan.prompts) + sys.getsizeof(sampling.json_schema)
    settings = len(sampling.logit_bias) + len(sampling.stop) + len(sampling.stop_ids)
    return 8 * plan.prompt_tokens + texts + 100 * settings + 480 * plan.sequences
