"""Compiles what the launchers ask of Triton, for GPUs that are not there, and prints a line of JSON for each kernel.

Usage: python -m tests.pipeline.cuda.build_kernels [--every-scheme]
"""

import json
import re
import subprocess
import sys
import tempfile

import torch
from triton import knobs
from triton.backends.compiler import GPUTarget
from triton.runtime import driver
from triton.runtime.jit import JITFunction

from tests.support.schemes import SCHEMES
from towline.comm.frames import Span
from towline.pipeline.backends.cuda import matmul as matmul_module
from towline.pipeline.backends.cuda.attention import build_metadata, paged_attention
from towline.pipeline.backends.cuda.fused_layer import rms_norm, rotate, silu_and_mul
from towline.pipeline.backends.cuda.matmul import grouped_matmul, lookup, matmul
from towline.pipeline.model.hf_attention import AttentionInputs
from towline.pipeline.model.kv_cache import uniform_size
from towline.pipeline.quantization.tensor import QuantizedTensor

# Between them: each card's smallest and largest tiles, with the schemes that need most registers and shared memory.
SAMPLE = {
    80: [("FP8_by_block", 1), ("Q6_K", 2048)],
    86: [("Q8_0", 1), ("Q5_K", 64)],
    89: [("IQ4_XS", 1), ("NVFP4", 2048)],
    90: [("Q4_K", rows) for rows in (1, 2, 16, 17, 64, 65, 2048)],  # no step's size may call for a kernel of its own
}
EXPERTS_SAMPLE = {80: [("plain", 1)], 86: [("plain", 2048)], 89: [("AWQ", 64)], 90: [("MXFP4", 1), ("MXFP4", 7)]}


class AbsentGpu:
    """As much of a Triton driver as compiling takes."""

    def __init__(self, capability):
        self._target = GPUTarget("cuda", capability, 32)

    def get_current_device(self):
        return self._target.arch  # Triton keeps a target for each device

    def get_current_stream(self, device):
        return 0

    def get_current_target(self):
        return self._target


def compile_instead_of_launching():
    """Returns the kernels, by their hashes, as they come."""
    kernels, run = {}, JITFunction.run

    def build(self, *arguments, warmup, **options):
        kernel = run(self, *arguments, warmup=True, **options)
        kernels[kernel.hash] = kernel

    JITFunction.run = build
    return kernels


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


def launch_layer():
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


def empty_weight(name, shape, dtype):
    return torch.empty(shape, dtype=dtype) if name == "plain" else QuantizedTensor.empty(SCHEMES[name], shape)


def multiply(name, num_rows, dtype=torch.bfloat16):
    """Llama-3-8B's down projection."""
    matmul(torch.empty(num_rows, 14336, dtype=dtype), empty_weight(name, (4096, 14336), dtype), None)


def multiply_by_expert(name, num_rows, dtype=torch.bfloat16):
    """gpt-oss-20b's width, which is no multiple of a tile's, with few enough experts that 64 rows share tiles."""
    rows, experts = torch.empty(num_rows, 4, 2880, dtype=dtype), torch.zeros(num_rows, 4, dtype=torch.int64)
    grouped_matmul(rows, empty_weight(name, (8, 2880, 2880), dtype), experts)


def look_up(name):
    lookup(torch.zeros(3, dtype=torch.int64), empty_weight(name, (128, 4096), None), torch.bfloat16)


def launches(capability, every_scheme):
    """Each as a function and its arguments."""
    if capability == 90:
        yield from [(launch_layer,), (multiply, "int8", 1, torch.float32), (look_up, "Q6_K")]
    yield from ((multiply, *each) for each in SAMPLE[capability])
    yield from ((multiply_by_expert, *each) for each in EXPERTS_SAMPLE[capability])
    if every_scheme:
        yield from ((multiply, name, rows) for name in SCHEMES for rows in (1, 64, 2048))
        yield from ((multiply_by_expert, name, rows) for name in ("plain", *SCHEMES) for rows in (1, 64, 2048))
    if every_scheme and capability == 80:
        yield from ((multiply, name, 1, dtype) for name in SCHEMES for dtype in (torch.float16, torch.float32))
        yield from ((multiply_by_expert, "plain", 1, dtype) for dtype in (torch.float16, torch.float32))
        yield from ((look_up, name) for name in SCHEMES)


def describe(kernel):
    with tempfile.NamedTemporaryFile() as binary:
        binary.write(kernel.asm["cubin"])
        binary.flush()
        usage = subprocess.check_output([knobs.nvidia.cuobjdump.path, "-res-usage", binary.name], text=True)
    registers, stack = map(int, re.search(r"REG:(\d+) STACK:(\d+)", usage).groups())
    assembly = kernel.asm["ptx"]
    return {
        "name": kernel.name,
        "shared": kernel.metadata.shared,
        "registers": registers,
        "stack": stack,
        "tensor_cores": "mma" in assembly,
        "rounds_float32": "tf32" in assembly,
        "flushes_subnormals": "mul.ftz" in assembly or "mul.rn.ftz" in assembly,
        "wide_loads": bool(re.search(r"cp\.async\.\S+ .*, 0x10", assembly)),
    }


if __name__ == "__main__":
    built = compile_instead_of_launching()
    matmul_module.programs_to_fill = lambda device: 264  # as on an H100, so that inputs are split
    for capability in SAMPLE:
        driver.set_active(AbsentGpu(capability))
        for launch, *arguments in launches(capability, "--every-scheme" in sys.argv):
            known = len(built)
            launch(*arguments)
            for each in list(built.values())[known:]:
                origin = {"capability": capability, "launch": " ".join(map(str, [launch.__name__, *arguments]))}
                print(json.dumps(origin | describe(each)), flush=True)
