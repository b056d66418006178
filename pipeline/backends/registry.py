"""What `--device`, `--backend`, `--dtype` and `--quantize` come to for one checkpoint."""

import torch

from ..checkpoint.checkpoint import Checkpoint
from ..errors import ModelError, summary
from ..model.sources import stored_quantization
from ..slow_paths import SlowPaths
from .base import Backend, Platform
from .cpu.backend import CpuBackend, why_no_kernels
from .cpu.platform import CpuPlatform
from .cuda.hardware import AMPERE, capability
from .cuda.platform import CudaPlatform
from .reference.backend import ReferenceBackend

DTYPES = {"float32": torch.float32, "bfloat16": torch.bfloat16, "float16": torch.float16, "int8": torch.int8}


def create_platform(device: torch.device, num_stages: int = 1, num_shards: int = 1) -> Platform:
    return (CudaPlatform if device.type == "cuda" else CpuPlatform)(device, num_stages, num_shards)


def create_backend(
    checkpoint: Checkpoint, platform: Platform, name: str = "auto", dtype: str = "auto", quantize: str | None = None
) -> Backend:
    """`auto` takes the platform's own backend, or else the reference one and says why. A named backend must work."""
    if dtype != "auto" and dtype not in DTYPES:
        raise ModelError(f"The dtype {dtype!r} is not known. Use --dtype auto, {', '.join(DTYPES)}.")
    chosen = DTYPES.get(dtype) or platform.default_dtype(checkpoint)
    slow_paths = SlowPaths(strict=name != "auto")
    if isinstance(platform, CudaPlatform) and (note := _without_bfloat16(checkpoint, platform, chosen)):
        slow_paths.add(note)
    if chosen == torch.int8:
        is_native = name != ReferenceBackend.name and platform.uses_host_memory
        if why := why_no_kernels(chosen) if is_native else "only the cpu backend has such kernels":
            raise ModelError(f"Cannot use --dtype int8, because {why}. For int8 weights, use --quantize int8.")
        if not quantize and not stored_quantization(checkpoint):
            raise ModelError(
                f"--dtype int8 rounds the inputs of quantised weights, and {checkpoint.name} has none. "
                "Add --quantize int4, or use --quantize int8 in its place."
            )
    if name == ReferenceBackend.name:
        return ReferenceBackend(platform, chosen, quantize, slow_paths)
    native = _native_backend(platform, chosen)
    if not isinstance(native, str):
        if name not in ("auto", native.name):
            raise ModelError(f"--backend {name} cannot run on {platform.device}. Use --backend {native.name}.")
        return native(platform, chosen, quantize, slow_paths)
    if name != "auto":
        raise ModelError(f"Cannot use --backend {name}, because {native}. --backend reference serves in plain PyTorch.")
    # Widening every weight for every step would be many times slower.
    if platform.uses_host_memory and (stored := quantize or stored_quantization(checkpoint)):
        what = f"--quantize {quantize}" if quantize else f"A checkpoint in {stored}"
        raise ModelError(f"{what} on a CPU needs the native kernels, but {native}.")
    slow_paths.add(f"Not using the native kernels, because {native}. All layers run in plain PyTorch.")
    return ReferenceBackend(platform, chosen, quantize, slow_paths)


def _without_bfloat16(checkpoint: Checkpoint, platform: CudaPlatform, dtype: torch.dtype) -> str | None:
    """What it costs this model that the GPU is older than sm_80, if it is."""
    if (found := capability(platform.device)) >= AMPERE:
        return None
    lack = f"This GPU (sm_{found}) has no bfloat16 arithmetic"
    remedy = "--dtype float16 on every worker is faster, but some models overflow it."
    if dtype == torch.bfloat16:
        return f"{lack}, so --dtype bfloat16 is emulated, slowly. Leave that flag out. {remedy}"
    if dtype == torch.float32 and platform.stated_dtype(checkpoint) == torch.bfloat16:
        return f"{lack}, so it computes in float32, with a KV cache of twice the size. {remedy}"
    return None


def _native_backend(platform: Platform, dtype: torch.dtype) -> type[Backend] | str:
    """The platform's own backend, or why it cannot be used."""
    if not isinstance(platform, CudaPlatform):
        return why_no_kernels(dtype) or CpuBackend
    try:
        from .cuda.backend import CudaBackend  # it needs Triton, which CPU builds of torch lack
    except ImportError as error:
        return f"Triton cannot be imported ({summary(error)})"
    return CudaBackend
