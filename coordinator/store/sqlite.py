"""The store as one file in a state folder."""

import math
import shutil
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any

from filelock import FileLock, Timeout
from sqlalchemy import URL, Connection, Engine, create_engine, event

from .errors import StoreError

LOG_BYTES = 8 * 2**20  # the write-ahead log is cut back to this


@contextmanager
def open_sqlite(folder: Path) -> Iterator[Engine]:
    with ExitStack() as stack:
        try:
            folder.mkdir(mode=0o700, parents=True, exist_ok=True)
            stack.enter_context(FileLock(folder / "lock", blocking=False))
        except Timeout:
            raise StoreError(f"Another coordinator is using {folder}. Stop it, or choose another --state.") from None
        except OSError as error:
            raise StoreError(f"Cannot keep state in {folder}: {error}") from error
        url = URL.create("sqlite", database=str(folder / "towline.db"))
        engine = create_engine(url, max_overflow=-1, logging_name=str(folder))
        stack.callback(engine.dispose)
        event.listen(engine, "connect", _configure)
        yield engine


def free_bytes(db: Connection) -> float:
    """On the disk and inside the file. Only a server's own machine knows how much it has."""
    if db.engine.name != "sqlite":
        return math.inf
    inside: int = db.exec_driver_sql(
        "SELECT freelist_count * page_size FROM pragma_freelist_count, pragma_page_size"
    ).scalar_one()
    return inside + shutil.disk_usage(db.engine.url.database or "").free


def _configure(connection: Any, _: Any) -> None:
    connection.execute("PRAGMA journal_mode = WAL")
    connection.execute("PRAGMA synchronous = FULL")  # an acknowledged job survives a power cut
    connection.execute(f"PRAGMA journal_size_limit = {LOG_BYTES}")
