"""Mixers on a GPU: their own code on a step's packed rows, and kernels that advance the states in place.

The kernels learn the step's segments from a table on the device, so a graph can replay any step that has room in it.
"""

from collections.abc import Sequence
from itertools import accumulate, chain

import torch
from torch import Tensor

from ....comm.frames import Span, StateSlot
from ...model.hf_mixers import Mix, MixerCall
from ...model.hf_recurrences import run_mixer
from ...model.kv_cache import Batch, LayerCache, Segment, StateSpec, state_caches
from ...model.meta_model import MetaModel
from ...slow_paths import NoFastPath, SlowPaths
from ..base import LayerSpecs, Platform
from ..ops import indices
from ..reference.backend import ReferenceRunner
from ..reference.recurrent import Mixing
from ..verify import LAYER_LIMITS, noise, row_errors, trial_cache, verify
from .recurrent_kernels import MAX_LANES, NO_SOURCE, SEGMENT_WORDS, TritonRecurrences

# Between them, these write every slot: a prompt that leaves a snapshot, a sequence that starts with one token, and one
# that starts from the snapshot. Then comes a lone decode, for which mixers have code of their own.
_PROBE_STEPS = (
    [
        Span(0, 0, 6, [], checkpoints=[StateSlot(5, 2), StateSlot(6, 0)]),
        Span(1, 0, 1, []),
        Span(3, 5, 7, [], state=2, checkpoints=[StateSlot(7, 3)]),
    ],
    [Span(0, 6, 7, [])],
)
_PROBE_SLOTS = 4


class SegmentTable:
    """A step's segments in a fixed buffer on the device, for the states among one stage's caches."""

    def __init__(self, cache: Sequence[LayerCache], max_rows: int) -> None:
        self._caches = list(state_caches(cache))
        states = [each for own in self._caches for each in own.tensors.values()]
        self._num_slots = min(map(len, states), default=0)
        size = MAX_LANES + 1 + max_rows * SEGMENT_WORDS
        self._words = states[0].new_zeros(size, dtype=torch.int64) if states else torch.empty(0)

    def write(self, batch: Batch) -> None:
        """Rows after the batch's are padding. They are in no segment, and so touch no state."""
        if self._caches:
            words = _encode(batch, self._num_slots)
            self._words[: len(words)].copy_(indices(words, self._words.device))

    def mix(self) -> Mix:
        """For one pass over the layers. It takes nothing from the host but shapes."""
        caches = iter(self._caches)

        def mix(call: MixerCall) -> Tensor:
            with torch.cuda.device_of(self._words):
                return run_mixer(call, TritonRecurrences(self._words, next(caches)))

        return mix


def kernel_mixing(batch: Batch, cache: Sequence[LayerCache]) -> Mix:
    """For one eager step."""
    table = SegmentTable(cache, batch.num_rows)
    table.write(batch)
    return table.mix()


def has_mixer_kernels(model: MetaModel, specs: LayerSpecs, platform: Platform, slow_paths: SlowPaths) -> bool:
    """Whether the kernels serve every mixer of these layers as its own code would."""
    with slow_paths.attempt("the Triton kernels for recurrent layers", "They run their own code, on copies of states."):
        for index, own in specs.items():
            if states := [spec for spec in own if isinstance(spec, StateSpec)]:
                ours, theirs = (trial_cache(states, _PROBE_SLOTS, platform) for _ in range(2))
                for spans in _PROBE_STEPS:
                    _verify_step(model, index, Batch(spans, model.device), ours, theirs)
        return True
    return False


def _verify_step(
    model: MetaModel, index: int, batch: Batch, ours: Sequence[LayerCache], theirs: Sequence[LayerCache]
) -> None:
    """Compares the mixers themselves, so no residual hides an error, and no rounding sends a row to another expert."""
    kernels, own_code, limit = kernel_mixing(batch, ours), Mixing(batch, theirs), LAYER_LIMITS[model.dtype]

    def mix(call: MixerCall) -> Tensor:
        if not (expected := own_code(call)).isfinite().all():
            raise NoFastPath("a mixer's output is not finite")
        verify(row_errors(kernels(call), expected).max(), limit)
        return expected

    inputs = noise((batch.num_rows, model.layout.width), batch.num_rows).to(model.device)
    positions = inputs.new_zeros(batch.num_rows, dtype=torch.int64)
    ReferenceRunner(model, index).forward_with(inputs, positions, lambda call: call.new_output().zero_(), mix)
    for actual, wanted in zip(state_caches(ours), state_caches(theirs), strict=True):
        for name, states in wanted.tensors.items():
            verify(row_errors(actual.tensors[name], states).max(), limit)


def _encode(batch: Batch, num_slots: int) -> list[int]:
    """The kernels trust it, so this checks every row and slot number."""
    segments = batch.segments
    if not all(0 <= target < num_slots and 0 <= (source or 0) < num_slots for _, _, source, target in segments):
        raise ValueError(f"a step names a state slot outside the cache, which has {num_slots}")
    if any(each.length < 1 for each in segments) or sum(each.length for each in segments) != batch.num_rows:
        raise ValueError("a step's checkpoints are out of order, or the last is not at the end of its span")
    lanes = _lanes(segments)
    words = [0, *accumulate(map(len, lanes))]
    for row, length, source, target in chain.from_iterable(lanes):
        words += row, length, NO_SOURCE if source is None else source, target
    return words


def _lanes(segments: Sequence[Segment]) -> list[list[Segment]]:
    """All that use a slot which the step writes share a lane, in order. The others are spread evenly."""
    parents = {segment.target: segment.target for segment in segments}  # a disjoint-set forest of those slots

    def root(slot: int) -> int:
        while parents[slot] != slot:
            slot = parents[slot]
        return slot

    for _, _, source, target in segments:
        if source is not None and source != target and source in parents:
            parents[root(target)] = root(source)
    groups: dict[int, list[Segment]] = {}
    for segment in segments:
        groups.setdefault(root(segment.target), []).append(segment)
    lanes: list[list[Segment]] = [[] for _ in range(MAX_LANES)]
    # A GPU starts the first lanes first, and a prompt's takes longest.
    for number, group in enumerate(sorted(groups.values(), key=lambda group: -group[0].length)):
        lanes[number % MAX_LANES] += group
    return lanes
