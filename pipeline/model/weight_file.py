"""One safetensors file, read a tensor at a time, whether all of it is on this disk or only some ranges."""

from collections.abc import Iterator
from contextlib import contextmanager
from functools import cached_property
from pathlib import Path

import msgspec
import numpy
import torch
from torch import Tensor

from .errors import ModelError, summary
from .header import ByteRange, StoredTensor, read_header
from .ranges import RangeCache


class WeightFile:
    def __init__(self, name: str, store: Path | RangeCache) -> None:
        self._name = name
        self._store = store
        self.cache = store if isinstance(store, RangeCache) else None

    @cached_property
    def header(self) -> dict[str, StoredTensor]:
        with self._reading():
            size = self._store.stat().st_size if isinstance(self._store, Path) else self._store.size
            return read_header(self.read_bytes, size)

    def read_bytes(self, wanted: ByteRange) -> bytes:
        buffer = bytearray(wanted.size)
        self._read_into(memoryview(buffer), wanted)
        return bytes(buffer)

    def read_tensor(self, stored: StoredTensor) -> Tensor:
        """Read and not mapped: mapped pages would count as this process's memory."""
        tensor = torch.empty(stored.shape, dtype=stored.dtype)
        if stored.nbytes:
            self._read_into(tensor.view(-1).view(torch.uint8).numpy().data, stored.place)
        return tensor

    def map_tensor(self, stored: StoredTensor) -> Tensor:
        """Only the pages that are touched are read. Copy a part out, and drop the rest."""
        if not stored.nbytes:
            return self.read_tensor(stored)
        path, offset = self._locate(stored.place)
        with self._reading():
            mapped = numpy.memmap(path, numpy.uint8, "c", offset, (stored.nbytes,))
        return torch.from_numpy(mapped).view(stored.dtype).view(stored.shape)

    def _locate(self, wanted: ByteRange) -> tuple[Path, int]:
        if isinstance(self._store, Path):
            return self._store, wanted.start
        self._store.fetch([wanted])
        return self._store.locate(wanted)

    def _read_into(self, buffer: memoryview, wanted: ByteRange) -> None:
        path, offset = self._locate(wanted)
        with self._reading(), path.open("rb") as file:
            file.seek(offset)
            if file.readinto(buffer) != wanted.size:
                raise ValueError("it ends early")

    @contextmanager
    def _reading(self) -> Iterator[None]:
        try:
            yield
        except (OSError, ValueError, msgspec.DecodeError) as error:
            remedy = f"Delete {self.cache.folder} to download it anew" if self.cache else f"Replace {self._store}"
            raise ModelError(f"Cannot read {self._name} ({summary(error)}). {remedy}.") from error
