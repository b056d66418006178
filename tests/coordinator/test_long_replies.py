"""Replies that are too long to hold as objects: packed, written in slices, and stored as blobs."""

import json
import tracemalloc
from array import array
from functools import partial
from unittest import mock

import pytest
from hypothesis import given
from hypothesis import strategies as st
from msgspec import msgpack

from tests.support.batches import ended, openai_client, read_lines, request_line, start_batch
from tests.support.messages import make_metadata
from tests.support.world import World
from towline.comm.messages import Delta, Ending, Results, SamplingParams, Token
from towline.coordinator.protocol import replies
from towline.coordinator.protocol.job import Job
from towline.coordinator.protocol.job_spec import JobSpec, Prompt
from towline.coordinator.protocol.model import RegisteredModel
from towline.coordinator.store.files import FileStore
from towline.coordinator.store.retention import Retention

MODEL = RegisteredModel("m", make_metadata(), 0)
LONG = {"prompt": [[5, 6, 7] * 100, [8, 9] * 150], "n": 4, "echo": True, "logprobs": 20, "max_tokens": 2, "seed": 1}


def new_job(*, choices=1, kept=1, chat=False, echo=False, alternatives=None):
    logprobs = alternatives is not None
    sampling = SamplingParams(seed=0, logprobs=alternatives or 0, score_prompt=echo and logprobs)
    shape = {"num_choices": choices, "num_kept": kept, "chat": chat, "echo": echo, "logprobs": logprobs}
    job = Job(id="job", model="m", created=0)
    job.set_spec(
        JobSpec(
            fingerprint="f",
            prompts=[Prompt(array("I", [65, 66]))],
            sampling=sampling,
            seeded=True,
            max_tokens=9,
            open_ended=False,
            **shape,
        )
    )
    return job


def deltas_for(job, index, ids):
    tokens = [Token(id, -id / 4, [(id + n, -n / 2) for n in range(job.spec.sampling.logprobs)]) for id in ids]
    tokens = [Token(65, None, []), Token(66, -1.0, [])][: job.spec.num_scored(index)] + tokens
    half = len(tokens) // 2
    return [Delta("job", index, 0, tokens[:half]), Delta("job", index, half, tokens[half:], Ending("length", len(ids)))]


@given(
    said=st.lists(st.text("a é🍵\n", max_size=6).map(str.encode), min_size=3, max_size=3),
    kept=st.integers(1, 3),
    kind=st.sampled_from([{"chat": True}, {"echo": True}, {}]),
    alternatives=st.sampled_from([None, 0, 3]),
    cost=st.integers(1, 11),
)
def test_slices_and_a_stored_transcript_give_the_same_reply(said, kept, kind, alternatives, cost):
    job, restored, released = (new_job(choices=3, kept=kept, alternatives=alternatives, **kind) for _ in range(3))
    deltas = [delta for index, ids in enumerate(said) for delta in deltas_for(job, index, ids)]
    for delta in deltas:
        job.record(delta)
    restored.restore(job.transcript())
    released.restore(msgpack.encode(deltas))
    whole = replies.whole_reply(job, MODEL)
    assert not restored.open
    assert replies.whole_reply(restored, MODEL) == replies.whole_reply(released, MODEL) == whole
    with mock.patch.object(replies, "SLICE_COST", cost):
        assert json.loads(b"".join(replies.reply_pieces(job, MODEL))) == whole
        sliced = [delta for deltas in replies.log_slices(job, 0, len(job.log)) for delta in deltas]
    for index, output in enumerate(job.outputs):
        own = [delta for delta in sliced if delta.index == index]
        assert [delta.ending for delta in own] == [None] * (len(own) - 1) + [output.ending]
        assert [token for delta in own for token in delta.tokens] == output.tokens[:]
        if alternatives is not None:
            assert output.tokens[:] == [token for delta in deltas if delta.index == index for token in delta.tokens]


@pytest.mark.parametrize("chat", [False, True])
def test_a_logprob_takes_a_few_bytes_to_keep_and_none_to_write(chat):
    job, tokens = new_job(chat=chat, alternatives=20), 4000
    tracemalloc.start()
    try:
        for delta in deltas_for(job, 0, [97] * tokens):
            job.record(delta)
        del delta
        kept = tracemalloc.get_traced_memory()[0]
        tracemalloc.reset_peak()
        assert sum(map(len, replies.reply_pieces(job, MODEL))) > 8 * 21 * tokens
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert kept < 12 * 21 * tokens
    assert peak - kept < 4 * 2**20


def test_the_last_stage_is_asked_to_repeat_an_ending_until_the_reply_is_stored(engine):
    world = World(engine)
    world.pipeline()
    job, epoch = world.submit(max_tokens=1), world.reports["a"].epoch
    world.poll("a")
    results = Results(epoch, [Delta(job, 0, 0, [Token(97, -1.0, [])], Ending("length", 1))], [])
    world.core.jobs.receive(results)
    assert world.core.jobs.settle(results, {}).wanted == [(job, 0, 1)]
    world.restart()
    repeat = Results(epoch, [Delta(job, 0, 1, [], Ending("length", 1))], [])
    assert world.deliver(repeat).wanted == [(job, 0, 0)]
    assert world.deliver(results).settled == [job]


def test_a_blob_is_kept_for_as_long_as_its_job(engine):
    world, files, retention = World(engine), FileStore(engine), Retention(engine)
    world.pipeline()
    job = world.submit()
    files.begin("file-1")
    files.write("file-1", 0, b"{}")
    files.attach("file-1", job, 0)

    def prune():
        while (removal := retention.next_removal(before=100)) is not None:
            retention.remove(removal)
        while files.sweep(100):
            pass

    prune()
    assert files.whole(b"file-1") == b"{}"
    assert files.page(None, None, True, 10, 100) == []
    world.core.jobs.cancel([job])
    prune()
    assert files.read("file-1", 0) == b""


def test_a_long_reply_is_the_same_from_every_route(served):
    def shape(reply):
        return [
            (each["text"], each["logprobs"]["tokens"], len(each["logprobs"]["top_logprobs"]))
            for each in reply["choices"]
        ]

    response = served.post("/v1/completions", LONG)
    assert len(response.content) > 2**20
    expected = shape(response.json())
    assert [count for _, _, count in expected] == [302] * 8

    job = served.submit(**LONG)
    assert shape(served.result(job)) == expected
    *events, end = (
        json.loads(line[6:]) for line in served.get(f"/jobs/{job}/events").content.split(b"\n") if line[:5] == b"data:"
    )
    assert shape(end["result"]) == expected
    choices = [choice for event in events for choice in event["choices"]]
    texts = ["".join(each["text"] for each in choices if each["index"] == index) for index in range(8)]
    assert texts == [text for text, _, _ in expected]

    client, short = openai_client(served), {"prompt": "Hello", "max_tokens": 1}
    lines = [request_line(f"r{n}", **body) for n, body in enumerate([short, LONG, LONG, {"n": 0}, short])]
    batch = ended(client, start_batch(client, b"\n".join(lines)))
    results = read_lines(client, batch.output_file_id)
    assert [each["custom_id"] for each in results] == ["r0", "r1", "r2", "r4"]
    assert [shape(each["response"]["body"]) for each in results[1:3]] == [expected] * 2
    assert (batch.request_counts.completed, batch.request_counts.failed) == (4, 1)
    assert batch.usage.input_tokens == sum(each["response"]["body"]["usage"]["prompt_tokens"] for each in results)


def test_every_reply_and_chunk_names_the_fingerprint_of_its_model(served):
    client = openai_client(served)
    expected = served.get("/v1/models/tiny").json()["system_fingerprint"]
    settings = {"model": "tiny", "max_tokens": 3}
    streamed = {"stream": True, "stream_options": {"include_usage": True}}
    calls = [
        partial(client.completions.create, prompt="Hello", **settings),
        partial(client.chat.completions.create, messages=[{"role": "user", "content": "Hello"}], **settings),
    ]
    answers = [call() for call in calls] + [chunk for call in calls for chunk in call(**streamed)]
    assert expected
    assert {answer.system_fingerprint for answer in answers} == {expected}
    assert served.complete(**LONG)["system_fingerprint"] == expected
