"""Opening the store: one coordinator at a time, with its tables brought up to date."""

from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager
from pathlib import Path

from alembic import command
from alembic.config import Config
from alembic.util import CommandError
from sqlalchemy import Engine, event
from sqlalchemy.exc import DBAPIError

from .errors import StoreError, as_outage, cause_of
from .sqlite import open_sqlite

__all__ = ["StoreError", "open_database", "place_of"]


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
            raise StoreError(f"Cannot keep state in {place_of(engine)}: {cause_of(error)}.") from None


def place_of(engine: Engine) -> str:
    """Its folder, or its URL without the password."""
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
            message = f"{place_of(engine)} was written by a newer Towline, or by another program. ({error})"
            raise StoreError(f"{message} Upgrade this one, or give it a store of its own.") from None
