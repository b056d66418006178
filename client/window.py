"""A sliding window of jobs: a bounded number in flight, with their results in submission order."""

import time
from collections import deque
from collections.abc import Callable, Generator, Iterable, Iterator
from contextlib import suppress

from ..comm.http import Busy, Refused, TowlineError
from .records import Failure, Job, Result, read_job
from .request import Submission
from .routes import LONG_POLL_SECONDS, Routes
from .validation import check_window

WINDOW = 512  # twice a GPU pipeline's batch, so that one long answer does not leave it idle
_REPORT_SECONDS = 1.0
_PER_JOB_STATUSES = (400, 413)  # any other refusal would fail every job


class Window:
    """`on_wait` is called about once a second with a job that blocks the rest, and `on_full` at a full queue."""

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
        self._pending: deque[str | Result] = deque()  # a job's id, or a result that needed no job
        self._sending: Submission | None = None

    def run(self, tasks: Iterable[Submission | Result]) -> Generator[Result, None, None]:
        """A task that is already a result keeps its place in the order."""
        self._routes.check_reachable()
        last_polled = time.monotonic()
        for task in tasks:
            while isinstance(entry := task if isinstance(task, Result) else self._submit(task), Busy):
                self._sending = None
                yield from self._wait_for_room(entry.retry_after)
            self._pending.append(entry)
            self._sending = None
            yield from self._drain(leave=self._size - 1)
            if time.monotonic() - last_polled > _REPORT_SECONDS:  # filling the window can take long, with a slow source
                yield from self._take_ended()
                last_polled = time.monotonic()
        yield from self._drain(leave=0)

    def abandon(self) -> None:
        """Cancels the jobs whose results were not taken, if the coordinator can be reached."""
        with suppress(TowlineError):
            if self._sending is not None:
                self._routes.try_cancel(self._sending)
            while self._pending:
                # Newest first, or each cancelled job would make room for the next one to start.
                if isinstance(id := self._pending.pop(), str):
                    self._routes.try_cancel(id)

    def _drain(self, leave: int) -> Iterator[Result]:
        while self._pending and (len(self._pending) > leave or isinstance(self._pending[0], Result)):
            if result := self._take(_REPORT_SECONDS if self._on_wait else LONG_POLL_SECONDS):
                yield result

    def _wait_for_room(self, seconds: float) -> Iterator[Result]:
        """Waits on our oldest job rather than sleeping: its end frees room at once, and its result can be yielded."""
        self._on_full()
        if not self._pending:
            time.sleep(seconds)
        elif result := self._take(seconds):
            yield result
            yield from self._take_ended()

    def _take_ended(self) -> Iterator[Result]:
        while self._pending and (result := self._take(0)):
            yield result

    def _take(self, wait: float) -> Result | None:
        """The first result, if it comes within `wait` seconds."""
        first = self._pending[0]
        result = first if isinstance(first, Result) else self._poll(first, wait)
        if result is not None:
            self._pending.popleft()
        return result

    def _submit(self, submission: Submission) -> str | Result | Busy:
        self._sending = submission
        return try_submit(self._routes, submission)

    def _poll(self, id: str, wait: float) -> Result | None:
        job = poll_job(self._routes, id, wait)
        if isinstance(job, Result):
            return job
        if job.result is None and self._on_wait is not None:
            self._on_wait(job)
        return job.result


def try_submit(routes: Routes, submission: Submission) -> str | Result | Busy:
    """Returns the job's id, a failed result if this job alone is refused, or `Busy` if the queue is full."""
    try:
        return routes.submit(submission, wait_for_room=False)
    except Busy as error:
        return error
    except Refused as error:
        if error.status not in _PER_JOB_STATUSES:
            raise
        return Result(error=Failure(str(error), error.code))


def poll_job(routes: Routes, id: str, wait: float) -> Job | Result:
    """Returns the job, or a failed result if it is gone, as after a restart of the coordinator with other state."""
    try:
        return read_job(routes.job(id, wait))
    except Refused as error:
        if error.code != "job_not_found":
            raise
        return Result(job_id=id, error=Failure(str(error), error.code))
