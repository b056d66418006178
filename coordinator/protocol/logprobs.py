"""Renders logprobs: a choice's in OpenAI's two formats, and a prompt's in vLLM's."""

from typing import Any

from ...comm.messages import ModelMetadata, Token
from .detokenizer import Written, spell, spell_bytes
from .job_spec import JobSpec


def choice_logprobs(spec: JobSpec, tokens: list[Written], metadata: ModelMetadata) -> dict[str, Any] | None:
    if not spec.logprobs:
        return None
    return (_chat_logprobs if spec.chat else _completion_logprobs)(tokens, spec.top_logprobs, metadata)


def prompt_logprobs(spec: JobSpec, tokens: list[Token], metadata: ModelMetadata) -> list[dict[int, Any] | None]:
    """For each token: itself and then the likeliest ones, by id."""

    def entry(id: int, logprob: float, rank: int) -> dict[str, Any]:
        return {"logprob": logprob, "rank": rank, "decoded_token": spell(metadata.token_bytes[id])}

    def entries(token: Token) -> dict[int, Any] | None:
        if token.logprob is None:
            return None
        top = token.top[: spec.prompt_logprobs]
        # A token that only ties with the last of the likeliest ranks behind it.
        own = {token.id: entry(token.id, token.logprob, max(token.rank, len(top) + 1))}
        return own | {id: entry(id, logprob, rank) for rank, (id, logprob) in enumerate(top, 1)}

    return list(map(entries, tokens))


def _completion_logprobs(tokens: list[Written], num_top: int | None, metadata: ModelMetadata) -> dict[str, Any]:
    return {
        "tokens": [spell(written.data) for written in tokens],
        "token_logprobs": [written.token.logprob for written in tokens],
        "top_logprobs": [_alternatives(written, num_top, metadata) for written in tokens],
        "text_offset": [written.offset for written in tokens],
    }


def _alternatives(written: Written, num_top: int | None, metadata: ModelMetadata) -> dict[str, float] | None:
    """The likeliest tokens and, as at OpenAI, the chosen one. Two that read alike still get different keys."""
    token = written.token
    if token.logprob is None:
        return None
    own = spell(written.data)
    keyed: dict[str, float] = {}
    for id, logprob in (dict(token.top[:num_top]) | {token.id: token.logprob}).items():
        key = own if id == token.id else spell(metadata.token_bytes[id])
        if id != token.id and (key == own or key in keyed):
            others = spell_bytes(metadata.token_bytes[id]), f"token_id:{id}"
            key = next(key for key in others if key not in {own, *keyed})
        keyed[key] = logprob
    return keyed


def _chat_logprobs(tokens: list[Written], num_top: int | None, metadata: ModelMetadata) -> dict[str, Any]:
    def entry(data: bytes, logprob: float | None) -> dict[str, Any]:
        return {"token": spell(data), "logprob": logprob, "bytes": list(data)}

    content = [
        entry(written.data, written.token.logprob)
        | {"top_logprobs": [entry(metadata.token_bytes[id], logprob) for id, logprob in written.token.top[:num_top]]}
        for written in tokens
    ]
    return {"content": content, "refusal": None}
