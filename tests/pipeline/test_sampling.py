import pytest
import torch
from transformers import (
    MinPLogitsWarper,
    RepetitionPenaltyLogitsProcessor,
    TemperatureLogitsWarper,
    TopKLogitsWarper,
    TopPLogitsWarper,
)

from towline.comm.messages import SamplingParams
from towline.pipeline.sampling.sampler import LOGPROB_FLOOR, SampleRequest, pack_logprobs, sample, unpack_logprobs

LOGITS = torch.tensor([1.0, 2.5, -0.5, 0.3, 2.0, -2.0, 1.6, 0.0])
NUM_SAMPLES = 12_000


def request(tokens=(0,), choice=0, prompt_length=1, seed=0, **settings):
    return SampleRequest(SamplingParams(seed=seed, **settings), choice, list(tokens), prompt_length)


def assert_frequencies(ids, wanted):
    counts = torch.bincount(ids, minlength=len(wanted))
    assert counts[wanted == 0].sum() == 0
    spread = (len(ids) * wanted * (1 - wanted)).sqrt()
    assert ((counts - len(ids) * wanted).abs() <= 4 * spread + 1e-3).all(), (counts, len(ids) * wanted)


@pytest.mark.parametrize(
    ("settings", "warpers"),
    [
        ({}, []),
        ({"temperature": 0.4}, [TemperatureLogitsWarper(0.4)]),
        ({"top_k": 3}, [TopKLogitsWarper(3)]),
        ({"top_p": 0.7}, [TopPLogitsWarper(0.7)]),
        ({"top_p": 0.0}, [TopKLogitsWarper(1)]),
        ({"min_p": 0.2}, [MinPLogitsWarper(0.2)]),
        ({"repetition_penalty": 1.8}, [RepetitionPenaltyLogitsProcessor(1.8)]),
        (
            {"temperature": 1.7, "top_k": 5, "top_p": 0.8},
            [TemperatureLogitsWarper(1.7), TopKLogitsWarper(5), TopPLogitsWarper(0.8)],
        ),
    ],
)
def test_frequencies_match_the_distribution_that_transformers_samples_from(settings, warpers):
    scores = LOGITS[None].clone()
    for warper in warpers:
        scores = warper(torch.tensor([[1, 2]]), scores)
    ids = sample(LOGITS.repeat(NUM_SAMPLES, 1), [request([1, 2], seed=seed, **settings) for seed in range(NUM_SAMPLES)])
    assert_frequencies(ids, scores[0].softmax(-1))


@pytest.mark.parametrize("varied", [lambda n: {"choice": n}, lambda n: {"tokens": [0] * (n + 1)}])
def test_one_seed_gives_fresh_noise_for_each_choice_and_position(varied):
    assert_frequencies(sample(LOGITS.repeat(3000, 1), [request(**varied(n)) for n in range(3000)]), LOGITS.softmax(-1))


def test_the_long_tail_of_a_large_vocabulary_gets_its_true_share():
    logits = torch.full((20_000,), -10.0).index_fill(0, torch.tensor([7]), 0.0)
    ids = torch.cat([sample(logits.repeat(100, 1), [request(seed=s, choice=c) for c in range(100)]) for s in range(10)])
    best = logits.softmax(-1)[7]
    assert_frequencies((ids == 7).long(), torch.stack([1 - best, best]))


def test_the_rest_of_the_batch_does_not_change_a_sample():
    logits = torch.randn(40, 300, generator=torch.Generator().manual_seed(0))
    settings = [{}, {"temperature": 0.0}, {"top_p": 0.5}, {"top_k": 4}, {"min_p": 0.3}]
    requests = [request(seed=seed, **settings[seed % 5]) for seed in range(40)]
    alone = [sample(row[None].clone(), [each]).item() for row, each in zip(logits, requests, strict=True)]
    assert sample(logits, requests).tolist() == alone


@pytest.mark.parametrize(
    ("settings", "tokens", "expected"),
    [
        ({}, [0], 1),
        ({"logit_bias": {5: 100.0}}, [0], 5),
        ({"presence_penalty": 0.6}, [0, 1], 4),
        ({"presence_penalty": 0.6}, [1], 1),  # the prompt does not count
        ({"presence_penalty": 0.3}, [0, 1, 1], 1),
        ({"frequency_penalty": 0.3}, [0, 1, 1], 4),
        ({"min_tokens": 2, "stop_ids": [1]}, [0, 3], 4),
        ({"min_tokens": 2, "stop_ids": [1]}, [0, 3, 3], 1),
    ],
)
def test_bias_penalties_and_min_tokens_move_the_greedy_choice(settings, tokens, expected):
    assert sample(LOGITS[None].clone(), [request(tokens, temperature=0.0, **settings)]).item() == expected


def test_logprobs_are_finite_and_the_best_is_equal_to_itself():
    logprobs = torch.tensor([[-torch.inf, 0.3, 0.1]]).log_softmax(-1)
    token = unpack_logprobs(pack_logprobs(logprobs, torch.tensor([1]), 3).tolist()[0], 3)
    assert token.top == [(1, token.logprob), (2, logprobs[0, 2].item()), (0, LOGPROB_FLOOR)]


@pytest.mark.parametrize("size", [300, 4096, 50257])
def test_the_alternatives_are_the_likeliest_wherever_they_lie(size):
    logprobs = torch.randn(3, size, generator=torch.Generator().manual_seed(0))
    logprobs[1, -5:] += 10
    logprobs[2, 130:150] += 10
    for row, expected in zip(pack_logprobs(logprobs, torch.zeros(3).long(), 20).tolist(), logprobs, strict=True):
        values, ids = expected.topk(20)
        assert unpack_logprobs(row, 20).top == list(zip(ids.tolist(), values.tolist(), strict=True))


@pytest.mark.gpu
def test_a_gpu_samples_what_a_cpu_samples():
    logits = torch.randn(64, 5000, generator=torch.Generator().manual_seed(0))
    requests = [request(seed=seed, top_p=0.9, repetition_penalty=1.2, logit_bias={3: 1.0}) for seed in range(64)]
    assert sample(logits.cuda(), requests).tolist() == sample(logits, requests).tolist()
