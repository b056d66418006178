"""Who and where a worker is: its id, the locks that keep that unique on a host, and what it says on joining."""

import fcntl
import hashlib
import itertools
import os
import socket
import tempfile
import time
import uuid
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

from filelock import FileLock, Timeout
from loguru import logger

from ..comm.address import is_local, private_subnet, public_interfaces
from ..comm.http import Target
from ..comm.messages import WorkerInfo
from ..comm.ring import Endpoint
from ..comm.route import AddressError, NoRouteYet, Route, find_route
from ..pipeline.backends.base import Platform
from .cores import own_cpus
from .options import WorkerError, WorkerOptions


def describe(
    name: str, options: WorkerOptions, coordinator: Target, platform: Platform, endpoint: Endpoint
) -> WorkerInfo:
    route = _wait_for_route(coordinator.url, options.net_interface)
    own, shared = route.address, coordinator.network_address
    if platform.gpu_id and shared and not options.net_interface and private_subnet(shared):
        own = shared  # from loopback, NCCL could reach no other machine
    host, port = options.advertise or (own, None)
    address = _resolve(host)
    # NCCL and gloo need every port and no NAT, send plain text, and carry tensors as they are.
    needs_inline = options.port or port or not is_local(address) or options.encrypt or options.activation_bits
    if platform.gpu_id and options.channel == "auto" and not needs_inline:
        needs_inline = _nccl_is_set_to_go_public()
    cpus = own_cpus()
    return WorkerInfo(
        id=name,
        has_default_id=not options.id,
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
        device=str(platform.device),
        tensor_parallel=options.tensor_parallel,
        cpus=cpus,
        host=f"{cpus.kernel}/{_network_namespace()}",
        private_subnet=private_subnet(address),
        gpu_id=platform.gpu_id,
        nccl_version=platform.nccl_version,
        free_memory=platform.free_memory(),
        channel="inline" if needs_inline and options.channel == "auto" else options.channel,
    )


@contextmanager
def claim_local_rank() -> Iterator[int]:
    """This host's lowest free number: the same after a restart, and different for identical commands."""
    for local_rank in itertools.count():
        lock = FileLock(Path(tempfile.gettempdir(), f"towline-{local_rank}.lock"))
        try:
            lock.acquire(blocking=False)
        except Timeout:
            continue
        except PermissionError:
            if not Path(lock.lock_file).exists():
                raise
            continue  # another user's
        try:
            yield local_rank
        finally:
            lock.release()
        return


@contextmanager
def lock_id(name: str) -> Iterator[str | None]:
    """Takes this machine's lock on a worker's id, and gives the lock's random name, or None if it cannot be taken.

    The name stays in the lock's file, so a process that gives the same one shows that the earlier holder has ended.
    """
    with ExitStack() as held:
        lock_name = None
        with suppress(OSError):
            descriptor = os.open(file_of(name, "lock"), os.O_RDWR | os.O_CREAT | os.O_NOFOLLOW, 0o600)
            held.callback(os.close, descriptor)
            fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
            if not os.fstat(descriptor).st_size:
                os.write(descriptor, uuid.uuid4().bytes)
            lock_name = os.pread(descriptor, 16, 0).hex()
        yield lock_name


def file_of(name: str, suffix: str) -> Path:
    """Where this machine keeps something for each process in turn that has this id."""
    digest = hashlib.sha256(os.fsencode(name)).hexdigest()[:16]
    return Path(tempfile.gettempdir(), f"towline-id-{os.getuid()}-{digest}.{suffix}")


def _network_namespace() -> int:
    try:
        return Path("/proc/thread-self/ns/net").stat().st_ino
    except OSError:  # only Linux has them
        return 0


def _nccl_is_set_to_go_public() -> bool:
    """The user's NCCL_SOCKET_IFNAME wins over the interface that the worker would choose."""
    wanted = os.environ.get("NCCL_SOCKET_IFNAME")
    if public := public_interfaces(wanted) if wanted else []:
        logger.warning(
            "NCCL_SOCKET_IFNAME selects {}, whose address is public, so activations go on the encrypted link. "
            "Unset it, or allow plain text there with --channel distributed.",
            public[0],
        )
    return bool(public)


def _wait_for_route(url: str, interface: str | None) -> Route:
    """At boot or in a container, a worker can start before the coordinator's name resolves."""
    warned = False
    while True:
        try:
            return find_route(url, interface)
        except NoRouteYet as error:
            if not warned:
                logger.warning("{} Waiting for it.", error)
            warned = True
            time.sleep(1)
        except AddressError as error:
            raise WorkerError(str(error)) from error


def _resolve(host: str) -> str:
    try:
        found = socket.getaddrinfo(host, None, type=socket.SOCK_STREAM)
    except (OSError, UnicodeError) as error:
        raise WorkerError(f"Cannot resolve {host!r} for --advertise ({error}). Give an IP address.") from None
    return min((str(entry[4][0]) for entry in found), key=lambda address: ":" in address)
