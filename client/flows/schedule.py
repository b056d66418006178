"""Each row's progress through a flow, and which calls start next. Pure state: no threads, sockets or clock.

Partial batches and model swaps are wasteful, so both are deferred until the reader is blocked on a row that needs
one. The window is then full, or the input has ended, and nothing would be gained by waiting for more rows.
"""

import heapq
from collections.abc import Collection, Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any

from ..records import Failure
from .graph import Flow, Node


class Row(Mapping[str, Any]):
    """The inputs, and each step's value. A failed step has none, nor have the steps that depend on it."""

    def __init__(self, values: Mapping[str, Any], error: Failure | None, seconds: Mapping[str, float]) -> None:
        self._values = values
        self.error = error
        self.seconds = seconds  # for each step that ran, from its first start to its last end

    def __getitem__(self, name: str) -> Any:
        if name not in self._values and self.error is not None:
            raise KeyError(f"This row has no {name!r}. {self.error.message}")
        return self._values[name]

    def __iter__(self) -> Iterator[str]:
        return iter(self._values)

    def __len__(self) -> int:
        return len(self._values)

    def __repr__(self) -> str:
        return f"Row({self._values!r}, error={self.error!r})"


@dataclass(frozen=True)
class Outcome:
    value: Any = None
    error: Failure | None = None
    span: tuple[float, float] | None = None  # when it started and ended, on one clock for all of a step's calls


@dataclass(frozen=True, order=True)
class Call:
    """One invocation of a step. Those of earlier rows sort first."""

    number: int  # of its row
    item: int  # its index in an `each` list
    row: "RowState" = field(compare=False)
    node: Node = field(compare=False)
    arguments: Mapping[str, Any] = field(compare=False)


class RowState:
    """One row's progress. `identity` is the same for this row in every run under one name."""

    def __init__(self, flow: Flow, number: int, values: Mapping[str, Any], identity: str = "") -> None:
        self.number = number
        self.identity = identity
        self._flow = flow
        self._values = {name: value for name, value in values.items() if name not in flow.nodes}
        self._errors: dict[str, Failure] = {}
        self._seconds: dict[str, float] = {}
        self._unstarted = dict(flow.nodes)
        self._outcomes: dict[str, dict[int, Outcome]] = {}  # of the running steps
        self._num_calls: dict[str, int] = {}
        if lacking := [name for name in flow.inputs if name not in values]:
            self._unstarted.clear()
            self._errors[lacking[0]] = Failure(f"The row lacks the input {lacking[0]!r}.", "invalid_row")

    @property
    def done(self) -> bool:
        return not self._unstarted and not self._outcomes

    def advance(self) -> list[Call]:
        """Returns the calls whose inputs have become ready."""
        calls: list[Call] = []
        for node in list(self._unstarted.values()):
            if not node.upstream.isdisjoint(self._errors):
                del self._unstarted[node.name]
            elif all(source in self._values for source in node.sources.values()):
                del self._unstarted[node.name]
                calls += self._start(node)
        return calls

    def record(self, call: Call, outcome: Outcome) -> None:
        outcomes = self._outcomes[call.node.name]
        outcomes[call.item] = outcome
        if len(outcomes) == self._num_calls[call.node.name]:
            del self._outcomes[call.node.name]
            self._join(call.node, [outcomes[item] for item in sorted(outcomes)])

    def result(self) -> Row:
        """Values are in the flow's order, not in the order in which the steps finished."""
        steps = self._flow.nodes
        names = [name for name in self._values if name not in steps] + [name for name in steps if name in self._values]
        return Row(
            values={name: self._values[name] for name in names},
            error=next((self._errors[name] for name in (*self._flow.inputs, *steps) if name in self._errors), None),
            seconds={name: self._seconds[name] for name in steps if name in self._seconds},
        )

    def _start(self, node: Node) -> list[Call]:
        whole = {parameter: self._values[source] for parameter, source in node.sources.items()}
        items = _fan_out(node, whole)
        if isinstance(items, Failure):
            self._join(node, [Outcome(error=items)])
            return []
        if items:
            self._outcomes[node.name], self._num_calls[node.name] = {}, len(items)
        else:
            self._join(node, [])
        return [Call(self.number, item, self, node, arguments) for item, arguments in enumerate(items)]

    def _join(self, node: Node, outcomes: list[Outcome]) -> None:
        if spans := [outcome.span for outcome in outcomes if outcome.span]:
            self._seconds[node.name] = max(end for _, end in spans) - min(start for start, _ in spans)
        if error := next((outcome.error for outcome in outcomes if outcome.error), None):
            self._errors[node.name] = Failure(f"Step {node.name!r} failed: {error.message}", error.code)
        else:
            self._values[node.name] = [outcome.value for outcome in outcomes] if node.step.each else outcomes[0].value


def _fan_out(node: Node, whole: dict[str, Any]) -> list[dict[str, Any]] | Failure:
    each = node.step.each
    if not each:
        return [whole]
    for name, source in each.items():
        if isinstance(whole[name], str | bytes | Mapping) or not isinstance(whole[name], Collection):
            kind = type(whole[name]).__name__
            return Failure(f"`each` needs a list, but {source!r} is of type {kind}.", "invalid_row")
    lists = [whole[name] for name in each]
    if len(set(map(len, lists))) > 1:
        lengths = " and ".join(f"{source!r} has {len(whole[name])}" for name, source in each.items())
        return Failure(f"`each` needs lists of one length, but {lengths}.", "invalid_row")
    return [whole | dict(zip(each, items, strict=True)) for items in zip(*lists, strict=True)]


Work = list[Call]  # one call, or a batch of them. Each counts once against its step's `width`


@dataclass
class _StepQueue:
    node: Node
    calls: list[Call] = field(default_factory=list)  # a heap
    num_running: int = 0

    def take(self, partial: bool) -> list[Work]:
        step, taken = self.node.step, []
        size = step.batch or 1
        while self.num_running < step.width and len(self.calls) >= (1 if partial else size):
            taken.append([heapq.heappop(self.calls) for _ in range(min(size, len(self.calls)))])
            self.num_running += 1
        return taken


class Schedule:
    """`conflicts` maps each model to those that share nodes with it, and so cannot be loaded at the same time."""

    def __init__(self, flow: Flow, conflicts: Mapping[str, Collection[str]]) -> None:
        self.awaited: RowState | None = None  # the oldest row, once the reader is blocked on it
        self._queues = {name: _StepQueue(node) for name, node in flow.nodes.items()}
        self._conflicts = conflicts
        self._active_models: set[str] = set()  # no two of them conflict

    def advance(self, row: RowState) -> None:
        for call in row.advance():
            heapq.heappush(self._queues[call.node.name].calls, call)

    def finish(self, work: Work, outcomes: list[Outcome]) -> None:
        self._queues[work[0].node.name].num_running -= 1
        for call, outcome in zip(work, outcomes, strict=True):
            call.row.record(call, outcome)
            self.advance(call.row)

    def take(self) -> list[Work]:
        taken = self._take_ready()
        for queue in self._queues.values():
            if queue.calls and queue.calls[0].row is self.awaited:
                model = queue.node.step.model
                taken += self._take_partial(queue) if model is None else self._swap_to(model)
        return taken

    def _take_ready(self) -> list[Work]:
        taken = []
        for queue in self._queues.values():
            model = queue.node.step.model
            if queue.calls and (model is None or not self._blocking_models(model)):
                self._active_models |= {model} if model else set()
                taken += queue.take(partial=False)
        return taken

    def _take_partial(self, queue: _StepQueue) -> list[Work]:
        return queue.take(partial=True) if self._idle(queue.node.upstream) else []

    def _swap_to(self, model: str) -> list[Work]:
        """Swaps to `model`, but only after the conflicting models have done all the work that can reach them."""
        leaving = self._blocking_models(model)
        theirs = [queue.node for queue in self._queues.values() if queue.node.step.model in leaving]
        feeding = {name for node in theirs for name in (node.name, *node.upstream)}
        taken = []
        for name, queue in self._queues.items():
            if name in feeding and queue.node.step.batch:
                taken += self._take_partial(queue)
        if self._idle(feeding):
            self._active_models = (self._active_models - leaving) | {model}
            taken += self._take_ready()
        return taken

    def _blocking_models(self, model: str) -> set[str]:
        return self._active_models.intersection(self._conflicts[model])

    def _idle(self, steps: Iterable[str]) -> bool:
        return not any(self._queues[name].num_running for name in steps)
