"""What holds in every dialect, on seeded random calls and texts."""

import json
from random import Random

import pytest

from towline.coordinator.dialects.cursor import parts
from towline.coordinator.dialects.events import Call, Content
from towline.coordinator.dialects.literals import type_of
from towline.coordinator.dialects.records import Tags
from towline.coordinator.dialects.registry import DIALECTS, REASONING
from towline.coordinator.dialects.render import render_calls

from .parsing import cut, format_of, stream, summary

ROUNDS = 40
NAMES = ["f", "get_weather", "mcp__files-v2.read", "a:b/c"]
KEYS = ["a", "name", "arguments", "file path", "from", "città", 'say "<hi>" & go']
BITS = [
    " ",
    "  ",
    "\n",
    "\t",
    "\r\n",
    '"',
    "'",
    "\\",
    "\\n",
    *"{}[]()<>,:=",
    "é",
    "🌍",
    "\0",
    "word",
    "7",
    "null",
    "True",
]
NUMBERS = [0, -7, 2**70, 0.5, -1e-05, 1e21]

every_dialect = pytest.mark.parametrize("dialect", DIALECTS.values(), ids=DIALECTS)


def marks_of(dialect):
    return [part for mark in dialect.marks for part in parts(mark)] + ["<think>", "</think>", "<|end|>"]


def random_text(random, bits):
    return "".join(random.choices(bits, k=random.randint(0, 6)))


def random_value(random, bits, depth=0):
    kind = random.randrange(6 if depth < 2 else 4)
    if kind < 2:
        return random_text(random, bits)
    if kind < 4:
        return random.choice([*NUMBERS, True, False, None])
    items = [random_value(random, bits, depth + 1) for _ in range(random.randrange(3))]
    return items if kind == 4 else {random_text(random, BITS): item for item in items}


def random_calls(random, dialect):
    """Calls, and the tools that they fit."""
    bits = BITS + marks_of(dialect)
    if isinstance(dialect.arguments, Tags):  # with no escapes, a closing tag before the next tag cannot be a value's
        close = dialect.arguments.close.strip()
        bits = [close + "x" if bit == close else bit for bit in bits]
    calls, tools = [], {}
    for name in random.sample(NAMES, random.randint(1, 3)):
        arguments = {key: random_value(random, bits) for key in random.sample(KEYS, random.randrange(4))}
        tools[name] = {"properties": {key: {"type": type_of(value)} for key, value in arguments.items()}}
        calls.append(Call(name, json.dumps(arguments, ensure_ascii=False)))
    return calls, tools


@every_dialect
def test_rendered_calls_parse_back_in_any_pieces(dialect):
    random = Random(dialect.name)
    for _ in range(ROUNDS):
        calls, tools = random_calls(random, dialect)
        text = render_calls(dialect, calls)
        assert stream(format_of(dialect.name, "think", tools), cut(text, random)) == calls, text


@every_dialect
def test_a_call_that_is_cut_anywhere_is_whole_or_text(dialect):
    call = Call("f", '{"a": "x y", "b": 12}')
    text = render_calls(dialect, [call])
    format = format_of(dialect.name)
    first = len("<|channel|>commentary to=") if dialect.name == "harmony" else 0  # till then it is any message's header
    for end in range(first + 1, len(text)):
        events = stream(format, [text[:end]], cut_off=True)
        assert events == [Content(text[:end])] or events[0] == call, text[:end]


@every_dialect
def test_pieces_of_any_text_join_to_the_whole(dialect):
    random = Random(dialect.name)
    for _ in range(ROUNDS):
        marks = REASONING[dialect.reasoning or random.choice(list(REASONING))]
        calls, tools = random_calls(random, dialect)
        bits = [marks.open, marks.close, marks.answer_open, marks.answer_close, *marks_of(dialect), *BITS]
        pieces = [random_text(random, bits), *cut(render_calls(dialect, calls), random, 60), random_text(random, bits)]
        pieces[random.randrange(len(pieces))] = random.choice(bits)
        text, cut_off = "".join(pieces), random.random() < 0.3
        format = format_of(dialect.name, marks.name, tools, random.choice(["", marks.open, marks.close]))
        whole = stream(format, [text], cut_off)
        assert stream(format, cut(text, random), cut_off) == whole, text
        assert all(isinstance(json.loads(call.arguments), dict) for call in summary(whole)[2]), text


@every_dialect
def test_text_with_no_marks_is_unchanged(dialect):
    random = Random(dialect.name)
    for _ in range(ROUNDS):
        text = random_text(random, BITS) + "word" + random_text(random, BITS)
        assert stream(format_of(dialect.name, "think"), cut(text, random)) == [Content(text)]
