"""`Client`: submits jobs, and waits for, streams, lists and cancels them, one at a time or in bulk."""

import math
import time
from collections.abc import Callable, Generator, Hashable, Iterable, Iterator
from contextlib import closing
from dataclasses import replace
from pathlib import Path
from typing import Any, Unpack

from .dataframe import Frame, Predictor
from .flows.graph import Flow
from .flows.run import run_flow
from .flows.schedule import Row
from .records import Choice, Job, JobFailed, Result, Status, StreamReset, read_choices, read_job
from .request import Options, Prompt, Submission, make_request, make_submission
from .routes import LONG_POLL_SECONDS, PATIENCE_SECONDS, Routes, follow
from .window import WINDOW, Window

_PAGE_SIZE = 200


class Client:
    """A coordinator's jobs. Safe to share between threads.

    `url` defaults to TOWLINE_COORDINATOR, then to this machine. `api_key` defaults to TOWLINE_API_KEY, and
    `ca_file` to TOWLINE_CA_FILE. A coordinator on this machine is found with its certificate and the key that it made,
    by its port or by its `state` folder. Once the coordinator has answered, calls ride out an outage, and `submit` a
    full queue, for up to `patience` seconds before they raise `Unavailable`.
    """

    def __init__(
        self,
        url: str | None = None,
        *,
        api_key: str | None = None,
        ca_file: str | Path | None = None,
        state: str | Path | None = None,
        patience: float = PATIENCE_SECONDS,
    ) -> None:
        self._routes = Routes(url, patience, api_key=api_key, ca_file=ca_file, state=state)

    def submit(self, prompt: Prompt, *, idempotency_key: str | None = None, **options: Unpack[Options]) -> str:
        """Stores a job and returns its id. The same `idempotency_key` gives the same job, even in another process."""
        return self._routes.submit(Submission.of(make_request(prompt, options), idempotency_key))

    def get(self, job_id: str) -> Job:
        return read_job(self._routes.job(job_id))

    def wait(self, job_id: str, *, timeout: float | None = None) -> Result:
        """Returns when the job ends, even if it fails. After `timeout` seconds raises `TimeoutError`."""
        deadline = math.inf if timeout is None else time.monotonic() + timeout
        while True:
            left = max(0.0, deadline - time.monotonic())
            job = read_job(self._routes.job(job_id, min(left, LONG_POLL_SECONDS), self._routes.backoff(left)))
            if job.result is not None:
                return job.result
            if time.monotonic() >= deadline:
                state = f"waiting for {job.waiting_for}" if job.waiting_for else job.status
                raise TimeoutError(f"{job_id} is still {state} after {timeout} seconds.")

    def stream(self, job_id: str) -> Generator[Choice, None, None]:
        """A job's output from its start, piece by piece.

        Raises `JobFailed` if it fails or is cancelled, and `StreamReset` if the pieces so far no longer count.
        """
        streamed = False
        held: Choice | None = None  # a choice's last piece, until it is known whether it is the stream's last too
        with closing(follow(self._routes, job_id)) as events:
            for event in events:
                result = read_job(event.data).result if event.name == "end" else None
                if held is not None:
                    yield replace(held, usage=result.usage if result else None)
                    held = None
                if event.name == "tokens":
                    streamed = True
                    pieces = list(read_choices(event.data))
                    held = pieces.pop() if pieces[-1].finish_reason else None
                    yield from pieces
                elif event.name == "reset":
                    raise StreamReset(job_id)
                elif result is not None:
                    if result.error is not None:
                        raise JobFailed(result.error, job_id)
                    if not streamed:  # as under `best_of`, whose choices are known only at the end
                        yield from result.choices

    def cancel(self, job_id: str) -> Job:
        """A job that has already ended stays as it is."""
        return read_job(self._routes.cancel(job_id))

    def list(self, *, status: Status | None = None, model: str | None = None, user: str | None = None) -> Iterator[Job]:
        """Jobs without their requests and results, newest first, fetched as they are read.

        A user's key lists their own. An operator's lists everyone's, or those of `user`.
        """
        after = None
        while True:
            page = self._routes.jobs(_PAGE_SIZE, status, model, after, user)
            yield from map(read_job, page["data"])
            if not page["has_more"]:
                return
            after = page["data"][-1]["id"]

    def map(
        self, prompts: Iterable[Prompt], *, window: int = WINDOW, **options: Unpack[Options]
    ) -> Generator[Result, None, None]:
        """One result for each prompt, in order, with at most `window` jobs submitted and not yet read.

        A prompt that fails gives a result with an `error`. Closing the generator cancels the jobs that are left.
        A full queue is waited out, however long it takes.
        """
        if isinstance(prompts, str):
            raise TypeError("`map` takes many prompts, and would take each character for one. Use `submit`.")
        jobs = Window(self._routes, window)
        try:
            yield from jobs.run(make_submission(prompt, options) for prompt in prompts)
        finally:
            jobs.abandon()

    def predict(
        self,
        frame: Frame,
        *,
        input_column: Hashable,
        output_column: str,
        chat: bool = False,
        progress: bool | None = None,
        window: int = WINDOW,
        **options: Unpack[Options],
    ) -> Frame:
        """A copy of a pandas frame, or of a dict of columns, with each row's answer in `output_column`.

        A row that is empty or fails has none, and the reason in `{output_column}_error`. Reasoning and tool calls
        get columns of their own. The progress bar shows on a terminal or in a notebook, unless `progress` says
        otherwise. Ctrl-C cancels the jobs that are left.
        """
        return Predictor(self._routes, input_column, output_column, chat, window, options).predict(frame, progress)

    def predictor(
        self,
        *,
        input_column: str,
        output_column: str,
        chat: bool = False,
        window: int = WINDOW,
        **options: Unpack[Options],
    ) -> Callable[[Any], Any]:
        """`predict` as a function for Ray Data's `map_batches`. The model and options are checked here, once."""
        return Predictor(self._routes, input_column, output_column, chat, window, options)

    def run(
        self, flow: Flow, rows: Iterable[Any], *, name: str | None = None, window: int = WINDOW
    ) -> Generator[Row, None, None]:
        """Each row with the values of the flow's steps, in order, reading at most `window` rows ahead.

        Closing the generator cancels the jobs that are left, unless the run has a `name`. A later run under that name
        reuses the jobs of this one, however it ended.
        """
        return run_flow(self._routes, flow, rows, name, window)
