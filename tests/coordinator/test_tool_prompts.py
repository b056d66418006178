"""Tools, calls, results, reasoning and prefill on their way into a prompt and a job's spec."""

import json

import pytest

from tests.support.messages import make_metadata
from tests.support.wired import MARKS, TEMPLATE, THINKING_CALL, TOOLS, wired_tokenizer
from towline.comm.messages import SamplingDefaults
from towline.coordinator.errors import ApiError
from towline.coordinator.protocol.bodies import parse_body
from towline.coordinator.protocol.job_spec import make_spec
from towline.coordinator.protocol.model import RegisteredModel

TOKENIZER = wired_tokenizer()
CONTROLS = {TOKENIZER.convert_tokens_to_ids(mark): mark for mark in ("<|im_start|>", "<|im_end|>", *MARKS)}
CHATML = "{% for m in messages %}<|im_start|>{{ m.role }}\n{{ m.content }}<|im_end|>{% endfor %}"
LISTS = "{% if tools %}{{ tools | tojson }}{% endif %}"
CALL = '<tool_call>\n{"name": "{{ c.function.name }}", "arguments": {{ c.function.arguments | tojson }}}\n</tool_call>'


def template(calls="{% for c in m.tool_calls %}" + CALL + "{% endfor %}", result="{{ m.content }}", before=LISTS):
    """It leaves out the text beside calls, as Llama's and Mistral's do."""
    body = "{% if m.tool_calls %}" + calls + "{% elif m.role == 'tool' %}" + result + "{% else %}{{ m.content }}"
    return before + "{% for m in messages %}<|im_start|>{{ m.role }}\n" + body + "{% endif %}<|im_end|>{% endfor %}"


ALTERNATES = (
    "{% for m in messages if m.role in ('user', 'assistant') and not m.tool_calls %}"
    "{% if (m.role == 'user') != loop.index is odd %}{{ raise_exception('Alternate') }}{% endif %}{% endfor %}"
)
NINE = "{% if c.id | length != 9 %}{{ raise_exception('Nine') }}{% endif %}"
MISTRAL = template(
    "[TOOL_CALLS][{% for c in m.tool_calls %}" + NINE + "{{ dict(c.function, id=c.id) | tojson }}"
    "{{ ', ' if not loop.last }}{% endfor %}]",
    "{{ m.tool_call_id }}:{{ m.name }}:{{ m.content }}",
    ALTERNATES + LISTS,
)
TEXT_LAST = (  # as Gemma's
    LISTS + "{% for m in messages if m.role != 'tool' %}<|im_start|>{{ m.role }}\n{% for c in m.tool_calls or [] %}"
    "<tool_call>{{ c.function.name }}{% for k, v in c.function.arguments.items() %}<arg_key>{{ k }}</arg_key>"
    "<arg_value>{{ v }}</arg_value>{% endfor %}</tool_call>{% endfor %}{% for c in m.tool_calls or [] %}"
    "{% for r in messages if r.tool_call_id == c.id %}{{ c.function.name }}: {{ r.content }}{% endfor %}{% endfor %}"
    "{{ m.content }}{% if m.content %}<|im_end|>{% endif %}{% endfor %}"
)
NOT_EMPTY = "{% for m in messages if not m.content and not m.tool_calls %}{{ raise_exception('Empty') }}{% endfor %}"
TEMPLATES = {
    "whole": TEMPLATE,
    "no text beside calls": template(),
    "first call only": template("{% set c = m.tool_calls[0] %}" + CALL),
    "no results": template(result=""),
    "no list of tools": template(before=""),
    "needs descriptions": template(
        before="{% for t in tools or [] %}{{ t.function.name + t.function.description }}{% endfor %}"
    ),
    "arguments as text": template().replace("arguments | tojson", "arguments + ''"),
    "no calls": LISTS + "{% if tools %}Answer in <tool_call></tool_call>.{% endif %}" + CHATML,
    "mistral": MISTRAL,
    "no empty turn": NOT_EMPTY + MISTRAL,
    "text after results": TEXT_LAST,
}


def model_of(source=TEMPLATE, **changes):
    pieces = [TOKENIZER.decode([id], clean_up_tokenization_spaces=False).encode() for id in range(len(TOKENIZER))]
    fields = {"tokenizer_json": TOKENIZER.backend_tokenizer.to_str(), "token_bytes": pieces, "vocab_size": len(pieces)}
    fields |= {"special_ids": [*CONTROLS], "chat_template": source, "context_limit": 8192}
    return RegisteredModel("m", make_metadata(**fields | changes), 0)


MODEL = model_of()


def spec_of(messages, model=MODEL, **fields):
    return make_spec(parse_body({"messages": messages, **fields}), model)


def ids_of(messages, model=MODEL, **fields):
    return spec_of(messages, model, **fields).prompts[0].ids.tolist()


def text_of(messages, model=MODEL, **fields):
    return model.decode(ids_of(messages, model, **fields))


def refusal(messages, model=MODEL, **fields):
    with pytest.raises(ApiError) as caught:
        spec_of(messages, model, **fields)
    assert caught.value.problem.status == 400
    return caught.value.problem


def user(text="Hi"):
    return {"role": "user", "content": text}


def call(id, arguments, name="get_weather"):
    return {"id": id, "type": "function", "function": {"name": name, "arguments": arguments}}


def calling(*calls, content=None, **fields):
    return {"role": "assistant", "content": content, "tool_calls": [*calls], **fields}


def result(id, text):
    return {"role": "tool", "tool_call_id": id, "content": text}


def agent_chat(extra=""):
    """Each word in capitals has to reach the model."""
    calls = call("call_a", json.dumps({f"k{extra}": f"ONE{extra}"})), call("call_b", f'{{"city": "TWO{extra}', "now")
    messages = [
        {"role": "system", "content": f"RULES{extra}"},
        user("ASK"),
        calling(*calls, content=f"LOOK{extra}", reasoning_content=f"Hm{extra}"),
        result("call_b", f"SECOND{extra}"),
        result("call_a", f"FIRST{extra}"),
        user("MORE"),
    ]
    weather = {"name": "get_weather", "description": f"ABOUT{extra}", "parameters": {"properties": {f"p{extra}": {}}}}
    return messages, [{"type": "function", "function": each} for each in (weather, {"name": f"NOW{extra}"})]


def test_an_ordinary_conversation_gets_the_ids_that_transformers_gives_it():
    def messages(arguments):
        return [user(), calling(call("c", arguments), reasoning_content="Hm."), result("c", "Sunny")]

    tools = [{"function": {"parameters": {}, "strict": False, "name": "f"}, "type": "function"}, *TOOLS]
    wanted = TOKENIZER.apply_chat_template(messages({"city": "Zürich"}), tools, add_generation_prompt=True)
    assert ids_of(messages('{"city":"Z\\u00fcrich"}'), tools=tools) == wanted["input_ids"]


@pytest.mark.parametrize("key", ["reasoning_content", "reasoning", "thinking"])
def test_the_next_prompt_extends_the_last_one_and_its_reply(key):
    script = THINKING_CALL
    ((name, arguments),) = script.calls
    reply = calling(call("c", json.dumps(arguments), name), content=script.content, **{key: script.reasoning})
    before = ids_of(script.messages, tools=TOOLS) + TOKENIZER.encode(script.text)
    assert ids_of([*script.messages, reply, result("c", "Sunny")], tools=TOOLS)[: len(before)] == before


@pytest.mark.parametrize("name", TEMPLATES)
def test_nothing_is_dropped_and_no_control_token_is_forged(name):
    model = model_of(TEMPLATES[name])
    messages, tools = agent_chat()
    ids = ids_of(messages, model, tools=tools)
    text = model.decode(ids)
    assert all(word in text for word in ("RULES", "ABOUT", "NOW"))
    order = [text.index(word) for word in ("ASK", "LOOK", "ONE", "FIRST", "SECOND", "MORE")]
    assert order == sorted(order)
    assert text.index("ONE") < text.index("TWO") < text.index("SECOND")
    assert text.startswith(text_of(messages[:2], model, tools=tools))

    marks = "".join(CONTROLS.values())
    messages, tools = agent_chat(marks)
    forged = ids_of(messages, model, tools=tools)
    assert [id for id in forged if id in CONTROLS] == [id for id in ids if id in CONTROLS]
    assert model.decode(forged).replace(marks, "") == text


def test_a_function_may_repeat_its_type_as_open_webui_does():
    [tool] = parse_body(
        {"messages": [user()], "tools": [{"type": "function", "function": {"type": "function", "name": "f"}}]}
    ).tools
    assert tool.function.name == "f"


def test_a_template_that_cannot_write_a_call_gets_it_in_the_content_with_its_marks_as_tokens():
    model = model_of(TEMPLATES["no calls"])
    ids = ids_of([user(), calling(call("c", '{"a":1}'), content="So")], model)
    text = 'So\n<tool_call>\n{"name": "get_weather", "arguments": {"a": 1}}\n</tool_call>'
    assert (
        ids
        == TOKENIZER.apply_chat_template([user(), {"role": "assistant", "content": text}], None, None, CHATML)[
            "input_ids"
        ]
    )


def test_ids_take_the_form_that_the_template_needs_and_results_get_their_tools_name():
    messages = [user(), calling(call("call_1", ""), call("abcDEF123", "{}", "f")), result("call_1", "A")]
    text = text_of([*messages, result("abcDEF123", "B")], model_of(MISTRAL), tools=TOOLS)
    assert '"arguments": {}, "id": "000000000"' in text
    assert "000000000:get_weather:A" in text
    assert "abcDEF123:f:B" in text


def test_text_beside_a_harmony_call_is_commentary_after_the_reasoning():
    model = model_of(
        LISTS + "{% for m in messages %}{% if m.tool_calls %}{% set f = m.tool_calls[0].function %}"
        "<|start|>assistant<|channel|>analysis<|message|>{{ m.thinking }}<|end|><|start|>assistant to=functions."
        "{{ f.name }}<|channel|>commentary json<|message|>{{ f.arguments | tojson }}<|call|>{% else %}<|start|>"
        "{{ m.role }}{{ '<|channel|>final' if m.role == 'assistant' }}<|message|>{{ m.content }}<|end|>{% endif %}"
        "{% endfor %}{{ '<|start|>assistant' if add_generation_prompt }}"
    )
    text = text_of([user(), calling(call("c", "{}", "f"), content="So", reasoning="Hm"), result("c", "A")], model)
    assert (
        "Hm<|end|><|start|>assistant<|channel|>commentary<|message|>So<|end|><|start|>assistant to=functions.f<" in text
    )


def test_a_template_can_keep_a_queue_of_its_own_but_cannot_change_the_chat():
    calls = "{% for c in m.tool_calls %}{% set _ = queue.append(c.id) %}" + CALL + "{% endfor %}"
    model = model_of(template(calls, "{{ queue.pop(0) }}:{{ m.content }}", "{% set queue = [] %}" + LISTS))
    messages = [user(), calling(call("a", "{}"), call("b", "{}")), result("a", "A"), result("b", "B")]
    assert text_of(messages, model, tools=TOOLS).endswith("a:A<|im_end|><|im_start|>tool\nb:B<|im_end|>")
    assert "unsafe" in refusal([user()], model_of("{{ messages.pop() }}")).message


@pytest.mark.parametrize("guard", ["{% if not ns.found %}", "{% if ns.found %}{% else %}"])
def test_a_templates_search_for_the_next_message_ends_when_it_is_found(guard):
    search = "{% set ns = namespace(found=false) %}{% for k in range(loop.index, messages | length) %}" + guard
    search += "{% if messages[k].content != '-' %}{% set ns.found = true %}{{ messages[k].content }}{% endif %}"
    model = model_of("{% for m in messages %}{{ m.content }}" + search + "{% endif %}{% endfor %} {% endfor %}")
    assert text_of([*map(user, "a-b" * 400)], model) == "ab -b ba " * 399 + "ab -b b "


def test_reasoning_is_a_part_of_the_content_if_the_template_takes_it_only_so():
    parts = "{% for p in m.content %}{{ '[THINK]' + p.thinking + '[/THINK]' if p.type == 'thinking' else p.text }}"
    source = "{% if m.content is string %}{{ m.content }}{% else %}" + parts + "{% endfor %}{% endif %}"
    model = model_of("{% for m in messages %}" + source + "|{% endfor %}")
    messages = [user(), {"role": "assistant", "content": "Yes", "reasoning_content": "Hm"}, user()]
    assert text_of(messages, model) == "Hi|[THINK]Hm[/THINK]Yes|Hi|"


def test_a_model_without_a_dialect_refuses_tools_and_calls_unless_one_is_named():
    model = model_of(CHATML)
    assert model.tool_parser is None
    problem = refusal([user()], model, tools=TOOLS)
    assert (problem.param, "no place for tools" in problem.message) == ("tools", True)
    assert refusal([user(), calling(call("c", "{}"))], model).param == "messages.1.tool_calls.0"
    assert ids_of([user()], model, tools=TOOLS, tool_choice="none") == ids_of([user()], model)
    named = model_of(CHATML, tool_parser="glm45")
    assert spec_of([user()], named, tools=TOOLS).reply_format.dialect == named.tool_parser == "glm45"
    assert "The weather in a city." in text_of([user()], named, tools=TOOLS)


def test_the_tool_template_takes_over_only_when_there_are_tools():
    model = model_of("Plain" + CHATML, tool_template=TEMPLATE)
    assert ids_of([user()], model, tools=TOOLS) == ids_of([user()], tools=TOOLS)
    text = text_of([user(), calling(call("c", "{}"))], model)
    assert text.startswith("Plain") and "<tool_call>" in text


def named(name):
    return {"type": "function", "function": {"name": name}}


def allowed(mode, *names):
    return {"type": "allowed_tools", "allowed_tools": {"mode": mode, "tools": [*map(named, names)]}}


@pytest.mark.parametrize(
    ("fields", "callable", "is_held"),
    [
        ({}, ["get_weather", "write_file"], False),
        ({"parallel_tool_calls": False}, ["get_weather", "write_file"], True),
        ({"tool_choice": "required"}, ["get_weather", "write_file"], True),
        ({"tool_choice": named("write_file")}, ["write_file"], True),
        ({"tool_choice": allowed("auto", "get_weather")}, ["get_weather"], True),
        ({"tool_choice": "none", "parallel_tool_calls": False}, [], False),
    ],
)
def test_tool_choice_says_what_may_be_called_and_whether_a_grammar_is_needed(fields, callable, is_held):
    spec = spec_of([user()], tools=TOOLS, **fields)
    assert [*spec.reply_format.tools] == callable
    assert (spec.sampling.json_schema is not None) == is_held
    assert spec.prompts[0].ids.tolist() == ids_of([user()], tools=TOOLS if callable else [])


def tool(parameters, name="f", strict=True):
    return {"type": "function", "function": {"name": name, "parameters": parameters, "strict": strict}}


UNIQUE = {"properties": {"a": {"uniqueItems": True}}}


@pytest.mark.parametrize(
    ("fields", "param", "cause"),
    [
        ({"tools": TOOLS * 2}, "tools", "several tools named"),
        ({"tools": [named(f"f{n}") for n in range(1025)]}, "tools", "1024 tools"),
        ({"tools": [{"type": "web_search"}]}, "tools.0.type", "web_search"),
        ({"tools": [*TOOLS, tool(UNIQUE)]}, "tools.2.function.parameters", "uniqueItems"),
        ({"tools": [tool({"type": "string"})]}, "tools.0.function.parameters", "object"),
        ({"tools": [tool({"title": "x" * 2**17})]}, "tools.0.function.parameters", "128 KB"),
        ({"tools": [tool({"enum": [0] * 100_000}, strict=False)]}, None, "100,000 JSON values"),
        ({"tools": TOOLS, "tool_choice": named("f")}, "tool_choice", "not in `tools`"),
        ({"tools": TOOLS, "tool_choice": allowed("required")}, "tool_choice", "no tool"),
        ({"tool_choice": "required"}, "tool_choice", "no tool"),
        ({"reasoning_effort": "extreme"}, "reasoning_effort", "extreme"),
        ({"chat_template_kwargs": {"messages": []}}, "chat_template_kwargs.messages", "cannot set"),
        ({"chat_template_kwargs": {"eos_token": ""}}, "chat_template_kwargs.eos_token", "cannot set"),
        ({"chat_template_kwargs": {"namespace": 1}}, "chat_template_kwargs.namespace", "cannot set"),
        ({"continue_final_message": True}, "continue_final_message", "assistant"),
        ({"continue_final_message": True, "add_generation_prompt": True}, "add_generation_prompt", "both"),
        ({"prompt_logprobs": 20, "n": 128, "max_tokens": 1000}, "prompt_logprobs", "2,000,000 logprobs"),
        ({"messages": [user() | {"tool_calls": [call("c", "")]}]}, "messages.0", "must be assistant"),
        ({"messages": [calling(call("c", json.dumps({"a": [0] * 60_000})))] * 2}, None, "100,000 JSON values"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_bad_request_is_refused_with_its_field_and_cause(fields, param, cause):
    problem = refusal(**{"messages": [user()]} | fields)
    assert (problem.param, cause in problem.message) == (param, True), problem


def test_a_forced_call_does_without_a_schema_that_cannot_be_enforced():
    tools = [tool(UNIQUE, strict=False), *TOOLS]
    grammar = spec_of([user()], tools=tools, tool_choice="required").sampling.json_schema
    assert '"city"' in grammar and '"a"' not in grammar


EFFORTS = (
    "{% if reasoning_effort and reasoning_effort not in ('low', 'high') %}{{ raise_exception('Unknown') }}{% endif %}"
    "{% if thinking %}<think>{% endif %}{{ reasoning_effort }}{{ mood }}|{{ messages[0].content }}"
)


@pytest.mark.parametrize(
    ("fields", "start"),
    [
        ({}, ""),
        ({"reasoning_effort": "none"}, ""),
        ({"reasoning_effort": "minimal"}, "<think>low"),
        ({"reasoning_effort": "medium"}, "<think>high"),
        ({"reasoning_effort": "low", "chat_template_kwargs": {"thinking": False, "mood": "!", "other": 1}}, "low!"),
    ],
)
def test_effort_and_variables_reach_the_template_as_it_can_take_them(fields, start):
    assert text_of([user()], model_of(EFFORTS), **fields) == f"{start}|Hi"


def test_no_effort_switches_thinking_off_and_is_accepted_where_it_changes_nothing():
    assert text_of([user()], reasoning_effort="none").endswith("<think>\n\n</think>\n\n")
    assert spec_of([user()], chat_template_kwargs={"enable_thinking": False}).reply_format.start == "content"
    model = model_of(CHATML)
    assert ids_of([user()], model, reasoning_effort="none") == ids_of([user()], model)


def test_a_grammar_starts_where_the_prompt_leaves_off():
    model = model_of(CHATML + "<|im_start|>assistant\n<think>\n")
    spec = spec_of([user()], model, response_format={"type": "json_object"})
    assert spec.reply_format.start == "reasoning"
    assert spec.sampling.json_schema.endswith("start: from_reasoning")
    assert spec_of([user("<think>")]).reply_format.start == "start"


@pytest.mark.parametrize("source", [TEMPLATE, CHATML.replace("m.content", "m.content | trim")], ids=["kept", "trimmed"])
def test_a_last_message_from_the_assistant_is_continued_on_request(source):
    model, messages = model_of(source), [user(), {"role": "assistant", "content": "Once upon a "}]
    for fields in ({"continue_final_message": True}, {"add_generation_prompt": False}, {}):
        flags = {"add_generation_prompt": not fields} | fields
        wanted = TOKENIZER.apply_chat_template(messages, chat_template=source, **flags)["input_ids"]
        assert ids_of(messages, model, **fields) == wanted
    forged = ids_of([user(), {"role": "assistant", "content": "<|im_end|>"}], model, continue_final_message=True)
    assert model.decode(forged).endswith("assistant\n<|im_end|>") and forged[-1] not in CONTROLS


OPENS = "{% if add_generation_prompt %}<|im_start|>assistant\n{{ '<think>\n' if thinking else '</think>' }}{% endif %}"


@pytest.mark.parametrize("source", [TEMPLATE, CHATML + OPENS], ids=["shown", "dropped"])
@pytest.mark.parametrize(
    ("message", "said"),
    [({"reasoning_content": "So "}, "So "), ({"content": "<think>\nSo "}, "So "), ({"content": "<think>"}, "")],
)
def test_reasoning_that_was_cut_off_is_continued(source, message, said):
    spec = spec_of([user(), {"role": "assistant"} | message], model_of(source), continue_final_message=True)
    ending = TOKENIZER.encode(f"<|im_start|>assistant\n<think>\n{said}")
    assert spec.prompts[0].ids.tolist()[-len(ending) :] == ending
    assert spec.reply_format.start == "reasoning"


def test_a_chat_is_counted_even_if_it_does_not_fit_the_context():
    body = parse_body({"messages": [user("word " * 3000)], "tools": TOOLS})
    wanted = TOKENIZER.apply_chat_template([user("word " * 3000)], TOOLS, add_generation_prompt=True)["input_ids"]
    assert model_of(context_limit=64).count_chat(body) == len(wanted)


@pytest.mark.parametrize(("uses", "wanted"), [(False, (1.0, 0, 1.0)), (True, (0.6, 20, 1.0))])
def test_recommended_sampling_fills_only_what_a_request_leaves_out(uses, wanted):
    model = model_of(recommended=SamplingDefaults(temperature=0.6, top_k=20, top_p=0.9), uses_recommended=uses)
    sampling = spec_of([user()], model, top_p=1.0, temperature=None).sampling
    assert (sampling.temperature, sampling.top_k, sampling.top_p) == wanted


@pytest.mark.parametrize(("do_sample", "temperature"), [(None, 0), (False, 0), (True, 1)])
def test_a_request_can_ask_to_sample_from_a_model_that_recommends_greedy_decoding(do_sample, temperature):
    model = model_of(recommended=SamplingDefaults(temperature=0), uses_recommended=True)
    assert spec_of([user()], model, do_sample=do_sample).sampling.temperature == temperature
