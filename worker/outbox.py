"""Carries the last stage's results to the coordinator, from a thread that never holds up the ring."""

import threading
from collections.abc import Callable
from dataclasses import dataclass, field
from queue import Empty, SimpleQueue

from loguru import logger

from ..comm.http import Unavailable
from ..comm.messages import Delta, Ending, Failure, Results, ResultsAck, Token
from .poller import RETRY_SECONDS

_POST_LOGPROBS = 20_000  # in one request, which the coordinator decodes on its event loop


@dataclass
class _Kept:
    """A sequence's output in this epoch, kept until its job's end is stored: a restarted coordinator asks again."""

    first: int
    wanted: int
    tokens: list[Token] = field(default_factory=list)
    ending: Ending | None = None

    @property
    def num_pending(self) -> int:
        return self.first + len(self.tokens) - self.wanted


class Outbox:
    def __init__(self, epoch: int, deliver: Callable[[Results], ResultsAck], ended: threading.Event) -> None:
        self._epoch = epoch
        self._deliver = deliver
        self._ended = ended
        self._queue: SimpleQueue[tuple[list[Delta], list[Failure], list[str]]] = SimpleQueue()
        self._jobs: dict[str, dict[int, _Kept]] = {}
        self._unsent: set[tuple[str, int]] = set()
        self._failures: list[Failure] = []

    def put(self, deltas: list[Delta], failures: list[Failure], cancelled: list[str]) -> None:
        if deltas or failures or cancelled:
            self._queue.put((deltas, failures, cancelled))

    def run(self) -> None:
        trouble = ""
        while not self._ended.is_set():
            self._gather()
            if not self._unsent and not self._failures:
                continue
            results = Results(self._epoch, self._deltas(), self._failures)
            try:
                receipt = self._deliver(results)
            except Unavailable as error:
                if trouble != (trouble := str(error)):
                    logger.warning("Results are waiting: {}", trouble)
                self._ended.wait(RETRY_SECONDS)
            else:
                trouble = ""
                self._note(results, receipt)

    def _gather(self) -> None:
        """Takes all that the engine has made, so that one request carries whatever came during the last."""
        while True:
            try:
                deltas, failures, cancelled = self._queue.get(block=not self._unsent and not self._failures, timeout=1)
            except Empty:
                return
            self._failures += failures
            for delta in deltas:
                kept = self._jobs.setdefault(delta.job, {}).setdefault(delta.index, _Kept(delta.number, delta.number))
                kept.tokens += delta.tokens
                kept.ending = delta.ending
                self._unsent.add((delta.job, delta.index))
            self._forget(cancelled)

    def _deltas(self) -> list[Delta]:
        """As much as one request holds. The shortest go first, so that no stream waits behind a scored prompt."""
        deltas, room = [], _POST_LOGPROBS
        for job, index in sorted(self._unsent, key=lambda key: (self._jobs[key[0]][key[1]].num_pending, key)):
            kept = self._jobs[job][index]
            start = end = kept.wanted - kept.first
            while end < len(kept.tokens) and room > 0:
                room -= 1 + len(kept.tokens[end].top)
                end += 1
            ending = kept.ending if end >= len(kept.tokens) else None
            deltas.append(Delta(job, index, kept.wanted, kept.tokens[start:end], ending))
            if room <= 0:
                break
        return deltas

    def _note(self, sent: Results, receipt: ResultsAck) -> None:
        self._unsent -= {(delta.job, delta.index) for delta in sent.deltas}
        self._failures = []
        self._forget(receipt.settled)
        for job, index, number in receipt.wanted:
            if (kept := self._jobs.get(job, {}).get(index)) is None:
                continue
            if number < kept.first:
                self._failures.append(Failure(job, "The coordinator's store has lost the start of this job's output."))
                continue
            kept.wanted = number
            if kept.ending is not None or number < kept.first + len(kept.tokens):
                self._unsent.add((job, index))

    def _forget(self, jobs: list[str]) -> None:
        for job in jobs:
            self._unsent -= {(job, index) for index in self._jobs.pop(job, ())}
