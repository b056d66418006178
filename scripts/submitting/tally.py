"""What `towline submit --file` tells its user as it goes, all on stderr."""

import time

from ...client import Job, Result
from ...client.progress import Bar
from ..display.plain import note

_FAILURES_SHOWN = 20
_LOG_SECONDS = 10


class Tally(Bar):
    """A bar that also names the failures. Where it is not shown, a line now and then."""

    def __init__(self, total: int, shown: bool) -> None:
        super().__init__(total, shown, transient=True)
        self.total = total
        self.done = 0
        self._waiting_for: str | None = None
        self._told_full = False
        self._logged = time.monotonic()

    def count(self, result: Result) -> None:
        super().count(result)
        self.done += 1
        if result.error is not None:
            if self.failed <= _FAILURES_SHOWN:
                note(result.error.message)
            elif self.failed == _FAILURES_SHOWN + 1:
                note("More rows have failed, and are not listed here.")
        if not self.shown and time.monotonic() - self._logged >= _LOG_SECONDS:
            self._logged = time.monotonic()
            note(f"{self.done} of {self.total} rows are done.")

    def queue_full(self) -> None:
        super().queue_full()
        if not self.shown and not self._told_full:
            self._told_full = True
            note("The coordinator's queue is full. Rows go in as it makes room.")

    def wait(self, job: Job) -> None:
        super().wait(job)
        if not self.shown and job.waiting_for not in (None, self._waiting_for):
            self._waiting_for = job.waiting_for
            note(f"The next row is waiting for {job.waiting_for}.")
