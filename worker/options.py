"""What the user asks of a worker. Importing this loads no engine."""

from dataclasses import dataclass
from typing import Literal

from ..comm.messages import ChannelWish


@dataclass(frozen=True, kw_only=True)
class WorkerOptions:
    coordinator: str
    model: str
    served_name: str | None = None
    id: str | None = None
    stages: int = 1
    device: str = "auto"
    dtype: str = "auto"
    quantize: Literal["int8"] | None = None
    threads: int | None = None
    batch_size: int | None = None
    chunk_size: int | None = None
    cache_tokens: int | None = None
    net_interface: str | None = None
    channel: ChannelWish = "auto"


class WorkerError(Exception):
    """The worker cannot go on, for a reason that its user can mend."""
