"""A store for tests of the core's decisions. It is migrated once for them all, and not synced to disk."""

import tempfile
from contextlib import contextmanager
from functools import cache
from pathlib import Path

from sqlalchemy import event

from towline.coordinator.store.database import open_database


@cache
def _migrated():
    with tempfile.TemporaryDirectory() as folder:
        with open_database(Path(folder)) as engine:
            file = Path(engine.url.database)
        return file.name, file.read_bytes()


@contextmanager
def scratch_store(folder):
    """An empty SQLite store in `folder`, which exists."""
    name, content = _migrated()
    (folder / name).write_bytes(content)
    with open_database(folder) as engine:
        event.listen(engine, "checkout", lambda connection, *_: connection.execute("PRAGMA synchronous = OFF"))
        yield engine
