"""Recurrent layers through their own code. A step's rows are split by sequence, and each part meets its own state.

Segments of one length go together on the batch axis, so all the decodes are one call.
"""

from collections import defaultdict
from collections.abc import Iterable
from functools import cached_property
from typing import NamedTuple

from torch import Tensor

from ...model.hf_mixers import MixerCall, MixerState
from ...model.kv_cache import Batch, LayerCache, Segment, state_caches
from ..ops import indices

# A mixer pads each segment of several rows to a chunk of its own, of up to 256 rows, and takes memory by the chunk.
# With more in one call, a step of short segments would take more than the large step that the cache was sized around.
_MAX_PADDED_SEGMENTS = 8


class _Group(NamedTuple):
    rows: Tensor  # [sequences * length]
    sources: Tensor | None  # [sequences]
    targets: Tensor


class Mixing:
    """A `Mix` for one step of some layers, whose mixers take the states among `cache` in order."""

    def __init__(self, batch: Batch, cache: Iterable[LayerCache]) -> None:
        self._batch = batch
        self._caches = state_caches(cache)

    def __call__(self, call: MixerCall) -> Tensor:
        stored, output = next(self._caches).tensors, None
        for rows, sources, targets in self._groups:
            state = MixerState({} if sources is None else {k: v.index_select(0, sources) for k, v in stored.items()})
            result = call.run(call.hidden.index_select(0, rows).unflatten(0, (len(targets), -1)), state).flatten(0, 1)
            for name, slots in stored.items():
                slots.index_copy_(0, targets, state.tensors[name].to(slots.dtype))
            output = result.new_empty(len(call.hidden), result.shape[1]) if output is None else output
            output.index_copy_(0, rows, result)
        assert output is not None
        return output

    @cached_property
    def _groups(self) -> list[_Group]:
        """In rounds: a segment waits for those before it that write its source or its target."""
        written: dict[int | None, int] = {}  # by slot, the round after its last write
        groups: dict[tuple[int, int, bool], list[Segment]] = defaultdict(list)
        for segment in self._batch.segments:
            turn = max(written.get(segment.source, 0), written.get(segment.target, 0))
            groups[turn, segment.length, segment.source is None].append(segment)
            written[segment.target] = turn + 1
        return [self._group(part) for key in sorted(groups) for part in _calls(groups[key])]

    def _group(self, segments: list[Segment]) -> _Group:
        device = self._batch.device
        rows = [row for segment in segments for row in range(segment.row, segment.row + segment.length)]
        sources = [segment.source for segment in segments if segment.source is not None]
        targets = indices([segment.target for segment in segments], device)
        return _Group(indices(rows, device), indices(sources, device) if sources else None, targets)


def _calls(segments: list[Segment]) -> list[list[Segment]]:
    """Of segments of one length."""
    size = _MAX_PADDED_SEGMENTS if segments[0].length > 1 else len(segments)
    return [segments[start : start + size] for start in range(0, len(segments), size)]
