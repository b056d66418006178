"""The probe of paged attention, on the kinds of call that a stage's layers make."""

from collections.abc import Callable
from dataclasses import replace

from torch import Tensor

from ....comm.frames import Span
from ...model.hf_attention import AttentionInputs
from ...model.kv_cache import Batch, KVCache, kv_caches
from ...slow_paths import SlowPaths
from ..base import Platform
from ..reference import attention as reference
from ..verify import KERNEL_LIMITS, noise, row_errors, trial_cache, verify
from .attention import AttentionMetadata, build_metadata, paged_attention

PagedAttention = Callable[[AttentionInputs, KVCache, AttentionMetadata], Tensor]

# A prompt of two tiles in scattered blocks, its next token, and a sequence of one token.
_PROBE_SPANS = [Span(0, 0, 70, [4, 1, 5, 0, 3]), Span(0, 70, 71, [4, 1, 5, 0, 3]), Span(1, 0, 1, [2])]
_PROBE_BLOCKS = 6
_PROBE_WINDOW = 41  # a real window would reach past the spans


def choose_attention(calls: list[AttentionInputs], platform: Platform, slow_paths: SlowPaths) -> PagedAttention:
    """The attention for a stage whose layers make these calls. Raises if only the reference's will do."""
    verify_attention(calls, platform)
    return paged_attention


def verify_attention(calls: list[AttentionInputs], platform: Platform) -> None:
    """Once for each kind of call that the layers make."""
    kinds = {
        (
            call.cache_spec,
            call.query.shape,
            call.query.dtype,
            call.is_chunked,
            call.softcap,
            call.sinks is None,
        ): call
        for call in calls
    }
    batch, metadata = Batch(_PROBE_SPANS, platform.device), build_metadata(_PROBE_SPANS)
    for call in kinds.values():
        query, key, value = (
            noise((batch.num_rows, *like.shape[1:]), seed).to(like)
            for seed, like in enumerate((call.query, call.key, call.value))
        )
        call = replace(call, query=query * 3, key=key, value=value, window=call.window and _PROBE_WINDOW)
        ours, theirs = kv_caches(trial_cache([call.cache_spec] * 2, _PROBE_BLOCKS, platform))
        actual = paged_attention(call, ours, metadata.on_device(metadata.words.to(batch.device)))
        expected = reference.paged_attention(call, theirs, reference.AttentionMetadata(batch))
        verify(row_errors(actual, expected).max(), KERNEL_LIMITS[value.dtype])
