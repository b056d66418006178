"""Chooses a stage's paged attention, by its numbers and its time on each kind of call that the layers make.

The Triton kernel has to match the reference, and not be clearly slower. A library then takes its place in each kind of
step for which it matches and is clearly faster. Long chunks are a kind of their own only where they run eagerly.
"""

import os
from collections.abc import Callable, Hashable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from functools import partial
from itertools import islice, product
from typing import NamedTuple

import torch
from loguru import logger
from torch import Tensor

from ....comm.frames import BLOCK_SIZE, Span
from ...errors import summary
from ...model.hf_attention import AttentionInputs
from ...model.kv_cache import Batch, KVCache, kv_caches, slots_of
from ...scheduler.block_pool import num_blocks_for
from ...slow_paths import NoFastPath, SlowPaths
from ..reference import attention as reference
from ..verify import KERNEL_LIMITS, noise, row_errors, trial_cache, verify
from . import timing
from .attention import paged_attention
from .attention_gathered import FlashAttention2, TorchFlashAttention, chunks_to_gather
from .attention_libraries import (
    FlashAttention3,
    FlashInferXqa,
    Library,
    Steps,
    VllmFlashAttention2,
    VllmFlashAttention3,
)
from .attention_metadata import AttentionMetadata, MetadataWriter, StepShape, has_prefills
from .hardware import capability
from .platform import CudaPlatform, Work

PagedAttention = Callable[[AttentionInputs, KVCache, AttentionMetadata], Tensor]
Ranges = Sequence[tuple[int, int]]  # each span's start and end

# The last two come last because they have to beat whatever serves other steps with a prompt.
LIBRARIES: tuple[type[Library], ...] = (
    *(FlashAttention3, VllmFlashAttention3, VllmFlashAttention2, FlashInferXqa),
    *(TorchFlashAttention, FlashAttention2),
)

_PROBE_WINDOW = 41  # a real window would reach past the spans
_PROBE_LENGTH = 320  # at which a decode is split, and the tile where its window starts has a block that it gave up
_PROBED: dict[Steps, Ranges] = {
    "decodes": [(0, 1), (30, 33)],  # a first token, and a draft's three rows
    "steps with a prompt": [(0, 1), (5, 75)],  # a chunk of two tiles
    "long chunks": [(0, 20), (30, 33), (70, 330)],
}
# The long decode shows up an attention that does not split its keys.
_TIMED_DECODES = [(4095, 4096), *[(511, 512)] * 7]
_TIMED: dict[Steps, Ranges] = {
    "decodes": _TIMED_DECODES,
    "steps with a prompt": [(512, 1016), *_TIMED_DECODES],
    "long chunks": [(2048, 4096), *_TIMED_DECODES],
}
_MIX: dict[Steps, int] = {"steps with a prompt": 1, "decodes": 8}  # on which Triton and the reference are compared
_EAGER_SECONDS = 5e-4  # of the host's time for a layer. The reference costs that too, since no graph can replay it


class _Choice(NamedTuple):
    name: str
    attend: PagedAttention


_TRITON = _Choice("Triton", paged_attention)
_Choices = dict[tuple[Hashable, Steps], _Choice]  # by the kind of call. It holds only those that a library has won


def choose_attention(calls: list[AttentionInputs], platform: CudaPlatform, slow_paths: SlowPaths) -> PagedAttention:
    """The attention for a stage whose layers make these calls. Raises if only the reference's will do."""
    kinds = {_kind(call): call for call in calls}
    for call in kinds.values():
        _Step.for_probe(call, "steps with a prompt", platform).verify(paged_attention)
    _verify_speed(calls, platform)
    chosen: _Choices = {}
    for library in _installed(platform.device):
        if supported := {kind: call for kind, call in kinds.items() if library.supports(call)}:
            with _optional(library.name, slow_paths):
                chosen |= _wins(library(platform.device), supported, chosen, platform)
    if kinds:
        names = {steps: " and ".join(sorted({_best(chosen, kind, steps).name for kind in kinds})) for steps in _TIMED}
        logger.info("Attention: {}", ", ".join(f"{name} for {steps}" for steps, name in names.items()))

    def attend(inputs: AttentionInputs, cache: KVCache, metadata: AttentionMetadata) -> Tensor:
        kind = _kind(inputs)
        steps: Steps = "steps with a prompt" if metadata.has_prefills else "decodes"
        if (kind, "long chunks") in chosen and chunks_to_gather(inputs, metadata):
            steps = "long chunks"
        return _best(chosen, kind, steps).attend(inputs, cache, metadata)

    return attend if chosen else paged_attention


def _best(chosen: _Choices, kind: Hashable, steps: Steps) -> _Choice:
    otherwise = _best(chosen, kind, "steps with a prompt") if steps == "long chunks" else _TRITON
    return chosen.get((kind, steps), otherwise)


def _kind(call: AttentionInputs) -> Hashable:
    return call.cache_spec, call.query.shape[1:], call.query.dtype, call.is_chunked, call.softcap, call.sinks is None


def _verify_speed(calls: list[AttentionInputs], platform: CudaPlatform) -> None:
    """Over all the layers, since they keep or lose their graphs together."""
    ours = theirs = 0.0
    for kind, call in {_kind(call): call for call in calls}.items():
        for steps, weight in _MIX.items():
            step = _Step(call, steps, _TIMED[steps], platform)
            seconds = timing.device_seconds([step.bind(paged_attention), step.reference], platform.device)
            count = sum(_kind(each) == kind for each in calls) * weight
            ours, theirs = ours + count * seconds[0], theirs + count * (seconds[1] + _EAGER_SECONDS)
    timing.verify_seconds(ours, theirs)


def _installed(device: torch.device) -> list[type[Library]]:
    if os.environ.get("TOWLINE_ATTENTION_LIBRARIES") == "0":
        return []
    return [each for each in LIBRARIES if capability(device) // 10 in each.generations and each.is_installed()]


@contextmanager
def _optional(name: str, slow_paths: SlowPaths) -> Iterator[None]:
    """A library that is broken is reported. It is no part of the backend, so it is no error under a named one."""
    with slow_paths.attempt(name, "Attention runs without it."):
        try:
            yield
        except Exception as error:
            raise NoFastPath(f"a trial failed ({summary(error)})") from error


def _wins(
    library: Library, calls: dict[Hashable, AttentionInputs], chosen: _Choices, platform: CudaPlatform
) -> _Choices:
    wins: _Choices = {}
    for (kind, call), steps in product(calls.items(), library.steps):
        _Step.for_probe(call, steps, platform).verify(library, in_graph=True)
        step, best = _Step(call, steps, _TIMED[steps], platform), _best(chosen, kind, steps)
        its, best_seconds = timing.device_seconds([step.bind(library), step.bind(best.attend)], platform.device)
        if timing.is_clearly_slower(best_seconds, its):
            wins[kind, steps] = _Choice(library.name, library)
        else:
            logger.info("{} is not clearly faster than {} for {}", library.name, best.name, steps)
    return wins


class _Step:
    """One call of attention, with a cache of its own. Unless it is of long chunks, it is padded as a graph's is."""

    def __init__(
        self, like: AttentionInputs, steps: Steps, ranges: Ranges, platform: CudaPlatform, is_probe: bool = False
    ) -> None:
        self._platform, self._is_eager = platform, steps == "long chunks"
        # Block 0, which unused entries of a table name, belongs to no span.
        num_blocks = 1 + sum(num_blocks_for(end) for _, end in ranges)
        blocks, self._spans = iter(range(num_blocks - 1, 0, -1)), []
        for sequence, (start, end) in enumerate(ranges):
            table = list(islice(blocks, num_blocks_for(end)))
            in_window = table[max(0, start - like.window + 1) // BLOCK_SIZE :] if like.window else []
            others = [0] * len(table) if like.window else table  # the layers without a window have blocks of their own
            self._spans.append(Span(sequence, start, end, others, window_table=in_window))
        (self._cache,) = kv_caches(trial_cache([like.cache_spec], num_blocks, platform))
        self._batch = Batch(self._spans, platform.device).as_seen_by(self._cache)
        self._shape = StepShape(self._batch.num_rows + (is_probe and not self._is_eager), has_prefills(self._spans))
        # A probe needs some padding. A timed step has as much as when it serves, since a library pays for empty spans.
        max_spans = len(ranges) + 1 if is_probe else self._shape.num_rows
        self._writer = MetadataWriter(self._cache, max(end for _, end in ranges), max_spans)
        query, key, value = (
            noise((self._shape.num_rows, *each.shape[1:]), seed).to(each)
            for seed, each in enumerate((like.query, like.key, like.value))
        )
        self._inputs = replace(like, query=query * 3, key=key, value=value)
        self._reference_metadata = reference.AttentionMetadata(self._batch)

    @classmethod
    def for_probe(cls, like: AttentionInputs, steps: Steps, platform: CudaPlatform) -> "_Step":
        ranges = [(_PROBE_LENGTH - 1, _PROBE_LENGTH), *_PROBED[steps]]
        if steps == "steps with a prompt":  # a chunk whose keys are split
            ranges.append((8 * _PROBE_LENGTH, 8 * _PROBE_LENGTH + 9))
        return cls(replace(like, window=like.window and _PROBE_WINDOW), steps, ranges, platform, is_probe=True)

    def bind(self, attend: PagedAttention) -> Callable[[], Tensor]:
        """For timing, in which the keys may be anything."""
        self._cache.fill(0)
        self._writer.write(self._spans, self._shape)
        return self._work(attend)

    def reference(self) -> Tensor:
        call, rows = self._inputs, self._batch.num_rows
        call = replace(call, query=call.query[:rows], key=call.key[:rows], value=call.value[:rows])
        return reference.paged_attention(call, self._cache, self._reference_metadata)

    def verify(self, attend: PagedAttention, in_graph: bool = False) -> None:
        """A graph is recorded on padding alone, so it must take all else from the device."""
        work = self._work(attend)
        if in_graph and not self._is_eager:
            work = self._platform.graph_recorder()(work)
        self._write_history()
        self._writer.write(self._spans, self._shape)
        actual = work()  # first, or the reference would store the keys for it
        self._write_history()
        expected = self.reference()
        verify(row_errors(actual[: len(expected)], expected).max(), KERNEL_LIMITS[expected.dtype])
        verify(actual[len(expected) :].abs().sum(), 0)

    def _work(self, attend: PagedAttention) -> Work:
        metadata = self._writer.build(self._spans) if self._is_eager else self._writer.views(self._shape)
        return partial(attend, self._inputs, self._cache, metadata)

    def _write_history(self) -> None:
        """The keys and values before each span, in the blocks that it still holds. All else is NaN."""
        slots = []
        for span in self._batch.spans:
            first = BLOCK_SIZE * (len(span.block_table) - len(span.window_table or span.block_table))
            slots += slots_of(Span(span.sequence, first, span.start, span.block_table))
        self._cache.fill(torch.nan)
        index = torch.tensor(slots, device=self._batch.device)
        for seed, stored in enumerate((self._cache.keys, self._cache.values), 3):
            stored.index_copy_(0, index, noise((len(slots), *stored.shape[1:]), seed).to(stored))
