"""The fused sampler gives what the plain one gives on a CPU."""

import os
import random
from array import array

import numpy as np
import pytest
import torch

from towline.comm.messages import SamplingParams
from towline.pipeline.backends.cuda import logit_processors, logprobs, sampling
from towline.pipeline.backends.verify import noise
from towline.pipeline.sampling.fused_sampler import FusedSampler
from towline.pipeline.sampling.sampler import Sampler, SampleRequest
from towline.pipeline.sampling.sampler_probe import verify_sampler

VOCAB = 1100  # two tiles and a part of one, with the last group cut short
NUM_SEEDS = int(os.environ.get("SAMPLER_SEEDS", "1"))  # more for a longer search
SHAPES = {
    "peaked": lambda values: values * 8,
    "realistic": lambda values: values * 2.5 + 10,
    "flat": lambda values: values * 0.01,
    "tied": lambda values: values.round(),
    "equal": lambda values: values * 0,
    "sparse": lambda values: values.masked_fill(values < 2, -torch.inf),
}


@pytest.fixture(autouse=True)
def small_tiles(monkeypatch):
    monkeypatch.setattr(sampling, "_DRAW_TILE", 8)
    monkeypatch.setattr(sampling, "_CHOOSE_TILE", 4)
    monkeypatch.setattr(logprobs, "_TILE", 8)
    monkeypatch.setattr(logit_processors, "_COLUMNS", 1024)


def fused(device, dtype=torch.float32, vocab_size=VOCAB):
    return FusedSampler(sampling.TritonSampling(), vocab_size, dtype, device, 1)


def request(tokens=(0,), prompt_length=1, allowed=None, drafts=(), seed=0, **settings):
    return SampleRequest(SamplingParams(seed=seed, **settings), 0, tokens, prompt_length, allowed, drafts)


def mask_of(allowed):
    return torch.from_numpy(np.packbits(np.pad(allowed, (0, -len(allowed) % 32)), bitorder="little").view(np.int32))


def random_request(chance, logits):
    likely = logits.float().topk(12).indices.tolist()
    options = {
        "temperature": [0.0, 1e-4, 0.7, 2.0],
        "top_k": [1, 3, 40, 700, 5000],
        "top_p": [0.0, 0.03, 0.5, 0.9],
        "min_p": [0.02, 0.5, 1.0],
    }
    settings = {name: chance.choice(values) for name, values in options.items() if chance.random() < 0.5}
    processors = {
        "repetition_penalty": chance.choice([0.8, 1.3]),
        "frequency_penalty": chance.choice([-0.3, 0.5]),
        "presence_penalty": 1.0,
        "logit_bias": {id_: chance.uniform(-2, 2) for id_ in [*likely[::2], 0, VOCAB - 1]},
        "min_tokens": 50,
        "allowed": mask_of(np.random.default_rng(likely).random(VOCAB) < 0.6),
    }
    settings |= {name: value for name, value in processors.items() if chance.random() < 0.2}
    tokens, drafts = chance.choices(likely, k=9), chance.choices(likely, k=chance.randrange(3))
    return request(tokens, 4, drafts=drafts, seed=chance.getrandbits(40), stop_ids=likely[:3], **settings)


def assert_same_samples(sampler, logits, requests, device):
    actual = sampler.sample(logits.to(device), requests, 0).cpu()
    torch.testing.assert_close(actual, Sampler().sample(logits.clone(), requests, 0), rtol=0, atol=2e-5, equal_nan=True)


@pytest.mark.parametrize("seed", range(NUM_SEEDS))
@pytest.mark.parametrize("shape", SHAPES)
def test_any_settings_give_the_plain_sampler_s_tokens_and_confidences(device, shape, seed):
    chance = random.Random(f"{shape}{seed}")
    dtype = chance.choice([torch.float32, torch.bfloat16, torch.float16])
    logits = SHAPES[shape](noise((4, VOCAB), seed)).to(dtype)
    requests = [random_request(chance, row) for row in logits]
    assert_same_samples(sampler := fused(device, dtype), logits, requests, device)
    actual = sampler.propose(logits[:1].to(device), requests[:1], VOCAB)
    assert actual[0] == pytest.approx(Sampler().propose(logits[:1].clone(), requests[:1], VOCAB)[0], abs=1e-3)


def test_probe(device):
    verify_sampler(fused(device, torch.bfloat16), VOCAB, torch.bfloat16, device)
