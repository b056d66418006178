"""From a request for a response to the chat request that its job stores, and from that one's errors back.

Chat has only functions. A custom tool becomes a function of one string, and a namespace becomes a prefix of names.
"""

import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field

import msgspec
from msgspec import Raw, Struct
from msgspec.structs import replace

from ..errors import Problem, bad_request
from .bodies import MAX_TOOLS
from .constraints import MAX_HELD_BYTES
from .lark_pattern import lark_pattern
from .response_bodies import (
    CallOutputItem,
    ChatFields,
    ChosenTool,
    ChosenTools,
    CustomCallItem,
    CustomTool,
    FunctionCallItem,
    FunctionTool,
    InputGrammar,
    Item,
    MessageItem,
    NamespaceTool,
    ReasoningItem,
    ResponseBody,
    SchemaFormat,
)
from .translation import Json, tool_call, with_own_names

_CUSTOM_INPUT = "input"  # the one argument of a custom tool's function

_FIELDS = {
    "messages": "input",
    "max_tokens": "max_output_tokens",
    "response_format": "text.format",
    "reasoning_effort": "reasoning.effort",
    "logprobs": "top_logprobs",
}
_CHAT_PATH = re.compile(
    rf"(?P<tool>tools\.\d{{1,4}})(?:\.function)?|(?P<field>{'|'.join(_FIELDS)})(?:\.json_schema|\.\d[\w.]*)?\b"
)


class DeclaredTool(Struct, frozen=True):
    """A function of the chat, as the caller knows it."""

    name: str
    namespace: str | None = None
    custom: bool = False
    path: str = "tools"  # in the request


class Settings(Struct, frozen=True, kw_only=True):
    """What writing a response needs of its request. It is stored, so a new field needs a default."""

    echoed: Raw  # the fields that a response repeats, as a JSON object
    tools: dict[str, DeclaredTool]  # by the function's name, in the chat's order
    background: bool
    wants_truncation: bool = False


class Saved(Struct, frozen=True):
    """Kept in the chat request's `metadata`. It holds the whole conversation, so it needs no earlier response."""

    settings: Settings
    items: Raw


class _Request(Struct):
    metadata: Saved


def read_saved(request: bytes) -> Saved:
    saved = msgspec.json.decode(request, type=_Request).metadata
    # A `Raw` is a view, which would keep the whole request in memory for as long as a stream is open.
    return replace(saved, settings=replace(saved.settings, echoed=saved.settings.echoed.copy()))


class _RawRequest(Struct):
    metadata: Raw


def size_before_saved(request: bytes) -> int:
    """The bytes of a stored request that come before its last field, which is its `Saved`."""
    return len(request) - len(msgspec.json.decode(request, type=_RawRequest).metadata) - len(b',"metadata":}')


def make_settings(body: ResponseBody) -> Settings:
    tools: dict[str, DeclaredTool] = {}
    for path, namespace, tool in _flattened(body):
        within = namespace.name if namespace else None
        if (name := _function_name(within, tool.name)) in tools:
            raise bad_request(f"`{tools[name].path}` and `{path}` would both be called {name!r}.", f"{path}.name")
        if len(tools) == MAX_TOOLS:
            raise bad_request(f"`tools` can hold {MAX_TOOLS} tools at most, with those in namespaces.", "tools")
        tools[name] = DeclaredTool(tool.name, within, isinstance(tool, CustomTool), path)
    plain = {"instructions", "previous_response_id", "max_output_tokens", "temperature", "top_p", "top_logprobs"}
    plain |= {"parallel_tool_calls", "metadata", "store", "background", "reasoning"}
    echoed = body.model_dump(include=plain) | {"truncation": "disabled"}
    echoed |= body.model_dump(include={"tools", "tool_choice", "text"}, by_alias=True, exclude_none=True)
    raw, wants_truncation = Raw(msgspec.json.encode(echoed)), body.truncation == "auto"
    return Settings(echoed=raw, tools=tools, background=body.background, wants_truncation=wants_truncation)


def chat_request(body: ResponseBody, items: Sequence[Item]) -> Json:
    """`items` is the whole conversation: what came before, and the input with its references resolved."""
    messages = [{"role": "system", "content": body.instructions}] if body.instructions else []
    messages += _messages(_without_old_reasoning(items) if body.reasoning.context == "current_turn" else items)
    if not messages:
        raise bad_request("`input` is required.", "input")
    request = {name: getattr(body, name) for name in ChatFields.model_fields if name in body.model_fields_set} | {
        "messages": messages,
        "max_tokens": body.max_output_tokens,
        "tools": _functions(body) or None,
        "tool_choice": _tool_choice(body.tool_choice),
        "response_format": _response_format(body),
        "reasoning_effort": body.reasoning.effort,
        "logprobs": bool(body.top_logprobs) or "message.output_text.logprobs" in body.include or None,
    }
    return {name: value for name, value in request.items() if value is not None}


def saved_with(settings: Settings, id: str, items: Sequence[Item]) -> Saved:
    """Each item gets an id of its own, by which a list is paged."""
    views: dict[str, Json] = {}
    for number, item in enumerate(items):
        own = item.id if item.id and item.id not in views else f"item_{id.removeprefix('resp_')}_{number}"
        views[own] = item.view() | {"id": own, "type": item.type, "status": "completed"}
    return Saved(settings, Raw(msgspec.json.encode(list(views.values()))))


def in_own_words(settings: Settings, problem: Problem) -> Problem:
    """An error about the chat request, with the fields that the caller sent."""
    if problem.code == "context_length_exceeded" and settings.wants_truncation:
        problem = replace(problem, message=f'{problem.message} `truncation: "auto"` is not supported.')
    tools = {f"tools.{number}": tool for number, tool in enumerate(settings.tools.values())}

    def own_name(path: str) -> str:
        if (found := _CHAT_PATH.match(path)) is None:
            return path
        if found["field"]:
            return _FIELDS[found["field"]] + path[found.end() :]
        if (tool := tools.get(found["tool"])) is None:
            return "tools"
        return tool.path + (".format" if tool.custom else path[found.end() :])

    return with_own_names(own_name, problem)


def _flattened(body: ResponseBody) -> Iterator[tuple[str, NamespaceTool | None, FunctionTool | CustomTool]]:
    for number, tool in enumerate(body.tools):
        if isinstance(tool, NamespaceTool):
            yield from ((f"tools.{number}.tools.{inner}", tool, each) for inner, each in enumerate(tool.tools))
        else:
            yield f"tools.{number}", None, tool


def _function_name(namespace: str | None, name: str) -> str:
    """Not with a dot, which some dialects read as their own syntax."""
    return name if namespace is None else f"{namespace.removesuffix('__')}__{name}"


def _functions(body: ResponseBody) -> list[Json]:
    """A grammar is written out for each request, and its pattern can be far longer than it."""
    functions, room = [], MAX_HELD_BYTES
    for path, namespace, tool in _flattened(body):
        functions.append(function := _function(path, namespace, tool))
        if isinstance(tool, CustomTool) and (room := room - len(str(function["function"]["parameters"]))) < 0:
            raise bad_request(f"The grammars of custom tools can have {MAX_HELD_BYTES >> 10} KB in all.", "tools")
    return functions


def _function(path: str, namespace: NamespaceTool | None, tool: FunctionTool | CustomTool) -> Json:
    texts = [namespace.description if namespace and tool is namespace.tools[0] else None, tool.description]
    function: Json = {"name": _function_name(namespace.name if namespace else None, tool.name)}
    # Some templates cannot render a function that lacks these two.
    function["description"] = "\n\n".join(filter(None, texts))
    if isinstance(tool, FunctionTool):
        function["parameters"], strict = tool.parameters or {"type": "object", "properties": {}}, tool.strict
    else:
        text = _custom_input(path, tool)
        function["parameters"] = {"type": "object", "properties": {_CUSTOM_INPUT: text}, "required": [_CUSTOM_INPUT]}
        function["parameters"]["additionalProperties"], strict = False, "pattern" in text
    return {"type": "function", "function": function | ({"strict": True} if strict else {})}


def _custom_input(path: str, tool: CustomTool) -> Json:
    text = {"type": "string", "description": "The tool's whole input, as plain text."}
    if not isinstance(tool.format, InputGrammar):
        return text
    pattern = tool.format.definition
    if tool.format.syntax == "lark":
        text["description"] += f" It must follow this Lark grammar:\n{pattern}"
        try:
            pattern = lark_pattern(pattern)
        except ValueError as error:
            raise bad_request(f"`{path}.format` cannot be enforced: {error}.", f"{path}.format") from None
    return text | {"pattern": f"^(?:{pattern})$"}


def _tool_choice(choice: str | ChosenTool | ChosenTools) -> Json | str | None:
    if isinstance(choice, ChosenTool):
        return {"type": "function", "function": {"name": _function_name(choice.namespace, choice.name)}}
    if isinstance(choice, ChosenTools):
        allowed = {"mode": choice.mode, "tools": list(map(_tool_choice, choice.tools))}
        return {"type": "allowed_tools", "allowed_tools": allowed}
    return None if choice == "auto" else choice


def _response_format(body: ResponseBody) -> Json | None:
    format = body.text.format
    if isinstance(format, SchemaFormat):
        return {"type": "json_schema", "json_schema": {"name": format.name, "schema": format.definition}}
    return None if format.type == "text" else {"type": format.type}


def _without_old_reasoning(items: Sequence[Item]) -> list[Item]:
    asked = max((at for at, it in enumerate(items) if isinstance(it, MessageItem) and it.role == "user"), default=0)
    return [item for at, item in enumerate(items) if at >= asked or not isinstance(item, ReasoningItem)]


@dataclass
class _Turn:
    """The assistant's items in a row, which a chat has as one message."""

    reasoning: list[str] = field(default_factory=list)
    texts: list[str] = field(default_factory=list)
    calls: list[Json] = field(default_factory=list)

    def messages(self) -> list[Json]:
        if not (self.reasoning or self.texts or self.calls):
            return []
        more = {"reasoning_content": "\n".join(self.reasoning), "tool_calls": self.calls}
        return [{"role": "assistant", "content": "\n".join(self.texts)} | {k: it for k, it in more.items() if it}]


def _messages(items: Sequence[Item]) -> Iterator[Json]:
    turn, called = _Turn(), set()
    for item in items:
        match item:
            case ReasoningItem():
                turn.reasoning += filter(None, [item.text])
            case MessageItem(role="assistant"):
                turn.texts += [part.text for part in item.content]
            case FunctionCallItem() | CustomCallItem():
                turn.calls.append(_call(item))
                called.add(item.call_id)
            case CallOutputItem() if item.call_id not in called:
                message = f"`input` has an output for the call {item.call_id!r}, but no such call before it."
                raise bad_request(f"{message} Send the call too, or `previous_response_id`.", "input")
            case _:
                yield from turn.messages()
                turn = _Turn()
                if isinstance(item, MessageItem):
                    yield {"role": item.role, "content": "\n".join(part.text for part in item.content)}
                else:
                    yield {"role": "tool", "tool_call_id": item.call_id, "content": item.view()["output"]}
    yield from turn.messages()


def _call(item: FunctionCallItem | CustomCallItem) -> Json:
    arguments = item.arguments if isinstance(item, FunctionCallItem) else {_CUSTOM_INPUT: item.input}
    return tool_call(item.call_id, _function_name(item.namespace, item.name), arguments)
