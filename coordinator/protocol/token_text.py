"""From a sequence's token ids to its text. Streamed or whole, the same tokens give the same text and offsets."""

from codecs import iterdecode
from collections.abc import Iterator
from dataclasses import dataclass
from encodings.utf_8 import IncrementalDecoder

from msgspec import Struct

from ...comm.messages import Ending, Token
from .decoding import ReplyDecoder, Spelled
from .model import Model
from .plan import Plan


class Written(Struct, frozen=True, gc=False):
    """A token as it stands in the text."""

    token: Token
    data: bytes  # less any part of a stop
    offset: int  # in characters, from the start of the prompt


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


class TextWriter:
    def __init__(self, plan: Plan, sequence: int, model: Model) -> None:
        self._card = model.metadata
        self._decoder = IncrementalDecoder("replace")
        self._count = 0  # of tokens read
        self._offset = 0
        self._echo = b""  # a prompt that is shown but not scored
        self._scored: list[bytes] = []
        # Taking spaces out of a JSON string could break its schema.
        clean_up = self._card.clean_up_spaces and plan.sampling.json_schema is None
        self._reply = ReplyDecoder(model.decoding, clean_up) if plan.chat else None
        prompt = plan.prompt_of(sequence)
        if not plan.echo and (plan.chat or not plan.logprobs):
            return
        pieces = map(self._card.token_bytes.__getitem__, prompt.ids)
        if plan.sampling.score_prompt:
            self._scored = list(pieces) if prompt.text is None else model.split(prompt.text)
        elif plan.echo:
            self._echo = b"".join(pieces) if prompt.text is None else prompt.text.encode()
        elif prompt.text is None:
            self._offset = sum(map(len, iterdecode(pieces, "utf-8", "replace")))
        else:
            self._offset = len(prompt.text)

    def write(self, tokens: list[Token], ending: Ending | None) -> Piece:
        """A chat's last few tokens may be held back for a later piece."""
        text = [self._decode(self._echo)]
        self._echo = b""
        written: list[Written] = []
        for token, data in self._spell(tokens, ending):
            # A token that starts a character breaks an unfinished one before it.
            if self._decoder.buffer and data and data[0] & 0xC0 != 0x80:
                text.append(self._decode(b"", final=True))
            written.append(Written(token, data, self._offset))
            text.append(self._decode(data))
        text.append(self._decode(b"", final=ending is not None))
        return Piece("".join(text), written, ending)

    def _spell(self, tokens: list[Token], ending: Ending | None) -> Iterator[Spelled]:
        for number, token in enumerate(tokens, 1):
            trim = ending.trim if ending is not None and number == len(tokens) else 0
            if self._reply is not None:
                yield from self._reply.push(token, trim)
                continue
            in_prompt = self._count < len(self._scored)
            data = self._scored[self._count] if in_prompt else self._card.generated_bytes(token.id)
            self._count += 1
            yield token, data[: max(0, len(data) - trim)]
        if self._reply is not None and ending is not None:
            yield from self._reply.finish()

    def _decode(self, data: bytes, final: bool = False) -> str:
        text = self._decoder.decode(data, final)
        self._offset += len(text)
        return text
