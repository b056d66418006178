"""The two interfaces behind which the kinds of device differ.

A `Platform` is a device: its memory, its timers and its defaults. A `Backend` is a set of kernels on a platform.
"""

import time
from abc import ABC, abstractmethod
from collections.abc import Callable, Collection, Iterable, Sequence
from contextlib import AbstractContextManager, nullcontext
from typing import Any, ClassVar, NamedTuple, Protocol, TypeVar

import torch
from torch import Tensor, nn

from ..checkpoint.checkpoint import Checkpoint
from ..errors import ModelError
from ..model.kv_cache import Batch, CacheSpec, LayerCache
from ..model.linear import LinearMethod
from ..model.meta_model import MetaModel, build_meta_model
from ..quantization.rounding import QUANTIZATIONS
from ..slow_paths import SlowPaths
from .sampling import SamplingKernels

LayerSpecs = dict[int, list[CacheSpec]]  # by layer index, with one for each call of attention or of a mixer
Value = TypeVar("Value")


def dtype_name(dtype: torch.dtype) -> str:
    """As `--dtype` spells it."""
    return str(dtype).removeprefix("torch.")


class StepTimer:
    """Times work without waiting for the device. `record` is given its rows and seconds once they are known."""

    def __init__(self, record: Callable[[int, float], None]) -> None:
        self._record = record
        self._started = 0.0

    def start(self) -> None:
        self._started = time.perf_counter()

    def stop(self, num_rows: int) -> None:
        self._record(num_rows, time.perf_counter() - self._started)

    def poll(self) -> None:
        """Records the work that the device has finished."""


class Mark:
    """A point in a device's queue of work. Any thread may ask about it."""

    @property
    def is_done(self) -> bool:
        return True

    def wait(self) -> None:
        """Until the device has finished all that was queued before it, whatever has been queued since."""


class HostCopy:
    """A tensor on its way to the host."""

    def __init__(self, tensor: Tensor, mark: Mark) -> None:
        self.mark = mark
        self._tensor = tensor

    def wait(self) -> Tensor:
        self.mark.wait()
        return self._tensor


class Offloader:
    """Moves a stage's weights to host memory and back. Those that are there already stay."""

    def offload(self) -> None: ...

    def restore(self) -> None: ...


class Platform(ABC):
    """Making one touches no device, so that `towline plan` can estimate for a GPU that is not here."""

    batch_size: ClassVar[int]  # running sequences, by default
    chunk_size: ClassVar[int]  # prompt tokens in a step, by default
    draft_chunk_size: ClassVar[int]  # the same for a draft model, whose pass holds up rank 0
    prefill_cost: ClassVar[float]  # of a prompt's token in a layer, in decodes, until a profile run has measured it
    min_step_timeout: ClassVar[float]
    caps_default_cache: ClassVar[bool] = True  # or the KV cache takes all the memory that is left
    collectives: ClassVar[str]  # the library of `process_group`
    uses_host_memory: ClassVar[bool]
    is_async: ClassVar[bool]  # the host queues work, and sleeps while it waits for it
    can_fork: ClassVar[bool]  # a fork of a process that has imported torch can still use the device

    def __init__(self, device: torch.device, num_stages: int = 1, num_shards: int = 1) -> None:
        """`num_stages` share the device. `num_shards` processes share this stage, by tensor parallelism."""
        self.device = device
        self.num_stages = num_stages
        self.num_shards = num_shards

    @property
    @abstractmethod
    def hardware(self) -> str:
        """Equal for devices that are equally fast."""

    @property
    def processor_cache_bytes(self) -> int:
        """Weights that fit in this many are timed faster than a real stage's run."""
        return 48 << 20

    @property
    def gpu_id(self) -> str | None:
        return None

    @property
    def nccl_version(self) -> str:
        return ""

    @property
    def is_capturing(self) -> bool:
        """Whether this thread's work goes into a graph, and does not run."""
        return False

    @abstractmethod
    def describe(self) -> str:
        """What this process may use of it, in a sentence."""

    @abstractmethod
    def default_dtype(self, checkpoint: Checkpoint) -> torch.dtype: ...

    def shard_device(self, rank: int) -> torch.device:
        return self.device

    @abstractmethod
    def process_group(self, store: Any, rank: int, size: int, address: str, name: str) -> Any: ...

    def prepare_collectives(self, address: str) -> None:  # noqa: B027
        """Before a process's first group forms, tells the library which address the ring will use."""

    def activate(self) -> None:  # noqa: B027
        """Makes it the calling thread's current device."""

    def synchronize(self) -> None:  # noqa: B027
        """Waits for the work that this thread has queued."""

    def mark(self) -> Mark:
        """The end of the work that this thread has queued so far."""
        return Mark()

    def to_host(self, tensor: Tensor) -> HostCopy:
        """Queues the copy now, so that it does not wait for later work."""
        return HostCopy(tensor, Mark())

    def use_side_stream(self) -> None:  # noqa: B027
        """Gives the calling thread a queue of its own, so that its copies do not wait behind the stage's steps."""

    def device_seconds(self, works: Sequence[Callable[[], object]]) -> list[float]:
        """Each one's time by the device's own clock, from a cold cache. Only if it `is_async`."""
        raise NotImplementedError

    def step_timer(self, record: Callable[[int, float], None]) -> StepTimer:
        return StepTimer(record)

    @abstractmethod
    def empty(self, shape: tuple[int, ...], dtype: torch.dtype) -> Tensor:
        """Uninitialised memory for a KV cache."""

    @abstractmethod
    def free_memory(self) -> int: ...

    @abstractmethod
    def memory_use(self) -> tuple[int, int]:
        """The bytes that this worker uses, and the most that it could. Any thread may ask."""

    def step_memory(self, estimate: int) -> int:
        """The bytes to leave free for steps whose tensors take `estimate`."""
        return estimate

    @abstractmethod
    def cache_budget(self, layer_share: float, run_largest_step: Callable[[], None]) -> int:
        """The bytes for the cache of a loaded stage that holds `layer_share` of a model's layers."""

    def offloader(self, modules: Iterable[nn.Module]) -> Offloader:
        return Offloader()

    def release_memory(self) -> None:  # noqa: B027
        """Returns to the system what torch holds and does not use."""


class Runner(Protocol):
    def forward(self, inputs: Tensor, batch: Batch, cache: Sequence[LayerCache]) -> Tensor:
        """From ids [rows] or activations [rows, width], on the batch's device, to the last layer's output.

        `cache` has one entry for each call of attention or of a mixer, in order. The width is the `RowLayout`'s.
        """


class BuiltRunner(NamedTuple):
    runner: Runner
    cache_specs: list[CacheSpec]
    # These layers need no self-check: they compute what a Llama layer does, and their kernels cannot mix sequences.
    fused: Collection[int] = ()


class Peers:
    """The shards of a stage, as they capture graphs. All must make the same calls. This is a stage that is whole."""

    def gather(self, value: Value) -> list[Value]:
        """Every shard's value, by rank."""
        return [value]

    def stepping(self) -> AbstractContextManager[None]:
        """Surrounds work that all shards do at once, with its all-reduces. An error within it is `ShardLost`."""
        return nullcontext()


ALONE = Peers()


class Backend(ABC):
    """Loading, profiling and memory estimates each make one, for one stage, and ask it the same questions."""

    name: ClassVar[str]  # as `--backend` spells it
    linear_method_type: ClassVar[type[LinearMethod]]
    fuses_sampler: ClassVar[bool] = False  # whether it has `sampling_kernels`

    def __init__(self, platform: Platform, dtype: torch.dtype, quantization: str | None, slow_paths: SlowPaths) -> None:
        """`dtype` is that of the arithmetic and the activations. If it is int8, only quantised matmuls use that."""
        if quantization not in (None, *QUANTIZATIONS):
            known = " or ".join(f"--quantize {name}" for name in QUANTIZATIONS)
            raise ModelError(f"The quantization {quantization!r} is not known. Use {known}, or leave it out.")
        self.platform = platform
        self.precision = dtype
        self.dtype = dtype if dtype.is_floating_point else torch.float32
        self.quantization = quantization
        self.linear_method = self.linear_method_type(platform.device, dtype, quantization)
        self.slow_paths = slow_paths

    def build_model(self, checkpoint: Checkpoint) -> MetaModel:
        return build_meta_model(checkpoint, self.dtype, self.platform.device)

    def estimate_cache_specs(self, model: MetaModel, specs: LayerSpecs) -> LayerSpecs:
        """What `build_runner` will make of `specs`, told from a model with no weights."""
        return specs

    @abstractmethod
    def build_runner(self, model: MetaModel, specs: LayerSpecs) -> BuiltRunner:
        """For the loaded layers in `specs`."""

    def build_head(self, model: MetaModel) -> Callable[[Tensor], Tensor]:
        return model.outer.logits

    def bind_head(self, head: Callable[[Tensor], Tensor], hidden: Tensor) -> Callable[[Tensor], Tensor]:
        """The head for weights that stay where they are. `hidden` has a row for each sequence."""
        return head

    def head_bytes(self, model: MetaModel, batch_size: int) -> int:
        """The memory that `bind_head`'s result keeps."""
        return 0

    def sampling_kernels(self) -> SamplingKernels | None:
        """Not verified yet. Without them, sampling is plain PyTorch."""
        return None

    def copies_states(self, runner: Runner) -> bool:
        """Whether this runner's mixers work on copies of the recurrent states, and not in place."""
        return True

    def graph_bytes(self, model: MetaModel, num_layers: int, batch_size: int, chunk_size: int) -> int:
        """What `bind_cache` will take, besides room for the tensors of one more step."""
        return 0

    def bind_cache(
        self,
        runner: Runner,
        model: MetaModel,
        cache: Sequence[LayerCache],
        inputs: Tensor,
        chunk_size: int = 0,
        peers: Peers = ALONE,
    ) -> Runner:
        """A runner for this cache alone, which is not in use yet. `inputs` are valid, with a row for each sequence."""
        peers.gather(f"it is on the {self.name} backend")  # a shard that could capture graphs waits for objections
        return runner

    def unbind_cache(self, runner: Runner) -> None:  # noqa: B027
        """Frees what `bind_cache` made, even if a traceback still holds the runner."""
