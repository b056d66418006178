"""Writes calls, and a list of tools, for templates that cannot."""

from collections.abc import Mapping, Sequence
from json import dumps
from typing import Any

from .cursor import MalformedError
from .events import Call
from .literals import MAX_DEPTH, Number, json_object, load, quote, type_of
from .records import GEMMA_QUOTE, Dialect, Syntax, Tags

_PYTHON = {True: "True", False: "False", None: "None"}
_JSON = {True: "true", False: "false", None: "null"}


def render_calls(dialect: Dialect, calls: Sequence[Call]) -> str:
    """Content goes before it, with `dialect.lead` between. Arguments that are no JSON object are written as given."""
    written = []
    for index, call in enumerate(calls):
        before, after = dialect.around(call.name, index)
        try:
            arguments = _arguments(dialect.arguments, call.arguments)
        except MalformedError:
            arguments = call.arguments
        written.append(before + arguments + after)
    return dialect.section_open + dialect.separator.join(written) + dialect.section_close if calls else ""


def describe_tools(dialect: Dialect, tools: Sequence[Mapping[str, Any]]) -> str:
    """Text for the system message. `tools` are as OpenAI's API has them."""
    listed = "\n".join(dumps(tool.get("function", tool), ensure_ascii=False) for tool in tools)
    example = render_calls(dialect, [Call("tool_name", '{"parameter_name": "value"}')])
    return f"## Tools\n\nYou can call these tools:\n\n{listed}\n\nTo call one, write exactly this form:\n\n{example}"


def _arguments(syntax: Syntax | Tags, text: str) -> str:
    if syntax is Syntax.JSON or not isinstance(arguments := load(text), dict):
        return text
    if syntax is Syntax.GEMMA:
        return write_literal(arguments, syntax)
    if syntax is Syntax.PYTHON:
        return (
            "("
            + ", ".join(f"{write_key(key)}={write_literal(value, syntax)}" for key, value in arguments.items())
            + ")"
        )
    written: list[str] = []
    for key, value in arguments.items():
        before, after = syntax.around(key, kind := type_of(value))
        written += before, value if kind == "string" else write_literal(value, Syntax.JSON), after
    return "".join(written)


def write_literal(value: Any, syntax: Syntax, depth: int = 0) -> str:
    gemma = syntax is Syntax.GEMMA
    if depth > MAX_DEPTH:
        raise MalformedError
    if isinstance(value, Number):
        return value
    if isinstance(value, str):
        return (
            GEMMA_QUOTE + value + GEMMA_QUOTE if gemma and GEMMA_QUOTE not in value + GEMMA_QUOTE[:-1] else quote(value)
        )
    if isinstance(value, list):
        return "[" + ("," if gemma else ", ").join(write_literal(item, syntax, depth + 1) for item in value) + "]"
    if isinstance(value, dict):
        members = [(key, write_literal(item, syntax, depth + 1)) for key, item in value.items()]
        return (
            "{" + ",".join(f"{write_key(key)}:{item}" for key, item in members) + "}" if gemma else json_object(members)
        )
    return (_PYTHON if syntax is Syntax.PYTHON else _JSON)[value]


def write_key(key: str) -> str:
    return key if key.replace("-", "_").isidentifier() else quote(key)
