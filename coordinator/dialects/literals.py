"""Reads arguments that are one literal, in JSON's, Python's or Gemma's syntax, and gives JSON text.

A number is never converted, so it keeps every digit.
"""

import json
import re
import sys
import unicodedata
from collections.abc import Callable, Iterable
from typing import Any, NoReturn

from .cursor import Cursor, MalformedError, Reading
from .records import GEMMA_QUOTE, Syntax

MAX_DEPTH = 100
TYPES = {str: "string", bool: "boolean", int: "integer", float: "number", list: "array", dict: "object"}

_OUTSIDE_STRINGS = re.compile(r"[ \t\r\n,:0-9.+\-Eaeflnrstu]*")
_PLAIN = re.compile(r'[^"\\\0-\x1f]*')
_WORD = re.compile(r"[\w.+\-]*")
_KEYWORD = re.compile(r"[^\s=,()\[\]{}'\"]*")
_GEMMA_KEY = re.compile(r"[^:{}<]*")
_NUMBER = re.compile(r"(-|\+?)(0|[1-9][0-9]*|(?=\.[0-9]))(?:\.([0-9]*))?([eE][+-]?[0-9]+)?")
_ESCAPE = re.compile(r"\\(x[0-9a-fA-F]{2}|u[0-9a-fA-F]{4}|U[0-9a-fA-F]{8}|[0-7]{1,3}|N\{[\w \-]{1,99}\}|.)", re.DOTALL)
_ESCAPED = dict(zip("abfnrtv\\'\"", "\a\b\f\n\r\t\v\\'\"", strict=True)) | {"\n": ""}
_CONSTANTS = {"true": "true", "false": "false", "null": "null", "True": "true", "False": "false", "None": "null"}


class Number(str):
    """A JSON number, as it was written."""


def load(text: str) -> Any:
    def refuse(_: str) -> NoReturn:
        raise MalformedError

    try:
        return json.loads(text, parse_int=Number, parse_float=Number, parse_constant=refuse)
    except (ValueError, RecursionError):
        raise MalformedError from None


def type_of(value: object) -> str:
    """JSON Schema's name for it."""
    if isinstance(value, Number):
        return "integer" if value.lstrip("-").isdigit() else "number"
    return TYPES.get(type(value), "null")


def quote(text: str) -> str:
    """A lone surrogate stays escaped, because UTF-8 has no bytes for it."""
    return json.dumps(text, ensure_ascii=False).encode(errors="backslashreplace").decode()


def json_object(members: Iterable[tuple[str, str]]) -> str:
    return "{" + ", ".join(f"{quote(key)}: {value}" for key, value in members) + "}"


def read_arguments(cursor: Cursor, syntax: Syntax) -> Reading[str]:
    yield from cursor.space()
    if syntax is Syntax.JSON:
        return (yield from _json(cursor))
    opening, closing = "()" if syntax is Syntax.PYTHON else "{}"
    yield from cursor.expect(opening)
    return (yield from _Literal(cursor, syntax).members(closing, 1))


def read_value(cursor: Cursor, syntax: Syntax) -> Reading[str]:
    return _Literal(cursor, syntax).value(0)


def _json(cursor: Cursor) -> Reading[str]:
    """An object as it was written, except that a raw line break or tab in a string is escaped."""
    yield from cursor.expect("{")
    text, depth = ["{"], 1
    while depth:
        text.append((yield from cursor.span(_OUTSIDE_STRINGS)))
        mark = yield from cursor.take('"', "{", "}", "[", "]")
        depth += (mark in "{[") - (mark in "}]")
        if not mark or depth > MAX_DEPTH:
            raise MalformedError
        text.append(mark)
        while mark == '"':
            text.append((yield from cursor.span(_PLAIN)))
            character = yield from cursor.character()
            if character == "\\":
                character += yield from cursor.character()
            text.append(quote(character)[1:-1] if character < " " else character)
            if character == '"':
                break
    load(whole := "".join(text))
    return whole


class _Literal:
    def __init__(self, cursor: Cursor, syntax: Syntax) -> None:
        self._cursor = cursor
        self._python = syntax is Syntax.PYTHON
        self._quotes = ('"""', "'''", '"', "'") if self._python else (GEMMA_QUOTE, '"')

    def value(self, depth: int) -> Reading[str]:
        cursor = self._cursor
        if depth > MAX_DEPTH:
            raise MalformedError
        yield from cursor.space()
        if mark := (yield from cursor.take(*self._quotes)):
            return quote((yield from self._string(mark)))
        if (yield from cursor.take("{")):
            return (yield from self.members("}", depth + 1))
        if mark := (yield from cursor.take("[", "(")):
            items = yield from self._items("]" if mark == "[" else ")", lambda: self.value(depth + 1))
            return f"[{', '.join(items)}]"
        word = yield from cursor.span(_WORD)
        if word in _CONSTANTS:
            return _CONSTANTS[word]
        if not (number := _NUMBER.fullmatch(word)):
            raise MalformedError
        sign, whole, fraction, exponent = number.groups()
        point = "" if fraction is None else "." + (fraction or "0")
        return sign.lstrip("+") + (whole or "0") + point + (exponent or "")

    def members(self, closing: str, depth: int) -> Reading[str]:
        cursor = self._cursor

        def member() -> Reading[str]:
            if mark := (yield from cursor.take(*self._quotes)):
                key = yield from self._string(mark)
            elif not (key := (yield from cursor.span(self._bare_key(closing))).strip()):
                raise MalformedError
            yield from cursor.expect("=" if closing == ")" else ":")
            return f"{quote(key)}: {(yield from self.value(depth))}"

        return "{" + ", ".join((yield from self._items(closing, member))) + "}"

    def _bare_key(self, closing: str) -> re.Pattern[str]:
        return _KEYWORD if closing == ")" else _WORD if self._python else _GEMMA_KEY

    def _items(self, closing: str, read: Callable[[], Reading[str]]) -> Reading[list[str]]:
        items: list[str] = []
        while not (yield from self._cursor.accept(closing)):
            items.append((yield from read()))
            if not (yield from self._cursor.accept(",")):
                yield from self._cursor.expect(closing)
                break
        return items

    def _string(self, mark: str) -> Reading[str]:
        cursor, raw = self._cursor, mark == GEMMA_QUOTE
        start = cursor.place
        while (yield from cursor.until((mark,) if raw else (mark, "\\"))) == "\\":
            yield from cursor.character()
            yield from cursor.character()
        text = cursor.since(start)
        yield from cursor.expect(mark)
        return text if raw else _ESCAPE.sub(_unescape, text)


def _unescape(match: re.Match[str]) -> str:
    code = match[1]
    if code[0] in "01234567":
        return chr(int(code, 8))
    if len(code) == 1:
        return _ESCAPED.get(code, match[0])
    if code[0] == "N":
        try:
            return unicodedata.lookup(code[2:-1])
        except KeyError:
            raise MalformedError from None
    if (point := int(code[1:], 16)) > sys.maxunicode:
        raise MalformedError
    return chr(point)
