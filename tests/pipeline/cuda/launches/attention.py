import torch

from tests.pipeline.cuda.launches import Launch
from towline.comm.frames import Span
from towline.pipeline.backends.cuda.attention import paged_attention
from towline.pipeline.backends.cuda.attention_metadata import build_metadata
from towline.pipeline.model.hf_attention import AttentionInputs
from towline.pipeline.model.kv_cache import uniform_size


def attend(spans, dtype, heads, key_heads, key_width, value_width, **settings):
    rows = sum(span.end - span.start for span in spans)
    inputs = AttentionInputs(
        query=torch.empty(rows, heads, key_width + value_width * settings.get("is_latent", 0), dtype=dtype),
        key=torch.empty(rows, key_heads, key_width, dtype=dtype),
        value=torch.empty(rows, key_heads, value_width, dtype=dtype),
        scale=0.1,
        **settings,
    )
    cache = inputs.cache_spec.allocate(uniform_size(1), lambda shape, dtype: torch.empty(shape, dtype=dtype))
    paged_attention(inputs, cache, build_metadata(spans, cache))


def llama(dtype):
    for prompt, decodes in ((20, 1), (33, 2), (64, 16)):
        attend([Span(0, 0, prompt, [0] * 4), *[Span(1, 999, 1000, [0] * 63)] * decodes], dtype, 32, 8, 128, 128)


def every_option(dtype):
    attend([Span(1, 999, 1000, [0] * 63)] * 2, torch.float32, 6, 2, 48, 24, window=9, softcap=2.0, sinks=torch.empty(6))


LAUNCHES = [Launch(llama, sample=[90], num_kernels=4), Launch(every_option, sample=[90])]
