"""Binds a kernel to its arguments, and compiles it the first time it meets their types."""

import struct
from collections.abc import Callable, Hashable
from dataclasses import dataclass
from functools import cache

import torch

from .compiler import compile_function
from .language import Pointer, Value
from .target import Target

ARITY = 4  # a compiled kernel takes the address of its arguments, then a `Share`'s rows, part and parts


@dataclass(frozen=True)
class Share:
    """Every kernel's first parameter: it is to do part `part` of `parts` of the work on `rows` rows."""

    target: Target
    rows: Value
    part: Value
    parts: Value

    def bounds(self, count: Value) -> tuple[Value, Value]:
        """This part's share of `range(count)`."""
        return count * self.part // self.parts, count * (self.part + 1) // self.parts


class Call:
    """A kernel with its arguments.

    The kernel receives a tensor as a `Pointer`, and an int or a float as a `Value`. It receives anything else (None, a
    bool, a frozen record) as it is, and is compiled again for each.
    """

    def __init__(self, kernel: Callable[..., None], *arguments: Hashable) -> None:
        self._arguments = arguments  # keeps the tensors alive
        self.signature = Signature(kernel, tuple(_kind(argument) for argument in arguments))

    def encode(self, target: Target) -> list[int]:
        """The address of the machine code, then one 64-bit word for each argument."""
        return [_compiled(self.signature, target), *(_word(argument) for argument in self._arguments)]


@dataclass(frozen=True)
class Signature:
    """All that the machine code of a call depends on."""

    kernel: Callable[..., None]
    kinds: tuple[Hashable, ...]

    def body(self, target: Target) -> Callable[..., None]:
        def decode_and_run(address: Value, rows: Value, part: Value, parts: Value) -> None:
            words = Pointer.at(address, torch.int64)
            arguments = [_decode(words + index, kind) for index, kind in enumerate(self.kinds)]
            self.kernel(Share(target, rows, part, parts), *arguments)

        return decode_and_run


@cache
def _compiled(signature: Signature, target: Target) -> int:
    return compile_function(signature.body(target), ARITY, target)


def _kind(argument: Hashable) -> Hashable:
    if isinstance(argument, torch.Tensor):
        return argument.dtype
    return type(argument) if type(argument) in (int, float) else argument


def _word(argument: Hashable) -> int:
    if isinstance(argument, torch.Tensor):
        return argument.data_ptr()
    if isinstance(argument, float):
        return int.from_bytes(struct.pack("<f", argument), "little")
    return argument if isinstance(argument, int) else 0


def _decode(word: Pointer, kind: Hashable) -> object:
    if isinstance(kind, torch.dtype):
        return Pointer.at(word.load(), kind)
    if kind is float:
        return word.view(torch.float32).load()
    return word.load() if kind is int else kind
