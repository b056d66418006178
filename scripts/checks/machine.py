"""`towline doctor`'s checks of this machine's packages and devices."""

import platform
from contextlib import suppress
from importlib import import_module, metadata

from ...comm.messages import LOOPBACK, WorkerInfo
from ...worker.options import WorkerError, WorkerOptions
from ..console import require_engine
from .report import Finding

_REINSTALL = 'In Towline\'s folder, run: pip install --constraint constraints.txt ".[worker]"'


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
    from ...worker.devices import check_computes, choose_platform

    chosen = choose_platform(options)
    check_computes(chosen)
    return Finding("ok", chosen.describe())


def kernel(options: WorkerOptions) -> Finding:
    from ...worker.devices import check_kernels, choose_platform

    if options.backend == "reference":
        return Finding("ok", "Not needed: --backend reference runs in plain PyTorch.")
    try:
        works, text = check_kernels(choose_platform(options), options)
    except WorkerError as error:
        return Finding("FAIL", str(error))
    return Finding("ok" if works else "warn", text)


def nccl(options: WorkerOptions, info: WorkerInfo | None) -> Finding:
    """A group of one shows that the library starts on this node's address. It cannot show that peers get through."""
    import torch
    from torch._C._distributed_c10d import HashStore

    from ...comm.address import is_local
    from ...worker.devices import choose_platform

    assert info is not None
    chosen = choose_platform(options)
    library, version = chosen.collectives, chosen.nccl_version
    shards_need_it = options.tensor_parallel > 1 and version  # gloo's meet on loopback
    if info.channel == "inline" and not shards_need_it:
        return Finding("ok", "Not needed: with these options, activations travel on the encrypted link.")
    remedy = "Check --net-interface, or use --channel inline, which does without it."
    if info.channel != "inline" and not is_local(info.address):
        return Finding("FAIL", f"{info.address} is not this machine's, and {library} cannot cross NAT. {remedy}")
    address = info.nccl_address if version or info.channel == "distributed" else LOOPBACK
    try:
        chosen.activate()
        group = chosen.process_group(HashStore(), 0, 1, address, "doctor")
        total = torch.ones(1, device=chosen.device)
        group.allreduce([total]).wait()
        total.cpu()
        group.shutdown()
    except Exception as error:
        return Finding("FAIL", f"{library} does not start on {address} ({error}). {remedy}")
    if not version:
        return Finding("ok", f"Not needed on a CPU. gloo, which takes its place, starts on {address}.")
    return Finding("ok", f"NCCL {version} starts on {address}. Every node needs the same version.")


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
