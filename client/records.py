"""The records that the client returns, and their parsing from the coordinator's JSON."""

import json
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Literal

from ..comm.http import TowlineError

Json = dict[str, Any]
Status = Literal["submitted", "running", "finished", "failed", "cancelled"]

ONLY_REASONING = "The reply ended before the model had gone from its reasoning to an answer."


@dataclass(frozen=True, kw_only=True)
class Token:
    text: str
    logprob: float | None  # None for the first token of an echoed prompt
    alternatives: Mapping[str, float]  # likeliest first
    offset: int | None = None  # in characters from the start of the prompt; None in a chat


@dataclass(frozen=True, kw_only=True)
class ToolCall:
    id: str
    name: str
    arguments_json: str

    def __str__(self) -> str:
        return f"{self.name}({self.arguments_json})"

    @property
    def arguments(self) -> Json:
        arguments: Json = json.loads(self.arguments_json)
        return arguments

    def result(self, value: object) -> Json:
        """The message that answers this call. A value that is not text is sent as JSON."""
        content = value if isinstance(value, str) else json.dumps(value, ensure_ascii=False, default=to_builtin)
        return {"role": "tool", "tool_call_id": self.id, "content": content}


@dataclass(frozen=True, kw_only=True)
class Usage:
    """A job's tokens, over all of its choices."""

    prompt_tokens: int
    completion_tokens: int
    cached_tokens: int  # of `prompt_tokens`, those that the prefix cache had
    reasoning_tokens: int  # of `completion_tokens`


@dataclass(frozen=True, kw_only=True)
class Choice:
    """One answer or, in a stream, the next piece of one."""

    index: int
    text: str
    finish_reason: str | None
    tokens: tuple[Token, ...]  # empty unless logprobs were asked for
    reasoning: str = ""
    tool_calls: tuple[ToolCall, ...] = ()  # each is whole, in a stream too
    token_ids: tuple[int, ...] = ()  # with `return_token_ids`, as is the next
    prompt_token_ids: tuple[int, ...] = ()
    prompt_logprobs: tuple[Mapping[int, float], ...] = ()  # by token id, at each position. The first is empty
    usage: Usage | None = None  # the whole job's. In a stream, only the last piece has it

    @property
    def message(self) -> Json:
        """The assistant's message, for the next turn of the chat."""
        return assistant_message([self])

    @property
    def only_reasoning(self) -> bool:
        return bool(self.reasoning) and not self.text and not self.tool_calls


@dataclass(frozen=True)
class Failure:
    message: str
    code: str | None = None


class JobFailed(TowlineError):
    """There is no answer to read, because the job failed, was cancelled or was refused."""

    def __init__(self, error: Failure, job_id: str | None) -> None:
        super().__init__(error, job_id)
        self.error = error
        self.job_id = job_id

    def __str__(self) -> str:
        return f"{self.job_id or 'A prompt'} has no answer: {self.error.message}"


class StreamReset(TowlineError):
    """The output streamed so far was lost, and is not part of the job's result. The job keeps running."""

    def __init__(self, job_id: str) -> None:
        super().__init__(job_id)
        self.job_id = job_id

    def __str__(self) -> str:
        return f"{self.job_id} lost its tokens, and made others. Discard those read so far, and stream it again."


@dataclass(frozen=True, kw_only=True)
class Result:
    """How a job ended: with a `reply` in OpenAI's shape, or with an `error`."""

    job_id: str | None = None  # None if the prompt was refused, and so never became a job
    reply: Json | None = None
    error: Failure | None = None

    @property
    def choices(self) -> tuple[Choice, ...]:
        if self.error is not None:
            raise JobFailed(self.error, self.job_id)
        assert self.reply is not None
        return read_choices(self.reply)

    @property
    def text(self) -> str:
        """The first choice's text."""
        return self.choices[0].text

    @property
    def reasoning(self) -> str:
        return self.choices[0].reasoning

    @property
    def tool_calls(self) -> tuple[ToolCall, ...]:
        return self.choices[0].tool_calls

    @property
    def message(self) -> Json:
        return self.choices[0].message

    @property
    def usage(self) -> Usage | None:
        return _read_usage(self.reply) if self.reply else None

    @property
    def system_fingerprint(self) -> str | None:
        """Identifies the weights and the precision that made the answer."""
        return self.reply.get("system_fingerprint") if self.reply else None


@dataclass(frozen=True, kw_only=True)
class Job:
    """A job at one moment. Times are seconds since 1970, by the coordinator's clock."""

    id: str
    user: str | None = None  # None for an operator's job
    status: Status
    model: str | None
    system_fingerprint: str | None  # None until it has been checked against its model
    preview: str
    created_at: float
    started_at: float | None
    ended_at: float | None
    prompt_tokens: int | None
    completion_tokens: int
    waiting_for: str | None
    error: Failure | None
    request: Json | None = field(repr=False)  # None in a list of jobs
    result: Result | None = field(repr=False)  # None until it ends, and in a list of jobs

    @property
    def ended(self) -> bool:
        return self.status not in ("submitted", "running")


def identifies_weights(fingerprint: str | None) -> bool:
    """False for stored replies of the first release: they have no fingerprint, or one of a sample of the weights."""
    return fingerprint is not None and fingerprint.startswith("fp_")


def assistant_message(pieces: Sequence[Choice]) -> Json:
    """Joins the pieces of one choice."""
    message: Json = {"role": "assistant", "content": "".join(piece.text for piece in pieces)}
    if reasoning := "".join(piece.reasoning for piece in pieces):
        message["reasoning_content"] = reasoning
    if calls := [call for piece in pieces for call in piece.tool_calls]:
        message["tool_calls"] = [
            {"id": call.id, "type": "function", "function": {"name": call.name, "arguments": call.arguments_json}}
            for call in calls
        ]
    return message


def to_builtin(value: object) -> object:
    """A request may hold any mapping or sequence, but `json` encodes only the built-in ones."""
    if isinstance(value, Mapping):
        return dict(value)
    if isinstance(value, Sequence) and not isinstance(value, bytes | bytearray):
        return list(value)
    if hasattr(value, "tolist"):  # numpy's arrays and numbers, as data frames hold
        return value.tolist()
    raise TypeError(f"A request cannot hold a value of type {type(value).__name__}.")


def read_job(view: Json) -> Job:
    error = Failure(view["error"]["message"], view["error"]["code"]) if view["error"] else None
    if view["status"] == "cancelled":
        error = Failure("The job was cancelled.", "cancelled")
    has_result = "result" in view and (view["result"] or error)
    return Job(
        id=view["id"],
        user=view.get("user"),
        status=view["status"],
        model=view["model"],
        system_fingerprint=view["system_fingerprint"],
        preview=view["preview"],
        created_at=view["created_at"],
        started_at=view["started_at"],
        ended_at=view["ended_at"],
        prompt_tokens=view["progress"]["prompt_tokens"],
        completion_tokens=view["progress"]["completion_tokens"],
        waiting_for=view["waiting_for"],
        error=error,
        request=view.get("request"),
        result=Result(job_id=view["id"], reply=view["result"], error=error) if has_result else None,
    )


def read_choices(reply: Json) -> tuple[Choice, ...]:
    """Parses a completion or a chat completion, either whole or one streamed chunk."""
    # A chat has one prompt, so its ids and logprobs stand beside the choices.
    ids, logprobs, usage = *_read_prompt(reply), _read_usage(reply)
    choices = []
    for choice in reply["choices"]:
        message = choice.get("message") or choice.get("delta") or {}
        own_ids, own_logprobs = _read_prompt(choice)
        if "message" in choice:
            own_ids, own_logprobs = ids, logprobs
        elif "delta" in choice and choice["index"] == 0:  # a chunk may hold several of its pieces
            own_logprobs, logprobs = logprobs, ()
        choices.append(
            Choice(
                index=choice["index"],
                text=choice.get("text") or message.get("content") or "",
                finish_reason=choice["finish_reason"],
                tokens=_read_tokens(choice["logprobs"]) if choice["logprobs"] else (),
                reasoning=message.get("reasoning_content") or "",
                tool_calls=_read_calls(message.get("tool_calls") or []),
                token_ids=tuple(choice.get("token_ids") or ()),
                prompt_token_ids=own_ids,
                prompt_logprobs=own_logprobs,
                usage=usage,
            )
        )
    return tuple(choices)


def _read_prompt(holder: Json) -> tuple[tuple[int, ...], tuple[Mapping[int, float], ...]]:
    positions = holder.get("prompt_logprobs") or ()
    logprobs = tuple({int(id): entry["logprob"] for id, entry in (entries or {}).items()} for entries in positions)
    return tuple(holder.get("prompt_token_ids") or ()), logprobs


def _read_usage(reply: Json) -> Usage | None:
    """Replies that an earlier release stored have no details."""
    if not (usage := reply.get("usage")):
        return None
    return Usage(
        prompt_tokens=usage["prompt_tokens"],
        completion_tokens=usage["completion_tokens"],
        cached_tokens=usage.get("prompt_tokens_details", {}).get("cached_tokens", 0),
        reasoning_tokens=usage.get("completion_tokens_details", {}).get("reasoning_tokens", 0),
    )


def _read_calls(calls: list[Json]) -> tuple[ToolCall, ...]:
    return tuple(
        ToolCall(id=call["id"], name=call["function"]["name"], arguments_json=call["function"]["arguments"])
        for call in calls
    )


def _read_tokens(logprobs: Json) -> tuple[Token, ...]:
    if "content" not in logprobs:
        columns = (logprobs[name] for name in ("tokens", "token_logprobs", "top_logprobs", "text_offset"))
        return tuple(
            Token(text=text, logprob=logprob, alternatives=top or {}, offset=offset)
            for text, logprob, top, offset in zip(*columns, strict=True)
        )
    tokens = []
    for entry in logprobs["content"]:
        alternatives: dict[str, float] = {}
        for other in entry["top_logprobs"]:
            alternatives.setdefault(other["token"], other["logprob"])  # of equal texts, keep the likelier
        tokens.append(Token(text=entry["token"], logprob=entry["logprob"], alternatives=alternatives))
    return tuple(tokens)
