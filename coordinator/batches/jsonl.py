"""A batch's JSONL files, a slice at a time: from input lines to jobs, and from their outcomes to output lines."""

import io
import re
import time
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import IO, Annotated, Any, Literal

import msgspec
from msgspec.structs import replace
from pydantic import Field

from ..errors import Problem, bad_request, cancelled, refusal
from ..protocol.bodies import Body, ChatBody, CompletionBody, check_body
from ..protocol.job import Job
from ..protocol.job_spec import MAX_SEQUENCES, make_spec
from ..protocol.json_limits import decode_json
from ..protocol.model import RegisteredModel
from ..store.batches import Batch, Cursor, Entry, Outcome, Output, OutputChunk, Progress
from ..store.files import is_blob, new_id
from ..store.jobs import Submission

MAX_LINE_BYTES = 4 * 2**20
_SLICE_BYTES = 2**20
_ID_CHARACTERS = 512
_SLICE_SECONDS = 1.0
_FORMAT = "The file must be UTF-8, with one whole request on each line and no array around them."
_USAGE_BYTES = 512
_USAGE_DETAIL = re.compile(rb'"(cached|reasoning)_tokens":(\d+)')
_GAP = b"\0"  # a placeholder for a long reply in its line. JSON escapes any other NUL

Models = Mapping[str | None, RegisteredModel | Problem | None]  # by requested name; None while there is no metadata
Read = Callable[[str, int], bytes]  # a file's chunk at an offset


@dataclass(frozen=True)
class Line:
    data: bytes | None  # None if it is too long to hold
    end: Cursor


@dataclass(frozen=True)
class Slice:
    lines: list[Line]  # those that are not blank
    end: Cursor
    last: bool


def read_slice(source: IO[bytes], at: Cursor, limit: int) -> Slice:
    """Up to `limit` lines from `source`, which is positioned at `at`."""
    # Latin-1 passes bytes through as they are. So only LF, CRLF and CR end a line, and a bad byte spoils only its own.
    text = io.TextIOWrapper(source, "latin-1", newline="")
    lines: list[Line] = []
    offset, number = at.offset, at.line
    while len(lines) < limit and offset - at.offset < _SLICE_BYTES:
        piece = text.readline(MAX_LINE_BYTES + 2)
        if not piece:
            return Slice(lines, Cursor(offset, number), last=True)
        offset, number = offset + len(piece), number + 1
        if len(piece.rstrip("\r\n")) > MAX_LINE_BYTES:
            while piece and piece[-1] not in "\r\n":
                piece = text.readline(_SLICE_BYTES)
                offset += len(piece)
            lines.append(Line(None, Cursor(offset, number)))
        # Files that were joined have a byte order mark at the start of each.
        elif (data := piece.encode("latin-1").removeprefix(b"\xef\xbb\xbf")).strip():
            lines.append(Line(data, Cursor(offset, number)))
    return Slice(lines, Cursor(offset, number), last=False)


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
class ParsedSlice:
    """The entries and jobs made from one slice of the file."""

    end: Cursor
    entries: list[Entry] = field(default_factory=list)
    submissions: list[Submission] = field(default_factory=list)


def read_request(line: Line, batch: Batch) -> Request:
    """Whatever is wrong with a line fails that line alone."""
    custom_id, endpoint = None, batch.options.endpoint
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
        return Request(request.end, id, Problem(400, message, "duplicate_custom_id", "custom_id"))

    return [checked(request) for request in requests]


def make_jobs(batch: Batch, requests: Sequence[Request], models: Models, end: Cursor) -> ParsedSlice:
    """Stops before `end` if the jobs are large or slow to make: all are in memory at once, and other batches wait."""
    parsed = ParsedSlice(end)
    num_sequences, deadline = 0, time.monotonic() + _SLICE_SECONDS
    for request in requests:
        made = _submission(batch, request, models)
        if isinstance(made, Problem):
            parsed.entries.append(Entry(request.end.line, request.custom_id, problem=made))
        else:
            parsed.entries.append(Entry(request.end.line, request.custom_id, job=made.job.id))
            parsed.submissions.append(made)
            num_sequences += len(made.job.outputs)
        if num_sequences >= MAX_SEQUENCES or time.monotonic() > deadline:
            return ParsedSlice(request.end, parsed.entries, parsed.submissions)
    return parsed


def _decode(line: Line) -> dict[str, Any]:
    if line.data is None:
        message = f"The line is longer than {MAX_LINE_BYTES // 2**20} MB. {_FORMAT}"
        raise bad_request(message, code="line_too_long")
    try:
        line.data.decode()  # msgspec would count a bad byte's position from the start of its string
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


def _submission(batch: Batch, request: Request, models: Models) -> Submission | Problem:
    body = request.body
    if isinstance(body, Problem):
        return body
    model = models[body.model]
    if isinstance(model, Problem):
        return model
    job = Job(id=new_id("job-"), model=body.model, created=time.time(), owner=batch.owner, batch=batch.id)
    try:
        if model is not None:
            job.model = model.name
            job.set_spec(make_spec(body, model))
    except Exception as error:
        return refusal(error)
    return Submission(job, request.raw, body.preview())


def write_chunk(batch: Batch, outcomes: Iterable[Outcome], read: Read) -> OutputChunk | None:
    """The lines for as many outcomes as fill a slice. None if there are none."""
    results, errors = bytearray(), bytearray()
    progress, line = batch.progress, None
    stopped = progress.stopped or 0
    for outcome in outcomes:
        if outcome.result is not None and is_blob(outcome.result):
            if line is None:
                return _part_of_long(batch, outcome, outcome.result.decode(), read)
            break
        line = outcome.entry.line
        if outcome.result is None:
            errors += error_line(batch, outcome)
            stopped += outcome.problem in (None, batch.stop and batch.stop.problem)
        else:
            results += _line(batch, outcome, _response(outcome, 200, msgspec.Raw(outcome.result)), None)
            progress = _counted(progress, outcome, outcome.result)
        if len(results) + len(errors) >= _SLICE_BYTES:
            break
    if line is None:
        return None
    progress = replace(progress, results=_grown(progress.results, results), errors=_grown(progress.errors, errors))
    return OutputChunk(line, bytes(results), bytes(errors), replace(progress, stopped=stopped))


def _part_of_long(batch: Batch, outcome: Outcome, blob: str, read: Read) -> OutputChunk:
    """The next chunk of a long reply's line, or that line's end. Only the end marks the request as reported."""
    progress, line = batch.progress, outcome.entry.line
    start, tail = _line(batch, outcome, _response(outcome, 200, msgspec.Raw(_GAP)), None).split(_GAP)
    if chunk := read(blob, progress.copied):
        data, line = (b"" if progress.copied else start) + _on_one_line(chunk), line - 1
        progress = replace(progress, copied=progress.copied + len(chunk))
    else:
        start_of_end = max(0, progress.copied - _USAGE_BYTES)
        end = read(blob, start_of_end)
        end += read(blob, start_of_end + len(end))  # it may lie in two chunks
        data, progress = tail, replace(_counted(progress, outcome, end), copied=0, stopped=progress.stopped or 0)
    return OutputChunk(line, data, b"", replace(progress, results=_grown(progress.results, data)))


def _counted(progress: Progress, outcome: Outcome, end_of_reply: bytes) -> Progress:
    """Adds a reply's usage, which is its last field. One from an earlier release has no details."""
    details = dict(_USAGE_DETAIL.findall(end_of_reply.rpartition(b'"usage":')[2]))
    return replace(
        progress,
        input_tokens=progress.input_tokens + outcome.prompt_tokens,
        output_tokens=progress.output_tokens + outcome.generated_tokens,
        cached_tokens=progress.cached_tokens + int(details.get(b"cached", 0)),
        reasoning_tokens=progress.reasoning_tokens + int(details.get(b"reasoning", 0)),
    )


def error_line(batch: Batch, outcome: Outcome) -> bytes:
    stopped = batch.stop.problem if batch.stop else None
    problem = outcome.problem or stopped or cancelled(outcome.entry.job)
    # As at OpenAI, a request that the batch never came to has no response.
    response = None if problem == stopped else _response(outcome, problem.status, {"error": problem.body()})
    error = {
        "code": problem.code or problem.body()["type"],
        "message": problem.message,
        "param": problem.param,
        "line": outcome.entry.line,
    }
    return _line(batch, outcome, response, error)


def _response(outcome: Outcome, status: int, body: object) -> dict[str, Any]:
    return {"status_code": status, "request_id": outcome.entry.job or "", "body": body}


def _line(batch: Batch, outcome: Outcome, response: object, error: object) -> bytes:
    id = f"batch_req_{batch.id.removeprefix('batch_')}_{outcome.entry.line}"
    data = msgspec.json.encode({"id": id, "custom_id": outcome.entry.custom_id, "response": response, "error": error})
    return _on_one_line(data) + b"\n"


def _on_one_line(data: bytes) -> bytes:
    """JSON allows these in a string, but `str.splitlines`, with which people read such files, would cut there."""
    for character in "\x85\u2028\u2029":
        data = data.replace(character.encode(), b"\\u%04x" % ord(character))
    return data


def _grown(output: Output | None, data: bytes | bytearray) -> Output:
    assert output is not None
    return Output(output.file, output.size + len(data), output.lines + data.count(b"\n"))
