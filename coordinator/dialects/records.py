"""The records that describe a dialect. The parser, the renderer and the grammar all read them.

Each string is exactly what a model writes. The parser takes any whitespace, or none, at a string's ends, at its line
breaks, and between two marks in brackets.
"""

from dataclasses import dataclass
from enum import Enum
from html import escape
from json import dumps

from .cursor import first_part


@dataclass(frozen=True)
class ReasoningMarks:
    """A reply is `open`, reasoning, `close`, then the answer, which some models put between marks too."""

    name: str
    open: str
    close: str
    answer_open: str = ""
    answer_close: str = ""
    reply_close: str = ""  # after the answer and the calls
    channels: bool = False  # Harmony: a reply is any number of messages, and each one's header says what it is

    @property
    def marks(self) -> tuple[str, ...]:
        return self.open, self.close, self.answer_open, self.answer_close, self.reply_close


NO_REASONING = ReasoningMarks("", "", "")


class Syntax(Enum):
    """Arguments that are one literal."""

    JSON = "json"  # {"city": "Oslo"}
    PYTHON = "python"  # (city="Oslo")
    GEMMA = "gemma"  # {city:<|"|>Oslo<|"|>}


GEMMA_QUOTE = '<|"|>'
HARMONY_PREAMBLE = "<|channel|>commentary<|message|>"  # opens the text before a call


@dataclass(frozen=True)
class Tags:
    """Arguments that are each `open`, key, `middle`, value, `close`. A string is written raw, any other value as JSON.

    In `middle`, `{type}` is the value's JSON type and `{is_string}` is true or false. With neither, only the tool's
    schema tells 7 from "7".
    """

    open: str
    middle: str
    close: str
    escapes_keys: bool = False  # as in an XML attribute

    def around(self, key: str, json_type: str) -> tuple[str, str]:
        """The text before and after a value."""
        key = escape(key, quote=False).replace('"', "&quot;") if self.escapes_keys else key
        middle = self.middle.format(type=json_type.replace("integer", "number"), is_string=dumps(json_type == "string"))
        return self.open + key + middle, self.close


@dataclass(frozen=True, kw_only=True)
class Dialect:
    """Calls are `section_open`, each call with `separator` between them, and `section_close`.

    A call is `open`, name, `middle`, arguments, `close`. With `keys`, it is `open`, a JSON object, `close`.
    """

    name: str
    lead: str = ""  # whitespace that the template puts between content and calls
    section_open: str = ""
    open: str = ""
    name_prefix: str = ""  # which a model may leave out
    middle: str = ""  # `{index}` counts calls from 0, and `{number}` from 1
    arguments: Syntax | Tags = Syntax.JSON
    close: str = ""
    separator: str = ""
    section_close: str = ""
    keys: tuple[str, str] | None = None  # of the name and of the arguments
    bare: bool = False  # calls need no mark if they start the answer, so they are told from text by the tools' names
    parallel: bool = True  # its templates take several calls in a turn
    reasoning: str | None = None  # the name of the marks that its calls cannot be read without
    history_id: str | None = None  # the form that its templates need a call's id in, from `{name}` and `{index}`

    # What models write besides.
    other_openings: tuple[str, ...] = ()  # each in place of `section_open`, or of `open` if there is no section
    wrapper: tuple[str, ...] = ()  # marks that stand around bare calls, and mean nothing else
    other_bare: str = ""  # the name of a second bare dialect
    bare_list: bool = False  # its JSON list may start the answer with no mark, as a bare call does
    id_mark: str = ""  # before an id that follows the name
    empty_close: str = ""  # in place of `middle` and `close`, when there are no arguments

    def around(self, name: str, index: int = 0) -> tuple[str, str]:
        """The text before and after a call's arguments."""
        if self.keys:
            head = f'{{"{self.keys[0]}": {dumps(name, ensure_ascii=False)}, "{self.keys[1]}": '
            return self.open + head, "}" + self.close
        return self.open + self.name_prefix + name + self.middle.format(index=index, number=index + 1), self.close

    @property
    def openings(self) -> tuple[str, ...]:
        """The marks that start calls anywhere in an answer."""
        if self.bare:
            return self.wrapper
        forms = (self.section_open or self.open, *self.other_openings)
        return tuple(dict.fromkeys(map(first_part, forms)))

    @property
    def inner_opening(self) -> str:
        """In a section, each call's own mark starts one too, so that a malformed call does not take the next."""
        return first_part(self.open) if self.section_open else ""

    @property
    def all_openings(self) -> tuple[str, ...]:
        """What the parser takes for the start of a call, and so what a grammar keeps out of text."""
        return tuple(filter(None, (*self.openings, self.inner_opening)))

    @property
    def marks(self) -> tuple[str, ...]:
        """All its fixed text. A special token that is a part of one of these has a meaning in a reply."""
        own = (self.section_open, self.open, self.middle, self.close, self.separator, self.section_close)
        marks = [*own, *self.other_openings, *self.wrapper, self.id_mark]
        if isinstance(self.arguments, Tags):
            marks += self.arguments.open, self.arguments.middle, self.arguments.close
        elif self.arguments is Syntax.GEMMA:
            marks.append(GEMMA_QUOTE)
        return tuple(filter(None, marks))
