"""One weight file, read a tensor at a time, whether all of it is on this disk or only some byte ranges.

Every tensor is verified against a checksum after it is read, and none is memory-mapped, so no change to the file can
reach a stage's weights unnoticed. A local file is hashed once: its SHA-256 identifies it, as on the Hub, and the same
pass takes an XXH3 checksum of each tensor, so that a load verifies only what it reads, and quickly.
"""

import hashlib
import re
import shutil
import tempfile
import time
import weakref
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager, nullcontext, suppress
from functools import cached_property, partial
from io import BufferedRandom
from pathlib import Path
from typing import BinaryIO, Literal

import msgspec
import torch
import xxhash
from filelock import FileLock, Timeout
from loguru import logger
from torch import Tensor

from ..errors import FilesChanged, ModelError, UnsupportedError, summary
from . import gguf, safetensors
from .gguf_names import is_gguf
from .progress import OnProgress
from .range_cache import RangeCache, RemoteFile, cache_root, read_record, write_atomically
from .source import TICK_SECONDS, ByteRange, Header, StoredTensor

_ReadHeader = Callable[[Callable[[ByteRange], bytes], int], Header]  # given a way to read the file, and its size
_Scheme = Literal["sha256", "git"]  # how the whole file is hashed. The Hub knows a file outside LFS by git's hash

_SHA256, _GIT_HASH = re.compile("[0-9a-f]{64}"), re.compile("[0-9a-f]{40}")  # a mirror's ETag may be neither
_READ_BYTES = 8 << 20
_MIN_HASH_RATE = 20e6  # bytes a second. A worker that is slower is taken to be frozen, and not waited for.
_MIN_WAIT_SECONDS = 10.0


class _Digests(msgspec.Struct, frozen=True):
    checksums: dict[str, str]  # by tensor
    whole: str


def _read_safetensors(read: Callable[[ByteRange], bytes], file_size: int) -> Header:
    return Header(safetensors.read_header(read, file_size))


def _read_local_header(path: Path, read_header: _ReadHeader) -> Header:
    with path.open("rb") as file:

        def read(wanted: ByteRange) -> bytes:
            file.seek(wanted.start)
            return file.read(wanted.size)

        return read_header(read, path.stat().st_size)


def is_complete(path: Path) -> bool:
    """Whether a weight file exists, and has the size that its header implies."""
    try:
        _read_local_header(path, gguf.read_header if is_gguf(path.name) else _read_safetensors)
    except (OSError, ValueError, UnsupportedError, msgspec.DecodeError):
        return False
    return True


def _signature(path: Path) -> tuple[int, ...]:
    """A copy can keep the size and mtime, but not the ctime. The device's number is left out: reboots change it."""
    found = path.stat()
    return found.st_ino, found.st_size, found.st_mtime_ns, found.st_ctime_ns


class _DigestCache:
    """The cached digests of one file while it is unchanged. Not kept in the model's folder, which may be read-only."""

    def __init__(self, path: Path, scheme: _Scheme) -> None:
        self._path = path
        self._scheme = scheme
        self._signature = _signature(path)
        key = hashlib.sha256(repr((path.resolve(), self._signature, scheme)).encode()).hexdigest()[:32]
        self._entry = cache_root() / "digests" / f"{key}.json"

    def load(self) -> _Digests | None:
        return read_record(self._entry, _Digests)

    def compute(self, header: Mapping[str, StoredTensor], on_progress: OnProgress) -> _Digests | None:
        """One worker of a host hashes the file, and the others wait. None if the file has changed meanwhile."""
        size = self._path.stat().st_size
        with self._host_lock(size, on_progress):
            if (digests := self.load()) is None:
                digests = self._hash(size, header, on_progress)
                if _signature(self._path) != self._signature:
                    return None
                self._save(digests)
        on_progress(0, "")
        return digests

    def invalidate(self) -> None:
        """For a file that has changed without a change of its signature."""
        with suppress(OSError):
            self._entry.unlink()

    def _hash(self, size: int, header: Mapping[str, StoredTensor], on_progress: OnProgress) -> _Digests:
        whole = hashlib.sha1(b"blob %d\0" % size, usedforsecurity=False) if self._scheme == "git" else hashlib.sha256()

        def read_checksum(file: BinaryIO, wanted: ByteRange) -> str:
            checksum = xxhash.xxh3_128()
            for start in range(*wanted, _READ_BYTES):
                on_progress(size - start, "")
                piece = file.read(min(_READ_BYTES, wanted.end - start))
                whole.update(piece)
                checksum.update(piece)
            return checksum.hexdigest()

        checksums, reached = {}, 0
        with self._path.open("rb") as file:
            for name in sorted(header, key=lambda name: header[name].byte_range):  # no format lets tensors overlap
                wanted = header[name].byte_range
                read_checksum(file, ByteRange(reached, wanted.start))  # the header, or padding
                checksums[name], reached = read_checksum(file, wanted), wanted.end
            read_checksum(file, ByteRange(reached, size))
        return _Digests(checksums, whole.hexdigest())

    def _save(self, digests: _Digests) -> None:
        try:
            write_atomically(self._entry, msgspec.json.encode(digests))
        except ModelError:
            logger.warning(
                "Cannot write to {}, so {} is hashed at every start. Set HF_HOME to a folder that can be written.",
                self._entry.parent,
                self._path,
            )

    @contextmanager
    def _host_lock(self, size: int, on_progress: OnProgress) -> Iterator[None]:
        """The lock only saves work, so hashing goes on without it if it cannot be had."""
        deadline = time.monotonic() + _MIN_WAIT_SECONDS + size / _MIN_HASH_RATE
        with ExitStack() as lock:
            while time.monotonic() < deadline:
                try:
                    self._entry.parent.mkdir(parents=True, exist_ok=True)
                    lock.enter_context(FileLock(self._entry.with_suffix(".lock"), timeout=TICK_SECONDS))
                except Timeout:
                    on_progress(size, "waiting for another worker on this host")
                    continue
                except (OSError, NotImplementedError):
                    pass
                break
            yield


class _LocalFile:
    """A file in a folder, or a whole one in the Hub's cache. Once it is hashed, reading other content is an error."""

    def __init__(self, name: str, path: Path, scheme: _Scheme, read_header: _ReadHeader) -> None:
        self._name = name
        self._read_header = read_header
        self._path = path
        self._scheme = scheme
        self._entry: _DigestCache | None = None
        self._digests: _Digests | None = None
        self._copy: BufferedRandom | None = None

    @cached_property
    def header(self) -> Header:
        with self._reading():
            return _read_local_header(self._path, self._read_header)

    def unhashed_bytes(self) -> int:
        """The bytes that `digests` would have to read."""
        with self._reading():
            return 0 if self._digests or _DigestCache(self._path, self._scheme).load() else self._path.stat().st_size

    def digests(self, on_progress: OnProgress = lambda remaining, stall: None) -> _Digests:
        if self._digests is None:
            with self._reading():
                self._entry = entry = _DigestCache(self._path, self._scheme)
                if self.header != _read_local_header(self._path, self._read_header):
                    raise changed_error(self._name)
                digests = entry.load()
                if digests is None or digests.checksums.keys() != self.header.tensors.keys():
                    entry.invalidate()
                    digests = entry.compute(self.header.tensors, on_progress)
            if digests is None:
                raise ModelError(f"{self._name} is being written to. Start the worker again once that has finished.")
            self._digests = digests
        return self._digests

    def keep_copy(self) -> None:
        """Reads from a copy from now on. That has no name, so it is gone with the process, however that ends."""
        try:
            cache_root().mkdir(parents=True, exist_ok=True)
            with ExitStack() as unless_whole, self._path.open("rb") as file:
                copy = unless_whole.enter_context(tempfile.TemporaryFile(dir=cache_root()))
                shutil.copyfileobj(file, copy)
                copy.flush()
                weakref.finalize(self, unless_whole.pop_all().close)
                self._copy = copy
        except OSError as error:
            logger.warning("Cannot keep a copy of {} ({}), so leave it as it is", self._name, summary(error))

    def read_into(self, buffer: memoryview, tensor: str) -> None:
        expected = self.digests().checksums[tensor]
        with self._reading(), nullcontext(self._copy) if self._copy else self._path.open("rb") as file:
            file.seek(self.header.tensors[tensor].byte_range.start)
            count = file.readinto(buffer)
        if count != buffer.nbytes or xxhash.xxh3_128_hexdigest(buffer) != expected:
            assert self._entry is not None
            self._entry.invalidate()
            raise changed_error(f"{tensor} in {self._name}")

    @contextmanager
    def _reading(self) -> Iterator[None]:
        try:
            yield
        except UnsupportedError as error:
            raise ModelError(f"Cannot serve {self._name}: {error}.") from error
        except (OSError, ValueError, msgspec.DecodeError) as error:
            raise ModelError(f"Cannot read {self._name} ({summary(error)}). Replace {self._path}.") from error


class WeightFile:
    """A remote file is read from its whole copy in the Hub's cache, if there is an intact one, or else by range."""

    def __init__(self, name: str, store: Path | RemoteFile, is_gguf: bool = False) -> None:
        self._name = name
        self._read_header: _ReadHeader = gguf.read_header if is_gguf else _read_safetensors
        self._remote = store if isinstance(store, RemoteFile) else None
        path = store if isinstance(store, Path) else store.whole
        scheme: _Scheme = "git" if self._remote and _GIT_HASH.fullmatch(self._remote.version) else "sha256"
        self._local = _LocalFile(name, path, scheme, self._read_header) if path else None

    @property
    def cache(self) -> RangeCache | None:
        """None while the whole file is on this disk."""
        return self._remote.ranges if self._remote and not self._local else None

    @property
    def header(self) -> Header:
        if self._local:
            with self._fall_back_to_ranges():
                return self._local.header
        return self._remote_header

    def unhashed_bytes(self) -> int:
        """The bytes that `hash` would have to read."""
        if self._local:
            with self._fall_back_to_ranges():
                return self._local.unhashed_bytes()
        return 0

    def hash(self, on_progress: OnProgress = lambda remaining, stall: None) -> None:
        """Pins a local file's content by hashing it. A whole copy of a remote file must have the Hub's hash."""
        if self._local:
            with self._fall_back_to_ranges():
                whole = self._local.digests(on_progress).whole
                if self._remote and whole != _expected_hash(self._remote, whole):
                    raise ModelError(f"{self._name} does not have the Hub's hash.")

    def keep_copy(self) -> None:
        """For a hashed file that may be overwritten or deleted. A remote one can be downloaded again."""
        if self._local and not self._remote:
            self._local.keep_copy()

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
            with self._fall_back_to_ranges():
                return _read_tensor(self._local.header.tensors[name], partial(self._local.read_into, tensor=name))
        assert self._remote is not None
        stored = self._remote_header.tensors[name]
        return _read_tensor(stored, partial(self._remote.ranges.read_into, wanted=stored.byte_range, fetch=download))

    @cached_property
    def _remote_header(self) -> Header:
        assert self._remote is not None
        ranges = self._remote.ranges
        try:
            return self._read_header(ranges.read, ranges.size)
        except UnsupportedError as error:
            raise ModelError(f"Cannot serve {self._name}: {error}.") from error
        except (ValueError, msgspec.DecodeError) as error:
            raise ModelError(
                f"Cannot read {self._name} ({summary(error)}). Delete {ranges.folder} to download it anew."
            ) from error

    @contextmanager
    def _fall_back_to_ranges(self) -> Iterator[None]:
        """If a remote file's whole copy fails, drops it and suppresses the error. A folder has no fallback."""
        try:
            yield
        except ModelError as error:
            if self._remote is None:
                raise
            cause = error.__cause__ or f"{self._remote.whole} is damaged"
            logger.warning("Not using {} from the Hub's cache ({}), but downloading what is needed", self._name, cause)
            self._local = None


def _expected_hash(remote: RemoteFile, found: str) -> str:
    """The hash that the server states. If a mirror states none, the hash that the copy had when it was first seen."""
    if _SHA256.fullmatch(remote.version) or _GIT_HASH.fullmatch(remote.version):
        return remote.version
    record = remote.ranges.folder / "whole.sha256"
    with suppress(OSError):
        return record.read_text()
    with suppress(ModelError):  # a cache may be read-only
        write_atomically(record, found.encode())
    return found


def hash_small_file(path: Path) -> str | None:
    """None if it cannot be read."""
    try:
        return hashlib.sha256(path.read_bytes()).hexdigest()
    except OSError:
        return None


def changed_error(what: str) -> FilesChanged:
    return FilesChanged(
        f"{what} has changed since this worker started, so it is no longer that of the model being served.",
        "Put the old files back and start this worker again, or restart all of the model's workers to serve the new.",
    )


def _read_tensor(stored: StoredTensor, read_into: Callable[[memoryview], None]) -> Tensor:
    tensor = torch.empty(stored.shape, dtype=stored.dtype)
    if stored.nbytes:
        read_into(tensor.view(-1).view(torch.uint8).numpy().data)
    return tensor
