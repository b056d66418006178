"""The calls of a step that asks a model: a job for each."""

import threading
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial

from ...comm.http import Busy
from ..cells import read_prompt
from ..records import Failure, Job, Result
from ..request import Submission, make_submission
from ..routes import LONG_POLL_SECONDS, Routes
from ..window import look, offer
from .crew import Crew
from .functions import Finish, raised
from .resume import Resumption
from .rows import Call, Outcome
from .schedule import Work
from .step import Step

_WATCHED = 32  # the oldest jobs, at a thread and a socket each
_SCOUT_SECONDS = 1.0
_SCOUTED = 200


@dataclass(eq=False)
class _Attempt:
    call: Call
    submission: Submission
    number: int = 0
    job_id: str | None = None


class ModelCalls:
    """One thread submits, which keeps the jobs in order, and others wait for them."""

    def __init__(
        self,
        routes: Routes,
        step: Step,
        resumption: Resumption | None,
        finish: Finish,
        fail: Callable[[BaseException], None],
    ) -> None:
        self._routes = routes
        self._step = step
        self._resumption = resumption
        self._finish = finish
        self._submitter = Crew(1, fail)
        self._watchers = Crew(min(step.width, _WATCHED), fail)
        self._scouts = Crew(1, fail)
        self._lock = threading.Lock()
        self._open: dict[_Attempt, None] = {}  # oldest first
        self._unwatched: dict[str, _Attempt] = {}  # by job
        self._stopped = threading.Event()
        self._scouts.give(self._scout)

    def start(self, work: Work) -> None:
        self._submitter.give(partial(self._prepare, work[0]))

    def stop(self) -> None:
        with self._lock:
            self._stopped.set()
        self._submitter.close()
        self._watchers.close()
        self._scouts.close()

    def cancel(self) -> None:
        """Follows `stop`. Newest first, or each cancelled job would make room for the next one to start."""
        with self._lock:
            attempts = list(self._open)
        for attempt in reversed(attempts):
            self._routes.withdraw(attempt.job_id or attempt.submission)

    def _prepare(self, call: Call) -> None:
        try:
            prompt = read_prompt(self._step.make(**call.arguments), self._step.chat)
        except Exception as error:
            prompt = raised(error)
        task = Result(error=prompt) if isinstance(prompt, Failure) else make_submission(prompt, self._step.options)
        if isinstance(task, Result):
            self._finish([call], [Outcome(error=task.error)])
        else:
            self._submit(_Attempt(call, task))

    def _submit(self, attempt: _Attempt) -> None:
        if self._resumption:
            key = self._resumption.key(attempt.call, attempt.submission, attempt.number)
            attempt.submission = replace(attempt.submission, key=key)
        with self._lock:  # listed before it is sent, so that `cancel` misses none
            if self._stopped.is_set():
                return
            self._open[attempt] = None
        while isinstance(answer := offer(self._routes, attempt.submission), Busy):
            if self._stopped.wait(answer.retry_after):
                return
        if isinstance(answer, Result):
            self._end(attempt, Outcome(error=answer.error))
        elif self._stopped.is_set() and not self._resumption:  # `cancel` may have met a full queue
            self._routes.withdraw(answer)
        else:
            attempt.job_id = answer
            self._unwatched[answer] = attempt
            self._watchers.give(partial(self._watch, answer))

    def _scout(self) -> None:
        """Finds the jobs that finish while every watcher waits for an older one."""
        while not self._stopped.wait(_SCOUT_SECONDS):
            if self._unwatched:
                for job in self._routes.jobs(_SCOUTED, "finished", self._step.model)["data"]:
                    self._watch(job["id"])

    def _watch(self, job_id: str) -> None:
        """Unless another thread has taken it, or it is not ours."""
        if (attempt := self._unwatched.pop(job_id, None)) is None:
            return
        while isinstance(job := look(self._routes, job_id, LONG_POLL_SECONDS), Job) and not job.ended:
            if self._stopped.is_set():
                return
        if isinstance(job, Result):
            self._end(attempt, Outcome(error=job.error))
        elif self._resumption and self._resumption.must_redo(job):
            with self._lock:
                del self._open[attempt]
            self._submitter.give(partial(self._submit, _Attempt(attempt.call, attempt.submission, attempt.number + 1)))
        else:
            self._end(attempt, self._outcome(job))

    def _end(self, attempt: _Attempt, outcome: Outcome) -> None:
        with self._lock:
            del self._open[attempt]
        self._finish([attempt.call], [outcome])

    def _outcome(self, job: Job) -> Outcome:
        span = (job.started_at, job.ended_at) if job.started_at and job.ended_at else None
        if job.error or job.result is None:
            return Outcome(error=job.error, span=span)
        options = self._step.options
        answers = [choice.text if options.get("logprobs") is None else choice for choice in job.result.choices]
        return Outcome(answers[0] if options.get("n") is None else answers, span=span)
