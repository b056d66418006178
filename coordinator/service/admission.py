"""Admission control for OpenAI calls and event streams, each of which keeps its job in memory and not on disk."""

import sys
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager
from weakref import WeakKeyDictionary

from loguru import logger

from ..errors import ApiError, Problem
from ..protocol.job import Job
from ..protocol.job_spec import JobSpec
from ..protocol.replies import reply_cost
from .turns import has_room

MAX_HELD_BYTES = 32 << 20  # by one owner. All together hold under twice that
_LIGHT_BYTES = 64 << 10  # about what a connection itself takes, so such a call is never refused


class Admission:
    def __init__(self) -> None:
        self._held = WeakKeyDictionary[Job, int]()
        self._readers = Counter[Job]()

    def admit(self, job: Job, spec: JobSpec) -> None:
        """A call needs twice its size free, so that large calls leave room for smaller ones."""
        if self._is_held(job) or (size := _bytes_of(job, spec)) <= _LIGHT_BYTES:
            return
        own, total = self._totals(job.owner)
        if total and not has_room(own + 2 * size, total + 2 * size, MAX_HELD_BYTES):
            message = "Too many large calls and streams are open. Try again later, or use /jobs with ?wait=."
            raise ApiError(Problem(429, message, "too_many_large_calls"))
        self._held[job] = size

    def must_disconnect(self, job: Job) -> bool:
        """Whether to cut off a reader who has stopped reading. Its job may have grown far beyond what was admitted."""
        if not (job.ended and job.checked) or (size := _bytes_of(job, job.spec)) <= _LIGHT_BYTES:
            return False
        self._held[job] = size
        if is_over := not has_room(*self._totals(job.owner), MAX_HELD_BYTES):
            del self._held[job]  # at once, or another reader would be cut for it before this one has gone
            logger.warning("Cutting off a stalled reader of {}, to free its memory", job.id)
        return is_over

    @contextmanager
    def reading(self, job: Job) -> Iterator[None]:
        """A slow reader keeps its job in memory after the job has ended."""
        self._readers[job] += 1
        try:
            yield
        finally:
            self._readers[job] -= 1
            if not self._readers[job]:
                del self._readers[job]

    def _totals(self, owner: str) -> tuple[int, int]:
        """The bytes that this owner holds, and that all do."""
        held = [(job.owner, size) for job, size in self._held.items() if self._is_held(job)]
        return sum(size for each, size in held if each == owner), sum(size for _, size in held)

    def _is_held(self, job: Job) -> bool:
        return job in self._held and (not job.ended or job in self._readers)


def _bytes_of(job: Job, spec: JobSpec) -> int:
    sampling = spec.sampling
    texts = sum(sys.getsizeof(prompt.text) for prompt in spec.prompts) + sys.getsizeof(sampling.json_schema)
    settings = len(sampling.logit_bias) + len(sampling.stop) + len(sampling.stop_ids)
    return 4 * spec.num_prompt_tokens + texts + 100 * settings + 480 * spec.num_sequences + 8 * reply_cost(job)
