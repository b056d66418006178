"""What a worker finds out about the machine that it runs on."""

import itertools
import tempfile
import time
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import torch
from filelock import FileLock, Timeout
from loguru import logger

from ..comm.address import AddressError, NoRouteYet, Route, find_route
from ..pipeline.model.cache import free_host_memory
from .devices import refuse_unseen_gpu
from .options import WorkerError


@contextmanager
def claim_slot() -> Iterator[int]:
    """This host's lowest free number: the same after a restart, and different for identical commands."""
    for slot in itertools.count():
        lock = FileLock(Path(tempfile.gettempdir(), f"towline-{slot}.lock"))
        try:
            lock.acquire(blocking=False)
        except Timeout:
            continue
        except PermissionError:
            if not Path(lock.lock_file).exists():
                raise
            continue  # another user's
        try:
            yield slot
        finally:
            lock.release()
        return


def wait_for_route(url: str, interface: str | None) -> Route:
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


def choose_device(name: str, slot: int, count: int = 1) -> torch.device:
    """The first of `count` devices. Workers that name no card take the host's cards in turn, `count` at a time."""
    cards = [f"cuda:{index}" for index in range(torch.cuda.device_count() if torch.cuda.is_available() else 0)]
    if not cards and (name == "auto" or name.startswith("cuda")):
        refuse_unseen_gpu()
    if name == "cpu" or (name == "auto" and not cards):
        return torch.device("cpu")
    if name in ("auto", "cuda") and cards:
        name = cards[slot % max(1, len(cards) // count) * count]
    if name not in cards:
        raise WorkerError(f"There is no device {name!r} here. --device can be: {', '.join(['auto', 'cpu', *cards])}.")
    if (found := len(cards) - cards.index(name)) < count:
        raise WorkerError(
            f"--tensor-parallel {count} needs {count} cards from {name} upwards, and torch sees {found}. "
            "Lower it, or check --device and CUDA_VISIBLE_DEVICES."
        )
    return torch.device(name)


def free_memory(device: torch.device) -> int:
    return torch.cuda.mem_get_info(device)[0] if device.type == "cuda" else free_host_memory()


def gpu_id(device: torch.device) -> str | None:
    return str(torch.cuda.get_device_properties(device).uuid) if device.type == "cuda" else None
