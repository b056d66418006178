"""The body of a request to OpenAI's Responses API: its items, its tools and its settings."""
# ruff: noqa: RUF012  (pydantic copies defaults)

from base64 import b64decode, b64encode
from collections.abc import Mapping
from typing import Annotated, Any, ClassVar, Literal

from pydantic import AfterValidator, BeforeValidator, Field, WrapValidator

from .bodies import MAX_TOOLS, Alternatives, Body, Count, Items, Name, at_most

Json = dict[str, Any]
ToolName = Annotated[str, Field(min_length=1, max_length=250)]  # a namespace and a name together must fit a `Name`
Id = Annotated[str, Field(max_length=512)]

_ENCODED = "towline:"


def encode_reasoning(text: str) -> str:
    """For `encrypted_content`, the only reasoning that some clients send back. It hides nothing: they have the text."""
    return _ENCODED + b64encode(text.encode()).decode()


def _decode_reasoning(encoded: str) -> str:
    """Empty if another server wrote it."""
    try:
        return b64decode(encoded.removeprefix(_ENCODED), validate=True).decode() if encoded.startswith(_ENCODED) else ""
    except ValueError:
        raise ValueError("is damaged. Send it back as it came, or leave it out") from None


def _check_as_its_type(shapes: Mapping[str, type[Body]], value: Any) -> Body:
    if not isinstance(value, dict):
        raise ValueError("must be an object")
    if (kind := value.get("type")) is None and "message" in shapes:
        kind = "item_reference" if value.keys() <= {"id", "type"} else "message"
    if not isinstance(kind, str):
        raise ValueError("needs a `type`")
    if kind not in shapes:
        raise ValueError(f"has the type {kind[:40]!r}, which is not supported. Supported here: {', '.join(shapes)}")
    return shapes[kind].model_validate(value)


def _by_type(shapes: Mapping[str, type[Body]]) -> WrapValidator:
    """A tagged union whose errors have plain paths, and name a type that we lack."""
    return WrapValidator(lambda value, _: _check_as_its_type(shapes, value))


class ItemText(Body):
    harmless = frozenset({"annotations", "logprobs", "parsed", "prompt_cache_breakpoint", "cache_control", "index"})
    type: Literal["input_text", "output_text", "text", "reasoning_text", "summary_text"]
    text: str


class ItemRefusal(Body):
    type: Literal["refusal"]
    text: str = Field(alias="refusal")


_Part = Annotated[
    ItemText | ItemRefusal,
    _by_type({"input_text": ItemText, "output_text": ItemText, "text": ItemText, "refusal": ItemRefusal}),
]
Parts = Annotated[
    Items[_Part],
    BeforeValidator(
        lambda value: [{"type": "text", "text": value}] if isinstance(value, str) else value,
        json_schema_input_type=str | list[_Part],
    ),
]


class _Item(Body):
    # Clients send our items back as they hold them, with notes of their own.
    harmless = frozenset({"status", "phase", "created_by", "parsed_arguments", "provider_data", "index", "metadata"})
    neutral: ClassVar = {"caller": [{"type": "direct"}], "async": [False], "async_": [False]}
    id: Id = ""


class MessageItem(_Item):
    type: Literal["message"] = "message"
    role: Literal["user", "assistant", "system", "developer"]
    content: Parts

    def view(self) -> Json:
        kind: Json = {"type": "output_text", "annotations": []} if self.role == "assistant" else {"type": "input_text"}
        return {"role": self.role, "content": [kind | {"text": part.text} for part in self.content]}


class ReasoningItem(_Item):
    type: Literal["reasoning"]
    summary: Items[ItemText] = []
    content: Items[ItemText] = []
    decoded: Annotated[str, AfterValidator(_decode_reasoning)] = Field("", alias="encrypted_content")

    @property
    def text(self) -> str:
        content, summary = ("\n".join(part.text for part in parts) for parts in (self.content, self.summary))
        return content or self.decoded or summary

    def view(self) -> Json:
        return {"summary": [], "content": [{"type": "reasoning_text", "text": self.text}]}


class _CallItem(_Item):
    call_id: Id
    name: ToolName
    namespace: ToolName | None = None

    def view(self) -> Json:
        return self.model_dump(exclude_none=True)


class FunctionCallItem(_CallItem):
    type: Literal["function_call"]
    arguments: str


class CustomCallItem(_CallItem):
    type: Literal["custom_tool_call"]
    input: str


class CallOutputItem(_Item):
    harmless = _Item.harmless | {"name", "namespace"}
    type: Literal["function_call_output", "custom_tool_call_output"]
    call_id: Id
    output: Parts

    def view(self) -> Json:
        return {"call_id": self.call_id, "output": "\n".join(part.text for part in self.output)}


class ItemReference(Body):
    type: Literal["item_reference"] = "item_reference"
    id: Id


Item = MessageItem | ReasoningItem | FunctionCallItem | CustomCallItem | CallOutputItem
_ITEMS: dict[str, type[Body]] = {
    "message": MessageItem,
    "reasoning": ReasoningItem,
    "function_call": FunctionCallItem,
    "function_call_output": CallOutputItem,
    "custom_tool_call": CustomCallItem,
    "custom_tool_call_output": CallOutputItem,
    "item_reference": ItemReference,
}
_InputItem = Annotated[Item | ItemReference, _by_type(_ITEMS)]


def read_item(view: Json) -> Item:
    """An item that we wrote."""
    item = _ITEMS[view["type"]].model_validate(view)
    assert isinstance(item, Item)
    return item


class _Tool(Body):
    harmless = frozenset({"defer_loading", "output_schema"})  # with no tool search, every tool is loaded
    neutral: ClassVar = {"allowed_callers": [["direct"]], "async": [False]}
    name: ToolName
    description: str | None = None


class FunctionTool(_Tool):
    type: Literal["function"]
    parameters: Json | None = None
    strict: bool = False


class AnyText(Body):
    type: Literal["text"]


class InputGrammar(Body):
    type: Literal["grammar"]
    syntax: Literal["lark", "regex"]
    definition: str


class CustomTool(_Tool):
    type: Literal["custom"]
    format: Annotated[AnyText | InputGrammar, _by_type({"text": AnyText, "grammar": InputGrammar})] | None = None


_TOOLS: dict[str, type[Body]] = {"function": FunctionTool, "custom": CustomTool}


class NamespaceTool(Body):
    type: Literal["namespace"]
    name: ToolName
    description: str = ""
    tools: Annotated[Items[Annotated[FunctionTool | CustomTool, _by_type(_TOOLS)]], at_most(MAX_TOOLS, "tools")]


_AnyTool = Annotated[FunctionTool | CustomTool | NamespaceTool, _by_type(_TOOLS | {"namespace": NamespaceTool})]


class ChosenTool(Body):
    type: Literal["function", "custom"]
    name: ToolName
    namespace: ToolName | None = None


_CHOSEN: dict[str, type[Body]] = {"function": ChosenTool, "custom": ChosenTool}


class ChosenTools(Body):
    type: Literal["allowed_tools"]
    mode: Literal["auto", "required"] = "auto"
    tools: Annotated[Items[Annotated[ChosenTool, _by_type(_CHOSEN)]], at_most(MAX_TOOLS, "tools")]


def _tool_choice(value: Any, _: Any) -> Any:
    if isinstance(value, dict):
        return _check_as_its_type(_CHOSEN | {"allowed_tools": ChosenTools}, value)
    if value not in ("auto", "none", "required"):
        raise ValueError('must be "auto", "none", "required" or an object')
    return value


class PlainFormat(Body):
    type: Literal["text", "json_object"]


class SchemaFormat(Body):
    type: Literal["json_schema"]
    name: str = "response"
    description: str | None = None
    strict: bool | None = None
    definition: Json = Field(alias="schema")


class TextSettings(Body):
    format: Annotated[
        PlainFormat | SchemaFormat,
        _by_type({"text": PlainFormat, "json_object": PlainFormat, "json_schema": SchemaFormat}),
    ] = PlainFormat(type="text")
    verbosity: Literal["low", "medium", "high"] | None = None  # a hint, which no chat template takes


class ReasoningSettings(Body):
    harmless = frozenset({"summary", "generate_summary"})
    neutral: ClassVar = {"mode": ["standard"]}
    effort: Literal["none", "minimal", "low", "medium", "high", "xhigh", "max"] | None = None
    context: Literal["auto", "current_turn", "all_turns"] | None = None


class ChatFields(Body):
    """These go to the chat request as they are, and `ChatBody` checks their ranges."""

    model: Name | None = None
    temperature: float | None = None
    top_p: float | None = None
    top_logprobs: Alternatives | None = None
    parallel_tool_calls: bool = True
    stream: bool = False
    # Not OpenAI's.
    seed: int | None = None
    top_k: int | None = None
    min_p: float | None = None
    frequency_penalty: float | None = None
    presence_penalty: float | None = None
    repetition_penalty: float | None = None
    logit_bias: Json | None = None
    chat_template_kwargs: Json | None = None


class ResponseBody(ChatFields):
    harmless = frozenset(
        {"user", "safety_identifier", "service_tier", "client_metadata", "storage_routing", "stream_options"}
        | {"prompt_cache_key", "prompt_cache_retention", "prompt_cache_options"}
        | {"max_tool_calls"}  # it counts calls of hosted tools only
    )
    neutral: ClassVar = {"context_management": [[]]}

    input: Annotated[
        Items[_InputItem],
        BeforeValidator(
            lambda value: [{"role": "user", "content": value}] if isinstance(value, str) else value,
            json_schema_input_type=str | list[_InputItem],
        ),
    ] = []
    instructions: str | None = None
    previous_response_id: Id | None = None
    max_output_tokens: Count | None = None
    tools: Annotated[Items[_AnyTool], at_most(MAX_TOOLS, "tools")] = []
    tool_choice: Annotated[
        Literal["auto", "none", "required"] | ChosenTool | ChosenTools, WrapValidator(_tool_choice)
    ] = "auto"
    text: TextSettings = TextSettings()
    reasoning: ReasoningSettings = ReasoningSettings()
    include: Items[str] = []
    truncation: Literal["auto", "disabled"] = "disabled"  # either way, too long an input is refused
    metadata: Annotated[
        dict[Annotated[str, Field(max_length=64)], Annotated[str, Field(max_length=512)]], at_most(16, "keys")
    ] = {}
    store: bool = True
    background: bool = False
