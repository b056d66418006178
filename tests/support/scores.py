"""Holding a running pipeline's logprobs against the oracle's."""

import torch

PROMPTS = [
    "The capital of France is",
    "Tea 🍵 costs ¥300 — “cheap”",
    "def mean(values):\n    return",
    # Longer than a chunk, and than several blocks.
    "A canal boat is pulled by a horse that walks along the bank. The line runs from its harness to a short mast, "
    "so that the boat keeps clear of the side. At a bridge the path may change banks, and the horse crosses by a "
    "ramp that turns back under the arch, so the line need never be cast off. A good horse could pull thirty tons "
    "at a walking pace all day, which is about fifty times what it could draw in a cart. When the railways came,",
]
NEW_TOKENS = 12


def greedy_sequences(oracle):
    """Each prompt's ids, followed by what the oracle generates."""
    prompts = [oracle.tokenizer(prompt).input_ids for prompt in PROMPTS]
    return [prompt + oracle.greedy(prompt, NEW_TOKENS) for prompt in prompts]


def scores(logprobs, ids):
    """What a reply holds for each token after the first: its logprob, then the five best."""
    logprobs = logprobs[:-1]
    return torch.cat([logprobs.gather(1, torch.tensor(ids[1:])[:, None]), logprobs.topk(5).values], dim=1)


def reported_scores(choice):
    logprobs = choice["logprobs"]
    rows = zip(logprobs["token_logprobs"][1:], logprobs["top_logprobs"][1:], strict=True)
    return torch.tensor([[own, *sorted(top.values(), reverse=True)[:5]] for own, top in rows])


def worst_error(choices, oracle, sequences):
    pairs = zip(choices, sequences, strict=True)
    return max((reported_scores(c) - scores(oracle.logprobs(ids), ids)).abs().max().item() for c, ids in pairs)


def worst_gap(oracle, other, sequences):
    """How far another run of transformers itself is from the oracle."""
    return max((scores(oracle.logprobs(s), s) - scores(other.logprobs(s), s)).abs().max().item() for s in sequences)
