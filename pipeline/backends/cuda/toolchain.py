"""Whether Triton can build kernels on this machine. Without them a stage has no fused layers or CUDA graphs either."""

import os
import shutil
import sysconfig
from importlib.util import find_spec
from pathlib import Path

import torch

from ...errors import summary

_TOLERANCE = 1e-4


def why_no_triton(device: torch.device) -> str | None:
    """Builds a kernel, runs it and checks its result. Returns what went wrong, with the remedy."""
    # First, since this one kernel may be in Triton's cache, as when a home folder is shared with a login node.
    if missing := _missing_tools():
        return f"Triton cannot build GPU kernels here. {' '.join(missing)}"
    try:
        error = _kernel_error(device)
    except Exception as failure:
        return (
            f"Triton cannot build or run a kernel on {device} ({summary(failure)}). Check that it is the Triton that "
            "torch was released with, that it supports this GPU, and that the C compiler finds libc's headers and "
            "libcuda.so.1. TRITON_CACHE_DIR, or else ~/.triton, must be writable."
        )
    if not error <= _TOLERANCE:  # NaN too
        return f"A Triton kernel's result on {device} is off by {error:.2g}. Reinstall torch, and check the driver."
    return None


def _missing_tools() -> list[str]:
    """Triton compiles a Python extension that launches its kernels, and looks for these as it does."""
    missing = []
    if find_spec("triton") is None:
        missing.append("The triton package is missing: install a CUDA build of torch for Linux, which brings it.")
    if (named := os.environ.get("CC")) is not None:
        if not shutil.which(named):
            missing.append(f"CC names {named!r}, which is no program: set it to a C compiler, or unset it.")
    elif not (shutil.which("gcc") or shutil.which("clang")):
        missing.append("There is no C compiler: install gcc (on Debian, gcc and libc6-dev), or name one in CC.")
    scheme = sysconfig.get_default_scheme().replace("posix_local", "posix_prefix")  # Debian's own has no headers
    folders = [sysconfig.get_path("include", scheme)]
    folders += [folder for name in ("CPATH", "C_INCLUDE_PATH") for folder in os.environ.get(name, "").split(":")]
    if not any(Path(folder, "Python.h").exists() for folder in folders):
        package = f"python{sysconfig.get_python_version()}-dev"
        missing.append(f"There is no Python.h in {folders[0]}: install Python's headers (on Debian, {package}).")
    return missing


def _kernel_error(device: torch.device) -> float:
    from .fused_layer import rms_norm  # it needs Triton

    rows, weight = torch.linspace(-2, 3, 4 * 96).view(4, 96), torch.linspace(0.5, 1.5, 96)
    expected = torch.nn.functional.rms_norm(rows, [96], weight, 1e-6)
    return float((rms_norm(rows.to(device), weight.to(device), 1e-6).cpu() - expected).abs().max())
