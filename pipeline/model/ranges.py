"""Byte ranges of a remote file, kept on disk, and shared by the workers of a host.

A range is appended to `START-END.part` under its own lock, and renamed once all of it is on the disk. So a file with
the final name is whole, and a part is a true prefix, whenever its writer was killed.
"""

import os
import time
from collections.abc import Iterable, Sequence
from contextlib import ExitStack, closing
from dataclasses import dataclass
from functools import partial
from pathlib import Path

from filelock import FileLock, Timeout

from .disk import writing
from .errors import ModelError
from .header import ByteRange
from .meter import Watcher
from .source import TICK, Interrupted, Retries, Source

_RUN = 64  # neighbouring ranges in one request; each holds a lock, and so a descriptor


class RangeCache:
    def __init__(self, folder: Path, source: Source) -> None:
        self.folder = folder
        self.size = source.size
        self._source = source

    def locate(self, wanted: ByteRange) -> tuple[Path, int]:
        """The local file that holds these bytes, once they are fetched, and where they start in it."""
        return self._path(wanted), 0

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
        position = run[0].start + self._begun(run[0])
        watch(lacking, "")
        with closing(self._source.read(ByteRange(position, run[-1].end))) as chunks:
            chunk = b""
            for each in run:
                part = self._path(each, ".part")
                with writing(self.folder):
                    file = part.open("r+b" if position > each.start else "wb", buffering=0)
                with file:
                    file.seek(position - each.start)
                    while position < each.end:
                        chunk = chunk or next(chunks, b"")
                        if not chunk:
                            raise Interrupted("an answer that ended early")
                        with writing(self.folder):
                            written = file.write(chunk[: each.end - position])
                        chunk, position, lacking = chunk[written:], position + written, lacking - written
                        watch(lacking, "")
                    self._finish(each, file.fileno())
            next(chunks, None)  # an answer that is read to its end leaves the connection open for the next

    def _finish(self, whole: ByteRange, descriptor: int) -> None:
        part = self._path(whole, ".part")
        with writing(self.folder):
            try:
                os.fsync(descriptor)
                part.replace(self._path(whole))
            finally:
                part.unlink(missing_ok=True)  # after a failed fsync, any of its bytes may be wrong

    def _holds(self, wanted: ByteRange) -> bool:
        return _size(self._path(wanted)) == wanted.size

    def _begun(self, wanted: ByteRange) -> int:
        """The bytes to keep from an earlier attempt. One is always left to ask for."""
        size = _size(self._path(wanted, ".part"))
        return min(size, wanted.size - 1) if 0 < size <= wanted.size else 0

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
