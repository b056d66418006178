"""Finds a model's dialect: its template writes a call, and the dialect that reads it back is the one."""

import json
import re
from collections.abc import Callable, Collection, Iterator, Mapping
from dataclasses import dataclass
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
_ARGUMENTS = {"count": 7, "text": "probe words"}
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
    reasoning = _reasoning(f"{source}\0{prompt}\0{answered}", added_tokens)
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
    candidates = [DIALECTS[named]] if named else list(DIALECTS.values())
    called = {
        (form, as_text): _with_call(render, form, as_text)
        for form in {dialect.history_id for dialect in candidates}
        for as_text in (False, True)
    }
    for as_text in (False, True):
        texts = {dialect: called[dialect.history_id, as_text] for dialect in candidates}
        fits = [each for each, text in texts.items() if _reads_back(each, reasoning, text, prompt, answered)]
        if fits:  # some differ only in whitespace
            return found(max(fits, key=lambda each: render_calls(each, [_CALL]) in texts[each]), True, as_text)
    forms = [as_text for (_, as_text), text in called.items() if _ARGUMENTS["text"] in text]
    if named:
        return found(candidates[0], bool(forms), bool(forms) and all(forms))
    if forms:
        return refused(f"The model's chat template writes tool calls in a form that Towline cannot read. {_REMEDY}")
    if not lists_tools:
        return refused("The model's chat template has no place for tools, so the model would never see them.")
    if dialect := _by_marks(prompt, added_tokens):
        return found(dialect, False)
    return refused(f"The model's chat template lists tools, but does not show how the model calls one. {_REMEDY}")


def _try(render: Render, messages: list[dict[str, Any]], add_generation_prompt: bool = False) -> str:
    """Empty if the template refuses the messages."""
    try:
        return render(messages, {"tools": _TOOLS, "add_generation_prompt": add_generation_prompt})
    except ApiError:
        return ""


def _with_call(render: Render, id_form: str | None, as_text: bool) -> str:
    id = (id_form or "call00000").format(name=_NAME, index=0)
    function = {"name": _NAME, "arguments": _CALL.arguments if as_text else _ARGUMENTS}
    call = {"role": "assistant", "content": "", "tool_calls": [{"id": id, "type": "function", "function": function}]}
    return _try(render, [_QUESTION, call])


def _reads_back(dialect: Dialect, reasoning: ReasoningMarks | None, text: str, *others: str) -> bool:
    """Whether the assistant's turn in `text` is the probe's call, with no content before it."""
    for start in _turn_starts(text, others):
        events = parse(make_format(dialect, reasoning, {_NAME: _SCHEMA}, text[:start]), text[start:])
        first = next((event for event in events if isinstance(event, Call | Content)), None)
        if isinstance(first, Call) and (first.name, json.loads(first.arguments)) == (_NAME, _ARGUMENTS):
            return True
    return False


def _turn_starts(text: str, others: tuple[str, ...]) -> Iterator[int]:
    """Where `text` parts from other renderings of the same question. Two marks may start alike, as `<t` does."""
    for other in others:
        shared = text[: next((at for at, each in enumerate(other) if not text.startswith(each, at)), len(other))]
        yield len(shared)
        if shared.rfind("<") > shared.rfind(">"):
            yield shared.rfind("<")


def _by_marks(prompt: str, added_tokens: Collection[str]) -> Dialect | None:
    """The dialect whose marks are all in the prompt, or else in the vocabulary; of several, the one with the most."""
    for text in (prompt, "\0".join(added_tokens)):
        marks = {dialect: _bracketed(*dialect.marks) for dialect in DIALECTS.values() if not dialect.bare}
        for dialect in marks:
            marks[dialect] -= _bracketed(*dialect.other_openings, dialect.id_mark)
        fits = [dialect for dialect, own in marks.items() if own and all(mark in text for mark in own)]
        if fits:
            return max(fits, key=lambda dialect: len(marks[dialect]))
    return None


def _reasoning(template: str, added_tokens: Collection[str]) -> ReasoningMarks | None:
    for text in (template, "\0".join(added_tokens)):
        for marks in REASONING.values():
            if all(mark in text for mark in _bracketed(marks.close, marks.answer_open)):
                return marks
    return None


def _bracketed(*forms: str) -> set[str]:
    return {mark for form in forms for mark in _BRACKETED.findall(form)}
