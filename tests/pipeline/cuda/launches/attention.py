import torch

from tests.pipeline.cuda.launches import Launch
from tests.pipeline.cuda.metadata import build_metadata
from towline.comm.frames import Span
from towline.pipeline.backends.cuda.attention import paged_attention
from towline.pipeline.backends.cuda.attention_metadata import MetadataWriter, StepShape
from towline.pipeline.model.hf_attention import AttentionInputs
from towline.pipeline.model.kv_cache import uniform_size

PREFILL, DECODE = Span(0, 0, 20, [0] * 2), Span(1, 999, 1000, [0] * 63)
# Heads, KV heads, and the widths of a key and of a value.
HEADS = {
    "64": (64, 8, 64, 64),
    "128": (32, 8, 128, 128),
    "128 ungrouped": (32, 32, 128, 128),
    "128 multi-query": (48, 1, 128, 128),
    "192": (64, 4, 192, 128),
    "256": (16, 8, 256, 256),
    "512": (16, 2, 512, 512),
    "latent": (128, 1, 64, 512),
    "latent of few heads": (16, 1, 64, 512),
}


def attend(step, dtype, name, **settings):
    """The step is spans, or a graph's shape."""
    heads, key_heads, key_width, value_width = HEADS[name]
    is_latent, is_graph = "latent" in name, isinstance(step, StepShape)
    rows = step.num_rows if is_graph else sum(span.end - span.start for span in step)
    inputs = AttentionInputs(
        query=torch.empty(rows, heads, key_width + value_width * is_latent, dtype=dtype),
        key=torch.empty(rows, key_heads, key_width, dtype=dtype),
        value=torch.empty(rows, key_heads, value_width, dtype=dtype),
        scale=0.1,
        is_latent=is_latent,
        **settings,
    )
    cache = inputs.cache_spec.allocate(uniform_size(1), lambda shape, dtype: torch.empty(shape, dtype=dtype))
    paged_attention(inputs, cache, MetadataWriter(cache, 4096).views(step) if is_graph else build_metadata(step, cache))


def any_step(dtype, name):
    for step in ([PREFILL, DECODE], [Span(0, 0, 1, [0])], [DECODE] * 16, StepShape(1, False), StepShape(129, True)):
        attend(step, dtype, name)


def prefill(dtype, name):
    attend([PREFILL], dtype, name)


def decode(dtype, name):
    attend([DECODE], dtype, name)


def every_option(dtype, name):
    attend([PREFILL, DECODE], dtype, name, window=9, softcap=2.0, sinks=torch.empty(HEADS[name][0]))


def in_float32(dtype, name):
    attend([PREFILL, DECODE], torch.float32, name, window=9, is_chunked=True)


LAUNCHES = [
    Launch(any_step, "128", sample=[90], num_kernels=5),
    Launch(prefill, "256", sample=[90]),
    Launch(prefill, "128", sample=[86]),
    Launch(decode, "128", sample=[75]),
    *(Launch(any_step, name, num_kernels=5) for name in HEADS if name != "128"),
    *(Launch(every_option, name) for name in ("64", "256")),
    *(Launch(in_float32, name) for name in ("128", "256", "latent")),
]
