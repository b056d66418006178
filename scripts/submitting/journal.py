"""The SQLite journal beside an output file. From it a rerun gets the answers so far, and finds unfinished jobs.

Every run rewrites the output from its start, so the output always matches the current input.
"""

import json
import sqlite3
import uuid
import zlib
from collections.abc import Iterator
from contextlib import closing, contextmanager
from pathlib import Path
from typing import BinaryIO

from ...client import Result
from ..console import CommandError

_SCHEMA = """
PRAGMA locking_mode = EXCLUSIVE;  -- held until this process ends, however it does
PRAGMA journal_mode = WAL;
PRAGMA synchronous = NORMAL;      -- what a power cut loses is found again by its idempotency key
BEGIN EXCLUSIVE;
CREATE TABLE IF NOT EXISTS run (id TEXT NOT NULL, default_model TEXT);
CREATE TABLE IF NOT EXISTS answers (key TEXT PRIMARY KEY, job TEXT NOT NULL, reply TEXT NOT NULL);
CREATE TABLE IF NOT EXISTS failures (key TEXT NOT NULL, job TEXT NOT NULL, PRIMARY KEY (key, job));
CREATE TABLE IF NOT EXISTS written (size INTEGER PRIMARY KEY, checksum INTEGER NOT NULL);
COMMIT;
"""


class Journal:
    """A row's `key` hashes everything that determines its answer, so a changed row finds nothing here."""

    def __init__(self, database: sqlite3.Connection, output: Path) -> None:
        self._database = database
        self._output = output
        self._size = self._checksum = 0
        if not output.exists() or self._one("SELECT id FROM run") is None:
            self.forget()

    def forget(self) -> None:
        with self._database as db:
            for table in ("run", "answers", "failures"):
                db.execute(f"DELETE FROM {table}")
            db.execute("INSERT INTO run (id) VALUES (?)", [uuid.uuid4().hex])

    @property
    def default_model(self) -> str | None:
        """The model for rows that name none."""
        model = self._one("SELECT default_model FROM run")
        return None if model is None else str(model)

    def set_default_model(self, model: str) -> None:
        with self._database as db:
            db.execute("UPDATE run SET default_model = ?", [model])

    def idempotency_key(self, key: str) -> str:
        """The same in every run, until the row's job is known to have failed, or its answer is discarded."""
        attempt = self._one("SELECT count(*) FROM failures WHERE key = ?", key)
        return f"{self._one('SELECT id FROM run')}-{key}-{attempt}"

    def has(self, key: str) -> bool:
        return self._one("SELECT 1 FROM answers WHERE key = ?", key) is not None

    def answer(self, key: str) -> Result | None:
        found = self._database.execute("SELECT job, reply FROM answers WHERE key = ?", [key]).fetchone()
        return None if found is None else Result(job_id=found[0], reply=json.loads(found[1]))

    def record(self, key: str, result: Result) -> None:
        with self._database as db:
            if result.reply is not None:
                reply = json.dumps(result.reply)
                db.execute("INSERT OR IGNORE INTO answers VALUES (?, ?, ?)", [key, result.job_id, reply])
            elif result.job_id is not None:
                db.execute("INSERT OR IGNORE INTO failures VALUES (?, ?)", [key, result.job_id])

    def discard(self, keys: list[str]) -> None:
        """Their jobs count as failed, so that the idempotency keys no longer find them."""
        rows = [[key] for key in keys]
        with self._database as db:
            db.executemany("INSERT OR IGNORE INTO failures SELECT key, job FROM answers WHERE key = ?", rows)
            db.executemany("DELETE FROM answers WHERE key = ?", rows)

    def wrote_output(self) -> bool:
        """Whether the output holds only what the last run wrote. Its last line may be truncated."""
        data = self._output.read_bytes()
        whole = data[: data.rfind(b"\n") + 1]
        if self._one("SELECT checksum FROM written WHERE size = ?", len(whole)) != zlib.crc32(whole):
            return False
        return data == whole or self._one("SELECT 1 FROM written WHERE size > ?", len(data)) is not None

    def start_output(self) -> BinaryIO:
        file = self._output.open("wb")
        self._forget_output()
        return file

    def rewind_output(self, file: BinaryIO) -> None:
        file.seek(0)
        file.truncate()
        self._forget_output()

    def _forget_output(self) -> None:
        self._size = self._checksum = 0
        with self._database as db:
            db.execute("DELETE FROM written")

    def will_write(self, data: bytes) -> None:
        """Records the checksum before the write, so that `wrote_output` holds even after a kill at any moment."""
        self._size, self._checksum = self._size + len(data), zlib.crc32(data, self._checksum)
        with self._database as db:
            db.execute("INSERT OR REPLACE INTO written VALUES (?, ?)", [self._size, self._checksum])

    def _one(self, query: str, *values: object) -> object:
        found = self._database.execute(query, values).fetchone()
        return None if found is None else found[0]


@contextmanager
def open_journal(output: Path, overwrite: bool) -> Iterator[Journal]:
    """Refuses an output that holds anything but an earlier run's answers, unless told to `overwrite` it."""
    path = output.with_name(f".{output.name}.towline")
    at_risk = output.is_file() and output.stat().st_size > 0 and not overwrite
    if at_risk and not path.exists():
        raise CommandError(f"{output} already exists. Choose another --output, or pass --overwrite.")
    try:
        with closing(sqlite3.connect(path, timeout=0)) as database:
            database.executescript(_SCHEMA)
            journal = Journal(database, output)
            if at_risk and not journal.wrote_output():
                raise CommandError(
                    f"{output} has been changed since Towline wrote it. Choose another --output, "
                    "or pass --overwrite, which loses those changes and keeps the answers."
                )
            yield journal
    except sqlite3.Error as error:
        if error.sqlite_errorcode == sqlite3.SQLITE_BUSY:
            raise CommandError(f"Another `towline submit` is writing {output}. Wait for it, or stop it.") from error
        remedy = " Delete it to start afresh." if error.sqlite_errorname in ("SQLITE_NOTADB", "SQLITE_CORRUPT") else ""
        raise CommandError(f"Cannot keep progress in {path}: {error}.{remedy}") from error
