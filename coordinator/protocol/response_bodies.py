"""The body of a request to OpenAI's Responses API: its items, its tools and its settings."""
# ruff: noqa: RUF012  (pydantic copies defaults)

from typing import Annotated, Any, ClassVar, Literal, get_args

from pydantic import AfterValidator, BeforeValidator, Field, TypeAdapter, WrapValidator

from .bodies import MAX_TOOLS, Alternatives, Body, Count, Effort, Items, Name, at_most
from .translation import Json, by_type, check_by_type, decode_reasoning, or_string

ToolName = Annotated[str, Field(min_length=1, max_length=250)]  # a namespace and a name together must fit a `Name`
Id = Annotated[str, Field(max_length=512)]


class ItemText(Body):
    harmless = frozenset({"annotations", "logprobs", "parsed", "prompt_cache_breakpoint", "cache_control", "index"})
    type: Literal["input_text", "output_text", "text", "reasoning_text", "summary_text"]
    text: str


class ItemRefusal(Body):
    type: Literal["refusal"]
    text: str = Field(alias="refusal")


_Part = Annotated[ItemText | ItemRefusal, by_type(ItemText, ItemRefusal)]
Parts = Annotated[Items[_Part], or_string(_Part, "text", type="text")]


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
    decoded: Annotated[str, AfterValidator(decode_reasoning)] = Field("", alias="encrypted_content")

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


def _with_type(item: Any) -> Any:
    """A message and a reference may leave it out."""
    if not isinstance(item, dict) or item.get("type") is not None:
        return item
    return item | {"type": "item_reference" if item.keys() <= {"id", "type"} else "message"}


Item = MessageItem | ReasoningItem | FunctionCallItem | CustomCallItem | CallOutputItem
_InputItem = Annotated[Item | ItemReference, by_type(*get_args(Item), ItemReference), BeforeValidator(_with_type)]
read_item = TypeAdapter[Item](Annotated[Item, by_type(*get_args(Item))]).validate_python  # one that we wrote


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
    format: Annotated[AnyText | InputGrammar, by_type(AnyText, InputGrammar)] | None = None


class NamespaceTool(Body):
    type: Literal["namespace"]
    name: ToolName
    description: str = ""
    tools: Annotated[
        Items[Annotated[FunctionTool | CustomTool, by_type(FunctionTool, CustomTool)]], at_most(MAX_TOOLS, "tools")
    ]


_AnyTool = Annotated[FunctionTool | CustomTool | NamespaceTool, by_type(FunctionTool, CustomTool, NamespaceTool)]


class ChosenTool(Body):
    type: Literal["function", "custom"]
    name: ToolName
    namespace: ToolName | None = None


class ChosenTools(Body):
    type: Literal["allowed_tools"]
    mode: Literal["auto", "required"] = "auto"
    tools: Annotated[Items[Annotated[ChosenTool, by_type(ChosenTool)]], at_most(MAX_TOOLS, "tools")]


def _tool_choice(value: Any, _: Any) -> Any:
    if isinstance(value, dict):
        return check_by_type(value, (ChosenTool, ChosenTools))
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
    neutral: ClassVar = {"verbosity": ["medium"]}
    format: Annotated[PlainFormat | SchemaFormat, by_type(PlainFormat, SchemaFormat)] = PlainFormat(type="text")


class ReasoningSettings(Body):
    harmless = frozenset({"summary", "generate_summary"})
    neutral: ClassVar = {"mode": ["standard"]}
    effort: Effort | None = None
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

    input: Annotated[Items[_InputItem], or_string(_InputItem, "content", role="user")] = []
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
    truncation: Literal["auto", "disabled"] = "disabled"  # "auto" is refused once it would matter
    metadata: Annotated[
        dict[Annotated[str, Field(max_length=64)], Annotated[str, Field(max_length=512)]], at_most(16, "keys")
    ] = {}
    store: bool = True
    background: bool = False
