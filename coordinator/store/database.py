"""Opening a state folder: one coordinator at a time, with its tables brought up to date."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any

from alembic import command
from alembic.config import Config
from alembic.util import CommandError
from filelock import FileLock, Timeout
from sqlalchemy import URL, Engine, create_engine, event
from sqlalchemy.exc import DBAPIError


class StoreError(Exception):
    """The state folder cannot be used."""


@contextmanager
def open_database(folder: Path) -> Iterator[Engine]:
    with ExitStack() as stack:
        try:
            folder.mkdir(mode=0o700, parents=True, exist_ok=True)
            stack.enter_context(FileLock(folder / "lock", blocking=False))
            engine = _sqlite(folder / "towline.db")
            stack.callback(engine.dispose)
            _migrate(engine)
        except Timeout:
            raise StoreError(f"Another coordinator is using {folder}. Stop it, or choose another --state.") from None
        except CommandError as error:
            raise StoreError(f"{folder} was written by a newer Towline. Upgrade this one. ({error})") from error
        except (OSError, DBAPIError) as error:
            raise StoreError(f"Cannot keep state in {folder}: {getattr(error, 'orig', error)}") from error
        yield engine


def _sqlite(path: Path) -> Engine:
    engine = create_engine(URL.create("sqlite", database=str(path)))

    @event.listens_for(engine, "connect")
    def configure(connection: Any, _: Any) -> None:
        connection.isolation_level = None  # the driver's own transactions would leave out schema changes
        connection.execute("PRAGMA journal_mode = WAL")
        connection.execute("PRAGMA synchronous = FULL")  # an acknowledged job survives a power cut

    event.listen(engine, "begin", lambda connection: connection.exec_driver_sql("BEGIN"))
    return engine


def _migrate(engine: Engine) -> None:
    config = Config()
    config.set_main_option("script_location", f"{__package__}:migrations")
    with engine.begin() as connection:
        config.attributes["connection"] = connection
        command.upgrade(config, "head")
