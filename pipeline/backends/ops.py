"""Tensor operations whose quickest form depends on the device, for code that runs on any."""

from collections.abc import Callable
from typing import TypeVar, cast

import numpy as np
import torch
from torch import Tensor
from torch.overrides import wrap_torch_function

from ..model.kv_cache import Batch

_TOP_K_GROUP = 128
_CACHED_LOGITS = 1 << 16  # noise takes many passes over its rows, so a CPU works on as many as stay in its cache

Method = TypeVar("Method", bound=Callable[..., Tensor])


def traceable(method: Method) -> Method:
    """A backend that traces a layer sees this method of a tensor as one operation, and does not look inside it."""
    wrapped = wrap_torch_function(lambda self, tensor, *others: (tensor,))(method)
    vars(wrapped)["is_traceable"] = True
    return cast(Method, wrapped)


def to_device(tensor: Tensor, device: torch.device) -> Tensor:
    """A copy that does not wait for the device, so the host can go on queueing the step.

    `tensor.to(device)`, `torch.tensor(..., device=...)` and indexing by a list all wait until its queue is empty.
    """
    if tensor.is_cpu and device.type == "cuda":
        # torch keeps the pinned copy from being reused until the device has read it.
        return tensor.pin_memory().to(device, non_blocking=True)
    return tensor.to(device)


def indices(values: list[int], device: torch.device) -> Tensor:
    return to_device(torch.from_numpy(np.array(values, dtype=np.int64)), device)  # quicker than `torch.tensor`


def positions_of(batch: Batch) -> Tensor:
    """`Batch.positions` would wait for a GPU."""
    return to_device(Batch(batch.spans, torch.device("cpu")).positions, batch.device)


def rows_per_pass(logits: Tensor) -> int:
    return max(1, _CACHED_LOGITS // logits.shape[1] if logits.is_cpu else len(logits))


def mask_rows(logits: Tensor, rows: list[int], banned: Tensor) -> None:
    """`banned` is on the host, and has a row for each of `rows`."""
    if logits.is_cpu:  # with no copy
        for row, own in zip(rows, banned, strict=True):
            logits[row].masked_fill_(own, -torch.inf)
        return
    places, banned = indices(rows, logits.device), to_device(banned, logits.device)
    logits.index_copy_(0, places, logits.index_select(0, places).masked_fill_(banned, -torch.inf))


def argmax(logits: Tensor) -> Tensor:
    # numpy's uses vector instructions, and torch's does not.
    return torch.from_numpy(logits.numpy().argmax(-1)) if logits.is_cpu else logits.argmax(dim=-1)


def top_k(logits: Tensor, count: int) -> tuple[Tensor, Tensor]:
    """`topk`, but only over the groups of ids with the highest maxima. On a CPU that is several times quicker."""
    rows, size = logits.shape
    groups, rest = divmod(size, _TOP_K_GROUP)
    if not logits.is_cpu or not 0 < count < groups:
        return logits.topk(count)
    best = logits[:, : size - rest].unflatten(1, (groups, _TOP_K_GROUP)).amax(dim=-1).topk(count).indices
    ids = (best[..., None] * _TOP_K_GROUP + torch.arange(_TOP_K_GROUP)).flatten(1)
    ids = torch.cat([ids, torch.arange(size - rest, size).expand(rows, rest)], dim=1)
    values, columns = logits.gather(1, ids).topk(count)
    return values, ids.gather(1, columns)


def sort_descending(logits: Tensor) -> Tensor:
    if logits.is_cpu:  # numpy sorts values alone, with vector instructions; torch also sorts the indices
        return -torch.from_numpy(np.sort(-logits.numpy()))
    return logits.sort(descending=True).values
