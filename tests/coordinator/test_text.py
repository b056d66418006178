"""From a request to a job spec, and from sampled tokens to text, for both kinds of tokenizer."""

import re
from functools import cache

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from transformers import AutoTokenizer

from tests.support.messages import make_metadata
from tests.support.models import save_tiny_model
from tests.support.world import deltas_of
from towline.comm.frames import NewSequence
from towline.comm.messages import Delta, Ending, Token
from towline.coordinator.errors import ApiError
from towline.coordinator.protocol.bodies import Message, parse_body
from towline.coordinator.protocol.job import Job
from towline.coordinator.protocol.job_spec import make_spec
from towline.coordinator.protocol.model import RegisteredModel
from towline.coordinator.protocol.replies import ChunkWriter, whole_reply
from towline.pipeline.checkpoint.checkpoint import Checkpoint
from towline.pipeline.model.metadata import read_metadata
from towline.pipeline.sampling.output import SequenceOutput

FIELDS = ("tokens", "token_logprobs", "top_logprobs", "text_offset")
words = st.sampled_from(
    [" the", "The", " ", "  ", "\n", "a", "b", "ab", "é", "e\u0301", "🍵", "¥", "—", "</s>", "<|im_end|>"]
)
texts = st.lists(words | st.text(st.characters(codec="utf-8"), max_size=2), max_size=12).map("".join)


@cache
def load(name):
    return RegisteredModel(name, read_metadata(Checkpoint(name)), 0)


@pytest.fixture(scope="module", params=["byte_level", "sentencepiece"])
def model(request, tmp_path_factory):
    return load(str(save_tiny_model(tmp_path_factory.mktemp(request.param), tokenizer=request.param)))


def token_bytes(token):
    return bytes.fromhex(token[6:].replace("\\x", "")) if re.fullmatch(r"bytes:(\\x..)+", token) else token.encode()


def new_job(model, **body):
    job = Job(id="job", model=model.name, created=0)
    job.set_spec(make_spec(parse_body(body), model))
    return job


def speak(model, ids, **body):
    """A job whose model says `ids`, passed token by token through the last stage's own logic."""
    job = new_job(model, max_tokens=len(ids), logprobs=0, stream=True, ignore_eos=True, **body)
    lease = job.lease(max_length=512)
    output = SequenceOutput(NewSequence(0, job.id, lease.sampling, lease.sequences[0]), model.metadata, None)
    output.add_prompt_logprobs([Token(output.tokens[at], -1.0, []) for at in output.unscored(len(output.tokens))])
    said = iter(ids)
    while output.ending is None:
        if output.sample_requests([]):
            output.add_sample(Token(next(said), -2.0, []))
        if delta := output.take_delta():
            job.record(delta)
    return job


def stream(job, model, seen=None):
    return list(filter(None, map(ChunkWriter(job, model, seen).write, deltas_of(job))))


def joined(pieces):
    logprobs = {field: [entry for piece in pieces for entry in piece["logprobs"][field]] for field in FIELDS}
    return pieces[-1] | {"text": "".join(piece["text"] for piece in pieces), "logprobs": logprobs}


@settings(max_examples=300)
@given(prompt=texts.filter(bool), said=texts, junk=st.lists(st.integers(0, 511), max_size=3), data=st.data())
def test_streamed_pieces_join_to_the_whole_reply_and_token_bytes_to_its_text(model, prompt, said, junk, data):
    ids = data.draw(st.permutations([junk, model.encode(said, False)]).map(lambda parts: parts[0] + parts[1]))
    spoken = b"".join(map(model.metadata.generated_bytes, ids))
    inside = st.tuples(st.integers(0, len(said)), st.integers(0, 5)).map(lambda at: said[at[0] : at[0] + at[1]])
    stops = data.draw(st.lists(inside | inside.map(lambda stop: stop + "b") | words, max_size=5))
    specials = [model.metadata.token_bytes[id].decode() for id in model.metadata.special_ids]
    stops = [stop for stop in stops if not any(special in stop for special in specials)]  # test_stops.py has those
    echo = data.draw(st.booleans())
    job = speak(model, ids, prompt=prompt, stop=stops, echo=echo)

    (whole,) = whole_reply(job, model)["choices"]
    assert joined(stream(job, model)) == whole
    pieces = [token_bytes(token) for token in whole["logprobs"]["tokens"]]
    assert b"".join(pieces).decode(errors="replace") == whole["text"]
    text = whole["text"] if echo else prompt + whole["text"]
    assert text.startswith(prompt)
    for token, offset in zip(whole["logprobs"]["tokens"], whole["logprobs"]["text_offset"], strict=True):
        assert token.startswith("bytes:") or text.startswith(token, offset)

    kept = b"".join(pieces)[len(prompt.encode()) if echo else 0 :]
    stops = [stop.encode() for stop in stops if stop]
    assert spoken.startswith(kept)
    assert not any(stop in kept for stop in stops)
    if any(stop in spoken for stop in stops):
        assert whole["finish_reason"] == "stop"
        assert spoken[len(kept) :].startswith(tuple(stops))
    else:
        assert (kept, whole["finish_reason"]) == (spoken, "length")


@given(said=texts, cut=st.integers(1, 30))
def test_a_reader_who_comes_back_gets_just_the_rest(model, said, cut):
    job = speak(model, model.encode(said, False), prompt="Tea 🍵", echo=True)
    (whole,) = whole_reply(job, model)["choices"]
    first = ChunkWriter(job, model)
    before = list(map(first.write, deltas_of(job)[:cut]))
    stored = job.transcript()
    job.set_spec(job.spec)
    job.restore(stored)  # as a restarted coordinator has it
    assert joined(before + stream(job, model, first.position)) == whole


@pytest.mark.parametrize(
    ("stop", "text", "reason"),
    [("ghij", "abcdef", "stop"), ("ghiX", "abcdefghijkl the", "length"), (" t", "abcdefghijkl", "stop")],
)
def test_a_stop_never_leaks_and_a_false_start_is_sent(stop, text, reason):
    model = RegisteredModel(
        "m", make_metadata(token_bytes=[b"abc", b"defg", b"h", b"ijk", b"l the"], special_ids=[]), 0
    )
    choice = joined(stream(speak(model, range(5), prompt=[0], stop=stop), model))
    assert (choice["text"], choice["finish_reason"]) == (text, reason)


def test_alternatives_that_read_alike_keep_a_key_each():
    model = RegisteredModel("m", make_metadata(token_bytes=[b"</s>", b"a", b" a", b"a", b"", b""]), 0)
    job = new_job(model, prompt=[1], logprobs=5)
    top = [(1, -1.0), (2, -2.0), (3, -3.0), (4, -4.0), (5, -5.0)]
    job.record(Delta(job.id, 0, 0, [Token(3, -3.0, top)], Ending("length", 1)))
    logprobs = whole_reply(job, model)["choices"][0]["logprobs"]
    assert list(logprobs["top_logprobs"][0].values()) == [-1, -2, -3, -4, -5]
    assert (logprobs["top_logprobs"][0]["a"], logprobs["top_logprobs"][0][" a"]) == (-3, -2)


@pytest.mark.parametrize("name", ["HuggingFaceTB/SmolLM2-135M-Instruct", "EleutherAI/pythia-70m"])
@given(text=texts.filter(bool))
def test_real_tokenizers_split_a_prompt_into_exactly_what_was_written(name, text):
    model = load(name)
    if ids := model.encode(text):  # SmolLM2 has no token for a few control characters
        assert (b"".join(model.split(text)), len(model.split(text))) == (text.encode(), len(ids))


def test_prompts_and_chats_are_tokenized_as_transformers_does(model):
    messages = [{"role": "system", "content": "Be brief."}, {"role": "user", "content": "\nTea 🍵 {{ 7 * 7 }}?"}]
    for each in (model, load("HuggingFaceTB/SmolLM2-135M-Instruct")):
        tokenizer = AutoTokenizer.from_pretrained(each.name)
        assert each.encode(messages[1]["content"]) == tokenizer(messages[1]["content"]).input_ids
        expected = tokenizer.apply_chat_template(messages, add_generation_prompt=True)["input_ids"]
        assert each.encode_chat([Message(**message) for message in messages]) == expected


def test_there_is_never_a_second_bos(tmp_path):
    model = load(str(save_tiny_model(tmp_path, tokenizer="sentencepiece")))
    bodies = [{"prompt": "Hi"}, {"prompt": "<s>Hi"}, {"messages": [{"role": "user", "content": "Hi"}]}, {"prompt": [7]}]
    assert [new_job(model, **body).spec.prompts[0].ids.count(1) for body in bodies] == [1, 1, 1, 0]
    assert b"".join(model.split("<s>Hi")) == b"<s>Hi"


@pytest.mark.parametrize(
    ("template", "complaint"),
    [
        (None, "no chat template"),
        ("{{ raise_exception('Roles must alternate') }}", "Roles must alternate"),
        ("{{ messages.__class__.__mro__ }}", "unsafe"),
    ],
)
def test_a_template_that_cannot_render_gives_its_reason(template, complaint):
    with pytest.raises(ApiError, match=complaint):
        RegisteredModel("m", make_metadata(chat_template=template), 0).encode_chat([Message(role="user", content="Hi")])
