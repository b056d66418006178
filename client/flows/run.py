"""One run of a flow. The caller's thread reads and yields rows, while the executors' threads advance them."""

import threading
from collections import deque
from collections.abc import Generator, Iterable, Iterator, Mapping
from contextlib import closing, suppress
from typing import Any

from ...comm.http import Refused, TowlineError
from ..routes import Routes
from ..validation import check_window, check_with_coordinator
from .executors import FunctionExecutor, ModelExecutor
from .graph import Flow
from .resume import ResumeState
from .schedule import Outcome, Row, RowState, Schedule, Work


def run_flow(
    routes: Routes, flow: Flow, rows: Iterable[Any], name: str | None, window: int
) -> Generator[Row, None, None]:
    """Validates at once, and starts when the first row is asked for."""
    check_window(window)
    if isinstance(rows, str | Mapping):
        raise TypeError("`run` takes many rows. Put a single one in a list.")
    if hasattr(rows, "iloc") and hasattr(rows, "columns"):
        raise TypeError('A frame would be read as the names of its columns. Pass `frame.to_dict("records")`.')
    return _results(routes, flow, iter(rows), name, window, _check_models(routes, flow))


def _check_models(routes: Routes, flow: Flow) -> dict[str, list[str]]:
    """Returns, for each model, those that share nodes with it."""
    asking = [node for node in flow.nodes.values() if node.step.model]
    for node in asking:
        try:
            check_with_coordinator(routes, node.step.options, node.step.chat)
        except Refused as error:
            raise Refused(f"Step {node.name!r} cannot run: {error}", error.status, error.code, error.param) from None
    return {model["id"]: model["shares_nodes_with"] for model in routes.models()} if asking else {}


def _results(
    routes: Routes, flow: Flow, rows: Iterator[Any], name: str | None, window: int, conflicts: Mapping[str, list[str]]
) -> Generator[Row, None, None]:
    resume = ResumeState(routes, name) if name is not None and conflicts else None
    with closing(_Run(routes, flow, conflicts, resume)) as run:
        unread: deque[RowState] = deque()
        for number, row in enumerate(rows):
            values = row if isinstance(row, Mapping) else {flow.inputs[0]: row} if len(flow.inputs) == 1 else {}
            identity = resume.identify([values.get(input) for input in flow.inputs]) if resume else ""
            unread.append(RowState(flow, number, values, identity))
            run.admit(unread[-1])
            while unread and (len(unread) >= window or run.is_done(unread[0])):
                yield run.result(unread.popleft())
        while unread:
            yield run.result(unread.popleft())


class _Run:
    """One lock guards the schedule and its rows. Any thread that changes them starts the calls that are now ready."""

    def __init__(
        self, routes: Routes, flow: Flow, conflicts: Mapping[str, list[str]], resume: ResumeState | None
    ) -> None:
        self._resume = resume
        self._schedule = Schedule(flow, conflicts)
        self._changed = threading.Condition()
        self._error: BaseException | None = None
        self._closed = False
        self._steps = {
            name: ModelExecutor(routes, node.step, resume, self._finish, self._fail)
            if node.step.model
            else FunctionExecutor(node.step, self._finish, self._fail)
            for name, node in flow.nodes.items()
        }

    def admit(self, row: RowState) -> None:
        with self._changed:
            self._schedule.advance(row)
            self._start()

    def is_done(self, row: RowState) -> bool:
        """Raises what would fail every row, such as a coordinator that is gone for good."""
        with self._changed:
            if self._error is not None and not row.done:
                raise self._error
            return row.done

    def result(self, row: RowState) -> Row:
        with self._changed:
            self._schedule.awaited = row
            self._start()
            self._changed.wait_for(lambda: self.is_done(row))
            return row.result()

    def close(self) -> None:
        with self._changed:
            self._closed = True
        for step in self._steps.values():
            step.stop()
        if self._resume:  # a later run reuses the jobs
            self._resume.close()
            return
        with suppress(TowlineError):  # the coordinator cannot be reached
            for step in self._steps.values():
                if isinstance(step, ModelExecutor):
                    step.cancel()

    def _start(self) -> None:
        if not self._closed:
            for work in self._schedule.take():
                self._steps[work[0].node.name].start(work)

    def _finish(self, work: Work, outcomes: list[Outcome]) -> None:
        with self._changed:
            self._schedule.finish(work, outcomes)
            self._start()
            self._changed.notify()

    def _fail(self, error: BaseException) -> None:
        with self._changed:
            self._error = self._error or error
            self._changed.notify()
