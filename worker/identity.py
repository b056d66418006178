"""What a worker says of itself on joining."""

import os
import socket
import uuid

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


def _resolve(host: str) -> str:
    try:
        found = socket.getaddrinfo(host, None, type=socket.SOCK_STREAM)
    except (OSError, UnicodeError) as error:
        raise WorkerError(f"Cannot resolve {host!r} for --advertise ({error}). Give an IP address.") from None
    return min((str(entry[4][0]) for entry in found), key=lambda address: ":" in address)
