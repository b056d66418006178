"""From a sequence's token ids to its text. Streamed or whole, the same tokens give the same text and offsets."""

from dataclasses import dataclass
from encodings.utf_8 import IncrementalDecoder

from msgspec import Struct

from ...comm.messages import Ending, Token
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
        self._card = model.card
        self._decoder = IncrementalDecoder("replace")
        self._count = 0  # of tokens written
        self._offset = 0
        self._echo = b""  # a prompt that is shown but not scored
        self._scored: list[bytes] = []
        prompt = plan.prompt_of(sequence)
        if not plan.echo and (plan.chat or not plan.logprobs):
            return
        pieces = [self._card.token_bytes[id] for id in prompt.ids] if prompt.text is None else model.split(prompt.text)
        if plan.sampling.score_prompt:
            self._scored = pieces
        elif plan.echo:
            self._echo = b"".join(pieces)
        else:
            self._offset = len(b"".join(pieces).decode(errors="replace"))

    def write(self, tokens: list[Token], ending: Ending | None) -> Piece:
        text = [self._decode(self._echo)]
        self._echo = b""
        written: list[Written] = []
        for token in tokens:
            in_prompt = self._count < len(self._scored)
            data = self._scored[self._count] if in_prompt else self._card.generated_bytes(token.id)
            self._count += 1
            if ending is not None and len(written) == len(tokens) - 1:
                data = data[: len(data) - ending.trim]
            # A token that starts a character breaks an unfinished one before it.
            if self._decoder.buffer and data and data[0] & 0xC0 != 0x80:
                text.append(self._decode(b"", final=True))
            written.append(Written(token, data, self._offset))
            text.append(self._decode(data))
        text.append(self._decode(b"", final=ending is not None))
        return Piece("".join(text), written, ending)

    def _decode(self, data: bytes, final: bool = False) -> str:
        text = self._decoder.decode(data, final)
        self._offset += len(text)
        return text
