"""Reads calls, as a dialect's record describes them."""

import re
from collections.abc import Callable, Mapping

from msgspec import DecodeError, Raw, json

from .cursor import Cursor, MalformedError, Reading, first_part
from .events import Call
from .literals import load, read_arguments
from .records import Dialect, Syntax, Tags
from .registry import bare_forms
from .reply_format import Parameters
from .tagged import TagReader

_NAME = re.compile(r"[\w.\-]*")
_ARGUMENT_KEYS = ("arguments", "parameters")  # models mix them up
_members = json.Decoder(dict[str, Raw])


class CallReader:
    def __init__(self, cursor: Cursor, dialect: Dialect, tools: Mapping[str, Parameters]) -> None:
        self.in_arguments = False
        self._cursor = cursor
        self._dialect = self._own = dialect  # the first is the form that is being read
        self._tools = tools
        self._odd_names = sorted((name for name in tools if not _NAME.fullmatch(name)), key=len, reverse=True)
        self._tags = TagReader(cursor, dialect, dialect.arguments) if isinstance(dialect.arguments, Tags) else None
        self.openings = dialect.all_openings
        self._bare = bare_forms(dialect)
        self.bare_openings = tuple(self._bare)

    def read(self, found: Callable[[Call], object], release: bool) -> Reading[None]:
        """Reads from an opening to the end of its calls. With `release`, the cursor keeps only what is not a call."""
        cursor = self._cursor
        held: list[Call] = []

        def give() -> None:
            for call in held:
                found(call)
            held.clear()
            if release:
                cursor.release()

        if wrapped := (yield from cursor.take(*self._own.wrapper)):
            give()
            yield from cursor.space()
        if not (mark := (yield from cursor.peek(*self._bare))) and self._own.bare:
            return
        dialect = self._dialect = self._bare.get(mark, self._own)
        opening = yield from self._open()
        while True:
            yield from cursor.expect(opening)
            held.append((yield from self._call(known_only=dialect.bare and not wrapped)))
            if not (dialect.bare and dialect.section_close):  # a bare list is told from text only by its end
                give()
            if not dialect.section_open and not dialect.bare:
                return
            yield from cursor.accept(dialect.separator.strip())
            yield from cursor.space()
            if (yield from cursor.peek(first_part(dialect.section_close))):
                yield from cursor.accept(dialect.section_close)
                return give()
            if not held and (yield from cursor.at_end()):
                return give()
            if not dialect.section_open and not (yield from cursor.peek(mark)):
                return
            opening = dialect.open

    def _open(self) -> Reading[str]:
        """Reads the start of the section, if there is one. Returns the form with which the first call starts."""
        cursor, dialect = self._cursor, self._dialect
        form = dialect.section_open or dialect.open
        for other in dialect.other_openings:
            if (yield from cursor.peek(first_part(other))):
                form = other
        if not dialect.section_open:
            return form
        if not (yield from cursor.peek(self._own.inner_opening)):
            yield from cursor.expect(form)
        return dialect.open

    def _call(self, known_only: bool) -> Reading[Call]:
        cursor, dialect = self._cursor, self._dialect
        if dialect.keys:
            call = self._from_object((yield from self.arguments(Syntax.JSON)), dialect.keys, known_only)
        else:
            yield from cursor.space()
            yield from cursor.take(dialect.name_prefix)
            name = yield from cursor.take(*self._odd_names)
            name = self.checked(name + (yield from cursor.span(_NAME)), known_only)
            if (yield from cursor.take(dialect.id_mark)):
                yield from cursor.span(_NAME)
            if (yield from cursor.take(dialect.empty_close)):
                return Call(name, "{}")
            yield from cursor.expect(dialect.middle)
            if isinstance(dialect.arguments, Tags):
                assert self._tags is not None
                return Call(name, (yield from self._within(self._tags.read(self._tools.get(name, {})))))
            call = Call(name, (yield from self.arguments(dialect.arguments)))
        # A literal shows by itself that it is whole, so a model that leaves out the closing mark has made its call.
        closed = (yield from cursor.accept(dialect.close)) or (yield from cursor.peek(*self.openings))
        if not closed and not (yield from cursor.at_stop()):
            raise MalformedError
        return call

    def arguments(self, syntax: Syntax) -> Reading[str]:
        return self._within(read_arguments(self._cursor, syntax))

    def _within(self, reading: Reading[str]) -> Reading[str]:
        self.in_arguments = True
        try:
            return (yield from reading)
        finally:
            self.in_arguments = False

    def checked(self, name: object, known_only: bool = False) -> str:
        """A marked call to a tool that was not offered is still a call, so that the client can tell the model so."""
        if type(name) is str and (name in self._tools or (name and not known_only and _NAME.fullmatch(name))):
            return name
        raise MalformedError

    def _from_object(self, text: str, keys: tuple[str, str], known_only: bool) -> Call:
        try:
            members = {key: bytes(value).decode() for key, value in _members.decode(text).items()}
        except (DecodeError, UnicodeError):
            raise MalformedError from None
        name = self.checked(load(members.pop(keys[0], "null")), known_only)
        arguments = next((members[key] for key in (keys[1], *_ARGUMENT_KEYS) if key in members), None)
        if arguments is None:
            if known_only or members.keys() - {"id", "type"}:  # which may be its arguments, under another key
                raise MalformedError
            return Call(name, "{}")
        if arguments == "null":
            return Call(name, "{}")
        if arguments.startswith('"'):  # JSON in a string, as OpenAI's API has it
            arguments = load(arguments).encode(errors="backslashreplace").decode()
        if not isinstance(load(arguments), dict):
            raise MalformedError
        return Call(name, arguments)
