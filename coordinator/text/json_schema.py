"""The JSON schema that a request's `response_format` asks for, checked before a worker sees it."""

import json
from typing import Any

from llguidance import LLMatcher

from ..errors import bad_request
from .bodies import ResponseFormat

MAX_SCHEMA_BYTES = 128 << 10
MAX_SCHEMA_PARTS = 1000  # llguidance follows a schema by recursion, and a stack overflow would end the process


def checked_schema(wanted: ResponseFormat | None) -> str | None:
    if wanted is None or wanted.type == "text":
        return None
    if wanted.type == "json_object":
        return json.dumps({"type": "object"})
    if wanted.json_schema is None:
        raise bad_request("`response_format.json_schema` is required.", "response_format.json_schema")
    schema = json.dumps(wanted.json_schema.definition)
    if len(schema) > MAX_SCHEMA_BYTES or _parts(wanted.json_schema.definition) > MAX_SCHEMA_PARTS:
        message = f"A JSON schema can have {MAX_SCHEMA_BYTES >> 10} KB and {MAX_SCHEMA_PARTS} subschemas at most."
        raise bad_request(message, "response_format.json_schema")
    try:
        complaint = LLMatcher.validate_grammar(LLMatcher.grammar_from_json_schema(schema))
    except ValueError as error:
        complaint = str(error)
    if complaint:
        raise bad_request(f"The JSON schema cannot be used: {complaint}", "response_format.json_schema")
    return schema


def _parts(schema: dict[str, Any]) -> int:
    """An upper bound on its subschemas: its objects and booleans, and the names that it requires."""
    count = 0
    pending: list[Any] = [schema]
    while pending:
        part = pending.pop()
        count += isinstance(part, dict | bool)
        if isinstance(part, dict):
            pending += part.values()
            required, properties = part.get("required"), part.get("properties")
            if isinstance(required, list):
                count += max(0, len(required) - (len(properties) if isinstance(properties, dict) else 0))
        elif isinstance(part, list):
            pending += part
    return count
