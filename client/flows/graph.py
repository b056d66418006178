"""A flow: steps, checked and put in an order in which they can run."""

from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from graphlib import CycleError, TopologicalSorter
from typing import Any

from ..checks import suggest
from .step import Step


@dataclass(frozen=True, eq=False)
class Node:
    """A step in its place in a flow."""

    name: str
    step: Step
    sources: Mapping[str, str]  # for each of its parameters, the input or step that fills it
    upstream: frozenset[str]  # the steps that it needs, directly or not


class Flow:
    """Steps by name, in any order, over rows that hold `inputs`. A bare function or template is a step too."""

    def __init__(self, *, inputs: str | Iterable[str], steps: Mapping[str, Step | str | Callable[..., Any]]) -> None:
        self.inputs = (inputs,) if isinstance(inputs, str) else tuple(inputs)
        if not isinstance(steps, Mapping) or not steps:
            raise ValueError("`steps` is a dict of at least one step, by name.")
        if both := [name for name in self.inputs if name in steps]:
            raise ValueError(f"{both[0]!r} is both an input and a step. Give the step another name.")
        made = {name: step if isinstance(step, Step) else Step(step) for name, step in steps.items()}
        sources = {name: _sources(name, step, [*self.inputs, *made]) for name, step in made.items()}
        needs = {name: [source for source in sources[name].values() if source in made] for name in made}
        self.nodes: dict[str, Node] = {}  # each after those that it needs
        for name in _in_order(needs):
            upstream = frozenset(needs[name]).union(*(self.nodes[need].upstream for need in needs[name]))
            self.nodes[name] = Node(name, made[name], sources[name], upstream)


def _sources(name: str, step: Step, known: list[str]) -> dict[str, str]:
    sources = {}
    for parameter, required in step.parameters.items():
        source = step.each.get(parameter, parameter)
        if source in known:
            sources[parameter] = source
        elif required or parameter in step.each:
            remedy = suggest(source, [other for other in known if other != name])
            raise ValueError(f"Step {name!r} needs {source!r}, which is neither an input nor a step. {remedy}")
    return sources


def _in_order(needs: Mapping[str, list[str]]) -> list[str]:
    try:
        return list(TopologicalSorter(needs).static_order())
    except CycleError as error:
        first, *others = map(repr, reversed(error.args[1]))
        cycle = f"{first} needs {', which needs '.join(others)}"
        raise ValueError(f"The flow has a cycle, so none of these steps could start: {cycle}.") from None
