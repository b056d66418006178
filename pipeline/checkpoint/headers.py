"""Fetches the headers of a safetensors checkpoint's shards side by side, since each takes several round trips."""

from concurrent.futures import CancelledError, ThreadPoolExecutor, wait
from contextlib import suppress
from threading import Event

import msgspec

from . import safetensors
from .checkpoint import Checkpoint
from .source import TICK_SECONDS, heartbeat

_NUM_THREADS = 8


def prefetch_headers(checkpoint: Checkpoint) -> None:
    """Puts them in the download cache, where `Checkpoint.header` finds them."""
    if checkpoint.source == "folder" or len(checkpoint.files) == 1:
        return
    alive, stopped = Event(), Event()

    def beat() -> None:
        """The caller's heartbeat is passed on by its own thread, since it need not be safe in others."""
        if stopped.is_set():
            raise CancelledError
        alive.set()

    def fetch(file: str) -> None:
        heartbeat.set(beat)
        if cache := checkpoint.weight_file(file).cache:
            with suppress(ValueError, msgspec.DecodeError):  # `Checkpoint.header` explains a damaged one
                safetensors.read_header(cache.read, cache.size)

    pool = ThreadPoolExecutor(_NUM_THREADS, "headers")
    try:
        pending = {pool.submit(fetch, file) for file in checkpoint.files}
        while pending:
            done, pending = wait(pending, TICK_SECONDS)
            for each in done:
                each.result()
            if alive.is_set():
                alive.clear()
                heartbeat.get()()
    finally:
        stopped.set()
        pool.shutdown(wait=False, cancel_futures=True)
