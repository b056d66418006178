"""Tool calls and reasoning with the official `openai` package, on the wired model's two stages."""

import json
import uuid
from contextlib import closing

import openai
import pytest
from pydantic import BaseModel

from tests.support import wired as scripts
from tests.support.batches import ended, openai_client, read_lines, request_line, start_batch
from tests.support.replies import calls_of, joined_chat
from tests.support.wired import TOOLS
from towline.client.routes import Routes, follow
from towline.comm.frames import BLOCK_SIZE
from towline.coordinator.store.files import INLINE_BYTES

CHAT = "/v1/chat/completions"
WEATHER = {"type": "function", "function": {"name": "get_weather"}}


@pytest.fixture(scope="module")
def client(wired):
    with openai_client(wired) as client:
        yield client


@pytest.fixture
def ask(client):
    """The reasoning, content, calls and finish reason of a reply, which its stream must give too."""

    def ask(messages, **options):
        request = {"model": "wired", "messages": messages, "max_tokens": 200} | options
        whole = client.chat.completions.create(**request)
        with client.chat.completions.stream(**request) as stream:
            joined = stream.until_done().current_completion_snapshot
        (said,) = {parts(choice.model_dump()) for choice in whole.choices + joined.choices}
        assert len(whole.choices) == len(joined.choices) == options.get("n", 1)
        return said

    return ask


def parts(choice):
    message = choice["message"]
    return message.get("reasoning_content"), message["content"], repr(calls_of(message)), choice["finish_reason"]


def expected(script, **changes):
    said = {"reasoning": script.reasoning or None, "content": script.content or None, "calls": script.calls} | changes
    return said["reasoning"], said["content"], repr(said["calls"]), "tool_calls" if said["calls"] else "stop"


@pytest.mark.parametrize("script", [scripts.THINKING, scripts.PARALLEL_CALLS, scripts.CUT_OFF_CALL])
def test_reasoning_content_and_calls_are_apart_and_a_cut_off_call_is_text(ask, script):
    assert ask(script.messages, tools=TOOLS) == expected(script)


def test_each_choice_has_its_own_calls(ask):
    assert ask(scripts.CALL.messages, tools=TOOLS, n=2, logprobs=True) == expected(scripts.CALL)


def test_a_call_that_max_tokens_cuts_off_is_text(ask):
    _, content, calls, reason = ask(scripts.LONG_CALL.messages, tools=TOOLS, max_tokens=30)
    assert (calls, reason) == ("()", "length")
    assert scripts.LONG_CALL.text.startswith(content) and '"path": "a.py"' in content


def test_tool_choice_none_gives_no_call(ask):
    assert ask(scripts.CALL.messages, tools=TOOLS, tool_choice="none")[2:] == ("()", "stop")


@pytest.mark.parametrize("choice", ["required", WEATHER], ids=["required", "named"])
def test_a_forced_call_comes_after_the_thinking(ask, choice):
    called = expected(scripts.THINKING, content=None, calls=scripts.CALL.calls)
    assert ask(scripts.THINKING.messages, tools=TOOLS, tool_choice=choice) == called


def test_without_parallel_calls_there_is_one(ask):
    assert ask(scripts.PARALLEL_CALLS.messages, tools=TOOLS, parallel_tool_calls=False) == expected(scripts.CALL)


class Weather(BaseModel):
    city: str


class Report(BaseModel):
    city: str
    degrees: int


def test_parse_gives_strict_arguments_and_structured_output_after_the_thinking(client):
    request = {"model": "wired", "max_tokens": 200}
    tools = [openai.pydantic_function_tool(Weather, name="get_weather")]
    with client.chat.completions.stream(**request, messages=scripts.PARALLEL_CALLS.messages, tools=tools) as stream:
        done = [event.parsed_arguments for event in stream if event.type == "tool_calls.function.arguments.done"]
    (choice,) = client.chat.completions.parse(**request, messages=scripts.PARALLEL_CALLS.messages, tools=tools).choices
    cities = [Weather(city="Paris"), Weather(city="Zürich")]
    assert done == [call.function.parsed_arguments for call in choice.message.tool_calls] == cities
    reply = client.chat.completions.parse(**request, messages=scripts.JSON_ANSWER.messages, response_format=Report)
    message = reply.choices[0].message
    assert (message.reasoning_content, message.parsed) == ("Two fields will do.", Report(city="Paris", degrees=18))


def test_strict_holds_arguments_to_their_schema_against_the_models_wish(ask):
    schema = TOOLS[0]["function"]["parameters"] | {"properties": {"city": {"enum": ["Oslo"]}}}
    tools = [{"type": "function", "function": {"name": "get_weather", "parameters": schema, "strict": True}}]
    held = expected(scripts.CALL, calls=(("get_weather", {"city": "Oslo"}),))
    assert ask(scripts.CALL.messages, tools=tools) == held


def test_thinking_is_apart_without_tools_and_can_be_switched_off(ask):
    assert ask(scripts.THINKING.messages) == expected(scripts.THINKING)
    off = {"chat_template_kwargs": {"enable_thinking": False}}
    assert ask(scripts.THINKING.messages, extra_body=off) == expected(scripts.THINKING, reasoning=None)


def test_a_last_message_from_the_assistant_is_continued(ask):
    messages = [*scripts.GREETING.messages, {"role": "assistant", "content": "Hello! How"}]
    assert ask(messages, extra_body={"continue_final_message": True}) == (None, " can I help?", "()", "stop")


def test_an_agents_ten_turns_compute_only_what_is_new_and_the_last_partial_block(client):
    """Replies go back as the package holds them. The template writes them as the model did, reasoning included."""
    messages, num_computed = [{"role": "system", "content": uuid.uuid4().hex}], None
    for script in [scripts.THINKING_CALL, scripts.PARALLEL_CALLS, scripts.LONG_CALL, scripts.CALL, scripts.CALL]:
        messages += script.messages
        for said in (script, scripts.AFTER_RESULT):
            reply = client.chat.completions.create(model="wired", messages=messages, tools=TOOLS)
            (choice,), usage = reply.choices, reply.usage
            assert parts(choice.model_dump()) == expected(said)
            assert (usage.completion_tokens_details.reasoning_tokens > 0) == bool(said.reasoning)
            cached = usage.prompt_tokens_details.cached_tokens
            assert num_computed is None or cached == num_computed - num_computed % BLOCK_SIZE
            num_computed = usage.total_tokens - 1  # the EOS was sampled, and never computed
            calls = choice.message.tool_calls or []
            messages += [
                choice.message,
                *({"role": "tool", "tool_call_id": call.id, "content": "18"} for call in calls),
            ]


def test_a_jobs_events_join_to_its_result_from_wherever_they_are_resumed(wired):
    job = wired.submit(messages=scripts.THINKING_CALL.messages, tools=TOOLS, n=2, return_token_ids=True)
    with closing(follow(Routes(wired.url), job)) as events:
        *events, end = [event for event in events if event.name != "status"]
    result = {key: value for key, value in end.data["result"].items() if key != "usage"}
    assert [parts(choice) for choice in result["choices"]] == [expected(scripts.THINKING_CALL)] * 2
    for count in {1, len(events) // 2 or 1, len(events)}:
        lines = wired.get(f"/jobs/{job}/events", headers={"Last-Event-ID": events[count - 1].id}).content.splitlines()
        *rest, _ = [json.loads(line[6:]) for line in lines if line.startswith(b"data: ")]
        assert joined_chat([event.data for event in events[:count]] + rest) == result


def test_a_batch_has_calls_and_sums_its_replies_usage_even_of_a_long_one(client):
    asked = [(scripts.THINKING_CALL, {"logprobs": True, "top_logprobs": 20, "n": 8}), (scripts.THINKING, {})]
    client.chat.completions.create(model="wired", messages=scripts.CALL.messages, tools=TOOLS, max_tokens=1)  # to cache
    bodies = [{"model": "wired", "messages": script.messages, "tools": TOOLS} | more for script, more in asked]
    content = b"\n".join(request_line(f"r{number}", CHAT, **body) for number, body in enumerate(bodies))
    batch = ended(client, start_batch(client, content, CHAT))
    replies = [line["response"]["body"] for line in read_lines(client, batch.output_file_id)]
    assert [parts(reply["choices"][-1]) for reply in replies] == [expected(script) for script, _ in asked]
    assert len(json.dumps(replies[0], separators=(",", ":"))) > INLINE_BYTES
    cached = sum(reply["usage"]["prompt_tokens_details"]["cached_tokens"] for reply in replies)
    reasoning = sum(reply["usage"]["completion_tokens_details"]["reasoning_tokens"] for reply in replies)
    assert batch.usage.input_tokens_details.cached_tokens == cached > 0
    assert batch.usage.output_tokens_details.reasoning_tokens == reasoning > 0


def test_a_model_is_listed_with_its_dialect(wired):
    (model,) = wired.get("/v1/models").json()["data"]
    assert (model["tool_parser"], model["recommended_sampling"]) == ("hermes", {})
