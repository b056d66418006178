"""Byte ranges of a remote file, kept on disk, and shared by the workers of a host.

A range is appended to `START-END.part` under its own lock, and renamed once all of it is on the disk.
`START-END.sum` holds how many of its bytes have arrived and their checksum, taken in memory as they came. A part is
checked against it before a download resumes, and a whole range whenever it is read. A range without one is not trusted.
"""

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

from filelock import FileLock, Timeout
from huggingface_hub import constants
from loguru import logger
from rich.filesize import decimal
from xxhash import xxh3_128

from ..errors import ModelError
from .header import ByteRange
from .progress import Watcher
from .source import TICK, Interrupted, Retries, Source

_RUN = 64  # neighbouring ranges in one request; each holds a lock, and so a descriptor
_SUM = struct.Struct("<Q16s")  # a count of bytes, and their checksum
_READS = 3  # of one range, each after a fresh download
_PIECE = 8 << 20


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
        for _ in range(_READS):
            if not self._holds(wanted):
                fetch()
            with suppress(OSError), path.open("rb") as file:
                if (file.readinto(buffer), xxh3_128(buffer).digest()) == self._sum(wanted):
                    return
            logger.warning("{} is damaged, so that part of {} is downloaded again", path, self._source.name)
            with writing(self.folder):
                path.unlink(missing_ok=True)
        raise ModelError(
            f"{path} does not read back as it was downloaded. Check the disk, or set HF_HOME to a folder on another."
        )

    def lacking(self, ranges: Iterable[ByteRange]) -> int:
        return sum(each.size - self._begun(each) for each in ranges if not self._holds(each))

    def probe(self) -> None:
        """Asks the source, once, for a byte."""
        try:
            list(self._source.read(ByteRange(0, 1)))
        except Interrupted as error:
            raise ModelError(f"Cannot download {self._source.name} ({error}). Check the connection.") from error

    def fetch(self, ranges: Iterable[ByteRange], watch: Watcher = lambda lacking, holdup: None) -> None:
        """Returns when all are on the disk, whichever worker put them there."""
        missing, retries = sorted(set(ranges)), Retries(self._source.name)
        while missing := [each for each in missing if not self._holds(each)]:
            lacking = self.lacking(missing)
            try:
                with ExitStack() as locks:
                    if run := self._claim(missing, locks):
                        self._download(run, self.lacking(missing), watch)
                    else:
                        watch(lacking, "waiting for another worker on this host")
                        time.sleep(TICK)
            except Interrupted as error:
                if self.lacking(missing) < lacking:
                    retries = Retries(self._source.name)
                else:
                    holdup = f"trying again after {error}"
                    retries.wait(error, partial(watch, lacking, holdup))
        watch(0, "")

    def _claim(self, missing: Sequence[ByteRange], locks: ExitStack) -> list[ByteRange]:
        """Locks the first ranges that nobody else is fetching, as far as one request can bring them."""
        run: list[ByteRange] = []
        with writing(self.folder):
            self.folder.mkdir(parents=True, exist_ok=True)
            for each in missing:
                if run and (len(run) == _RUN or each.start != run[-1].end):
                    break
                with ExitStack() as lock:
                    try:
                        lock.enter_context(FileLock(self._path(each, ".lock"), blocking=False))
                    except Timeout:
                        continue
                    if not self._holds(each) and not (run and self._begun(each)):
                        run.append(each)
                        locks.push(lock.pop_all())
        return run

    def _download(self, run: Sequence[ByteRange], lacking: int, watch: Watcher) -> None:
        watch(lacking, "")
        begun = self._begun(run[0])
        kept, checksum = self._resume(run[0], partial(watch, lacking, ""))
        position, lacking = run[0].start + kept, lacking + begun - kept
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
                            raise Interrupted("an answer that ended early")
                        with writing(self.folder):
                            written = file.write(chunk[: each.end - position])
                            checksum.update(chunk[:written])
                            chunk, position, lacking = chunk[written:], position + written, lacking - written
                            if position == each.end:
                                self._finish(each, file.fileno())
                            os.pwrite(sums.fileno(), _SUM.pack(position - each.start, checksum.digest()), 0)
                        watch(lacking, "")
                checksum = xxh3_128()
            next(chunks, None)  # an answer that is read to its end leaves the connection open for the next

    def _resume(self, wanted: ByteRange, tick: Callable[[], None]) -> tuple[int, xxh3_128]:
        """How many bytes of an earlier attempt are sound, and the checksum to go on with."""
        count, checksum = self._begun(wanted), xxh3_128()
        for start in range(0, count, _PIECE):
            with suppress(OSError), self._path(wanted, ".part").open("rb") as file:
                checksum.update(os.pread(file.fileno(), min(_PIECE, count - start), start))
            tick()
        return (count, checksum) if (count, checksum.digest()) == self._sum(wanted) else (0, xxh3_128())

    def _finish(self, whole: ByteRange, descriptor: int) -> None:
        part = self._path(whole, ".part")
        try:
            os.fsync(descriptor)
            part.replace(self._path(whole))
        finally:
            part.unlink(missing_ok=True)  # after a failed fsync, any of its bytes may be wrong

    def _holds(self, wanted: ByteRange) -> bool:
        return _size(self._path(wanted)) == wanted.size == self._sum(wanted)[0]

    def _begun(self, wanted: ByteRange) -> int:
        """The bytes that an earlier attempt left, if it left some to ask for."""
        count, size = self._sum(wanted)[0], _size(self._path(wanted, ".part"))
        return count if count <= size <= wanted.size and count < wanted.size else 0

    def _sum(self, wanted: ByteRange) -> tuple[int, bytes]:
        try:
            count, checksum = _SUM.unpack(self._path(wanted, ".sum").read_bytes())
        except (OSError, struct.error):
            return 0, b""
        return count, checksum

    def _path(self, wanted: ByteRange, suffix: str = "") -> Path:
        return self.folder / f"{wanted.start}-{wanted.end}{suffix}"


@dataclass(frozen=True)
class Remote:
    """One version of a file on the Hub or in a bucket."""

    version: str  # equal only for equal content. The Hub's is a hash of the file
    ranges: RangeCache
    whole: Path | None = None  # a copy in the Hugging Face cache, which may be damaged


def _size(path: Path) -> int:
    try:
        return path.stat().st_size
    except OSError:
        return 0


# MERGED: The folder that downloads are kept in, and what the user is told when it cannot take them.


def cache_root() -> Path:
    """Not in the Hub's own cache, whose tools would take a part for a damaged file."""
    return Path(constants.HF_ASSETS_CACHE) / "towline"


def check_room(folder: Path, needed: int) -> None:
    with writing(folder):
        folder.mkdir(parents=True, exist_ok=True)
    if needed > (free := shutil.disk_usage(folder).free):
        raise ModelError(
            f"The weights need {decimal(needed)} more in {folder}, and its disk has {decimal(free)} free. "
            "Make room, or set HF_HOME to a folder on another disk."
        )


def write_whole(path: Path, content: bytes) -> None:
    """No other worker sees a part of it."""
    with writing(path.parent):
        path.parent.mkdir(parents=True, exist_ok=True)
        draft = path.with_name(uuid.uuid4().hex)
        draft.write_bytes(content)
        draft.replace(path)


@contextmanager
def writing(folder: Path) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise ModelError(
            f"Cannot write the download to {folder} ({error.strerror or error}). Mend that, or set HF_HOME to a "
            "folder on another disk. What has arrived is kept."
        ) from error
