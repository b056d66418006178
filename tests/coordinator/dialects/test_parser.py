import json
import time

import pytest
from msgspec import msgpack

from towline.coordinator.dialects.events import Call, Content, Reasoning
from towline.coordinator.dialects.parser import ReplyParser, parse
from towline.coordinator.dialects.reply_format import ReplyFormat

from .parsing import format_of, stream

F = Call("f", '{"a": 1}')
OBJECT = '{"name": "f", "arguments": {"a": 1}}'
HERMES = f"<tool_call>\n{OBJECT}\n</tool_call>"


def tagged(name="f", **values):
    arguments = "".join(f"<parameter={key}>\n{value}\n</parameter>\n" for key, value in values.items())
    return f"<tool_call>\n<function={name}>\n{arguments}</function>\n</tool_call>"


def test_text_flows_at_once_and_each_call_comes_as_it_closes():
    parser = ReplyParser(format_of("hermes", "think"))
    assert parser.feed("<think>\nHm") == [Reasoning("Hm")]
    assert parser.in_reasoning
    assert parser.feed("\n</think>\n\nOn it.\n<tool") == [Content("On it.")]
    assert not parser.in_reasoning
    assert parser.feed(f"_call>\n{OBJECT}\n") == []
    assert parser.feed("</tool_call>") == [F]
    assert parser.feed("\n" + HERMES) == [F]
    assert parser.finish() == []


@pytest.mark.parametrize(
    ("dialect", "text", "events"),
    [
        ("granite", '<tool_call>[{"arguments": {"a": 1}, "name": "f"}]', [F]),
        ("granite", f"<|tool_call|> [{OBJECT}, {OBJECT},]", [F, F]),
        ("granite", f"<|tool_call|>[{OBJECT}", [F]),
        ("granite", f"[{OBJECT}, {OBJECT}]<tool_call>[{OBJECT}]", [F, F, F]),
        ("granite", f'<|tool_call|>[{OBJECT}, {{"name": oops}}]', [F, Content(', {"name": oops}]')]),
        ("hermes", f"<tool_call>{OBJECT}\n<tool_call>{OBJECT}", [F, F]),
        ("hermes", f"<tool_call>{{oops}}</tool_call>{HERMES}", [Content("<tool_call>{oops}</tool_call>"), F]),
        ("hermes", '<tool_call>{"name": "f", "arguments": "{\\"a\\": 1}"}</tool_call>', [F]),
        ("hermes", '<tool_call>{"name": "other"}</tool_call>', [Call("other", "{}")]),
        ("mistral", '[TOOL_CALLS]f[ARGS]{"a":"x\n\ty"}', [Call("f", '{"a":"x\\n\\ty"}')]),
        ("llama3_json", f"{OBJECT}; {OBJECT}\n{OBJECT}", [F, F, F]),
        ("llama3_json", "[f(a=1)]", [F]),
        ("llama3_json", f"<|python_start|>On it.<|python_end|>{OBJECT}", [Content("On it."), F]),
        ("pythonic", "[f(a=(.5, 1., +2), b='''it's''',)]", [Call("f", '{"a": [0.5, 1.0, 2], "b": "it\'s"}')]),
        ("pythonic", r"[f(a='\x41\101\N{BULLET}\d\ud800')]", [Call("f", r'{"a": "AA•\\d\ud800"}')]),
    ],
)
def test_what_models_write_besides_their_templates_form(dialect, text, events):
    assert stream(format_of(dialect), text) == events


@pytest.mark.parametrize(
    ("dialect", "text"),
    [
        ("hermes", "Write <tool_call> and then JSON."),
        ("hermes", '<tool_call>{"name": "f", "arguments": [1]}</tool_call>'),
        ("hermes", '<tool_call>{"name": "f", "args": {"a": 1}}</tool_call>'),
        ("hermes", '<tool_call>{"name": 7, "arguments": {}}</tool_call>'),
        ("hermes", '<tool_call>{"name": "f", "arguments": {"a": NaN}}</tool_call>'),
        ("mistral", '[TOOL_CALLS]f[ARGS]{"a": ' + "[" * 200 + "]" * 200 + "}"),
        ("granite", "<|tool_call|>[]"),
        ("granite", '[{"name": "Ada", "arguments": {}}]'),
        ("granite", f"[{OBJECT}, 1] and [{OBJECT}]"),
        ("llama3_json", '{"name": "Ada", "parameters": {}}'),
        ("llama3_json", f"Write {OBJECT} to call it."),
        ("pythonic", "[print(a=1)]"),
        ("pythonic", "[f(a=b)]"),
        ("pythonic", "[f(a=" + "[" * 2000),
        ("pythonic", r"[f(a='\U99999999')]"),
        ("qwen3_xml", tagged(a=1, b=2).replace("=b", "=a")),
        ("qwen3_xml", tagged(a=1).replace("</function>", "junk</function>")),
        ("qwen3_xml", tagged(a=1).replace("</parameter>\n", "") + tagged("g", b=2)),
        ("glm47", "<tool_call>f<arg_key>a</arg_key><arg_value>1</tool_call><tool_call>g</tool_call>"),
    ],
    ids=lambda value: value[:40],
)
def test_what_is_no_call_is_text(dialect, text):
    assert stream(format_of(dialect), text) == [Content(text)]


@pytest.mark.parametrize("answer", ["<response>1</response> is XML.", "It is <response>1</response>"])
def test_only_the_mark_that_ends_an_answer_is_dropped(answer):
    events = stream(format_of(reasoning="granite"), f"<think>Hm</think><response>{answer}</response>")
    assert events == [Reasoning("Hm"), Content(answer)]


@pytest.mark.parametrize("value", [tagged("g", a=1, b=2) + " is a call", "<parameter=b>\nopens one", " \n\n x \n"])
def test_a_tagged_value_may_hold_tags(value):
    events = stream(format_of("qwen3_xml"), tagged(a=value, c=3) + tagged(a=1))
    assert events == [Call("f", json.dumps({"a": value, "c": 3})), F]


@pytest.mark.parametrize(
    ("schema", "written", "value"),
    [
        ({"type": "string"}, "007", '"007"'),
        ({"type": "string"}, "true", '"true"'),
        ({"enum": ["1", "2"]}, "1", '"1"'),
        ({"$ref": "#/$defs/code"}, "12", '"12"'),
        ({"$ref": "#/properties/a"}, "12", "12"),
        ({"anyOf": [{"$ref": "#/$defs/code"}, {"type": "null"}]}, "12", '"12"'),
        ({"type": ["string", "null"]}, "None", "null"),
        ({"type": ["string", "integer"]}, "+47", '"+47"'),
        ({"type": ["string", "number"]}, "47", "47"),
        ({"type": "boolean"}, "True", "true"),
        ({"type": "object"}, "{'b': [None]}", '{"b": [null]}'),
        ({"type": "integer"}, "many", '"many"'),
        ({"type": [{}], "enum": 3, "anyOf": [None]}, "[1]", "[1]"),
    ],
)
def test_a_tagged_value_has_its_schemas_type(schema, written, value):
    format = format_of("qwen3_xml", tools={"f": {"properties": {"a": schema}, "$defs": {"code": {"type": "string"}}}})
    stored = msgpack.decode(msgpack.encode(format), type=ReplyFormat)
    assert parse(stored, tagged(a=written)) == [Call("f", f'{{"a": {value}}}')]


@pytest.mark.parametrize("number", ["0.10000000000000000000001", "1e999", "9" * 5000], ids=len)
def test_numbers_keep_every_digit(number):
    texts = {
        "hermes": HERMES.replace("1", number),
        "qwen3_xml": tagged(a=number),
        "pythonic": f"[f(a={number})]",
        "gemma4": f"<|tool_call>call:f{{a:{number}}}<tool_call|>",
    }
    for dialect, text in texts.items():
        assert parse(format_of(dialect), text) == [Call("f", f'{{"a": {number}}}')]


@pytest.mark.parametrize(
    ("marks", "prompt", "prefill", "text", "events"),
    [
        ("think", "", "", "<think>a</think>\n\n  b\n", [Reasoning("a"), Content("  b\n")]),
        ("think", "", "", " a <think>b</think>", [Content(" a <think>b</think>")]),
        ("think", "<think>\n", "", "a\n</think>b</think>", [Reasoning("a"), Content("b</think>")]),
        ("think", "<think>", "", "<think>a </thi", [Reasoning("a </thi")]),
        ("think", "user: <think> assistant:", "", "a", [Content("a")]),
        ("think", "<think>\nSo", "So", " a</think>b", [Reasoning(" a"), Content("b")]),
        ("think", "<think>So", "<think>So ", " a</think>b", [Reasoning(" a"), Content("b")]),
        ("think", "<think></think>Use", "Use", " <think>", [Content(" <think>")]),
        ("think", "Use <think>", "Use <think>", " tags", [Content(" tags")]),
        ("granite", "", "", "<think>a</think><response>b</response>", [Reasoning("a"), Content("b")]),
        ("granite", "", "", "a</response>", [Content("a</response>")]),
        ("granite32", "", "", "Here is my thought process: a\nHere is my response: b", [Reasoning("a"), Content("b")]),
        ("harmony", "<|channel|>final<|message|>So", "So", " a<|return|>", [Content(" a")]),
        (None, "<think>", "", "a</think>", [Content("a</think>")]),
    ],
)
def test_reasoning_follows_from_where_the_prompt_ends(marks, prompt, prefill, text, events):
    assert stream(format_of(None, marks, prompt=prompt, prefill=prefill), text) == events


def test_a_call_in_the_reasoning_counts_only_if_the_model_stops_there():
    format = format_of("hermes", "think", prompt="<think>")
    assert parse(format, f"So\n{HERMES}\n") == [Reasoning("So"), F]
    assert parse(format, f"So {HERMES}", cut_off=True) == [Reasoning(f"So {HERMES}")]
    assert parse(format, f"So {HERMES}</think>No.") == [Reasoning(f"So {HERMES}"), Content("No.")]
    assert parse(format, f'<tool_call>{{"na</think>{HERMES}') == [Reasoning('<tool_call>{"na'), F]


def test_with_no_tools_calls_are_text_and_reasoning_is_still_apart():
    assert parse(format_of("hermes", "think", {}), f"<think>a</think>{HERMES}") == [Reasoning("a"), Content(HERMES)]
    call = "<|start|>assistant<|channel|>commentary to=functions.f<|message|>{}"
    text = f"<|channel|>analysis<|message|>a<|end|>{call}<|call|>"
    assert parse(format_of("harmony", "harmony", {}), text) == [Reasoning("a"), Content(call)]


def test_a_special_token_that_is_no_mark_counts_only_inside_an_argument():
    def events(*pieces, tools=None):
        format = format_of("mistral", "mistral", tools)
        return stream(format, pieces, specials=("[THINK]", "[/THINK]", "[TOOL_CALLS]", "[ARGS]", "</s>"))

    call = ("[TOOL_CALLS]", "f", "[ARGS]", '{"a": "', "</s>")
    assert events("[THINK]", "a", "[/THINK]", "b", "</s>", "c", "</s>") == [Reasoning("a"), Content("bc")]
    assert events(*call, '"}', "</s>") == [Call("f", '{"a": "</s>"}')]
    assert events(*call) == [Content('[TOOL_CALLS]f[ARGS]{"a": "')]
    assert events(*call, tools={}) == [Content('f{"a": "')]


@pytest.mark.parametrize(
    ("dialect", "head", "unit"),
    [
        ("hermes", "", "<tool_call>{"),
        ("hermes", "<think>", '<tool_call>{"a'),
        ("hermes", '<tool_call>{"a": "', "some words "),
        ("hermes", "a", " \n"),
        ("qwen3_xml", "", "<function=f><parameter=a><parameter=b></parameter></function></tool_call>"),
        ("pythonic", "[", "f(a=1), "),
        ("harmony", "", "<|channel|>to="),
    ],
)
def test_time_is_linear_in_the_reply(dialect, head, unit):
    def seconds(count):
        started = time.process_time()
        stream(format_of(dialect, "think"), [head, *[unit] * count])
        return time.process_time() - started

    # Sixteen times the text would take 256 times as long if the time were quadratic.
    assert any(seconds(1600) < 50 * seconds(100) for _ in range(3))
