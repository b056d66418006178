"""Tokenizes a text of any length in bounded memory, to the ids that one call of the tokenizer would give.

One call takes up to 400 times a text's size. So a long text is read in overlapping windows, and the ids of one window
give way to those of the next only where both agree.
"""

import re
from bisect import bisect_left
from collections.abc import Iterator
from dataclasses import dataclass

from tokenizers import Encoding, Tokenizer
from tokenizers.models import BPE

WINDOW = 8192  # characters
MARGIN = 256  # characters at a window's end whose tokens may depend on what follows
_MAX_COST = 1 << 19  # of one window, where a byte costs 1 and a token 3; a unit is about 100 bytes of memory
# A tokenizer may put a space before a text. One of these before a window takes it, so the window's own tokens do not.
_LEADS = ("", "\n", "\U0010fffd")
_WHITESPACE = re.compile(r"\s*")


class TooManyTokensError(Exception):
    """The text has more tokens than its limit. The rest of it was not read."""


class UnbrokenTextError(Exception):
    """A stretch that has to be tokenized in one call is too long for that."""


@dataclass(frozen=True)
class Window:
    encoding: Encoding
    lead: str
    start: int
    end: int

    def span(self, index: int) -> tuple[int, int]:
        """A token's characters in the whole text."""
        start, end = self.encoding.token_to_chars(index) or (0, 0)
        shift = self.start - len(self.lead)
        return start + shift, end + shift

    def index(self, position: int) -> int:
        """The first token that starts at `position` or later."""
        return bisect_left(range(len(self.encoding)), position, key=lambda index: self.span(index)[0])


@dataclass(frozen=True)
class Run:
    """Consecutive tokens of a text."""

    window: Window
    first: int
    ids: list[int]

    def span(self, index: int) -> tuple[int, int]:
        return self.window.span(self.first + index)


class WindowedTokenizer:
    """Adds no BOS or EOS. Any thread may use it, and it leaves the GIL to the others meanwhile."""

    def __init__(self, tokenizer: Tokenizer, longest_token: int) -> None:
        """`tokenizer` has no post-processor, which would trim the spans."""
        self.tokenizer = tokenizer
        self.longest_token = longest_token
        self._margin = max(MARGIN, 2 * longest_token)
        self._window = max(WINDOW, 8 * self._margin)

    def runs(self, text: str, limit: int) -> Iterator[Run]:
        """Gives up once past `limit` tokens, unless the text ends in that window."""
        source = _Source(text, self._margin)
        window, first, count = self._read(source, "", 0, self._window), 0, 0
        while window.end < len(text):
            boundary = window.end - self._margin
            last = window.index(boundary)
            if count + last - first > limit:
                raise TooManyTokensError
            growth = _max_growth(window, text)
            if following := self._follow(source, window, last, must=not growth):
                yield Run(window, first, window.encoding.ids[first:last])
                count += last - first
                window, first = following, following.index(boundary)
            elif growth:
                window = self._read(source, window.lead, window.start, window.end + growth)
            else:
                raise UnbrokenTextError
        yield Run(window, first, window.encoding.ids[first:])

    def _follow(self, source: "_Source", window: Window, last: int, must: bool) -> Window | None:
        """A later window that has the same tokens as this one just before token `last`."""
        encoding = window.encoding
        shared = min(window.index(window.end - 2 * self._margin), last - 2)
        restart = min(window.index(window.end - 3 * self._margin), shared - 1)
        if restart <= 0:
            return None
        word = encoding.token_to_word(restart)
        next_word = next((at for at in range(restart, shared) if encoding.token_to_word(at) != word), None)
        # Inside a word, agreement proves BPE's tokens right. Unigram's can depend on both of the word's ends.
        if next_word is None and not must and not isinstance(self.tokenizer.model, BPE):
            return None
        start = window.span(next_word or restart)[0]
        if start < (window.start + window.end) // 2 and not (start > window.start and must):
            return None
        expected = encoding.ids[shared:last]
        for lead in _LEADS:
            following = self._read(source, lead, start, window.end + self._window)
            end = following.index(window.end - self._margin)
            if (
                end >= len(expected)
                and following.encoding.ids[end - len(expected) : end] == expected
                and following.span(end - 1) == window.span(last - 1)
            ):
                return following if _cost(following, source.text) <= _MAX_COST else None
        return None

    def _read(self, source: "_Source", lead: str, start: int, end: int) -> Window:
        text = lead + source.text[start:end] + source.lookahead(end)
        # Unlike `encode`, the batch call releases the GIL.
        return Window(self.tokenizer.encode_batch([text], add_special_tokens=False)[0], lead, start, end)


class _Source:
    """A text that is read from left to right."""

    def __init__(self, text: str, margin: int) -> None:
        self.text = text
        self._margin = margin
        self._run = range(0)  # the whitespace last looked through
        self._last_break = -1

    def lookahead(self, at: int) -> str:
        """How a long run of whitespace ends, if `at` is in one: that decides how the run's start is tokenized."""
        text = self.text
        if at >= len(text) or not text[at - self._margin : at].isspace():
            return ""
        if at not in self._run:
            match = _WHITESPACE.match(text, at)
            self._run = range(at, match.end() if match else at)
            self._last_break = max(text.rfind(mark, at, self._run.stop) for mark in "\r\n")
        end, last_break = self._run.stop, self._last_break
        line_break = text[last_break] if last_break >= at else ""
        return line_break + text[max(at, last_break + 1, end - 1) : end + self._margin]


def _cost(window: Window, text: str) -> int:
    return len(text[window.start : window.end].encode()) + 3 * len(window.encoding)


def _max_growth(window: Window, text: str) -> int:
    """The characters by which a window may grow, even if each of their bytes is a token. 0 if that is too few."""
    size = max(0, _MAX_COST - _cost(window, text)) // 4
    more = text[window.end : window.end + min(size, window.end - window.start)]
    return len(more.encode()[:size].decode(errors="ignore")) if size >= 8192 else 0
