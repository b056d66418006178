"""Renders a job's output in OpenAI's formats: whole replies, stream chunks, logprobs and usage."""

import math
from collections import defaultdict
from collections.abc import Iterator
from typing import Any

from msgspec import Raw
from msgspec.json import encode

from ...comm.messages import Delta, ModelMetadata
from .detokenizer import Detokenizer, Piece, Written, spell, spell_bytes
from .job import Job
from .job_spec import JobSpec
from .model import RegisteredModel

Json = dict[str, Any]

SLICE_COST = 4096  # a few milliseconds of writing, and a few hundred KB of JSON
_STREAMED_SHARE = 6  # a stream's slices are smaller, since each reader who stops reading keeps one as objects
_CHOICE_COST = 4


def write_replies(finished: list[tuple[Job, RegisteredModel]]) -> dict[str, bytes]:
    return {job.id: b"".join(reply_pieces(job, model)) for job, model in finished}


def whole_reply(job: Job, model: RegisteredModel) -> Json:
    choices = []
    for index, sequence in enumerate(_kept(job)):
        output = job.outputs[sequence]
        piece = Detokenizer(job.spec, sequence, model).write(output.tokens[:], output.ending)
        choices.append(_choice(job, model.metadata, index, piece, streamed=False))
    return _envelope(job, "chat.completion", choices) | {"usage": usage(job)}


def reply_pieces(job: Job, model: RegisteredModel) -> Iterator[bytes]:
    """`whole_reply` as JSON. A long one comes a slice at a time, since whole it could be a gigabyte of objects."""
    if reply_cost(job) <= SLICE_COST:
        yield encode(whole_reply(job, model))
        return
    yield encode(_envelope(job, "chat.completion", [])).removesuffix(b"]}")
    for index, sequence in enumerate(_kept(job)):
        yield b"," if index else b""
        yield from _choice_pieces(job, model, index, sequence)
    yield b'],"usage":%b}' % encode(usage(job))


def reply_cost(job: Job) -> int:
    return sum(_cost(job.spec, index, len(output.tokens), True) for index, output in enumerate(job.outputs))


def delta_cost(spec: JobSpec, delta: Delta) -> int:
    return _cost(spec, delta.index, len(delta.tokens), delta.number == 0)


def log_slices(job: Job, first: int, end: int) -> Iterator[list[Delta]]:
    """Those entries of the job's log, in lists that are each quick to render. If there are none, one empty list."""
    deltas: list[Delta] = []
    cost, most = 0, SLICE_COST // _STREAMED_SHARE
    for delta in job.log.read(first, end, _slice_tokens(job.spec, most)) if first < end else ():
        if deltas and cost >= most:
            yield deltas
            deltas, cost = [], 0
        deltas.append(delta)
        cost += delta_cost(job.spec, delta)
    yield deltas


def chunk(job: Job, choices: list[Json]) -> Json:
    return _envelope(job, "chat.completion.chunk", choices)


def usage(job: Job, generated: int | None = None) -> Json:
    prompt, generated = job.spec.num_prompt_tokens, job.num_generated if generated is None else generated
    return {"prompt_tokens": prompt, "completion_tokens": generated, "total_tokens": prompt + generated}


class ChunkWriter:
    """Turns a job's deltas, in order, into the choices of a stream's chunks."""

    def __init__(self, job: Job, model: RegisteredModel, seen: list[int] | None = None) -> None:
        # For each sequence: its tokens so far, and one more once it has ended.
        self._cursor = [0] * job.spec.num_sequences
        self.num_generated = 0
        self._seen = seen or [0] * job.spec.num_sequences
        self._job = job
        self._model = model
        self._writers: dict[int, Detokenizer] = {}

    @property
    def position(self) -> list[int]:
        """What the reader has been given, to pass as `seen` if it comes back."""
        return list(map(max, self._cursor, self._seen))

    def write_all(self, deltas: list[Delta]) -> list[Json]:
        return list(filter(None, map(self.write, deltas)))

    def write(self, delta: Delta) -> Json | None:
        spec, index = self._job.spec, delta.index
        if index not in self._writers:
            self._writers[index] = Detokenizer(spec, index, self._model)
        writer, before = self._writers[index], self._cursor[index]
        end = before + len(delta.tokens)
        self._cursor[index] = end + (delta.ending is not None)
        generated = delta.ending.generated if delta.ending else max(0, end - spec.num_scored(index))
        self.num_generated += generated - max(0, before - spec.num_scored(index))
        if delta.ending is not None:
            del self._writers[index]  # it holds its prompt's text
        skipped = max(0, self._seen[index] - before)
        if skipped:
            writer.write(delta.tokens[:skipped], None)
        if self._cursor[index] <= self._seen[index]:
            return None
        piece = writer.write(delta.tokens[skipped:], delta.ending)
        return _choice(self._job, self._model.metadata, index, piece, streamed=True)


def _envelope(job: Job, chat_object: str, choices: list[Json]) -> Json:
    kind = chat_object if job.spec.chat else "text_completion"
    return {
        "id": job.id,
        "object": kind,
        "created": int(job.created),
        "model": job.model,
        "system_fingerprint": job.spec.fingerprint,
        "choices": choices,
    }


def _choice(job: Job, metadata: ModelMetadata, index: int, piece: Piece, streamed: bool) -> Json:
    choice: Json = {"index": index}
    if not job.spec.chat:
        choice["text"] = piece.text
    elif streamed:
        choice["delta"] = {"content": piece.text}
    else:
        choice["message"] = {"role": "assistant", "content": piece.text, "refusal": None}
    choice["logprobs"] = _logprobs(job.spec, piece.tokens, metadata)
    choice["finish_reason"] = piece.ending.reason if piece.ending else None
    return choice


def _logprobs(spec: JobSpec, tokens: list[Written], metadata: ModelMetadata) -> Json | None:
    return (_chat_logprobs if spec.chat else _completion_logprobs)(tokens, metadata) if spec.logprobs else None


def _completion_logprobs(tokens: list[Written], metadata: ModelMetadata) -> Json:
    return {
        "tokens": [spell(written.data) for written in tokens],
        "token_logprobs": [written.token.logprob for written in tokens],
        "top_logprobs": [_alternatives(written, metadata) for written in tokens],
        "text_offset": [written.offset for written in tokens],
    }


def _alternatives(written: Written, metadata: ModelMetadata) -> dict[str, float] | None:
    """The likeliest tokens and, as at OpenAI, the chosen one. Two that read alike still get different keys."""
    token = written.token
    if token.logprob is None:
        return None
    own = spell(written.data)
    keyed: dict[str, float] = {}
    for id, logprob in (dict(token.top) | {token.id: token.logprob}).items():
        key = own if id == token.id else spell(metadata.token_bytes[id])
        if id != token.id and (key == own or key in keyed):
            others = spell_bytes(metadata.token_bytes[id]), f"token_id:{id}"
            key = next(key for key in others if key not in {own, *keyed})
        keyed[key] = logprob
    return keyed


def _chat_logprobs(tokens: list[Written], metadata: ModelMetadata) -> Json:
    def entry(data: bytes, logprob: float | None) -> Json:
        return {"token": spell(data), "logprob": logprob, "bytes": list(data)}

    content = [
        entry(written.data, written.token.logprob)
        | {"top_logprobs": [entry(metadata.token_bytes[id], logprob) for id, logprob in written.token.top]}
        for written in tokens
    ]
    return {"content": content, "refusal": None}


def _cost(spec: JobSpec, sequence: int, tokens: int, with_prompt: bool) -> int:
    """The work of rendering a choice's tokens. One unit is a token without logprobs."""
    reads_prompt = with_prompt and (spec.echo or (spec.logprobs and not spec.chat))
    return _CHOICE_COST + tokens * _token_cost(spec) + reads_prompt * len(spec.prompt_of(sequence).ids)


def _token_cost(spec: JobSpec) -> int:
    return 1 + spec.logprobs + spec.sampling.logprobs


def _slice_tokens(spec: JobSpec, cost: int) -> int:
    return max(1, cost // _token_cost(spec))


def _kept(job: Job) -> list[int]:
    """The sequences that the reply shows, in its order."""
    spec, kept = job.spec, []

    def mean_logprob(sequence: int) -> float:
        count = len(job.outputs[sequence].tokens) - spec.num_scored(sequence)
        return job.outputs[sequence].logprob / count if count > 0 else -math.inf

    for first in range(0, spec.num_sequences, spec.num_choices):
        choices = list(range(first, first + spec.num_choices))
        if spec.num_kept < spec.num_choices:
            choices.sort(key=mean_logprob, reverse=True)
        kept += choices[: spec.num_kept]
    return kept


def _choice_pieces(job: Job, model: RegisteredModel, index: int, sequence: int) -> Iterator[bytes]:
    """Streams the list of alternatives as it is rendered. The text and the other lists are far shorter."""
    spec, output, stride = job.spec, job.outputs[sequence], _slice_tokens(job.spec, SLICE_COST)
    writer = Detokenizer(spec, sequence, model)
    longest = "content" if spec.chat else "top_logprobs"
    text, others, comma = [], defaultdict[str, bytearray](bytearray), b""
    yield b'{"logprobs":{"%b":[' % longest.encode() if spec.logprobs else b'{"logprobs":null'
    for start in range(0, len(output.tokens) or 1, stride):
        ending = output.ending if start + stride >= len(output.tokens) else None
        piece = writer.write(output.tokens[start : start + stride], ending)
        text.append(piece.text)
        lists = _logprobs(spec, piece.tokens, model.metadata) or {}
        if lists.get(longest):
            yield comma + encode(lists.pop(longest))[1:-1]
            for name, items in lists.items():
                others[name] += comma + encode(items)[1:-1] if items else b""
            comma = b","
    if spec.logprobs:
        empty = _logprobs(spec, [], model.metadata) or {}
        rest = {key: Raw(b"[" + others[key] + b"]") if it == [] else it for key, it in empty.items() if key != longest}
        yield b"]," + encode(rest)[1:]
    choice = _choice(job, model.metadata, index, Piece("".join(text), [], output.ending), streamed=False)
    del choice["logprobs"]
    yield b"," + encode(choice)[1:]


class ChatOpener:
    """Opens a chat stream's choices as the `openai` package's stream helper needs.

    The helper needs choices to first appear in order, and counts the logprobs of a choice's first chunk twice.
    """

    def __init__(self) -> None:
        self._opened = 0

    def parts(self, choice: Json) -> list[Json]:
        """What to send for a chunk's choice."""
        index, delta = choice["index"], choice["delta"]
        if index < self._opened:
            return [choice]
        bare = {"logprobs": None, "finish_reason": None}
        parts = [{"index": n, "delta": {"role": "assistant", "content": ""}} | bare for n in range(self._opened, index)]
        self._opened = index + 1
        opening = choice | {"delta": {"role": "assistant"} | delta}
        if choice["logprobs"] is None:
            return [*parts, opening]
        return [*parts, opening | bare, choice | {"delta": {"content": ""}}]
