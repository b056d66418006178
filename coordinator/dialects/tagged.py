"""Reads arguments that each stand between tags.

A value is not escaped, so it may hold any mark. It ends only at a closing tag that another argument or the end of the
call follows.
"""

import re
from collections.abc import Iterator, Mapping
from contextlib import suppress
from html import unescape
from typing import NamedTuple

from .cursor import Cursor, MalformedError, Reading, first_part, parts
from .literals import json_object, load, quote, read_value, type_of
from .records import Dialect, Syntax, Tags
from .reply_format import Parameter

_KEY = re.compile(r'[^<>"\n]*')
_STATED = {"true": ["string"], "string": ["string"]}


class _Head(NamedTuple):
    key: str
    stated_type: str  # empty where the dialect leaves it to the schema


class TagReader:
    def __init__(self, cursor: Cursor, dialect: Dialect, tags: Tags, parameters: Mapping[str, Parameter]) -> None:
        self._cursor = cursor
        self._dialect = dialect
        self._tags = tags
        self._parameters = parameters
        self._padded = tags.close.startswith("\n")  # a line break at each end of a value is the dialect's

    def read(self) -> Reading[str]:
        """The arguments and the end of the call."""
        values: list[tuple[_Head, str]] = []
        head = yield from self._next()
        while head is not None:
            text, following = yield from self._value()
            values.append((head, text))
            head = following
        given = {head.key for head, _ in values}
        if len(given) < len(values):
            raise MalformedError
        missing = {key for key, parameter in self._parameters.items() if parameter.required} - given
        split = [each for head, text in values for each in self._split(head, text, missing)]
        return json_object((head.key, self._typed(head, text)) for head, text in split)

    def _next(self) -> Reading[_Head | None]:
        """The start of the next argument, or None after the end of the call."""
        cursor, tags = self._cursor, self._tags
        yield from cursor.space()
        if not (yield from cursor.take(tags.open)):
            first, *rest = parts(self._dialect.close)
            yield from cursor.expect(first)
            for part in rest:
                if not (yield from cursor.accept(part)) and not (yield from cursor.at_stop()):
                    raise MalformedError
            return None
        key = yield from cursor.span(_KEY)
        stated_type = yield from cursor.expect(tags.middle)
        return _Head(unescape(key) if tags.escapes_keys else key, stated_type)

    def _value(self) -> Reading[tuple[str, _Head | None]]:
        cursor = self._cursor
        start, close = cursor.place, self._tags.close.strip()
        while (yield from cursor.until((close,))):
            end = cursor.place
            yield from cursor.take(close)
            with suppress(MalformedError):
                following = yield from self._next()
                return cursor.since(start, end), following
        # Models forget the last closing tag. That is plain only once the reply has ended with the end of the call.
        text = cursor.since(start)
        for part in reversed(parts(self._dialect.close + self._dialect.section_close)):
            text = text.rstrip()
            if cursor.cut_off or not text.endswith(part):
                raise MalformedError
            text = text.removesuffix(part)
        return text, None

    def _split(self, head: _Head, text: str, missing: set[str]) -> Iterator[tuple[_Head, str]]:
        """A value that lacks its closing tag has swallowed the next argument, if the call needs that and has it not."""
        start = 0
        if missing and not head.stated_type:
            middle = r"\s*".join(map(re.escape, parts(self._tags.middle)))
            for match in re.finditer(f"{re.escape(first_part(self._tags.open))}({_KEY.pattern}){middle}", text):
                if match[1] in missing:
                    missing.remove(match[1])
                    yield head, text[start : match.start()]
                    head, start = _Head(match[1], ""), match.end()
        yield head, text[start:]

    def _typed(self, head: _Head, text: str) -> str:
        if self._padded:
            text = text.removeprefix("\n").removesuffix("\n")
        if head.stated_type:
            types = _STATED.get(head.stated_type, [])
        else:
            types = self._parameters.get(head.key, Parameter()).types
        if types == ["string"]:
            return quote(text)
        with suppress(MalformedError):
            value = _as_json(text.strip(), python=bool(types))
            kind = type_of(load(value))
            if kind != "string" and (
                "string" not in types or kind in types or (kind == "integer" and "number" in types)
            ):
                return value
        return quote(text)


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
