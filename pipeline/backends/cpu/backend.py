"""The CPU backend: packed matmuls for every architecture, and fused kernels for Llama layers."""

import torch

from ..reference.backend import ReferenceBackend
from .jit.target import host_target


def why_no_kernels(dtype: torch.dtype = torch.float32) -> str | None:
    if host_target() is None:
        return "the CPU kernels need AVX2 or NEON, Linux or macOS, and a security policy that allows executable memory"
    return None if dtype == torch.float32 else "the CPU kernels compute only in float32, with --dtype auto or float32"


def verify_matmul():
    return host_target()


class CpuBackend(ReferenceBackend):
    name = "cpu"
