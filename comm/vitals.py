"""How a placed worker is doing, for status and metrics. No decision depends on it."""

from msgspec import Struct


class Vitals(Struct, frozen=True, kw_only=True):
    epoch: int
