"""An NVIDIA GPU as a platform: its memory, offloading, event timers and the recording of CUDA graphs."""

import gc
import warnings
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from functools import cached_property
from typing import Any

import torch
from rich.filesize import decimal
from torch import Tensor, UntypedStorage, nn

from ....comm.process_group import configure_nccl, nccl_group, nccl_version
from ...checkpoint.checkpoint import Checkpoint
from ...errors import summary
from ...model.linear import MatrixAsTensor
from ...quantization.tensor import QuantizedTensor
from ...slow_paths import NoFastPath
from ..base import HostCopy, Mark, Offloader, Platform, StepTimer
from .hardware import AMPERE, SCRATCH_BYTES, capability, gpu_of
from .timing import time_with_events

_FLOATS = (torch.float32, torch.bfloat16, torch.float16)
# The allocator fragments under steps of many sizes, so they get more than one measured step took, or is estimated to.
# The graphs' pool holds one more step's tensors for good.
_MEASURED_STEP_FACTOR = 1.5 + 1
_ESTIMATED_STEP_FACTOR = 2 + 1
_RESERVE = 1 << 30  # for graphs, NCCL and activations in flight
_SHARDS_RESERVE = 2 << 30  # for the shards' own NCCL group, which takes its buffers only after the cache is sized
_CACHE_SHARE = 0.95  # of the rest
_PINNED_PIECE = 16 << 20  # torch rounds pinned memory up to a power of two, which could double a whole tensor

Work = Callable[[], Tensor]


class CudaPlatform(Platform):
    batch_size = 256
    chunk_size = 2048
    draft_chunk_size = 512
    prefill_cost = 0.25
    min_step_timeout = 120.0  # a kernel may have to compile
    caps_default_cache = False
    collectives = "NCCL"
    uses_host_memory = False
    is_async = True
    can_fork = False

    @property
    def hardware(self) -> str:
        return torch.cuda.get_device_name(self.device)

    @property
    def processor_cache_bytes(self) -> int:
        return gpu_of(self.device).l2_bytes

    @property
    def gpu_id(self) -> str:
        return str(torch.cuda.get_device_properties(self.device).uuid)

    @property
    def nccl_version(self) -> str:
        return nccl_version()

    @property
    def is_capturing(self) -> bool:
        return torch.cuda.is_current_stream_capturing()

    def describe(self) -> str:
        return f"{self.device} ({self.hardware}) computes, and has {decimal(self.free_memory())} free."

    def default_dtype(self, checkpoint: Checkpoint) -> torch.dtype:
        """Never float16 in place of bfloat16: some models overflow it, and no probe at load can tell which."""
        stated = self.stated_dtype(checkpoint)
        return torch.float32 if stated == torch.bfloat16 and capability(self.device) < AMPERE else stated

    def stated_dtype(self, checkpoint: Checkpoint) -> torch.dtype:
        """What the config says, or else the dtype of the largest matrix in the first file."""
        for stated in (checkpoint.config.dtype, checkpoint.config.get_text_config().dtype):
            if isinstance(stated, torch.dtype) and stated in _FLOATS:
                return stated
        # Matrices only: the masks in old checkpoints are large too.
        matrices = [stored for stored in checkpoint.header(checkpoint.files[0]).values() if len(stored.shape) == 2]
        largest = max(matrices, key=lambda stored: torch.Size(stored.shape).numel(), default=None)
        return largest.dtype if largest and largest.dtype in _FLOATS else torch.float32

    def shard_device(self, rank: int) -> torch.device:
        return torch.device("cuda", self.device.index + rank)

    def process_group(self, store: Any, rank: int, size: int, address: str, name: str) -> Any:
        return nccl_group(store, rank, address, name, size)

    def prepare_collectives(self, address: str) -> None:
        configure_nccl(address)

    def activate(self) -> None:
        torch.cuda.set_device(self.device)

    def synchronize(self) -> None:
        torch.cuda.current_stream(self.device).synchronize()

    def mark(self) -> Mark:
        return _EventMark(self.device)

    def to_host(self, tensor: Tensor) -> HostCopy:
        copy = torch.empty(tensor.shape, dtype=tensor.dtype, pin_memory=True)
        return HostCopy(copy.copy_(tensor, non_blocking=True), self.mark())

    def use_side_stream(self) -> None:
        self.activate()
        torch.cuda.set_stream(torch.cuda.Stream(self.device))

    def device_seconds(self, works: Sequence[Callable[[], object]]) -> list[float]:
        return time_with_events(works, self.device)

    def step_timer(self, record: Callable[[int, float], None]) -> StepTimer:
        return _EventTimer(record, self.device)

    def empty(self, shape: tuple[int, ...], dtype: torch.dtype) -> Tensor:
        return torch.empty(shape, dtype=dtype, device=self.device)

    def free_memory(self) -> int:
        return torch.cuda.mem_get_info(self.device)[0]

    def memory_use(self) -> tuple[int, int]:
        # From PyTorch's own records: a call to the driver could spoil another thread's capture of a graph.
        return torch.cuda.memory_reserved(self.device), torch.cuda.get_device_properties(self.device).total_memory

    def step_memory(self, estimate: int) -> int:
        return _ESTIMATED_STEP_FACTOR * (estimate + SCRATCH_BYTES) + self._reserve

    def cache_budget(self, layer_share: float, run_largest_step: Callable[[], None]) -> int:
        peak, free = self.measure_memory(run_largest_step)
        return max(0, int((free - _MEASURED_STEP_FACTOR * peak - self._reserve) * _CACHE_SHARE))

    def measure_memory(self, work: Callable[[], object]) -> tuple[int, int]:
        """The bytes that the work took at its peak, and those that are free for this stage after it."""
        gc.collect()
        torch.cuda.empty_cache()
        torch.cuda.reset_peak_memory_stats(self.device)
        before = torch.cuda.memory_reserved(self.device)
        work()
        torch.cuda.synchronize(self.device)
        peak = torch.cuda.max_memory_reserved(self.device) - before
        torch.cuda.empty_cache()
        free, total = torch.cuda.mem_get_info(self.device)
        # Stages on one GPU load at the same time, so what is free now may be another's.
        return peak, min(free, total // self.num_stages - torch.cuda.memory_reserved(self.device))

    def offloader(self, modules: Iterable[nn.Module]) -> Offloader:
        return _PinnedOffloader(modules, self.device)

    def release_memory(self) -> None:
        gc.collect()
        if torch.cuda.is_initialized():
            torch.cuda.empty_cache()
            torch._C._host_emptyCache()  # or torch would keep the pinned copy of a dropped stage

    def graph_recorder(self) -> Callable[[Work], Work]:
        """From work to its replay. The graphs share a memory pool, so a result is good only until the next replay."""
        gc.collect()  # garbage must not be freed during a capture
        pool = torch.cuda.graph_pool_handle()
        return lambda work: _capture(work, self._capture_stream, pool)

    @cached_property
    def _capture_stream(self) -> torch.cuda.Stream:
        return torch.cuda.Stream(self.device)

    @property
    def _reserve(self) -> int:
        return _RESERVE + (_SHARDS_RESERVE if self.num_shards > 1 else 0)


def _capture(work: Work, stream: torch.cuda.Stream, pool: Any) -> Work:
    graph = torch.cuda.CUDAGraph()
    torch.cuda.synchronize(stream.device)
    try:
        # When a capture fails, `torch.cuda.graph` leaves its stream current. The outer context undoes that.
        with torch.cuda.device(stream.device), torch.cuda.stream(stream):
            work()  # kernels compile, and libraries set themselves up
            # A failed capture can corrupt the allocator's state, so find the usual cause without one.
            with _refusing_syncs():
                work()
            with _own_workspaces(), torch.cuda.graph(graph, pool, stream, capture_error_mode="thread_local"):
                result = work()
    finally:
        torch.cuda.synchronize(stream.device)

    def replay() -> Tensor:
        graph.replay()
        return result

    return replay


@contextmanager
def _own_workspaces() -> Iterator[None]:
    """Has a capture take cuBLAS's workspace from the graph's pool.

    torch keeps one for each stream, and frees it when any graph that was captured on that stream is destroyed. The
    other graphs would go on writing to it.
    """
    torch._C._cuda_clearCublasWorkspaces()
    try:
        yield
    finally:
        torch._C._cuda_clearCublasWorkspaces()


@contextmanager
def _refusing_syncs() -> Iterator[None]:
    """Makes an error of any operator that waits for the device, on every thread."""
    before = torch.cuda.get_sync_debug_mode()
    with warnings.catch_warnings(action="ignore"):  # that the mode is a prototype
        torch.cuda.set_sync_debug_mode("error")
    try:
        yield
    except RuntimeError as error:
        if "synchroniz" in str(error):
            raise NoFastPath(f"the model waits for the GPU within a step ({summary(error)})") from error
        raise
    finally:
        torch.cuda.set_sync_debug_mode(before)


class _EventMark(Mark):
    def __init__(self, device: torch.device) -> None:
        self._event = torch.cuda.Event()
        self._event.record(torch.cuda.current_stream(device))

    @property
    def is_done(self) -> bool:
        return bool(self._event.query())

    def wait(self) -> None:
        self._event.synchronize()


class _EventTimer(StepTimer):
    """Events mark the work in the GPU's queue, and are read once it has passed them."""

    def __init__(self, record: Callable[[int, float], None], device: torch.device) -> None:
        super().__init__(record)
        self._device = device
        self._pending: deque[tuple[int, torch.cuda.Event, torch.cuda.Event]] = deque()

    def start(self) -> None:
        self._start = self._mark()

    def stop(self, num_rows: int) -> None:
        self._pending.append((num_rows, self._start, self._mark()))

    def poll(self) -> None:
        while self._pending and self._pending[0][2].query():
            num_rows, start, end = self._pending.popleft()
            self._record(num_rows, start.elapsed_time(end) / 1000)

    def _mark(self) -> torch.cuda.Event:
        event = torch.cuda.Event(enable_timing=True)
        event.record(torch.cuda.current_stream(self._device))
        return event


class _PinnedOffloader(Offloader):
    """Resizes the storage underneath the weights' tensors, so that merged and tied ones stay shared.

    Weights never change, so the host keeps its copy, and only the first offload has to make it.
    """

    def __init__(self, roots: Iterable[nn.Module], device: torch.device) -> None:
        storages = (tensor.untyped_storage() for tensor in _tensors(roots) if tensor.device == device)
        distinct = {storage.data_ptr(): storage for storage in storages if storage.resizable() and storage.nbytes()}
        self._copies = [(each, [_on_host(piece) for piece in _pieces(each)]) for each in distinct.values()]

    def offload(self) -> None:
        """Until `restore`, any use of the weights would read memory that is not theirs."""
        for storage, _ in self._copies:
            storage.resize_(0)

    def restore(self) -> None:
        for storage, copy in self._copies:
            storage.resize_(sum(map(len, copy)))
            for piece, kept in zip(_pieces(storage), copy, strict=True):
                piece.copy_(kept, non_blocking=True)


def _tensors(roots: Iterable[nn.Module]) -> Iterator[Tensor]:
    for root in roots:
        yield from root.parameters()
        yield from root.buffers()
        for module in root.modules():  # a `Matrix`'s weights are neither
            for value in vars(module).values():
                if isinstance(value, QuantizedTensor):
                    yield from value.tensors
                elif isinstance(value, Tensor) and not isinstance(value, MatrixAsTensor):  # that has no storage
                    yield value


def _pieces(storage: UntypedStorage) -> tuple[Tensor, ...]:
    return torch.split(torch.empty(0, dtype=torch.uint8, device=storage.device).set_(storage), _PINNED_PIECE)


def _on_host(piece: Tensor) -> Tensor:
    try:
        copy = torch.empty(len(piece), dtype=torch.uint8, pin_memory=piece.is_cuda)
    except RuntimeError:  # the system pins no more, and the way back is only slower
        copy = torch.empty(len(piece), dtype=torch.uint8)
    return copy.copy_(piece)
