"""The incremental detokenizer. Streamed or whole, the same tokens give the same text and offsets.

A completion continues its prompt, and takes its bytes from the metadata's table. A chat reply is a text of its own,
and must equal what `transformers` decodes: its first space may be stripped, and a token can depend on later ones.
"""

import re
from codecs import iterdecode
from collections.abc import Iterator
from dataclasses import dataclass
from encodings.utf_8 import IncrementalDecoder

from msgspec import Struct

from ...comm.messages import Ending, Token
from .job_spec import JobSpec
from .model import RegisteredModel, clean_up_spaces

Spelled = tuple[Token, bytes]

_REPLACEMENT = "\N{REPLACEMENT CHARACTER}"
# The endings from which a space that `clean_up_spaces` removes may yet form.
_UNFINISHED = re.compile(rb" ['nvr]*\Z")


class Written(Struct, frozen=True, gc=False):
    """A token as it stands in the text."""

    token: Token
    data: bytes  # less any part of a stop
    offset: int  # in characters, from the start of the prompt
    text: str  # the characters that it completes


@dataclass(frozen=True)
class Piece:
    text: str
    tokens: list[Written]
    ending: Ending | None


def spell(data: bytes) -> str:
    """A token's text, or its bytes written out if they are not valid UTF-8 alone."""
    try:
        return data.decode()
    except UnicodeDecodeError:
        return spell_bytes(data)


def spell_bytes(data: bytes) -> str:
    return "bytes:" + "".join(f"\\x{byte:02x}" for byte in data)


class Detokenizer:
    def __init__(self, spec: JobSpec, sequence: int, model: RegisteredModel) -> None:
        self._metadata = model.metadata
        self._decoder = IncrementalDecoder("replace")
        self._count = 0  # of tokens read
        self.offset = 0
        self._echo = b""  # a prompt that is shown but not scored
        self._scored: list[bytes] = []
        self._reply = ReplyDecoder(spec, model) if spec.chat else None
        metadata = self._metadata
        self._bytes_of = metadata.generated_bytes if spec.skip_special_tokens else metadata.token_bytes.__getitem__
        prompt = spec.prompt_of(sequence)
        if not spec.echo and (spec.chat or not spec.logprobs):
            return
        pieces = map(self._metadata.token_bytes.__getitem__, prompt.ids)
        if spec.echo and spec.logprobs:
            self._scored = list(pieces) if prompt.text is None else model.split(prompt.text)
        elif spec.echo:
            self._echo = b"".join(pieces) if prompt.text is None else prompt.text.encode()
        elif prompt.text is None:
            self.offset = sum(map(len, iterdecode(pieces, "utf-8", "replace")))
        else:
            self.offset = len(prompt.text)

    def write(self, tokens: list[Token], ending: Ending | None) -> Piece:
        """A chat's last few tokens may be held back for a later piece."""
        text = [self._decode(self._echo)]
        self._echo = b""
        written: list[Written] = []
        for token, data in self._spell(tokens, ending):
            # A token that starts a character breaks an unfinished one before it.
            breaks = self._decoder.buffer and data and data[0] & 0xC0 != 0x80
            broken = self._decode(b"", final=True) if breaks else ""
            offset = self.offset
            text.append(broken + self._decode(data))
            written.append(Written(token, data, offset, text[-1]))
        text.append(self._decode(b"", final=ending is not None))
        return Piece("".join(text), written, ending)

    def _spell(self, tokens: list[Token], ending: Ending | None) -> Iterator[Spelled]:
        for number, token in enumerate(tokens, 1):
            trim = ending.trim if ending is not None and number == len(tokens) else 0
            if self._reply is not None:
                yield from self._reply.push(token, trim)
                continue
            in_prompt = self._count < len(self._scored)
            data = self._scored[self._count] if in_prompt else self._bytes_of(token.id)
            self._count += 1
            yield token, data[: max(0, len(data) - trim)]
        if self._reply is not None and ending is not None:
            yield from self._reply.finish()

    def _decode(self, data: bytes, final: bool = False) -> str:
        text = self._decoder.decode(data, final)
        self.offset += len(text)
        return text


class ReplyDecoder:
    """Holds a token back for as long as later ones can change its bytes."""

    def __init__(self, spec: JobSpec, model: RegisteredModel) -> None:
        self._decoding = model.decoding
        self._skips_special = spec.skip_special_tokens
        # Taking spaces out of a JSON string could break its schema, and would change a call's arguments.
        self._clean_up = model.metadata.clean_up_spaces and spec.sampling.json_schema is None and not spec.may_call
        self._begun = spec.reply_format is not None and spec.reply_format.continues  # a prefill's next word has a space
        self._run: list[Spelled] = []  # byte tokens, which are valid UTF-8 together or not at all
        self._spaced: list[Spelled] = []  # tokens that may yet lose a space

    def push(self, token: Token, trim: int) -> list[Spelled]:
        """`trim` is the number of bytes that a stop takes off the token."""
        decoding = self._decoding
        if decoding.adds_nothing(token.id, trim) if self._skips_special else len(decoding.later(token.id)) <= trim:
            if self._run:
                self._run.append((token, b""))
                return []
            return self._cleaned([(token, b"")])
        if token.id in decoding.byte_ids:
            self._run.append((token, decoding.later(token.id)))
            return []
        run = self._end_run()
        data = decoding.later(token.id) if self._begun else decoding.first(token.id)
        self._begun = True
        return self._cleaned([*run, (token, data[: max(0, len(data) - trim)])])

    def finish(self) -> list[Spelled]:
        return self._cleaned(self._end_run(), final=True)

    def _end_run(self) -> list[Spelled]:
        run, self._run = self._run, []
        if not run:
            return run
        joined = b"".join(data for _, data in run)
        text = joined.decode(errors="replace")
        if text.encode() != joined:
            if text != _REPLACEMENT * len(joined):  # every byte of a broken run reads as U+FFFD
                run = [(token, data and _REPLACEMENT.encode()) for token, data in run]
        elif not self._begun:
            run[0] = run[0][0], self._decoding.first(run[0][0].id)
        self._begun = True
        return run

    def _cleaned(self, tokens: list[Spelled], final: bool = False) -> list[Spelled]:
        if not self._clean_up:
            return tokens
        unfinished = _UNFINISHED.search(b" " * bool(self._spaced) + b"".join(data for _, data in tokens))
        self._spaced += tokens
        if unfinished and not final:
            return []
        held, self._spaced = self._spaced, []
        return list(_share_out(held, clean_up_spaces(b"".join(data for _, data in held))))


def _share_out(tokens: list[Spelled], cleaned: bytes) -> Iterator[Spelled]:
    """Each token's part of `cleaned`, which is their bytes less some spaces."""
    at = 0
    for token, data in tokens:
        start = at
        for byte in data:
            at += at < len(cleaned) and cleaned[at] == byte
        yield token, cleaned[start:at]
