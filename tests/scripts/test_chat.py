import io
import shutil
import signal
from contextlib import closing
from dataclasses import replace
from unittest import mock

import pytest

from tests.scripts.terminal import Terminal
from tests.support.cluster import wait_for
from tests.support.command import towline
from tests.support.rig import Rig
from towline.client import Choice, ToolCall
from towline.client.routes import Routes
from towline.scripts.chat import Conversation
from towline.scripts.console import escape_text


def chat(cluster, typed, *flags):
    with mock.patch("sys.stdin", io.TextIOWrapper(io.BytesIO(typed))), mock.patch("signal.signal"):
        return towline(cluster, "chat", "--temperature", 0, *flags)


def last_jobs(cluster, count):
    return [cluster.job(job["id"]) for job in reversed(cluster.get("/jobs", params={"limit": count}).json()["data"])]


def turns(job):
    return [(message["role"], message["content"]) for message in job["request"]["messages"]]


def reply(job):
    return job["result"]["choices"][0]["message"]["content"]


def test_each_piped_line_is_a_turn_of_one_conversation(served):
    typed = "\ufeffHello\r\n\r\nAnd then?\r\n/new\r\nCafé".encode()
    outcome = chat(served, typed, "--system", "Be brief.", "--max-tokens", 6)
    first, second, third = jobs = last_jobs(served, 3)
    system = ("system", "Be brief.")
    assert turns(second) == [system, ("user", "Hello"), ("assistant", reply(first)), ("user", "And then?")]
    assert turns(third) == [system, ("user", "Café")]
    assert (outcome.code, outcome.out) == (0, "".join(f"{escape_text(reply(job))}\n" for job in jobs))
    assert "cut short by --max-tokens" in outcome.err


def test_a_stopped_reply_stays_in_the_conversation_as_far_as_it_came(served):
    conversation = Conversation(Routes(served.url), "tiny", None, {"max_tokens": 8, "temperature": 0})
    with closing(conversation.answer("Hello")) as pieces:
        begun = next(piece for piece in pieces if isinstance(piece, Choice) and piece.text).text
    list(conversation.answer("Go on"))
    assert turns(last_jobs(served, 1)[0]) == [("user", "Hello"), ("assistant", begun), ("user", "Go on")]


def test_a_reply_cannot_drive_the_terminal(served):
    blank = Choice(index=0, text="", finish_reason=None, tokens=())
    pieces = [replace(blank, reasoning="\x1b[1m")] + [replace(blank, text=it) for it in ["a\x1b", "[2J\x9b\rb\n", "c"]]
    pieces.append(replace(blank, tool_calls=(ToolCall(id="1", name="f\x1b", arguments_json='{\n"a": "\x9b"}'),)))
    with mock.patch.object(Conversation, "answer", lambda *_: (piece for piece in pieces)):
        outcome = chat(served, b"Hello")
    assert outcome.out == 'a\\x1b[2J\\x9b\\rb\nc\nCall: f\\x1b({\\n"a": "\\x9b"})\n'
    assert outcome.err == "Thinking: \\x1b[1m\n\n"


@pytest.mark.parametrize(
    ("typed", "flags", "complaint"),
    [
        (b"word " * 600, [], "The context is full."),
        (b"caf\xe9", [], "not UTF-8"),
        (b"Hello", ["--model", "other"], "Known models: tiny"),
    ],
    ids=["long", "latin-1", "unknown model"],
)
def test_what_cannot_be_answered_is_explained(served, typed, flags, complaint):
    outcome = chat(served, typed, *flags)
    assert (outcome.code, outcome.out) == (1, "")
    assert complaint in outcome.err


def test_a_closed_standard_input_is_explained(served):
    with mock.patch("sys.stdin", None):
        outcome = towline(served, "chat")
    assert outcome.code == 1
    assert "Standard input is closed" in outcome.err


def test_no_worker_and_no_chat_template_are_told_before_any_message(cluster, tiny_model, tmp_path):
    assert "Start one with `towline worker`" in chat(cluster.start_coordinator(), b"").err
    plain = shutil.copytree(tiny_model, tmp_path / "plain", ignore=shutil.ignore_patterns("chat_template.jinja"))
    cluster.ready([cluster.start_worker(plain, 2, "--served-name", "plain")], spares=1)
    wait_for(lambda: cluster.get("/v1/models").json()["data"], "the model's metadata")
    outcome = chat(cluster, b"")
    assert outcome.code == 1
    assert "plain has no chat template" in outcome.err


def test_at_a_keyboard_ctrl_c_stops_a_reply_and_ctrl_d_leaves(tmp_path, tiny_model):
    with Rig(tmp_path, tiny_model, None, stages=1) as rig:
        (worker,) = rig.start_coordinator().muster()
        with Terminal(rig, "chat", "--temperature", 0, "--max-tokens", 100) as terminal:
            terminal.answer(">>> ", "#" * 600 + "\n")
            terminal.shows("/new to start afresh")

            worker.trap.hold(3)
            terminal.answer(">>> ", "Hello\n")
            worker.trap.wait_until_sprung()
            terminal.process.send_signal(signal.SIGINT)
            terminal.shows("Stopped.")
            assert last_jobs(rig, 1)[0]["status"] == "cancelled"

            worker.kill()
            wait_for(lambda: not rig.view()["workers"], "the worker to be missed", pause=0.2)
            terminal.answer(">>> ", "Still there?\n")
            terminal.shows("Waiting for ")
            terminal.process.send_signal(signal.SIGINT)
            terminal.answer(">>> ", "\x04")
            assert terminal.process.wait(60) == 0
        assert rig.view()["jobs"]["cancelled"] == 2
