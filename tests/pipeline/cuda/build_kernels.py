"""Compiles what the launchers ask of Triton, for a GPU that is not there, and prints a line for each kernel.

Usage: python -m tests.pipeline.cuda.build_kernels [compute capability, such as 90]
"""

import sys

import torch
from triton.backends.compiler import GPUTarget
from triton.runtime import driver
from triton.runtime.jit import JITFunction

from towline.comm.frames import Span
from towline.pipeline.backends.cuda.attention import build_metadata, paged_attention
from towline.pipeline.backends.cuda.fused_layer import rms_norm, rotate, silu_and_mul
from towline.pipeline.backends.cuda.int8 import PROBE_ROWS, triton_matmul
from towline.pipeline.model.hf_attention import AttentionInputs


class AbsentGpu:
    """As much of a Triton driver as compiling takes."""

    def __init__(self, capability):
        self._target = GPUTarget("cuda", capability, 32)

    def get_current_device(self):
        return 0

    def get_current_stream(self, device):
        return 0

    def get_current_target(self):
        return self._target


def compile_instead_of_launching(capability):
    """Returns the kernels, by their hashes, as they come."""
    kernels, run = {}, JITFunction.run

    def build(self, *arguments, warmup, **options):
        kernel = run(self, *arguments, warmup=True, **options)
        kernels[kernel.hash] = kernel

    driver.set_active(AbsentGpu(capability))
    JITFunction.run = build
    return kernels


def attend(spans, dtype, heads, key_heads, key_width, value_width, **settings):
    metadata = build_metadata(spans)
    inputs = AttentionInputs(
        query=torch.empty(metadata.num_rows, heads, key_width, dtype=dtype),
        key=torch.empty(metadata.num_rows, key_heads, key_width, dtype=dtype),
        value=torch.empty(metadata.num_rows, key_heads, value_width, dtype=dtype),
        scale=0.1,
        **settings,
    )
    paged_attention(
        inputs,
        inputs.cache_spec.allocate(1, lambda shape, dtype: torch.empty(shape, dtype=dtype)),
        metadata.on_device(metadata.words),
    )


def launch_all():
    """Llama-3-8B's shapes, and an attention with every option."""
    for prompt, decodes in ((20, 1), (33, 2), (64, 16)):  # no step's size may call for a kernel of its own
        spans = [Span(0, 0, prompt, [0] * 4), *[Span(1, 0, 1, [0])] * decodes]
        attend(spans, torch.bfloat16, 32, 8, 128, 128)
    attend(spans[1:], torch.float32, 6, 2, 48, 24, window=9, softcap=2.0, sinks=torch.empty(6))
    rows = torch.empty(128, 4096, dtype=torch.bfloat16)
    rms_norm(rows, rows[0], 1e-5)
    silu_and_mul(rows)
    for norms in ((), (rows[0, :128], rows[1, :128])):
        rotate(rows.view(128, 32, 128), rows[:, :128], rows[:, :128], 24, norms, 1e-5)
    codes, scales = torch.empty(1024, 4096, dtype=torch.int8), torch.empty(1024)
    for count in (1, 16, *PROBE_ROWS):
        triton_matmul(rows[:count], codes, scales, None)
    triton_matmul(rows.float(), codes, scales, scales)


if __name__ == "__main__":
    built = compile_instead_of_launching(int(sys.argv[1]) if sys.argv[1:] else 90)
    launch_all()
    for each in built.values():
        assembly = each.asm["ptx"]
        print(each.name, len(each.asm["cubin"]), each.metadata.shared, int("mma" in assembly), int("tf32" in assembly))
