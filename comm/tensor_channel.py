"""Tensors through an edge's two-rank group, on NCCL or gloo."""

import threading
from contextlib import suppress
from datetime import timedelta
from queue import SimpleQueue

import torch
import torch.distributed as dist

from .edge import Edge, RingError
from .packet import Layout, as_bytes
from .rendezvous import RECEIVER, SENDER, TRANSFER_LIMIT, Group, form_group

_DATA_TAG, _RECEIPT_TAG, _UNUSED_TAG = range(3)

# Closing a gloo group wakes only those who wait for a transfer that has not begun. So when a tensor is big enough to be
# caught half way, each end first waits for a byte that can only come after it: a trailer, or a receipt.
_GUARD_FROM_BYTES = 1 << 16


class TensorChannel:
    """One end. `form` and all that waits belong to one thread, which may get stuck; `abort` is for another."""

    def __init__(self, edge: Edge, device: torch.device) -> None:
        self._edge = edge
        self._on_gpu = edge.channel == "nccl"
        self._device = device if self._on_gpu else torch.device("cpu")
        self._peer = RECEIVER if edge.assignment.rank == edge.source_rank else SENDER
        self._lock = threading.Lock()
        self._group: Group | None = None
        self._aborted = False
        self.inside_nccl_abort = False  # which can hang for good

    def form(self) -> None:
        if self._on_gpu:
            # Waiting for NCCL stalls the thread's current stream, which must not be the one that computes.
            torch.cuda.set_device(self._device)
            torch.cuda.set_stream(torch.cuda.Stream(self._device))
        group = form_group(self._edge)
        with self._lock:
            self._group = group
        # NCCL connects on first use. Let that be now, not in the middle of a step.
        self._post(self._byte()).wait(TRANSFER_LIMIT)

    def abort(self) -> None:
        """Lets go of the group and ends its transfers, so that whoever waits for them wakes."""
        with self._lock:
            self._aborted = True
            group, self._group = self._group, None
        if group is None:
            return
        with suppress(RuntimeError):
            if self._on_gpu:
                self.inside_nccl_abort = True
                try:
                    group.abort()
                finally:
                    self.inside_nccl_abort = False
            else:
                # gloo's own `abort` does nothing, but any timeout closes the whole group.
                group.recv([self._byte()], self._peer, _UNUSED_TAG).wait(timedelta(milliseconds=1))

    def _live_group(self) -> Group:
        if self._aborted or (group := self._group) is None:
            raise RingError("the tensor channel is closed")
        return group

    def _post(self, data: torch.Tensor) -> dist.Work:
        """Starts this end's half of a transfer."""
        group = self._live_group()
        work: dist.Work = (group.send if self._peer == RECEIVER else group.recv)([data], self._peer, _DATA_TAG)
        return work

    def _needs_guard(self, size: int) -> bool:
        return size >= _GUARD_FROM_BYTES and not self._on_gpu

    def _byte(self) -> torch.Tensor:
        return torch.zeros(1, dtype=torch.uint8, device=self._device)


class TensorSender(TensorChannel):
    def __init__(self, edge: Edge, device: torch.device) -> None:
        super().__init__(edge, device)
        self._unfinished: SimpleQueue[list[dist.Work] | None] = SimpleQueue()

    def send(self, tensor: torch.Tensor) -> None:
        """Starts a transfer and returns. Call it on the thread, and so the stream, that computed `tensor`."""
        data = as_bytes(tensor.detach().contiguous().to(self._device))
        if self._needs_guard(len(data)):
            receipt = self._live_group().recv([self._byte()], RECEIVER, _RECEIPT_TAG)
            self._unfinished.put([receipt, self._post(data), self._post(self._byte())])
        elif len(data):
            self._unfinished.put([self._post(data)])

    def see_through(self) -> None:
        """Waits for each transfer in turn, until aborted: gloo loses a message whose handle is dropped."""
        try:
            while (works := self._unfinished.get()) is not None:
                while works:
                    works[0].wait(TRANSFER_LIMIT)
                    del works[0]
        finally:
            self._unfinished = SimpleQueue()  # handles keep the group's sockets open

    def abort(self) -> None:
        self._unfinished.put(None)
        super().abort()


class TensorReceiver(TensorChannel):
    def receive(self, layout: Layout) -> torch.Tensor:
        """Call it only once a header has announced the tensor: a posted NCCL receive occupies the GPU."""
        tensor = layout.allocate(self._device)
        if not layout.size:
            return tensor
        work = self._post(as_bytes(tensor))
        if self._on_gpu:
            work.wait()  # holds up only this thread's stream; given a timeout it would poll, a millisecond apart
            torch.cuda.current_stream(self._device).synchronize()
            # Or its memory could be given to the next receive while the stage's kernels still read it.
            tensor.record_stream(torch.cuda.default_stream(self._device))
        elif self._needs_guard(layout.size):
            self._post(self._byte()).wait(TRANSFER_LIMIT)
            work.wait(TRANSFER_LIMIT)
            self._live_group().send([self._byte()], SENDER, _RECEIPT_TAG).wait(TRANSFER_LIMIT)
        else:
            work.wait(TRANSFER_LIMIT)
        return tensor
