"""Fallbacks: when a stage may do without a fast piece, and the record of those that it does without."""

from collections.abc import Callable, Collection, Iterator
from contextlib import contextmanager
from typing import TypeVar

from .errors import ModelError, is_out_of_memory, summary

Fast = TypeVar("Fast")


class NoFastPath(Exception):
    """The reason that a fast piece does not suit this model. Nothing is broken."""


class SlowPaths:
    """The fast pieces that a stage runs without, and why. The worker reports them."""

    def __init__(self, strict: bool) -> None:
        """If `strict`, the user named the backend, so a piece that is broken is an error."""
        self._strict = strict
        self._notes: dict[str, str] = {}  # by piece

    def __iter__(self) -> Iterator[str]:
        return iter(self._notes.values())

    def add(self, note: str) -> None:
        self._notes[note] = note

    @contextmanager
    def attempt(self, piece: str, otherwise: str) -> Iterator[None]:
        """Surrounds the building and verifying of a fast piece. After a failure, the code that follows goes on."""
        self._notes.pop(piece, None)  # graphs are attempted again each time that a stage is restored
        try:
            yield
        except Exception as error:
            self._notes[piece] = f"Not using {piece}, because {self.tolerate(piece, error)}. {otherwise}"

    def attempt_layers(self, indices: Collection[int], made: str, make: Callable[[int], Fast]) -> dict[int, Fast]:
        """`make` builds a layer's fast form and verifies it. The layers that are not so `made` are reported, once."""
        fast, reasons = {}, {}
        for index in indices:
            try:
                fast[index] = make(index)
            except Exception as error:
                reasons[index] = self.tolerate(f"the kernels for layer {index}", error)
        if reasons:
            first = min(reasons)
            self.add(
                f"{len(reasons)} of this stage's {len(indices)} layers are not {made}. "
                f"Layer {first} is not, because {reasons[first]}."
            )
        return fast

    def tolerate(self, piece: str, error: Exception) -> str:
        """Why the piece is left out. Raises if it may not be."""
        if isinstance(error, NoFastPath):
            return str(error)
        if not self._strict:
            return f"a trial failed ({summary(error)})"
        if is_out_of_memory(error):
            raise error
        raise ModelError(
            f"Cannot use {piece}, because a trial failed ({summary(error)}). "
            "With --backend auto, the worker serves more slowly instead."
        ) from error
