"""The tokenizer in a form that needs no transformers, and the bytes that each of its tokens stands for."""

import json
import re
from collections.abc import Callable
from typing import Any

from tokenizers import Tokenizer

from ..errors import ModelError
from .checkpoint import Checkpoint

_SPACE = "\N{LOWER ONE EIGHTH BLOCK}"  # SentencePiece's
_BYTE_TOKEN = re.compile(r"<0x([0-9A-Fa-f]{2})>")
_TEST_TEXTS = ("Hello, world! It's 2025.", " two  spaces\n\tand a line", "Tea 🍵 costs ¥300", "")

# Byte-level vocabularies write printable bytes as themselves, and the others as the characters from 256 up.
_PRINTABLE = [*range(33, 127), *range(161, 173), *range(174, 256)]
_BYTE_OF = {chr(byte): byte for byte in _PRINTABLE} | {
    chr(256 + index): byte for index, byte in enumerate(sorted(set(range(256)) - set(_PRINTABLE)))
}


def plain_tokenizer(checkpoint: Checkpoint) -> Tokenizer:
    """A `tokenizers` tokenizer that encodes as the checkpoint's `AutoTokenizer` does."""
    original = checkpoint.tokenizer
    backend = getattr(original, "backend_tokenizer", None)
    if backend is None:
        raise _unsupported(checkpoint, "is not built on the tokenizers library")
    tokenizer: Tokenizer = Tokenizer.from_str(backend.to_str())
    tokenizer.no_truncation()
    tokenizer.no_padding()
    for text in (*_TEST_TEXTS, f"one{original.eos_token or ''} two"):
        if tokenizer.encode(text).ids != original(text).input_ids:
            raise _unsupported(checkpoint, f"has rules of its own for {text!r}, which tokenizer.json cannot hold")
    return tokenizer


def token_bytes(checkpoint: Checkpoint, tokenizer: Tokenizer, vocab_size: int) -> list[bytes]:
    """What each id adds to a text in mid-text, where no decoder strips a leading space."""
    decode = _piece_decoder(checkpoint, json.loads(tokenizer.to_str()))
    table = {id_: decode(piece) for piece, id_ in tokenizer.get_vocab(with_added_tokens=False).items()}
    for id_, added in tokenizer.get_added_tokens_decoder().items():
        # Some SentencePiece vocabularies list runs of their space mark as added tokens.
        literal = added.special or decode is _byte_level
        table[id_] = added.content.encode() if literal else decode(added.content)
    return [table.get(id_, b"") for id_ in range(vocab_size)]


def cleans_up_spaces(checkpoint: Checkpoint, tokenizer: Tokenizer) -> bool:
    """Whether `decode` removes spaces before punctuation. Most tokenizers ignore their setting, so it is tried."""
    ids = tokenizer.encode("a , b .", add_special_tokens=False).ids
    return bool(checkpoint.tokenizer.decode(ids) != tokenizer.decode(ids, skip_special_tokens=False))


def _piece_decoder(checkpoint: Checkpoint, description: dict[str, Any]) -> Callable[[str], bytes]:
    model, decoder = description["model"], description["decoder"] or {"type": "no"}
    parts = decoder.get("decoders", [decoder])
    kinds = {part["type"] for part in parts}
    if not model.get("end_of_word_suffix") and not model.get("continuing_subword_prefix"):
        if "ByteLevel" in kinds:
            return _byte_level
        marks_spaces = any(_SPACE in (part.get("replacement"), part.get("pattern", {}).get("String")) for part in parts)
        if marks_spaces and kinds <= {"Metaspace", "Replace", "ByteFallback", "Fuse", "Strip"}:
            has_byte_tokens = "ByteFallback" in kinds or model.get("byte_fallback")
            return _sentencepiece_with_bytes if has_byte_tokens else _sentencepiece
    raise _unsupported(checkpoint, f"is {model['type']} with {' + '.join(sorted(kinds))} decoder")


def _byte_level(piece: str) -> bytes:
    try:
        return bytes(_BYTE_OF[character] for character in piece)
    except KeyError:
        return piece.encode()


def _sentencepiece(piece: str) -> bytes:
    return piece.replace(_SPACE, " ").encode()


def _sentencepiece_with_bytes(piece: str) -> bytes:
    match = _BYTE_TOKEN.fullmatch(piece)
    return bytes.fromhex(match[1]) if match else _sentencepiece(piece)


def _unsupported(checkpoint: Checkpoint, reason: str) -> ModelError:
    return ModelError(
        f"Cannot serve {checkpoint.name}: its tokenizer, {type(checkpoint.tokenizer).__name__}, {reason}. "
        "Choose a model with a byte-level or SentencePiece tokenizer.json."
    )
