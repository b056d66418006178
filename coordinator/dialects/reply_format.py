"""All that the parser needs to know of one job."""

from collections.abc import Mapping
from typing import Any, Literal

from msgspec import Struct

from .literals import TYPES, type_of
from .records import Dialect, ReasoningMarks, Tags

Start = Literal["start", "reasoning", "content"]

_MAX_SCHEMAS = 64  # that are looked at for one parameter, through references and unions


class Parameter(Struct, frozen=True):
    types: list[str] = []  # JSON's names for them; empty if the schema does not say
    required: bool = False


class ReplyFormat(Struct, frozen=True, kw_only=True):
    """It is stored, so a new field needs a default."""

    dialect: str | None = None  # None if the reply may not call, so that the marks of calls are text
    reasoning: str | None = None
    tools: dict[str, dict[str, Parameter]] = {}  # only tagged arguments need the parameters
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


def _parameters(schema: Any) -> dict[str, Parameter]:
    parts = _alternatives(schema, schema)
    required = {key for key in _field(parts[0], "required", list) if isinstance(key, str)} if parts else set()
    types: dict[str, set[str]] = {}
    for part in parts:
        for key, value in _field(part, "properties", dict).items():
            types.setdefault(key, set()).update(*map(_own_types, _alternatives(value, schema)))
    return {key: Parameter(sorted(each), key in required) for key, each in types.items()}


def _alternatives(schema: Any, root: Any) -> list[dict[str, Any]]:
    """A schema, and those that it refers to or is a union of."""
    found = [schema]
    for part in found:
        if not isinstance(part, dict):
            continue
        if reference := _field(part, "$ref", str):
            found.append(_resolve(reference, root))
        for keyword in ("anyOf", "oneOf", "allOf"):
            found += _field(part, keyword, list)[:_MAX_SCHEMAS]
        del found[_MAX_SCHEMAS:]
    return [part for part in found if isinstance(part, dict)]


def _resolve(reference: str, root: Any) -> Any:
    for step in reference.split("/", _MAX_SCHEMAS)[1:]:
        root = root.get(step.replace("~1", "/").replace("~0", "~")) if isinstance(root, dict) else None
    return root


def _own_types(schema: dict[str, Any]) -> set[str]:
    named = schema.get("type")
    values = [schema["const"]] if "const" in schema else _field(schema, "enum", list)[:_MAX_SCHEMAS]
    names = named[:_MAX_SCHEMAS] if isinstance(named, list) else [named]
    types = {name for name in names if name in (*TYPES.values(), "null")} or set(map(type_of, values))
    return types | {"null"} if schema.get("nullable") is True else types


def _field(schema: dict[str, Any], keyword: str, kind: type) -> Any:
    """A user's schema may hold anything."""
    value = schema.get(keyword)
    return value if isinstance(value, kind) else kind()
