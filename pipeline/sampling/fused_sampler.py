"""The sampler on a backend's kernels: it writes a step's requests as their tables, and is verified at load."""

import struct
from collections import OrderedDict
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from ..backends.sampling import NONE, PROCESSORS, SETTINGS, UPDATES, SamplingKernels, SamplingTables
from .sampler import GREEDY_BELOW, LOGPROB_FLOOR, Sampler, SampleRequest, read_proposals

# With more rows than these the head is bound by arithmetic on any GPU, so reading its weights again costs nothing.
_MIN_ROWS = 512
_MIN_SLOTS = 16
_SUMMARY_SHARE = 0.1

_SETTINGS_ROW = struct.Struct("=qfiffi")  # as `SETTINGS`, and quicker than numpy at taking Python's numbers

_Bias = NDArray[np.int32]  # as `PROCESSORS` describes it


@dataclass(slots=True)
class _Counted:
    """A sequence whose token counts are on the device, so that a step sends only its new tokens."""

    tokens: Sequence[int]  # held, so that no other takes its `id`
    slot: int
    length: int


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

    @property
    def kept_bytes(self) -> int:
        return self._num_slots * self._vocab_size * torch.int32.itemsize

    def sample(self, logits: Tensor, requests: Sequence[SampleRequest], num_alternatives: int) -> Tensor:
        return self.score(logits, self._draw(logits, requests, False)[0], num_alternatives, False)

    def score(self, logits: Tensor, ids: Tensor, num_alternatives: int, with_ranks: bool) -> Tensor:
        return self._kernels.logprobs(logits, ids, num_alternatives, LOGPROB_FLOOR, with_ranks)

    def propose(self, logits: Tensor, requests: Sequence[SampleRequest], vocab_size: int) -> list[tuple[int, float]]:
        logits = logits.to(self._dtype)  # another dtype or width would need kernels of its own
        if vocab_size < logits.shape[1]:
            logits[:, vocab_size:] = -torch.inf
        return read_proposals(*self._draw(logits, requests, True))

    def step_bytes(self, vocab_size: int) -> int:
        return vocab_size * (self.max_rows * self._dtype.itemsize + self._num_slots * torch.float32.itemsize)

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
        processed = [row for row, request in enumerate(requests) if _has_processors(request)]
        if len(processed) > self._num_slots:
            cut = processed[self._num_slots]
            parts = [self._draw(logits[own], requests[own], with_confidence) for own in (slice(cut), slice(cut, None))]
            return torch.cat([ids for ids, _ in parts]), torch.cat([confidences for _, confidences in parts])
        try:
            return self._kernels.sample(logits, self._tables(requests, processed), self.allocate(), with_confidence)
        except BaseException:
            self._counted.clear()  # the device may lack what has been noted as counted
            raise

    def _tables(self, requests: Sequence[SampleRequest], processed: list[int]) -> SamplingTables:
        settings = np.frombuffer(bytearray().join(map(_pack_settings, requests)), SETTINGS)
        settings["processors"][processed] = range(len(processed))
        words, processors, updates = _Words(), [], list[tuple[int, ...]]()
        for row in processed:
            request = requests[row]
            own, slot, drafts = request.sampling, NONE, (0, 0)
            if _has_penalties(request):
                slot, drafts = self._count(request, words, updates), words.add(request.drafts)
            bias = words.add_once(self._bias(request)) if own.logit_bias or request.bans_stop_ids else (0, 0)
            mask = NONE if request.allowed is None else words.add(request.allowed.numpy())[0]
            penalties = own.repetition_penalty, own.frequency_penalty, own.presence_penalty
            processors.append((row, slot, *penalties, *drafts, *bias, mask))
        return SamplingTables(settings, np.array(processors, PROCESSORS), np.array(updates, UPDATES), words.parts)

    def _count(self, request: SampleRequest, words: "_Words", updates: list[tuple[int, ...]]) -> int:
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
            start, end = words.add(tokens[counted.length :])
            updates.append((counted.slot, is_new, start, start + max(0, prompt_length - counted.length), end))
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
        self.parts: list[NDArray[np.int32]] = []
        self._end = 0
        self._shared: dict[int, tuple[int, int]] = {}

    def add(self, part: Sequence[int] | NDArray[np.int32]) -> tuple[int, int]:
        start = self._end
        if len(part):
            self.parts.append(np.asarray(part, np.int32))
            self._end += len(part)
        return start, self._end

    def add_once(self, part: NDArray[np.int32]) -> tuple[int, int]:
        if id(part) not in self._shared:
            self._shared[id(part)] = self.add(part)
        return self._shared[id(part)]


def _pack_settings(request: SampleRequest) -> bytes:
    own = request.sampling
    if own.temperature < GREEDY_BELOW:
        return _SETTINGS_ROW.pack(0, 0, 0, 1, 0, NONE)
    return _SETTINGS_ROW.pack(request.noise_key, own.temperature, own.top_k, own.top_p, own.min_p, NONE)


def _has_penalties(request: SampleRequest) -> bool:
    own = request.sampling
    return own.repetition_penalty != 1 or own.frequency_penalty != 0 or own.presence_penalty != 0


def _has_processors(request: SampleRequest) -> bool:
    own = request.sampling
    is_biased = own.logit_bias or (own.min_tokens and request.bans_stop_ids)
    return request.allowed is not None or _has_penalties(request) or bool(is_biased)
