"""What a reply may hold, by its request's tools and `response_format`: the parser's format, and the grammar."""

from typing import Any

import msgspec
from msgspec.structs import replace

from ..dialects.events import Call
from ..dialects.parser import parse
from ..dialects.records import Dialect, Tags
from ..dialects.render import render_calls
from ..dialects.reply_format import ReplyFormat, make_format
from ..errors import bad_request
from .bodies import ChatBody, CompletionBody, Function, NamedTool
from .json_schema import ANSWER_PARAM, PAST_LIMITS, answer_schema, compiled, is_within_limits, needs_compiling
from .model import RegisteredModel
from .schema_compiler import Compiled, Signature, Wanted

MAX_HELD_BYTES = 512 << 10  # of all the tools' schemas that one grammar enforces
_TAIL_TOKENS = 64  # more than any mark that a template ends a prompt with
_OPEN_KEYWORDS = {"additionalProperties", "patternProperties", "propertyNames", "$ref", "allOf", "anyOf", "oneOf"}


def reply_format(body: ChatBody, model: RegisteredModel, prompt: list[int]) -> ReplyFormat | None:
    """None if the whole reply is content, and a text of its own."""
    prompter = model.prompter(body)
    detection = prompter.detection
    if detection.reasoning is None and not body.offers_tools and not body.continue_final_message:
        return None
    prefill = prompter.prefill(body.messages[-1]) if body.continue_final_message else ""
    tail = b"".join(model.metadata.token_bytes[id] for id in prompt[-_TAIL_TOKENS - len(prefill.encode()) :])
    tools = {function.name: function.parameters for function in body.callable}
    return make_format(detection.dialect, detection.reasoning, tools, tail.decode(errors="replace"), prefill)


def may_need_grammar(body: CompletionBody | ChatBody) -> bool:
    return body.response_format is not None or (isinstance(body, ChatBody) and _holds_calls(body))


def grammar_is_new(body: CompletionBody | ChatBody, model: RegisteredModel) -> bool:
    """If so, `grammar` may take a second or two."""
    wanted = _wanted(body, model)
    return wanted is not None and needs_compiling(wanted)


def grammar(body: CompletionBody | ChatBody, model: RegisteredModel) -> str | None:
    """What the last stage enforces, or None if the reply is free."""
    if (wanted := _wanted(body, model)) is None:
        return None
    answer = compiled(wanted)
    if answer.refusal and answer.part is None and any(tool.schema and not tool.strict for tool in wanted.tools):
        tools = [tool if tool.strict else replace(tool, schema=None) for tool in wanted.tools]
        answer = compiled(replace(wanted, tools=tools))
    if answer.refusal:
        raise _refusal(answer, body, wanted)
    return answer.grammar


def _refusal(answer: Compiled, body: CompletionBody | ChatBody, wanted: Wanted) -> Exception:
    if not wanted.tools or answer.part == "":
        return bad_request(f"The JSON schema cannot be used: {answer.refusal}", ANSWER_PARAM)
    if answer.part is None:
        return bad_request("The tools are too many or too complex to enforce together. Send fewer.", "tools")
    assert isinstance(body, ChatBody)
    message = f"The JSON schema of the strict tool {answer.part[:100]!r} cannot be used: {answer.refusal}"
    return bad_request(message, _param(body, answer.part, "parameters"))


def _holds_calls(body: ChatBody) -> bool:
    """Otherwise the parser alone finds the calls, and the model is left to write them as it likes."""
    asks = body.tool_choice != "auto" or not body.parallel_tool_calls
    return body.offers_tools and (asks or any(function.strict for function in body.callable))


def _wanted(body: CompletionBody | ChatBody, model: RegisteredModel) -> Wanted | None:
    answer = answer_schema(body.response_format)
    if not isinstance(body, ChatBody) or (answer is None and not _holds_calls(body)):
        return None if answer is None else Wanted(answer=answer)
    prompter = model.prompter(body)
    reasoning, dialect = prompter.detection.reasoning, prompter.detection.dialect if body.offers_tools else None
    if reasoning is None and dialect is None:
        return Wanted(answer=answer)
    return Wanted(
        answer=answer,
        reasoning=reasoning.name if reasoning else None,
        dialect=dialect.name if dialect else None,
        tools=_signatures(body, dialect) if dialect else [],
        must_call=body.must_call,
        parallel=body.parallel_tool_calls and not isinstance(body.tool_choice, NamedTool),
        vocabulary=prompter.vocabulary,
    )


def _signatures(body: ChatBody, dialect: Dialect) -> list[Signature]:
    """A forced call is held to its schema even without `strict`, where that can be done."""
    room = MAX_HELD_BYTES
    signatures: dict[str, Signature] = {}
    for function in sorted(body.callable, key=lambda function: not function.strict):
        if not _can_write(dialect, function.name):
            message = f"This model cannot write a call to {function.name[:100]!r}. Use letters, digits, `_` and `-`."
            raise bad_request(message, _param(body, function.name, "name"))
        schema, flaw = _closed(function), ""
        if not (function.strict or body.must_call):
            flaw = "It is not asked for."
        elif schema["type"] != "object":
            flaw = 'The `parameters` of a strict tool must have `"type": "object"`.'
        elif (size := len(msgspec.json.encode(schema))) > room:
            flaw = f"The schemas of strict tools can have {MAX_HELD_BYTES >> 10} KB in all, at most."
        elif is_within_limits(schema):
            room -= size
        else:
            flaw = PAST_LIMITS
        if flaw and function.strict:
            raise bad_request(flaw, _param(body, function.name, "parameters"))
        listed = schema.get("properties")
        keys = list(listed) if isinstance(dialect.arguments, Tags) and isinstance(listed, dict) else []
        signatures[function.name] = Signature(function.name, keys, None if flaw else schema, function.strict)
    return list(signatures.values())


def _closed(function: Function) -> dict[str, Any]:
    """A tool has no use for arguments that it does not list."""
    schema = {"type": "object"} | (function.parameters or {"properties": {}})
    listed, required = schema.get("properties"), schema.get("required", [])
    is_whole = isinstance(listed, dict) and isinstance(required, list) and set(map(str, required)) <= listed.keys()
    return schema | {"additionalProperties": False} if is_whole and not _OPEN_KEYWORDS & schema.keys() else schema


def _can_write(dialect: Dialect, name: str) -> bool:
    if name.replace("-", "_").isidentifier():
        return True
    call = Call(name, "{}")
    return parse(make_format(dialect, None, {name: None}), render_calls(dialect, [call])) == [call]


def _param(body: ChatBody, name: str, field: str) -> str:
    index = next(index for index, tool in enumerate(body.tools) if tool.function.name == name)
    return f"tools.{index}.function.{field}"
