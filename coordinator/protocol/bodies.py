"""Request bodies, validated as far as is possible without knowing the model."""

from collections import Counter
from collections.abc import Callable, Sequence
from functools import cache
from typing import Annotated, Any, ClassVar, Literal, Self, TypeVar, cast

from pydantic import (
    BaseModel,
    BeforeValidator,
    ConfigDict,
    Field,
    PrivateAttr,
    ValidationError,
    ValidationInfo,
    WrapValidator,
    field_validator,
    model_validator,
)
from pydantic_core import ErrorDetails

from ...comm.messages import MAX_ALTERNATIVES
from ..errors import ApiError, bad_request

T = TypeVar("T")

MAX_CHOICES = 128
MAX_TOOLS = 1024
MAX_LISTED_IDS = 4096  # in `logit_bias` or `stop_token_ids`, which travel with every sequence
_QUOTED_CHARACTERS = 100  # of a key, in an error
Items = Annotated[list[T], Field(fail_fast=True)]  # a plain list would build an error for each wrong item
Count = Annotated[int, Field(ge=0, lt=2**31)]
Choices = Annotated[int, Field(ge=1, le=MAX_CHOICES)]
Alternatives = Annotated[int, Field(ge=0, le=MAX_ALTERNATIVES)]
Penalty = Annotated[float, Field(ge=-2, le=2)]
Bias = Annotated[float, Field(ge=-100, le=100)]
TokenKey = Annotated[str, Field(max_length=_QUOTED_CHARACTERS)]
Name = Annotated[str, Field(min_length=1, max_length=512)]  # PostgreSQL cannot index a longer one


def _one_of(forms: str) -> WrapValidator:
    """One plain sentence, in place of pydantic's complaint about each member of a union."""

    def validate(value: Any, handler: Any) -> Any:
        try:
            return handler(value)
        except ValidationError:
            raise ValueError(f"must be {forms}") from None

    return WrapValidator(validate)


def at_most(count: int, what: str) -> BeforeValidator:
    """Unlike pydantic's `max_length`, this counts a list or an object before any of its items is checked."""

    def validate(value: Any) -> Any:
        if isinstance(value, list | dict) and len(value) > count:
            raise ValueError(f"can hold {count} {what} at most")
        return value

    return BeforeValidator(validate)


def _whole(value: Any) -> Any:
    """JSON has one kind of number, and data frames write 2 as 2.0."""
    return int(value) if isinstance(value, float) and value.is_integer() and abs(value) <= 2**53 else value


class Body(BaseModel):
    """Null means absent. A field that we do not know is refused by name, unless it cannot change the answer."""

    model_config = ConfigDict(strict=True, extra="forbid", allow_inf_nan=False)
    harmless: ClassVar[frozenset[str]] = frozenset()  # with any value
    neutral: ClassVar[dict[str, list[Any]]] = {}  # unsupported, but these values ask for nothing

    @model_validator(mode="before")
    @classmethod
    def _drop_what_says_nothing(cls, data: Any) -> Any:
        if not isinstance(data, dict):
            return data
        said = {key: _whole(value) for key, value in data.items() if value is not None and key not in cls.harmless}
        said = {key: value for key, value in said.items() if value not in cls.neutral.get(key, ())}
        known = _keys(cls)
        unknown = next((key for key in said if key not in known), None)  # one error is enough
        kept = {key: value for key, value in said.items() if key in known}
        return kept if unknown is None else kept | {unknown[:_QUOTED_CHARACTERS]: None}


@cache
def _keys(shape: type[Body]) -> frozenset[str]:
    return frozenset(field.alias or name for name, field in shape.model_fields.items())


Shape = TypeVar("Shape", bound=Body)


class StreamOptions(Body):
    harmless = frozenset({"include_obfuscation"})
    include_usage: bool = False
    continuous_usage_stats: bool = False


class JsonSchema(Body):
    harmless = frozenset({"name", "description", "strict"})
    definition: dict[str, Any] = Field({}, alias="schema")


class ResponseFormat(Body):
    type: Literal["text", "json_object", "json_schema"]
    json_schema: JsonSchema | None = None


class JobBody(Body):
    harmless = frozenset(
        {"user", "metadata", "store", "service_tier", "safety_identifier", "prediction"}
        | {"prompt_cache_key", "prompt_cache_retention", "prompt_cache_options"}
    )
    neutral: ClassVar = {
        "suffix": [""],
        "tools": [[]],
        "functions": [[]],
        "function_call": ["none", "auto"],
        "include_reasoning": [True],
        "verbosity": ["medium"],
        "modalities": [["text"]],
        "num_beams": [1],
        "num_return_sequences": [1],
    }

    model: Name | None = None
    max_tokens: Count | None = None
    max_completion_tokens: Count | None = None
    max_new_tokens: Count | None = None
    min_tokens: Count = 0
    n: Choices = 1
    best_of: Choices | None = None
    seed: Annotated[int, Field(ge=-(2**63), lt=2**64)] | None = None
    temperature: Annotated[float, Field(ge=0, le=2)] = 1.0
    do_sample: bool = True
    top_k: Annotated[int, Field(ge=-1, lt=2**31)] = 0
    top_p: Annotated[float, Field(ge=0, le=1)] = 1.0
    min_p: Annotated[float, Field(ge=0, le=1)] = 0.0
    frequency_penalty: Penalty = 0.0
    presence_penalty: Penalty = 0.0
    repetition_penalty: Annotated[float, Field(ge=0.01, le=100)] = 1.0
    logit_bias: Annotated[dict[TokenKey, Bias], at_most(MAX_LISTED_IDS, "tokens")] = {}
    stop: Annotated[str | Items[str], _one_of("a string or a list of strings")] = []
    stop_token_ids: Annotated[Items[int], at_most(MAX_LISTED_IDS, "tokens")] = []
    ignore_eos: bool = False
    response_format: ResponseFormat | None = None
    prompt_logprobs: Alternatives | None = None
    return_token_ids: bool = False
    skip_special_tokens: bool = True
    stream: bool = False
    stream_options: StreamOptions = StreamOptions()

    @property
    def token_limit(self) -> int | None:
        """lm-eval sends its default as `max_tokens` beside a task's own `max_new_tokens`, so that one comes first."""
        limits = (self.max_new_tokens, self.max_completion_tokens, self.max_tokens)
        return next((limit for limit in limits if limit is not None), None)


class CompletionBody(JobBody):
    harmless = JobBody.harmless | {"parallel_tool_calls"}
    neutral: ClassVar = JobBody.neutral | {"tool_choice": ["none", "auto"]}

    prompt: Annotated[
        str | Items[str] | Items[int] | Items[Items[int]],
        _one_of("a string, a list of strings, a list of token ids, or a list of such lists"),
    ]
    echo: bool = False
    logprobs: Alternatives | None = None

    @property
    def prompts(self) -> Sequence[str | list[int]]:
        if isinstance(self.prompt, str) or not self.prompt or isinstance(self.prompt[0], int):
            return [cast("str | list[int]", self.prompt)]
        return self.prompt

    def preview(self) -> str:
        first = self.prompts[0]
        return first if isinstance(first, str) else str(first[:20])


class TextPart(Body):
    harmless = frozenset({"cache_control", "prompt_cache_breakpoint"})
    type: Literal["text"]
    text: str


class CalledFunction(Body):
    harmless = frozenset({"parsed_arguments"})
    name: str
    arguments: Annotated[str | dict[str, Any], _one_of("a JSON object, or a string that holds one")] = ""


class ToolCall(Body):
    harmless = frozenset({"index", "extra_content", "provider_specific_fields", "cache_control"})
    id: str = ""
    type: Literal["function"] = "function"
    function: CalledFunction


class Message(Body):
    # Clients send our replies back as they hold them.
    harmless = frozenset({"annotations", "parsed", "provider_specific_fields", "cache_control"})
    neutral: ClassVar = {
        key: [[], ""] for key in ("tool_calls", "images", "thinking_blocks", "reasoning_details", "refusal")
    }
    role: Literal["system", "developer", "user", "assistant", "tool"]
    content: Annotated[
        str | Items[TextPart], _one_of("a string or a list of text parts; images, audio and files are not supported")
    ] = ""
    name: str | None = None
    reasoning_content: str = ""
    reasoning: str = ""  # other servers' names for it
    thinking: str = ""
    tool_calls: Items[ToolCall] = []
    tool_call_id: str | None = None

    @model_validator(mode="after")
    def _fits_its_role(self) -> Self:
        if self.role != "assistant" and (self.tool_calls or self.thought):
            raise ValueError(f"has {'`tool_calls`' if self.tool_calls else 'reasoning'}, so its role must be assistant")
        return self

    @property
    def text(self) -> str:
        return self.content if isinstance(self.content, str) else "\n".join(part.text for part in self.content)

    @property
    def thought(self) -> str:
        return self.reasoning_content or self.reasoning or self.thinking


class Function(Body):
    neutral: ClassVar = {"type": ["function"]}  # some releases of Open WebUI repeat it here
    name: Name
    description: str | None = None
    parameters: dict[str, Any] | None = None
    strict: bool = False
    returns: Any = Field(None, alias="return")  # which `transformers` writes for a function, and some templates show


class Tool(Body):
    harmless = frozenset({"cache_control"})
    type: Literal["function"]
    function: Function
    _definition: dict[str, Any] = PrivateAttr()

    @model_validator(mode="wrap")
    @classmethod
    def _keep_order(cls, data: Any, handler: Callable[[Any], Self]) -> Self:
        tool = handler(data)
        if isinstance(data, dict):
            given = data["function"] if isinstance(data["function"], dict) else dict(tool.function)
            parts = {"type": tool.type, "function": {key: value for key, value in given.items() if value is not None}}
            tool._definition = {key: parts[key] for key in data if key in parts}
        return tool

    @property
    def definition(self) -> dict[str, Any]:
        """With its keys in the user's order, which a template shows."""
        return self._definition


class FunctionName(Body):
    name: Name


class NamedTool(Body):
    type: Literal["function"]
    function: FunctionName


class AllowedTools(Body):
    mode: Literal["auto", "required"] = "auto"
    tools: Items[NamedTool]


class AllowedToolsChoice(Body):
    type: Literal["allowed_tools"]
    allowed_tools: AllowedTools


ToolChoice = Literal["auto", "none", "required"] | NamedTool | AllowedToolsChoice
Effort = Literal["none", "minimal", "low", "medium", "high", "xhigh", "max"]


class ChatOptions(Body):
    """What shapes a chat's prompt, beside its messages."""

    tools: Annotated[Items[Tool], at_most(MAX_TOOLS, "tools")] = []
    tool_choice: Annotated[
        ToolChoice,
        _one_of('"auto", "none", "required", {"type": "function", "function": {"name": ...}}, or `allowed_tools`'),
    ] = "auto"
    parallel_tool_calls: bool = True
    reasoning_effort: Effort | None = None
    chat_template_kwargs: dict[str, Any] = {}
    continue_final_message: bool = False
    add_generation_prompt: bool | None = None  # unless the final message is continued

    @field_validator("tools")
    @classmethod
    def _names_differ(cls, tools: list[Tool]) -> list[Tool]:
        names = Counter(tool.function.name for tool in tools)
        if len(names) < len(tools):
            raise ValueError(f"has several tools named {names.most_common(1)[0][0][:_QUOTED_CHARACTERS]!r}")
        return tools

    @field_validator("tool_choice")
    @classmethod
    def _choice_is_offered(cls, choice: ToolChoice, info: ValidationInfo) -> ToolChoice:
        offered = {tool.function.name for tool in info.data.get("tools", ())}
        if unknown := next((name for name in _chosen(choice) or () if name not in offered), None):
            raise ValueError(f"names {unknown[:_QUOTED_CHARACTERS]!r}, which is not in `tools`")
        if _is_forced(choice) and (not offered or _chosen(choice) == []):
            raise ValueError("requires a call, but there is no tool to call")
        return choice

    @property
    def callable(self) -> list[Function]:
        """The tools that the reply may call. If there are none, the model is not shown any."""
        chosen = _chosen(self.tool_choice)
        names = {tool.function.name for tool in self.tools} if chosen is None else set(chosen)
        return [tool.function for tool in self.tools if tool.function.name in names]

    @property
    def offers_tools(self) -> bool:
        return bool(self.tools) and _chosen(self.tool_choice) != []

    @property
    def must_call(self) -> bool:
        return _is_forced(self.tool_choice)


def _chosen(choice: ToolChoice) -> list[str] | None:
    """The names that it allows, or None for all."""
    if isinstance(choice, str):
        return [] if choice == "none" else None
    return [tool.function.name for tool in ([choice] if isinstance(choice, NamedTool) else choice.allowed_tools.tools)]


def _is_forced(choice: ToolChoice) -> bool:
    mode = choice.allowed_tools.mode if isinstance(choice, AllowedToolsChoice) else choice
    return mode not in ("auto", "none")


class ChatBody(ChatOptions, JobBody):
    messages: Annotated[Items[Message], Field(min_length=1)]
    logprobs: bool = False
    top_logprobs: Alternatives | None = None
    clamp_max_tokens: bool = False  # a length that does not fit after the prompt is lowered, not refused

    def preview(self) -> str:
        last = self.messages[-1]
        if last.role != "tool":
            return last.text or ", ".join(f"Call of {call.function.name}" for call in last.tool_calls) or last.thought
        calls = (call for message in reversed(self.messages) for call in message.tool_calls)
        name = next((call.function.name for call in calls if call.id == last.tool_call_id), last.name or "a tool")
        return f"Result of {name}: {last.text}"


def parse_body(data: Any) -> CompletionBody | ChatBody:
    """Checks decoded JSON as whichever kind of job it looks like."""
    if isinstance(data, dict) and data.get("messages") is not None:
        return check_body(data, ChatBody)
    return check_body(data, CompletionBody)


def check_body(data: Any, shape: type[Shape]) -> Shape:
    try:
        return shape.model_validate(data)
    except ValidationError as error:
        errors = error.errors(include_url=False)
    if shape is CompletionBody and (param := str(next(iter(errors[0]["loc"]), ""))) in ChatOptions.model_fields:
        message = f"`{param}` is only for a chat. Send `messages`, not a `prompt`."
        raise bad_request(message, param, "unsupported_parameter")
    raise invalid(errors)


def invalid(errors: Sequence[ErrorDetails]) -> ApiError:
    """The first of pydantic's errors, as a sentence that names the field."""
    error = errors[0]
    param = ".".join(str(part)[:_QUOTED_CHARACTERS] for part in error["loc"])
    if not param:
        return bad_request("The request's body must be a JSON object.")
    if error["type"] == "extra_forbidden":
        return bad_request(f"`{param}` is not supported.", param, "unsupported_parameter")
    if error["type"] == "missing":
        return bad_request(f"`{param}` is required.", param)
    if error["type"] == "model_type":  # pydantic would name our class
        return bad_request(f"`{param}` must be an object.", param)
    complaint = error["msg"].removeprefix("Value error, ").removeprefix("Input ")
    if error["type"] == "literal_error" and isinstance(error["input"], str):
        complaint += f", not {error['input'][:40]!r}"
    return bad_request(f"`{param}` {complaint[0].lower()}{complaint[1:]}.", param)
