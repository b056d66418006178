"""A job's output in OpenAI's shapes."""

import math
from typing import Any

import msgspec

from ...comm.messages import Delta, ModelCard
from ..jobs.job import Job
from .model import Model
from .token_text import Piece, TextWriter, Written, spell, spell_bytes

Json = dict[str, Any]


def write_replies(finished: list[tuple[Job, Model]]) -> dict[str, bytes]:
    return {job.id: msgspec.json.encode(whole_reply(job, model)) for job, model in finished}


def whole_reply(job: Job, model: Model) -> Json:
    plan = job.plan
    pieces = [
        TextWriter(plan, index, model).write(output.tokens, output.ending) for index, output in enumerate(job.outputs)
    ]
    kept: list[Piece] = []
    for first in range(0, plan.sequences, plan.choices):
        choices = pieces[first : first + plan.choices]
        if plan.kept < plan.choices:
            choices.sort(key=lambda piece: -_mean_logprob(piece.tokens[plan.scored(first) :]))
        kept += choices[: plan.kept]
    shaped = [_choice(job, model.card, index, piece, streamed=False) for index, piece in enumerate(kept)]
    return _envelope(job, "chat.completion", shaped) | {"usage": usage(job)}


def chunk(job: Job, choices: list[Json]) -> Json:
    return _envelope(job, "chat.completion.chunk", choices)


def usage(job: Job, generated: int | None = None) -> Json:
    prompt, generated = job.plan.prompt_tokens, job.generated if generated is None else generated
    return {"prompt_tokens": prompt, "completion_tokens": generated, "total_tokens": prompt + generated}


class ChunkWriter:
    """Turns a job's deltas, in order, into the choices of a stream's chunks."""

    def __init__(self, job: Job, model: Model, seen: list[int] | None = None) -> None:
        # For each sequence: its tokens so far, and one more once it has ended.
        self._cursor = [0] * job.plan.sequences
        self.generated = 0
        self._seen = seen or [0] * job.plan.sequences
        self._job = job
        self._model = model
        self._writers: dict[int, TextWriter] = {}

    @property
    def position(self) -> list[int]:
        """What the reader has been given, to pass as `seen` if it comes back."""
        return list(map(max, self._cursor, self._seen))

    def write_all(self, deltas: list[Delta]) -> list[Json]:
        return list(filter(None, map(self.write, deltas)))

    def write(self, delta: Delta) -> Json | None:
        plan, index = self._job.plan, delta.index
        if index not in self._writers:
            self._writers[index] = TextWriter(plan, index, self._model)
        writer, before = self._writers[index], self._cursor[index]
        end = before + len(delta.tokens)
        self._cursor[index] = end + (delta.ending is not None)
        generated = delta.ending.generated if delta.ending else max(0, end - plan.scored(index))
        self.generated += generated - max(0, before - plan.scored(index))
        skipped = max(0, self._seen[index] - before)
        if skipped:
            writer.write(delta.tokens[:skipped], None)
        if self._cursor[index] <= self._seen[index]:
            return None
        piece = writer.write(delta.tokens[skipped:], delta.ending)
        return _choice(self._job, self._model.card, index, piece, streamed=True)


def _envelope(job: Job, chat_object: str, choices: list[Json]) -> Json:
    kind = chat_object if job.plan.chat else "text_completion"
    return {
        "id": job.id,
        "object": kind,
        "created": int(job.created),
        "model": job.model,
        "system_fingerprint": job.plan.fingerprint,
        "choices": choices,
    }


def _choice(job: Job, card: ModelCard, index: int, piece: Piece, streamed: bool) -> Json:
    choice: Json = {"index": index}
    if not job.plan.chat:
        choice["text"] = piece.text
    elif streamed:
        choice["delta"] = {"content": piece.text}
    else:
        choice["message"] = {"role": "assistant", "content": piece.text, "refusal": None}
    logprobs = _chat_logprobs if job.plan.chat else _completion_logprobs
    choice["logprobs"] = logprobs(piece.tokens, card) if job.plan.logprobs else None
    choice["finish_reason"] = piece.ending.reason if piece.ending else None
    return choice


def _completion_logprobs(tokens: list[Written], card: ModelCard) -> Json:
    return {
        "tokens": [spell(written.data) for written in tokens],
        "token_logprobs": [written.token.logprob for written in tokens],
        "top_logprobs": [_alternatives(written, card) for written in tokens],
        "text_offset": [written.offset for written in tokens],
    }


def _alternatives(written: Written, card: ModelCard) -> dict[str, float] | None:
    """The likeliest tokens and, as at OpenAI, the chosen one. Two that read alike still get different keys."""
    token = written.token
    if token.logprob is None:
        return None
    own = spell(written.data)
    keyed: dict[str, float] = {}
    for id, logprob in (dict(token.top) | {token.id: token.logprob}).items():
        key = own if id == token.id else spell(card.token_bytes[id])
        if id != token.id and (key == own or key in keyed):
            key = next(key for key in (spell_bytes(card.token_bytes[id]), f"token_id:{id}") if key not in {own, *keyed})
        keyed[key] = logprob
    return keyed


def _chat_logprobs(tokens: list[Written], card: ModelCard) -> Json:
    def entry(data: bytes, logprob: float | None) -> Json:
        return {"token": spell(data), "logprob": logprob, "bytes": list(data)}

    content = [
        entry(written.data, written.token.logprob)
        | {"top_logprobs": [entry(card.token_bytes[id], logprob) for id, logprob in written.token.top]}
        for written in tokens
    ]
    return {"content": content, "refusal": None}


def _mean_logprob(tokens: list[Written]) -> float:
    return sum(written.token.logprob or 0.0 for written in tokens) / len(tokens) if tokens else -math.inf
