"""As much of `/cluster` and `/cluster/history` as `towline status` shows."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Worker:
    id: str
    model: str
    state: str
    detail: str
    draining: bool
    offloaded: list[str]
    device: str
    tensor_parallel: int
    dtype: str | None
    quantize: str | None
    activation_bits: int | None
    epoch: int | None
    pipeline: str | None
    rank: int | None
    prime_ip: str | None
    nccl_port: int | None
    layers: tuple[int, int] | None
    memory_used: int | None
    memory_limit: int | None
    busy: float | None
    link_delay: float | None
    progress: float | None

    @property
    def asides(self) -> list[str]:
        offloaded = [f"{name} offloaded" for name in self.offloaded]
        return ["draining", *offloaded] if self.draining else offloaded

    @property
    def devices(self) -> str:
        return self.device if self.tensor_parallel == 1 else f"{self.device} x{self.tensor_parallel}"

    @property
    def precision(self) -> str:
        bits = f"{self.activation_bits}-bit activations" if self.activation_bits else None
        return " + ".join(filter(None, [self.dtype, self.quantize, bits])) or "-"

    @property
    def layer_range(self) -> str:
        return "-" if self.layers is None else f"{self.layers[0]}-{self.layers[1] - 1}"

    @property
    def prime(self) -> str:
        host = f"[{self.prime_ip}]" if ":" in str(self.prime_ip) else self.prime_ip
        return f"{host}:{self.nccl_port}"


@dataclass(frozen=True)
class Pipeline:
    id: str
    epoch: int
    model: str
    state: str
    jobs: int
    slowest: int | None
    kv_use: float | None


@dataclass(frozen=True)
class Incident:
    time: float
    message: str


@dataclass(frozen=True)
class Cluster:
    workers: list[Worker]
    pipelines: list[Pipeline]
    jobs: dict[str, int]
    incidents: list[Incident]


@dataclass(frozen=True)
class Sample:
    tokens_per_second: float
    queue_length: int
    first_token_seconds: float | None
