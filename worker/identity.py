"""What a worker says of itself on joining."""

import fcntl
import hashlib
import os
import socket
import tempfile
import uuid
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

import torch

from ..comm.address import is_local
from ..comm.messages import WorkerInfo
from ..comm.rendezvous import nccl_version
from ..comm.ring import Endpoint
from . import machine
from .cores import own_cpus
from .options import WorkerError, WorkerOptions


def describe(name: str, options: WorkerOptions, url: str, device: torch.device, endpoint: Endpoint) -> WorkerInfo:
    route = machine.wait_for_route(url, options.net_interface)
    host, port = options.advertise or (route.address, None)
    address = _resolve(host)
    # NCCL and gloo need every port and no NAT, send plain text, and carry tensors as they are.
    needs_link = options.port or port or not is_local(address) or options.encrypt or options.activation_bits
    return WorkerInfo(
        id=name,
        incarnation=uuid.uuid4().hex,
        pid=os.getpid(),
        model=options.name,
        stages=options.stages,
        layers=options.layers,
        address=address,
        coordinator_address=route.coordinator_address,
        port=port or endpoint.port,
        store_port=endpoint.store_port,
        public_key=endpoint.public_key,
        device=str(device),
        tensor_parallel=options.tensor_parallel,
        cpus=own_cpus(),
        gpu_id=machine.gpu_id(device),
        nccl_version=nccl_version() if device.type == "cuda" else "",
        free_memory=machine.free_memory(device),
        channel="inline" if needs_link and options.channel == "auto" else options.channel,
    )


@contextmanager
def lock_id(name: str) -> Iterator[str | None]:
    """Takes this machine's lock on a worker's id, and gives the lock's random name, or None if it is not to be had.

    The name stays in the lock's file, so a process that gives the same one shows that the earlier holder has ended.
    """
    digest = hashlib.sha256(os.fsencode(name)).hexdigest()[:16]
    path = Path(tempfile.gettempdir(), f"towline-id-{os.getuid()}-{digest}.lock")
    with ExitStack() as held:
        lock_name = None
        with suppress(OSError):
            descriptor = os.open(path, os.O_RDWR | os.O_CREAT | os.O_NOFOLLOW, 0o600)
            held.callback(os.close, descriptor)
            fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
            if not os.fstat(descriptor).st_size:
                os.write(descriptor, uuid.uuid4().bytes)
            lock_name = os.pread(descriptor, 16, 0).hex()
        yield lock_name


def _resolve(host: str) -> str:
    try:
        found = socket.getaddrinfo(host, None, type=socket.SOCK_STREAM)
    except (OSError, UnicodeError) as error:
        raise WorkerError(f"Cannot resolve {host!r} for --advertise ({error}). Give an IP address.") from None
    return min((str(entry[4][0]) for entry in found), key=lambda address: ":" in address)
