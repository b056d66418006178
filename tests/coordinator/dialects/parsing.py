"""Feeds a parser as the tests need."""

import re

from towline.coordinator.dialects.events import Call, Content, Reasoning
from towline.coordinator.dialects.parser import ReplyParser, join
from towline.coordinator.dialects.registry import DIALECTS, REASONING
from towline.coordinator.dialects.reply_format import make_format


def format_of(dialect=None, reasoning=None, tools=None, prompt="", prefill=""):
    tools = {"f": {}, "g": {}} if tools is None else tools
    return make_format(DIALECTS.get(dialect), REASONING.get(reasoning), tools, prompt, prefill)


def stream(format, pieces, cut_off=False, specials=()):
    parser = ReplyParser(format)
    events = [event for piece in pieces for event in parser.feed(piece, special=piece in specials)]
    return join(events + parser.finish(cut_off))


def cut(text, random, longest=12):
    at = 0
    while at < len(text):
        start, at = at, at + random.randint(1, longest)
        yield text[start:at]


def at_marks(text, marks):
    return re.split(f"({'|'.join(map(re.escape, marks))})", text)


def text_of(kind, events):
    return "".join(event.text for event in events if isinstance(event, kind))


def summary(events):
    return text_of(Reasoning, events), text_of(Content, events), [each for each in events if isinstance(each, Call)]
