"""Finds a form of a chat from which a template drops nothing: no message, call, result or tool.

A chat goes as it is if it can. A form only rearranges a chat and adds fixed text, so it is applied as a part of
rendering: to the real chat, to the masked one of `control_tokens`, and to one with tags for texts.
"""

import json
import re
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass
from functools import cached_property, partial
from itertools import count, groupby, product, starmap
from typing import Any

from ..dialects.detect import Detection
from ..dialects.events import Call
from ..dialects.records import HARMONY_PREAMBLE
from ..dialects.render import describe_tools, render_calls
from ..errors import ApiError, bad_request
from .chat_template import QUESTION, TAG, TAGS, ChatTemplate, Turn, unguessable

Step = Callable[[list[Turn]], list[Turn]]

_NO_PARAMETERS = {"type": "object", "properties": {}}
_ANSWER = {"role": "assistant", "content": "An answer."}


@dataclass(frozen=True)
class TextPlace:
    """Where a model writes the text beside its calls: between `before` and `after`, in front of `opening`."""

    opening: str  # what a template writes up to the first call's name
    before: str = ""
    after: str = ""

    def render(self, turns: list[Turn], render: Callable[[list[Turn]], str]) -> str:
        """The template gets no such text. A number before the first call's name shows where it goes."""
        key = unguessable()

        def numbered(index: int, turn: Turn) -> Turn:
            if "tool_calls" not in turn or not turn["content"]:
                return turn
            first, *rest = turn["tool_calls"]
            function = first["function"] | {"name": f"{key}{index:07}{first['function']['name']}"}
            return turn | {"content": "", "tool_calls": [_with_function(first, function), *rest]}

        def with_text(match: re.Match[str]) -> str:  # a result may repeat the name
            return f"{self.before}{turns[int(match[2])]['content']}{self.after}{self.opening}" if match[1] else ""

        text = render(list(starmap(numbered, enumerate(turns))))
        return re.sub(f"({re.escape(self.opening)})?{key}([0-9]{{7}})", with_text, text)


@dataclass(frozen=True)
class Form:
    template: ChatTemplate
    steps: tuple[Step, ...]
    list_tools: Callable[[list[Any]], str] | None = None  # in a system message, in place of the template's own list
    fills_tools: bool = False
    text_place: TextPlace | None = None

    def render(self, turns: list[Turn], variables: Mapping[str, Any], originals: Mapping[str, str] = {}) -> str:
        if tools := variables.get("tools"):
            if self.list_tools:
                turns, tools = _with_system(turns, self.list_tools(tools)), None
            elif self.fills_tools:
                tools = [_with_function(tool, _filled(tool["function"])) for tool in tools]
            variables = {**variables, "tools": tools}
        for step in self.steps:
            turns = step(turns)
        render = partial(self.template.render, variables=variables, originals=originals)
        return self.text_place.render(turns, render) if self.text_place else render(turns)


class FormFinder:
    """Never changes, so any thread may use it."""

    def __init__(self, template: ChatTemplate, detection: Detection) -> None:
        self._template = template
        self._detection = detection

    def find(self, turns: list[Turn], variables: Mapping[str, Any]) -> Form:
        has_calls = any("tool_calls" in turn or turn["role"] == "tool" for turn in turns)
        is_plain = not (has_calls or variables.get("tools") or any(turn["role"] == "developer" for turn in turns))
        refusal: ApiError | None = None
        for form in self._forms(turns, has_calls, variables.get("tools", [])):
            try:
                dropped = self._dropped(form, turns, variables)
            except ApiError as error:
                # A template's own refusal stands, unless it may be of something that another form does without.
                if refusal is None and is_plain:
                    raise
                refusal = refusal or error
                continue
            if dropped is None:
                return form
            refusal = refusal or dropped
        assert refusal is not None
        raise refusal

    def _forms(self, turns: list[Turn], has_calls: bool, tools: list[Any]) -> Iterator[Form]:
        """Each changes no more than it must, so that a chat's earlier turns look as they did before."""
        systems = list(self._system_steps(turns, bool(tools)))
        calls = self._call_steps if has_calls else ()
        form = partial(Form, self._template, text_place=self._text_place if has_calls else None)
        if self._detection.lists_tools or not tools:
            fillings = {False, any(_filled(tool["function"]) != tool["function"] for tool in tools)}
            for fills, own, steps in product(sorted(fillings), dict.fromkeys([(), calls]), systems):
                yield form(steps + own, fills_tools=fills)
        if tools and self._detection.dialect is not None:
            describe = partial(describe_tools, self._detection.dialect)
            yield from (form(steps + calls, describe) for steps in systems)

    def _system_steps(self, turns: list[Turn], has_tools: bool) -> Iterator[tuple[Step, ...]]:
        # OpenAI renamed "system" to "developer". Most templates know only the old name.
        roles = {turn["role"] for turn in turns}
        if "developer" in self._template.constants and "developer" in roles:
            yield ()
        yield (_without_developer,)
        if has_tools or roles & {"system", "developer"}:
            yield (_without_developer, _one_system)
            yield (_without_developer, _without_system)

    @cached_property
    def _call_steps(self) -> tuple[Step, ...]:
        """What the template needs done to calls and results, found with chats of our own."""
        steps: list[Step] = []

        def shows(text: str, num_calls: int, tag: int) -> bool:
            turns = [*self._probe_chat(text, num_calls), _ANSWER]
            for step in steps:
                turns = step(turns)
            return TAG.format(tag) in self._template.probe([*turns, QUESTION])

        if not self._detection.renders_calls and self._detection.dialect is not None:
            steps.append(self._calls_in_content)
        if not shows("", 1, tag=2):
            steps.append(_results_from_user)
        if not shows("", 2, tag=1):
            steps.insert(0, _one_call_a_turn)
        if self._text_place is None and not shows(TAG.format(3), 1, tag=3):
            steps.insert(0, _text_before_calls)
        if not self._template.probe([QUESTION, QUESTION]):
            takes_empty = self._template.probe([QUESTION, _ANSWER | {"content": ""}, QUESTION])
            steps.append(partial(_alternating, blank="" if takes_empty else " "))
        return tuple(steps)

    @cached_property
    def _text_place(self) -> TextPlace | None:
        """For templates that spoil a chat over the text beside calls.

        Gemma's writes it after the results and ends the turn, so the reply would be in none. Harmony's has no place for
        it, and would take a turn of its own for the final answer and drop all the reasoning before that.
        """
        dialect, marks = self._detection.dialect, self._detection.reasoning
        text = self._template.probe(self._probe_chat(TAG.format(3), 1))
        if marks and marks.channels:
            place = TextPlace(" to=functions.", HARMONY_PREAMBLE, marks.close)
        elif dialect and 0 <= text.find(TAG.format(2)) < text.find(TAG.format(3)):
            place = TextPlace(dialect.section_open + dialect.open)
        else:
            return None
        return place if f"{place.opening}probe" in text else None

    def _probe_chat(self, text: str, num_calls: int) -> list[Turn]:
        calls = [self._probe_call(number) for number in range(num_calls)]
        result = {"role": "tool", "content": TAG.format(2), "name": "probe"}
        results = [result | {"tool_call_id": call["id"]} for call in calls]
        return [QUESTION, {"role": "assistant", "content": text, "tool_calls": calls}, *results]

    def _probe_call(self, number: int) -> dict[str, Any]:
        dialect = self._detection.dialect
        id = ((dialect and dialect.history_id) or "{index:09}").format(name="probe", index=number)
        return {"id": id, "type": "function", "function": {"name": "probe", "arguments": self._tagged(number)}}

    def _tagged(self, number: int) -> object:
        """A call's arguments."""
        arguments = {"value": TAG.format(number)}
        return json.dumps(arguments) if self._detection.arguments_as_text else arguments

    def _calls_in_content(self, turns: list[Turn]) -> list[Turn]:
        def written(turn: Turn) -> Turn:
            assert self._detection.dialect is not None
            functions = (call["function"] for call in turn["tool_calls"])
            calls = [Call(function["name"], _as_text(function["arguments"])) for function in functions]
            text = turn["content"] and turn["content"] + self._detection.dialect.lead
            return _without(turn, "tool_calls") | {"content": text + render_calls(self._detection.dialect, calls)}

        return [written(turn) if "tool_calls" in turn else turn for turn in turns]

    def _dropped(self, form: Form, turns: list[Turn], variables: Mapping[str, Any]) -> ApiError | None:
        """The error for the first thing that has no part in the rendered text."""
        numbers = count(len(turns))  # of tags. A message's content has the message's index
        params: dict[int, str] = {}

        def retagged(items: list[Any], param: str, field: str, tag: Callable[[int], object]) -> list[Any]:
            own = {next(numbers): item for item in items}
            params.update({number: f"{param}.{index}" for index, number in enumerate(own)})
            return [_with_function(item, item["function"] | {field: tag(number)}) for number, item in own.items()]

        if tools := variables.get("tools"):
            variables = {**variables, "tools": retagged(tools, "tools", "name", TAG.format)}
        turns = list(turns)
        for index, turn in enumerate(turns):
            if calls := turn.get("tool_calls"):
                tagged_calls = retagged(calls, f"messages.{index}.tool_calls", "arguments", self._tagged)
                turns[index] = turn | {"tool_calls": tagged_calls}

        def tagged(indices: Iterable[int]) -> str:
            tags = {index: {"content": TAG.format(index)} for index in indices}
            return form.render([turn | tags.get(index, {}) for index, turn in enumerate(turns)], variables)

        missing = {index for index, turn in enumerate(turns) if turn["content"].strip() or turn["role"] == "tool"}
        try:
            text = tagged(missing)
        except ApiError:
            text = tagged(())  # raises if the fault is not with the tags
        shown = {int(match[1]) for match in TAGS.finditer(text)}
        if lost := params.keys() - shown:
            param = params[min(lost)]
            why = self._detection.reason or "Write it as text in a message."
            return bad_request(f"The model's chat template leaves out `{param}`. {why}", param)
        missing -= shown
        # A template that shows a part of each content may lose the tags alone.
        text = tagged(()) if missing else ""
        for role in dict.fromkeys(turns[index]["role"] for index in sorted(missing)):
            suspects = [index for index in missing if turns[index]["role"] == role]
            try:
                if tagged(suspects) == text:
                    param = f"messages.{min(suspects)}"
                    message = f"The model's chat template leaves out `{param}`, of role {role}."
                    return bad_request(f"{message} Move its text into another message.", param)
            except ApiError:  # then the template reads them
                continue
        return None


def _as_text(value: object) -> str:
    return value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)


def _without(turn: Turn, key: str) -> Turn:
    return {name: value for name, value in turn.items() if name != key}


def _with_function(item: dict[str, Any], function: dict[str, Any]) -> dict[str, Any]:
    return item | {"function": function}


def _filled(function: dict[str, Any]) -> dict[str, Any]:
    """With what OpenAI lets a tool leave out, but some templates need."""
    parameters = function.get("parameters", {})
    parameters = parameters | {key: value for key, value in _NO_PARAMETERS.items() if key not in parameters}
    return function | {"description": function.get("description", ""), "parameters": parameters}


def _joined(turns: list[Turn], role: str) -> Turn:
    own = next((turn for turn in turns if turn["role"] == role), {})
    return own | {"role": role, "content": "\n\n".join(turn["content"] for turn in turns if turn["content"])}


def _with_system(turns: list[Turn], text: str) -> list[Turn]:
    added = {"role": "system", "content": text}
    if turns[0]["role"] in ("system", "developer"):
        return [_joined([turns[0], added], turns[0]["role"]), *turns[1:]]
    return [added, *turns]


def _without_developer(turns: list[Turn]) -> list[Turn]:
    return [turn | {"role": "system"} if turn["role"] == "developer" else turn for turn in turns]


def _one_system(turns: list[Turn]) -> list[Turn]:
    system = [turn for turn in turns if turn["role"] == "system"]
    return [_joined(system, "system"), *(turn for turn in turns if turn["role"] != "system")] if system else turns


def _without_system(turns: list[Turn]) -> list[Turn]:
    """Each system message stays where it is, as a part of the user's turn beside it."""
    result: list[Turn] = []
    for _, group in groupby(turns, key=lambda turn: turn["role"] in ("system", "user")):
        run = list(group)
        result += [_joined(run, "user")] if any(turn["role"] == "system" for turn in run) else run
    return result


def _text_before_calls(turns: list[Turn]) -> list[Turn]:
    result: list[Turn] = []
    for turn in turns:
        if "tool_calls" in turn and turn["content"].strip():
            result.append({"role": "assistant", "content": turn["content"]})
        result.append(turn | {"content": ""} if "tool_calls" in turn else turn)
    return result


def _one_call_a_turn(turns: list[Turn]) -> list[Turn]:
    """Each call gets a turn, with its result after it. Results are in the order of their calls."""
    result: list[Turn] = []
    waiting: list[Turn] = []  # the next one last
    for turn in turns:
        if turn["role"] != "tool":
            result += reversed(waiting)
            first, *rest = turn.get("tool_calls", [None])
            result.append(turn | {"tool_calls": [first]} if rest else turn)
            waiting = [{"role": "assistant", "content": "", "tool_calls": [call]} for call in reversed(rest)]
            continue
        while waiting and not _answers(turn, result[-1]):
            result.append(waiting.pop())
        result.append(turn)
    return result + waiting[::-1]


def _answers(result: Turn, turn: Turn) -> bool:
    return "tool_calls" in turn and result["tool_call_id"] in (turn["tool_calls"][0]["id"], "")


def _results_from_user(turns: list[Turn]) -> list[Turn]:
    result: list[Turn] = []
    for is_result, run in groupby(turns, key=lambda turn: turn["role"] == "tool"):
        if is_result:
            texts = (f"<tool_response>\n{turn['content']}\n</tool_response>" for turn in run)
            result.append({"role": "user", "content": "\n".join(texts)})
        else:
            result += run
    return result


def _alternating(turns: list[Turn], blank: str) -> list[Turn]:
    """An empty turn parts two of one role, for templates that insist. They do not count calls and results."""
    result: list[Turn] = []
    due, other = "user", "assistant"
    for turn in turns:
        if turn["role"] in (due, other) and "tool_calls" not in turn:
            if turn["role"] == due:
                due, other = other, due
            else:
                result.append({"role": due, "content": blank})
        result.append(turn)
    return result
