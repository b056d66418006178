"""How the two ends of an edge, or a stage's shards, meet at a store and make a NCCL or gloo group."""

import os
import socket
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist
from torch._C._distributed_c10d import PrefixStore, Store, TCPStore  # only here do type checkers find them

from .address import family_of, interface_of, is_local, listening_address, with_port
from .edge import Edge, RingError
from .messages import Assignment

FORMING_LIMIT = timedelta(seconds=60)  # runs only once both ends are there
TRANSFER_LIMIT = timedelta(seconds=120)  # a last resort: the control link reports a lost peer long before
_DIAL_SECONDS = 10.0

SENDER, RECEIVER = 0, 1  # ranks within a group

ADVICE = "A group needs all ports open between the workers"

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
}


def host_store(assignment: Assignment) -> TCPStore:
    return open_store(listening_address(assignment.prime_ip), assignment.nccl_port, _store_address(assignment))


def open_store(host: str, port: int, reached_at: str) -> TCPStore:
    """Serves until the last reference to it goes. Groups use clients of their own, so a stuck one cannot keep it."""
    server = socket.create_server((host, port), family=family_of(host))  # torch's own would be on every interface
    return TCPStore(
        reached_at,
        server.getsockname()[1],
        is_master=True,
        timeout=FORMING_LIMIT,
        wait_for_workers=False,
        master_listen_fd=server.detach(),
    )


def form_group(edge: Edge) -> Group:
    assignment = edge.assignment
    rank = SENDER if assignment.rank == edge.source_rank else RECEIVER
    address = assignment.members[assignment.rank].address
    if not is_local(address):
        raise RingError(f"{address} is not an address of this machine, and {edge.channel} cannot cross NAT")
    store = PrefixStore(edge.key, _dial_store(_store_address(assignment), assignment.nccl_port))
    if edge.channel == "nccl":
        return nccl_group(store, rank, address, edge.key)
    return gloo_group(store, rank, address)


def _dial_store(host: str, port: int) -> TCPStore:
    """The store is open by now. torch would try a closed port until its timeout, and not say what it met."""
    try:
        socket.create_connection((host, port), _DIAL_SECONDS).close()
    except OSError as error:
        where = with_port(host, port)
        raise RingError(f"rank 0's store at {where} cannot be reached: {error.strerror or error}. {ADVICE}") from None
    return TCPStore(host, port, timeout=FORMING_LIMIT)


def _store_address(assignment: Assignment) -> str:
    if assignment.rank == 0 and not is_local(assignment.prime_ip):
        return "::1" if ":" in assignment.prime_ip else "127.0.0.1"
    return assignment.prime_ip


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
