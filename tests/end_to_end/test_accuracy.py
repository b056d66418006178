"""Real weights, split over real processes, against the unsplit float32 model."""

import signal
from functools import cache

import pytest

from tests.support.models import Oracle
from tests.support.scores import NEW_TOKENS, PROMPTS, greedy_sequences, worst_error, worst_gap
from towline.comm.messages import SamplingParams
from towline.pipeline.sampling.sampler import SampleRequest, sample

SMOL = "HuggingFaceTB/SmolLM2-135M-Instruct"
GPT2 = "distilbert/distilgpt2"
PYTHIA = "EleutherAI/pythia-70m"
LIMIT = 3e-4
SEEDED = {"seed": 7, "temperature": 0.9, "top_p": 0.95}


@cache
class Reference:
    """All that the unsplit model has to say, asked once."""

    def __init__(self, model):
        oracle = Oracle(model)
        self.tokenizer = oracle.tokenizer
        self.sequences = greedy_sequences(oracle)
        self._logprobs = [oracle.logprobs(ids) for ids in self.sequences]
        self.noise = worst_gap(self, Oracle(model, "sdpa"), self.sequences) if model == PYTHIA else None
        prompt = self.tokenizer(PROMPTS[0]).input_ids

        def next_token(logprobs, ids):
            return sample(logprobs[None], [SampleRequest(SamplingParams(**SEEDED), 0, ids, len(prompt))]).item()

        self.seeded_text = self.tokenizer.decode(
            oracle.generate(prompt, NEW_TOKENS, next_token), skip_special_tokens=True
        )

    def logprobs(self, ids):
        return self._logprobs[self.sequences.index(ids)]


@pytest.fixture(scope="module", autouse=True)
def forget_the_references():
    yield
    Reference.cache_clear()


@pytest.mark.timeout(600)  # for three splits, and perhaps a download
@pytest.mark.parametrize(
    ("model", "splits", "backend"),
    [
        (SMOL, [3, 2, 1], "auto"),
        (SMOL, [2], "reference"),
        *((model, [2], backend) for model in (GPT2, PYTHIA) for backend in ("auto", "reference")),
    ],
    ids=str,
)
def test_a_split_model_says_what_the_whole_one_says(cluster, model, splits, backend):
    """Each split but the first is made by stopping a worker, since the others then share out its layers."""
    oracle = Reference(model)
    limit = 3 * oracle.noise if model == PYTHIA else LIMIT
    workers = cluster.start_coordinator("--silence-timeout", 60).start_pipeline(model, splits[0], "--backend", backend)
    for stages in splits:
        while len(workers) > stages:
            workers.pop().process.send_signal(signal.SIGINT)
        cluster.pipeline(stages)
        check(cluster, model, oracle, limit, f"{model}, {stages} stages, {backend}")


def check(cluster, model, oracle, limit, label):
    sequences = oracle.sequences
    common = {"model": model, "max_tokens": NEW_TOKENS, "ignore_eos": True}

    among_others = cluster.submit(prompt=[PROMPTS[2], PROMPTS[0], PROMPTS[1]], **common, **SEEDED)
    for prefixes in ("cold", "cached"):
        choices = cluster.complete(prompt=PROMPTS, temperature=0, echo=True, logprobs=5, **common)["choices"]
        for choice, prompt, ids in zip(choices, PROMPTS, sequences, strict=True):
            assert choice["text"] == prompt + oracle.tokenizer.decode(ids[-NEW_TOKENS:], skip_special_tokens=True)
        error = worst_error(choices, oracle, sequences)
        print(f"{label}, {prefixes}: worst error {error:.1e}, limit {limit:.1e}")
        assert error <= limit

    alone = cluster.complete(prompt=PROMPTS[0], **common, **SEEDED)
    assert alone["choices"][0]["text"] == cluster.result(among_others)["choices"][1]["text"] == oracle.seeded_text
