"""Grammars of calls, with llguidance itself: what one allows, the parser reads as valid calls, and the reverse."""

import json
import random
import re
from concurrent.futures import Future
from functools import cache, cached_property

import numpy as np
import pytest
from jsonschema import Draft202012Validator, FormatChecker
from llguidance import LLMatcher, LLTokenizer
from tokenizers import AddedToken, Tokenizer, decoders, models, pre_tokenizers

from towline.coordinator.dialects.events import Call, Content, Reasoning
from towline.coordinator.dialects.grammar import vocabulary_of, with_start
from towline.coordinator.dialects.parser import parse
from towline.coordinator.dialects.registry import DIALECTS, REASONING
from towline.coordinator.dialects.render import render_calls
from towline.coordinator.dialects.reply_format import ReplyFormat, make_format
from towline.coordinator.protocol.json_schema import compiled
from towline.coordinator.protocol.schema_compiler import Signature, Wanted
from towline.pipeline.sampling.grammar import CompiledGrammar, Grammar
from towline.pipeline.sampling.sampler import unpack_mask

EOS = "<|eos|>"
MARK = re.compile(r'｜DSML｜|<\|"\|>|</?[\w|｜▁:]+>|\[/?[A-Z_]+\]')
SYNTAXES = ["hermes", "qwen3_xml", "deepseek_v32", "kimi_k3", "gemma4", "pythonic"]


def closed(**properties):
    return {"type": "object", "properties": properties, "required": [*properties], "additionalProperties": False}


TOOLS = {
    "get": closed(city={"type": "string", "maxLength": 12}, days={"type": "integer", "minimum": 1, "maximum": 7}),
    "get_time": closed(),
}
GET, TIME = Call("get", '{"city": " Oslo", "days": 3}'), Call("get_time", "{}")
ANSWER = closed(n={"type": "boolean"})
RICH = {
    "type": "object",
    "properties": {
        "a_unit": {"$ref": "#/$defs/unit"},
        "b_code": {"type": "string", "pattern": "^[A-Z]{2}\\d$|^x/"},
        "c_day": {"anyOf": [{"type": "string", "format": "date"}, {"type": "null"}]},
        "d_either": {"anyOf": [{"type": "string"}, {"type": "array", "items": {"type": "boolean"}, "maxItems": 2}]},
        "e_big": {"type": "integer", "minimum": 2**60 + 1, "maximum": 2**60 + 3},
        "f_tree": {"$ref": "#/$defs/tree"},
        "g_any": {},
        "h_text": {"type": "string"},
    },
    "required": ["a_unit", "b_code", "c_day", "d_either", "e_big", "f_tree"],
    "additionalProperties": False,
    "$defs": {
        "unit": {"enum": ["°C", "a b", None, 7]},
        "tree": closed(below={"type": "array", "items": {"$ref": "#/$defs/tree"}, "maxItems": 1}),
    },
}
RICH_CALL = {
    "a_unit": "°C",
    "b_code": "AB1",
    "c_day": "2024-02-29",
    "d_either": [True],
    "e_big": 2**60 + 2,
    "f_tree": {"below": [{"below": []}]},
    "g_any": {"k": [1.5, "x", None]},
    "h_text": '  def f():\n\treturn "<b>"\n',
}


@cache
def tokenizers(marks):
    """Bytes, and the marks as special tokens."""
    alphabet = sorted(pre_tokenizers.ByteLevel.alphabet())
    tokenizer = Tokenizer(models.BPE({character: id for id, character in enumerate(alphabet)}, []))
    tokenizer.pre_tokenizer, tokenizer.decoder = pre_tokenizers.ByteLevel(False), decoders.ByteLevel()
    tokenizer.add_special_tokens([EOS, *marks])
    tokenizer.add_tokens([AddedToken("<table>", special=False)])
    return tokenizer, LLTokenizer(tokenizer.to_str(), eos_token=tokenizer.token_to_id(EOS))


class Constrained:
    def __init__(self, name, tools=TOOLS, special=True, reasoning="think", start="start", strict=True, **wanted):
        self.dialect = dialect = DIALECTS.get(name)
        self.marks = marks = REASONING[(dialect and dialect.reasoning) or reasoning]
        self.fixed = fixed = [
            *(dialect.marks if dialect else ()),
            *(mark for mark in vars(marks).values() if type(mark) is str),
        ]
        self.tokenizer, self.lexer = tokenizers(tuple(sorted({*MARK.findall("\0".join(fixed))})) if special else ())
        added = self.tokenizer.get_added_tokens_decoder()
        special_ids = [id for id, token in added.items() if token.special]
        vocabulary = vocabulary_of({id: token.content for id, token in added.items()}, special_ids, dialect, marks)
        self.tools = tools if dialect else {}
        signatures = [Signature(tool, [*each["properties"]], each, strict) for tool, each in self.tools.items()]
        self.answer = compiled(
            Wanted(reasoning=marks.name, dialect=name, tools=signatures, vocabulary=vocabulary, **wanted)
        )
        own = make_format(dialect, marks, self.tools)
        self.format = ReplyFormat(dialect=own.dialect, reasoning=own.reasoning, tools=own.tools, start=start)

    @cached_property
    def matcher(self):
        assert not self.answer.refusal
        return LLMatcher(self.lexer, with_start(self.answer.grammar, self.format), log_level=0)

    def grammar(self):
        """As the last stage has it."""
        future = Future()
        future.set_result(CompiledGrammar(self.matcher, self.lexer))
        return Grammar(future, [], self.lexer.vocab_size)

    def allows(self, text):
        matcher = self.matcher.deep_copy()
        return matcher.consume_tokens(self.tokenizer.encode(text).ids) and matcher.is_accepting()

    def replies(self, count):
        """Random walks, in which what ends something is likelier, and a whole mark is written where one fits."""
        pieces = [self.tokenizer.decode([id], skip_special_tokens=False) for id in range(self.lexer.vocab_size)]
        weights = np.array([40.0 if len(p) > 1 or p in '"]})' else 1.0 if p.isascii() else 0.01 for p in pieces])
        marks = [self.tokenizer.encode(mark).ids for mark in self.fixed]
        eos, chance = pieces.index(EOS), random.Random(0)

        def next_ids(grammar):
            mark = chance.choice(marks)
            if grammar._matcher.validate_tokens(mark) == len(mark) > 0:
                return mark
            allowed = (weights * unpack_mask(grammar.token_mask(), len(weights)).numpy()).cumsum()
            return [int(np.searchsorted(allowed, chance.random() * allowed[-1], "right"))]

        for _ in range(count):
            grammar, ids, ended = self.grammar(), [], False
            while not ended and (more := next_ids(grammar)) != [eos]:
                ids += more
                ended = [grammar.advance(id) for id in more][-1]
            yield parse(self.format, self.tokenizer.decode(ids, skip_special_tokens=False))

    def calls(self, *calls):
        return render_calls(self.dialect, calls)

    def thought(self, text="Hm.", opened=False):
        return ("" if opened else self.marks.open) + text + self.marks.close

    def check(self, call):
        Draft202012Validator(self.tools[call.name], format_checker=FormatChecker()).validate(json.loads(call.arguments))


@pytest.mark.parametrize("name", DIALECTS)
def test_a_forced_reply_is_reasoning_and_then_valid_calls(name):
    forced = Constrained(name, must_call=True)
    for events in forced.replies(4):
        calls = [event for event in events if isinstance(event, Call)]
        assert calls, events
        assert not any(isinstance(event, Content) and event.text.strip() for event in events)
        for call in calls:
            forced.check(call)


@pytest.mark.parametrize("special", [True, False], ids=["tokens", "text"])
@pytest.mark.parametrize("name", DIALECTS)
def test_a_model_may_write_its_calls_as_it_was_trained_to(name, special):
    free = Constrained(name, special=special)
    lead = free.marks.answer_open if free.marks.channels else ""
    assert free.allows(free.thought() + free.calls(GET))
    assert free.allows(free.calls(TIME, GET)) == free.dialect.parallel
    assert free.allows(f"{free.thought('<table>')}{lead}A <table> of 1 < 2.")
    if not (free.dialect.bare or lead):
        assert free.allows(f"Let me see.{free.dialect.lead}{free.calls(GET)}")
    for wrong in (Call("get", '{"city": "Oslo", "days": 9}'), Call("get", '{"days": 3}'), Call("put", "{}")):
        assert not free.allows(free.calls(wrong))
    assert not free.allows(free.thought() + free.calls(Call("put", "{}")))


@pytest.mark.parametrize("name", ["hermes", "granite", "llama3_json", "pythonic", "glm45"])
def test_without_parallel_calls_the_reply_ends_with_its_first(name):
    single = Constrained(name, parallel=False)
    assert single.allows(single.calls(GET))
    assert single.allows("Hi")
    assert not single.allows(single.calls(GET, TIME))


def test_a_call_cannot_escape_its_schema_by_spelling_its_mark():
    free = Constrained("hermes")
    grammar = free.grammar()
    for character in "See <tool_call":
        grammar.advance(free.tokenizer.encode(character).ids[0])
    assert not unpack_mask(grammar.token_mask(), free.tokenizer.get_vocab_size())[free.tokenizer.token_to_id(">")]


@pytest.mark.parametrize("name", SYNTAXES)
def test_every_syntax_holds_arguments_to_a_rich_schema(name):
    forced = Constrained(name, {"f": RICH}, start="content", must_call=True, parallel=False)
    assert forced.allows(forced.calls(Call("f", json.dumps(RICH_CALL, ensure_ascii=False))))
    assert not forced.allows(forced.calls(Call("f", json.dumps(RICH_CALL | {"e_big": 2**60}, ensure_ascii=False))))
    for events in forced.replies(4):
        forced.check(events[-1])


def test_tagged_arguments_come_in_any_order_and_once():
    forced = Constrained("glm47", must_call=True)
    assert forced.allows(forced.calls(Call("get", '{"days": 3, "city": "Oslo"}')))
    assert not forced.allows(
        forced.calls(GET).replace("</tool", "<arg_key>days</arg_key><arg_value>3</arg_value></tool")
    )


@pytest.mark.parametrize("name", SYNTAXES)
def test_a_schema_that_cannot_be_enforced_is_refused_only_if_strict(name):
    tools = {"f": closed(tags={"type": "array", "uniqueItems": True})}
    answer = Constrained(name, tools).answer
    assert answer.part == "f"
    assert "`uniqueItems` at `#/properties/tags`" in answer.refusal
    loose = Constrained(name, tools, strict=False, must_call=True)
    assert loose.allows(loose.calls(Call("f", '{"tags": [1, "a"]}')))


@pytest.mark.parametrize("special", [True, False], ids=["tokens", "text"])
@pytest.mark.parametrize("reasoning", REASONING)
def test_json_comes_after_the_thinking(reasoning, special):
    for start in ("start", "reasoning"):
        held = Constrained(None, special=special, reasoning=reasoning, start=start, answer=ANSWER)
        thought = held.thought("Not {this}.", opened=start == "reasoning")
        text = f'{thought}{held.marks.answer_open}{{"n": true}}'
        assert held.allows(text)
        assert parse(held.format, text) == [Reasoning("Not {this}."), Content('{"n": true}')]
        assert not held.allows(f"{thought}{held.marks.answer_open}Yes")
        assert held.allows('{"n": true}') == (start == "start" and not held.marks.channels)
        assert not held.allows(' {"n": true}') and not held.allows(f'{thought}\n {{"n": true}}')


@pytest.mark.parametrize("name", ["hermes", "llama3_json", "pythonic", "harmony"])
def test_with_tools_and_a_schema_the_reply_is_calls_or_json(name):
    either = Constrained(name, answer=ANSWER)
    assert either.allows(either.thought() + either.calls(GET))
    assert either.allows(f'{either.thought()}{either.marks.answer_open}{{"n": true}}')
    assert not either.allows(f"{either.thought()}{either.marks.answer_open}Yes")


def test_a_name_or_a_constant_that_spells_a_mark_is_written_as_text():
    forced = Constrained(
        "qwen3_xml", {"f<think>": closed(a={"const": "</tool_call>"})}, start="content", must_call=True
    )
    assert next(forced.replies(1))[0] == Call("f<think>", '{"a": "</tool_call>"}')
