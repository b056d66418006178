import pytest

from tests.support import templates
from tests.support.templates import JSON_CALL, chat_template, each_argument, each_call
from towline.coordinator.dialects.detect import detect
from towline.coordinator.dialects.events import Call
from towline.coordinator.dialects.parser import parse
from towline.coordinator.dialects.registry import DIALECTS
from towline.coordinator.dialects.render import describe_tools, render_calls
from towline.coordinator.protocol.chat_template import ChatTemplate

from .parsing import format_of


def detected(source, added_tokens=(), named=None):
    return detect(ChatTemplate(source, {}, 100_000).render, added_tokens, source, named)


def glm(gap):
    argument = f"<arg_key>{{{{ key }}}}</arg_key>{gap}<arg_value>{{{{ value }}}}</arg_value>{gap}"
    return each_call("<tool_call>{{ name }}" + gap + each_argument(argument) + "</tool_call>")


LLAMA = JSON_CALL.replace('"arguments"', '"parameters"')
NINE = "{% if id | length != 9 %}{{ raise_exception('An id has nine characters') }}{% endif %}"
KIMI = "<|tool_call_begin|>{{ id }}<|tool_call_argument_begin|>{{ arguments | tojson }}<|tool_call_end|>"
DEEPSEEK = each_call(
    "<｜tool▁calls▁begin｜><｜tool▁call▁begin｜>{{ name + '<｜tool▁sep｜>' + arguments }}<｜tool▁call▁end｜>"
    "<｜tool▁calls▁end｜>"
)
CALLS = [
    ("hermes", templates.HERMES_CALLS),
    ("llama3_json", each_call(LLAMA)),
    ("llama3_json", "<|python_start|><|python_end|>" + each_call(LLAMA)),
    ("pythonic", each_call("[{{ name }}(" + each_argument('{{ key }}="{{ value }}",') + ")]")),
    ("mistral", each_call(NINE + "[TOOL_CALLS]{{ name }}[CALL_ID]{{ id }}[ARGS]{{ arguments | tojson }}")),
    ("mistral_v3", each_call(NINE + f"[TOOL_CALLS] [{JSON_CALL}]")),
    ("glm45", glm("\n")),
    ("glm47", glm("")),
    ("kimi_k2", f"<|tool_calls_section_begin|>{each_call(KIMI)}<|tool_calls_section_end|>"),
]


@pytest.mark.parametrize(("name", "calls"), CALLS, ids=[name for name, _ in CALLS])
def test_the_dialect_is_the_one_that_reads_the_templates_call(name, calls):
    found = detected(chat_template(calls), ["<|tool_call|>"])
    assert (found.dialect.name, found.reason, found.reasoning) == (name, None, None)
    assert (found.lists_tools, found.renders_calls, found.arguments_as_text) == (True, True, False)


@pytest.mark.parametrize("dialect", [each for each in DIALECTS.values() if not each.reasoning], ids=lambda x: x.name)
def test_no_dialect_is_taken_for_another(dialect):
    def render(messages, variables):
        calls = [call["function"] for call in messages[-1].get("tool_calls", [])]
        as_text = [Call(call["name"], call["arguments"]) for call in calls if isinstance(call["arguments"], str)]
        return f"{variables['tools']}{render_calls(dialect, as_text)}"

    assert detect(render, [], "").dialect == dialect


def test_tagged_arguments_are_not_taken_for_json_between_the_same_marks():
    assert detected(templates.TAGGED).dialect.name == "qwen3_xml"


def test_channels_hold_the_calls():
    found = detected(
        "{{ tools }}{% for message in messages %}<|start|>{{ message.role }}{% for call in message.tool_calls %}"
        " to=functions.{{ call.function.name }}<|channel|>commentary<|message|>{{ call.function.arguments | tojson }}"
        "<|call|>{% else %}<|channel|>final<|message|>{{ message.content }}<|end|>{% endfor %}{% endfor %}"
        "{% if add_generation_prompt %}<|start|>assistant{% endif %}"
    )
    assert (found.dialect.name, found.reasoning.name) == ("harmony", "harmony")


def test_what_a_template_cannot_do_is_reported():
    found = detected(chat_template(DEEPSEEK, tools=""))
    assert found.dialect.name == "deepseek_v31"
    assert (found.lists_tools, found.renders_calls, found.arguments_as_text) == (False, True, True)
    found = detected(chat_template(DEEPSEEK, condition="message.content is none"))
    assert (found.dialect.name, found.renders_calls) == ("deepseek_v31", False)


def test_marks_decide_where_the_template_lists_tools_but_writes_no_call():
    found = detected(templates.LISTS_ONLY, ["<tool_call>", "</tool_call>"])
    assert (found.dialect.name, found.renders_calls) == ("granite", False)
    assert detected(chat_template(), ["<tool_call>", "</tool_call>"]).dialect.name == "hermes"
    assert detected(chat_template(), ["[TOOL_CALLS]", "[ARGS]"]).dialect.name == "mistral"


@pytest.mark.parametrize(
    ("source", "named", "reason"),
    [
        (templates.NO_TOOLS, None, "no place for tools"),
        (chat_template(), None, "does not show how the model calls one"),
        (chat_template(each_call(f"<act>{JSON_CALL}</act>")), None, "in a form that Towline cannot read"),
        (templates.HERMES, "hermez", "'hermez', which is none of hermes"),
    ],
    ids=["no tools", "no marks", "unknown marks", "unknown name"],
)
def test_no_dialect_comes_with_its_reason(source, named, reason):
    found = detected(source, named=named)
    assert found.dialect is None
    assert reason in found.reason


def test_a_named_dialect_is_taken():
    found = detected(templates.NO_TOOLS, named="hermes")
    assert (found.dialect.name, found.lists_tools, found.renders_calls) == ("hermes", False, False)
    assert detected(templates.HERMES, named="granite").dialect.name == "granite"


def test_reasoning_is_found_with_or_without_tools():
    found = detected(templates.OPENS_THINKING)
    assert (found.dialect.name, found.reasoning.name) == ("hermes", "think")
    assert detected(templates.NO_TOOLS, ["[THINK]", "[/THINK]"]).reasoning.name == "mistral"
    assert detected("Use <think></think> and <response></response>." + templates.NO_TOOLS).reasoning.name == "granite"
    assert detected("{# <response>result</response> #}" + templates.OPENS_THINKING).reasoning.name == "think"


def test_the_description_of_tools_shows_a_call_that_parses():
    text = describe_tools(DIALECTS["deepseek_v31"], [{"type": "function", "function": {"name": "größe"}}])
    assert '{"name": "größe"}' in text
    assert parse(format_of("deepseek_v31"), text)[-1] == Call("tool_name", '{"parameter_name": "value"}')
