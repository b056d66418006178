"""The shards of one stage as a `torch.distributed` group of their own: gloo on CPUs, NCCL on GPUs."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext, suppress
from dataclasses import dataclass
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor
from torch._C._distributed_c10d import TCPStore  # only here do type checkers find it

from ...comm.rendezvous import FORMING_LIMIT, gloo_group, nccl_group, open_store
from ..errors import ShardLost, summary

_LOOPBACK = "127.0.0.1"
# Both are under the worker's own limits for a step, at which it would restart.
_SUM_SECONDS = 20.0
_GPU_STEP_SECONDS = 100.0  # a card's sums cannot be waited for one by one, and a kernel may have to compile


@dataclass
class Wait:
    """Another thread counts it down."""

    seconds: float


class Group:
    """One shard's end. Outside a step it sums nothing, so each shard loads and checks its slice at its own pace."""

    def __init__(self, rank: int, size: int, device: torch.device) -> None:
        self.rank = rank
        self.size = size
        self.wait: Wait | None = None  # for the other shards, if one is in progress
        self._device = device
        self._on_gpu = device.type == "cuda"
        self._stepping = False
        self._store: TCPStore | None = None
        self._backend: Any = None

    def host(self) -> int:
        """Opens the place where shards meet, and returns its port."""
        self._store = open_store(_LOOPBACK, 0, _LOOPBACK)
        return self._store.port

    def connect(self, port: int) -> None:
        with _losing_helpers():
            store = TCPStore(_LOOPBACK, port, timeout=FORMING_LIMIT)
            if self._on_gpu:
                self._backend = nccl_group(store, self.rank, _LOOPBACK, f"shards-{port}", self.size)
            else:
                self._backend = gloo_group(store, self.rank, _LOOPBACK, self.size)
        with self.stepping():  # NCCL connects on first use
            self.sum(torch.zeros(1, device=self._device))

    @contextmanager
    def stepping(self) -> Iterator[None]:
        """It ends when the device has finished, for until then a lost shard could still spoil the result."""
        self._stepping = True
        try:
            with self.waiting(_GPU_STEP_SECONDS) if self._on_gpu else nullcontext():
                yield
                if self._on_gpu:
                    torch.cuda.current_stream(self._device).synchronize()
        finally:
            self._stepping = False

    @contextmanager
    def waiting(self, seconds: float | None = None) -> Iterator[None]:
        self.wait = Wait(seconds or _SUM_SECONDS)
        try:
            yield
        finally:
            self.wait = None

    def sum(self, part: Tensor) -> Tensor:
        """Of every shard's part, which it may overwrite. All get the same bits."""
        if self._stepping:
            part = part.contiguous()
            self._exchange(lambda backend: backend.allreduce([part]))
        return part

    def share(self, tensor: Tensor) -> None:
        """Fills each helper's tensor from shard 0's."""
        self._exchange(lambda backend: backend.broadcast([tensor]))

    def abort(self) -> None:
        """From any thread, once the helpers are dead. That ends gloo's waits, but NCCL's kernels would spin on."""
        backend, self._backend, self._store = self._backend, None, None
        if backend is not None and self._on_gpu:
            with suppress(RuntimeError):
                backend.abort()

    def _exchange(self, start: Callable[[Any], dist.Work]) -> None:
        if (backend := self._backend) is None:
            raise ShardLost("The shards of the stage are not connected.")
        # On a card, `wait` only orders the streams.
        with _losing_helpers(), nullcontext() if self._on_gpu else self.waiting():
            start(backend).wait()


@contextmanager
def _losing_helpers() -> Iterator[None]:
    try:
        yield
    except RuntimeError as error:
        raise ShardLost(f"The shards of the stage lost touch ({summary(error)}).") from error
