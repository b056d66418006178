"""The request bodies of Anthropic's Messages API."""

from typing import Annotated, ClassVar, Literal, get_args

from pydantic import AfterValidator, Field

from .bodies import MAX_TOOLS, Body, Count, Items, Name, at_most
from .translation import Json, by_type, decode_reasoning, or_string

# On these very words, Claude Code takes the block out of its conversation. Otherwise every later request would fail.
_MEDIA = {
    "image": "Could not process image: the model reads only text",
    "document": "Could not process PDF or other document: send its text in a text block",
}


class TextBlock(Body):
    harmless = frozenset({"cache_control", "citations", "parsed_output"})
    type: Literal["text"]
    text: str


_Text = Annotated[TextBlock, by_type(TextBlock, reasons=_MEDIA)]
Texts = Annotated[Items[_Text], or_string(_Text, "text", type="text")]


class ThinkingBlock(Body):
    harmless = frozenset({"cache_control", "data"})  # only Anthropic can read the data of a redacted one
    type: Literal["thinking", "redacted_thinking"]
    thinking: str = ""
    decoded: Annotated[str, AfterValidator(decode_reasoning)] = Field("", alias="signature")  # if it was omitted


class ToolUseBlock(Body):
    harmless = frozenset({"cache_control"})
    neutral: ClassVar = {"caller": [{"type": "direct"}]}
    type: Literal["tool_use"]
    id: Name
    name: Name
    input: Json


class ToolResultBlock(Body):
    harmless = frozenset({"cache_control"})
    type: Literal["tool_result"]
    tool_use_id: Name
    content: Texts = Field(default=[])
    is_error: bool = False
    status: Literal["completed", "failed"] = "completed"


Block = TextBlock | ThinkingBlock | ToolUseBlock | ToolResultBlock
_Block = Annotated[Block, by_type(*get_args(Block), reasons=_MEDIA)]


class EffortConfig(Body):
    effort: Literal["low", "medium", "high", "xhigh", "max"] | None = None


class OutputFormat(Body):
    type: Literal["json_schema"]
    definition: Json = Field(alias="schema")


class OutputConfig(EffortConfig):
    format: OutputFormat | None = None


class InputMessage(Body):
    role: Literal["user", "assistant", "system"]
    content: Annotated[Items[_Block], or_string(_Block, "text", type="text")] = Field(default=[])
    clear_at: Literal["never", "next_user_message"] = "never"
    output_config: EffortConfig = EffortConfig()


class CustomTool(Body):
    harmless = frozenset({"cache_control", "eager_input_streaming"})
    neutral: ClassVar = {"defer_loading": [False], "allowed_callers": [["direct"]]}
    type: Literal["custom"] = "custom"  # first, so that a server tool is refused by its type
    name: Name
    description: str = ""
    input_schema: Json
    input_examples: Items[Json] = Field(default=[])
    strict: bool = False


class ToolChoiceConfig(Body):
    type: Literal["auto", "any", "tool", "none"]
    name: Name | None = None
    disable_parallel_tool_use: bool = False


class ThinkingConfig(Body):
    harmless = frozenset({"block_binding"})
    type: Literal["enabled", "adaptive", "disabled"]
    budget_tokens: Count | None = None
    display: Literal["summarized", "omitted", "updates", "titles"] = "summarized"


class ThinkingTurns(Body):
    type: Literal["thinking_turns"]
    value: Annotated[int, Field(ge=1, lt=2**31)]


class ClearThinking(Body):
    neutral: ClassVar = {"keep": ["all", {"type": "all"}]}
    type: Literal["clear_thinking_20251015"]
    keep: ThinkingTurns | None = None


class ContextManagement(Body):
    edits: Items[ClearThinking] = Field(default=[])


class CountTokensBody(Body):
    harmless = frozenset(
        {"metadata", "cache_control", "service_tier", "speed", "inference_geo", "diagnostics", "billing_policy"}
        | {"fallbacks", "fallback_credit_token"}  # for a refusal, which is never a stop reason here
        | {"safeguards"}  # without verdicts in the reply, Claude Code makes its own checks
    )
    neutral: ClassVar = {"mcp_servers": [[]]}

    model: Name | None = None
    system: Texts = Field(default=[])
    messages: Annotated[Items[InputMessage], Field(min_length=1)]
    tools: Annotated[Items[CustomTool], at_most(MAX_TOOLS, "tools")] = Field(default=[])
    tool_choice: ToolChoiceConfig | None = None
    thinking: ThinkingConfig | None = None
    output_config: OutputConfig = OutputConfig()
    output_format: OutputFormat | None = None  # the beta's name for `output_config.format`
    context_management: ContextManagement = ContextManagement()


class MessagesBody(CountTokensBody):
    max_tokens: Count
    stop_sequences: Items[str] = Field(default=[])
    stream: bool = False
    thread: Json | None = None  # refused, with a code of its own
    temperature: float | None = None  # chat checks their ranges
    top_p: float | None = None
    top_k: int | None = None
