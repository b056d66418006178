"""Posts the last stage's results to the coordinator, from a thread that never blocks the ring."""

import threading
from collections.abc import Callable
from dataclasses import dataclass, field
from queue import Empty, SimpleQueue

from loguru import logger

from ..comm.http import Unavailable
from ..comm.messages import Delta, Ending, Failure, Results, ResultsAck, Token
from .coordinator_client import RETRY_SECONDS

_MAX_POST_LOGPROBS = 20_000  # in one request, which the coordinator decodes on its event loop


@dataclass(slots=True)
class _Retained:
    """A sequence's output in this epoch, kept until its job's end is stored: a restarted coordinator asks again."""

    first: int  # the number of `tokens[0]`
    wanted: int  # that of the token which the coordinator needs next
    tokens: list[Token] = field(default_factory=list)
    ending: Ending | None = None

    @property
    def num_pending(self) -> int:
        return self.first + len(self.tokens) - self.wanted


class Outbox:
    def __init__(self, epoch: int, deliver: Callable[[Results], ResultsAck], ended: threading.Event) -> None:
        self._epoch, self._deliver, self._ended = epoch, deliver, ended
        self._queue: SimpleQueue[tuple[list[Delta], list[Failure], list[str]]] = SimpleQueue()
        self._jobs: dict[str, dict[int, _Retained]] = {}
        self._unsent: dict[tuple[str, int], _Retained] = {}  # by job and index
        self._failures: list[Failure] = []

    def put(self, deltas: list[Delta], failures: list[Failure], cancelled: list[str]) -> None:
        if deltas or failures or cancelled:
            self._queue.put((deltas, failures, cancelled))

    def run(self) -> None:
        last_error = ""
        while not self._ended.is_set():
            self._drain_queue()
            if not self._unsent and not self._failures:
                continue
            results = Results(self._epoch, self._next_deltas(), self._failures)
            try:
                ack = self._deliver(results)
            except Unavailable as error:
                if last_error != (last_error := str(error)):
                    logger.warning("Results are waiting: {}", last_error)
                self._ended.wait(RETRY_SECONDS)
            else:
                last_error = ""
                self._acknowledge(results, ack)

    def _drain_queue(self) -> None:
        """Takes all that is queued, so that one request carries whatever arrived during the previous one."""
        while True:
            try:
                deltas, failures, cancelled = self._queue.get(block=not self._unsent and not self._failures, timeout=1)
            except Empty:
                return
            self._failures += failures
            for delta in deltas:
                outputs = self._jobs.setdefault(delta.job, {})
                if (output := outputs.get(delta.index)) is None:
                    output = outputs[delta.index] = _Retained(delta.number, delta.number)
                output.tokens += delta.tokens
                output.ending = delta.ending
                self._unsent[delta.job, delta.index] = output
            self._forget(cancelled)

    def _next_deltas(self) -> list[Delta]:
        """As much as one request holds. The shortest go first, so that no stream waits behind a scored prompt."""
        deltas, budget = [], _MAX_POST_LOGPROBS
        for (job, index), output in sorted(self._unsent.items(), key=lambda item: item[1].num_pending):
            start = end = output.wanted - output.first
            while end < len(output.tokens) and budget > 0:
                budget -= 1 + len(output.tokens[end].top)
                end += 1
            ending = output.ending if end >= len(output.tokens) else None
            deltas.append(Delta(job, index, output.wanted, output.tokens[start:end], ending))
            if budget <= 0:
                break
        return deltas

    def _acknowledge(self, sent: Results, ack: ResultsAck) -> None:
        for delta in sent.deltas:
            del self._unsent[delta.job, delta.index]
        self._failures = []
        self._forget(ack.settled)
        for job, index, number in ack.wanted:
            if (output := self._jobs.get(job, {}).get(index)) is None:
                continue
            if number < output.first:
                self._failures.append(Failure(job, "The coordinator's store has lost the start of this job's output."))
                continue
            output.wanted = number
            if output.ending is not None or output.num_pending > 0:
                self._unsent[job, index] = output

    def _forget(self, jobs: list[str]) -> None:
        for job in jobs:
            for index in self._jobs.pop(job, ()):
                self._unsent.pop((job, index), None)
