"""NCCL and gloo process groups: forming one, and sending activations through an edge's group.

Each edge has its own group of two ranks. A stage's tensor-parallel ranks form theirs with the same functions.
"""

import os
import threading
from collections.abc import Callable
from contextlib import suppress
from datetime import timedelta
from queue import SimpleQueue
from typing import Any

import torch
import torch.distributed as dist
from msgspec import msgpack
from torch._C._distributed_c10d import Store, TCPStore  # only here do type checkers find them

from .address import interface_of, is_local
from .edge import Edge, RingError
from .messages import LOOPBACK
from .packet import TensorMeta, as_bytes
from .rendezvous import SealedStore, StoreAccess, open_store

FORMING_LIMIT = timedelta(seconds=60)  # starts only once both ends are ready
TRANSFER_LIMIT = timedelta(seconds=120)  # a last resort: the control link reports a lost peer long before

_SENDER, _RECEIVER = 0, 1  # ranks within an edge's group
_DATA_TAG, _ACK_TAG, _UNUSED_TAG = range(3)

# Closing a gloo group wakes only threads that wait for a transfer that has not begun. So for a tensor that is large
# enough to be cut off half way, each end first waits for one byte that can only come after it: a trailer, or an ack.
_GUARD_FROM_BYTES = 1 << 16

# torch's stubs leave out `send` and `recv` on its backends, and misname gloo's options.
Group = Any

# torch reads these as it makes a group. The user's own values win.
_NCCL_SETTINGS = {
    "TORCH_NCCL_ASYNC_ERROR_HANDLING": "0",  # these two would kill the process when a peer is lost
    "TORCH_NCCL_ENABLE_MONITORING": "0",
    "TORCH_NCCL_RETHROW_CUDA_ERRORS": "0",  # and so would the watchdog thread after a CUDA error
    "TORCH_NCCL_WAIT_TIMEOUT_DUMP_MILSEC": "0",  # or the watchdog sleeps for a minute, to let a dump be written
    "TORCH_NCCL_DUMP_ON_TIMEOUT": "0",  # would poll a store that goes away with rank 0
    "TORCH_NCCL_USE_COMM_NONBLOCKING": "1",  # lets another thread abort
    "TORCH_NCCL_NONBLOCKING_TIMEOUT": "120",  # but not while a group connects, which would be given half an hour
    "NCCL_GRAPH_REGISTER": "0",  # or a shard that captures a graph would wait for the others, which may have failed
    "NCCL_RAS_ENABLE": "0",  # NCCL's diagnostics would keep ports open for the life of the process
}


def gloo_group(store: Store, rank: int, address: str, size: int = 2) -> Group:
    gloo: Any = dist.ProcessGroupGloo
    options = gloo._Options()
    options._devices = [gloo.create_device(hostname=address)]  # the default can be loopback on a real host
    options._threads = 1  # they run only collectives
    options._timeout = FORMING_LIMIT
    return gloo(store, rank, size, options)


def nccl_version() -> str:
    return ".".join(map(str, torch.cuda.nccl.version()[:3])) if dist.is_nccl_available() else "none"


def configure_nccl(address: str) -> None:
    """Call it before the first NCCL group of a process."""
    for variable, value in _NCCL_SETTINGS.items():
        os.environ.setdefault(variable, value)
    if interface := interface_of(address):
        # Without "=" it is a prefix. NCCL reads it once in a process's life.
        os.environ.setdefault("NCCL_SOCKET_IFNAME", f"={interface}")


def nccl_group(store: Store, rank: int, address: str, name: str, size: int = 2) -> Group:
    if not dist.is_nccl_available():
        raise RingError("this build of torch has no NCCL")
    configure_nccl(address)
    nccl: Any = dist.ProcessGroupNCCL
    options = nccl.Options()
    options.is_high_priority_stream = True  # a transfer need not wait for a gap between the stage's kernels
    options.group_name = name
    options.global_ranks_in_group = list(range(size))
    options._timeout = TRANSFER_LIMIT
    return nccl(store, rank, size, options)


def _form_group(edge: Edge, store: Store) -> Group:
    rank = _SENDER if edge.is_outgoing else _RECEIVER
    if edge.channel == "nccl":
        return nccl_group(store, rank, edge.own.nccl_address or edge.own.address, edge.key)
    return gloo_group(store, rank, _own_address(edge))


def _own_address(edge: Edge) -> str:
    """Where the store and gloo listen."""
    address = LOOPBACK if edge.source.host == edge.target.host else edge.own.address
    if not is_local(address):
        raise RingError(f"{address} is not an address of this machine, and {edge.channel} cannot cross NAT")
    return address


class TensorChannel:
    """One end of an edge's group. One thread forms it and waits, and may get stuck. Another calls `abort`."""

    def __init__(self, edge: Edge, device: torch.device) -> None:
        self._edge = edge
        self._on_gpu = edge.channel == "nccl"
        self._device = device if self._on_gpu else torch.device("cpu")
        self._peer = _RECEIVER if edge.is_outgoing else _SENDER
        self._lock = threading.Lock()
        self._group: Group | None = None
        self._server: TCPStore | None = None  # the sender's, while the group forms
        self._store: SealedStore | None = None
        self._aborted = False
        self.inside_nccl_abort = False  # which can hang forever

    def _form(self, access: StoreAccess) -> None:
        if self._on_gpu:
            # Waiting for NCCL stalls the thread's current stream, which must not be the one that computes.
            torch.cuda.set_device(self._device)
            torch.cuda.set_stream(torch.cuda.Stream(self._device))
        self._store = store = SealedStore(access, FORMING_LIMIT)
        group = _form_group(self._edge, store)
        with self._lock:
            self._group = group
        # NCCL connects on first use. Let that be now, not in the middle of a step.
        proof = access.proof(self._device)
        data = proof if self._edge.is_outgoing else torch.zeros_like(proof)
        self._post(data).wait(TRANSFER_LIMIT)
        access.check_proof(data)
        store.confirm(_SENDER if self._edge.is_outgoing else _RECEIVER, 2)

    def abort(self) -> None:
        """Releases the group and cancels its transfers, which wakes any thread that waits for them."""
        with self._lock:
            self._aborted = True
            group, self._group, self._server = self._group, None, None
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

    def _open_group(self) -> Group:
        if self._aborted or (group := self._group) is None:
            raise RingError("the tensor channel is closed")
        return group

    def _post(self, data: torch.Tensor) -> dist.Work:
        """Starts this end's half of a transfer."""
        group = self._open_group()
        work: dist.Work = (group.send if self._peer == _RECEIVER else group.recv)([data], self._peer, _DATA_TAG)
        return work

    def _needs_guard(self, size: int) -> bool:
        return size >= _GUARD_FROM_BYTES and not self._on_gpu

    def _byte(self) -> torch.Tensor:
        return torch.zeros(1, dtype=torch.uint8, device=self._device)


class TensorSender(TensorChannel):
    def __init__(self, edge: Edge, device: torch.device) -> None:
        super().__init__(edge, device)
        self._unfinished: SimpleQueue[list[dist.Work] | None] = SimpleQueue()

    def form(self, store_port: int, tell_receiver: Callable[[bytes], None]) -> None:
        """`tell_receiver` must be safe from strangers."""
        try:
            with self._lock:
                if self._aborted:
                    raise RingError("the tensor channel is closed")
                self._server, access = open_store(_own_address(self._edge), store_port, FORMING_LIMIT)
            tell_receiver(msgpack.encode(access))
            self._form(access)
        finally:
            self._server = None

    def send(self, tensor: torch.Tensor) -> None:
        """Starts a transfer and returns. `tensor` must be computed already, or by this thread's stream."""
        data = as_bytes(tensor.detach().contiguous().to(self._device))
        if self._needs_guard(len(data)):
            ack = self._open_group().recv([self._byte()], _RECEIVER, _ACK_TAG)
            self._unfinished.put([ack, self._post(data), self._post(self._byte())])
        elif len(data):
            self._unfinished.put([self._post(data)])

    def wait_for_sends(self) -> None:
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
    def form(self, from_sender: bytes) -> None:
        self._form(msgpack.decode(from_sender, type=StoreAccess))

    def receive(self, meta: TensorMeta) -> torch.Tensor:
        """Call it only once a header has announced the tensor: a posted NCCL receive occupies the GPU."""
        tensor = meta.allocate(self._device)
        if not meta.nbytes:
            return tensor
        work = self._post(as_bytes(tensor))
        if self._on_gpu:
            work.wait()  # holds up only this thread's stream; given a timeout it would poll, a millisecond apart
            torch.cuda.current_stream(self._device).synchronize()
            # Or its memory could be given to the next receive while the stage's kernels still read it.
            tensor.record_stream(torch.cuda.default_stream(self._device))
        elif self._needs_guard(meta.nbytes):
            self._post(self._byte()).wait(TRANSFER_LIMIT)
            work.wait(TRANSFER_LIMIT)
            self._open_group().send([self._byte()], _SENDER, _ACK_TAG).wait(TRANSFER_LIMIT)
        else:
            work.wait(TRANSFER_LIMIT)
        return tensor
