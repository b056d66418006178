"""The official `openai` package, unchanged, on the shared two-stage pipeline."""

import json
from typing import Literal

import openai
import pytest
from pydantic import BaseModel

from tests.support.batches import openai_client
from tests.support.models import Oracle
from tests.support.replies import counts

MESSAGES = [{"role": "system", "content": "Be brief."}, {"role": "user", "content": "Tea 🍵?"}]
SAMPLED = {"model": "tiny", "max_tokens": 24, "seed": 5, "n": 2, "extra_body": {"ignore_eos": True, "top_k": 50}}


@pytest.fixture
def client(served):
    with openai_client(served) as client:
        yield client


def test_models_are_listed_and_retrieved(client):
    (model,) = client.models.list()
    assert (model.id, model.root, model.max_model_len) == ("tiny", "tiny", 512)
    assert client.models.retrieve("tiny") == model


def test_a_streamed_completion_joins_to_the_whole_one(client):
    request = SAMPLED | {"prompt": "Tea 🍵 costs ¥300 — “cheap”", "echo": True, "logprobs": 5}
    whole = client.completions.create(**request)
    *chunks, last = client.completions.create(**request, stream=True, stream_options={"include_usage": True})
    assert (last.choices, counts(last.usage)) == ([], counts(whole.usage))
    assert not any(chunk.usage for chunk in chunks)
    for choice in whole.choices:
        pieces = [chunk.choices[0] for chunk in chunks if chunk.choices[0].index == choice.index]
        assert "".join(piece.text for piece in pieces) == choice.text
        assert [piece.finish_reason for piece in pieces] == [None] * (len(pieces) - 1) + ["length"]
        for field in ("tokens", "text_offset"):
            assert [x for piece in pieces for x in getattr(piece.logprobs, field)] == getattr(choice.logprobs, field)
        assert choice.text.startswith(request["prompt"])
        assert "\ufffd" not in "".join(choice.logprobs.tokens)
        assert all(len(top) in (5, 6) for top in choice.logprobs.top_logprobs[1:])


def test_chat_follows_the_models_template(client, tiny_model):
    oracle = Oracle(tiny_model)
    ids = oracle.tokenizer.apply_chat_template(MESSAGES, add_generation_prompt=True)["input_ids"]
    in_parts = [MESSAGES[0] | {"role": "developer"}, {"role": "user", "content": [{"type": "text", "text": "Tea 🍵?"}]}]
    reply = client.chat.completions.create(
        model="tiny", messages=in_parts, max_completion_tokens=8, temperature=0, logprobs=True, top_logprobs=3
    )
    (choice,) = reply.choices
    assert (choice.message.role, reply.usage.prompt_tokens) == ("assistant", len(ids))
    assert choice.message.content == oracle.tokenizer.decode(oracle.greedy(ids, 8), skip_special_tokens=True)
    entries = choice.logprobs.content
    assert b"".join(bytes(entry.bytes) for entry in entries).decode(errors="replace") == choice.message.content
    best = oracle.logprobs(ids)[-1].topk(3).values.tolist()
    assert [top.logprob for top in entries[0].top_logprobs] == pytest.approx(best, abs=3e-4)


def test_a_streamed_chat_joins_to_the_whole_one(client):
    request = SAMPLED | {"messages": MESSAGES, "logprobs": True, "stop": None}
    whole = client.chat.completions.create(**request)
    with client.chat.completions.stream(**request) as stream:
        joined = stream.until_done().current_completion_snapshot
    assert joined.usage is None
    for one, other in zip(whole.choices, joined.choices, strict=True):
        assert (other.message.role, other.message.content) == ("assistant", one.message.content)
        assert [entry.bytes for entry in other.logprobs.content] == [entry.bytes for entry in one.logprobs.content]
        assert {len(entry.top_logprobs) for entry in one.logprobs.content} == {0}


def test_usage_can_come_with_every_chunk(client):
    options = {"include_usage": True, "continuous_usage_stats": True}
    chunks = client.chat.completions.create(**SAMPLED, messages=MESSAGES, stream=True, stream_options=options)
    so_far = [chunk.usage.completion_tokens for chunk in chunks]
    assert so_far == sorted(so_far)
    assert (so_far[0] > 0, so_far[-2:]) == (True, [48, 48])


def test_a_stop_string_ends_a_stream_and_is_not_sent(client, served):
    plain = {token: -100 for token in range(512) if not 67 <= token < 93}  # leaves the small letters
    request = SAMPLED | {"prompt": "abc", "n": 1, "logit_bias": plain}
    text = client.completions.create(**request).choices[0].text
    stops = ["", "1", "2", "3", text[2:4] + "#", text[10:14]]
    pieces = [chunk.choices[0] for chunk in client.completions.create(**request, stop=stops, stream=True)]
    assert ("".join(piece.text for piece in pieces), pieces[-1].finish_reason) == (text[:10], "stop")
    assert served.post("/v1/completions", {"prompt": "a", "stream": True}).text.endswith("data: [DONE]\n\n")


class Order(BaseModel):
    drink: Literal["tea", "café"]
    hot: bool


def test_json_output_follows_its_schema(client, served):
    reply = client.chat.completions.parse(model="tiny", messages=MESSAGES, response_format=Order, seed=0, n=4)
    assert [type(choice.message.parsed) for choice in reply.choices] == [Order] * 4
    closing = {served.post("/tokenize", {"prompt": mark}).json()["tokens"][0]: 8 for mark in '"}'}
    reply = client.chat.completions.create(
        model="tiny", messages=MESSAGES, response_format={"type": "json_object"}, logit_bias=closing, seed=0, n=4
    )
    assert [type(json.loads(choice.message.content)) for choice in reply.choices] == [dict] * 4


@pytest.mark.parametrize(
    ("change", "param"),
    [
        ({"tools": [{"type": "function", "function": {"name": "f"}}]}, "tools"),
        ({"messages": [{"role": "function", "content": "1", "name": "f"}]}, "messages.0.role"),
        ({"messages": [{"role": "user", "content": [{"type": "image_url"}]}]}, "messages.0.content"),
        ({"messages": []}, "messages"),
        ({"top_logprobs": 2}, "top_logprobs"),
        ({"max_tokens": 600, "stream": True}, "messages"),
        (
            {"response_format": {"type": "json_schema", "json_schema": {"name": "x", "schema": {"type": "colour"}}}},
            "response_format.json_schema",
        ),
    ],
)
def test_what_is_not_supported_raises_bad_request_by_name(client, change, param):
    with pytest.raises(openai.BadRequestError) as refusal:
        client.chat.completions.create(**{"model": "tiny", "messages": MESSAGES} | change)
    assert refusal.value.param == param


def test_an_unknown_model_raises_not_found(client):
    with pytest.raises(openai.NotFoundError):
        client.models.retrieve("some/other")
    with pytest.raises(openai.NotFoundError):
        client.completions.create(model="some/other", prompt="a")


def test_the_tokenizer_routes_need_no_model_name(served, tiny_model):
    tokenizer = Oracle(tiny_model).tokenizer
    info = served.get("/tokenizer_info").json()
    assert (info["eos_token"], info["bos_token"]) == (tokenizer.eos_token, None)
    assert info["chat_template"] == tokenizer.chat_template
    tokens = served.post("/tokenize", {"prompt": "Tea 🍵<|im_end|>", "add_special_tokens": False}).json()["tokens"]
    assert tokens == tokenizer.encode("Tea 🍵<|im_end|>")
    assert served.post("/detokenize", {"tokens": tokens}).json() == {"prompt": "Tea 🍵<|im_end|>"}
    assert served.post("/detokenize", {"tokens": [-1]}).status_code == 400
