"""What the Responses and Messages APIs share, since each translates its requests to chat's."""

import re
from base64 import b64decode, b64encode
from collections.abc import Callable, Mapping
from functools import cache
from typing import Any, get_args

from msgspec.structs import replace
from pydantic import BeforeValidator, WrapValidator

from ..errors import Problem
from .bodies import Body

Json = dict[str, Any]

_ENCODED = "towline:"
_FIELD = re.compile(r"`([a-z_]+(?:\.[^`]*)?)`")


def by_type(*shapes: type[Body], reasons: Mapping[str, str] = {}) -> WrapValidator:
    """A tagged union. Unlike pydantic's, it keeps the tag out of the name of a wrong field."""
    return WrapValidator(lambda value, _: check_by_type(value, shapes, reasons))


def check_by_type(value: Any, shapes: tuple[type[Body], ...], reasons: Mapping[str, str] = {}) -> Body:
    """`reasons` says why a type is refused, in place of a list of the others."""
    kind, known = value.get("type") if isinstance(value, dict) else None, _shapes_by_type(shapes)
    if not isinstance(kind, str):
        raise ValueError("must be an object with a `type`")
    if kind not in known:
        reason = reasons.get(kind) or f"It can be {', '.join(known)}"
        raise ValueError(f"has the type {kind[:60]!r}, which is not supported here. {reason}")
    return known[kind].model_validate(value)


@cache
def _shapes_by_type(shapes: tuple[type[Body], ...]) -> dict[str, type[Body]]:
    return {kind: shape for shape in shapes for kind in get_args(shape.model_fields["type"].annotation)}


def or_string(item: Any, key: str, **others: str) -> BeforeValidator:
    """For a list of `item`. A string stands for one that has it as `key`."""

    def validate(value: Any) -> Any:
        if not isinstance(value, str | list):
            raise ValueError("must be a string or a list")
        return [others | {key: value}] if isinstance(value, str) else value

    return BeforeValidator(validate, json_schema_input_type=str | list[item])


def encode_reasoning(text: str) -> str:
    """For the opaque field that is the only reasoning some clients send back. It hides nothing, and is never empty."""
    return _ENCODED + b64encode(text.encode()).decode()


def decode_reasoning(encoded: str) -> str:
    """Empty if another server wrote it."""
    try:
        return b64decode(encoded.removeprefix(_ENCODED), validate=True).decode() if encoded.startswith(_ENCODED) else ""
    except ValueError:
        raise ValueError("is damaged. Send it back as it came, or leave it out") from None


def tool_call(id: str, name: str, arguments: str | Json) -> Json:
    return {"id": id, "type": "function", "function": {"name": name, "arguments": arguments}}


def cached_and_reasoning(usage: Json) -> tuple[int, int]:
    """Those tokens of a chat's usage."""
    prompt, completion = usage.get("prompt_tokens_details", {}), usage.get("completion_tokens_details", {})
    return prompt.get("cached_tokens", 0), completion.get("reasoning_tokens", 0)


def with_own_names(own_name: Callable[[str], str], problem: Problem) -> Problem:
    """An error about the chat request, with each field called as in the request that it was made from."""
    if (problem.param or "").startswith("chat_template_kwargs"):  # its names are the template's
        return problem
    message = _FIELD.sub(lambda quoted: f"`{own_name(quoted[1])}`", problem.message)
    return replace(problem, message=message, param=problem.param and own_name(problem.param))
