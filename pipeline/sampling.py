"""Choosing a token for each row of logits, and reading logprobs from them."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from hashlib import blake2b

import numpy as np
import torch
from torch import Tensor

from ..comm.messages import Sampling, Token
from .transfer import indices, to_device

LOGPROB_FLOOR = -9999.0
_GREEDY_BELOW = 1e-5  # dividing by a smaller temperature could overflow
_GROUP = 128


@dataclass(frozen=True)
class Draw:
    """All that decides a sequence's next token, besides the logits."""

    sampling: Sampling
    choice: int
    tokens: list[int]  # prompt, then generated
    prompt_length: int
    allowed: Tensor | None = None  # a grammar's mask over the vocabulary


def sample(logits: Tensor, draws: Sequence[Draw]) -> Tensor:
    """One id per row, by Gumbel-max. Overwrites `logits`, and never waits for their device.

    The noise depends on seed, choice, position and token id alone, so neither batch mates nor recomputation
    change the text, and rounding in the logits matters only between two near-equal winners.
    """
    for row, draw in zip(logits, draws, strict=True):
        _adjust(row, draw)
    random = [index for index, draw in enumerate(draws) if draw.sampling.temperature >= _GREEDY_BELOW]
    if random:
        chosen, rows = [draws[index] for index in random], indices(random, logits.device)
        noisy = _truncate(logits.index_select(0, rows), chosen) + _gumbel(chosen, logits.shape[1], logits.device)
        logits.index_copy_(0, rows, noisy)
    # numpy's argmax uses vector instructions, and torch's does not.
    return torch.from_numpy(logits.numpy().argmax(-1)) if logits.is_cpu else logits.argmax(dim=-1)


def describe(logprobs: Tensor, ids: Tensor, alternatives: int) -> Tensor:
    """A row for each id: itself, its logprob, the likeliest ids, their logprobs. One tensor, for one device sync."""
    top_values, top_ids = _top(logprobs, alternatives)
    own = logprobs.gather(1, ids[:, None])
    ids_and_values = [ids[:, None], own.clamp(min=LOGPROB_FLOOR), top_ids, top_values.clamp(min=LOGPROB_FLOOR)]
    return torch.cat([part.float() for part in ids_and_values], dim=1)  # exact for ids below 2**24


def to_token(row: list[float], alternatives: int) -> Token:
    """Reads a row of `describe`, which may hold more alternatives than this token wants."""
    values = len(row) // 2 + 1
    return Token(int(row[0]), row[1], [(int(row[2 + rank]), row[values + rank]) for rank in range(alternatives)])


def _top(logprobs: Tensor, count: int) -> tuple[Tensor, Tensor]:
    """`topk`, but only over the groups of ids with the highest peaks. On a CPU that is several times quicker."""
    rows, size = logprobs.shape
    groups, rest = divmod(size, _GROUP)
    if not logprobs.is_cpu or not 0 < count < groups:
        return logprobs.topk(count)
    best = logprobs[:, : size - rest].unflatten(1, (groups, _GROUP)).amax(dim=-1).topk(count).indices
    ids = (best[..., None] * _GROUP + torch.arange(_GROUP)).flatten(1)
    ids = torch.cat([ids, torch.arange(size - rest, size).expand(rows, rest)], dim=1)
    values, places = logprobs.gather(1, ids).topk(count)
    return values, ids.gather(1, places)


def _adjust(logits: Tensor, draw: Draw) -> None:
    sampling, device = draw.sampling, logits.device
    if sampling.repetition_penalty != 1:
        seen = indices(list(set(draw.tokens)), device)
        old = logits[seen]
        logits[seen] = torch.where(old > 0, old / sampling.repetition_penalty, old * sampling.repetition_penalty)
    bias = dict(sampling.logit_bias)
    if sampling.frequency_penalty or sampling.presence_penalty:
        for token, count in Counter(draw.tokens[draw.prompt_length :]).items():
            bias[token] = bias.get(token, 0.0) - count * sampling.frequency_penalty - sampling.presence_penalty
    if bias:
        logits[indices(list(bias), device)] += to_device(torch.tensor(list(bias.values()), dtype=logits.dtype), device)
    if len(draw.tokens) - draw.prompt_length < sampling.min_tokens:
        logits.index_fill_(0, indices(sampling.stop_ids, device), -torch.inf)
    if draw.allowed is not None:
        logits.masked_fill_(~to_device(draw.allowed, device), -torch.inf)


def _truncate(logits: Tensor, draws: Sequence[Draw]) -> Tensor:
    """Applies temperature, `top_k`, `top_p` and `min_p`, in that order. Tokens that tie stay or go together."""
    size = logits.shape[1]
    settings = [(s.temperature, min(s.top_k or size, size), s.top_p, s.min_p) for s in (d.sampling for d in draws)]
    table = to_device(torch.tensor(settings, dtype=logits.dtype), logits.device)
    temperature, top_k, top_p, min_p = table.split(1, dim=1)
    logits = (logits - logits.amax(dim=-1, keepdim=True)) / temperature
    floor = min_p.log()
    if any(draw.sampling.top_k or draw.sampling.top_p < 1 for draw in draws):
        ranked = _descending(logits)
        in_top_k = torch.arange(size, device=logits.device) < top_k
        mass = (ranked.exp() * in_top_k).cumsum(dim=-1)
        last = torch.where(top_p < 1, (mass < top_p * mass[:, -1:]).sum(dim=-1, keepdim=True), top_k.long() - 1)
        floor = torch.maximum(floor, ranked.gather(1, last))
    return logits.masked_fill_(logits < floor, -torch.inf)


def _descending(logits: Tensor) -> Tensor:
    if logits.is_cpu:  # numpy sorts values alone, with vector instructions; torch drags the indices along
        return -torch.from_numpy(np.sort(-logits.numpy()))
    return logits.sort(descending=True).values


def _gumbel(draws: Sequence[Draw], size: int, device: torch.device) -> Tensor:
    """SplitMix64 of each row's key and each token id. Integer arithmetic gives the same bits on every device."""
    names = (f"{draw.sampling.seed}/{draw.choice}/{len(draw.tokens)}".encode() for draw in draws)
    keys = [int.from_bytes(blake2b(name, digest_size=8).digest(), signed=True) for name in names]
    bits = indices(keys, device)[:, None] + torch.arange(size, device=device) * (0x9E3779B97F4A7C15 - 2**64)
    for shift, factor in ((30, 0xBF58476D1CE4E5B9), (27, 0x94D049BB133111EB)):
        bits ^= (bits >> shift) & (2 ** (64 - shift) - 1)
        bits *= factor - 2**64
    # Large noise comes from values near 0, where floats are dense, so that rare tokens keep their true chance.
    uniform = ((bits & (2**63 - 1)).float() * 2.0**-63).clamp_(2.0**-63, 1 - 2.0**-24)
    return -torch.log(-torch.log1p(-uniform))
