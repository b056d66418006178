"""A row on its way through a flow, and the calls that it needs."""

from collections.abc import Collection, Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any

from ..records import Failure
from .graph import Flow, Node


class Row(Mapping[str, Any]):
    """What went in, and the value of each step. A step that failed has none, nor have those that need it."""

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
    """One use of a step. Those of earlier rows sort first."""

    number: int
    item: int
    row: "Passage" = field(compare=False)
    node: Node = field(compare=False)
    arguments: Mapping[str, Any] = field(compare=False)


class Passage:
    """One row's state. `identity` is the same for this row in every run under one name."""

    def __init__(self, flow: Flow, number: int, values: Mapping[str, Any], identity: str = "") -> None:
        self.number = number
        self.identity = identity
        self._flow = flow
        self._values = {name: value for name, value in values.items() if name not in flow.nodes}
        self._errors: dict[str, Failure] = {}
        self._seconds: dict[str, float] = {}
        self._unstarted = dict(flow.nodes)
        self._outcomes: dict[str, dict[int, Outcome]] = {}  # of the steps under way
        self._counts: dict[str, int] = {}  # of their calls
        if lacking := [name for name in flow.inputs if name not in values]:
            self._unstarted.clear()
            self._errors[lacking[0]] = Failure(f"The row lacks the input {lacking[0]!r}.", "invalid_row")

    @property
    def done(self) -> bool:
        return not self._unstarted and not self._outcomes

    def advance(self) -> list[Call]:
        """The calls that have become possible."""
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
        if len(outcomes) == self._counts[call.node.name]:
            del self._outcomes[call.node.name]
            self._join(call.node, [outcomes[item] for item in sorted(outcomes)])

    def result(self) -> Row:
        """In the flow's order, and not in that in which its steps happened to end."""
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
            self._outcomes[node.name], self._counts[node.name] = {}, len(items)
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
