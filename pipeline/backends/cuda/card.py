"""The things that only a real card can do: record a graph, say how much memory is left, and give memory back."""

import gc
import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Protocol

import torch
from torch import Tensor

Work = Callable[[], Tensor]


@dataclass(frozen=True)
class Memory:
    peak: int  # bytes that some work took at most
    free: int  # after it


class Card(Protocol):
    @property
    def device(self) -> torch.device: ...

    def capture(self, work: Work) -> Work:
        """Something that does the same on the same memory. Its result is good only until the next replay of any."""

    def measure(self, work: Callable[[], object]) -> Memory: ...

    def release(self) -> None:
        """Hands unused memory back to the driver. No graph may be left."""


def card_of(device: torch.device, sharers: int) -> Card | None:
    return CudaCard(device, sharers) if device.type == "cuda" else None


class CudaCard:
    def __init__(self, device: torch.device, sharers: int = 1) -> None:
        gc.collect()  # garbage must neither count as memory in use, nor be freed during a capture
        self._sharers = sharers
        self.device = device
        self._stream = torch.cuda.Stream(device)
        self._pool = torch.cuda.graph_pool_handle()

    def capture(self, work: Work) -> Work:
        graph = torch.cuda.CUDAGraph()
        torch.cuda.synchronize(self.device)
        try:
            # When a capture fails, `torch.cuda.graph` leaves its stream current. The outer context undoes that.
            with torch.cuda.device(self.device), torch.cuda.stream(self._stream):
                work()  # Triton compiles, and cuBLAS sets up its workspace for this stream
                # A failed capture can leave the allocator in disorder, so find the usual cause without one.
                with _refusing_syncs():
                    work()
                with torch.cuda.graph(graph, self._pool, self._stream, capture_error_mode="thread_local"):
                    result = work()
        finally:
            torch.cuda.synchronize(self.device)

        def replay() -> Tensor:
            graph.replay()
            return result

        return replay

    def measure(self, work: Callable[[], object]) -> Memory:
        torch.cuda.empty_cache()
        torch.cuda.reset_peak_memory_stats(self.device)
        before = torch.cuda.memory_reserved(self.device)
        work()
        torch.cuda.synchronize(self.device)
        peak = torch.cuda.max_memory_reserved(self.device) - before
        torch.cuda.empty_cache()
        free, total = torch.cuda.mem_get_info(self.device)
        # Stages on one card load at the same time, so what is free now may be another's.
        return Memory(peak, min(free, total // self._sharers - torch.cuda.memory_reserved(self.device)))

    def release(self) -> None:
        gc.collect()
        torch.cuda.empty_cache()
        self._pool = torch.cuda.graph_pool_handle()  # a pool ends with its last graph


@contextmanager
def _refusing_syncs() -> Iterator[None]:
    """Makes an error of any operator that waits for the device, on every thread."""
    before = torch.cuda.get_sync_debug_mode()
    with warnings.catch_warnings(action="ignore"):  # that the mode is a prototype
        torch.cuda.set_sync_debug_mode("error")
    try:
        yield
    finally:
        torch.cuda.set_sync_debug_mode(before)
