"""What a job spec lets a reply grow to, on a model with a long context."""

import pytest
from msgspec.structs import replace

from towline.coordinator.errors import ApiError
from towline.coordinator.protocol.bodies import parse_body
from towline.coordinator.protocol.job_spec import make_spec
from towline.coordinator.protocol.model import RegisteredModel
from towline.pipeline.checkpoint.checkpoint import Checkpoint
from towline.pipeline.model.metadata import read_metadata

CONTEXT = 131_072
CHAT = {"messages": [{"role": "user", "content": "Hello"}]}


@pytest.fixture(scope="module")
def spec(tiny_model):
    model = RegisteredModel("m", replace(read_metadata(Checkpoint(str(tiny_model))), context_limit=CONTEXT), 0)
    return lambda **body: make_spec(parse_body(body), model)


@pytest.mark.parametrize("n", [1, 128])
def test_a_chat_that_names_no_length_gets_the_longest_within_the_limit_on_logprobs(spec, n):
    assert spec(**CHAT, n=n, logprobs=True, top_logprobs=20).max_tokens == 2_000_000 // 21 // n


def test_a_chat_that_names_no_length_keeps_the_whole_context_unless_its_choices_are_many(spec):
    assert spec(**CHAT).max_tokens == spec(**CHAT, n=2, logprobs=True, top_logprobs=5).max_tokens == CONTEXT
    assert spec(**CHAT, n=128).max_tokens == 32_768


@pytest.mark.parametrize(
    ("body", "param"),
    [
        (CHAT | {"n": 128, "logprobs": True, "top_logprobs": 20, "min_tokens": 745}, "logprobs"),
        (CHAT | {"n": 128, "logprobs": True, "top_logprobs": 20, "max_tokens": 745}, "logprobs"),
        ({"prompt": [[5] * 8] * 4096, "logprobs": 20, "echo": True}, "logprobs"),  # with the default 16 new tokens
        ({"prompt": [5], "n": 128, "max_tokens": 32_769}, "max_tokens"),
        ({"prompt": [[5] * 257] * 4096}, "prompt"),
    ],
)
def test_a_length_that_was_asked_for_is_refused_and_never_cut(spec, body, param):
    with pytest.raises(ApiError) as raised:
        spec(**body)
    assert raised.value.problem.param == param


def test_the_fields_of_transformers_that_lm_eval_passes_on_keep_their_meaning(spec):
    made = spec(prompt=[5], max_tokens=256, max_new_tokens=7, num_beams=1, do_sample=False, temperature=0.7)
    assert (made.max_tokens, made.sampling.temperature) == (7, 0)
    assert spec(prompt=[5], do_sample=True, temperature=0.7).sampling.temperature == 0.7
    with pytest.raises(ApiError, match="num_beams"):
        spec(prompt=[5], num_beams=4)
