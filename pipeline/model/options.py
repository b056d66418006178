"""How a stage is to be loaded."""

from dataclasses import dataclass
from typing import Literal

import torch


@dataclass(frozen=True)
class StageOptions:
    device: torch.device  # a card with its index, since CUDA's current device differs from thread to thread
    dtype: str = "auto"  # auto | float32 | bfloat16 | float16
    cache_tokens: int | None = None  # None for a default from the free memory
    quantize: Literal["int8"] | None = None
    # The largest step, for which a GPU keeps memory free and records graphs.
    sequences: int = 256
    chunk: int = 2048
    sharers: int = 1  # stages on this GPU, this one included
    most_tokens: int | None = None  # an upper bound on the default cache
    tensor_parallel: int = 1  # devices that share the stage, from `device` upwards
