"""From the lines of an input file to jobs. Whatever is wrong with a line fails that line alone."""

import time
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Annotated, Any, Literal

import msgspec
from pydantic import Field

from ..errors import Problem, bad_request, refusal
from ..jobs.job import Job
from ..protocol.bodies import Body, ChatBody, CompletionBody, check_body
from ..protocol.json_text import decode_json
from ..protocol.model import Model
from ..protocol.plan import MAX_SEQUENCES, make_plan
from ..store.ids import new_id
from ..store.jobs import Submission
from .batch import Batch, Entry
from .lines import MAX_LINE_BYTES, Cursor, Line

_ID_CHARACTERS = 512
_SLICE_SECONDS = 1.0
_FORMAT = "The file must be UTF-8, with one whole request on each line and no array around them."

Models = Mapping[str | None, Model | Problem | None]  # by the name asked for; None while its card has yet to come


class _Envelope(Body):
    custom_id: Annotated[str, Field(min_length=1, max_length=_ID_CHARACTERS)]
    method: Literal["POST"]
    url: str
    body: dict[str, Any]


@dataclass(frozen=True)
class Request:
    """A line, checked as far as it can be without knowing the model."""

    end: Cursor
    custom_id: str | None
    body: CompletionBody | ChatBody | Problem
    raw: bytes = b""


@dataclass
class Intake:
    """What a slice of the file comes to."""

    end: Cursor
    entries: list[Entry] = field(default_factory=list)
    submissions: list[Submission] = field(default_factory=list)


def read_request(line: Line, batch: Batch) -> Request:
    custom_id, endpoint = None, batch.order.endpoint
    try:
        data = _decode(line)
        if isinstance(given := data.get("custom_id"), str) and len(given) <= _ID_CHARACTERS:
            custom_id = given or None
        if batch.stop is not None:  # the rest of its file is read only so that every request is reported
            return Request(line.end, custom_id, batch.stop.problem)
        envelope = check_body(data, _Envelope)
        if envelope.url != endpoint:
            raise bad_request(f"`url` must be the batch's endpoint, {endpoint}, not {envelope.url[:80]!r}.", "url")
        shape: type[CompletionBody | ChatBody] = CompletionBody if endpoint == "/v1/completions" else ChatBody
        body = check_body(envelope.body, shape)
        if body.stream:
            raise bad_request("A request in a batch cannot be streamed. Leave out `stream`.", "stream")
        return Request(line.end, custom_id, body, msgspec.json.encode(envelope.body))
    except Exception as error:
        return Request(line.end, custom_id, refusal(error))


def refuse_repeats(requests: Sequence[Request], earlier: Mapping[str, int]) -> list[Request]:
    """The first line with a `custom_id` keeps it. `earlier` has the lines of those that came before this slice."""
    first = dict(earlier)

    def checked(request: Request) -> Request:
        id, own = request.custom_id, request.end.line
        if id is None or first.setdefault(id, own) == own:
            return request
        message = f"`custom_id` {id!r} was already used on line {first[id]}. Give each request its own."
        return replace(request, body=Problem(400, message, "duplicate_custom_id", "custom_id"))

    return [checked(request) for request in requests]


def take_in(batch: str, requests: Sequence[Request], models: Models, end: Cursor) -> Intake:
    """Stops short of `end` if the jobs are large or slow: all are in memory at once, and other batches wait."""
    intake = Intake(end)
    sequences, deadline = 0, time.monotonic() + _SLICE_SECONDS
    for request in requests:
        made = _submission(batch, request, models)
        if isinstance(made, Problem):
            intake.entries.append(Entry(request.end.line, request.custom_id, problem=made))
        else:
            intake.entries.append(Entry(request.end.line, request.custom_id, job=made.job.id))
            intake.submissions.append(made)
            sequences += len(made.job.outputs)
        if sequences >= MAX_SEQUENCES or time.monotonic() > deadline:
            return replace(intake, end=request.end)
    return intake


def _decode(line: Line) -> dict[str, Any]:
    if line.data is None:
        message = f"The line is longer than {MAX_LINE_BYTES // 2**20} MB. {_FORMAT}"
        raise bad_request(message, code="line_too_long")
    try:
        line.data.decode()  # msgspec would count a bad byte's place from the start of its string
        data = decode_json(line.data)
    except UnicodeDecodeError as error:
        message = f"The line is not UTF-8, at its byte {error.start + 1}. Save the file as UTF-8."
        raise bad_request(message, code="invalid_encoding") from None
    except ValueError as error:
        message = f"The line is not valid JSON: {error}. {_FORMAT}"
        raise bad_request(message, code="invalid_json_line") from None
    if not isinstance(data, dict):
        raise bad_request(f"The line is not a JSON object. {_FORMAT}", code="invalid_json_line")
    return data


def _submission(batch: str, request: Request, models: Models) -> Submission | Problem:
    body = request.body
    if isinstance(body, Problem):
        return body
    model = models[body.model]
    if isinstance(model, Problem):
        return model
    job = Job(id=new_id("job-"), model=body.model, created=time.time(), batch=batch)
    try:
        if model is not None:
            job.model = model.name
            job.set_plan(make_plan(body, model))
    except Exception as error:
        return refusal(error)
    return Submission(job, request.raw, body.preview())
