"""The sampler: chooses a token for each row of logits, and packs its logprobs."""

from collections.abc import Sequence
from dataclasses import dataclass
from hashlib import blake2b

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from ...comm.messages import SamplingParams, Token
from ..backends import ops
from ..backends.ops import indices, to_device

LOGPROB_FLOOR = -9999.0
_GREEDY_BELOW = 1e-5  # dividing by a smaller temperature could overflow


@dataclass(frozen=True)
class SampleRequest:
    """All that decides a sequence's next token, besides the logits."""

    sampling: SamplingParams
    choice: int
    tokens: Sequence[int]  # prompt, then generated
    prompt_length: int
    allowed: Tensor | None = None  # a grammar's mask over the vocabulary
    drafts: Sequence[int] = ()  # assumed to follow `tokens`, which a sequence's requests share

    @property
    def position(self) -> int:
        return len(self.tokens) + len(self.drafts)

    def ids(self, start: int) -> NDArray[np.int64]:
        """From `start` on, the drafts included."""
        return np.concatenate([np.array(part, dtype=np.int64) for part in (self.tokens[start:], self.drafts)])


class Sampler:
    """In plain PyTorch, on any device."""

    max_rows = 64  # of logits at a time, to bound their memory

    def sample(self, logits: Tensor, requests: Sequence[SampleRequest], num_alternatives: int) -> Tensor:
        """A row of `pack_logprobs` for each row of `logits`, which it may overwrite. It waits for no device."""
        logprobs = logits.log_softmax(dim=-1)  # the model's own distribution, before sampling reshapes it
        return pack_logprobs(logprobs, sample(logits, requests), num_alternatives)


def sample(logits: Tensor, requests: Sequence[SampleRequest]) -> Tensor:
    """One id per row, by Gumbel-max. Overwrites `logits`, and never waits for their device.

    The noise depends on seed, choice, position and token id alone, so neither the rest of the batch nor
    recomputation changes the text, and rounding in the logits matters only between two near-equal winners.
    """
    for row, request in zip(logits, requests, strict=True):
        _apply_logit_processors(row, request)
    random = [index for index, request in enumerate(requests) if request.sampling.temperature >= _GREEDY_BELOW]
    num_rows = ops.rows_per_pass(logits)
    for part in (random[start : start + num_rows] for start in range(0, len(random), num_rows)):
        chosen, rows = [requests[index] for index in part], indices(part, logits.device)
        filtered = _apply_temperature_and_filters(logits.index_select(0, rows), chosen)
        logits.index_copy_(0, rows, filtered + _gumbel_noise(chosen, logits.shape[1], logits.device))
    return ops.argmax(logits)


def sample_with_confidence(logits: Tensor, requests: Sequence[SampleRequest]) -> list[tuple[int, float]]:
    """For a proposer. It has the noise that the real sample will, so two models that nearly agree pick one token."""
    ids = sample(logits, requests)
    # `sample` leaves the noisy logits in place. The winner's softmax over them says how clearly it won.
    confidence = logits.softmax(dim=-1).gather(1, ids[:, None])[:, 0].nan_to_num()
    return [(int(token), share) for token, share in torch.stack([ids.float(), confidence], dim=1).tolist()]


def pack_logprobs(logprobs: Tensor, ids: Tensor, num_alternatives: int) -> Tensor:
    """Packs a row for each id: itself, its logprob, the top ids, their logprobs. One tensor, for one device sync."""
    top_values, top_ids = ops.top_k(logprobs, num_alternatives)
    own = logprobs.gather(1, ids[:, None])
    ids_and_values = [ids[:, None], own.clamp(min=LOGPROB_FLOOR), top_ids, top_values.clamp(min=LOGPROB_FLOOR)]
    return torch.cat([part.float() for part in ids_and_values], dim=1)  # exact for ids below 2**24


def unpack_logprobs(row: list[float], num_alternatives: int) -> Token:
    """Unpacks a row of `pack_logprobs`, which may hold more alternatives than this token wants."""
    values = len(row) // 2 + 1  # where the alternatives' logprobs start
    return Token(int(row[0]), row[1], [(int(row[2 + rank]), row[values + rank]) for rank in range(num_alternatives)])


def _apply_logit_processors(logits: Tensor, request: SampleRequest) -> None:
    """Penalties, logit bias, `min_tokens` and the grammar's mask. No Python loop: ids can be tens of thousands."""
    sampling, device = request.sampling, logits.device
    if sampling.repetition_penalty != 1:
        seen = to_device(torch.from_numpy(_count_ids(request.ids(0))[0]), device)
        old = logits[seen]
        logits[seen] = torch.where(old > 0, old / sampling.repetition_penalty, old * sampling.repetition_penalty)
    if bias := sampling.logit_bias:
        _add(logits, np.fromiter(bias, np.int64, len(bias)), np.fromiter(bias.values(), np.float64, len(bias)))
    if sampling.frequency_penalty or sampling.presence_penalty:
        ids, counts = _count_ids(request.ids(request.prompt_length))
        _add(logits, ids, -counts * np.float64(sampling.frequency_penalty) - sampling.presence_penalty)
    if request.position - request.prompt_length < sampling.min_tokens:
        logits.index_fill_(0, indices(sampling.stop_ids, device), -torch.inf)
    if request.allowed is not None:
        logits.masked_fill_(~to_device(request.allowed, device), -torch.inf)


def _count_ids(ids: NDArray[np.int64]) -> tuple[NDArray[np.intp], NDArray[np.intp]]:
    """The distinct ids, and how often each occurs. `np.unique` would sort them."""
    counts = np.bincount(ids)
    distinct = np.flatnonzero(counts > 0)
    return distinct, counts[distinct]


def _add(logits: Tensor, ids: NDArray[np.int64], amounts: NDArray[np.float64]) -> None:
    device = logits.device
    logits[to_device(torch.from_numpy(ids), device)] += to_device(torch.from_numpy(amounts).to(logits.dtype), device)


def _apply_temperature_and_filters(logits: Tensor, requests: Sequence[SampleRequest]) -> Tensor:
    """Applies temperature, `top_k`, `top_p` and `min_p`, in that order. Tokens that tie stay or go together."""
    size = logits.shape[1]
    settings = [(s.temperature, min(s.top_k or size, size), s.top_p, s.min_p) for s in (r.sampling for r in requests)]
    table = to_device(torch.tensor(settings, dtype=logits.dtype), logits.device)
    temperature, top_k, top_p, min_p = table.split(1, dim=1)
    logits = (logits - logits.amax(dim=-1, keepdim=True)) / temperature
    floor = min_p.log()
    if any(request.sampling.top_k or request.sampling.top_p < 1 for request in requests):
        ranked = ops.sort_descending(logits)
        in_top_k = torch.arange(size, device=logits.device) < top_k
        mass = (ranked.exp() * in_top_k).cumsum(dim=-1)
        last = torch.where(top_p < 1, (mass < top_p * mass[:, -1:]).sum(dim=-1, keepdim=True), top_k.long() - 1)
        floor = torch.maximum(floor, ranked.gather(1, last))
    return logits.masked_fill_(logits < floor, -torch.inf)


def _gumbel_noise(requests: Sequence[SampleRequest], size: int, device: torch.device) -> Tensor:
    """SplitMix64 of each row's key and each token id. Integer arithmetic gives the same bits on every device."""
    names = (f"{request.sampling.seed}/{request.choice}/{request.position}".encode() for request in requests)
    keys = [int.from_bytes(blake2b(name, digest_size=8).digest(), signed=True) for name in names]
    bits = indices(keys, device)[:, None] + torch.arange(size, device=device) * (0x9E3779B97F4A7C15 - 2**64)
    for shift, factor in ((30, 0xBF58476D1CE4E5B9), (27, 0x94D049BB133111EB)):
        bits ^= (bits >> shift) & (2 ** (64 - shift) - 1)
        bits *= factor - 2**64
    # Large noise comes from values near 0, where floats are dense, so that rare tokens keep their true probability.
    uniform = ((bits & (2**63 - 1)).float() * 2.0**-63).clamp_(2.0**-63, 1 - 2.0**-24)
    return -torch.log(-torch.log1p(-uniform))
