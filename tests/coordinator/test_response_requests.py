import asyncio
import json
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import pytest
from fastapi import Request
from sqlalchemy import select

from tests.support.responses import gist
from tests.support.world import World
from towline.coordinator.access import Caller
from towline.coordinator.api.calls import Call
from towline.coordinator.errors import ApiError, Problem
from towline.coordinator.protocol.bodies import MAX_TOOLS, ChatBody, check_body
from towline.coordinator.protocol.job import Job
from towline.coordinator.protocol.response_bodies import ResponseBody
from towline.coordinator.protocol.response_output import OutputWriter, output_items
from towline.coordinator.protocol.response_request import chat_request, in_own_words, make_settings
from towline.coordinator.protocol.translation import encode_reasoning
from towline.coordinator.service import responses
from towline.coordinator.service.bridge import Signals
from towline.coordinator.service.responses import NewResponse
from towline.coordinator.service.service import Service
from towline.coordinator.store.database import open_database
from towline.coordinator.store.files import INLINE_BYTES, FileStore
from towline.coordinator.store.jobs import TRANSIENT, End, Submission
from towline.coordinator.store.schema import file_chunks

FUNCTION = {"type": "function", "name": "f"}
NAMESPACE = {"type": "namespace", "name": "n", "description": "Of n.", "tools": [FUNCTION, FUNCTION | {"name": "g"}]}
IMAGE = {"type": "input_image", "image_url": "data:image/png;base64,"}
CALL = {"type": "function_call", "call_id": "c", "name": "f", "arguments": "{}"}
RESULT = {"type": "function_call_output", "call_id": "c", "output": "done"}
USER = {"role": "user", "content": "Hi"}


def custom(grammar, name="patch"):
    return {"type": "custom", "name": name, "format": {"type": "grammar", "syntax": "lark", "definition": grammar}}


def chat_of(**request):
    body = check_body(request, ResponseBody)
    chat = chat_request(body, body.input)
    check_body(chat, ChatBody)
    return chat


def reply_of(**message):
    return {"choices": [{"message": message, "logprobs": None, "finish_reason": "stop"}], "usage": {}}


@pytest.fixture(scope="module")
def own_engine(tmp_path_factory):
    with open_database(tmp_path_factory.mktemp("state"), None) as engine:
        yield engine


def in_service(engine, work):
    async def run():
        with ThreadPoolExecutor(1) as thread:
            return await work(Service(World(engine).core, engine, Signals(), thread, 100))

    return asyncio.run(run())


def submit(engine, request):
    """As a background response, which needs no model."""

    async def work(service):
        body = check_body({"background": True} | request, ResponseBody)
        job, _ = await (await NewResponse.of(service, Caller(), body, 0)).submit()
        return job

    return in_service(engine, work)


def blobs_left(engine):
    while FileStore(engine).sweep(1):
        pass
    with engine.connect() as db:
        return set(db.scalars(select(file_chunks.c.file)))


def finished(engine, request, **message):
    job = submit(engine, request)
    World(engine).core.jobs.end([End(job, "finished", result=json.dumps(reply_of(**message)).encode())])
    return job.id


def stored_messages(engine, id):
    return json.loads(FileStore(engine).whole(World(engine).core.jobs.record(id).request))["messages"]


@pytest.mark.parametrize(
    ("fields", "param", "named"),
    [
        ({"input": []}, "input", "required"),
        ({"input": 3}, "input", "list"),
        ({"input": ["Hi"]}, "input.0", "object"),
        ({"input": [{"role": "tool", "content": ""}]}, "input.0.role", "'tool'"),
        ({"input": [{"type": ["message"]}]}, "input.0", "`type`"),
        ({"input": [{"type": "web_search_call", "id": "ws"}]}, "input.0", "'web_search_call'"),
        ({"input": [{"role": "user", "content": [IMAGE]}]}, "input.0.content.0", "'input_image'"),
        ({"input": [CALL, RESULT | {"output": [IMAGE]}]}, "input.1.output.0", "'input_image'"),
        ({"input": [RESULT]}, "input", "'c'"),
        ({"input": [{"type": "reasoning", "encrypted_content": "towline:é"}]}, "input.0.encrypted_content", "damaged"),
        ({"input": [{"id": "msg_0"}]}, "input.0.id", "'msg_0'"),
        ({"tools": [{"type": "web_search"}]}, "tools.0", "'web_search'"),
        ({"tools": [{"type": "function", "function": {"name": "f"}}]}, "tools.0.name", "required"),
        ({"tools": [NAMESPACE | {"tools": [{"type": "mcp"}]}]}, "tools.0.tools.0", "'mcp'"),
        ({"tools": [NAMESPACE, FUNCTION | {"name": "n__g"}]}, "tools.1.name", "`tools.0.tools.1`"),
        ({"tools": [NAMESPACE | {"name": f"n{n}"} for n in range(MAX_TOOLS)]}, "tools", str(MAX_TOOLS)),
        ({"tools": [NAMESPACE | {"tools": [custom("start: start")]}]}, "tools.0.tools.0.format", "contains itself"),
        ({"tools": [custom(f"start: /{'a' * 60000}/", f"t{n}") for n in range(9)]}, "tools", "KB in all"),
        ({"tool_choice": {"type": "file_search"}}, "tool_choice", "'file_search'"),
        ({"tool_choice": "any"}, "tool_choice", "required"),
        ({"text": {"format": {"type": "json_schema"}}}, "text.format.schema", "required"),
        ({"text": {"verbosity": "low"}}, "text.verbosity", "not supported"),
        ({"temperature": 3}, "temperature", "2"),
        ({"metadata": {"key": 1}}, "metadata.key", "string"),
        ({"conversation": "conv_1"}, "conversation", "not supported"),
        ({"prompt": {"id": "pmpt_1"}}, "prompt", "not supported"),
        ({"context_management": [{"type": "compaction"}]}, "context_management", "not supported"),
        ({"store": False}, "store", "`background`"),
        ({"previous_response_id": "job-1"}, "previous_response_id", "'job-1'"),
    ],
)
def test_bad_input_is_refused_by_name(own_engine, fields, param, named):
    with pytest.raises(ApiError) as refused:
        submit(own_engine, {"input": "Hi"} | fields)
    problem = refused.value.problem
    assert (problem.status < 500, problem.param) == (True, param)
    assert named in problem.message


def test_a_request_in_the_shape_of_a_coding_agents_is_taken():
    chat = chat_of(
        input=[
            {
                "type": "message",
                "id": "msg_1",
                "role": "developer",
                "content": [{"type": "input_text", "text": "Code."}],
            },
            USER,
            {"type": "reasoning", "summary": [], "content": None, "encrypted_content": encode_reasoning("Hmm é")},
            {"type": "reasoning", "summary": [], "encrypted_content": "another server's"},
            CALL | {"namespace": "n"},
            {"type": "custom_tool_call", "status": "completed", "call_id": "d", "name": "patch", "input": " x\n"},
            RESULT,
            {"type": "custom_tool_call_output", "call_id": "d", "output": [{"type": "input_text", "text": "ok"}]},
        ],
        tools=[NAMESPACE, custom('start: "x"')],
        reasoning={"effort": "low", "summary": "auto"},
        text={"verbosity": "medium"},
        include=["reasoning.encrypted_content"],
        prompt_cache_key="key",
        client_metadata={"turn_id": "1"},
    )
    functions = [tool["function"] for tool in chat["tools"]]
    assert [(each["name"], each["description"]) for each in functions] == [
        ("n__f", "Of n."),
        ("n__g", ""),
        ("patch", ""),
    ]
    assert 'start: "x"' in functions[2]["parameters"]["properties"]["input"]["description"]
    assert [message["role"] for message in chat["messages"]] == ["developer", "user", "assistant", "tool", "tool"]
    turn = chat["messages"][2]
    assert (turn["reasoning_content"], chat["reasoning_effort"]) == ("Hmm é", "low")
    assert [call["function"] for call in turn["tool_calls"]] == [
        {"name": "n__f", "arguments": "{}"},
        {"name": "patch", "arguments": {"input": " x\n"}},
    ]


def test_only_the_current_turn_keeps_its_reasoning_if_asked():
    thought = {"type": "reasoning", "content": [{"type": "reasoning_text", "text": "Hmm"}]}
    items = [USER, thought, {"role": "assistant", "content": "Yes?"}, USER, thought, CALL, RESULT]
    messages = chat_of(input=items, reasoning={"context": "current_turn"})["messages"]
    assert [messages[at].get("reasoning_content") for at in (1, 3)] == [None, "Hmm"]


def test_a_call_and_an_error_get_back_the_names_that_the_caller_gave():
    settings = make_settings(check_body({"tools": [NAMESPACE]}, ResponseBody))
    reply = reply_of(tool_calls=[{"id": "c", "function": {"name": "n__g", "arguments": "{}"}}])
    [call] = output_items("resp_1", settings.tools, reply)
    assert (call["namespace"], call["name"]) == ("n", "g")
    problem = in_own_words(settings, Problem(400, "`messages.3.content` is bad.", param="tools.1.function.parameters"))
    assert (problem.message, problem.param) == ("`input` is bad.", "tools.0.tools.1.parameters")


@pytest.mark.parametrize("answer", ["reply", "_late_reply"])
def test_the_error_of_a_job_that_was_checked_late_names_the_callers_field(own_engine, answer):
    async def work(service):
        call = Call(Request({"type": "http", "http_version": "1.1", "headers": []}, asyncio.Event().wait), service)
        call.in_own_words = partial(in_own_words, make_settings(ResponseBody()))
        job = Job(id="resp_1", model="m", created=0, status="failed", problem=Problem(400, "Lower `max_tokens`."))
        await (call.reply(job) if answer == "reply" else anext(call._late_reply(job, None)))

    with pytest.raises(ApiError, match="`max_output_tokens`"):
        in_service(own_engine, work)


def test_reasoning_after_the_text_began_is_streamed_last_and_referred_to_once(own_engine):
    id = finished(own_engine, {"input": "Hi"}, reasoning_content="ac", content="bd")
    writer = OutputWriter(id, {})
    for key, text in zip(["reasoning_content", "content"] * 2, "abcd", strict=True):
        writer.write({"delta": {key: text}, "logprobs": None, "finish_reason": "stop" if text == "d" else None})
    assert gist(writer.items) == [("reasoning", "a"), ("message", "bd"), ("reasoning", "c")]
    job = submit(own_engine, {"input": [{"id": item["id"]} for item in writer.items]})
    assert stored_messages(own_engine, job.id) == [{"role": "assistant", "content": "bd", "reasoning_content": "ac"}]


def chunk_of(*tokens, finish_reason=None, **delta):
    logprobs = [{"token": each, "logprob": 0, "bytes": list(each.encode()), "top_logprobs": []} for each in tokens]
    return {"delta": delta, "logprobs": {"content": logprobs}, "finish_reason": finish_reason}


def test_a_call_is_sent_when_it_closes_and_a_failure_loses_neither_it_nor_later_text():
    writer = OutputWriter("resp_1", {})
    writer.write(chunk_of(content="One."))
    events = writer.write(chunk_of(tool_calls=[{"id": "c", "function": {"name": "f", "arguments": "{}"}}]))
    assert (events[-1]["type"], events[-1]["item"]["call_id"]) == ("response.output_item.done", "c")
    writer.write(chunk_of(content="Two."))
    writer.break_off()
    assert gist(writer.items) == [("message", "One."), ("function_call", "f"), ("message", "Two.")]
    assert [item["id"] for item in writer.items] == ["msg_1", "fc_1_0", "msg_1_late"]


@pytest.mark.parametrize("answer", ["n", " n"])
def test_a_short_answer_does_not_get_the_logprob_of_a_mark_that_holds_its_text(answer):
    writer = OutputWriter("resp_1", {})
    writer.write(chunk_of("<think>", "i", "</think>", answer, reasoning_content="i", content="n", finish_reason="stop"))
    assert [token.token for token in writer.items[1]["content"][0]["logprobs"]] == [answer]


def test_references_cannot_multiply_a_request(own_engine, monkeypatch):
    ids = [finished(own_engine, {"input": "Hi"}, content="x" * 600).replace("resp_", "msg_") for _ in range(2)]
    monkeypatch.setattr(responses, "MAX_REFERENCED_BYTES", 1000)
    for named, complaint in ((ids[:1] * 2, "twice"), (ids, "at most")):
        with pytest.raises(ApiError, match=complaint):
            submit(own_engine, {"input": [{"id": id} for id in named]})


@pytest.mark.parametrize(("limit", "value"), [("MAX_ITEMS", 3), ("MAX_CONVERSATION_BYTES", 500)])
def test_items_that_no_prompt_shows_cannot_pile_up_in_a_chain(own_engine, monkeypatch, limit, value):
    monkeypatch.setattr(responses, limit, value)
    request = {"input": [USER, {"type": "reasoning"}]}
    first = finished(own_engine, request, content="Yes.")
    with pytest.raises(ApiError, match="stored conversation"):
        submit(own_engine, request | {"previous_response_id": first})


def test_a_long_conversation_is_continued_and_then_deleted_with_its_blob(engine):
    long = "x" * INLINE_BYTES
    first = finished(engine, {"input": long, "instructions": "Be brief."}, content="Yes.")
    second = submit(engine, {"input": "And?", "previous_response_id": first})
    jobs, files = World(engine).core.jobs, FileStore(engine)
    blob = jobs.record(first).request
    jobs.delete(first)
    while files.sweep(1):
        pass
    assert (jobs.store.record(first), files.whole(blob), jobs.store.counts()) == (None, b"", {"submitted": 1})
    assert [message["content"] for message in stored_messages(engine, second.id)] == [long, "Yes.", "And?"]


def test_a_restart_deletes_what_was_not_to_be_stored(engine):
    world, files = World(engine), FileStore(engine)
    for id in (f"{TRANSIENT}1", "resp_1"):
        world.core.jobs.submit(Submission(Job(id=id, model="m", created=0, attached=True), b"{}", ""))
        files.begin(f"file-{id}")  # that its row does not name yet
        files.write(f"file-{id}", 0, b"{}")
        files.attach(f"file-{id}", id, 0)
    world.restart()
    assert blobs_left(engine) == {"file-resp_1"}
    assert [record.id for record in world.core.jobs.store.page(None, None, None, 10)] == ["resp_1"]


def test_no_blob_stays_of_a_request_that_the_queue_refuses_at_the_last_moment(tmp_path):
    async def work(service):
        service._is_full = partial(next, iter([False, True, True]))
        await service.submit(b" " * (INLINE_BYTES + 1), ChatBody(messages=[USER]), owner="", attached=False)

    with open_database(tmp_path, None) as engine:
        with pytest.raises(ApiError, match="queue is full"):
            in_service(engine, work)
        assert blobs_left(engine) == set()


def test_no_blob_stays_of_a_reply_whose_job_is_deleted_while_it_is_written(tmp_path, monkeypatch):
    async def work(service):
        def pieces(*_):
            service.core.jobs.delete(job.id)
            yield b" " * (INLINE_BYTES + 1)

        monkeypatch.setattr("towline.coordinator.service.service.reply_pieces", pieces)
        job = await service.submit(b"{}", ChatBody(messages=[USER]), owner="", attached=False)
        await service._finish(service._writing.setdefault(job, job), None)
        return job.status

    with open_database(tmp_path, None) as engine:
        assert (in_service(engine, work), blobs_left(engine)) == ("cancelled", set())
