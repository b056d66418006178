"""The sampler: chooses a token for each row of logits, and packs its logprobs."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from hashlib import blake2b

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from ...comm.messages import MAX_ALTERNATIVES, SamplingParams, Token
from ..backends import ops
from ..backends.ops import indices, to_device

LOGPROB_FLOOR = -9999.0
_GREEDY_BELOW = 1e-5  # dividing by a smaller temperature could overflow
_LOGIT_COPIES = 4  # logits, logprobs, noise, and a sort for top_p


@dataclass(slots=True)  # a frozen one takes three times as long to make
class SampleRequest:
    """All that decides a sequence's next token, besides the logits."""

    sampling: SamplingParams
    choice: int
    tokens: Sequence[int]  # prompt, then generated. Between requests it may only grow.
    prompt_length: int
    allowed: Tensor | None = None  # a grammar's mask, as int32 words with a bit for each id
    drafts: Sequence[int] = ()  # assumed to follow `tokens`, which a sequence's requests share
    # Kept by `noise_keys` and by the fused sampler, since most sequences use one request for every step.
    seed_hash: blake2b | None = field(default=None, init=False, repr=False, compare=False)
    settings_row: bytes = field(default=b"", init=False, repr=False, compare=False)

    @property
    def position(self) -> int:
        return len(self.tokens) + len(self.drafts)

    @property
    def is_greedy(self) -> bool:
        return self.sampling.temperature < _GREEDY_BELOW

    @property
    def bans_stop_ids(self) -> bool:
        return self.position - self.prompt_length < self.sampling.min_tokens

    def ids(self, start: int) -> NDArray[np.int64]:
        """From `start` on, the drafts included."""
        return np.concatenate([np.array(part, dtype=np.int64) for part in (self.tokens[start:], self.drafts)])


class Sampler:
    """In plain PyTorch, on any device. It takes logits of any float dtype, and may overwrite them."""

    max_rows = 64  # of logits at a time, to bound their memory

    def sample(self, logits: Tensor, requests: Sequence[SampleRequest], num_alternatives: int) -> Tensor:
        """A row of `pack_logprobs` for each row of `logits`. It waits for no device."""
        logits = logits.float()
        logprobs = logits.log_softmax(dim=-1)  # the model's own distribution, before sampling reshapes it
        return pack_logprobs(logprobs, sample(logits, requests), num_alternatives)

    def score(self, logits: Tensor, ids: Tensor, num_alternatives: int, with_ranks: bool) -> Tensor:
        """For each given id, a row of `pack_logprobs`, and then its rank if asked. It leaves `logits` as they are."""
        logits = logits.float()
        packed = pack_logprobs(logits.log_softmax(dim=-1), ids, num_alternatives)
        if not with_ranks:
            return packed
        ranks = (logits > logits.gather(1, ids[:, None])).sum(dim=1, keepdim=True, dtype=torch.float32) + 1
        return torch.cat([packed, ranks], dim=1)

    def propose(self, logits: Tensor, requests: Sequence[SampleRequest], vocab_size: int) -> list[tuple[int, float]]:
        """For a proposer: ids below the served model's `vocab_size`, each with a confidence.

        It has the noise that the real sample will, so two models that nearly agree pick one token.
        """
        logits = logits.float()
        if missing := vocab_size - logits.shape[1]:
            logits = torch.nn.functional.pad(logits, (0, missing), value=-torch.inf)
        ids = sample(logits, requests)
        # `sample` leaves the noisy logits in place. The winner's softmax over them says how clearly it won.
        return read_proposals(ids, logits.softmax(dim=-1).gather(1, ids[:, None])[:, 0].nan_to_num())

    def try_largest(self, logits: Tensor) -> None:
        """Takes as much memory as sampling these can, to have it measured."""
        costliest = SampleRequest(SamplingParams(seed=0, top_p=0.5), 0, [0], 1)
        self.sample(logits, [costliest] * len(logits), min(MAX_ALTERNATIVES, logits.shape[1]))

    def release(self) -> None:
        """Frees what it keeps on the device, until it is next needed."""


def plain_sampler_bytes(vocab_size: int) -> int:
    """An allowance for `max_rows` of logits, and for sampling them."""
    return _LOGIT_COPIES * Sampler.max_rows * vocab_size * torch.float32.itemsize


def sample(logits: Tensor, requests: Sequence[SampleRequest]) -> Tensor:
    """One id per row, by Gumbel-max. Overwrites `logits`, and never waits for their device.

    The noise depends on seed, choice, position and token id alone, so neither the rest of the batch nor
    recomputation changes the text, and rounding in the logits matters only between two near-equal winners.
    """
    if len(logits) != len(requests):
        raise ValueError(f"{len(logits)} rows of logits need as many requests, not {len(requests)}")
    _apply_logit_processors(logits, requests)
    random = [index for index, request in enumerate(requests) if not request.is_greedy]
    num_rows = ops.rows_per_pass(logits)
    for part in (random[start : start + num_rows] for start in range(0, len(random), num_rows)):
        chosen, rows = [requests[index] for index in part], indices(part, logits.device)
        filtered = _apply_temperature_and_filters(logits.index_select(0, rows), chosen)
        logits.index_copy_(0, rows, filtered + _gumbel_noise(chosen, logits.shape[1], logits.device))
    return ops.argmax(logits)


def noise_keys(requests: Sequence[SampleRequest]) -> NDArray[np.int64]:
    """A hash of each one's seed, choice and position."""
    digests = []
    for request in requests:
        if request.seed_hash is None:
            request.seed_hash = blake2b(b"%d/%d/" % (request.sampling.seed, request.choice), digest_size=8)
        key = request.seed_hash.copy()
        key.update(b"%d" % (len(request.tokens) + len(request.drafts)))
        digests.append(key.digest())
    return np.frombuffer(b"".join(digests), ">i8").astype(np.int64)


def read_proposals(ids: Tensor, confidences: Tensor) -> list[tuple[int, float]]:
    """With one device sync."""
    return [(int(token), share) for token, share in torch.stack([ids.float(), confidences], dim=1).tolist()]


def unpack_mask(words: Tensor, vocab_size: int) -> Tensor:
    """Whether each id is allowed, from a mask on the host, or from a stack of them."""
    bits = np.unpackbits(words.numpy().view(np.uint8), axis=-1, count=vocab_size, bitorder="little")
    return torch.from_numpy(bits.view(np.bool_))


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


def _apply_logit_processors(logits: Tensor, requests: Sequence[SampleRequest]) -> None:
    """Penalties, logit bias, `min_tokens` and grammars' masks, in that order, each for all its rows at once."""
    repeated, biased, penalized, banned = (_Edits(logits) for _ in range(4))
    for row, request in enumerate(requests):
        sampling = request.sampling
        if sampling.repetition_penalty != 1:
            repeated.add(row, _count_ids(request.ids(0))[0], sampling.repetition_penalty)
        if bias := sampling.logit_bias:
            biased.add(row, np.fromiter(bias, np.int64, len(bias)), np.fromiter(bias.values(), np.float64, len(bias)))
        if sampling.frequency_penalty or sampling.presence_penalty:
            ids, counts = _count_ids(request.ids(request.prompt_length))
            penalized.add(row, ids, -counts * np.float64(sampling.frequency_penalty) - sampling.presence_penalty)
        if request.bans_stop_ids:
            banned.add(row, np.array(sampling.stop_ids, dtype=np.int64), -np.inf)
    repeated.apply(lambda old, penalties: torch.where(old > 0, old / penalties, old * penalties))
    biased.apply(torch.add)
    penalized.apply(torch.add)
    banned.apply(lambda _, new: new)
    if masks := {row: request.allowed for row, request in enumerate(requests) if request.allowed is not None}:
        ops.mask_rows(logits, list(masks), unpack_mask(~torch.stack(list(masks.values())), logits.shape[1]))


class _Edits:
    """Gathers a number for some ids of each row, to change those logits in a few operations."""

    def __init__(self, logits: Tensor) -> None:
        self._logits = logits
        self._places: list[NDArray[np.int64]] = []
        self._numbers: list[NDArray[np.float32]] = []

    def add(self, row: int, ids: NDArray[np.int64], numbers: NDArray[np.float64] | float) -> None:
        self._places.append(ids + row * self._logits.shape[1])
        self._numbers.append(np.full(len(ids), numbers, dtype=np.float32))

    def apply(self, combine: Callable[[Tensor, Tensor], Tensor]) -> None:
        if self._places:
            logits, parts = self._logits, (self._places, self._numbers)
            places, numbers = (to_device(torch.from_numpy(np.concatenate(each)), logits.device) for each in parts)
            logits.put_(places, combine(logits.take(places), numbers).to(logits.dtype))


def _count_ids(ids: NDArray[np.int64]) -> tuple[NDArray[np.intp], NDArray[np.intp]]:
    """The distinct ids, and how often each occurs. `np.unique` would sort them."""
    counts = np.bincount(ids)
    distinct = np.flatnonzero(counts > 0)
    return distinct, counts[distinct]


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
    keys = to_device(torch.from_numpy(noise_keys(requests)), device)
    bits = keys[:, None] + torch.arange(size, device=device) * (0x9E3779B97F4A7C15 - 2**64)
    for shift, factor in ((30, 0xBF58476D1CE4E5B9), (27, 0x94D049BB133111EB)):
        bits ^= (bits >> shift) & (2 ** (64 - shift) - 1)
        bits *= factor - 2**64
    # Large noise comes from values near 0, where floats are dense, so that rare tokens keep their true probability.
    uniform = ((bits & (2**63 - 1)).float() * 2.0**-63).clamp_(2.0**-63, 1 - 2.0**-24)
    return -torch.log(-torch.log1p(-uniform))
