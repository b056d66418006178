"""Carries the last stage's results to the coordinator, from a thread that never holds up the ring."""

import threading
from collections.abc import Callable
from dataclasses import dataclass, field
from queue import Empty, SimpleQueue

from ..comm.http import Unavailable
from ..comm.messages import Delta, Ending, Failure, Receipt, Results, Token
from .poller import RETRY_SECONDS


@dataclass
class _Kept:
    """A sequence's output in this epoch, kept until its job's end is stored: a restarted coordinator asks again."""

    first: int
    wanted: int
    tokens: list[Token] = field(default_factory=list)
    ending: Ending | None = None


class Outbox:
    def __init__(self, epoch: int, deliver: Callable[[Results], Receipt], ended: threading.Event) -> None:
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
        while not self._ended.is_set():
            self._gather()
            if not self._unsent and not self._failures:
                continue
            try:
                receipt = self._deliver(
                    Results(self._epoch, [self._delta(*key) for key in sorted(self._unsent)], self._failures)
                )
            except Unavailable:
                self._ended.wait(RETRY_SECONDS)
            else:
                self._note(receipt)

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

    def _delta(self, job: str, index: int) -> Delta:
        kept = self._jobs[job][index]
        return Delta(job, index, kept.wanted, kept.tokens[kept.wanted - kept.first :], kept.ending)

    def _note(self, receipt: Receipt) -> None:
        self._unsent = set()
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
