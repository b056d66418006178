"""The n-gram proposer, or prompt lookup: the next token is taken to be the one that followed the same tokens before."""

_NGRAM_LENGTHS = (1, 2, 3, 4, 6, 10, 16, 32)


class NgramProposer:
    """For one sequence. With a character for each id, `str.rfind` searches it in microseconds and needs no index."""

    def __init__(self) -> None:
        self._text = ""  # the known tokens, as far as they have been needed

    def propose(self, tokens: list[int], proposed: list[int]) -> tuple[int, int] | None:
        """The token after the latest of the longest earlier matches of the end of `tokens + proposed`, and its n."""
        self._text += "".join(map(chr, tokens[len(self._text) :]))
        text = self._text + "".join(map(chr, proposed))
        found, end = None, len(text) - 1
        for length in _NGRAM_LENGTHS:
            if (start := text.rfind(text[-length:], 0, end)) < 0:
                break
            end = start + length  # a longer match can end no later
            found = ord(text[end]), length
        return found
