"""Spares the interpreter a launch that it has run before: a warm-up, or a probe that each load of a stage repeats.

A kernel's stores depend on its arguments, its module's constants and what it loads. If all are as they were, its
stores are copied. So a test that patches a function which a kernel calls must not use this.
"""

from bisect import bisect
from collections import defaultdict
from ctypes import c_uint8
from hashlib import sha1
from typing import NamedTuple

import numpy as np
import triton.language as tl
from torch import Tensor

from tests.support.stand_in.interpreter import watching_memory
from tests.support.stand_in.tensors import tensors_in

_MOST_BYTES = 8 << 20  # in a launch's tensors. More would take longer to compare than to run on


class _Outcome(NamedTuple):
    read: dict[int, bytes]  # by its place among the arguments, the digest of each storage that was loaded from
    written: dict[int, tuple[np.ndarray, np.ndarray]]  # which bytes were stored to, packed, and what they held then


_outcomes = defaultdict(list)


def run_or_repeat(run, kernel, *args, **kwargs):
    storages = {each.untyped_storage().data_ptr(): each.untyped_storage() for each in tensors_in((args, kwargs))}
    if sum(each.nbytes() for each in storages.values()) > _MOST_BYTES:
        run(kernel, *args, **kwargs)
        return
    # Not `Tensor.numpy`, after which a storage can never be resized.
    memory = [np.frombuffer((c_uint8 * each.nbytes()).from_address(at), np.uint8) for at, each in storages.items()]
    digests = [sha1(each).digest() for each in memory]
    constants = [each for each in kernel.fn.__globals__.values() if isinstance(each, tl.constexpr)]
    known = _outcomes[kernel, _describe((args, *kwargs.items(), constants), list(storages)), *map(len, memory)]
    for outcome in known:
        if all(digests[place] == digest for place, digest in outcome.read.items()):
            for place, (is_written, values) in outcome.written.items():
                memory[place][np.unpackbits(is_written, count=len(memory[place])).view(bool)] = values
            return
    accesses = _Accesses(list(storages), memory)
    with watching_memory(accesses.note):
        run(kernel, *args, **kwargs)
    if not accesses.has_strayed:
        written = {place: (np.packbits(mask), memory[place][mask]) for place, mask in accesses.written.items()}
        known.append(_Outcome({place: digests[place] for place in accesses.read}, written))


class _Accesses:
    def __init__(self, addresses, memory):
        self.read, self.written = set(), {}
        self.has_strayed = False  # an access was not within one storage
        self._memory = memory
        self._places = sorted(range(len(addresses)), key=addresses.__getitem__)
        self._starts = sorted(addresses)

    def note(self, pointers, itemsize, is_read, is_written):
        if not pointers.size:
            return
        at = bisect(self._starts, int(pointers.min())) - 1
        start, place = self._starts[at], self._places[at]
        size = len(self._memory[place])
        if at < 0 or int(pointers.max()) + itemsize > start + size:
            self.has_strayed = True
            return
        if is_read:
            self.read.add(place)
        if is_written:
            if place not in self.written:
                self.written[place] = np.zeros(size, bool)
            self.written[place][(pointers - start).view(np.int64)[:, None] + np.arange(itemsize)] = True


def _describe(value, addresses):
    """A kernel sees nothing of a tensor but where it starts, and its dtype."""
    if isinstance(value, Tensor):
        return addresses.index(value.untyped_storage().data_ptr()), value.storage_offset(), value.dtype
    return tuple(_describe(each, addresses) for each in value) if isinstance(value, tuple | list) else repr(value)
