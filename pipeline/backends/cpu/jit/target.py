"""The processor that kernels are compiled for."""

import sys
from dataclasses import dataclass
from functools import cache
from typing import Literal

import llvmlite.binding as llvm


@dataclass(frozen=True)
class Target:
    triple: str
    cpu: str
    features: str
    vectors: Literal["avx512", "avx2", "portable"]  # "portable" uses no instruction by name

    @property
    def has_fast_denormals(self) -> bool:
        """Whether a denormal factor costs a multiplication no time. Intel's cores take it to microcode."""
        return self.cpu.startswith("znver")

    @property
    def lanes(self) -> int:
        """Floats in a vector. ARM has 32 registers of 4, which serve as AVX2's 16 of 8."""
        return 16 if self.vectors == "avx512" else 8

    @property
    def panel(self) -> int:
        """Columns in a tile, the piece of a product whose sums stay in registers."""
        return 2 * self.lanes

    @property
    def tile(self) -> int:
        """Rows in a tile: its sums take three quarters of the registers, and its operands the rest."""
        return 12 if self.vectors == "avx512" else 6


@cache
def host_target() -> Target | None:
    """This machine, or None if the kernels cannot run well on it."""
    if sys.platform == "win32":
        return None
    try:
        llvm.check_jit_execution()
    except OSError:  # a security policy forbids making memory executable
        return None
    triple = llvm.get_process_triple()
    if triple.startswith(("aarch64", "arm64")):
        return Target(triple, "generic", "+neon", "portable")
    if not triple.startswith("x86_64"):
        return None
    features = llvm.get_host_cpu_features()
    if not all(features.get(name) for name in ("avx2", "fma", "f16c")):
        return None
    # Otherwise LLVM splits VNNI's multiply-and-add in two to cut its latency, which a tile's many sums hide anyway.
    features["fast-dpwssd"] = True
    return Target(triple, llvm.get_host_cpu_name(), features.flatten(), "avx512" if features["avx512bw"] else "avx2")
