"""Renders a job's output in OpenAI's formats, with vLLM's additions: whole replies, stream chunks and usage."""

import math
from collections import defaultdict
from collections.abc import Iterable, Iterator
from typing import Any

from msgspec import Raw
from msgspec.json import encode

from ...comm.messages import Delta, Ending, Token
from .choice import ChoiceWriter, joined_message
from .job import Job
from .job_spec import JobSpec
from .logprobs import choice_logprobs, prompt_logprobs
from .model import RegisteredModel

Json = dict[str, Any]

SLICE_COST = 4096  # a few milliseconds of writing, and a few hundred KB of JSON
_STREAMED_SHARE = 6  # a stream's slices are smaller, since each reader who stops reading keeps one as objects
_CHOICE_COST = 4
_PARSING_COST = 3  # of a token
_PACKED_LOGPROB_BYTES = 12


def write_replies(finished: list[tuple[Job, RegisteredModel]]) -> dict[str, bytes]:
    return {job.id: b"".join(reply_pieces(job, model)) for job, model in finished}


def whole_reply(job: Job, model: RegisteredModel) -> Json:
    spec, kept = job.spec, _kept(job)
    writers = {sequence: ChoiceWriter(job, sequence, model) for sequence in [*kept, *_dropped(job, kept)]}
    choices = []
    for index, sequence in enumerate(kept):
        output = job.outputs[sequence]
        choice: Json = {"index": index} | writers[sequence].write(output.tokens[:], output.ending)
        if spec.chat:
            choice["message"] = joined_message([choice.pop("delta")])
        scored = output.tokens[: spec.num_scored(sequence)] if spec.prompt_logprobs is not None else []
        choices.append(choice | _prompt_fields(spec, model, sequence, index, scored, is_first=True))
    for sequence in _dropped(job, kept):
        writers[sequence].write(job.outputs[sequence].tokens[:], job.outputs[sequence].ending)
    num_reasoning_tokens = sum(writer.num_reasoning_tokens for writer in writers.values())
    return _envelope(job, "chat.completion", choices) | {"usage": usage(job, num_reasoning_tokens)}


def reply_pieces(job: Job, model: RegisteredModel) -> Iterator[bytes]:
    """`whole_reply` as JSON. A long one comes a slice at a time, since whole it could be a gigabyte of objects."""
    if reply_cost(job) <= SLICE_COST:
        yield encode(whole_reply(job, model))
        return
    spec, kept, num_reasoning_tokens = job.spec, _kept(job), 0
    yield encode(_envelope(job, "chat.completion", [])).removesuffix(b"]}")
    for index, sequence in enumerate(kept):
        writer = ChoiceWriter(job, sequence, model)
        yield b'%b{"index":%d' % (b"," * bool(index), index)
        yield from _choice_pieces(job, model, sequence, writer)
        yield from _prompt_pieces(job, model, sequence, with_logprobs=not spec.chat)
        yield b"}"
        num_reasoning_tokens += writer.num_reasoning_tokens
    yield b"]"
    if spec.chat:
        yield from _prompt_pieces(job, model, kept[0], with_logprobs=True)
    for sequence in _dropped(job, kept):
        writer = ChoiceWriter(job, sequence, model)
        yield from (b"" for _ in _written_slices(job, sequence, writer))
        num_reasoning_tokens += writer.num_reasoning_tokens
    yield b',"usage":%b}' % encode(usage(job, num_reasoning_tokens))


def reply_cost(job: Job) -> int:
    return sum(_cost(job.spec, index, len(it.tokens), True, it.ending) for index, it in enumerate(job.outputs))


def delta_cost(spec: JobSpec, delta: Delta) -> int:
    return _cost(spec, delta.index, len(delta.tokens), delta.number == 0, delta.ending)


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


def usage(job: Job, num_reasoning_tokens: int) -> Json:
    """Of a finished job. A prompt counts once, however many choices it has, and so does its part in the cache."""
    firsts = job.outputs[:: job.spec.num_choices]
    cached = sum(output.ending.cached for output in firsts if output.ending)
    details: Json = {"prompt_tokens_details": {"cached_tokens": cached}}
    if job.spec.chat:
        details["completion_tokens_details"] = {"reasoning_tokens": num_reasoning_tokens}
    return token_counts(job, job.num_generated) | details


def token_counts(job: Job, num_generated: int) -> Json:
    prompt = job.spec.num_prompt_tokens
    return {"prompt_tokens": prompt, "completion_tokens": num_generated, "total_tokens": prompt + num_generated}


class ChunkWriter:
    """Turns a job's deltas, in order, into the choices of a stream's chunks."""

    def __init__(self, job: Job, model: RegisteredModel, seen: list[int] | None = None) -> None:
        # For each sequence: its tokens so far, and one more once it has ended.
        self._cursor = [0] * job.spec.num_sequences
        self.num_generated = 0
        self.num_reasoning_tokens = 0  # of the sequences that have ended
        self._seen = seen or [0] * job.spec.num_sequences
        self._job = job
        self._model = model
        self._writers: dict[int, ChoiceWriter] = {}

    @property
    def position(self) -> list[int]:
        """What the reader has been given, to pass as `seen` if it comes back."""
        return list(map(max, self._cursor, self._seen))

    def write_all(self, deltas: list[Delta]) -> list[Json]:
        return list(filter(None, map(self.write, deltas)))

    def write(self, delta: Delta) -> Json | None:
        spec, index = self._job.spec, delta.index
        if index not in self._writers:
            self._writers[index] = ChoiceWriter(self._job, index, self._model)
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
        tokens, start = delta.tokens[skipped:], before + skipped
        choice = {"index": index} | writer.write(tokens, delta.ending)
        if delta.ending is not None:
            self.num_reasoning_tokens += writer.num_reasoning_tokens
        scored = tokens[: max(0, spec.num_scored(index) - start)]
        return choice | _prompt_fields(spec, self._model, index, index, scored, is_first=start == 0)

    def write_held(self) -> list[Json]:
        """For a job that has failed or been cancelled: text that its choices still hold, such as half a call."""
        choices = []
        for index, writer in self._writers.items() if self._job.spec.reply_format else ():
            choice = writer.write([], Ending("length", 0))
            if self._cursor[index] >= self._seen[index] and any(choice["delta"].values()):
                self._cursor[index] += 1
                choices.append({"index": index} | choice | {"finish_reason": None})
        return choices


def _envelope(job: Job, chat_object: str, choices: list[Json]) -> Json:
    envelope: Json = {
        "id": job.id,
        "object": chat_object if job.spec.chat else "text_completion",
        "created": int(job.created),
        "model": job.model,
        "system_fingerprint": job.spec.fingerprint,
        "choices": choices,
    }
    for choice in choices if job.spec.chat else ():  # a chat has one prompt, so vLLM has its fields up here
        if "prompt_token_ids" in choice:
            envelope["prompt_token_ids"] = choice["prompt_token_ids"]
        if "prompt_logprobs" in choice:
            envelope["prompt_logprobs"] = envelope.get("prompt_logprobs", []) + choice.pop("prompt_logprobs")
    return envelope


def _prompt_fields(
    spec: JobSpec, model: RegisteredModel, sequence: int, index: int, scored: list[Token], is_first: bool
) -> Json:
    """For the choice at `index`. Of a chat's choices, only the first brings the prompt's logprobs."""
    fields: Json = {}
    if spec.return_token_ids and is_first:
        fields["prompt_token_ids"] = spec.prompt_of(sequence).ids.tolist()
    if spec.prompt_logprobs is not None and scored and not (spec.chat and index):
        fields["prompt_logprobs"] = prompt_logprobs(spec, scored, model.metadata)
    return fields


def _cost(spec: JobSpec, sequence: int, tokens: int, with_prompt: bool, ending: Ending | None) -> int:
    """The work of rendering a choice's tokens. One unit is a token without logprobs."""
    reads_prompt = with_prompt and (spec.echo or spec.return_token_ids or (spec.logprobs and not spec.chat))
    withheld = len(ending.withheld) // _PACKED_LOGPROB_BYTES if ending else 0
    return _CHOICE_COST + tokens * _token_cost(spec) + reads_prompt * len(spec.prompt_of(sequence).ids) + withheld


def _token_cost(spec: JobSpec) -> int:
    num_formats = spec.logprobs + (spec.prompt_logprobs is not None)
    return 1 + num_formats * (1 + spec.sampling.logprobs) + _PARSING_COST * (spec.reply_format is not None)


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


def _dropped(job: Job, kept: list[int]) -> set[int]:
    """The sequences that `best_of` leaves out, if they must still be read for `usage` to count their reasoning."""
    return set(range(job.spec.num_sequences)).difference(kept) if job.spec.reply_format else set()


def _written_slices(job: Job, sequence: int, writer: ChoiceWriter) -> Iterator[Json]:
    output, stride = job.outputs[sequence], _slice_tokens(job.spec, SLICE_COST)
    for start in range(0, len(output.tokens) or 1, stride):
        ending = output.ending if start + stride >= len(output.tokens) else None
        yield writer.write(output.tokens[start : start + stride], ending)


def _choice_pieces(job: Job, model: RegisteredModel, sequence: int, writer: ChoiceWriter) -> Iterator[bytes]:
    """Streams the list of alternatives as it is rendered. The text and the other lists are far shorter."""
    spec, longest = job.spec, "content" if job.spec.chat else "top_logprobs"
    said: list[Any] = []
    last: Json = {}
    others = defaultdict[str, list[bytes]](list)

    def alternatives() -> Iterator[list[Any]]:
        nonlocal last
        for last in _written_slices(job, sequence, writer):
            said.append(last.pop("delta" if spec.chat else "text"))
            lists = (last.pop("logprobs") or {}) | {"token_ids": last.pop("token_ids", None)}
            yield lists.pop(longest, [])
            for name, items in lists.items():
                others[name] += [encode(items)[1:-1]] if items else []

    def joined(name: str) -> Raw:
        return Raw(b"[%b]" % b",".join(others[name]))

    if empty := choice_logprobs(spec, [], model.metadata):
        yield b',"logprobs":{"%b":' % longest.encode()
        yield from _list_pieces(alternatives())
        yield b"," + encode({key: it if it is None else joined(key) for key, it in empty.items() if key != longest})[1:]
    else:
        yield b',"logprobs":null'
        yield from (b"" for _ in alternatives())
    fields = {"message": joined_message(said)} if spec.chat else {"text": "".join(said)}
    yield b"," + encode(fields | last | ({"token_ids": joined("token_ids")} if spec.return_token_ids else {}))[1:-1]


def _prompt_pieces(job: Job, model: RegisteredModel, sequence: int, with_logprobs: bool) -> Iterator[bytes]:
    spec, ids, tokens = job.spec, job.spec.prompt_of(sequence).ids, job.outputs[sequence].tokens
    if spec.return_token_ids:
        yield b',"prompt_token_ids":'
        yield from _list_pieces(ids[start : start + SLICE_COST].tolist() for start in range(0, len(ids), SLICE_COST))
    if with_logprobs and spec.prompt_logprobs is not None:
        stride = _slice_tokens(spec, SLICE_COST)
        slices = (tokens[start : min(start + stride, len(ids))] for start in range(0, len(ids), stride))
        yield b',"prompt_logprobs":'
        yield from _list_pieces(prompt_logprobs(spec, each, model.metadata) for each in slices)


def _list_pieces(lists: Iterable[list[Any]]) -> Iterator[bytes]:
    """One JSON array of all their items."""
    yield b"["
    for number, items in enumerate(filter(None, lists)):
        yield b"," * bool(number) + encode(items)[1:-1]
    yield b"]"


class ChatOpener:
    """Opens a chat stream's choices, and divides their deltas, as the `openai` package's stream helper needs.

    The helper needs choices to first appear in order. It counts the logprobs of a choice's first chunk twice, keeps
    that chunk's `token_ids` as the whole choice's, and misses the end of a call that comes with the finish reason.
    Other clients read only one field of a delta.
    """

    def __init__(self, may_call: bool = False) -> None:
        self._opened = 0
        self._blank = {} if may_call else {"content": ""}

    def parts(self, choice: Json) -> list[Json]:
        """What to send for a chunk's choice."""
        index, delta = choice["index"], choice["delta"]
        prompt = {key: choice.pop(key) for key in choice.keys() & {"prompt_token_ids"}}
        is_first = index >= self._opened
        deltas = [{key: delta[key]} for key in ("reasoning_content", "content") if delta.get(key)]
        deltas += [{"tool_calls": [call]} for call in delta.get("tool_calls", ())]
        if not deltas or (choice["finish_reason"] and "tool_calls" in delta):
            deltas.append({})
        if is_first and len(deltas) == 1 and (choice["logprobs"] or choice.keys() & {"token_ids", "prompt_logprobs"}):
            deltas.append({})
        last = {"content": ""} | deltas.pop() if "content" in delta else deltas.pop()
        parts = [*(self._bare(index, each) for each in deltas), choice | {"delta": last}]
        if not is_first:
            return parts
        parts[0] |= {"delta": {"role": "assistant"} | parts[0]["delta"]} | prompt
        skipped, self._opened = range(self._opened, index), index + 1
        return [*(self._bare(each, {"role": "assistant"}) | prompt for each in skipped), *parts]

    def _bare(self, index: int, delta: Json) -> Json:
        return {"index": index, "delta": self._blank | delta, "logprobs": None, "finish_reason": None}
