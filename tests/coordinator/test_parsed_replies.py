"""Reasoning, calls and token ids in a reply: the same whether it is whole, in slices, streamed or resumed."""

import json
import random
from unittest import mock

import pytest
from msgspec.structs import replace
from openai.lib.streaming.chat import ChatCompletionStreamState
from openai.types.chat import ChatCompletionChunk

from tests.support import wired
from tests.support.replies import calls_of, joined_chat
from tests.support.tokenizers import model_of
from tests.support.world import deltas_of
from towline.comm.frames import NewSequence
from towline.comm.messages import Token
from towline.coordinator.dialects.registry import DIALECTS, REASONING
from towline.coordinator.dialects.reply_format import make_format
from towline.coordinator.protocol import replies
from towline.coordinator.protocol.bodies import parse_body
from towline.coordinator.protocol.job import Job
from towline.coordinator.protocol.job_spec import make_spec
from towline.coordinator.protocol.replies import ChatOpener, ChunkWriter, chunk, whole_reply
from towline.pipeline.checkpoint.checkpoint import Checkpoint
from towline.pipeline.model.metadata import read_metadata
from towline.pipeline.sampling.output import SequenceOutput

FORMAT = make_format(DIALECTS["hermes"], REASONING["think"], {"get_weather": {}, "write_file": {}})
PHRASES = [*wired.MARKS, *(script.text for script in wired.SCRIPTS), "\n", " ", " .", "🍵", "<tool", "<|im_start|>"]


@pytest.fixture(scope="module")
def model(wired_model):
    return model_of(read_metadata(Checkpoint(str(wired_model))), clean_up_spaces=True)


def job_that_says(model, texts, draw=None, **body):
    """Each text or list of ids is a choice's, and goes through the last stage's logic, a few tokens at a time."""
    draw = draw or random.Random(0)
    job = Job(id="job", model=model.name, created=0)
    body = {"messages": wired.GREETING.messages, "stream": "best_of" not in body, "n": len(texts)} | body
    job.set_spec(replace(make_spec(parse_body(body), model), reply_format=FORMAT))
    lease, speaking = job.lease(max_length=wired.CONTEXT), []
    for state, text in zip(lease.sequences, texts, strict=True):
        output = SequenceOutput(NewSequence(0, job.id, lease.sampling, state), model.metadata, None)
        output.add_prompt_logprobs([token(output.tokens[at]) for at in output.unscored(len(output.tokens))])
        ids = model.encode(text) if isinstance(text, str) else text
        speaking.append((output, iter([*ids, *model.metadata.eos_ids])))
    while speaking:
        output, ids = speaker = draw.choice(speaking)
        for _ in range(draw.choice([1, 1, 2, 5, 40])):
            if output.ending is None:
                output.add_sample(token(next(ids)))
        if delta := output.take_delta():
            job.record(delta)
        if output.ending:
            speaking.remove(speaker)
    return job


def token(id):
    return Token(id, -id / 4, [(7, -0.5), (8, -1.0)], rank=9)


def streamed(job, choices):
    opener = ChatOpener(may_call=True)
    return plain([chunk(job, [part]) for choice in choices for part in opener.parts(choice)])


def plain(value):
    return json.loads(json.dumps(value))


def only_choice(model, text, **body):
    (choice,) = whole_reply(job_that_says(model, [text], **body), model)["choices"]
    return choice


def random_job(model, draw):
    def ids():
        texts = [model.encode(phrase) for phrase in draw.choices(PHRASES, k=draw.randint(0, 3))]
        return [id for text in texts for id in draw.choice([text, text, text, text[1:], text[:-1]])]

    options = {
        "logprobs": True,
        "return_token_ids": True,
        "prompt_logprobs": 1,
        "skip_special_tokens": False,
        "max_tokens": draw.randint(1, 60),
        "stop": draw.choice(["</tool_call>", 'ty": "Z', "aves sc", "\n\n"]),
    }
    body = {name: value for name, value in options.items() if draw.random() < 0.3}
    return job_that_says(model, [ids() for _ in range(draw.randint(1, 3))], draw, **body)


def test_a_stream_joins_to_the_whole_reply_however_it_is_cut_resumed_or_sliced(model):
    draw, reasons = random.Random(0), set()
    for _ in range(120):
        job = random_job(model, draw)
        whole = plain(whole_reply(job, model))
        reasons |= {choice["finish_reason"] for choice in whole["choices"]}
        writer = ChunkWriter(job, model)
        expected = {key: value for key, value in whole.items() if key != "usage"}
        assert joined_chat(streamed(job, writer.write_all(deltas_of(job)))) == expected
        assert replies.usage(job, writer.num_reasoning_tokens) == whole["usage"]

        first = ChunkWriter(job, model)
        before = first.write_all(deltas_of(job)[: draw.randint(0, len(job.log))])
        stored = job.transcript()
        job.set_spec(job.spec)
        job.restore(stored)  # as a restarted coordinator has it
        with mock.patch.object(replies, "SLICE_COST", draw.randint(8, 200)):
            assert json.loads(b"".join(replies.reply_pieces(job, model))) == whole
            second = ChunkWriter(job, model, first.position)
            later = [second.write_all(deltas) for deltas in replies.log_slices(job, 0, len(job.log))]
        assert joined_chat(plain([chunk(job, choices) for choices in [before, *later]])) == expected
    assert reasons == {"stop", "length", "tool_calls"}


@pytest.mark.parametrize("at_once", [False, True])
def test_the_openai_stream_helper_ends_each_call_once_and_counts_each_logprob_once(model, at_once):
    scripts = [wired.THINKING_CALL, wired.PARALLEL_CALLS, wired.GREETING]
    job = job_that_says(model, [script.text for script in scripts], logprobs=True, stream=not at_once)
    state = ChatCompletionStreamState()
    chunks = streamed(job, ChunkWriter(job, model).write_all(deltas_of(job)))
    events = [event for each in chunks for event in state.handle_chunk(ChatCompletionChunk(**each))]
    done = [event.arguments for event in events if event.type == "tool_calls.function.arguments.done"]
    assert sorted(json.loads(arguments)["city"] for arguments in done) == ["Paris", "Paris", "Zürich"]
    for whole, joined in zip(whole_reply(job, model)["choices"], state.get_final_completion().choices, strict=True):
        assert (joined.message.content, joined.finish_reason) == (whole["message"]["content"], whole["finish_reason"])
        assert calls_of(joined.message.model_dump()) == calls_of(whole["message"])
        assert len(joined.logprobs.content) == len(whole["logprobs"]["content"])
    for each in chunks:
        assert sum(bool(value) for key, value in each["choices"][0]["delta"].items() if key != "role") <= 1


@pytest.mark.parametrize("script", wired.SCRIPTS, ids=lambda script: script.prompt)
@pytest.mark.parametrize("skip_special_tokens", [True, False])
def test_marks_that_are_special_tokens_are_read_and_arguments_keep_their_spaces(model, script, skip_special_tokens):
    choice = only_choice(model, script.text, skip_special_tokens=skip_special_tokens)
    message = choice["message"]
    assert (message["content"], message.get("reasoning_content")) == (script.content or None, script.reasoning or None)
    assert (calls_of(message), choice["finish_reason"]) == (script.calls, "tool_calls" if script.calls else "stop")


def test_a_second_call_that_is_cut_off_is_text_and_the_first_is_kept(model):
    ids = model.encode(wired.PARALLEL_CALLS.text)
    choice = only_choice(model, ids, max_tokens=len(ids) - 4)
    assert (calls_of(choice["message"]), choice["finish_reason"]) == (wired.CALL.calls, "length")
    assert choice["message"]["content"] == model.decode(ids[len(model.encode(wired.CALL.text + "\n")) : -4])


def test_half_a_call_of_a_cancelled_job_is_given_once_as_text(model):
    job = job_that_says(model, [wired.CUT_OFF_CALL.text, "Hi"])
    deltas = [replace(delta, ending=None) for delta in deltas_of(job)]
    writer = ChunkWriter(job, model)
    assert "".join(choice["delta"].get("content", "") for choice in writer.write_all(deltas)) == "Hi"
    before = writer.position
    (held,) = writer.write_held()
    assert (held["delta"], held["finish_reason"]) == ({"content": wired.CUT_OFF_CALL.text}, None)
    for seen, rest in ((before, [held]), (writer.position, [])):
        resumed = ChunkWriter(job, model, seen)
        assert resumed.write_all(deltas) + resumed.write_held() == rest


def test_a_stop_at_a_mark_keeps_what_came_before_and_is_not_sent(model):
    closed = only_choice(model, wired.PARALLEL_CALLS.text, stop="</tool_call>")
    assert (calls_of(closed["message"]), closed["stop_reason"]) == (wired.CALL.calls, "</tool_call>")
    (id,) = model.encode("<tool_call>")
    unopened = only_choice(model, wired.LONG_CALL.text, stop_token_ids=[id])
    assert (unopened["message"]["content"], unopened["stop_reason"]) == ("Writing it.\n", id)


def test_other_special_tokens_are_shown_on_request_but_never_the_last(model):
    text = "a<|im_start|>b<|im_start|>c"
    assert only_choice(model, text)["message"]["content"] == "abc"
    assert only_choice(model, text, skip_special_tokens=False)["message"]["content"] == text
    assert only_choice(model, text, skip_special_tokens=False, stop="start")["message"]["content"] == "a<|im_"


def test_call_ids_differ_by_choice_and_call(model):
    reply = whole_reply(job_that_says(model, [wired.PARALLEL_CALLS.text] * 2), model)
    assert len({call["id"] for choice in reply["choices"] for call in choice["message"]["tool_calls"]}) == 4


@pytest.mark.parametrize("slice_cost", [replies.SLICE_COST, 10])
def test_reasoning_tokens_are_counted_with_their_marks_in_every_choice_that_was_sampled(model, slice_cost):
    job = job_that_says(model, [wired.THINKING.text, wired.THINKING.text, "Hi"], n=1, best_of=3)
    with mock.patch.object(replies, "SLICE_COST", slice_cost):
        usage = json.loads(b"".join(replies.reply_pieces(job, model)))["usage"]
    thought = model.encode(f"<think>\n{wired.THINKING.reasoning}\n</think>")
    assert usage["completion_tokens_details"] == {"reasoning_tokens": 2 * len(thought)}


@pytest.mark.parametrize("stop", ["How can", "w can I", "never"])
def test_token_ids_hold_the_stop_or_the_eos_each_with_its_logprob(model, stop):
    job = job_that_says(model, [wired.GREETING.text], stop=stop, return_token_ids=True, logprobs=True)
    reply = whole_reply(job, model)
    (choice,) = reply["choices"]
    sampled = model.encode(wired.GREETING.text + "<|im_end|>")[: reply["usage"]["completion_tokens"]]
    assert choice["token_ids"] == sampled
    assert [entry["logprob"] for entry in choice["logprobs"]["content"]] == [-id / 4 for id in sampled]
    said = "".join(entry["token"] for entry in choice["logprobs"]["content"])
    assert said == choice["message"]["content"] == wired.GREETING.text.partition(stop)[0]


@pytest.mark.parametrize(("opening", "num_calls"), [("", 1), ("<think>", 0)])
def test_a_stop_ends_a_call_but_does_not_make_one_of_a_thought(model, opening, num_calls):
    message = only_choice(model, f"{opening}{wired.CALL.text}\n\nOr not.", stop="\n\nOr")["message"]
    assert calls_of(message) == wired.CALL.calls[:num_calls]
    assert message.get("reasoning_content") == (None if num_calls else wired.CALL.text)
