"""Runs a step's calls on background threads: a function's directly, and a model's as jobs."""

import threading
import time
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from queue import SimpleQueue

from ...comm.http import Busy
from ..records import ONLY_REASONING, Failure, Job, Result
from ..request import Submission, make_submission
from ..routes import LONG_POLL_SECONDS, Routes
from ..validation import read_prompt
from ..window import poll_job, try_submit
from .graph import Step
from .resume import ResumeState
from .schedule import Call, Outcome, Work

Finish = Callable[[Work, list[Outcome]], None]

_MAX_POLLED = 32  # the oldest jobs are long-polled, at a thread and a socket each
_SWEEP_SECONDS = 1.0
_SWEEP_JOBS = 200


class _ThreadPool:
    """Daemon threads, since the standard pool's would block Python's exit after Ctrl-C.

    Each task adds a thread, up to `size`. `on_error` is called with whatever a task raises.
    """

    def __init__(self, size: int, on_error: Callable[[BaseException], None]) -> None:
        self._size = size
        self._on_error = on_error
        self._tasks: SimpleQueue[Callable[[], None] | None] = SimpleQueue()
        self._num_threads = 0
        self._closed = False

    def submit(self, task: Callable[[], None]) -> None:
        """Call it from one thread at a time."""
        self._tasks.put(task)
        if self._num_threads < self._size:
            self._num_threads += 1
            threading.Thread(target=self._work, name="towline-flow", daemon=True).start()

    def close(self) -> None:
        """Tasks that have not started never will."""
        self._closed = True
        self._tasks.put(None)

    def _work(self) -> None:
        while not self._closed and (task := self._tasks.get()) and not self._closed:
            try:
                task()
            except BaseException as error:
                self._on_error(error)
        self._tasks.put(None)  # wakes the next thread


class FunctionExecutor:
    def __init__(self, step: Step, finish: Finish, fail: Callable[[BaseException], None]) -> None:
        self._step = step
        self._finish = finish
        self._pool = _ThreadPool(step.width, fail)

    def start(self, work: Work) -> None:
        self._pool.submit(lambda: self._finish(work, self._outcomes(work)))

    def stop(self) -> None:
        self._pool.close()

    def _outcomes(self, calls: list[Call]) -> list[Outcome]:
        started = time.monotonic()
        try:
            values = self._values(calls)
        except Exception as error:
            if len(calls) > 1:  # retry singly, so that only the calls at fault fail
                return [outcome for call in calls for outcome in self._outcomes([call])]
            return [Outcome(error=_failure_of(error), span=(started, time.monotonic()))]
        span = (started, time.monotonic())
        return [Outcome(value, span=span) for value in values]

    def _values(self, calls: list[Call]) -> list[object]:
        if self._step.batch is None:
            return [self._step.make(**calls[0].arguments)]
        values = self._step.make(**{name: [call.arguments[name] for call in calls] for name in calls[0].arguments})
        if isinstance(values, str) or len(values := list(values)) != len(calls):
            raise ValueError("With `batch`, a function returns a list as long as those that it was given.")
        return list(values)


def _failure_of(error: Exception) -> Failure:
    return Failure(f"{type(error).__name__}: {error}", "function_raised")


@dataclass(eq=False)
class _Attempt:
    call: Call
    submission: Submission
    number: int = 0
    job_id: str | None = None


class ModelExecutor:
    """Makes a job of each call. One thread submits, which keeps the jobs in order, and others poll them."""

    def __init__(
        self,
        routes: Routes,
        step: Step,
        resume: ResumeState | None,
        finish: Finish,
        fail: Callable[[BaseException], None],
    ) -> None:
        self._routes = routes
        self._step = step
        self._resume = resume
        self._finish = finish
        self._submitter = _ThreadPool(1, fail)
        self._pollers = _ThreadPool(min(step.width, _MAX_POLLED), fail)
        self._sweeper = _ThreadPool(1, fail)
        self._lock = threading.Lock()
        self._pending: dict[_Attempt, None] = {}  # oldest first
        self._unclaimed: dict[str, _Attempt] = {}  # by job
        self._stopped = threading.Event()
        self._sweeper.submit(self._sweep)

    def start(self, work: Work) -> None:
        self._submitter.submit(partial(self._prepare, work[0]))

    def stop(self) -> None:
        with self._lock:
            self._stopped.set()
        self._submitter.close()
        self._pollers.close()
        self._sweeper.close()

    def cancel(self) -> None:
        """Call it after `stop`. Newest first, or each cancelled job would make room for the next one to start."""
        with self._lock:
            attempts = list(self._pending)
        for attempt in reversed(attempts):
            self._routes.try_cancel(attempt.job_id or attempt.submission)

    def _prepare(self, call: Call) -> None:
        try:
            prompt = read_prompt(self._step.make(**call.arguments), self._step.chat)
        except Exception as error:
            prompt = _failure_of(error)
        task = Result(error=prompt) if isinstance(prompt, Failure) else make_submission(prompt, self._step.options)
        if isinstance(task, Result):
            self._finish([call], [Outcome(error=task.error)])
        else:
            self._submit(_Attempt(call, task))

    def _submit(self, attempt: _Attempt) -> None:
        if self._resume:
            key = self._resume.key(attempt.call, attempt.submission, attempt.number)
            attempt.submission = replace(attempt.submission, key=key)
        with self._lock:  # listed before it is sent, so that `cancel` misses none
            if self._stopped.is_set():
                return
            self._pending[attempt] = None
        while isinstance(answer := try_submit(self._routes, attempt.submission), Busy):
            if self._stopped.wait(answer.retry_after):
                return
        if isinstance(answer, Result):
            self._end(attempt, Outcome(error=answer.error))
        elif self._stopped.is_set() and not self._resume:  # `cancel` may have met a full queue
            self._routes.try_cancel(answer)
        else:
            attempt.job_id = answer
            self._unclaimed[answer] = attempt
            self._pollers.submit(partial(self._poll, answer))

    def _sweep(self) -> None:
        """Lists finished jobs, to find those that end while every poller is blocked on an older one."""
        while not self._stopped.wait(_SWEEP_SECONDS):
            if self._unclaimed:
                for job in self._routes.jobs(_SWEEP_JOBS, "finished", self._step.model)["data"]:
                    self._poll(job["id"])

    def _poll(self, job_id: str) -> None:
        """Waits for the job to end, unless another thread has claimed it or it is not this step's."""
        if (attempt := self._unclaimed.pop(job_id, None)) is None:
            return
        while isinstance(job := poll_job(self._routes, job_id, LONG_POLL_SECONDS), Job) and not job.ended:
            if self._stopped.is_set():
                return
        if isinstance(job, Result):
            self._end(attempt, Outcome(error=job.error))
        elif self._resume and self._resume.must_redo(job):
            with self._lock:
                del self._pending[attempt]
            self._submitter.submit(
                partial(self._submit, _Attempt(attempt.call, attempt.submission, attempt.number + 1))
            )
        else:
            self._end(attempt, self._outcome(job))

    def _end(self, attempt: _Attempt, outcome: Outcome) -> None:
        with self._lock:
            del self._pending[attempt]
        self._finish([attempt.call], [outcome])

    def _outcome(self, job: Job) -> Outcome:
        span = (job.started_at, job.ended_at) if job.started_at and job.ended_at else None
        if job.error or job.result is None:
            return Outcome(error=job.error, span=span)
        step, choices = self._step, job.result.choices
        if not step.whole and all(choice.only_reasoning for choice in choices):  # or "" would pass for an answer
            remedy = f"{job.id} holds the reasoning, and a step with `whole=True` keeps it."
            return Outcome(error=Failure(f"{ONLY_REASONING} {remedy}", "only_reasoning"), span=span)
        answers = [choice if step.whole else choice.text for choice in choices]
        return Outcome(answers[0] if step.options.get("n") is None else answers, span=span)
