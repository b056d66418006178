"""From the outcomes of requests to the lines of a batch's output and error files."""

from collections.abc import Callable, Iterable
from typing import Any

import msgspec
from msgspec.structs import replace

from ..errors import cancelled
from ..store.files import is_blob
from .batch import Batch, Outcome, Output, Report

_SLICE_BYTES = 2**20
_GAP = b"\0"  # stands for a long reply in its line, where JSON would escape any other

Read = Callable[[str, int], bytes]  # a file's chunk at an offset


def write_report(batch: Batch, outcomes: Iterable[Outcome], read: Read) -> Report | None:
    """Takes as many outcomes as make a slice. None if there are none."""
    results, errors = bytearray(), bytearray()
    progress, line = batch.progress, None
    input_tokens, output_tokens = progress.input_tokens, progress.output_tokens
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
            input_tokens += outcome.prompt_tokens
            output_tokens += outcome.generated_tokens
        if len(results) + len(errors) >= _SLICE_BYTES:
            break
    if line is None:
        return None
    progress = replace(progress, results=_grown(progress.results, results), errors=_grown(progress.errors, errors))
    progress = replace(progress, input_tokens=input_tokens, output_tokens=output_tokens, stopped=stopped)
    return Report(line, bytes(results), bytes(errors), progress)


def _part_of_long(batch: Batch, outcome: Outcome, blob: str, read: Read) -> Report:
    """The next chunk of a long reply's line, or the end of that line, which alone reports the request."""
    progress, line = batch.progress, outcome.entry.line
    head, tail = _line(batch, outcome, _response(outcome, 200, msgspec.Raw(_GAP)), None).split(_GAP)
    if chunk := read(blob, progress.copied):
        data, line = (b"" if progress.copied else head) + _on_one_line(chunk), line - 1
        progress = replace(progress, copied=progress.copied + len(chunk))
    else:
        data, progress = tail, replace(progress, copied=0, stopped=progress.stopped or 0)
        progress = replace(progress, input_tokens=progress.input_tokens + outcome.prompt_tokens)
        progress = replace(progress, output_tokens=progress.output_tokens + outcome.generated_tokens)
    return Report(line, data, b"", replace(progress, results=_grown(progress.results, data)))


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
