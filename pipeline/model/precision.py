"""What `--dtype` and `--quantize` come to for one checkpoint on one device."""

from dataclasses import dataclass

import torch
from loguru import logger

from ..backends.cpu.jit.target import host_target
from ..backends.cpu.packing import Packer
from ..checkpoint.checkpoint import Checkpoint
from ..errors import ModelError

_DTYPES = {"float32": torch.float32, "bfloat16": torch.bfloat16, "float16": torch.float16}


@dataclass(frozen=True)
class Precision:
    dtype: torch.dtype  # of the arithmetic, the activations and the cache
    packer: Packer | None = None  # for the CPU kernels, which compute in float32 from weights as stored, or int8
    gpu_int8: bool = False


def choose_precision(
    checkpoint: Checkpoint, dtype: str, device: torch.device, quantize: str | None = None
) -> Precision:
    if dtype != "auto" and dtype not in _DTYPES:
        raise ModelError(f"The dtype {dtype!r} is not known. Use --dtype auto, {', '.join(_DTYPES)}.")
    if quantize not in (None, "int8"):
        raise ModelError(f"The quantization {quantize!r} is not known. Use --quantize int8, or leave it out.")
    if dtype == "auto" and device.type == "cpu" and (target := host_target()):
        return Precision(torch.float32, Packer(target, int8=quantize == "int8"))
    if device.type != "cpu":
        return Precision(_DTYPES.get(dtype) or stored_dtype(checkpoint), gpu_int8=quantize == "int8")
    if quantize:
        raise ModelError(
            f"--quantize {quantize} on a CPU needs --dtype auto, and AVX2 or NEON. Change those, or leave it out."
        )
    if dtype != "auto":
        return Precision(_DTYPES[dtype])
    logger.info("All layers take the plain CPU path, because the kernels need AVX2 or NEON, and Linux or macOS")
    return Precision(torch.float32)


def default_dtype(checkpoint: Checkpoint, device: torch.device) -> torch.dtype:
    return torch.float32 if device.type == "cpu" else stored_dtype(checkpoint)


def dtype_name(dtype: torch.dtype) -> str:
    """As `--dtype` spells it."""
    return str(dtype).removeprefix("torch.")


def stored_dtype(checkpoint: Checkpoint) -> torch.dtype:
    """What the config says, or else the type of the largest tensor in the first file."""
    for stated in (checkpoint.config.dtype, checkpoint.config.get_text_config().dtype):
        if isinstance(stated, torch.dtype) and stated in _DTYPES.values():
            return stated
    # Matrices only: the masks in old checkpoints are large too.
    matrices = [stored for stored in checkpoint.header(checkpoint.files[0]).values() if len(stored.shape) == 2]
    largest = max(matrices, key=lambda stored: torch.Size(stored.shape).numel(), default=None)
    return largest.dtype if largest and largest.dtype in _DTYPES.values() else torch.float32
