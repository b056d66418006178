"""One safetensors file, read a tensor at a time, whether all of it is on this disk or only some ranges.

Every tensor is checked against a checksum after it is read, and none is memory-mapped. So nothing that happens to the
file can change a stage's weights unnoticed.
"""

import re
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from functools import cached_property, partial
from pathlib import Path

import msgspec
import torch
from loguru import logger
from torch import Tensor

from ..errors import ModelError, summary
from .digests import DigestCache, Digests, Scheme, checksum
from .header import StoredTensor, read_header, read_local_header
from .progress import Watcher
from .range_cache import RangeCache, Remote, write_whole

_SHA256, _GIT_HASH = re.compile("[0-9a-f]{64}"), re.compile("[0-9a-f]{40}")  # a mirror's ETag may be neither


class LocalFile:
    """A file in a folder, or a whole one in the Hub's cache. Once hashed, it is held to that content."""

    def __init__(self, name: str, path: Path, scheme: Scheme) -> None:
        self._name = name
        self._path = path
        self._scheme = scheme
        self._entry: DigestCache | None = None
        self._digests: Digests | None = None

    @cached_property
    def header(self) -> dict[str, StoredTensor]:
        return self._read_header()

    def unhashed(self) -> int:
        """The bytes that `digests` would have to read."""
        with self._reading():
            return 0 if self._digests or DigestCache(self._path, self._scheme).recall() else self._path.stat().st_size

    def digests(self, watch: Watcher = lambda left, holdup: None) -> Digests:
        if self._digests is None:
            with self._reading():
                self._entry = entry = DigestCache(self._path, self._scheme)
            if self.header != self._read_header():
                raise changed(self._name)
            digests = entry.recall()
            if digests is None or digests.checksums.keys() != self.header.keys():
                entry.forget()
                with self._reading():
                    digests = entry.compute(self.header, watch)
            if digests is None:
                raise ModelError(f"{self._name} is being written to. Start the worker again once that has finished.")
            self._digests = digests
        return self._digests

    def read_into(self, buffer: memoryview, tensor: str) -> None:
        expected = self.digests().checksums[tensor]
        with self._reading(), self._path.open("rb") as file:
            file.seek(self.header[tensor].place.start)
            count = file.readinto(buffer)
        if count != buffer.nbytes or checksum(buffer) != expected:
            assert self._entry is not None
            self._entry.forget()
            raise changed(f"{tensor} in {self._name}")

    def _read_header(self) -> dict[str, StoredTensor]:
        with self._reading():
            return read_local_header(self._path)

    @contextmanager
    def _reading(self) -> Iterator[None]:
        try:
            yield
        except (OSError, ValueError, msgspec.DecodeError) as error:
            raise ModelError(f"Cannot read {self._name} ({summary(error)}). Replace {self._path}.") from error


class WeightFile:
    """A remote file is read from its whole copy while that is sound, and otherwise by range."""

    def __init__(self, name: str, store: Path | Remote) -> None:
        self._name = name
        self._remote = store if isinstance(store, Remote) else None
        if isinstance(store, Path):
            self._local: LocalFile | None = LocalFile(name, store, "sha256")
        else:
            scheme: Scheme = "git" if _GIT_HASH.fullmatch(store.version) else "sha256"
            self._local = LocalFile(name, store.whole, scheme) if store.whole else None

    @property
    def cache(self) -> RangeCache | None:
        """None while the whole file is on this disk."""
        return self._remote.ranges if self._remote and not self._local else None

    @property
    def header(self) -> dict[str, StoredTensor]:
        if self._local:
            with self._or_by_range():
                return self._local.header
        return self._remote_header

    def unhashed(self) -> int:
        """The bytes that `hash` would have to read."""
        if self._local:
            with self._or_by_range():
                return self._local.unhashed()
        return 0

    def hash(self, watch: Watcher = lambda left, holdup: None) -> None:
        """Fixes the content of a file on this disk, and checks that of a whole copy against the Hub's hash."""
        if self._local:
            with self._or_by_range():
                whole = self._local.digests(watch).whole
                if self._remote and whole != _expected_hash(self._remote, whole):
                    raise ModelError(f"{self._name} does not have the Hub's hash.")

    @property
    def content(self) -> str:
        """Equal only for equal files: the SHA-256, or whatever else a remote file's server knows it by."""
        if self._remote:
            return self._remote.version
        assert self._local is not None
        return self._local.digests().whole

    def read_tensor(self, name: str, download: Callable[[], None]) -> Tensor:
        """`download` fetches the tensor if the disk lacks it, as it does once a damaged copy has been discarded."""
        self.hash()
        if self._local:
            with self._or_by_range():
                return _filled(self._local.header[name], partial(self._local.read_into, tensor=name))
        assert self._remote is not None
        stored = self._remote_header[name]
        return _filled(stored, partial(self._remote.ranges.read_into, wanted=stored.place, fetch=download))

    @cached_property
    def _remote_header(self) -> dict[str, StoredTensor]:
        assert self._remote is not None
        ranges = self._remote.ranges
        try:
            return read_header(ranges.read, ranges.size)
        except (ValueError, msgspec.DecodeError) as error:
            raise ModelError(
                f"Cannot read {self._name} ({summary(error)}). Delete {ranges.folder} to download it anew."
            ) from error

    @contextmanager
    def _or_by_range(self) -> Iterator[None]:
        """Gives up a whole copy that fails, and the caller goes on after the block. A folder has no fallback."""
        try:
            yield
        except ModelError as error:
            if self._remote is None:
                raise
            cause = error.__cause__ or f"{self._remote.whole} is damaged"
            logger.warning("Not using {} from the Hub's cache ({}), but downloading what is needed", self._name, cause)
            self._local = None


def _expected_hash(remote: Remote, found: str) -> str:
    """A mirror that states none leaves only the hash that the copy had when it was first seen."""
    if _SHA256.fullmatch(remote.version) or _GIT_HASH.fullmatch(remote.version):
        return remote.version
    note = remote.ranges.folder / "whole.sha256"
    with suppress(OSError):
        return note.read_text()
    with suppress(ModelError):  # a cache may be read-only
        write_whole(note, found.encode())
    return found


def changed(what: str) -> ModelError:
    return ModelError(
        f"{what} has changed since this worker started, so it is no longer that of the model being served. "
        "Put the old files back and start this worker again, or restart all of the model's workers to serve the new."
    )


def _filled(stored: StoredTensor, read_into: Callable[[memoryview], None]) -> Tensor:
    tensor = torch.empty(stored.shape, dtype=stored.dtype)
    if stored.nbytes:
        read_into(tensor.view(-1).view(torch.uint8).numpy().data)
    return tensor
