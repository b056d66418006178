"""The fused sampler gives what the plain one gives on a CPU."""

import os
import random
from array import array
from dataclasses import replace

import numpy as np
import pytest
import torch
import triton
import triton.language as tl

from towline.comm.frames import Span
from towline.comm.messages import SamplingParams
from towline.pipeline.backends.cuda import logprobs, sampling
from towline.pipeline.backends.verify import noise
from towline.pipeline.sampling import fused_sampler
from towline.pipeline.sampling.fused_sampler import FusedSampler
from towline.pipeline.sampling.prompt_logprobs import PromptLogprobs
from towline.pipeline.sampling.sampler import Sampler, SampleRequest, _gumbel_noise, noise_keys

VOCAB = 1100  # more than a tile, with the last group cut short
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
    monkeypatch.setattr(sampling, "_CHOOSE_TILE", 8)
    monkeypatch.setattr(logprobs, "_TILE", 8)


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
        "logit_bias": {id_: chance.uniform(-2, 2) for id_ in [*likely[::2], 0, len(logits) - 1]},
        "min_tokens": 50,
        "allowed": mask_of(np.random.default_rng(likely).random(len(logits)) < 0.6),
    }
    settings |= {name: value for name, value in processors.items() if chance.random() < 0.2}
    tokens, drafts = chance.choices(likely, k=9), chance.choices(likely, k=chance.randrange(3))
    return request(tokens, 4, drafts=drafts, seed=chance.getrandbits(40), stop_ids=likely[:3], **settings)


def assert_same_samples(sampler, logits, requests, device, atol=2e-5):
    actual = sampler.sample(logits.to(device), requests, 0).cpu()
    torch.testing.assert_close(actual, Sampler().sample(logits.clone(), requests, 0), rtol=0, atol=atol, equal_nan=True)


@pytest.mark.parametrize("seed", range(NUM_SEEDS))
@pytest.mark.parametrize("shape", SHAPES)
def test_any_settings_give_the_plain_sampler_s_tokens_and_confidences(device, shape, seed):
    chance = random.Random(f"{shape}{seed}")
    dtype = chance.choice([torch.float32, torch.bfloat16, torch.float16])
    logits = SHAPES[shape](noise((3, VOCAB), seed)).to(dtype)
    requests = [random_request(chance, row) for row in logits]
    assert_same_samples(sampler := fused(device, dtype), logits, requests, device)
    actual = sampler.propose(logits[:1].to(device), requests[:1], VOCAB)
    assert actual[0] == pytest.approx(Sampler().propose(logits[:1].clone(), requests[:1], VOCAB)[0], abs=1e-3)


@pytest.mark.skipif(torch.cuda.is_available(), reason="it needs the stand-in")
@pytest.mark.parametrize("stand_in", ["cuda:0"], indirect=True)
def test_with_every_processor_neither_sampler_waits_for_the_device(stand_in):
    logits, allowed = noise((2, 40)), mask_of(np.arange(40) % 3 > 0)
    settings = {"repetition_penalty": 2.0, "presence_penalty": 1.0, "logit_bias": {4: 1.0}, "min_tokens": 9}
    requests = [request(top_p=0.8), request([1, 2, 2], allowed=allowed, stop_ids=[5], **settings)]
    expected = Sampler().sample(logits.clone(), requests, 2)
    for sampler in (Sampler(), fused(stand_in.device, vocab_size=40)):
        on_device = logits.to(stand_in.device)
        num_waits, num_launches = len(stand_in.waits), len(stand_in.launches)
        packed = sampler.sample(on_device, requests, 2)
        assert len(stand_in.waits) == num_waits
        num_launches = len(stand_in.launches) - num_launches
        torch.testing.assert_close(packed.cpu(), expected)
    assert num_launches == 7  # the fused one's six kernels, and one copy


@triton.jit
def write_noise(output, key, COUNT: tl.constexpr):
    ids = tl.arange(0, COUNT)
    tl.store(output + ids, sampling._noise(tl.load(key), ids))


def test_the_noise_is_the_cpu_s_even_where_it_is_largest(device):
    expected = _gumbel_noise([own := request(seed=3)], 1 << 17, torch.device("cpu"))[0]
    actual, key = torch.empty_like(expected, device=device), torch.from_numpy(noise_keys([own])).to(device)
    count = 1 << 17 if device.type == "cpu" else 1 << 12  # a GPU would take minutes to compile so large a program
    write_noise[(1,)](actual, key, COUNT=count)
    assert expected.max() > 11
    torch.testing.assert_close(actual[:count].cpu(), expected[:count], rtol=0, atol=2e-6)


def test_a_tie_goes_to_the_lowest_id_and_top_p_weighs_exactly_k_tokens(device):
    logits = torch.full((3, VOCAB), -50.0)
    logits[0, [1090, 700, 701]] = 1.0
    logits[1:, 200:] = 0.0
    logits[1:, 5] = 1.0  # of 2 tokens it has 0.73 of the mass, and of all that tie for second place, nearly none
    requests = [request(temperature=0.0), request(top_k=2, top_p=0.7), request(top_k=2, top_p=0.75)]
    first, alone, tied = fused(device).sample(logits.to(device), requests, 0)[:, 0].tolist()
    assert (first, alone) == (700, 5) and tied == Sampler().sample(logits, requests, 0)[2, 0] >= 200


@pytest.mark.filterwarnings("ignore::RuntimeWarning")  # of the interpreter's arithmetic
def test_a_row_that_is_no_distribution_gives_nan_and_ids_within_the_vocabulary(device):
    logits = noise((5, VOCAB))
    logits[0, 1099], logits[1], logits[2, 7], logits[3] = torch.nan, torch.nan, torch.inf, -torch.inf
    requests = [request(top_p=0.5)] * 4 + [request(allowed=mask_of(np.zeros(VOCAB, bool)))]
    packed = fused(device).sample(logits.to(device), requests, 1).cpu()
    assert packed[:, 1].isnan().tolist() == [True] * 4 + [False] and packed[4, 0] == 0
    assert ((packed[:, ::2] >= 0) & (packed[:, ::2] < VOCAB)).all()
    assert fused(device).propose(logits[3:4].to(device), requests[:1], VOCAB) == [(0, 0.0)]


def test_alternatives_and_ranks_are_right_with_ties_and_with_few_possible_tokens(device):
    logits = (noise((2, VOCAB)) * 2).round()
    logits[1, :-3] = -torch.inf
    ids = torch.tensor([17, 3])
    actual = fused(device).score(logits.to(device), ids.to(device), 12, True).cpu()
    expected = Sampler().score(logits, ids, 12, True)
    expected[:, 2:14] = logits.sort(descending=True, stable=True).indices[:, :12]
    torch.testing.assert_close(actual, expected, rtol=0, atol=2e-5)


def test_a_step_sends_only_new_tokens_and_sequences_take_turns_at_too_few_slots(device, monkeypatch):
    monkeypatch.setattr(fused_sampler, "_MIN_SLOTS", 2)
    sampler, sent, upload = fused(device, vocab_size=40), [], sampling._upload
    monkeypatch.setattr(sampling, "_upload", lambda tables, device: sent.append(tables) or upload(tables, device))
    logits = -torch.arange(40.0).repeat(3, 1) / 8 - 1  # so each takes the first id that it has not used
    histories = [array("i", [0] * 1500 + [1 + row]) for row in range(3)]
    settings = {"temperature": 0.0, "repetition_penalty": 50.0, "frequency_penalty": 0.1}

    def step(*rows):
        requests = [request(histories[row], 1400, **settings) for row in rows]
        ids = [int(id_) for id_ in sampler.sample(logits[: len(rows)].to(device), requests, 0)[:, 0].tolist()]
        for row, id_ in zip(rows, ids, strict=True):
            histories[row].append(id_)
        return ids

    assert [step(0, 1), step(1, 0)] == [[2, 1], [3, 3]]
    assert sum(map(len, sent[-1].words)) == 2
    assert step(2, 0, 1) == [1, 4, 4]


def test_a_request_that_serves_every_step_gets_new_noise_and_outgrows_its_min_tokens(device):
    logits, sampler = noise((2, 40)), fused(device, vocab_size=40)
    requests = [request([0], min_tokens=1, stop_ids=list(range(39))), request([0], seed=1, logit_bias={3: -1.0})]
    for is_banned in (True, False):
        ids = sampler.sample(logits.to(device), requests, 0)[:, 0].tolist()
        assert ids == Sampler().sample(logits.clone(), list(map(replace, requests)), 0)[:, 0].tolist()
        assert (ids[0] == 39) == is_banned
        for each in requests:
            each.tokens.append(0)


def test_a_long_bias_is_added_whole_and_a_proposer_keeps_to_the_served_vocabulary(device):
    bias = {id_: -9.0 for id_ in range(VOCAB + 50) if id_ not in (1070, 1098)}
    logits = torch.zeros(1, VOCAB).index_fill(1, torch.tensor([1098]), 1.0)
    requests = [request(temperature=0.0, logit_bias=bias)]
    assert [fused(device).propose(logits.to(device), requests, size)[0][0] for size in (1200, 1090)] == [1098, 1070]


def test_a_step_s_prompts_are_scored_in_one_pass_of_the_head(device):
    passes, hidden, ranked = [], noise((6, 40)), SamplingParams(seed=0, score_prompt=True, rank_prompt=True)
    # The third has the first's block, and another token after it.
    prompts = [([0], [1, 2, 3], range(1, 3), SamplingParams(seed=0)), ([1], [4, 5, 6], range(1, 2), ranked)]
    prompts.append(([0], [1, 2, 9], range(2, 3), SamplingParams(seed=0)))
    results = []
    for sampler, own in ((Sampler(), hidden), (fused(device, vocab_size=40), hidden.to(device))):
        passes.clear()
        scores = PromptLogprobs(lambda rows: passes.append(len(rows)) or rows, 2, sampler)
        scores.store_hidden([Span(0, 0, 3, [0]), Span(1, 0, 3, [1])], own)
        scores.score_ahead(prompts)
        results.append([scores.score(*prompt, False) for prompt in prompts])
        scores.collect()
    assert passes == [3, 1]
    for plain, batched in zip(*results, strict=True):
        np.testing.assert_allclose(batched[:, :2], plain[:, :2], atol=2e-5)
    assert results[1][1][0, -1] == results[0][1][0, -1] > 0


@pytest.mark.gpu
@pytest.mark.parametrize("shape", SHAPES)
def test_a_gpu_gives_a_cpu_s_tokens_for_a_whole_batch_and_the_same_bits_each_time(device, shape, monkeypatch):
    monkeypatch.undo()  # the real tiles
    chance, vocab_size = random.Random(shape), 128_256
    logits = SHAPES[shape](noise((64, vocab_size))).bfloat16()
    requests = [random_request(chance, row) for row in logits]
    sampler = fused(device, torch.bfloat16, vocab_size)
    assert_same_samples(sampler, logits, requests, device, atol=2e-4)  # a CPU's softmax sums so many less exactly
    first = sampler.sample(logits := logits.to(device), requests, 20)
    assert all(torch.equal(sampler.sample(logits, requests, 20), first) for _ in range(20))
    assert torch.equal(sampler.sample(logits[5:6], requests[5:6], 20), first[5:6])
