"""Reads arguments that each stand between tags.

A value is not escaped, so it may hold any mark. It ends at a closing tag that another argument or the end of the call
follows, unless that belongs to a call which the value quotes.
"""

import re
from collections.abc import Iterator
from contextlib import suppress
from html import unescape
from typing import NamedTuple

from .cursor import Cursor, MalformedError, Reading, is_field, parts
from .literals import json_object, load, quote, read_value, type_of
from .records import Dialect, Syntax, Tags
from .reply_format import Parameters

_STRING = ["string"]
_PYTHON_CONSTANTS = ("True", "False", "None")


class _Head(NamedTuple):
    key: str
    stated_type: str  # empty where the dialect leaves it to the schema


class TagReader:
    def __init__(self, cursor: Cursor, dialect: Dialect, tags: Tags) -> None:
        self._cursor = cursor
        self._dialect = dialect
        self._tags = tags
        self._parameters: Parameters = {}
        self._odd_keys: list[str] = []
        self._key = re.compile(f"[^<\\n{re.escape(tags.middle[0])}]*")
        self._padded = tags.close.startswith("\n")  # a line break at each end of a value is the dialect's
        self._matches_tags = True  # until they prove not to match

    def read(self, parameters: Parameters) -> Reading[str]:
        """The arguments and the end of the call."""
        self._parameters = parameters
        odd = [] if self._tags.escapes_keys else [key for key in parameters if not self._key.fullmatch(key)]
        self._odd_keys = sorted(odd, key=len, reverse=True)
        values: list[tuple[_Head, str]] = []
        head = yield from self._next()
        while head is not None:
            text, following = yield from self._value()
            values.append((head, text))
            head = following
        given = {head.key for head, _ in values}
        if len(given) < len(values):
            raise MalformedError
        missing = set() if self._matches_tags else parameters.keys() - given
        split = [each for head, text in values for each in self._split(head, text, missing)]
        return json_object((head.key, self._typed(head, text)) for head, text in split)

    def _next(self) -> Reading[_Head | None]:
        """The start of the next argument, or None after the end of the call."""
        cursor, tags = self._cursor, self._tags
        yield from cursor.space()
        if (yield from cursor.take(tags.open)):
            key = (yield from cursor.take(*self._odd_keys)) + (yield from cursor.span(self._key))
            stated_type = yield from cursor.expect(tags.middle)
            return _Head(unescape(key) if tags.escapes_keys else key, stated_type)
        first, *rest = parts(self._dialect.close)
        yield from cursor.expect(first)
        for part in rest:
            if not (yield from cursor.accept(part)) and not (yield from cursor.at_stop()):
                raise MalformedError
        return None

    def _value(self) -> Reading[tuple[str, _Head | None]]:
        cursor, open, close = self._cursor, self._tags.open, self._tags.close.strip()
        start, depth, nested = cursor.place, 0, False
        while mark := (yield from cursor.until((close, open) if self._matches_tags else (close,))):
            end = cursor.place
            if (yield from cursor.take(mark)) == open:
                depth, nested = depth + 1, True
                continue
            try:
                following = yield from self._next()
            except MalformedError:
                continue
            if not depth:
                return self._own(cursor.since(start, end)), following
            depth -= following is None
        if cursor.cut_off:
            raise MalformedError
        if nested:  # this happens once in a reply, so the time stays linear
            self._matches_tags = False
            cursor.rewind(start)
            return (yield from self._value())
        return self._unclosed(cursor.since(start)), None

    def _unclosed(self, text: str) -> str:
        """Models forget the last closing tag. That is plain once the reply has ended with the end of the call."""
        for part in reversed(parts(self._dialect.close) + parts(self._dialect.section_close)):
            text = text.rstrip()
            if not text.endswith(part):
                raise MalformedError
            text = text.removesuffix(part)
        if self._tags.close.strip() in text or parts(self._dialect.close)[-1] in text:
            raise MalformedError
        return text

    def _own(self, text: str) -> str:
        """Refuses a value that lacks its closing tag and has run on into the next call."""
        dialect = self._dialect
        next_call = _pattern(dialect.close, dialect.open, "{name}", dialect.middle, self._tags.open)
        if not self._matches_tags and re.search(next_call, text):
            raise MalformedError
        return text

    def _split(self, head: _Head, text: str, missing: set[str]) -> Iterator[tuple[_Head, str]]:
        """A value that lacks its closing tag has run on into the next argument, if that names a parameter not given."""
        start, tags = 0, self._tags
        if missing and not head.stated_type and tags.close.strip() not in text:
            for match in re.finditer(f"{_pattern(tags.open)}({self._key.pattern}){_pattern(tags.middle)}", text):
                if match[1] in missing:
                    missing.remove(match[1])
                    yield head, text[start : match.start()]
                    head, start = _Head(match[1], ""), match.end()
        yield head, text[start:]

    def _typed(self, head: _Head, text: str) -> str:
        if self._padded:
            text = text.removeprefix("\n").removesuffix("\n")
        types = self._parameters.get(head.key, [])
        if head.stated_type:
            types = _STRING if head.stated_type in ("true", "string") else []
        may_be_string = "string" in types
        if types == _STRING or (may_be_string and text != text.strip()):
            return quote(text)
        with suppress(MalformedError):
            value = _as_json(text.strip(), python=text in _PYTHON_CONSTANTS if may_be_string else bool(types))
            kind = type_of(load(value))
            allowed = kind in types or (kind == "integer" and "number" in types)
            if kind != "string" and (allowed or not may_be_string):
                return value
        return quote(text)


def _pattern(*forms: str) -> str:
    return r"\s*".join(r"[\w.\-]+" if is_field(part) else re.escape(part) for form in forms for part in parts(form))


def _as_json(text: str, python: bool) -> str:
    """Some templates print a value as Python does, so their models write `True` and `{'a': 1}`."""
    try:
        load(text)
    except MalformedError:
        if not python:
            raise
    else:
        return text
    cursor = Cursor()
    cursor.add(text)
    cursor.ended = True
    try:
        next(read_value(cursor, Syntax.PYTHON))  # never waits, as the text is whole
    except StopIteration as stop:
        if cursor.release() == text:
            return str(stop.value)
    raise MalformedError
