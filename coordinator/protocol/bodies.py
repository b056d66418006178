"""The requests that make a job, checked as far as they can be without knowing the model."""

from collections.abc import Sequence
from functools import cache
from typing import Annotated, Any, ClassVar, Literal, TypeVar, cast

from pydantic import (
    BaseModel,
    BeforeValidator,
    ConfigDict,
    Field,
    ValidationError,
    WrapValidator,
    model_validator,
)
from pydantic_core import ErrorDetails

from ...comm.messages import MAX_ALTERNATIVES
from ..errors import ApiError, bad_request

T = TypeVar("T")

MAX_CHOICES = 128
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
        {"user", "metadata", "store", "service_tier", "safety_identifier", "parallel_tool_calls", "prediction"}
        | {"prompt_cache_key", "prompt_cache_retention", "prompt_cache_options"}
    )
    neutral: ClassVar = {
        "suffix": [""],
        "tools": [[]],
        "functions": [[]],
        "tool_choice": ["none", "auto"],
        "function_call": ["none", "auto"],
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
    stream: bool = False
    stream_options: StreamOptions = StreamOptions()

    @property
    def token_limit(self) -> int | None:
        """lm-eval sends its default as `max_tokens` beside a task's own `max_new_tokens`, so that one comes first."""
        limits = (self.max_new_tokens, self.max_completion_tokens, self.max_tokens)
        return next((limit for limit in limits if limit is not None), None)


class CompletionBody(JobBody):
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


class Message(Body):
    harmless = frozenset({"annotations", "parsed"})  # clients send our replies back as they hold them
    neutral: ClassVar = {"tool_calls": [[]]}
    role: Literal["system", "developer", "user", "assistant"]
    content: Annotated[
        str | Items[TextPart], _one_of("a string or a list of text parts; images, audio and files are not supported")
    ] = ""
    name: str | None = None

    @property
    def text(self) -> str:
        return self.content if isinstance(self.content, str) else "\n".join(part.text for part in self.content)


class ChatBody(JobBody):
    messages: Annotated[Items[Message], Field(min_length=1)]
    logprobs: bool = False
    top_logprobs: Alternatives | None = None

    def preview(self) -> str:
        return self.messages[-1].text


def parse_body(data: Any) -> CompletionBody | ChatBody:
    """Checks decoded JSON as whichever kind of job it looks like."""
    if isinstance(data, dict) and data.get("messages") is not None:
        return check_body(data, ChatBody)
    return check_body(data, CompletionBody)


def check_body(data: Any, shape: type[Shape]) -> Shape:
    try:
        return shape.model_validate(data)
    except ValidationError as error:
        raise invalid(error.errors(include_url=False)) from None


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
    complaint = error["msg"].removeprefix("Value error, ").removeprefix("Input ")
    if error["type"] == "literal_error" and isinstance(error["input"], str):
        complaint += f", not {error['input'][:40]!r}"
    return bad_request(f"`{param}` {complaint[0].lower()}{complaint[1:]}.", param)
