"""Drives stages in process the way a scheduler would, with every awkwardness that one is allowed."""

import random
from itertools import pairwise

import torch
from safetensors.torch import load_file
from transformers import AutoModelForCausalLM

from towline.comm.frames import BLOCK_SIZE, Span
from towline.pipeline.checkpoint.checkpoint import Checkpoint
from towline.pipeline.stage import StageOptions, load_stage

CPU = torch.device("cpu")


def load(model, layers, *, device=CPU, cache_tokens=1024, progress=lambda state, detail: None, **options):
    checkpoint = model if isinstance(model, Checkpoint) else Checkpoint(str(model))
    return load_stage(checkpoint, layers, StageOptions(device, cache_tokens=cache_tokens, **options), progress)


def load_pipeline(model, cuts=(0, 1, 3, 4), **options):
    """Stages whose caches are full of NaN, so that reading a slot that was never written shows."""
    checkpoint = Checkpoint(str(model))
    stages = [load(checkpoint, layers, **options) for layers in pairwise(cuts)]
    for cache in (cache for stage in stages for cache in stage.cache):
        cache.fill(torch.nan)
    return stages


def random_sequences(lengths=(45, 23, 38, 3), vocab_size=500):
    generator = random.Random(0)
    return [[generator.randrange(3, vocab_size) for _ in range(length)] for length in lengths]


def run_step(stages, spans, sequences):
    """The logprobs of every row of one step."""
    tensor = torch.tensor([token for span in spans for token in sequences[span.sequence][span.start : span.end]])
    for stage in stages:
        tensor = stage.forward(spans, tensor)
    return stages[-1].logits(tensor).log_softmax(-1).cpu()


def run_sequences(stages, sequences, chunk=19, decodes=6):
    """Each sequence's logprobs: prefilled in uneven chunks and then decoded, beside the others, in scattered blocks."""
    generator = random.Random(0)
    free = generator.sample(range(stages[0].num_blocks), stages[0].num_blocks)
    blocks = [[free.pop() for _ in range(0, len(ids), BLOCK_SIZE)] for ids in sequences]
    done = [0] * len(sequences)
    results = [[] for _ in sequences]
    while waiting := [index for index, ids in enumerate(sequences) if done[index] < len(ids)]:
        spans = []
        for index in generator.sample(waiting, len(waiting)):
            prompt_left = len(sequences[index]) - decodes - done[index]
            end = done[index] + max(1, min(prompt_left, generator.randint(chunk // 2, chunk)))
            spans.append(Span(index, done[index], end, blocks[index][: -(-end // BLOCK_SIZE)]))
            done[index] = end
        rows = run_step(stages, spans, sequences).split([span.end - span.start for span in spans])
        for span, logprobs in zip(spans, rows, strict=True):
            results[span.sequence].append(logprobs)
    return [torch.cat(parts) for parts in results]


def worst_error(stages, oracle, sequences=None, **schedule):
    """The largest gap from the oracle, over every token's logprob at every position. NaN if any is NaN."""
    sequences = sequences or random_sequences()
    expected = torch.cat([oracle.logprobs(ids) for ids in sequences])
    return float((torch.cat(run_sequences(stages, sequences, **schedule)) - expected).abs().max())


@torch.no_grad()
def own_error(model, oracle, dtype, device=CPU):
    """What `worst_error` is for the unsplit transformers model in a 16-bit type."""
    rounded = AutoModelForCausalLM.from_pretrained(model, dtype=dtype, attn_implementation="eager").to(device)
    gaps = [
        rounded(torch.tensor([ids], device=device)).logits[0].float().log_softmax(-1).cpu() - oracle.logprobs(ids)
        for ids in random_sequences()
    ]
    return float(torch.cat(gaps).abs().max())


def assert_has_weights_of(checkpoint, folder):
    tensors = load_file(folder / "model.safetensors")
    checkpoint.download(tensors, lambda detail: None)
    torch.testing.assert_close({name: checkpoint.read_tensor(name) for name in tensors}, tensors, rtol=0, atol=0)
