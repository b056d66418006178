"""Guessing a sequence's next token from where its last few tokens came before."""

from collections.abc import Iterable

_LENGTHS = (1, 2, 3, 4, 6, 10, 16, 32)


def as_text(tokens: Iterable[int]) -> str:
    """A character for each id. `str.rfind` then searches a context in microseconds, with no index to keep."""
    return "".join(map(chr, tokens))


def look_up(text: str) -> tuple[int, int] | None:
    """The token that followed the latest of the longest earlier matches of the text's end, and that match's length."""
    found, end = None, len(text) - 1
    for length in _LENGTHS:
        if (start := text.rfind(text[-length:], 0, end)) < 0:
            break
        end = start + length  # a longer match can end no later
        found = ord(text[end]), length
    return found
