"""A flow as its user describes it: steps, validated and sorted topologically."""

import inspect
import re
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass
from graphlib import CycleError, TopologicalSorter
from string import Formatter
from typing import Any, Unpack

from ..request import Options, asks_for_token_data
from ..validation import check_option_names, is_missing, suggest
from ..window import WINDOW


class Step:
    """Computes one value for each row from the inputs and steps that `make` names.

    `make` is a function, which names them as its parameters, or a template such as "Q: {question}". With a `model`,
    it makes the prompt, and the value is the answer's text. It is the whole `Choice` with `whole=True`, tools,
    logprobs or token ids, and a list of them with `n`.

    `each={"answer": "answers"}` calls the step for each `answer` in the list `answers`, and gives a list.
    `width` is the most calls under way at once. With `batch`, a function takes and returns lists of up to so many.
    """

    def __init__(
        self,
        make: str | Callable[..., Any],
        *,
        each: Mapping[str, str] | None = None,
        width: int | None = None,
        batch: int | None = None,
        chat: bool = False,
        whole: bool = False,
        **options: Unpack[Options],
    ) -> None:
        check_option_names(options)
        self.model = options.get("model") or None
        if self.model is None and (options or chat or whole):
            given = next(iter(options), "chat" if chat else "whole")
            raise ValueError(f"`{given}` is for a step that asks a model. Name it with `model=`.")
        if self.model is not None and batch is not None:
            raise ValueError("`batch` is for functions. A model batches its jobs itself, and `width` limits them.")
        if isinstance(make, str) and batch is not None:
            raise ValueError("`batch` is for functions, and not for a template.")
        for name, count in (("width", width), ("batch", batch)):
            if count is not None and count < 1:
                raise ValueError(f"`{name}` must be at least 1, not {count}.")
        if not isinstance(each, Mapping | None):
            raise TypeError('`each` gives a name to the items of a list, as in each={"answer": "answers"}.')
        self.each = dict(each or {})
        self.width = width or (WINDOW if self.model else 1)
        self.batch = batch
        self.chat = chat
        self.whole = whole or bool(options.get("tools")) or asks_for_token_data(options)
        self.options = options
        self.make = _template_function(make) if isinstance(make, str) else make
        # Each parameter's name, and whether it is required.
        self.parameters = dict.fromkeys(_fields(make), True) if isinstance(make, str) else _parameters(make)
        if unused := [name for name in self.each if name not in self.parameters]:
            raise ValueError(f"`each` calls the items {unused[0]!r}, but the step does not use that name.")


def _template_function(template: str) -> Callable[..., str]:
    def fill(**values: Any) -> str:
        for name, value in values.items():
            if is_missing(value):  # or a model would be asked about "nan"
                raise ValueError(f"{name!r} is empty.")
        return template.format_map(values)

    return fill


def _fields(template: str) -> Iterator[str]:
    for _, field, form, _ in Formatter().parse(template):
        if field is not None:
            name = re.split(r"[.\[]", field)[0]
            if not name or name.isdigit() or name[0] in "\"' ":
                raise ValueError(f"{{{field}}} in a template names no input or step. Write a plain brace twice.")
            yield name
            yield from _fields(form or "")


def _parameters(function: Callable[..., Any]) -> dict[str, bool]:
    if not callable(function) or inspect.iscoroutinefunction(function):
        raise TypeError(f"A step is made from a template or a plain function, not from {function!r}.")
    complaint = f"A step's function takes inputs and steps by name, which {function!r} cannot. Wrap it in a lambda."
    try:
        parameters = inspect.signature(function).parameters.values()
    except ValueError:  # some built-ins have no signature
        raise TypeError(complaint) from None
    if any(each.kind is each.POSITIONAL_ONLY and each.default is each.empty for each in parameters):
        raise TypeError(complaint)
    named = [each for each in parameters if each.kind in (each.POSITIONAL_OR_KEYWORD, each.KEYWORD_ONLY)]
    return {each.name: each.default is each.empty for each in named}


@dataclass(frozen=True, eq=False)
class Node:
    """A step with its dependencies resolved."""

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
        self.nodes: dict[str, Node] = {}  # in topological order
        for name in _topological_order(needs):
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


def _topological_order(needs: Mapping[str, list[str]]) -> list[str]:
    try:
        return list(TopologicalSorter(needs).static_order())
    except CycleError as error:
        first, *others = map(repr, reversed(error.args[1]))
        cycle = f"{first} needs {', which needs '.join(others)}"
        raise ValueError(f"The flow has a cycle, so none of these steps could start: {cycle}.") from None
