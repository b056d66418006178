"""Reads a text that arrives in pieces as if it were whole.

Each reading method is a generator that yields when it cannot answer without more text. Code built on them with
`yield from` therefore never sees where the pieces were cut, and never starts again when more arrives.
"""

import re
from collections.abc import Callable, Generator
from functools import cache
from typing import TypeVar

T = TypeVar("T")
Reading = Generator[None, None, T]

_SPACE = re.compile(r"\s*")
_FIELD = re.compile(r"\w*")
# Where whitespace may stand in a record's string: at a line break, between two marks in brackets, and around a field.
_JOINTS = re.compile(r"\s*\n\s*|(\{\w+\})|(?<=[>\]])(?=[\[<])")


class MalformedError(Exception):
    """What was being read as a call is not one."""


class Cursor:
    def __init__(self) -> None:
        self.ended = False
        self.cut_off = False  # by a limit, where the model would have gone on
        self._text = ""
        self._at = 0
        self._read: list[str] = []

    def add(self, text: str) -> None:
        self._text, self._at = self._text[self._at :] + text, 0

    def put_back(self, text: str) -> None:
        self._text, self._at = text + self._text[self._at :], 0

    def rewind(self, place: int) -> None:
        self.put_back(self.since(place))
        del self._read[place:]

    @property
    def place(self) -> int:
        """For `since` and `rewind`, until the next release."""
        return len(self._read)

    def since(self, place: int, end: int | None = None) -> str:
        return "".join(self._read[place:end])

    def release(self) -> str:
        """What has been read since the last release."""
        text = self.since(0)
        self._read.clear()
        return text

    def at_end(self) -> Reading[bool]:
        while self._at == len(self._text) and not self.ended:
            yield
        return self._at == len(self._text)

    def at_stop(self) -> Reading[bool]:
        """Whether the model chose to end its reply here."""
        return (yield from self.at_end()) and not self.cut_off

    def character(self) -> Reading[str]:
        if (yield from self.at_end()):
            raise MalformedError
        return self._advance(self._at + 1)

    def peek(self, *marks: str) -> Reading[str]:
        """The first of `marks` that comes next, or the empty string."""
        for mark in filter(None, marks):
            while len(self._text) - self._at < len(mark) and not self.ended and mark.startswith(self._text[self._at :]):
                yield
            if self._text.startswith(mark, self._at):
                return mark
        return ""

    def take(self, *marks: str) -> Reading[str]:
        mark = yield from self.peek(*marks)
        return self._advance(self._at + len(mark))

    def span(self, characters: re.Pattern[str]) -> Reading[str]:
        """The longest run of a class of characters, given as `[...]*`."""
        start = self.place
        while True:
            match = characters.match(self._text, self._at)
            assert match is not None
            self._advance(match.end())
            if self._at < len(self._text) or self.ended:
                return self.since(start)
            yield

    def space(self) -> Reading[str]:
        return self.span(_SPACE)

    def until(self, marks: tuple[str, ...], write: Callable[[str], object] | None = None) -> Reading[str]:
        """Reads up to the first of `marks` and returns it, unread; or to the end, and returns the empty string.

        `write` is given all that has not been released, as soon as it is known to be no mark.
        """
        pattern = _finder(marks)
        while True:
            match = pattern.search(self._text, self._at)
            assert match is not None
            self._advance(match.start())
            if write is not None:
                write(self.release())
            if self._at == len(self._text):
                if self.ended:
                    return ""
                yield
            elif mark := (yield from self.peek(*marks)):
                return mark
            else:
                self._advance(self._at + 1)

    def expect(self, form: str) -> Reading[str]:
        """Reads one of a record's strings, with any whitespace at its joints. Returns the value of its field."""
        value = ""
        for part in parts(form):
            yield from self.space()
            if is_field(part):
                value = yield from self.span(_FIELD)
            elif not (yield from self.take(part)):
                raise MalformedError
        return value

    def accept(self, form: str) -> Reading[bool]:
        """Like `expect`. What it has read of a form that breaks off stays read."""
        try:
            yield from self.expect(form)
        except MalformedError:
            return False
        return True

    def _advance(self, end: int) -> str:
        text, self._at = self._text[self._at : end], end
        if text:
            self._read.append(text)
        return text


@cache
def parts(form: str) -> tuple[str, ...]:
    return tuple(part.strip() for part in _JOINTS.split(form) if part and not part.isspace())


def is_field(part: str) -> bool:
    return part[0] + part[-1] == "{}"


def first_part(form: str) -> str:
    return next(iter(parts(form)), "")


@cache
def _finder(marks: tuple[str, ...]) -> re.Pattern[str]:
    """Matches a mark, or the start of one that the text ends with, or else the text's end."""
    starts = {mark[:length] for mark in marks for length in range(1, len(mark))}
    whole = [re.escape(mark) for mark in marks if mark]
    return re.compile("|".join([*whole, f"(?:{'|'.join(map(re.escape, starts))})?\\Z"]))
