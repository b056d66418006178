"""Requests of the Messages API: the chats that they become, and what is refused."""

import pytest

from towline.coordinator.errors import ApiError, Problem
from towline.coordinator.protocol.anthropic_bodies import MessagesBody
from towline.coordinator.protocol.anthropic_request import Translation
from towline.coordinator.protocol.bodies import ChatBody, check_body

TOOL = {"name": "look", "description": "Looks.", "input_schema": {"type": "object"}}
IMAGE = {"type": "image", "source": {"type": "url", "url": "cat.png"}}


def text(text):
    return {"type": "text", "text": text}


def thinking(text):
    return {"type": "thinking", "thinking": text, "signature": "another server's"}


def use(id):
    return {"type": "tool_use", "id": id, "name": "look", "input": {"at": id}}


def result(id, content="Seen.", **others):
    return {"type": "tool_result", "tool_use_id": id, "content": content} | others


def say(role, *blocks, **others):
    return {"role": role, "content": [text(block) if isinstance(block, str) else block for block in blocks]} | others


HI = say("user", "Hi")


def translate(*messages, **fields):
    return Translation(check_body({"max_tokens": 9, "messages": list(messages or [HI])} | fields, MessagesBody))


def chat(*messages, **fields):
    return check_body(translate(*messages, **fields).chat, ChatBody)


def turns(*messages, **fields):
    return [(message.role, message.text) for message in chat(*messages, **fields).messages]


def test_messages_of_one_role_join_and_results_follow_their_calls():
    results = say("user", "Thanks.", result("a", [text("One"), text("Two")]), result("b", "No file.", is_error=True))
    said = say("assistant", thinking("Hm."), "I will ", "look.", use("a")), say("assistant", use("b"))
    messages = chat(HI, {"role": "user", "content": "Go"}, *said, results, system=[text("A"), text("B")]).messages
    assert [(each.role, each.text, each.thought, each.tool_call_id) for each in messages] == [
        ("system", "A\nB", "", None),
        ("user", "Hi\nGo", "", None),
        ("assistant", "I will look.", "Hm.", None),
        ("tool", "One\nTwo", "", "a"),
        ("tool", "Error: No file.", "", "b"),
        ("user", "Thanks.", "", None),
    ]
    calls = [(call.id, call.function.arguments) for call in messages[2].tool_calls]
    assert calls == [("a", {"at": "a"}), ("b", {"at": "b"})]


def test_a_system_message_stays_where_it_is_as_part_of_a_turn():
    note, shown = say("system", "Be brief."), "<system-reminder>\nBe brief.\n</system-reminder>"
    assert turns(note, HI, system="A") == [("system", "A\nBe brief."), ("user", "Hi")]
    assert turns(HI, note) == [("user", f"Hi\n{shown}")]
    assert turns(HI, say("assistant", "Yes?"), note, HI)[-1] == ("user", f"{shown}\nHi")
    assert turns(HI, say("assistant", use("a")), say("user", result("a")), note)[-1] == ("tool", f"Seen.\n{shown}")


def test_a_system_message_can_lapse_and_can_set_the_effort():
    note = say("system", "Be brief.", clear_at="next_user_message")
    assert "brief" in turns(HI, note)[0][1]
    assert turns(HI, note, say("assistant", "Yes?"), HI) == [("user", "Hi"), ("assistant", "Yes?"), ("user", "Hi")]
    lower = {"role": "system", "output_config": {"effort": "low"}}
    assert chat(HI, lower, output_config={"effort": "max"}).reasoning_effort == "low"


@pytest.mark.parametrize("join", [list, lambda blocks: "\n".join(block["text"] for block in blocks)])
def test_claude_codes_attribution_line_is_no_part_of_the_prompt(join):
    line = "x-anthropic-billing-header: cc_version=2.1.37.0d9; cc_entrypoint=cli; cch=fa690;"
    assert turns(say("user", line), system=join([text(line), text("A")])) == [("system", "A"), ("user", line)]


def test_thinking_and_its_budget_become_an_effort():
    budgets = [{"type": "enabled", "budget_tokens": budget} for budget in (1024, 4096, 16384)]
    configs = [None, {"type": "disabled"}, {"type": "adaptive"}, *budgets]
    assert [chat(thinking=each).reasoning_effort for each in configs] == [
        None,
        "none",
        "medium",
        "low",
        "medium",
        "high",
    ]
    assert chat(thinking=budgets[0], output_config={"effort": "max"}).reasoning_effort == "max"


def test_old_thinking_is_cleared_by_whole_turns():
    history = [HI, say("assistant", thinking("1"), "Yes?"), HI, say("assistant", thinking("2"), use("a"))]
    history += [say("user", result("a")), say("assistant", thinking("3"), "Done."), HI]

    def thoughts(keep):
        edits = [{"type": "clear_thinking_20251015", "keep": keep}]
        return "".join(message.thought for message in chat(*history, context_management={"edits": edits}).messages)

    assert thoughts("all") == thoughts({"type": "thinking_turns", "value": 5}) == "123"
    assert thoughts({"type": "thinking_turns", "value": 1}) == "23"


def test_only_a_last_message_with_content_is_continued():
    assert chat(HI, say("assistant", "Well")).continue_final_message
    empty = chat(HI, say("assistant", ""))
    assert not empty.continue_final_message and len(empty.messages) == 1


def test_a_tools_examples_and_strictness_are_passed_on():
    (tool,) = chat(tools=[TOOL | {"input_examples": [{"at": "é"}], "strict": True}]).tools
    assert (tool.function.description, tool.function.strict) == ('Looks.\nExample input: {"at":"é"}', True)


def test_sampling_that_is_not_given_is_left_to_the_servers_defaults():
    assert chat(top_k=5, temperature=0).model_fields_set & {"temperature", "top_p", "top_k"} == {"temperature", "top_k"}


def content(*messages):
    return {"messages": list(messages)}


@pytest.mark.parametrize(
    ("fields", "complaint"),
    [
        ({"max_tokens": None}, "`max_tokens` is required"),
        ({"container": "c"}, "`container` is not supported"),
        ({"mcp_servers": [{"type": "url"}]}, "`mcp_servers` is not supported"),
        ({"tools": [{"type": "web_search_20250305", "name": "web_search"}]}, "`tools.0.type`.*'web_search_20250305'"),
        ({"tools": [TOOL | {"defer_loading": True}]}, "`tools.0.defer_loading` is not supported"),
        ({"tools": [{"name": "look"}]}, "`tools.0.input_schema` is required"),
        ({"tools": [TOOL] * 1025}, "`tools` can hold 1024"),
        ({"tool_choice": {"type": "tool"}}, "`tool_choice.name` is needed"),
        ({"tool_choice": "auto"}, "`tool_choice` must be an object"),
        ({"thinking": {"type": "between_tools"}}, "`thinking.type`.*'between_tools'"),
        ({"output_config": {"task_budget": {"total": 9}}}, "`output_config.task_budget` is not supported"),
        ({"context_management": {"edits": [{"type": "compact_20260112"}]}}, "edits.0.type`.*'compact_20260112'"),
        ({"system": [IMAGE]}, "`system.0` has the type 'image'"),
        ({"system": 3}, "`system` must be a string or a list"),
        (content(), "`messages` list should have at least 1"),
        (content(say("system", "A")), "`messages` must hold a message of the user's"),
        (content(say("tool", "A")), "`messages.0.role`.*'tool'"),
        (content(say("user")), "`messages.0.content` is required"),
        (content(say("user", "A", clear_at="next_user_message")), "`messages.0.clear_at` is only for"),
        (content(say("user", "A", IMAGE)), "`messages.0.content.1` has the type 'image'.*not process image"),
        (content(say("user", {"type": "document"})), "0` has the type 'document'.*Could not process PDF"),
        (content(say("user", {"type": ["text"]})), "`messages.0.content.0` must be an object with a `type`"),
        (content(say("user", {"type": "text"})), "`messages.0.content.0.text` is required"),
        (content(say("user", use("a"))), "`messages.0.content.0` is a tool_use block, which the role user"),
        (content(say("user", result("a", [IMAGE]))), "`messages.0.content.0.content.0`.*Could not process image"),
        (content(say("user", result("a", status="running"))), "`messages.0.content.0.status`.*'running'"),
        (content(HI, say("assistant", use("a")), say("user", result("b"))), "`messages.2.content.0.tool_use_id`"),
        (content(HI, say("assistant", use("a"))), "`messages.1` calls a tool"),
        (content(HI, say("assistant", thinking("") | {"signature": "towline:é"}), HI), "0.signature` is damaged"),
    ],
)
def test_a_bad_request_is_refused_by_the_name_of_its_field(fields, complaint):
    with pytest.raises(ApiError, match=complaint) as refusal:
        translate(**fields)
    assert refusal.value.problem.status == 400


@pytest.mark.parametrize(
    ("in_chat", "here"),
    [
        ("stop", "stop_sequences"),
        ("messages.0", "system"),
        ("messages.3.content", "messages.2.content.0"),
        ("messages.99", "messages.99"),
        ("tools.2.function.parameters.properties.a", "tools.2.input_schema.properties.a"),
        ("tools.2.function.name", "tools.2.name"),
        ("response_format", "output_config.format"),
        ("response_format.json_schema", "output_config.format"),
        ("stopper", "stopper"),
    ],
)
def test_an_error_of_the_chat_names_the_callers_field(in_chat, here):
    translation = translate(HI, say("assistant", use("a")), say("user", result("a")), system="A")
    assert translation.in_own_words(Problem(400, f"`{in_chat}` is wrong.")).message == f"`{here}` is wrong."
