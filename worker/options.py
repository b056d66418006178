"""What the user asks of a worker. Importing this loads no engine."""

from dataclasses import dataclass, replace
from typing import Literal

from ..comm.messages import ChannelWish, Layers, Profile, RequestedModel, parted, why_inseparable
from ..pipeline.checkpoint.allow_list import AllowList

BackendName = Literal["auto", "reference", "cpu", "cuda"]
Quantization = Literal["int8", "int4"]  # as `QUANTIZATIONS` in rounding.py, for flags that load no torch
DRAIN_SECONDS = 20.0  # under the 30 s after which Kubernetes and Slurm send SIGKILL


@dataclass(frozen=True, kw_only=True)
class WorkerOptions:
    """For one model. A worker's others differ only in the flags that are given once for each."""

    model: str  # empty for a worker that offers its device
    is_requested: bool = False  # the coordinator named it, and not this worker's owner
    allowed: AllowList = AllowList()  # noqa: RUF009  # it is frozen
    served_name: str | None = None
    id: str | None = None
    revision: str | None = None
    trust_remote_code: bool = False
    max_model_len: int | None = None
    adapter: str | None = None
    tool_parser: str | None = None
    uses_recommended: bool = False
    stages: int | None = None
    layers: Layers | None = None
    max_memory: int | None = None
    device: str = "auto"
    backend: BackendName = "auto"
    allow_slow_gpu: bool = False
    tensor_parallel: int = 1
    dtype: str = "auto"
    quantize: Quantization | None = None
    threads: int | None = None
    batch_size: int | None = None
    chunk_size: int | None = None
    cache_tokens: int | None = None
    net_interface: str | None = None
    advertise: tuple[str, int | None] | None = None  # host and port
    port: int = 0
    channel: ChannelWish = "auto"
    encrypt: bool = False
    activation_bits: Literal[8, 16] | None = None
    speculation: bool = True
    draft_model: str | None = None
    step_timeout: float | None = None
    drain_timeout: float = DRAIN_SECONDS

    @property
    def name(self) -> str:
        return self.served_name or self.model

    def usable(self, free_memory: int) -> int:
        return min(free_memory, self.max_memory or free_memory)

    def for_request(self, request: RequestedModel) -> "WorkerOptions":
        """The worker's own options fill in what a request leaves open. A request cannot overrule its precision."""
        asked = {
            "dtype": (self.dtype, request.dtype, "auto"),
            "quantize": (self.quantize, request.quantize, None),
        }
        for flag, (own, wanted, unset) in asked.items():
            if unset not in (own, wanted) and own != wanted:
                raise WorkerError(f"This worker has --{flag} {own}, and the model is requested with {wanted}.")
        return replace(
            self,
            model=request.source,
            served_name=request.key,
            is_requested=True,
            trust_remote_code=False,
            stages=request.stages or self.stages,
            revision=request.revision,
            dtype=self.dtype if request.dtype == "auto" else request.dtype,
            quantize=request.quantize or self.quantize,
            max_model_len=request.max_model_len,
            adapter=request.adapter,
            tool_parser=request.tool_parser,
        )


class WorkerError(Exception):
    """The worker cannot go on, for a reason that its user can fix."""


def check_layer_count(options: WorkerOptions, model: str, count: int) -> None:
    if (options.stages or 1) > count:
        raise WorkerError(f"{model} has {count} layers, too few for --stages {options.stages}.")
    if options.layers and options.layers[1] > count:
        raise WorkerError(f"{model} has {count} layers, so --layers can end there at most.")


def check_cuts(options: WorkerOptions, model: str, profile: Profile) -> None:
    if (options.stages or 1) > (most := len(profile.cuts()) + 1):
        raise WorkerError(f"{model} allows --stages {most} at most, because {why_inseparable(profile.inseparable)}.")
    if options.layers and (shared := parted(profile.inseparable, options.layers)):
        raise WorkerError(f"--layers cannot cut {model} there, because {why_inseparable([shared])}.")
