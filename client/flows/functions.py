"""The calls of a step that is a plain function."""

import time
from collections.abc import Callable

from ..records import Failure
from .crew import Crew
from .rows import Call, Outcome
from .schedule import Work
from .step import Step

Finish = Callable[[Work, list[Outcome]], None]


class FunctionCalls:
    def __init__(self, step: Step, finish: Finish, fail: Callable[[BaseException], None]) -> None:
        self._step = step
        self._finish = finish
        self._crew = Crew(step.width, fail)

    def start(self, work: Work) -> None:
        self._crew.give(lambda: self._finish(work, self._outcomes(work)))

    def stop(self) -> None:
        self._crew.close()

    def _outcomes(self, calls: list[Call]) -> list[Outcome]:
        started = time.monotonic()
        try:
            values = self._values(calls)
        except Exception as error:
            if len(calls) > 1:  # only the calls that fail alone are to blame
                return [outcome for call in calls for outcome in self._outcomes([call])]
            return [Outcome(error=raised(error), span=(started, time.monotonic()))]
        span = (started, time.monotonic())
        return [Outcome(value, span=span) for value in values]

    def _values(self, calls: list[Call]) -> list[object]:
        if self._step.batch is None:
            return [self._step.make(**calls[0].arguments)]
        values = self._step.make(**{name: [call.arguments[name] for call in calls] for name in calls[0].arguments})
        if isinstance(values, str) or len(values := list(values)) != len(calls):
            raise ValueError("With `batch`, a function returns a list as long as those that it was given.")
        return list(values)


def raised(error: Exception) -> Failure:
    return Failure(f"{type(error).__name__}: {error}", "function_raised")
