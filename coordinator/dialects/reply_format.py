"""All that the parser needs to know of one job."""

from collections.abc import Mapping
from typing import Any, Literal

from msgspec import Struct

from .literals import TYPES, type_of
from .records import Dialect, ReasoningMarks, Tags

Start = Literal["start", "reasoning", "content"]
# For each of a tool's parameters, the JSON types that it may have; none if its schema does not say.
Parameters = dict[str, list[str]]

_MAX_DEPTH = 32  # of references and unions


class ReplyFormat(Struct, frozen=True, kw_only=True):
    """It is stored, so a new field needs a default."""

    dialect: str | None = None  # None if the reply may not call, so that the marks of calls are text
    reasoning: str | None = None
    tools: dict[str, Parameters] = {}  # only tagged arguments need the parameters
    # Where the prompt leaves off: before the model's choice to think, inside its reasoning, or past it.
    start: Start = "start"
    continues: bool = False  # the prompt ends in a prefill, so the reply's first spaces count


def make_format(
    dialect: Dialect | None,
    reasoning: ReasoningMarks | None,
    tools: Mapping[str, Any] = {},
    prompt: str = "",
    prefill: str = "",
) -> ReplyFormat:
    """`tools` has the JSON schema of each tool that may be called, by name.

    `prompt` is the rendered prompt, or enough of its end. `prefill` is the assistant's text with which it ends.
    """
    dialect = dialect if tools else None
    tagged = dialect is not None and isinstance(dialect.arguments, Tags)
    return ReplyFormat(
        dialect=dialect.name if dialect else None,
        reasoning=reasoning.name if reasoning else None,
        tools={name: _parameters(schema) if tagged else {} for name, schema in tools.items() if dialect},
        start=_start(reasoning, prompt, prefill),
        continues=bool(prefill),
    )


def _start(marks: ReasoningMarks | None, prompt: str, prefill: str) -> Start:
    """Only the template's last words and the prefill count: a mark in an earlier message is the user's text."""
    prefill = prefill.strip()  # as many templates do
    if marks is None:
        return "content" if prefill else "start"
    before = prompt.rstrip().removesuffix(prefill).rstrip()
    opened = before.endswith(marks.open)
    if prefill:
        return "reasoning" if (opened or prefill.startswith(marks.open)) and marks.close not in prefill else "content"
    if opened:
        return "reasoning"
    if marks.channels:  # another message may follow one that has closed
        return "content" if before.endswith(marks.answer_open) else "start"
    return "content" if before.endswith((marks.close, marks.answer_open or marks.close)) else "start"


def _parameters(root: Any) -> Parameters:
    known: dict[int, frozenset[str]] = {}  # by identity, so that a schema which many refer to is read once

    def types_of(schema: Any, depth: int) -> frozenset[str]:
        if id(schema) not in known and depth < _MAX_DEPTH:
            known[id(schema)] = frozenset()  # it may refer to itself
            inner = (types_of(part, depth + 1) for part in _parts(schema, root))
            known[id(schema)] = frozenset(_own_types(schema)).union(*inner)
        return known.get(id(schema), frozenset())

    types: dict[str, set[str]] = {}
    objects, seen = [root], {id(root)}
    for schema in objects:
        for key, value in _field(schema, "properties", dict).items():
            types.setdefault(key, set()).update(types_of(value, 0))
        parts = {id(part): part for part in _parts(schema, root) if id(part) not in seen}
        objects += parts.values()
        seen.update(parts)
    return {key: sorted(each) for key, each in types.items()}


def _parts(schema: Any, root: Any) -> list[Any]:
    """The schemas that it refers to or combines."""
    parts = [part for keyword in ("anyOf", "oneOf", "allOf") for part in _field(schema, keyword, list)]
    if reference := _field(schema, "$ref", str):
        for step in reference.split("/")[1:]:
            root = _field(root, step.replace("~1", "/").replace("~0", "~"), dict)
        parts.append(root)
    return parts


def _own_types(schema: Any) -> set[str]:
    names = [_field(schema, "type", str), *_field(schema, "type", list)]
    values = [schema["const"]] if isinstance(schema, dict) and "const" in schema else _field(schema, "enum", list)
    types = {name for name in names if name in (*TYPES.values(), "null")} or set(map(type_of, values))
    return types | {"null"} if types and _field(schema, "nullable", bool) else types


def _field(schema: Any, keyword: str, kind: type) -> Any:
    """A user's schema may hold anything."""
    value = schema.get(keyword) if isinstance(schema, dict) else None
    return value if isinstance(value, kind) else kind()
