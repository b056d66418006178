"""The Messages API, through the `anthropic` package, on the wired model."""

import anthropic
import pydantic
import pytest

from tests.support import wired as scripts
from tests.support.wired import AFTER_RESULT, CALL, GREETING, THINKING, THINKING_CALL

TOOLS = [
    {"name": function["name"], "description": function["description"], "input_schema": function["parameters"]}
    for function in (tool["function"] for tool in scripts.TOOLS)
]


@pytest.fixture(scope="module")
def client(wired):
    options = {"api_key": "unused", "max_retries": 0, "timeout": 120, "_strict_response_validation": True}
    with anthropic.Anthropic(base_url=wired.url, **options) as client:
        yield client


@pytest.fixture(params=["whole", "streamed"])
def ask(request, client):
    def ask(messages, api=client.messages, **fields):
        fields = {"model": "wired", "max_tokens": 400, "messages": messages} | fields
        if request.param == "whole":
            return api.create(**fields)
        with api.stream(**fields) as stream:
            return stream.get_final_message()

    return ask


def said(message):
    """Each block's type, with its text or its call."""
    return [
        (block.type, (block.name, block.input) if block.type == "tool_use" else getattr(block, block.type))
        for block in message.content
    ]


def expected(script):
    blocks = [("thinking", script.reasoning), ("text", script.content), *(("tool_use", call) for call in script.calls)]
    return [block for block in blocks if block[1]]


def after_the_call(messages, reply):
    results = [{"type": "tool_result", "tool_use_id": reply.content[-1].id, "content": "Sunny."}]
    return [*messages, {"role": "assistant", "content": reply.content}, {"role": "user", "content": results}]


def prompt_tokens(message):
    return message.usage.input_tokens + message.usage.cache_read_input_tokens


@pytest.mark.parametrize("script", [THINKING, scripts.PARALLEL_CALLS], ids=lambda each: each.prompt)
def test_thinking_text_and_calls_come_as_blocks(ask, script):
    reply = ask(script.messages, tools=TOOLS)
    assert said(reply) == expected(script)
    assert reply.stop_reason == ("tool_use" if script.calls else "end_turn")
    assert len({block.id for block in reply.content if block.type == "tool_use"}) == len(script.calls)
    assert bool(reply.usage.output_tokens_details.thinking_tokens) == bool(script.reasoning)


def test_a_stream_opens_and_closes_each_block_in_turn(client):
    events = client.messages.create(
        model="wired", max_tokens=99, messages=THINKING_CALL.messages, tools=TOOLS, stream=True
    )
    steps = [
        (getattr(each, "index", None), each.delta.type if "block_delta" in each.type else each.type) for each in events
    ]
    deltas = [["thinking_delta", "signature_delta"], ["text_delta"], ["input_json_delta"]]
    blocks = [
        (n, kind) for n, each in enumerate(deltas) for kind in ("content_block_start", *each, "content_block_stop")
    ]
    merged = [step for step, before in zip(steps, [None, *steps], strict=False) if step != before]
    assert merged == [(None, "message_start"), *blocks, (None, "message_delta"), (None, "message_stop")]


@pytest.mark.parametrize("display", ["summarized", "omitted"])
def test_a_round_trip_takes_the_thinking_back_and_reads_it_from_the_cache(ask, client, display):
    fields = {"tools": TOOLS, "thinking": {"type": "adaptive", "display": display}}
    first = ask(THINKING_CALL.messages, **fields)
    assert said(first)[0] == ("thinking", "" if display == "omitted" else THINKING_CALL.reasoning)
    history = after_the_call(THINKING_CALL.messages, first)
    second = ask(history, **fields)
    assert (said(second), second.stop_reason) == (expected(AFTER_RESULT), "end_turn")
    assert second.usage.cache_read_input_tokens >= prompt_tokens(first) + first.usage.output_tokens - 17  # whole blocks
    assert client.messages.count_tokens(model="wired", messages=history, **fields).input_tokens == prompt_tokens(second)


@pytest.mark.parametrize(
    ("script", "choice"),
    [
        (GREETING, {"type": "any"}),
        (GREETING, {"type": "tool", "name": "get_weather"}),
        (scripts.PARALLEL_CALLS, {"type": "auto", "disable_parallel_tool_use": True}),
    ],
)
def test_tool_choice_forces_a_call_or_allows_only_one(ask, script, choice):
    reply = ask(script.messages, tools=TOOLS, tool_choice=choice)
    assert (said(reply), reply.stop_reason) == (expected(CALL), "tool_use")


@pytest.mark.parametrize("stream", [False, True])
def test_the_packages_tool_runner_does_without_its_thread(client, stream):
    asked = []

    @anthropic.beta_tool
    def get_weather(city: str) -> str:
        """The weather in a city."""
        asked.append(city)
        return "Sunny."

    fields = {"model": "wired", "max_tokens": 99, "messages": CALL.messages, "tools": [get_weather], "stream": stream}
    assert said(client.beta.messages.tool_runner(**fields).until_done()) == expected(AFTER_RESULT)
    assert asked == ["Paris"]


def test_tool_choice_none_gives_no_call(ask):
    reply = ask(CALL.messages, tools=TOOLS, tool_choice={"type": "none"}, max_tokens=40)
    assert "tool_use" not in {reply.stop_reason, *(block.type for block in reply.content)}


def test_thinking_is_switched_and_effort_reaches_the_template(ask, client):
    enabled = ask(THINKING.messages, thinking={"type": "enabled", "budget_tokens": 1024}, max_tokens=2000)
    assert said(enabled) == expected(THINKING)
    plain = client.messages.count_tokens(model="wired", messages=THINKING.messages)
    assert prompt_tokens(enabled) > plain.input_tokens
    disabled = ask(THINKING.messages, thinking={"type": "disabled"}, output_config={"effort": "high"})
    assert said(disabled) == [("text", THINKING.content)]


def test_structured_output_follows_the_thinking(client):
    class Weather(pydantic.BaseModel):
        city: str
        degrees: int

    reply = client.messages.parse(
        model="wired", max_tokens=99, messages=scripts.JSON_ANSWER.messages, output_format=Weather
    )
    assert (reply.content[0].type, reply.parsed_output) == ("thinking", Weather(city="Paris", degrees=18))


def test_a_stop_sequence_is_named(ask):
    reply = ask(GREETING.messages, stop_sequences=["never", " can"])
    assert (said(reply), reply.stop_reason, reply.stop_sequence) == ([("text", "Hello! How")], "stop_sequence", " can")


def test_a_prefill_is_continued(ask):
    assert said(ask([*GREETING.messages, {"role": "assistant", "content": "Hello!"}])) == [("text", " How can I help?")]


def test_a_call_that_is_cut_off_is_text_and_no_tokens_are_no_blocks(ask):
    reply = ask(CALL.messages, tools=TOOLS, max_tokens=5)
    assert (reply.stop_reason, reply.usage.output_tokens) == ("max_tokens", 5)
    assert [block.type for block in reply.content] == ["text"] and CALL.text.startswith(reply.content[0].text)
    nothing = ask(GREETING.messages, max_tokens=0)
    assert (nothing.content, nothing.stop_reason) == ([], "max_tokens")


def test_a_reply_ends_with_the_context_and_a_longer_prompt_is_counted_but_refused(client, served):
    client = client.with_options(base_url=served.url)  # whose context is quick to fill
    context = served.get("/v1/models/tiny").json()["max_model_len"]

    def padded(num_tokens):
        return {"model": "tiny", "system": "\x01" * num_tokens, "messages": GREETING.messages}

    room = context - client.messages.count_tokens(**padded(1)).input_tokens + 1
    reply = client.messages.create(max_tokens=32000, extra_body={"temperature": 0}, **padded(room - 2))
    assert (reply.stop_reason, reply.usage.output_tokens) == ("model_context_window_exceeded", 2)
    assert client.messages.count_tokens(**padded(room + context)).input_tokens == 2 * context
    for num_tokens in (room, room + context):
        with pytest.raises(anthropic.BadRequestError) as refusal:
            client.messages.create(max_tokens=32000, stream=True, **padded(num_tokens))
        assert refusal.value.body["error"]["message"].startswith("prompt is too long: ")


def test_claude_codes_requests_are_served_and_share_their_prefix(ask, client):
    def turn(messages, nonce):
        cached = {"cache_control": {"type": "ephemeral", "ttl": "1h"}}
        system = [f"x-anthropic-billing-header: cc_version=2.1.245.{nonce}; cch={nonce};", "You are a coding agent."]
        draft = {"$schema": "https://json-schema.org/draft/2020-12/schema"}
        return ask(
            messages,
            api=client.beta.messages,
            betas=["claude-code-20250219", "context-management-2025-06-27"],
            max_tokens=32000,
            system=[{"type": "text", "text": text} | cached for text in system],
            tools=[tool | {"input_schema": tool["input_schema"] | draft} | cached for tool in TOOLS],
            metadata={"user_id": '{"session_id": "1"}'},
            thinking={"type": "adaptive"},
            output_config={"effort": "xhigh"},
            context_management={"edits": [{"type": "clear_thinking_20251015", "keep": "all"}]},
            extra_body={"safeguards": [{"type": "dangerous_tool_use"}]},
        )

    opening = [*THINKING_CALL.messages, {"role": "system", "content": "No skills."}]
    first = turn(opening, "2ef")
    assert said(first) == expected(THINKING_CALL)
    second = turn([*after_the_call(opening, first), {"role": "system", "content": "900 tokens left."}], "0a9")
    assert said(second) == expected(AFTER_RESULT)
    assert second.usage.cache_read_input_tokens >= prompt_tokens(first)


def test_every_error_has_anthropics_shape(wired):
    body = {"max_tokens": 5, "messages": GREETING.messages}
    format = {"type": "json_schema", "schema": {"type": "array", "uniqueItems": True}}
    wrong_tool = {"tools": TOOLS, "tool_choice": {"type": "tool", "name": "absent"}}
    for response, status, kind, named in [
        (wired.post("/v1/messages", data="{"), 400, "invalid_request", "JSON"),
        (wired.post("/v1/messages", body | {"temperature": 9}), 400, "invalid_request", "`temperature`"),
        (wired.post("/v1/messages", body | {"stop_sequences": ["a" * 20000]}), 400, "invalid_request", "`stop_seq"),
        (
            wired.post("/v1/messages", body | {"output_config": {"format": format}}),
            400,
            "invalid_request",
            "uniqueItems",
        ),
        (wired.post("/v1/messages", body | wrong_tool), 400, "invalid_request", "absent"),
        (wired.post("/v1/messages", body, headers={"Sec-Fetch-Site": "cross-site"}), 403, "permission", "origin"),
        (wired.post("/v1/messages", body | {"model": "other"}), 404, "not_found", "wired"),
        (wired.post("/v1/messages/count_tokens", body), 400, "invalid_request", "`max_tokens`"),
        (wired.post("/v1/messages/batches", {}), 404, "not_found", "/v1/messages/batches"),
        (wired.get("/v1/messages"), 405, "invalid_request", "GET"),
    ]:
        error = anthropic.types.ErrorResponse.model_validate(response.json()).error
        assert (response.status_code, error.type) == (status, f"{kind}_error")
        assert named in error.message and "response_format" not in error.message
