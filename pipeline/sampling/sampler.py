"""Choosing a token for each row of logits, and reading logprobs from them."""

from collections.abc import Sequence
from dataclasses import dataclass
from hashlib import blake2b

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from ...comm.messages import SamplingParams, Token
from ..transfer import indices, to_device

LOGPROB_FLOOR = -9999.0
_GREEDY_BELOW = 1e-5  # dividing by a smaller temperature could overflow
_GROUP = 128
_CACHED_LOGITS = 1 << 16  # noise takes many passes over its rows, so a CPU works on as many as stay in its cache


@dataclass(frozen=True)
class SampleRequest:
    """All that decides a sequence's next token, besides the logits."""

    sampling: SamplingParams
    choice: int
    tokens: Sequence[int]  # prompt, then generated
    prompt_length: int
    allowed: Tensor | None = None  # a grammar's mask over the vocabulary
    drafts: Sequence[int] = ()  # taken to follow `tokens`, which the draws of a sequence share

    @property
    def position(self) -> int:
        return len(self.tokens) + len(self.drafts)

    def ids(self, start: int) -> NDArray[np.int64]:
        """From `start` on, the drafts included."""
        return np.concatenate([np.array(part, dtype=np.int64) for part in (self.tokens[start:], self.drafts)])


def sample(logits: Tensor, draws: Sequence[SampleRequest]) -> Tensor:
    """One id per row, by Gumbel-max. Overwrites `logits`, and never waits for their device.

    The noise depends on seed, choice, position and token id alone, so neither batch mates nor recomputation
    change the text, and rounding in the logits matters only between two near-equal winners.
    """
    for row, draw in zip(logits, draws, strict=True):
        _adjust(row, draw)
    random = [index for index, draw in enumerate(draws) if draw.sampling.temperature >= _GREEDY_BELOW]
    count = max(1, _CACHED_LOGITS // logits.shape[1] if logits.is_cpu else len(random))
    for part in (random[start : start + count] for start in range(0, len(random), count)):
        chosen, rows = [draws[index] for index in part], indices(part, logits.device)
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


def _adjust(logits: Tensor, draw: SampleRequest) -> None:
    """Has no Python loop over ids, of which there may be tens of thousands for each row."""
    sampling, device = draw.sampling, logits.device
    if sampling.repetition_penalty != 1:
        seen = to_device(torch.from_numpy(_counted(draw.ids(0))[0]), device)
        old = logits[seen]
        logits[seen] = torch.where(old > 0, old / sampling.repetition_penalty, old * sampling.repetition_penalty)
    if bias := sampling.logit_bias:
        _add(logits, np.fromiter(bias, np.int64, len(bias)), np.fromiter(bias.values(), np.float64, len(bias)))
    if sampling.frequency_penalty or sampling.presence_penalty:
        ids, counts = _counted(draw.ids(draw.prompt_length))
        _add(logits, ids, -counts * np.float64(sampling.frequency_penalty) - sampling.presence_penalty)
    if draw.position - draw.prompt_length < sampling.min_tokens:
        logits.index_fill_(0, indices(sampling.stop_ids, device), -torch.inf)
    if draw.allowed is not None:
        logits.masked_fill_(~to_device(draw.allowed, device), -torch.inf)


def _counted(ids: NDArray[np.int64]) -> tuple[NDArray[np.intp], NDArray[np.intp]]:
    """The distinct ids, and how often each occurs. `np.unique` would sort them."""
    counts = np.bincount(ids)
    distinct = np.flatnonzero(counts > 0)
    return distinct, counts[distinct]


def _add(logits: Tensor, ids: NDArray[np.int64], amounts: NDArray[np.float64]) -> None:
    device = logits.device
    logits[to_device(torch.from_numpy(ids), device)] += to_device(torch.from_numpy(amounts).to(logits.dtype), device)


def _truncate(logits: Tensor, draws: Sequence[SampleRequest]) -> Tensor:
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


def _gumbel(draws: Sequence[SampleRequest], size: int, device: torch.device) -> Tensor:
    """SplitMix64 of each row's key and each token id. Integer arithmetic gives the same bits on every device."""
    names = (f"{draw.sampling.seed}/{draw.choice}/{draw.position}".encode() for draw in draws)
    keys = [int.from_bytes(blake2b(name, digest_size=8).digest(), signed=True) for name in names]
    bits = indices(keys, device)[:, None] + torch.arange(size, device=device) * (0x9E3779B97F4A7C15 - 2**64)
    for shift, factor in ((30, 0xBF58476D1CE4E5B9), (27, 0x94D049BB133111EB)):
        bits ^= (bits >> shift) & (2 ** (64 - shift) - 1)
        bits *= factor - 2**64
    # Large noise comes from values near 0, where floats are dense, so that rare tokens keep their true chance.
    uniform = ((bits & (2**63 - 1)).float() * 2.0**-63).clamp_(2.0**-63, 1 - 2.0**-24)
    return -torch.log(-torch.log1p(-uniform))
