"""The bytes of each token of a chat reply, so that their text is what `transformers` decodes from the reply's ids.

A completion continues its prompt, and takes its bytes from the card's table. A reply is a text of its own: a decoder
may strip its first space, and what some tokens read as depends on those after them.
"""

import re
from collections.abc import Iterator

from tokenizers import Tokenizer
from tokenizers.pre_tokenizers import ByteLevel

from ...comm.messages import ModelMetadata, Token

Spelled = tuple[Token, bytes]

_REPLACEMENT = "\N{REPLACEMENT CHARACTER}"
# What `clean_up_tokenization_spaces` removes the spaces from, in its order, and the ends from which one may yet form.
_SPACED = (" .", " ?", " !", " ,", " ' ", " n't", " 'm", " 's", " 've", " 're")
_UNFINISHED = re.compile(rb" ['nvr]*\Z")
# Byte-level vocabularies write a printable byte as itself, and the others as the characters from 256 up.
_ALPHABET = sorted(ByteLevel.alphabet())
_UNPRINTABLE = (byte for byte in range(256) if chr(byte) not in _ALPHABET)
_BYTE_OF = {character: ord(character) if ord(character) < 256 else next(_UNPRINTABLE) for character in _ALPHABET}


def clean_up_spaces(data: bytes) -> bytes:
    for spaced in _SPACED:
        data = data.replace(spaced.encode(), spaced.strip().encode())
    return data


class Decoding:
    """Where a tokenizer's decoder departs from the card's table. Any thread may use it."""

    def __init__(self, metadata: ModelMetadata, tokenizer: Tokenizer) -> None:
        self._card = metadata
        self._tokenizer = tokenizer
        self._byte_level = self._decode("a", "Ġ") == "a "
        byte_ids = {id for byte in range(256) if (id := tokenizer.token_to_id(f"<0x{byte:02X}>")) is not None}
        self.byte_ids: set[int] = byte_ids if self._decode("<0x41>") == "A" else set()
        self._special = set(metadata.special_ids)
        unusual = (byte_ids | tokenizer.get_added_tokens_decoder().keys()) - self.byte_ids - self._special
        self._unusual = {id: self._later(tokenizer.id_to_token(id) or "") for id in unusual}

    def adds_nothing(self, id: int, trim: int) -> bool:
        return id in self._special or len(self._card.token_bytes[id]) <= trim

    def later(self, id: int) -> bytes:
        return self._unusual.get(id, self._card.token_bytes[id])

    def first(self, id: int) -> bytes:
        piece = self._tokenizer.id_to_token(id)
        if piece is None or self._byte_level or (id in self.byte_ids and not self.later(id).isascii()):
            return self.later(id)
        return self._decode(piece).encode()

    def _later(self, piece: str) -> bytes:
        if self._byte_level and all(character in _BYTE_OF for character in piece):
            return bytes(_BYTE_OF[character] for character in piece)  # which may be half a character
        return self._decode("a", piece)[1:].encode()

    def _decode(self, *pieces: str) -> str:
        decoder = self._tokenizer.decoder
        return str(decoder.decode(list(pieces))) if decoder else "".join(pieces)


class ReplyDecoder:
    """Holds a token back for as long as later ones can change its bytes."""

    def __init__(self, decoding: Decoding, clean_up: bool) -> None:
        self._decoding = decoding
        self._clean_up = clean_up
        self._begun = False
        self._run: list[Spelled] = []  # byte tokens, which are valid UTF-8 together or not at all
        self._spaced: list[Spelled] = []  # tokens that may yet lose a space

    def push(self, token: Token, trim: int) -> list[Spelled]:
        """`trim` is the number of bytes that a stop takes off the token."""
        decoding = self._decoding
        if decoding.adds_nothing(token.id, trim):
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
