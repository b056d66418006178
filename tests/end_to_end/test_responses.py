import json

import openai
import pytest
from pydantic import BaseModel

from tests.support import wired as scripts
from tests.support.cluster import wait_for
from tests.support.responses import checked, events_of, gist
from tests.support.wired import AFTER_RESULT, CALL, GREETING, JSON_ANSWER, LONG_CALL, THINKING, THINKING_CALL

URL = "/v1/responses"
TOOLS = [{"type": "function"} | tool["function"] for tool in scripts.TOOLS]


@pytest.fixture(scope="module")
def client(wired):
    with openai.OpenAI(base_url=f"{wired.url}/v1", api_key="unused", max_retries=0) as client:
        yield client


def chat_of(cluster, response):
    return cluster.job(response.id)["request"]["messages"]


@pytest.mark.parametrize("script", scripts.SCRIPTS[:-1], ids=lambda script: script.prompt)
def test_a_stream_builds_the_response_that_is_retrieved_later(wired, script):
    events = events_of(wired.post(URL, {"input": script.prompt, "tools": TOOLS, "stream": True}))
    assert [event["sequence_number"] for event in events] == list(range(len(events)))
    assert [events[at]["type"] for at in (0, 1, -1)] == [
        "response.created",
        "response.in_progress",
        "response.completed",
    ]
    final = events[-1]["response"]
    expected = [("reasoning", script.reasoning), ("message", script.content)]
    expected += [("function_call", name) for name, _ in script.calls]
    assert [(kind, text.strip()) for kind, text in gist(final["output"])] == [each for each in expected if each[1]]
    assert [event["item"] for event in events if event["type"] == "response.output_item.done"] == final["output"]
    for item in final["output"]:
        deltas = [event["delta"] for event in events if "delta" in event and event["item_id"] == item["id"]]
        assert "".join(deltas) == (item.get("arguments") or item["content"][0]["text"])
    calls = [json.loads(item["arguments"]) for item in final["output"] if "arguments" in item]
    assert calls == [arguments for _, arguments in script.calls]
    assert (final["usage"]["output_tokens_details"]["reasoning_tokens"] > 0) == bool(script.reasoning)
    assert checked(wired.get(f"{URL}/{final['id']}")) | {"completed_at": 0} == final | {"completed_at": 0}
    assert events_of(wired.get(f"{URL}/{final['id']}?stream=true"))[-1]["response"]["output"] == final["output"]


def test_a_tool_round_trip_makes_one_chat_by_previous_id_by_items_and_by_references(wired, client):
    asked = {"model": "wired", "tools": TOOLS}
    with client.responses.stream(input=THINKING_CALL.prompt, instructions="Be brief.", **asked) as stream:
        first = stream.get_final_response()
    call = first.output[-1]
    result = [{"type": "function_call_output", "call_id": call.call_id, "output": "18 degrees"}]
    references = [{"type": "item_reference", "id": item.id} for item in first.output]
    answers = [
        client.responses.create(previous_response_id=first.id, input=result, **asked),
        client.responses.create(input=THINKING_CALL.messages + first.output + result, **asked),
        client.responses.create(input=THINKING_CALL.messages + references + result, **asked),
    ]
    function = {"name": "get_weather", "arguments": call.arguments}
    turn = {"role": "assistant", "content": first.output_text, "reasoning_content": first.output[0].content[0].text}
    for answer in answers:
        assert answer.output_text == AFTER_RESULT.content
        assert chat_of(wired, answer) == [
            *THINKING_CALL.messages,
            turn | {"tool_calls": [{"id": call.call_id, "type": "function", "function": function}]},
            {"role": "tool", "tool_call_id": call.call_id, "content": "18 degrees"},
        ]
    assert answers[-1].usage.input_tokens_details.cached_tokens > 0
    listed = checked(wired.get(f"{URL}/{answers[0].id}/input_items?order=asc"))["data"]
    assert [item["type"] for item in listed] == ["message", "reasoning", "message", "function_call", result[0]["type"]]
    paged = client.responses.input_items.list(answers[0].id, limit=2)
    assert [item.id for item in paged] == [item["id"] for item in reversed(listed)]


def test_structured_output_comes_after_the_reasoning(client):
    class Report(BaseModel):
        city: str
        degrees: int

    with client.responses.stream(model="wired", input=JSON_ANSWER.prompt, text_format=Report) as stream:
        response = stream.get_final_response()
    assert response.output_parsed == Report(city="Paris", degrees=18)
    assert response.output[0].content[0].text.strip() == JSON_ANSWER.reasoning


def test_a_chosen_tool_is_called(client):
    choice = {"type": "function", "name": "get_weather"}
    response = client.responses.create(model="wired", input=GREETING.prompt, tools=TOOLS, tool_choice=choice)
    assert [item.name for item in response.output] == ["get_weather"]


def test_a_custom_tool_gets_plain_text(wired):
    tools = [{"type": "custom", "name": "get_weather", "description": "Takes a city."}]
    events = events_of(wired.post(URL, {"input": CALL.prompt, "tools": tools, "stream": True}))
    [call] = events[-1]["response"]["output"]
    assert (call["type"], call["input"]) == ("custom_tool_call", "Paris")
    result = {"type": "custom_tool_call_output", "call_id": call["call_id"], "output": "Sun"}
    answer = checked(wired.post(URL, {"input": [*CALL.messages, call, result], "tools": tools}))
    assert gist(answer["output"]) == [("message", AFTER_RESULT.content)]
    assert len(checked(wired.get(f"{URL}/{answer['id']}/input_items"))["data"]) == 3


@pytest.mark.parametrize(("syntax", "definition"), [("regex", "a|b"), ("lark", 'start: "a" | B\nB: /b/')])
def test_a_custom_tools_grammar_is_enforced(wired, syntax, definition):
    format = {"type": "grammar", "syntax": syntax, "definition": definition}
    tools = [{"type": "custom", "name": "get_weather", "format": format}]
    response = checked(wired.post(URL, {"input": CALL.prompt, "tools": tools, "max_output_tokens": 200}))
    assert response["output"][0]["input"] in ("a", "b")


def test_logprobs_are_those_of_the_text_alone_whole_or_streamed(wired):
    body = {
        "input": THINKING_CALL.prompt,
        "tools": TOOLS,
        "include": ["message.output_text.logprobs"],
        "top_logprobs": 2,
    }
    events = events_of(wired.post(URL, body | {"stream": True}))
    [part] = checked(wired.get(f"{URL}/{events[0]['response']['id']}"))["output"][1]["content"]
    assert "".join(token["token"] for token in part["logprobs"]).strip() == THINKING_CALL.content
    assert {len(token["top_logprobs"]) for token in part["logprobs"]} == {2}
    deltas = [event for event in events if event["type"] == "response.output_text.delta"]
    assert [token for event in deltas for token in event["logprobs"]] == part["logprobs"]


def test_a_response_that_is_cut_short_is_incomplete(wired):
    body = {"input": THINKING.prompt, "max_output_tokens": 4}
    last = events_of(wired.post(URL, body | {"stream": True}))[-1]
    assert last["type"] == "response.incomplete"
    for response in (last["response"], checked(wired.post(URL, body))):
        assert (response["status"], response["incomplete_details"]) == ("incomplete", {"reason": "max_output_tokens"})
        assert [(item["type"], item["status"]) for item in response["output"]] == [("reasoning", "incomplete")]


def test_errors_about_the_model_name_the_fields_of_this_api(wired):
    error = wired.post(URL, {"input": "Hi", "max_output_tokens": scripts.CONTEXT, "truncation": "auto"}).json()["error"]
    assert (error["code"], error["param"]) == ("context_length_exceeded", "input")
    assert "`max_output_tokens`" in error["message"] and "`truncation" in error["message"]
    assert "compact` is not supported" in wired.post(f"{URL}/compact", {}).json()["error"]["message"]
    format = {"type": "json_schema", "name": "set", "schema": {"type": "array", "uniqueItems": True}}
    assert (
        wired.post(URL, {"input": "Hi", "text": {"format": format}}).json()["error"]["param"].startswith("text.format")
    )


@pytest.mark.parametrize("stream", [False, True])
def test_nothing_stays_of_a_response_that_is_not_to_be_stored(wired, stream):
    answer = wired.post(URL, {"input": GREETING.prompt, "store": False, "stream": stream})
    response = events_of(answer)[-1]["response"] if stream else checked(answer)
    assert gist(response["output"]) == [("message", GREETING.content)]
    assert wired.get(f"{URL}/{response['id']}").status_code == 404
    wait_for(lambda: wired.get(f"/jobs/{response['id']}").status_code == 404, "its job to be deleted")


def test_a_deleted_response_cannot_be_continued_but_its_successor_can(wired, client):
    first = client.responses.create(model="wired", input=GREETING.prompt)
    second = client.responses.create(model="wired", input=THINKING.prompt, previous_response_id=first.id)
    client.responses.delete(first.id)
    with pytest.raises(openai.BadRequestError, match="deleted") as refused:
        client.responses.create(model="wired", input="And?", previous_response_id=first.id)
    assert refused.value.code == "previous_response_not_found"
    third = client.responses.create(model="wired", input=GREETING.prompt, previous_response_id=second.id)
    assert [message["role"] for message in chat_of(wired, third)] == ["user", "assistant"] * 2 + ["user"]


def test_a_background_response_can_be_cancelled_and_deleted(wired, client):
    queued = checked(wired.post(URL, {"model": "absent", "input": "Hi", "background": True}))
    id = queued["id"]
    assert queued["status"] == client.responses.retrieve(id).status == "queued"
    assert "has not ended" in wired.post(URL, {"input": "And?", "previous_response_id": id}).json()["error"]["message"]
    with client.responses.retrieve(id, stream=True) as stream:
        assert checked(wired.post(f"{URL}/{id}/cancel"))["status"] == "cancelled"
        with pytest.raises(openai.APIError, match="cancelled"):
            list(stream)
    assert events_of(wired.get(f"{URL}/{id}?stream=true"))[-1]["code"] == "cancelled"
    client.responses.delete(id)
    paths = [f"{URL}/{id}", f"{URL}/{id}/input_items", f"/jobs/{id}"]
    assert [wired.get(path).status_code for path in paths] == [404] * 3


def test_background_responses_wait_for_their_model_and_outlive_reader_and_coordinator(cluster, wired_model):
    cluster.start_coordinator()
    too_long = checked(cluster.post(URL, {"input": "Hi", "max_output_tokens": scripts.CONTEXT, "background": True}))
    cluster.start_pipeline(wired_model, 1, "--served-name", "wired")
    failed = events_of(cluster.get(f"{URL}/{too_long['id']}?stream=true"))[-1]
    assert (failed["type"], failed["response"]["error"]["param"]) == ("response.failed", "input")
    assert checked(cluster.get(f"{URL}/{too_long['id']}")) == failed["response"]

    with openai.OpenAI(base_url=f"{cluster.url}/v1", api_key="unused") as client:
        with client.responses.create(
            model="wired", input=LONG_CALL.prompt, tools=TOOLS, background=True, stream=True
        ) as stream:
            early = [event.to_dict() for _, event in zip(range(6), stream, strict=False)]
        id = early[0]["response"]["id"]
        later = events_of(cluster.get(f"{URL}/{id}?stream=true&starting_after=5"))
        cluster.coordinator.kill()
        cluster.start_coordinator()
        again = events_of(cluster.get(f"{URL}/{id}?stream=true"))
        assert again[:-1] == early + later[:-1]
        with client.responses.stream(response_id=id, starting_after=5) as stream:
            call = stream.get_final_response().output[-1]
        assert json.loads(call.arguments) == LONG_CALL.calls[0][1]
        result = [{"type": "function_call_output", "call_id": call.call_id, "output": "Saved."}]
        answer = client.responses.create(model="wired", previous_response_id=id, input=result, tools=TOOLS)
    assert answer.output_text == AFTER_RESULT.content
    assert chat_of(cluster, answer)[1]["tool_calls"][0]["id"] == call.call_id
