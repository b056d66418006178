"""The shards of one stage as a `torch.distributed` group of their own: gloo on CPUs, NCCL on GPUs."""

from collections import deque
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext, suppress
from dataclasses import dataclass
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor
from torch._C._distributed_c10d import TCPStore  # only here do type checkers find it

from ...comm.edge import RingError
from ...comm.messages import LOOPBACK
from ...comm.process_group import FORMING_LIMIT
from ...comm.rendezvous import SealedStore, StoreAccess, open_store
from ..backends.base import Mark, Platform
from ..backends.ops import traceable
from ..errors import ShardLost, summary

# Both are under the worker's own limits for a step, at which it would restart.
_ALL_REDUCE_SECONDS = 20.0
_GPU_STEP_SECONDS = 100.0  # a GPU's all-reduces cannot be waited for one by one, and a kernel may have to compile

# NCCL then uses the caller's stream and not one of its own, so a graph is one chain of kernels, with no events between.
_ON_CURRENT_STREAM: Any = dist.AllreduceOptions()
_ON_CURRENT_STREAM.asyncOp = False


@dataclass
class Countdown:
    """The executor's monitor thread counts it down."""

    seconds: float


class ShardGroup:
    """One shard's end. Outside a step an all-reduce does nothing, so each shard loads and checks its slice alone.

    It also captures its graphs alone: an all-reduce that goes into a graph meets the other shards only in a replay.
    """

    def __init__(self, rank: int, platform: Platform) -> None:
        self.rank = rank
        self.size = platform.num_shards
        self.platform = platform
        self._countdown: Countdown | None = None  # while this shard waits for the others
        self._queued: deque[tuple[Mark, Countdown]] = deque()  # the steps that a GPU has not been seen to finish
        self._stepping = False
        self._server: TCPStore | None = None  # shard 0's, while the group forms
        self._store: SealedStore | None = None
        self._group: Any = None

    def host(self) -> StoreAccess:
        """Opens the store through which the shards meet."""
        with _as_shard_lost():
            self._server, access = open_store(LOOPBACK, 0, FORMING_LIMIT)
        return access

    def connect(self, access: StoreAccess) -> None:
        with _as_shard_lost():
            self._store = store = SealedStore(access, FORMING_LIMIT)
            self._group = self.platform.process_group(store, self.rank, self.size, LOOPBACK, f"shards-{access.port}")
            proof = access.proof(self.platform.device)
            data = torch.zeros_like(proof) if self.rank else proof
            # NCCL connects on first use. These are a step's two collectives, so they prove its connections.
            with self.stepping():
                self.broadcast(data)
                self.all_reduce(torch.zeros(1, device=self.platform.device))
            access.check_proof(data)
            store.confirm(self.rank, self.size)
        self._server = None

    @property
    def countdown(self) -> Countdown | None:
        """Of this shard's present wait for the others, or else of its GPU's. Only one thread may ask."""
        while self._queued and self._queued[0][0].is_done:
            self._queued.popleft()
        return self._countdown or (self._queued[0][1] if self._queued else None)

    @contextmanager
    def stepping(self) -> Iterator[None]:
        """On a GPU it ends once the step is queued. Until the GPU has finished, a lost shard can still spoil it."""
        self._stepping = True
        try:
            with self.waiting() if self.platform.is_async else nullcontext():
                yield
        finally:
            self._stepping = False
        if self.platform.is_async:
            self._queued.append((self.platform.mark(), Countdown(_GPU_STEP_SECONDS)))

    @contextmanager
    def waiting(self, seconds: float | None = None) -> Iterator[None]:
        self._countdown = Countdown(seconds or (_GPU_STEP_SECONDS if self.platform.is_async else _ALL_REDUCE_SECONDS))
        try:
            yield
        finally:
            self._countdown = None

    @traceable
    def all_reduce(self, part: Tensor) -> Tensor:
        """The sum of every shard's part, which it may overwrite. All get the same bits."""
        if self._stepping:
            part = part.contiguous()
            self._exchange(lambda group: group.allreduce([part], _ON_CURRENT_STREAM))
        elif (group := self._group) is not None and self.platform.is_capturing:
            part = part.contiguous()
            _wait(group.allreduce([part], _ON_CURRENT_STREAM))  # an error here costs only the graph
        return part

    def broadcast(self, tensor: Tensor) -> None:
        """Fills each other shard's tensor from shard 0's."""
        self._exchange(lambda group: group.broadcast([tensor]))

    def abort(self) -> None:
        """From any thread, once the other shards are dead. That ends gloo's waits, but NCCL's kernels would spin on.

        NCCL stops its kernels at once, and returns only when every graph with an all-reduce in it has been destroyed.
        """
        group, self._group, self._server = self._group, None, None
        if group is not None and self.platform.is_async:
            with suppress(RuntimeError):
                group.abort()

    def _exchange(self, start: Callable[[Any], dist.Work | None]) -> None:
        if (group := self._group) is None:
            raise ShardLost("The shards of the stage are not connected.")
        with _as_shard_lost(), nullcontext() if self.platform.is_async else self.waiting():
            _wait(start(group))


def _wait(work: dist.Work | None) -> None:
    """On a GPU it only orders the streams, and there is no work to wait for on the current one."""
    if work is not None:
        work.wait()


@contextmanager
def _as_shard_lost() -> Iterator[None]:
    try:
        yield
    except (RuntimeError, RingError) as error:
        raise ShardLost(f"The shards of the stage lost touch ({summary(error)}).") from error
