"""`towline doctor`'s checks of this machine's packages and devices."""

import platform
from contextlib import suppress
from importlib import import_module, metadata
from typing import Any

from rich.filesize import decimal

from ...comm.messages import WorkerInfo
from ...worker.options import WorkerOptions
from ..processes.host import require_engine
from .report import Finding

_REINSTALL = 'In Towline\'s folder, run: pip install --constraint constraints.txt ".[worker]"'
_KERNEL_TOLERANCE = 1e-4


def versions() -> Finding:
    require_engine()
    if unmet := _unmet_requirements():
        return Finding("FAIL", f"Towline needs {'; '.join(unmet)}. {_REINSTALL}")
    try:
        import_module("...worker.daemon", __package__)
    except Exception as error:  # a broken native library raises anything
        return Finding("FAIL", f"The engine cannot be imported ({error}). Make a fresh environment. {_REINSTALL}")
    packages = ", ".join(f"{name} {_version(name) or 'unknown'}" for name in ("towline", "torch", "transformers"))
    return Finding("ok", f"Python {platform.python_version()}, {packages}.")


def device(options: WorkerOptions) -> Finding:
    import torch

    from ...pipeline.cgroups import usable_cores
    from ...worker.devices import check_computes
    from ...worker.machine import choose_device, free_memory

    chosen = choose_device(options.device, 0, options.tensor_parallel)
    if chosen.type == "cpu":
        cores, free = usable_cores(), decimal(free_memory(chosen))
        return Finding(
            "ok", f"On the CPU, this process may use {cores} core{'s' * (cores > 1)} and {free} more memory."
        )
    check_computes(chosen)
    name, free = torch.cuda.get_device_name(chosen), decimal(free_memory(chosen))
    return Finding("ok", f"{chosen} ({name}) computes, and has {free} free.")


def kernel(options: WorkerOptions) -> Finding:
    from ...pipeline.backends.cuda.toolchain import triton_fault
    from ...worker.devices import SLOW_GPU
    from ...worker.machine import choose_device

    chosen = choose_device(options.device, 0)
    if chosen.type == "cpu":
        return _cpu_kernel()
    if fault := triton_fault(chosen):
        return Finding("warn", fault) if options.allow_slow_gpu else Finding("FAIL", f"{fault} {SLOW_GPU}")
    return Finding(
        "ok", f"Triton {_version('triton') or 'unknown'} built a kernel, and its result on {chosen} is right."
    )


def nccl(options: WorkerOptions, info: WorkerInfo | None) -> Finding:
    """A group of one shows that the library starts on this node's address. It cannot show that peers get through."""
    import torch
    from torch._C._distributed_c10d import HashStore

    from ...comm.address import is_local
    from ...comm.rendezvous import gloo_group, nccl_group
    from ...worker.machine import choose_device

    assert info is not None
    chosen = choose_device(options.device, 0)
    shards_need_it = options.tensor_parallel > 1 and chosen.type == "cuda"
    if info.channel == "inline" and not shards_need_it:
        return Finding("ok", "Not needed: with these options, activations travel on the encrypted link.")
    library = "NCCL" if chosen.type == "cuda" else "gloo"
    remedy = "Check --net-interface, or use --channel inline, which does without it."
    if info.channel != "inline" and not is_local(info.address):
        return Finding("FAIL", f"{info.address} is not this machine's, and {library} cannot cross NAT. {remedy}")
    try:
        group: Any
        if chosen.type == "cuda":
            torch.cuda.set_device(chosen)
            group = nccl_group(HashStore(), 0, info.address, "doctor", size=1)
        else:
            group = gloo_group(HashStore(), 0, info.address, size=1)
        total = torch.ones(1, device=chosen)
        group.allreduce([total]).wait()
        total.cpu()
        group.shutdown()
    except Exception as error:
        return Finding("FAIL", f"{library} does not start on {info.address} ({error}). {remedy}")
    if chosen.type == "cpu":
        return Finding("ok", f"Not needed on a CPU. gloo, which takes its place, starts on {info.address}.")
    version = ".".join(map(str, torch.cuda.nccl.version()))
    return Finding("ok", f"NCCL {version} starts on {info.address}. Every node needs the same version.")


def _cpu_kernel() -> Finding:
    import torch

    from ...pipeline.backends.cpu.jit.target import host_target
    from ...pipeline.backends.cpu.linear import PackedLinear
    from ...pipeline.backends.cpu.packing import Packer

    if (target := host_target()) is None:
        needs = "AVX2 or NEON, Linux or macOS, and a security policy that allows executable memory"
        return Finding("warn", f"Layers will run in plain PyTorch, which is slower. The CPU kernels need {needs}.")
    noise = torch.Generator().manual_seed(0)
    rows, weight = torch.randn(5, 64, generator=noise), torch.randn(40, 64, generator=noise).bfloat16()
    try:
        product = PackedLinear(weight, None, Packer(target, int8=False))(rows)
    except Exception as error:
        return Finding("FAIL", f"llvmlite cannot build a kernel ({error}). Make a fresh environment. {_REINSTALL}")
    if not (gap := float((product - rows @ weight.float().T).abs().max())) <= _KERNEL_TOLERANCE:  # NaN too
        remedy = "--dtype float32 does without the kernels."
        return Finding("FAIL", f"A kernel's result on this CPU ({target.cpu}) is off by {gap:.2g}. {remedy}")
    return Finding("ok", f"llvmlite built a kernel for this CPU ({target.vectors}), and its result is right.")


def _unmet_requirements() -> list[str]:
    from packaging.requirements import Requirement

    unmet = []
    with suppress(metadata.PackageNotFoundError):  # run from a folder, without being installed
        for wanted in map(Requirement, metadata.requires("towline") or []):
            if wanted.marker is None or wanted.marker.evaluate({"extra": "worker"}):
                found = _version(wanted.name)
                if found is None or not wanted.specifier.contains(found, prereleases=True):
                    unmet.append(f"{wanted.name}{wanted.specifier}, and has {found or 'none'}")
    return unmet


def _version(package: str) -> str | None:
    try:
        return metadata.version(package)
    except metadata.PackageNotFoundError:
        return None
