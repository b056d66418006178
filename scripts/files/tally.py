"""What `towline submit --file` tells its user as it goes, all on stderr."""

import sys
import time
from typing import Self

from rich.progress import BarColumn, MofNCompleteColumn, Progress, TextColumn, TimeRemainingColumn
from rich.table import Column

from ...client import Job, Result
from ..display.plain import note, one_line
from ..display.tables import console

_FAILURES_SHOWN = 20
_LOG_SECONDS = 10


class Tally:
    """A bar on a terminal; elsewhere, a line now and then."""

    def __init__(self, total: int, bar: bool) -> None:
        self.total = total
        self.done = 0
        self.failed = 0
        self._waiting_for: str | None = None
        self._told_full = False
        self._logged = time.monotonic()
        self._bar = Progress(
            BarColumn(),
            MofNCompleteColumn(),
            TimeRemainingColumn(),
            TextColumn("{task.description}", markup=False, table_column=Column(no_wrap=True)),
            console=console(sys.stderr),
            transient=True,
            redirect_stdout=False,
            disable=not bar,
        )
        self._task = self._bar.add_task("", total=total)

    def __enter__(self) -> Self:
        if not self._bar.disable:
            self._bar.start()
        return self

    def __exit__(self, *_: object) -> None:
        if not self._bar.disable:
            self._bar.stop()

    def count(self, result: Result) -> None:
        self.done += 1
        if result.error is not None:
            self.failed += 1
            if self.failed <= _FAILURES_SHOWN:
                note(result.error.message)
            elif self.failed == _FAILURES_SHOWN + 1:
                note("More rows have failed, and are not listed here.")
        self._bar.update(self._task, completed=self.done, description=f"{self.failed} failed" if self.failed else "")
        if self._bar.disable and time.monotonic() - self._logged >= _LOG_SECONDS:
            self._logged = time.monotonic()
            note(f"{self.done} of {self.total} rows are done.")

    def queue_full(self) -> None:
        self._bar.update(self._task, description="waiting for room in the queue")
        if self._bar.disable and not self._told_full:
            self._told_full = True
            note("The coordinator's queue is full. Rows go in as it makes room.")

    def wait(self, job: Job) -> None:
        self._bar.update(self._task, description=one_line(f"waiting for {job.waiting_for}") if job.waiting_for else "")
        if self._bar.disable and job.waiting_for not in (None, self._waiting_for):
            self._waiting_for = job.waiting_for
            note(f"The next row is waiting for {job.waiting_for}.")
