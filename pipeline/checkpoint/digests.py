"""The digests of a safetensors file on this disk, computed once and cached for as long as the file is unchanged.

The whole file's SHA-256 identifies it, as on the Hub. Each tensor also gets an XXH3 checksum in the same pass, so that
a load can check just what it reads, and quickly.
"""

import hashlib
import time
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import BinaryIO, Literal

import msgspec
import xxhash
from filelock import FileLock, Timeout
from loguru import logger

from ..errors import ModelError
from .header import ByteRange, StoredTensor
from .progress import Watcher
from .range_cache import cache_root, write_whole
from .source import TICK

Scheme = Literal["sha256", "git"]  # how the whole file is hashed. The Hub knows a file outside LFS by git's hash

_PIECE = 8 << 20
_SLOWEST_HASHING = 20e6  # bytes a second. A worker that is slower is taken to be frozen, and not waited for.
_LEAST_WAIT_SECONDS = 10.0


class Digests(msgspec.Struct, frozen=True):
    checksums: dict[str, str]  # by tensor
    whole: str


def checksum(data: memoryview) -> str:
    return xxhash.xxh3_128_hexdigest(data)


class DigestCache:
    """The entry for one state of one file. It is kept apart from the model, whose folder may be read-only."""

    def __init__(self, path: Path, scheme: Scheme) -> None:
        self._path = path
        self._scheme = scheme
        self._signature = _signature(path)
        key = hashlib.sha256(repr((path.resolve(), self._signature, scheme)).encode()).hexdigest()[:32]
        self._entry = cache_root() / "digests" / f"{key}.json"

    def recall(self) -> Digests | None:
        try:
            return msgspec.json.decode(self._entry.read_bytes(), type=Digests)
        except (OSError, msgspec.DecodeError):
            return None

    def compute(self, header: Mapping[str, StoredTensor], watch: Watcher) -> Digests | None:
        """One worker of a host does it, and the others wait. None if the file has changed meanwhile."""
        size = self._path.stat().st_size
        with self._turn(size, watch):
            if (digests := self.recall()) is None:
                with self._path.open("rb") as file:
                    digests = _hash(file, size, header, self._scheme, watch)
                if _signature(self._path) != self._signature:
                    return None
                self._keep(digests)
        watch(0, "")
        return digests

    def forget(self) -> None:
        """For a file that has changed without a change of its signature."""
        with suppress(OSError):
            self._entry.unlink()

    def _keep(self, digests: Digests) -> None:
        try:
            write_whole(self._entry, msgspec.json.encode(digests))
        except ModelError:
            logger.warning(
                "Cannot write to {}, so {} is hashed at every start. Set HF_HOME to a folder that can be written.",
                self._entry.parent,
                self._path,
            )

    @contextmanager
    def _turn(self, size: int, watch: Watcher) -> Iterator[None]:
        """The lock only saves work, so hashing goes on without it if it cannot be had."""
        deadline = time.monotonic() + _LEAST_WAIT_SECONDS + size / _SLOWEST_HASHING
        with ExitStack() as lock:
            while time.monotonic() < deadline:
                try:
                    self._entry.parent.mkdir(parents=True, exist_ok=True)
                    lock.enter_context(FileLock(self._entry.with_suffix(".lock"), timeout=TICK))
                except Timeout:
                    watch(size, "waiting for another worker on this host")
                    continue
                except (OSError, NotImplementedError):
                    pass
                break
            yield


def _signature(path: Path) -> tuple[int, ...]:
    """A copy can keep the size and mtime, but not the ctime. The device's number is left out: reboots change it."""
    found = path.stat()
    return found.st_ino, found.st_size, found.st_mtime_ns, found.st_ctime_ns


def _hash(file: BinaryIO, size: int, header: Mapping[str, StoredTensor], scheme: Scheme, watch: Watcher) -> Digests:
    whole = hashlib.sha1(b"blob %d\0" % size, usedforsecurity=False) if scheme == "git" else hashlib.sha256()

    def pieces(wanted: ByteRange) -> Iterator[bytes]:
        for start in range(*wanted, _PIECE):
            watch(size - start, "")
            piece = file.read(min(_PIECE, wanted.end - start))
            whole.update(piece)
            yield piece

    def checksum_of(wanted: ByteRange) -> str:
        fast = xxhash.xxh3_128()
        for piece in pieces(wanted):
            fast.update(piece)
        return fast.hexdigest()

    # The tensors follow the header with no gaps, as `read_header` has checked.
    ordered = sorted(header, key=lambda name: header[name].place)
    checksum_of(ByteRange(0, header[ordered[0]].place.start if ordered else size))
    checksums = {name: checksum_of(header[name].place) for name in ordered}
    return Digests(checksums, whole.hexdigest())
