import torch

from tests.pipeline.cuda.launches import Launch
from towline.comm.frames import Span
from towline.pipeline.backends.cuda.attention import build_metadata, paged_attention
from towline.pipeline.model.hf_attention import AttentionInputs
from towline.pipeline.model.kv_cache import uniform_size


def attend(spans, dtype, heads, key_heads, key_width, value_width, **settings):
    metadata = build_metadata(spans)
    inputs = AttentionInputs(
        query=torch.empty(
            metadata.num_rows, heads, key_width + value_width * settings.get("is_latent", 0), dtype=dtype
        ),
        key=torch.empty(metadata.num_rows, key_heads, key_width, dtype=dtype),
        value=torch.empty(metadata.num_rows, key_heads, value_width, dtype=dtype),
        scale=0.1,
        **settings,
    )
    paged_attention(
        inputs,
        inputs.cache_spec.allocate(uniform_size(1), lambda shape, dtype: torch.empty(shape, dtype=dtype)),
        metadata.on_device(metadata.words),
    )


def llama(dtype):
    for prompt, decodes in ((20, 1), (33, 2), (64, 16)):
        attend([Span(0, 0, prompt, [0] * 4), *[Span(1, 0, 1, [0])] * decodes], dtype, 32, 8, 128, 128)


def every_option(dtype):
    attend([Span(1, 0, 1, [0])] * 16, torch.float32, 6, 2, 48, 24, window=9, softcap=2.0, sinks=torch.empty(6))


LAUNCHES = [Launch(llama, sample=[90], num_kernels=4), Launch(every_option, sample=[90])]
