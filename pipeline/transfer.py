"""Copies from the host that do not wait for the device.

`tensor.to(device)`, `torch.tensor(..., device=...)` and indexing by a list all wait until the device has finished
its queue. The host could spend that time queueing the rest of the step.
"""

import numpy as np
import torch
from torch import Tensor


def to_device(tensor: Tensor, device: torch.device) -> Tensor:
    if tensor.is_cpu and device.type == "cuda":
        # torch keeps the pinned copy from being reused until the device has read it.
        return tensor.pin_memory().to(device, non_blocking=True)
    return tensor.to(device)


def indices(values: list[int], device: torch.device) -> Tensor:
    return to_device(torch.from_numpy(np.array(values, dtype=np.int64)), device)  # quicker than `torch.tensor`
