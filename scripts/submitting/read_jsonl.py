"""Prompts as JSON Lines: strings, objects, or the lines of a file for OpenAI's batch API."""

import json
import math
from pathlib import Path

from ...client.records import Json
from ...coordinator.protocol.bodies import ChatBody, CompletionBody
from ..console import CommandError
from .rows import Row, Sheet, numbered_lines, prompt_row, read_text, same_name

_PROMPTS = ("prompt", "messages")
# With those that are not supported, so that the coordinator refuses them by name rather than us ignoring them.
_OPTIONS = {*CompletionBody.model_fields, *ChatBody.model_fields, *ChatBody.neutral} - {*_PROMPTS}
_BATCH_URLS = ("/v1/completions", "/v1/chat/completions", "/completions", "/chat/completions")


def read_jsonl(path: Path, column: str | None) -> Sheet:
    lines = numbered_lines(read_text(path))
    if lines and lines[0][1].strip() in ("[", "{", "[{"):
        # Some of its lines would pass for prompts.
        raise CommandError(
            f"{path}, line {lines[0][0]}: this JSON spans several lines. Put each prompt or object on one line, "
            "with no brackets around them and no commas between."
        )
    wanted = (column,) if column else _PROMPTS
    rows = [_row(number, line, wanted) for number, line in lines]
    seen = dict.fromkeys(name for row in rows if not (row.problem or row.batch_line) for name in row.fields)
    extra = [name for name in seen if name not in _OPTIONS and not any(same_name(name, w) for w in (*wanted, "prompt"))]
    # A misspelt option looks like any other field, so say which are not options.
    return Sheet(rows, remarks=[f"Copied to the output, not sent to the model: {', '.join(extra)}"] if extra else [])


def _row(number: int, line: str, wanted: tuple[str, ...]) -> Row:
    try:
        value = json.loads(line, strict=False)  # a tab inside a string can mean only a tab
    except json.JSONDecodeError as error:
        return Row(
            number, {}, problem=f"This is not valid JSON ({error.msg.removesuffix(' at')} at column {error.colno})."
        )
    except (ValueError, RecursionError):
        return Row(number, {}, problem="This JSON is nested too deeply, or has too long a number.")
    if isinstance(value, str):
        return prompt_row(number, value)
    if not isinstance(value, dict):
        return Row(number, {}, problem="Each line must be one JSON string or one object.")
    if "custom_id" in value and isinstance(value.get("body"), dict):
        return _batch_row(number, value)
    given = _given(value)
    names = [name for name in wanted if name in given] or [n for n in given if any(same_name(n, w) for w in wanted)]
    if len(names) > 1:
        return Row(number, value, problem=f"It has both `{names[0]}` and `{names[1]}`. Choose one with --column.")
    if not names:
        missing = " or ".join(f"`{name}`" for name in wanted)
        return Row(number, value, problem=f"It has no {missing}. --column names the field that holds the prompt.")
    prompt = given.pop(names[0])
    chat = same_name(names[0], "messages") or (isinstance(prompt, list) and any(isinstance(p, dict) for p in prompt))
    options = {name: field for name, field in given.items() if name in _OPTIONS}
    return Row(number, value, {"messages" if chat else "prompt": prompt} | options)


def _batch_row(number: int, line: Json) -> Row:
    url = line.get("url", _BATCH_URLS[0])
    problem = None if url in _BATCH_URLS else f"`url` must be {_BATCH_URLS[0]} or {_BATCH_URLS[1]}, not {url!r}."
    return Row(number, {"custom_id": line["custom_id"]}, _given(line["body"]), problem, batch_line=True)


def _given(fields: Json) -> Json:
    """A data frame's column with gaps is saved as floats: 16.0 for 16, and null or NaN for nothing."""
    return {
        name: int(field) if isinstance(field, float) and field.is_integer() else field
        for name, field in fields.items()
        if not (field is None or (isinstance(field, float) and math.isnan(field)))
    }
