"""What a worker and its helpers say to each other. They are pickled, over a socket pair that nobody else holds."""

from dataclasses import dataclass

import torch

from ...comm.frames import Span
from ...comm.messages import Identity, Layers
from ..model.options import StageOptions


@dataclass(frozen=True, kw_only=True)
class Load:
    """The first order. It is answered with `Busy` now and then, and at last with `Ready`."""

    model: str
    commit: str | None
    trust_code: bool
    identity: Identity | None  # of the worker's checkpoint, which the helper's must have. None for a rehearsal
    layers: Layers
    options: StageOptions  # with the helper's own device
    rank: int
    threads: int
    mock: torch.dtype | None  # the type of random weights to take in place of the model's, for a rehearsal


@dataclass(frozen=True)
class Connect:
    port: int
    environment: dict[str, str]  # the worker's settings for NCCL


@dataclass(frozen=True)
class Step:
    """The activations follow through the group. It has no answer."""

    spans: list[Span]
    threads: int


class Offload:
    """Answered with `Ready`."""


class Restore:
    """Answered with `Ready`."""


class Busy:
    """A sign of progress."""


@dataclass(frozen=True)
class Ready:
    room: int = 0  # after a load, the blocks in its cache; for a rehearsal, the bytes that were free on its card


# Any order may be answered with an exception, which is the helper's last word.
Order = Load | Connect | Step | Offload | Restore
Reply = Busy | Ready
