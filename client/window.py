"""Many jobs, a bounded number at a time, with their results in order."""

import time
from collections import deque
from collections.abc import Callable, Generator, Iterable, Iterator
from contextlib import suppress

from ..comm.http import Busy, Refused, TowlineError
from .checks import check_window
from .records import Failure, Job, Result, read_job
from .request import Submission
from .routes import LONG_POLL_SECONDS, Routes

WINDOW = 512  # twice a GPU pipeline's batch, so that one long answer does not leave it idle
_REPORT_SECONDS = 1.0
_ABOUT_ONE_JOB = (400, 413)  # any other refusal would meet every job alike


class Window:
    """`on_wait` is told, every second or so, of a job that holds up the others, and `on_full` of a full queue."""

    def __init__(
        self,
        routes: Routes,
        size: int = WINDOW,
        on_wait: Callable[[Job], None] | None = None,
        on_full: Callable[[], None] = lambda: None,
    ) -> None:
        check_window(size)
        self._routes = routes
        self._size = size
        self._on_wait = on_wait
        self._on_full = on_full
        self._open: deque[str | Result] = deque()  # a job's id, or what is known without one
        self._sending: Submission | None = None

    def run(self, tasks: Iterable[Submission | Result]) -> Generator[Result, None, None]:
        """A task that is already a result keeps its place in the order."""
        self._routes.greet()
        looked = time.monotonic()
        for task in tasks:
            while isinstance(entry := task if isinstance(task, Result) else self._submit(task), Busy):
                self._sending = None
                yield from self._wait_for_room(entry.retry_after)
            self._open.append(entry)
            self._sending = None
            yield from self._drain(leave=self._size - 1)
            if time.monotonic() - looked > _REPORT_SECONDS:  # filling the window can take long, with a slow source
                yield from self._take_ended()
                looked = time.monotonic()
        yield from self._drain(leave=0)

    def abandon(self) -> None:
        """Cancels the jobs whose results were not taken, if the coordinator is there to be told."""
        with suppress(TowlineError):
            if self._sending is not None:
                self._routes.withdraw(self._sending)
            while self._open:
                # Newest first, or each cancelled job would make room for the next one to start.
                if isinstance(id := self._open.pop(), str):
                    self._routes.withdraw(id)

    def _drain(self, leave: int) -> Iterator[Result]:
        while self._open and (len(self._open) > leave or isinstance(self._open[0], Result)):
            if result := self._take(_REPORT_SECONDS if self._on_wait else LONG_POLL_SECONDS):
                yield result

    def _wait_for_room(self, seconds: float) -> Iterator[Result]:
        """A job of our own that ends makes room at once, and its result need not wait for the next to get in."""
        self._on_full()
        if not self._open:
            time.sleep(seconds)
        elif result := self._take(seconds):
            yield result
            yield from self._take_ended()

    def _take_ended(self) -> Iterator[Result]:
        while self._open and (result := self._take(0)):
            yield result

    def _take(self, wait: float) -> Result | None:
        """The first result, if it comes within `wait` seconds."""
        first = self._open[0]
        result = first if isinstance(first, Result) else self._look(first, wait)
        if result is not None:
            self._open.popleft()
        return result

    def _submit(self, submission: Submission) -> str | Result | Busy:
        self._sending = submission
        return offer(self._routes, submission)

    def _look(self, id: str, wait: float) -> Result | None:
        job = look(self._routes, id, wait)
        if isinstance(job, Result):
            return job
        if job.result is None and self._on_wait is not None:
            self._on_wait(job)
        return job.result


def offer(routes: Routes, submission: Submission) -> str | Result | Busy:
    """The job's id, a refusal that concerns it alone, or word of a full queue."""
    try:
        return routes.submit(submission, wait_for_room=False)
    except Busy as error:
        return error
    except Refused as error:
        if error.status not in _ABOUT_ONE_JOB:
            raise
        return Result(error=Failure(str(error), error.code))


def look(routes: Routes, id: str, wait: float) -> Job | Result:
    """The job, or a failure if it is gone, as when the coordinator comes back with other state."""
    try:
        return read_job(routes.job(id, wait))
    except Refused as error:
        if error.code != "job_not_found":
            raise
        return Result(job_id=id, error=Failure(str(error), error.code))
