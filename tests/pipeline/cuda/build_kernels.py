"""Compiles what the launchers in `launches/` ask of Triton, for GPUs that are not there, and checks each kernel.

Usage: python -m tests.pipeline.cuda.build_kernels [FAMILY ...] [--all] [--capability N ...]

Prints a line of JSON for each kernel, with its faults, and fails if there are any.
"""

import argparse
import json
import pkgutil
import re
import subprocess
import sys
import tempfile
from importlib import import_module

import torch
from triton import knobs
from triton.backends.compiler import GPUTarget
from triton.runtime import driver
from triton.runtime.jit import JITFunction

from tests.pipeline.cuda import launches
from towline.pipeline.backends.cuda import hardware

FAMILIES = [module.name for module in pkgutil.iter_modules(launches.__path__)]
SHARED_MEMORY = {70: 96 << 10, 75: 64 << 10, 80: 163 << 10, 86: 99 << 10, 89: 99 << 10, 90: 227 << 10}  # for a program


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


def compile_launch(launch, capability):
    """The different kernels that it calls for. None is run."""
    kernels, run = {}, JITFunction.run

    def build(self, *arguments, warmup, **options):
        kernel = run(self, *arguments, warmup=True, **options)
        kernels[kernel.hash] = kernel

    driver.set_active(AbsentGpu(capability))
    hardware.gpu_of = lambda device: hardware.Gpu(capability, 132, 50 << 20)  # as large as an H100, so work is split
    JITFunction.run = build
    try:
        launch.function(torch.bfloat16 if capability >= hardware.AMPERE else torch.float16, *launch.arguments)
    finally:
        JITFunction.run = run
    return list(kernels.values())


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
        "has_16_bit_product": bool(re.search(r"tt\.dot .*xb?f16> \*", kernel.asm["ttir"])),
        "tensor_cores": next((name for name in ("wgmma", "mma") if re.search(rf"\b{name}\.", assembly)), None),
        "rounds_float32": "tf32" in assembly,
        "flushes_subnormals": "mul.ftz" in assembly or "mul.rn.ftz" in assembly,
        "wide_loads": bool(re.search(r"cp\.async\.\S+ .*, 0x10", assembly)),
    }


def faults(kernel, launch, capability, num_kernels):
    is_fast_product = kernel["has_16_bit_product"] and capability >= hardware.AMPERE
    is_matmul = kernel["name"] == "_matmul_kernel"
    found = {
        "too much shared memory": kernel["shared"] > SHARED_MEMORY[capability],
        "spills": kernel["stack"] > launch.stack,
        "no tensor cores": is_fast_product and not kernel["tensor_cores"],
        "rounds float32": kernel["rounds_float32"],
        "flushes subnormal weights": is_matmul and kernel["flushes_subnormals"],
        "narrow loads": is_matmul and is_fast_product and not kernel["wide_loads"],
        "compiled too often": num_kernels > (launch.num_kernels or num_kernels),
    }
    return [fault for fault, is_found in found.items() if is_found]


def main():
    parser = argparse.ArgumentParser()
    parser.add_argument("families", nargs="*", default=FAMILIES)
    parser.add_argument("--all", action="store_true", help="every launch for every GPU, in place of the sample")
    parser.add_argument("--capability", type=int, nargs="+", default=launches.CAPABILITIES)
    options = parser.parse_args()
    chosen = [launch for name in options.families for launch in import_module(f"{launches.__name__}.{name}").LAUNCHES]
    num_faults = 0
    for capability in options.capability:
        for launch in chosen:
            kernels = compile_launch(launch, capability) if options.all or capability in launch.sample else []
            for kernel in map(describe, kernels):
                found = faults(kernel, launch, capability, len(kernels))
                num_faults += len(found)
                origin = {"capability": capability, "launch": str(launch)}
                print(json.dumps(origin | kernel | {"faults": found}), flush=True)
    sys.exit(f"{num_faults} faults" if num_faults else 0)


if __name__ == "__main__":
    main()
