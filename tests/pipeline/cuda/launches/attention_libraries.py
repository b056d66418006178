import torch

from tests.pipeline.cuda.launches import Launch
from tests.pipeline.cuda.metadata import build_metadata
from towline.comm.frames import Span
from towline.pipeline.backends.cuda.attention_libraries import _copy_tables
from towline.pipeline.model.hf_attention import AttentionInputs
from towline.pipeline.model.kv_cache import KVCache


def copy_tables(dtype):
    slots = torch.empty(16, 1, 64, dtype=dtype)
    inputs, cache = AttentionInputs(query=slots, key=slots, value=slots, scale=1.0), KVCache(slots, slots)
    for num_spans in (1, 2, 3):
        metadata = build_metadata([Span(0, 0, 1, [0] * num_spans)] * num_spans, cache)
        for first_rows in (metadata.span_starts, None):
            _copy_tables(inputs, cache, metadata, metadata.span_tables, metadata.span_ends, first_rows)


LAUNCHES = [Launch(copy_tables, sample=[90], num_kernels=2)]
