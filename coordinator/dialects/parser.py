"""Splits a reply into reasoning, content and calls as it arrives. Any pieces give the same events, once joined."""

import re
from contextlib import suppress
from itertools import groupby

from .calls import CallReader
from .cursor import Cursor, MalformedError, Reading
from .events import Call, Content, Event, Reasoning
from .records import NO_REASONING, ReasoningMarks, Syntax
from .registry import DIALECTS, REASONING
from .reply_format import ReplyFormat

_START, _CHANNEL, _MESSAGE, _END = "<|start|>", "<|channel|>", "<|message|>", "<|end|>"
_STOPS = ("<|call|>", "<|return|>")
_HARMONY = (_START, _CHANNEL, _MESSAGE, _END, "<|constrain|>", *_STOPS)
_RECIPIENT = re.compile(r"\bto=([^\s<]+)")
_PLAIN_HEADER = re.compile(r"\s*(<\|start\|>\w*)?(<\|channel\|>\w*)?\s*")


class ReplyParser:
    def __init__(self, format: ReplyFormat) -> None:
        self.in_reasoning = format.start == "reasoning"
        self._format = format
        self._cursor = Cursor()
        self._events: list[Event] = []
        self._reasoning = _Writer(Reasoning, self._events)
        self._content = _Writer(Content, self._events)
        self._specials: list[str] = []
        dialect = DIALECTS[format.dialect] if format.dialect else None
        name = (dialect and dialect.reasoning) or format.reasoning
        marks = REASONING[name] if name else NO_REASONING
        self._calls = CallReader(self._cursor, dialect, format.tools) if dialect else None
        # Whitespace before a call is the dialect's, unless its templates add none.
        self._content.holds_space = dialect is not None and not marks.channels
        self._keeps_lead = dialect is not None and not dialect.lead
        self._reasoning.holds_space = not marks.channels
        self._marks = "\0".join((*(_HARMONY if marks.channels else marks.marks), *(dialect.marks if dialect else ())))
        self._reading = self._messages() if marks.channels else self._reply(marks)

    def is_mark(self, special_token: str) -> bool:
        return special_token in self._marks

    def feed(self, text: str, special: bool = False) -> list[Event]:
        """`special` says that `text` is one special token. Unless it is a mark or in an argument, it adds nothing."""
        if special and not self.is_mark(text):
            if self._calls is not None and self._calls.in_arguments:
                self._specials.append(text)  # held, since it may be the token that ends the reply
            return []
        if not text:
            return []
        self._cursor.add("".join(self._specials) + text)
        self._specials.clear()
        return self._run()

    def finish(self, cut_off: bool = False) -> list[Event]:
        """`cut_off` says that the model did not choose to stop, so a call that lacks only its last mark is text."""
        self._cursor.ended, self._cursor.cut_off = True, cut_off
        return self._run()

    def _run(self) -> list[Event]:
        next(self._reading, None)
        events = join(self._events)
        self._events.clear()
        return events

    def _reply(self, marks: ReasoningMarks) -> Reading[None]:
        cursor, start, continues = self._cursor, self._format.start, self._format.continues
        if marks.open and not continues:
            yield from cursor.space()
            if (yield from cursor.take(marks.open)):
                self.in_reasoning = True
            elif (yield from cursor.peek(marks.answer_open)):
                self.in_reasoning = False
            if self.in_reasoning:
                yield from cursor.space()
                cursor.release()
        follows_mark = self.in_reasoning or (start == "content" and not continues)
        if self.in_reasoning:
            yield from self._think(marks.close)
            self.in_reasoning = continues = False
            yield from cursor.space()
        opened = yield from cursor.take(marks.answer_open)
        if opened:
            cursor.release()
        elif follows_mark:  # the gap after the mark goes, and the indentation of the answer's first line stays
            _, line_break, indentation = cursor.release().rpartition("\n")
            cursor.put_back(indentation if line_break else "")
        # A closing mark is text in an answer that nothing opened.
        closings = (marks.answer_close if opened or start == "content" else "", marks.reply_close)
        yield from self._answer(closings, at_start=not continues)

    def _think(self, close: str) -> Reading[None]:
        """A call in the reasoning is only a thought, unless the model stops after it without closing the reasoning."""
        cursor, reader = self._cursor, self._calls
        openings = reader.openings if reader else ()
        while (mark := (yield from cursor.until((close, *openings), self._reasoning.write))) in openings:
            assert reader is not None
            calls: list[Call] = []
            with suppress(MalformedError):
                while (yield from cursor.peek(*openings)):
                    yield from reader.read(calls.append, release=False)
                    yield from cursor.space()
                if calls and (yield from cursor.at_stop()):
                    self._events += calls
                    cursor.release()
                    return
            thought, closed, rest = cursor.release().partition(close)
            self._reasoning.write(thought)
            if closed:
                cursor.put_back(closed + rest)
        if not mark:
            self._reasoning.flush()
        yield from cursor.take(close)
        cursor.release()

    def _answer(self, closings: tuple[str, ...], at_start: bool) -> Reading[None]:
        cursor, reader, content = self._cursor, self._calls, self._content
        if reader is not None and reader.bare_openings and at_start:
            yield from cursor.space()
            content.write(cursor.release())
            if (yield from cursor.peek(*reader.bare_openings)):
                yield from self._read_calls(reader)
        marks = (*closings, *(reader.openings if reader else ()))
        while mark := (yield from cursor.until(marks, content.write)):
            if reader is not None and mark not in closings:
                yield from self._read_calls(reader)
                continue
            yield from cursor.take(mark)
            space = yield from cursor.space()
            # If more of the answer follows, the mark was a part of it, as `</response>` may be of XML.
            if (yield from cursor.at_end()) or (yield from cursor.peek(*(each for each in marks if each != mark))):
                cursor.release()
                cursor.put_back(space)
        if not content.after_call:
            content.flush()

    def _read_calls(self, reader: CallReader) -> Reading[None]:
        """What turns out to be no call stays unreleased in the cursor, and so becomes content."""

        def found(call: Call) -> None:
            if self._keeps_lead and self._content.begun and not self._content.after_call:
                self._content.flush()
            self._content.after_call = True
            self._events.append(call)

        with suppress(MalformedError):
            yield from reader.read(found, release=True)

    def _messages(self) -> Reading[None]:
        """Harmony's reply: messages, each with a header that names its channel and any recipient."""
        cursor = self._cursor
        if self._format.start != "start":
            yield from self._body(self._reasoning if self.in_reasoning else self._content)
        while True:
            yield from cursor.space()
            if (yield from cursor.at_end()):
                return
            if not (yield from cursor.peek(_START, _CHANNEL, "to=")):
                yield from self._body(self._content)
                continue
            mark = yield from cursor.until((_MESSAGE, _END, *_STOPS))
            header = cursor.since(0)
            recipients = [name for name in _RECIPIENT.findall(header) if name != "assistant"]
            if mark != _MESSAGE:
                if _PLAIN_HEADER.fullmatch(header):
                    cursor.release()
                yield from self._body(self._content)
                continue
            yield from cursor.take(mark)
            if not recipients:
                cursor.release()
                thinks = header.rpartition(_CHANNEL)[2].startswith("analysis")
                yield from self._body(self._reasoning if thinks else self._content)
                continue
            try:
                self._events.append((yield from self._addressed(recipients[0])))
            except MalformedError:
                yield from self._body(self._content)
            else:
                yield from cursor.space()
                yield from cursor.take(_END, *_STOPS)
                cursor.release()

    def _addressed(self, recipient: str) -> Reading[Call]:
        name = recipient.removeprefix("functions.")
        if self._calls is None:
            raise MalformedError
        name = self._calls.checked(name, known_only=name == recipient)
        return Call(name, (yield from self._calls.arguments(Syntax.JSON)))

    def _body(self, writer: "_Writer") -> Reading[None]:
        cursor = self._cursor
        self.in_reasoning = writer is self._reasoning
        writer.new_paragraph()
        while mark := (yield from cursor.until((_END, *_STOPS), writer.write)):
            yield from cursor.take(mark)
            if mark == _END or (yield from cursor.at_end()) or (yield from cursor.peek(_START)):
                cursor.release()
                break
        self.in_reasoning = False


class _Writer:
    """Makes events of text. It can hold back trailing whitespace until it is known not to belong to a mark."""

    def __init__(self, kind: type[Reasoning] | type[Content], events: list[Event]) -> None:
        self.holds_space = False
        self.begun = False
        self.after_call = False  # with nothing but whitespace since
        self._kind = kind
        self._events = events
        self._held: list[str] = []

    def write(self, text: str) -> None:
        words = text.rstrip() if self.holds_space else text
        if words:
            if self.after_call and not self.begun:
                self._held, words, text = [], words.lstrip(), text.lstrip()
            self._held.append(words)
            self.begun, self.after_call = True, False
            self.flush()
        if space := text[len(words) :]:
            self._held.append(space)

    def new_paragraph(self) -> None:
        """Keeps the next text, if any comes, apart from what has been written."""
        self._held = ["\n"] * self.begun

    def flush(self) -> None:
        if self._held:
            self._events.append(self._kind("".join(self._held)))
            self._held = []


def join(events: list[Event]) -> list[Event]:
    """The events, with each run of reasoning or of content as one."""
    joined: list[Event] = []
    for kind, run in groupby(events, type):
        if kind is Reasoning or kind is Content:
            joined.append(kind("".join(event.text for event in run if not isinstance(event, Call))))
        else:
            joined += run
    return joined


def parse(format: ReplyFormat, text: str, cut_off: bool = False) -> list[Event]:
    parser = ReplyParser(format)
    return join(parser.feed(text) + parser.finish(cut_off))
