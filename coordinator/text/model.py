"""A model as the coordinator knows it: a card, and the tokenizer in it."""

from functools import lru_cache

from tokenizers import Encoding, Tokenizer

from ...comm.messages import ModelCard
from ..errors import bad_request
from .bodies import Message
from .chat_template import render_chat


class Model:
    """Never changes, so any thread may use it."""

    def __init__(self, name: str, card: ModelCard, created: float) -> None:
        self.name = name
        self.card = card
        self.created = created
        self._tokenizer = Tokenizer.from_str(card.tokenizer_json)
        self.split = lru_cache(maxsize=4)(self._split)  # each of a prompt's choices asks
        self._longest_text = max(1 << 20, card.context_limit * max(map(len, card.token_bytes)))

    def encode(self, text: str, add_special_tokens: bool = True) -> list[int]:
        encoding = self._encode(text, add_special_tokens)
        return list(encoding.ids[_doubled_start(encoding) :])

    def encode_chat(self, messages: list[Message]) -> list[int]:
        if self.card.chat_template is None:
            raise bad_request(f"{self.name} has no chat template. Send it a `prompt` at /v1/completions.", "messages")
        # The template writes the BOS, if the model wants one.
        return self.encode(render_chat(self.card.chat_template, messages, self.card.special_tokens), False)

    def decode(self, ids: list[int]) -> str:
        return str(self._tokenizer.decode(ids, skip_special_tokens=False))

    def check_ids(self, ids: list[int], param: str) -> None:
        size = self.card.vocab_size
        if ids and not (min(ids) >= 0 and max(ids) < size):
            wrong = next(token for token in ids if not 0 <= token < size)
            raise bad_request(f"`{param}` holds token id {wrong}, but {self.name} has only 0 to {size - 1}.", param)

    def _split(self, text: str) -> list[bytes]:
        """The bytes of `text` that each of its tokens stands for. They join to the text, exactly as it was written."""
        encoding = self._encode(text, True)
        data = text.encode()
        pieces: list[bytes] = []
        at = 0
        for token, added, (_, end) in zip(encoding.ids, encoding.special_tokens_mask, encoding.offsets, strict=True):
            piece = b"" if added else self.card.token_bytes[token]
            if not data.startswith(piece, at):  # SentencePiece puts a space before a text
                piece = piece.removeprefix(b" ")
            if not data.startswith(piece, at):  # the tokenizer has normalised the text
                piece = data[at : len(text[:end].encode())]
            pieces.append(piece)
            at += len(piece)
        pieces[-1] += data[at:]
        return pieces[_doubled_start(encoding) :]

    def _encode(self, text: str, add_special_tokens: bool) -> Encoding:
        # Tokenizing takes about a hundred times a text's size, so one that cannot possibly fit is turned away first.
        if len(text) > self._longest_text:
            limit = f"the maximum context length of {self.name} is {self.card.context_limit} tokens"
            raise bad_request(f"A prompt has {len(text)} characters, but {limit}.", "prompt", "context_length_exceeded")
        # Unlike `encode`, the batch call lets other threads run meanwhile.
        return self._tokenizer.encode_batch([text], add_special_tokens=add_special_tokens)[0]


def _doubled_start(encoding: Encoding) -> int:
    """1 if the tokenizer added a BOS to a text that already began with one, else 0."""
    ids = encoding.ids
    return int(len(ids) > 1 and ids[0] == ids[1] and encoding.special_tokens_mask[:2] == [1, 0])
