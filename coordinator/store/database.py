"""Opens the database for one coordinator at a time and migrates it. SQLite's specifics are here too."""

import math
import os
import shutil
from collections.abc import Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager, suppress
from pathlib import Path
from typing import Any

from alembic import command
from alembic.config import Config
from alembic.util import CommandError
from filelock import FileLock, Timeout
from loguru import logger
from sqlalchemy import URL, Connection, Engine, create_engine, event
from sqlalchemy.exc import DBAPIError

from .errors import StoreError, as_outage, cause_of

LOG_BYTES = 8 * 2**20  # the write-ahead log is cut back to this
_PRIVATE = 0o600
_FILE = "towline.db"


@contextmanager
def open_database(folder: Path, url: str | None = None) -> Iterator[Engine]:
    """PostgreSQL if there is a `url`, and else SQLite in `folder`."""
    with _open_postgres(url) if url else open_sqlite(folder) as engine:
        engine.hide_parameters = True  # or a failed statement's traceback would quote prompts
        event.listen(engine, "handle_error", as_outage, retval=True)
        try:
            _migrate(engine)
            yield engine
        except DBAPIError as error:
            raise StoreError(f"Cannot keep state in {location_of(engine)}: {cause_of(error)}.") from None


def has_sqlite(folder: Path) -> bool:
    return os.path.exists(folder / _FILE)  # noqa: PTH110 (false for a folder that cannot be read, too)


def location_of(engine: Engine) -> str:
    """The database's folder, or its URL without the password."""
    return str(engine.logging_name)


def _open_postgres(url: str) -> AbstractContextManager[Engine]:
    if not url.startswith(("postgres://", "postgresql://")):
        raise StoreError("--database takes a URL like postgresql://USER@HOST/DATABASE. For SQLite, use --state.")
    try:
        from .postgres import open_postgres
    except ImportError as error:
        remedy = 'In Towline\'s folder, run: pip install ".[postgres]"'
        raise StoreError(f"--database needs psycopg ({cause_of(error)}). {remedy}") from None
    return open_postgres(url)


def _migrate(engine: Engine) -> None:
    config = Config()
    config.set_main_option("script_location", f"{__package__}:migrations")
    with engine.begin() as connection:
        if engine.name == "sqlite":
            connection.exec_driver_sql("BEGIN")  # its driver begins only before a change of rows
        config.attributes["connection"] = connection
        try:
            command.upgrade(config, "head")
        except CommandError as error:
            message = f"{location_of(engine)} was written by a newer Towline, or by another program. ({error})"
            raise StoreError(f"{message} Upgrade this one, or give it a store of its own.") from None


@contextmanager
def open_sqlite(folder: Path) -> Iterator[Engine]:
    with ExitStack() as stack:
        try:
            folder.mkdir(mode=0o700, parents=True, exist_ok=True)
            stack.enter_context(FileLock(folder / "lock", blocking=False))
            _make_private(folder / _FILE, folder / "lock")
        except Timeout:
            raise StoreError(f"Another coordinator is using {folder}. Stop it, or choose another --state.") from None
        except OSError as error:
            raise StoreError(f"Cannot keep state in {folder}: {error.strerror}. Choose another --state.") from error
        url = URL.create("sqlite", database=str(folder / _FILE))
        engine = create_engine(url, max_overflow=-1, logging_name=str(folder))
        stack.callback(engine.dispose)
        event.listen(engine, "connect", _configure)
        yield engine


def free_bytes(db: Connection) -> float:
    """On the disk and inside the file. Infinite for PostgreSQL, whose disk cannot be seen from here."""
    if db.engine.name != "sqlite":
        return math.inf
    inside: int = db.exec_driver_sql(
        "SELECT freelist_count * page_size FROM pragma_freelist_count, pragma_page_size"
    ).scalar_one()
    return inside + shutil.disk_usage(db.engine.url.database or "").free


def checkpoint(db: Connection) -> None:
    """Checkpoints the write-ahead log, which a commit would otherwise have to stop and do every so often."""
    if db.engine.name == "sqlite":
        db.exec_driver_sql("PRAGMA wal_checkpoint(PASSIVE)").all()


@contextmanager
def unsynced(engine: Engine) -> Iterator[Connection]:
    """A transaction that survives a crash, but that a power cut may undo until the next ordinary one."""
    with engine.connect() as db, ExitStack() as stack:
        if engine.name == "sqlite":
            db.exec_driver_sql("PRAGMA synchronous = NORMAL")
            stack.callback(db.exec_driver_sql, "PRAGMA synchronous = FULL")
            stack.callback(db.rollback)
            stack.callback(db.connection.rollback)  # a failed commit may stay open, and would block that setting
        yield db
        db.commit()


def _make_private(database: Path, lock: Path) -> None:
    """The folder may be one that others can read. SQLite gives the files that it adds the database's mode."""
    database = Path(os.path.realpath(database))  # they go beside the target of a link
    with suppress(FileExistsError):
        database.touch(_PRIVATE, exist_ok=False)
    for file in [lock, *(Path(f"{database}{suffix}") for suffix in ("", "-wal", "-shm", "-journal"))]:
        try:
            if file.is_file():
                file.chmod(_PRIVATE)
        except OSError as error:  # it is another user's, or its file system has no modes
            logger.warning("Cannot close {} to other users: {}.", file, error.strerror)


def _configure(connection: Any, _: Any) -> None:
    connection.execute("PRAGMA journal_mode = WAL")
    connection.execute("PRAGMA synchronous = FULL")  # an acknowledged job survives a power cut
    connection.execute(f"PRAGMA journal_size_limit = {LOG_BYTES}")
