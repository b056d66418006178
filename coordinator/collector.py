"""Gives back the memory that is no longer in use, in short pauses."""

import asyncio
import ctypes
import gc
import platform
import sys
from typing import NoReturn

_EVERY_SECONDS = 0.1
_ROUNDS = 20  # between looks at the heap's size, each of which walks through its pools
_GROWTH = 1.5
_M_MMAP_THRESHOLD = -3  # from malloc.h


def return_large_buffers() -> None:
    """After it has freed one, glibc would keep buffers of up to 32 MB for reuse, apart for each thread."""
    if platform.libc_ver()[0] == "glibc":
        ctypes.CDLL(None).mallopt(_M_MMAP_THRESHOLD, 1 << 20)


async def collect_often(every: float = _EVERY_SECONDS) -> NoReturn:
    """Python collects when objects have grown in number, which they do not while long polls replace each other.

    Left to itself it would walk through all the open polls at once, for up to half a second with 500 workers.
    """
    gc.freeze()  # a full collection would walk through every imported module, for a tenth of a second
    gc.set_threshold(20_000, 20)  # so that a burst of work is seldom interrupted
    least = sys.getallocatedblocks()
    while True:
        for _ in range(_ROUNDS):
            await asyncio.sleep(every)
            gc.collect(1)
        # Those collections reset the count by which Python would start a full one.
        size = sys.getallocatedblocks()
        least = min(least, size)
        if size > _GROWTH * least:
            gc.collect()
            least = sys.getallocatedblocks()
