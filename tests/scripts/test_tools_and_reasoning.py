import csv
import json
from unittest import mock

import pytest

from tests.scripts.test_chat import chat, last_jobs
from tests.support.command import towline
from tests.support.wired import AFTER_RESULT, CALL, GREETING, PARALLEL_CALLS, THINKING, THINKING_CALL, TOOLS
from towline.client.routes import Routes

PARIS = 'get_weather({"city": "Paris"})'


@pytest.fixture
def tools(tmp_path):
    (tmp_path / "tools.json").write_text(json.dumps(TOOLS), encoding="utf-8-sig")
    return tmp_path / "tools.json"


def lines(*texts):
    return "".join(f"{text}\n" for text in texts)


def test_chat_keeps_reasoning_apart_and_in_history_and_can_switch_it_off(wired):
    outcome = chat(wired, lines(THINKING.prompt, "/think off", THINKING.prompt).encode())
    assert outcome.out == lines(THINKING.content, THINKING.content)
    assert outcome.err.count(THINKING.reasoning) == 1
    assert last_jobs(wired, 1)[0]["request"]["messages"][1]["reasoning_content"] == THINKING.reasoning
    assert chat(wired, THINKING.prompt.encode(), "--no-thinking").err == ""


def test_chat_shows_calls_and_takes_the_next_lines_for_their_results(wired, tools):
    outcome = chat(wired, lines(PARALLEL_CALLS.prompt, "", "Snow", GREETING.prompt).encode(), "--tools", tools)
    calls = [f"Call: {PARIS}", f"Call: {PARIS.replace('Paris', 'Zürich')}"]
    assert outcome.out == lines(*calls, AFTER_RESULT.content, GREETING.content)
    _, reply, *results, _, last = last_jobs(wired, 1)[0]["request"]["messages"]
    ids = [call["id"] for call in reply["tool_calls"]]
    assert [(it["tool_call_id"], it["content"]) for it in results] == [(ids[0], ""), (ids[1], "Snow")]
    assert last == GREETING.messages[0]


def test_chat_samples_as_the_model_recommends_where_the_user_sets_nothing(wired):
    (model,) = wired.get("/v1/models").json()["data"]
    model["recommended_sampling"] = {"temperature": 0.6, "top_k": 20, "top_p": 0.95}
    with mock.patch.object(Routes, "models", lambda _: [model]):
        chat(wired, b"Hello.", "--top-k", 0)  # and --temperature 0
    request = last_jobs(wired, 1)[0]["request"]
    assert (request["temperature"], request["top_k"], request["top_p"]) == (0, 0, 0.95)


@pytest.mark.parametrize(
    ("data", "complaint"),
    [(b"[{", "not valid JSON"), (b'["caf\xe9"]', "not UTF-8"), (b'[{"name": "f"}]', "must hold a list of tools")],
)
def test_a_bad_file_of_tools_is_named(wired, tools, data, complaint):
    tools.write_bytes(data)
    outcome = chat(wired, b"", "--tools", tools)
    assert outcome.code == 1
    assert complaint in outcome.err and tools.name in outcome.err


def test_options_that_no_message_could_run_with_are_refused_at_the_start(wired, tools, tmp_path):
    assert "`reasoning_effort` should be" in chat(wired, b"", "--reasoning-effort", "much").err
    (tmp_path / "in.txt").write_text(CALL.prompt)
    outcome = towline(wired, "submit", "--file", tmp_path / "in.txt", "--tools", tools)
    assert outcome.out == "" and "Add --chat" in outcome.err


def test_status_shows_a_responses_conversation_once(wired):
    id = wired.post("/v1/responses", {"model": "wired", "input": GREETING.prompt}).json()["id"]
    assert towline(wired, "status", id).out.count(GREETING.prompt) == 1


def test_submit_and_status_show_reasoning_and_calls(wired, tools):
    assert towline(wired, "submit", CALL.prompt, "--chat", "--tools", tools).out == lines(f"Call: {PARIS}")
    outcome = towline(wired, "submit", THINKING_CALL.prompt, "--chat", "--tools", tools)
    assert outcome.out == lines(THINKING_CALL.content, f"Call: {PARIS}")
    assert THINKING_CALL.reasoning in outcome.err
    report = towline(wired, "status", last_jobs(wired, 1)[0]["id"]).out
    answer = ["Answer (finish reason: tool_calls)", THINKING_CALL.content]
    assert report.endswith(lines("Reasoning", THINKING_CALL.reasoning, "", *answer, "", "Calls", PARIS))


def test_a_csv_gains_columns_at_the_first_reasoning_and_the_first_call_and_is_resumed(wired, tools, tmp_path):
    rows = [{"prompt": GREETING.prompt, "reasoning_content": "mine"}, {}, {"prompt": THINKING.prompt}]
    (tmp_path / "in.jsonl").write_text(lines(*map(json.dumps, [*rows, {"prompt": CALL.prompt}])))
    command = ("submit", "--file", tmp_path / "in.jsonl", "--chat", "--tools", tools)
    assert "3 of 4 rows are answered" in towline(wired, *command, "--output", tmp_path / "out.csv").err
    written = (tmp_path / "out.csv").read_text()
    plain, failed, thinking, call = csv.DictReader(written.splitlines(), strict=True, restval="ragged")
    assert (plain["text"], plain["reasoning_content"], plain["tool_calls"]) == (GREETING.content, "mine", "")
    assert failed["error"].startswith("Line 2")
    assert (thinking["text"], thinking["towline_reasoning_content"]) == (THINKING.content, THINKING.reasoning)
    assert json.loads(call["tool_calls"])[0]["function"]["name"] == "get_weather"

    assert "3 of 4 rows were answered before" in towline(wired, *command, "--output", tmp_path / "out.csv").err
    assert (tmp_path / "out.csv").read_text() == written
    assert "no room for tool calls" in towline(wired, *command, "--output", tmp_path / "out.txt").err


def test_a_reply_that_is_only_reasoning_is_not_lost(wired, tmp_path):
    (tmp_path / "in.txt").write_text(THINKING.prompt)
    command = ("submit", "--chat", "--max-tokens", 4)
    row = json.loads(towline(wired, *command, "--file", tmp_path / "in.txt").out)
    assert (row["text"], row["finish_reason"]) == ("", "length")
    assert row["reasoning_content"] and THINKING.reasoning.startswith(row["reasoning_content"])
    assert f"Thinking: {row['reasoning_content']}" in towline(wired, *command, THINKING.prompt).err
    outcome = towline(wired, *command, "--file", tmp_path / "in.txt", "--output", tmp_path / "out.txt")
    assert f"`towline status {last_jobs(wired, 1)[0]['id']}` shows the reasoning" in outcome.err
    assert outcome.code == 1 and "0 of 1 rows are answered" in outcome.err
