"""A chat reply reads as transformers decodes its ids, and a completion as the rest of its prompt."""

import random
import re

import pytest
from msgspec.structs import replace

from tests.support.tokenizers import KINDS, MARKS, SPECIAL, WORDS, model_of, save_with_tokenizer, transformers_tokenizer
from tests.support.world import deltas_of
from towline.comm.messages import Delta, Ending, Token
from towline.coordinator.dialects.reply_format import ReplyFormat
from towline.coordinator.protocol.bodies import parse_body
from towline.coordinator.protocol.job import Job
from towline.coordinator.protocol.job_spec import make_spec
from towline.coordinator.protocol.replies import ChunkWriter, whole_reply

FORCED = {"clean_up_tokenization_spaces_for_bpe_even_though_it_will_corrupt_output": True}
CASES = {kind: (kind, {}) for kind in KINDS} | {f"{kind}, cleaned": (kind, FORCED) for kind in KINDS[:3:2]}
CHAT = {"messages": [{"role": "user", "content": "Hi"}], "logprobs": True}
SPACED = [" ", " .", " ,", " ' ", " n't", " 've", "'", " n", "t", "s", "re", "ve"]
PHRASES = [" the", "\n", "🍵", "é", *SPACED, *WORDS, *MARKS[3:5]]


@pytest.fixture(scope="module", params=CASES)
def pair(request, tmp_path_factory):
    kind, options = CASES[request.param]
    metadata = save_with_tokenizer(tmp_path_factory.mktemp(kind), kind, **options)
    return model_of(metadata, chat_template="{{ messages[0].content }}"), transformers_tokenizer(kind, **options)


def said(model, ids, body, ending=None, **changes):
    job = Job(id="job", model=model.name, created=0)
    job.set_spec(replace(make_spec(parse_body(body), model), **changes))
    for number, id in enumerate(ids):
        last = (ending or Ending("length", len(ids))) if number == len(ids) - 1 else None
        job.record(Delta(job.id, 0, number, [Token(id, -1.0, [])], last))
    return job


def random_ids(draw, model, oracle):
    ids = []
    for _ in range(draw.randint(1, 8)):
        whole = oracle.encode(draw.choice([*PHRASES, *SPECIAL]), add_special_tokens=False)
        ids += draw.choice([whole, whole, whole[1:], whole[:-1], [draw.randrange(model.metadata.vocab_size)]])
    return ids or [0]


def test_a_reply_equals_transformers_decode_whole_streamed_and_resumed(pair):
    model, oracle = pair
    draw = random.Random(0)
    for _ in range(300):
        ids = random_ids(draw, model, oracle)
        # With no parser, or the vocabulary's `<think>` would open reasoning.
        job, text = said(model, ids, CHAT, reply_format=None), oracle.decode(ids, skip_special_tokens=True)
        (whole,) = whole_reply(job, model)["choices"]
        assert whole["message"]["content"] == text, ids
        entries = whole["logprobs"]["content"]
        assert len(entries) == len(ids)
        assert bytes(byte for entry in entries for byte in entry["bytes"]).decode(errors="replace") == text
        first = ChunkWriter(job, model)
        chunks = first.write_all(deltas_of(job)[: draw.randint(0, len(ids))])
        chunks += ChunkWriter(job, model, first.position).write_all(deltas_of(job))
        assert "".join(chunk["delta"]["content"] for chunk in chunks) == text
        assert [entry for chunk in chunks for entry in chunk["logprobs"]["content"]] == entries
        assert model.decode(ids) == oracle.decode(ids)


@pytest.mark.parametrize("skip", [True, False])
def test_a_reply_without_marks_reads_the_same_through_the_parser(pair, skip):
    model, oracle = pair
    draw, thinks = random.Random(1), ReplyFormat(reasoning="think")
    calls = replace(thinks, dialect="hermes", tools={"f": {}})
    for _ in range(60):
        ids, body = random_ids(draw, model, oracle), CHAT | {"skip_special_tokens": skip}
        # Where calls may come, no space is cleaned up.
        for format, options in ((thinks, {}), (calls, {"clean_up_tokenization_spaces": False})):
            if "think>" not in (text := oracle.decode(ids, skip_special_tokens=skip, **options)):
                (whole,) = whole_reply(said(model, ids, body, reply_format=format), model)["choices"]
                assert whole["message"] == {"role": "assistant", "content": text, "refusal": None}, ids


def test_a_reply_that_continues_a_prefill_keeps_its_first_space(pair):
    model, _ = pair
    ids = [model.metadata.token_bytes.index(character.encode()) for character in " is"]
    model = model_of(model.metadata, chat_template="{% for each in messages %}{{ each.content }}{% endfor %}")
    messages = [*CHAT["messages"], {"role": "assistant", "content": "Paris"}]
    job = said(model, ids, {"messages": messages, "continue_final_message": True})
    assert whole_reply(job, model)["choices"][0]["message"]["content"] == " is"


def test_words_are_streamed_as_they_come(pair):
    model, oracle = pair
    ids = oracle.encode("the capital of England", add_special_tokens=False)
    job = said(model, [*ids, ids[-1]], CHAT)
    chunks = ChunkWriter(job, model).write_all(deltas_of(job)[:-1])
    assert "".join(chunk["delta"]["content"] for chunk in chunks) == oracle.decode(ids)


def test_a_stop_inside_the_first_token_cuts_it(pair):
    model, oracle = pair
    ids = [next(id for id, data in enumerate(model.metadata.token_bytes) if re.fullmatch(rb" [a-z]{3,}", data))]
    (whole,) = whole_reply(said(model, ids, CHAT, Ending("stop", 1, trim=2)), model)["choices"]
    assert whole["message"]["content"] == oracle.decode(ids)[:-2]


def test_a_completion_keeps_the_space_that_joins_it_to_its_prompt(pair):
    model, _ = pair
    ids = [model.metadata.token_bytes.index(character.encode()) for character in " is , the"]
    (whole,) = whole_reply(said(model, ids, {"prompt": "Paris"}), model)["choices"]
    assert whole["text"] == " is , the"
