"""Finds a model's dialect: its template writes a call, and the dialect that reads it back is the one."""

import json
import re
from collections.abc import Callable, Collection, Iterator, Mapping
from dataclasses import dataclass
from itertools import product
from typing import Any

from ..errors import ApiError
from .events import Call, Content
from .parser import parse
from .records import Dialect, ReasoningMarks
from .registry import DIALECTS, REASONING
from .render import render_calls
from .reply_format import make_format

# Takes messages and the template's variables (`tools`, `add_generation_prompt`). Raises `ApiError` if it refuses them.
Render = Callable[[list[dict[str, Any]], Mapping[str, Any]], str]

_NAME = "probe_tool"
_ARGUMENTS: dict[str, Any] = {"count": 7, "text": "probe words"}
_SCHEMA = {
    "type": "object",
    "properties": {
        "count": {"type": "integer", "description": "A number."},
        "text": {"type": "string", "description": "A text."},
    },
    "required": ["count", "text"],
}
_TOOLS = [{"type": "function", "function": {"name": _NAME, "description": "A probe.", "parameters": _SCHEMA}}]
_CALL = Call(_NAME, json.dumps(_ARGUMENTS))
_QUESTION = {"role": "user", "content": "A question."}
_ANSWER = "8041793"  # starts as no mark does
_BRACKETED = re.compile(r"<[^<>]+>|\[[/\w]+\]")
_REMEDY = "If the model has one of the known dialects, name it with the worker's `--tool-parser`."


@dataclass(frozen=True, kw_only=True)
class Detection:
    dialect: Dialect | None = None
    reason: str | None = None  # why there is no dialect, in sentences for the user
    reasoning: ReasoningMarks | None = None
    lists_tools: bool = False  # the template shows the model its `tools`
    renders_calls: bool = False  # if not, earlier calls must be written into `content` with `render_calls`
    arguments_as_text: bool = False  # the template takes a call's arguments as JSON text, not as an object


def detect(render: Render, added_tokens: Collection[str], source: str, named: str | None = None) -> Detection:
    """`source` is the template's text, and `named` a dialect that the operator chose."""
    prompt = _try(render, [_QUESTION], add_generation_prompt=True)
    answered = _try(render, [_QUESTION, {"role": "assistant", "content": _ANSWER}])
    reasoning = _reasoning(f"{source}\0{prompt}\0{answered.replace(_ANSWER, '')}", added_tokens)
    lists_tools = _NAME in prompt

    def found(dialect: Dialect, renders_calls: bool, as_text: bool = False) -> Detection:
        return Detection(
            dialect=dialect,
            reasoning=REASONING[dialect.reasoning] if dialect.reasoning else reasoning,
            lists_tools=lists_tools,
            renders_calls=renders_calls,
            arguments_as_text=as_text,
        )

    def refused(reason: str) -> Detection:
        return Detection(reason=reason, reasoning=reasoning, lists_tools=lists_tools)

    if named is not None and named not in DIALECTS:
        return refused(f"The worker's `--tool-parser` is {named!r}, which is none of {', '.join(DIALECTS)}.")
    candidates = [DIALECTS[named]] if named else [each for each in DIALECTS.values() if _goes_with(each, reasoning)]
    shown: list[bool] = []  # for each rendering with the call in it, whether it had the arguments as text
    # Some templates show a call only if there is no content, so a turn with both would lose its call.
    for content, as_text in product(("", None), (False, True)):
        texts = {form: _with_call(render, content, form, as_text) for form in {each.history_id for each in candidates}}
        fits = [each for each in candidates if _reads_back(each, reasoning, texts[each.history_id], prompt, answered)]
        if fits:  # some differ only in whitespace, or read each other's calls
            best = max(fits, key=lambda each: _likeness(each, texts[each.history_id]))
            return found(best, content is not None, as_text)
        if content is not None and any(_ARGUMENTS["text"] in text for text in texts.values()):
            shown.append(as_text)
    if named:
        return found(candidates[0], bool(shown), shown == [True])
    if shown:
        return refused(f"The model's chat template writes tool calls in a form that Towline cannot read. {_REMEDY}")
    if not lists_tools:
        return refused(f"The model's chat template has no place for tools. {_REMEDY}")
    if dialect := _by_marks(prompt, added_tokens):
        return found(dialect, False)
    return refused(f"The model's chat template lists tools, but does not show how the model calls one. {_REMEDY}")


def _try(render: Render, messages: list[dict[str, Any]], add_generation_prompt: bool = False) -> str:
    """Empty if the template refuses the messages."""
    try:
        return render(messages, {"tools": _TOOLS, "add_generation_prompt": add_generation_prompt})
    except ApiError:
        return ""


def _with_call(render: Render, content: str | None, id_form: str | None, as_text: bool) -> str:
    id = (id_form or "call00000").format(name=_NAME, index=0)
    function = {"name": _NAME, "arguments": _CALL.arguments if as_text else _ARGUMENTS}
    calls = [{"id": id, "type": "function", "function": function}]
    return _try(render, [_QUESTION, {"role": "assistant", "content": content, "tool_calls": calls}])


def _goes_with(dialect: Dialect, reasoning: ReasoningMarks | None) -> bool:
    """Where a reply is made of messages, they hold the calls, whatever the dialect."""
    return reasoning is None or not reasoning.channels or dialect.reasoning == reasoning.name


def _likeness(dialect: Dialect, text: str) -> tuple[bool, bool]:
    return render_calls(dialect, [_CALL]) in text, dialect.around(_NAME)[0] in text


def _reads_back(dialect: Dialect, reasoning: ReasoningMarks | None, text: str, *others: str) -> bool:
    """Whether the assistant's turn in `text` is the probe's call, with no content before it."""
    for start in _turn_starts(text, others):
        events = parse(make_format(dialect, reasoning, {_NAME: _SCHEMA}, text[:start]), text[start:])
        first = next((event for event in events if isinstance(event, Call | Content)), None)
        # Some templates write every value as a string.
        if isinstance(first, Call) and first.name == _NAME and _values(first) == _values(_CALL):
            return True
    return False


def _values(call: Call) -> dict[str, str]:
    return {key: str(value) for key, value in json.loads(call.arguments).items()}


def _turn_starts(text: str, others: tuple[str, ...]) -> Iterator[int]:
    """Where `text` parts from other renderings of the same question. Two marks may start alike, as `<t` does."""
    for other in others:
        shared = text[: next((at for at, each in enumerate(other) if not text.startswith(each, at)), len(other))]
        yield len(shared)
        if shared.rfind("<") > shared.rfind(">"):
            yield shared.rfind("<")


def _by_marks(prompt: str, added_tokens: Collection[str]) -> Dialect | None:
    """The dialect whose marks are all in the prompt, or else in the vocabulary; of several, the one with the most."""
    marks = {
        dialect: _bracketed(*dialect.marks) - _bracketed(*dialect.other_openings, dialect.id_mark)
        for dialect in DIALECTS.values()
        if not dialect.bare
    }
    for text in (prompt, "\0".join(added_tokens)):
        if fits := [dialect for dialect, own in marks.items() if own and all(mark in text for mark in own)]:
            return max(fits, key=lambda dialect: len(marks[dialect]))
    return None


def _reasoning(template: str, added_tokens: Collection[str]) -> ReasoningMarks | None:
    for text in (template, "\0".join(added_tokens)):
        for marks in REASONING.values():
            # Only an empty answer shows that its marks are not those of something else, such as a tool's result.
            signs = {marks.close, marks.answer_open + marks.answer_close}
            if all(sign in text for sign in (_bracketed(*signs) if marks.channels else signs)):
                return marks
    return None


def _bracketed(*forms: str) -> set[str]:
    return {mark for form in forms for mark in _BRACKETED.findall(form)}
