"""The sampler on a backend's kernels: it writes a step's requests as their tables."""

import struct
from array import array
from collections import OrderedDict
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import compress

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from ..backends.sampling import NONE, PROCESSORS, SETTINGS, UPDATES, SamplingKernels, SamplingTables, Words
from .sampler import LOGPROB_FLOOR, Sampler, SampleRequest, noise_keys, read_proposals

# With more rows than these the head is bound by arithmetic on any GPU, so reading its weights again costs nothing.
_MIN_ROWS = 512
_MIN_SLOTS = 16
_SUMMARY_SHARE = 0.1
_NO_PENALTIES = (1, 0, 0)  # for repetition, frequency and presence

# Quicker than numpy at taking Python's numbers.
_PACK_SETTINGS, _PACK_PROCESSORS, _PACK_UPDATE = (
    struct.Struct("=" + "".join(table[name].char for name in table.names or ())).pack
    for table in (SETTINGS, PROCESSORS, UPDATES)
)

_Bias = NDArray[np.int32]  # as `PROCESSORS` describes it


@dataclass(slots=True)
class _Counted:
    """A sequence whose token counts are on the device, so that a step sends only its new tokens."""

    tokens: Sequence[int]  # held, so that no other takes its `id`
    slot: int
    length: int


def fused_sampler_bytes(vocab_size: int, dtype: torch.dtype, batch_size: int) -> tuple[int, int]:
    """An allowance for a step's logits and their float32 copies, and what the token counts take for good."""
    slots = max(_MIN_SLOTS, batch_size) * vocab_size * torch.int32.itemsize
    return max(_MIN_ROWS, batch_size) * vocab_size * dtype.itemsize + slots, slots


class FusedSampler(Sampler):
    """Call it on one stream, since each call builds on the counts that the one before left."""

    def __init__(
        self, kernels: SamplingKernels, vocab_size: int, dtype: torch.dtype, device: torch.device, batch_size: int
    ) -> None:
        """`dtype` is the head's. It takes no memory until it is used."""
        self.max_rows = max(_MIN_ROWS, batch_size)
        self._kernels, self._vocab_size, self._dtype, self._device = kernels, vocab_size, dtype, device
        self._num_slots = max(_MIN_SLOTS, batch_size)
        self._counts: Tensor | None = None
        self._counted: OrderedDict[tuple[int, int, int], _Counted] = OrderedDict()  # least recently used first
        self._biases: OrderedDict[tuple[int, int], tuple[object, _Bias]] = OrderedDict()  # the same

    def sample(self, logits: Tensor, requests: Sequence[SampleRequest], num_alternatives: int) -> Tensor:
        return self.score(logits, self._draw(logits, requests, False)[0], num_alternatives, False)

    def score(self, logits: Tensor, ids: Tensor, num_alternatives: int, with_ranks: bool) -> Tensor:
        return self._kernels.logprobs(logits, ids, num_alternatives, LOGPROB_FLOOR, with_ranks)

    def propose(self, logits: Tensor, requests: Sequence[SampleRequest], vocab_size: int) -> list[tuple[int, float]]:
        logits = logits.to(self._dtype)  # another dtype or width would need kernels of its own
        if vocab_size < logits.shape[1]:
            logits[:, vocab_size:] = -torch.inf
        return read_proposals(*self._draw(logits, requests, True))

    def try_largest(self, logits: Tensor) -> None:
        """Rows with processors are copied in float32. The kernels' summaries are a small share of the logits."""
        num_rows = self._num_slots + int(_SUMMARY_SHARE * len(logits))
        logits.new_empty(num_rows, logits.shape[1], dtype=torch.float32)

    def allocate(self) -> Tensor:
        if self._counts is None:
            self._counts = torch.empty(self._num_slots, self._vocab_size, dtype=torch.int32, device=self._device)
        return self._counts

    def release(self) -> None:
        self._counts = None
        self._counted.clear()
        self._biases.clear()

    def _draw(self, logits: Tensor, requests: Sequence[SampleRequest], with_confidence: bool) -> tuple[Tensor, Tensor]:
        if len(logits) != len(requests):
            raise ValueError(f"{len(logits)} rows of logits need as many requests, not {len(requests)}")
        settings = _table(SETTINGS, [request.settings_row or _pack_settings(request) for request in requests])
        processed = np.flatnonzero(settings["processors"] != NONE).tolist()
        if len(processed) > self._num_slots:
            cut = processed[self._num_slots]
            parts = [self._draw(logits[own], requests[own], with_confidence) for own in (slice(cut), slice(cut, None))]
            return torch.cat([ids for ids, _ in parts]), torch.cat([confidences for _, confidences in parts])
        is_random = settings["temperature"] > 0
        settings["key"][is_random] = noise_keys(list(compress(requests, is_random.tolist())))
        try:
            tables = self._tables(requests, settings, processed)
            return self._kernels.sample(logits, tables, self.allocate(), with_confidence)
        except BaseException:
            self._counted.clear()  # the device may lack what has been noted as counted
            raise

    def _tables(self, requests: Sequence[SampleRequest], settings: NDArray[np.void], rows: list[int]) -> SamplingTables:
        """`rows` are those that may have processors."""
        words, processors, updates, places = _Words(), list[bytes](), list[bytes](), []
        for row in rows:
            request = requests[row]
            own, slot, drafts, bias = request.sampling, NONE, (0, 0), (0, 0)
            penalties = own.repetition_penalty, own.frequency_penalty, own.presence_penalty
            if penalties != _NO_PENALTIES:
                slot = self._count(request, words, updates)
                drafts = words.add(array("i", request.drafts)) if request.drafts else drafts
            if own.logit_bias or (own.min_tokens and request.bans_stop_ids):
                bias = words.add_once(self._bias(request))
            elif slot == NONE and request.allowed is None:  # it is past its `min_tokens`
                places.append(NONE)
                continue
            mask = NONE if request.allowed is None else words.add(request.allowed.numpy())[0]
            places.append(len(processors))
            processors.append(_PACK_PROCESSORS(row, slot, *penalties, *drafts, *bias, mask))
        settings["processors"][rows] = places
        return SamplingTables(settings, _table(PROCESSORS, processors), _table(UPDATES, updates), words.parts)

    def _count(self, request: SampleRequest, words: "_Words", updates: list[bytes]) -> int:
        """The slot of its token counts. Adds the update that those need, if any."""
        tokens, prompt_length = request.tokens, request.prompt_length
        first = 0 if request.sampling.repetition_penalty != 1 else prompt_length  # the others ignore the prompt
        key = id(tokens), prompt_length, first
        counted = self._counted.get(key)
        is_new = counted is None
        if counted is None:
            is_full = len(self._counted) == self._num_slots
            slot = self._counted.popitem(last=False)[1].slot if is_full else len(self._counted)
            counted = self._counted[key] = _Counted(tokens, slot, first)
        self._counted.move_to_end(key)
        if is_new or counted.length < len(tokens):
            start, end = words.add(array("i", tokens[counted.length :]))
            generated_start = start + max(0, prompt_length - counted.length)
            updates.append(_PACK_UPDATE(counted.slot, is_new, start, generated_start, end))
            counted.length = len(tokens)
        return counted.slot

    def _bias(self, request: SampleRequest) -> _Bias:
        """With the stop ids that `min_tokens` bans. A job's sequences share both, and they can be thousands of ids."""
        bias, banned = request.sampling.logit_bias, request.sampling.stop_ids if request.bans_stop_ids else ()
        key = id(bias), id(banned)
        if key not in self._biases:
            if len(self._biases) == self._num_slots:
                self._biases.popitem(last=False)
            amounts = bias | dict.fromkeys(banned, -np.inf)
            self._biases[key] = (bias, banned), np.array(list(amounts.items()), "i4,f4").view(np.int32)
        self._biases.move_to_end(key)
        return self._biases[key][1]


class _Words:
    """The parts of `SamplingTables.words`. Adding one gives its start and its end."""

    def __init__(self) -> None:
        self.parts: list[Words] = []
        self._end = 0
        self._shared: dict[int, tuple[int, int]] = {}

    def add(self, part: Words) -> tuple[int, int]:
        start = self._end
        self.parts.append(part)
        self._end += len(part)
        return start, self._end

    def add_once(self, part: Words) -> tuple[int, int]:
        if id(part) not in self._shared:
            self._shared[id(part)] = self.add(part)
        return self._shared[id(part)]


def _table(dtype: np.dtype[np.void], rows: list[bytes]) -> NDArray[np.void]:
    return np.frombuffer(bytearray().join(rows), dtype)


def _pack_settings(request: SampleRequest) -> bytes:
    """All of its row that is the same at every step. Its `processors` say only whether it may have any."""
    own = request.sampling
    filters = (0, 0, 1, 0) if request.is_greedy else (own.temperature, own.top_k, own.top_p, own.min_p)
    has_penalties = (own.repetition_penalty, own.frequency_penalty, own.presence_penalty) != _NO_PENALTIES
    may_have_processors = has_penalties or own.logit_bias or own.min_tokens or request.allowed is not None
    request.settings_row = _PACK_SETTINGS(0, *filters, 0 if may_have_processors else NONE)
    return request.settings_row
