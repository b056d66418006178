"""Stored files, in chunks. Only the core's thread writes; any thread may read."""

import io
import secrets
import time
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import IO, Any

from sqlalchemy import ColumnElement, Connection, Engine, Integer, LargeBinary, Row, and_, cast, func, or_, select

from ..access import OPERATORS
from ..errors import ApiError, not_found
from .database import LOG_BYTES, free_bytes
from .errors import no_room
from .schema import batches, file_chunks, files, listed_for, owned_by

CHUNK_BYTES = 2**20
INLINE_BYTES = 2**18  # of JSON in a job's own row, all of which SQLite copies at each change
_SWEPT_AT_ONCE = 4  # chunks


def new_id(prefix: str) -> str:
    """Ids sort by age, so a page can start after one that is gone, and an index grows only at its end."""
    return f"{prefix}{time.time_ns() // 1000:014x}{secrets.token_hex(6)}"


def is_blob(stored: bytes) -> bool:
    """A job's row holds its request and its reply as JSON, or a long one as the id of an unlisted file: a blob."""
    return stored.startswith(b"file-")


@dataclass(frozen=True)
class File:
    id: str
    name: str  # only ever shown: no path on disk is made from it
    purpose: str
    size: int
    created: float
    expires: float | None
    owner: str = OPERATORS


class FileStore:
    """A file is deleted by expiring it. Users lose it at once, but its chunks stay while anything needs them."""

    def __init__(self, engine: Engine) -> None:
        self._engine = engine
        self._held: list[str] = []

    @contextmanager
    def hold(self, id: str) -> Iterator[None]:
        """Keeps `sweep` away during an upload or a download."""
        self._held.append(id)
        try:
            yield
        finally:
            self._held.remove(id)

    def require_room(self, size: int) -> None:
        """An upload that filled the disk would leave no room to write down its own removal."""
        with self._engine.connect() as db:
            free = free_bytes(db)
        if size + min(size, LOG_BYTES) > free:
            raise ApiError(no_room(f"{free / 2**20:.1f} MB are free, too few for a file of {size / 2**20:.1f} MB"))

    def begin(self, id: str) -> None:
        """It starts out expired, so that an upload that breaks off, or a crash, leaves nothing behind."""
        with self._engine.begin() as db:
            reserve(db, id, expires=0)

    def write(self, id: str, start: int, data: bytes) -> None:
        with self._engine.begin() as db:
            add_chunk(db, id, start, data)

    def finish(self, file: File) -> None:
        with self._engine.begin() as db:
            publish(db, file)

    def attach(self, id: str, job: str, now: float) -> None:
        """Makes it a blob, which stays for as long as the job that its `purpose` names."""
        with self._engine.begin() as db:
            db.execute(files.update().filter_by(id=id).values(purpose=job, created=now, expires=None))

    def discard(self, stored: bytes) -> None:
        """For a request or a reply that no job's row came to hold."""
        with self._engine.begin() as db:
            expire_blobs(db, [stored])

    def whole(self, stored: bytes) -> bytes:
        """The JSON that a job's row holds, or that it names."""
        return self.open(stored.decode(), 0).read() if is_blob(stored) else stored

    def delete(self, id: str, now: float, owner: str | None = None) -> None:
        self.find(id, now, owner)
        with self._engine.begin() as db:
            db.execute(files.update().filter_by(id=id).values(expires=0))

    def sweep(self, now: float) -> bool:
        """Deletes a few chunks of one expired file. Returns whether there was one."""
        in_use = select(batches.c.input_file).where(batches.c.active)
        expired = select(files.c.id).where(files.c.expires <= now, files.c.id.not_in(in_use))
        with self._engine.connect() as db:
            id = db.scalar(expired.where(files.c.id.not_in(list(self._held))).limit(1))
        if id is None:
            return False
        with self._engine.begin() as db:
            some = select(file_chunks.c.start).filter_by(file=id).limit(_SWEPT_AT_ONCE)
            if not db.execute(file_chunks.delete().filter_by(file=id).where(file_chunks.c.start.in_(some))).rowcount:
                db.execute(files.delete().filter_by(id=id))
            else:  # even if the clock goes back
                db.execute(files.update().filter_by(id=id).values(listed=False))
            return True

    def find(self, id: str, now: float, owner: str | None = None, param: str | None = None) -> File:
        """With an `owner`, the file of any other is not found."""
        with self._engine.connect() as db:
            row = db.execute(select(files).filter_by(id=id).where(_visible(now), owned_by(files, owner))).first()
        if row is None:
            raise not_found(f"There is no file {id!r}.", "file_not_found", param)
        return _file(row)

    def page(
        self,
        purpose: str | None,
        after: str | None,
        newest_first: bool,
        limit: int,
        now: float,
        owner: str | None = None,
    ) -> list[File]:
        query = listed_for(owner, select(files).where(_visible(now)), files.c.id, newest_first)
        if purpose is not None:
            query = query.filter_by(purpose=purpose)
        if after is not None:
            query = query.where(files.c.id < after if newest_first else files.c.id > after)
        with self._engine.connect() as db:
            return [_file(row) for row in db.execute(query.limit(limit))]

    def read(self, id: str, offset: int, most: int = 2**30) -> bytes:
        """From `offset` to the end of its chunk at most. Empty at the end of the file."""
        start = file_chunks.c.start
        part = func.substr(file_chunks.c.data, cast(offset - start + 1, Integer), most, type_=LargeBinary)
        query = select(part).where(file_chunks.c.file == id, start <= offset).order_by(start.desc()).limit(1)
        with self._engine.connect() as db:
            return db.scalar(query) or b""

    def open(self, id: str, offset: int) -> IO[bytes]:
        return io.BufferedReader(_Reader(self, id, offset))


class _Reader(io.RawIOBase):
    def __init__(self, store: FileStore, id: str, offset: int) -> None:
        self._store = store
        self._id = id
        self._offset = offset
        self._chunk = io.BytesIO()

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: Any) -> int:
        if not (count := self._chunk.readinto(buffer)):
            self._chunk = io.BytesIO(self._store.read(self._id, self._offset))
            count = self._chunk.readinto(buffer)
        self._offset += count
        return count


def reserve(db: Connection, id: str, expires: float | None) -> None:
    db.execute(files.insert().values(id=id, listed=False, name=b"", purpose="", size=0, created=0, expires=expires))


def add_chunk(db: Connection, id: str, start: int, data: bytes) -> None:
    db.execute(file_chunks.insert(), {"file": id, "start": start, "data": data})


def publish(db: Connection, file: File) -> None:
    described = (
        files.update().filter_by(id=file.id).values(name=file.name.encode(), purpose=file.purpose, owner=file.owner)
    )
    db.execute(described.values(listed=True, size=file.size, created=file.created, expires=file.expires))


def expire_blobs(db: Connection, stored: Iterable[bytes | None]) -> None:
    if ids := [each.decode() for each in stored if each and is_blob(each)]:
        db.execute(files.update().where(files.c.id.in_(ids)).values(expires=0))


def _visible(now: float) -> ColumnElement[bool]:
    return and_(files.c.listed, or_(files.c.expires.is_(None), files.c.expires > now))


def _file(row: Row[*tuple[Any, ...]]) -> File:
    return File(row.id, row.name.decode(), row.purpose, row.size, row.created, row.expires, row.owner)
