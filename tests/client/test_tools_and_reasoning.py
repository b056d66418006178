import json
from functools import partial

import pandas
import pytest

from tests.support.wired import AFTER_RESULT, CALL, GREETING, PARALLEL_CALLS, THINKING, THINKING_CALL, TOOLS
from towline.client import Client, Flow, Refused, Result, Step

MID_THOUGHT = 4  # tokens


@pytest.fixture
def client(wired):
    return Client(wired.url)


def called(calls):
    return tuple((call.name, call.arguments) for call in calls)


def test_a_reply_and_its_results_go_back_as_the_next_turn(client):
    result = client.wait(client.submit(THINKING_CALL.messages, tools=TOOLS))
    assert (result.reasoning, result.text) == (THINKING_CALL.reasoning, THINKING_CALL.content)
    assert called(result.tool_calls) == THINKING_CALL.calls
    assert 0 < result.usage.reasoning_tokens < result.usage.completion_tokens

    (call,) = result.tool_calls
    messages = [*THINKING_CALL.messages, result.message, call.result({"sky": "clear", "°C": 18})]
    answer = client.wait(client.submit(messages, tools=TOOLS))
    assert answer.text == AFTER_RESULT.content
    assert answer.usage.cached_tokens > result.usage.prompt_tokens
    assert messages[1] | {"refusal": None} == result.reply["choices"][0]["message"]
    assert messages[2] == {"role": "tool", "tool_call_id": call.id, "content": '{"sky": "clear", "°C": 18}'}


@pytest.mark.parametrize(
    ("prompt", "options"),
    [
        (THINKING_CALL.messages, {"tools": TOOLS}),
        (PARALLEL_CALLS.messages, {"tools": TOOLS, "n": 2}),
        ("Once upon", {"max_tokens": 3, "ignore_eos": True}),
    ],
    ids=["thinking", "only calls", "completion"],
)
def test_a_stream_has_all_that_the_result_has(client, prompt, options):
    id = client.submit(prompt, return_token_ids=True, prompt_logprobs=1, **options)
    pieces, result = list(client.stream(id)), client.wait(id)
    for choice in result.choices:
        own = [piece for piece in pieces if piece.index == choice.index]
        for field in ("text", "reasoning", "tool_calls", "token_ids", "prompt_token_ids"):
            assert [part for piece in own for part in getattr(piece, field)] == list(getattr(choice, field)), field
        assert len(choice.prompt_token_ids) == len(choice.prompt_logprobs) == result.usage.prompt_tokens
        assert all(id in at for id, at in zip(choice.prompt_token_ids[1:], choice.prompt_logprobs[1:], strict=True))
    assert sum(len(choice.token_ids) for choice in result.choices) == result.usage.completion_tokens
    assert [at for piece in pieces for at in piece.prompt_logprobs] == list(result.choices[0].prompt_logprobs)
    assert [piece.usage for piece in pieces] == [None] * (len(pieces) - 1) + [result.usage]


def test_a_reply_that_the_first_release_stored_is_read():
    choice = {"index": 0, "message": {"role": "assistant", "content": "Hi"}, "logprobs": None, "finish_reason": "stop"}
    result = Result(reply={"choices": [choice], "usage": {"prompt_tokens": 3, "completion_tokens": 1}})
    assert (result.message, result.tool_calls, result.usage.cached_tokens) == (choice["message"], (), 0)


def test_a_frame_gets_columns_for_reasoning_and_calls(client):
    frame = pandas.DataFrame({"q": [THINKING.prompt, CALL.prompt]})
    thinking, call = client.predict(frame, input_column="q", output_column="a", chat=True, tools=TOOLS).to_dict(
        "records"
    )
    assert (thinking["a"], thinking["a_reasoning"], thinking["a_tool_calls"]) == (
        THINKING.content,
        THINKING.reasoning,
        None,
    )
    assert (call["a"], call["a_error"], call["a_reasoning"]) == ("", None, None)
    assert [each["function"]["name"] for each in json.loads(call["a_tool_calls"])] == ["get_weather"]


def test_a_frames_own_column_of_reasoning_is_kept_and_an_earlier_runs_is_replaced(client):
    predict = partial(client.predict, input_column="q", output_column="a", chat=True)
    own = predict(predict({"q": [THINKING.prompt], "a_reasoning": ["mine"]}))
    assert (own["a_reasoning"], own["towline_a_reasoning"]) == (["mine"], [THINKING.reasoning])
    again = predict({"q": [GREETING.prompt], "a": ["old"], "a_error": [None], "a_reasoning": ["old"]})
    assert again == {"q": [GREETING.prompt], "a": [GREETING.content], "a_error": [None], "a_reasoning": [None]}


def test_every_batch_gets_the_same_columns_and_reasoning_alone_is_no_answer(client):
    predict = client.predictor(input_column="q", output_column="a", chat=True, max_tokens=MID_THOUGHT)
    plain, cut = predict({"q": [GREETING.prompt]}), predict({"q": [THINKING.prompt]})
    assert list(plain) == list(cut) == ["q", "a", "a_error", "a_reasoning"]
    answer, error, reasoning = (cut[name][0].as_py() for name in list(cut)[1:])
    assert answer is None and "reasoning" in error
    assert reasoning and THINKING.reasoning.startswith(reasoning)


def test_tools_beside_a_plain_prompt_are_refused_with_the_remedy(client):
    with pytest.raises(Refused, match="`tools` is only for a chat"):
        client.submit(CALL.prompt, tools=TOOLS)


def test_a_wrong_tool_choice_is_refused_before_any_job_is_made(client):
    newest = next(client.list(), None)
    client.predictor(input_column="q", output_column="a", chat=True, tools=TOOLS)
    with pytest.raises(Refused, match="absent"):
        choice = {"type": "function", "function": {"name": "absent"}}
        client.predictor(input_column="q", output_column="a", chat=True, tools=TOOLS, tool_choice=choice)
    assert next(client.list(), None) == newest


def test_a_flow_keeps_calls_and_never_takes_reasoning_for_an_empty_answer(client):
    asking = {"model": "wired", "chat": True}
    steps = {
        "first": Step(CALL.prompt, tools=TOOLS, **asking),
        "second": Step(lambda first: [*CALL.messages, first.message, first.tool_calls[0].result("Sun")], **asking),
        "whole": Step("{q}", max_tokens=MID_THOUGHT, whole=True, **asking),
        "text": Step("{q}", max_tokens=MID_THOUGHT, **asking),
    }
    (row,) = client.run(Flow(inputs="q", steps=steps), [THINKING.prompt])
    assert (called(row["first"].tool_calls), row["second"]) == (CALL.calls, AFTER_RESULT.content)
    assert row["whole"].reasoning and THINKING.reasoning.startswith(row["whole"].reasoning)
    assert (row.error.code, "text" in row) == ("only_reasoning", False)
