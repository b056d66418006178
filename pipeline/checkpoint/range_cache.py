"""The download cache: byte ranges of remote files, kept on disk and shared by the workers of a host.

A range is appended to `START-END.part` under its own lock, and renamed once it is complete. `START-END.sum` holds the
number of bytes received and their checksum, computed in memory as they arrived. A part is verified before a download
resumes from it, and a complete range whenever it is read. A range without a checksum is not trusted.
"""

import hashlib
import os
import shutil
import struct
import time
import uuid
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import ExitStack, closing, contextmanager, suppress
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import TypeVar

import msgspec
from filelock import FileLock, Timeout
from huggingface_hub import constants
from loguru import logger
from rich.filesize import decimal
from xxhash import xxh3_128

from ..errors import ModelError, ModelUnavailable
from .progress import OnProgress
from .source import TICK_SECONDS, Backoff, ByteRange, Source, TransientError, heartbeat

_MAX_RANGES_PER_REQUEST = 64  # each holds a lock, and so a descriptor
_CHECKSUM_FILE = struct.Struct("<Q16s")  # a count of bytes, and their checksum
_NUM_READ_ATTEMPTS = 3  # of one range, each after a fresh download
_READ_BYTES = 8 << 20
_T = TypeVar("_T")


class RangeCache:
    def __init__(self, folder: Path, source: Source) -> None:
        self.folder = folder
        self.size = source.size
        self._source = source

    def read(self, wanted: ByteRange) -> bytes:
        buffer = bytearray(wanted.size)
        if buffer:
            self.read_into(memoryview(buffer), wanted, partial(self.fetch, [wanted]))
        return bytes(buffer)

    def read_into(self, buffer: memoryview, wanted: ByteRange, fetch: Callable[[], None]) -> None:
        """`fetch` is called to download the range if it is missing or damaged."""
        path = self._path(wanted)
        for _ in range(_NUM_READ_ATTEMPTS):
            if not self._is_cached(wanted):
                fetch()
            with suppress(OSError), path.open("rb") as file:
                if (file.readinto(buffer), xxh3_128(buffer).digest()) == self._stored_checksum(wanted):
                    return
            logger.warning("{} is damaged, so that part of {} is downloaded again", path, self._source.name)
            with writing(self.folder):
                path.unlink(missing_ok=True)
        raise ModelError(
            f"{path} does not read back as it was downloaded. Check the disk, or set HF_HOME to a folder on another."
        )

    def verify(self, wanted: ByteRange) -> None:
        """Downloads a range again if it is damaged. An intact one is never held whole in memory."""
        checksum = xxh3_128()
        with suppress(OSError), self._path(wanted).open("rb") as file:
            while piece := file.read(_READ_BYTES):
                heartbeat.get()()
                checksum.update(piece)
        if (wanted.size, checksum.digest()) != self._stored_checksum(wanted):
            self.read(wanted)

    def missing_bytes(self, ranges: Iterable[ByteRange]) -> int:
        return sum(each.size - self._num_partial_bytes(each) for each in ranges if not self._is_cached(each))

    def probe(self) -> None:
        """Checks access by reading one byte, with no retry."""
        try:
            list(self._source.read(ByteRange(0, 1)))
        except TransientError as error:
            raise ModelError(f"Cannot download {self._source.name} ({error}). Check the connection.") from error

    def fetch(self, ranges: Iterable[ByteRange], on_progress: OnProgress = lambda remaining, stall: None) -> None:
        """Returns when all are on the disk, whichever worker put them there."""
        missing, backoff = sorted(set(ranges)), Backoff(self._source.name)
        while missing := [each for each in missing if not self._is_cached(each)]:
            remaining = self.missing_bytes(missing)
            try:
                with ExitStack() as locks:
                    if run := self._lock_run(missing, locks):
                        self._download(run, self.missing_bytes(missing), on_progress)
                    else:
                        on_progress(remaining, "waiting for another worker on this host")
                        time.sleep(TICK_SECONDS)
            except TransientError as error:
                if self.missing_bytes(missing) < remaining:
                    backoff = Backoff(self._source.name)
                else:
                    stall = f"trying again after {error}"
                    backoff.wait(error, partial(on_progress, remaining, stall))
        on_progress(0, "")

    def _lock_run(self, missing: Sequence[ByteRange], locks: ExitStack) -> list[ByteRange]:
        """Locks the first run of adjacent ranges that no other worker is fetching, for one request."""
        run: list[ByteRange] = []
        with writing(self.folder):
            self.folder.mkdir(parents=True, exist_ok=True)
            for each in missing:
                if run and (len(run) == _MAX_RANGES_PER_REQUEST or each.start != run[-1].end):
                    break
                with ExitStack() as lock:
                    try:
                        lock.enter_context(FileLock(self._path(each, ".lock"), blocking=False))
                    except Timeout:
                        continue
                    if not self._is_cached(each) and not (run and self._num_partial_bytes(each)):
                        run.append(each)
                        locks.push(lock.pop_all())
        return run

    def _download(self, run: Sequence[ByteRange], remaining: int, on_progress: OnProgress) -> None:
        on_progress(remaining, "")
        begun = self._num_partial_bytes(run[0])
        kept, checksum = self._resume(run[0], partial(on_progress, remaining, ""))
        position, remaining = run[0].start + kept, remaining + begun - kept
        with closing(self._source.read(ByteRange(position, run[-1].end))) as chunks:
            chunk = b""
            for each in run:
                with ExitStack() as files:
                    with writing(self.folder):
                        mode = "r+b" if position > each.start else "wb"
                        sums = files.enter_context(self._path(each, ".sum").open(mode, buffering=0))
                        file = files.enter_context(self._path(each, ".part").open(mode, buffering=0))
                    file.seek(position - each.start)
                    while position < each.end:
                        chunk = chunk or next(chunks, b"")
                        if not chunk:
                            raise TransientError("an answer that ended early")
                        with writing(self.folder):
                            written = file.write(chunk[: each.end - position])
                            checksum.update(chunk[:written])
                            chunk, position, remaining = chunk[written:], position + written, remaining - written
                            if position == each.end:
                                self._finish(each, file.fileno())
                            os.pwrite(sums.fileno(), _CHECKSUM_FILE.pack(position - each.start, checksum.digest()), 0)
                        on_progress(remaining, "")
                checksum = xxh3_128()
            next(chunks, None)  # an answer that is read to its end leaves the connection open for the next

    def _resume(self, wanted: ByteRange, tick: Callable[[], None]) -> tuple[int, xxh3_128]:
        """How many bytes of an earlier attempt match their checksum, and the running checksum to continue."""
        count, checksum = self._num_partial_bytes(wanted), xxh3_128()
        for start in range(0, count, _READ_BYTES):
            with suppress(OSError), self._path(wanted, ".part").open("rb") as file:
                checksum.update(os.pread(file.fileno(), min(_READ_BYTES, count - start), start))
            tick()
        return (count, checksum) if (count, checksum.digest()) == self._stored_checksum(wanted) else (0, xxh3_128())

    def _finish(self, whole: ByteRange, descriptor: int) -> None:
        part = self._path(whole, ".part")
        try:
            os.fsync(descriptor)
            part.replace(self._path(whole))
        finally:
            part.unlink(missing_ok=True)  # after a failed fsync, any of its bytes may be wrong

    def _is_cached(self, wanted: ByteRange) -> bool:
        return _size(self._path(wanted)) == wanted.size == self._stored_checksum(wanted)[0]

    def _num_partial_bytes(self, wanted: ByteRange) -> int:
        """The bytes that an earlier attempt left in `.part`. 0 if none are left to request, so that it starts again."""
        count, size = self._stored_checksum(wanted)[0], _size(self._path(wanted, ".part"))
        return count if count <= size <= wanted.size and count < wanted.size else 0

    def _stored_checksum(self, wanted: ByteRange) -> tuple[int, bytes]:
        try:
            count, checksum = _CHECKSUM_FILE.unpack(self._path(wanted, ".sum").read_bytes())
        except (OSError, struct.error):
            return 0, b""
        return count, checksum

    def _path(self, wanted: ByteRange, suffix: str = "") -> Path:
        return self.folder / f"{wanted.start}-{wanted.end}{suffix}"


@dataclass(frozen=True)
class RemoteFile:
    """One version of a file on the Hub or in a bucket."""

    version: str  # equal only for equal content. The Hub's is a hash of the file
    ranges: RangeCache
    whole: Path | None = None  # a copy in the Hugging Face cache, which may be damaged


def _size(path: Path) -> int:
    try:
        return path.stat().st_size
    except OSError:
        return 0


def json_digest(value: object) -> str:
    """Names of cache folders and fingerprints are made of these, so it must never change."""
    return hashlib.sha256(msgspec.json.encode(value)).hexdigest()[:32]


def cache_root() -> Path:
    """Not in the Hub's own cache, whose tools would take a part for a damaged file."""
    return Path(constants.HF_ASSETS_CACHE) / "towline"


def check_disk_space(folder: Path, needed: int) -> None:
    with writing(folder):
        folder.mkdir(parents=True, exist_ok=True)
    if needed > (free := shutil.disk_usage(folder).free):
        raise ModelUnavailable(
            f"The weights need {decimal(needed)} more in {folder}, and its disk has {decimal(free)} free. "
            "Make room, or set HF_HOME to a folder on another disk."
        )


def read_record(path: Path, record_type: type[_T]) -> _T | None:
    """A JSON file of the cache. None if it is missing or damaged."""
    try:
        return msgspec.json.decode(path.read_bytes(), type=record_type)
    except (OSError, msgspec.DecodeError):
        return None


def write_atomically(path: Path, content: bytes) -> None:
    with writing(path.parent):
        path.parent.mkdir(parents=True, exist_ok=True)
        temporary = path.with_name(uuid.uuid4().hex)
        temporary.write_bytes(content)
        temporary.replace(path)


@contextmanager
def writing(folder: Path) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise ModelUnavailable(
            f"Cannot write the download to {folder} ({error.strerror or error}). Mend that, or set HF_HOME to a "
            "folder on another disk. What has arrived is kept."
        ) from error
