"""What placement is given, and what it answers."""

from collections.abc import Mapping
from dataclasses import dataclass

from ...comm.messages import Layers, Link, Profile

Links = Mapping[tuple[str, str], Link]  # by who dialled, and whom


@dataclass(frozen=True)
class Node:
    id: str
    profile: Profile
    held: Layers | None = None  # in its memory already
    pinned: Layers | None = None  # the only ones that it will hold


@dataclass(frozen=True)
class Layout:
    """One pipeline, in rank order."""

    members: list[str]
    layers: list[Layers]
    stage_seconds: list[float]
    cost: float  # as `cost_of` gives it


@dataclass(frozen=True)
class Shortfall:
    reason: str  # completes "waiting for ..."
