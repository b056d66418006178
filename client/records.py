"""The records that the client returns, and their parsing from the coordinator's JSON."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, Literal

from ..comm.http import TowlineError

Json = dict[str, Any]
Status = Literal["submitted", "running", "finished", "failed", "cancelled"]


@dataclass(frozen=True, kw_only=True)
class Token:
    text: str
    logprob: float | None  # None for the first token of an echoed prompt
    alternatives: Mapping[str, float]  # likeliest first
    offset: int | None = None  # in characters from the start of the prompt; None in a chat


@dataclass(frozen=True, kw_only=True)
class Choice:
    """One answer or, in a stream, the next piece of one."""

    index: int
    text: str
    finish_reason: str | None
    tokens: tuple[Token, ...]  # empty unless logprobs were asked for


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
    def system_fingerprint(self) -> str | None:
        """Identifies the weights and the precision that made the answer."""
        return self.reply.get("system_fingerprint") if self.reply else None


@dataclass(frozen=True, kw_only=True)
class Job:
    """A job at one moment. Times are seconds since 1970, by the coordinator's clock."""

    id: str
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


def read_job(view: Json) -> Job:
    error = Failure(view["error"]["message"], view["error"]["code"]) if view["error"] else None
    if view["status"] == "cancelled":
        error = Failure("The job was cancelled.", "cancelled")
    has_result = "result" in view and (view["result"] or error)
    return Job(
        id=view["id"],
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
    return tuple(
        Choice(
            index=choice["index"],
            text=choice["text"] if "text" in choice else (choice.get("message") or choice["delta"])["content"],
            finish_reason=choice["finish_reason"],
            tokens=_read_tokens(choice["logprobs"]) if choice["logprobs"] else (),
        )
        for choice in reply["choices"]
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
