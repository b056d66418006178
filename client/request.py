"""Builds a job's request body from a prompt and options. The coordinator validates the values."""

import json
import uuid
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, TypeAlias, TypedDict

from .records import Failure, Json, Result, to_builtin

# Text, token ids, or chat messages.
Prompt: TypeAlias = str | Sequence[int] | Sequence[Mapping[str, Any]]


class ChatOptions(TypedDict, total=False):
    """The options that only a chat takes."""

    tools: Sequence[Mapping[str, Any]] | None
    tool_choice: str | Mapping[str, Any] | None
    parallel_tool_calls: bool | None
    reasoning_effort: str | None
    chat_template_kwargs: Mapping[str, Any] | None
    continue_final_message: bool | None
    add_generation_prompt: bool | None


class Options(ChatOptions, total=False):
    """The fields of OpenAI's requests, and a few more. None is the same as leaving one out."""

    model: str | None
    max_tokens: int | None
    min_tokens: int | None
    n: int | None
    best_of: int | None
    seed: int | None
    temperature: float | None
    top_k: int | None
    top_p: float | None
    min_p: float | None
    frequency_penalty: float | None
    presence_penalty: float | None
    repetition_penalty: float | None
    logit_bias: Mapping[int, float] | Mapping[str, float] | None
    stop: str | Sequence[str] | None
    stop_token_ids: Sequence[int] | None
    ignore_eos: bool | None
    response_format: Mapping[str, Any] | None
    echo: bool | None
    logprobs: int | None  # how many alternatives to give for each token, for chat too
    prompt_logprobs: int | None
    return_token_ids: bool | None
    skip_special_tokens: bool | None


@dataclass(frozen=True)
class Submission:
    """A request body with its idempotency key, so that retries make only one job."""

    body: bytes
    key: str

    @classmethod
    def of(cls, request: Json, key: str | None = None) -> "Submission":
        return cls(json.dumps(request, default=to_builtin).encode(), key or uuid.uuid4().hex)


def make_request(prompt: Prompt, options: Mapping[str, Any]) -> Json:
    request = {name: value for name, value in options.items() if value is not None}
    if not (isinstance(prompt, Sequence) and prompt and isinstance(prompt[0], Mapping)):
        return {"prompt": prompt} | request
    return {"messages": prompt} | for_chat(request)


def make_submission(prompt: Prompt, options: Mapping[str, Any]) -> Submission | Result:
    """Returns a failed result if the prompt cannot be serialised to JSON."""
    try:
        return Submission.of(make_request(prompt, options))
    except TypeError as error:
        return Result(error=Failure(str(error)))


def asks_for_token_data(options: Mapping[str, Any]) -> bool:
    """Whether the reply will hold logprobs or token ids. A count of 0 asks for logprobs without alternatives."""
    values = (options.get(name) for name in ("logprobs", "prompt_logprobs", "return_token_ids"))
    return any(value is not None and value is not False for value in values)


def for_chat(options: Json) -> Json:
    """The chat API splits `logprobs` into two fields, and refuses `echo` even when it is false."""
    options = {name: value for name, value in options.items() if name != "echo" or value}
    if type(count := options.get("logprobs")) is int:
        options |= {"logprobs": True, "top_logprobs": count}
    return options
