"""What `--device` and `--dtype` come to for one checkpoint."""

from dataclasses import dataclass

import torch

from .checkpoint import Checkpoint
from .errors import ModelError

_DTYPES = {"float32": torch.float32, "bfloat16": torch.bfloat16, "float16": torch.float16}
_STORED = {"BF16": torch.bfloat16, "F16": torch.float16}


@dataclass(frozen=True)
class Precision:
    dtype: torch.dtype  # of the arithmetic, the activations and the cache
    pack: bool = False  # keep 16-bit weights in 16 bits under float32 arithmetic


def checked_device(device: torch.device) -> torch.device:
    """The device with its index spelled out, since CUDA's current device differs from thread to thread."""
    if device.type == "cpu":
        return torch.device("cpu")
    if device.type != "cuda":
        raise ModelError(f"The device {device} is not supported. Use --device cpu or --device cuda.")
    count = torch.cuda.device_count() if torch.cuda.is_available() else 0
    if (device.index or 0) >= count:
        raise ModelError(f"There is no device {device}: torch sees {count} CUDA devices. Choose another --device.")
    return torch.device("cuda", torch.cuda.current_device() if device.index is None else device.index)


def choose_precision(checkpoint: Checkpoint, dtype: str, device: torch.device) -> Precision:
    if dtype in _DTYPES:
        return Precision(_DTYPES[dtype])
    if dtype != "auto":
        raise ModelError(f"The dtype {dtype!r} is not known. Use --dtype auto, {', '.join(_DTYPES)}.")
    return Precision(torch.float32, pack=True) if device.type == "cpu" else Precision(stored_dtype(checkpoint))


def stored_dtype(checkpoint: Checkpoint) -> torch.dtype:
    """What the config says, or else the type of the largest tensor in the first file."""
    for stated in (checkpoint.config.dtype, checkpoint.config.get_text_config().dtype):
        if isinstance(stated, torch.dtype) and stated in _DTYPES.values():
            return stated
    with checkpoint.open(checkpoint.files[0]) as tensors:
        slices = map(tensors.get_slice, tensors.keys())
        # Matrices only: the masks in old checkpoints are large too.
        matrices = [
            (torch.Size(part.get_shape()).numel(), part.get_dtype()) for part in slices if len(part.get_shape()) == 2
        ]
    return _STORED.get(max(matrices)[1], torch.float32) if matrices else torch.float32
