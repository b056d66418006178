"""The store on a PostgreSQL server, which can restart, or be cut off, under a running coordinator.

Every connection shares an advisory lock that a new coordinator must first get alone, so none starts while another has
a connection. Every commit also replaces a random fencing token, the mark. A coordinator that reconnects to a mark that
it did not write has been superseded, and writes no more.
"""

import secrets
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import Any

import psycopg
from psycopg.conninfo import conninfo_to_dict
from sqlalchemy import Engine, create_engine, event
from sqlalchemy.engine import ExceptionContext

from .errors import StoreError, Superseded, cause_of

_LOCK = int.from_bytes(b"towline")
_IN_DOUBT_SECONDS = 30  # for which a commit whose answer was lost waits for the server, to learn its outcome
# Each side gives up on a silent other within half a minute. The server then frees a dead coordinator's lock.
_CLIENT_SETTINGS = {"connect_timeout": 5, "keepalives_idle": 10, "keepalives_interval": 5, "tcp_user_timeout": 25_000}
_SERVER_SETTINGS = "SET tcp_keepalives_idle = 10; SET tcp_keepalives_interval = 5; SET tcp_user_timeout = 25000"


@contextmanager
def open_postgres(url: str) -> Iterator[Engine]:
    given = _parse(url)
    host = ":".join(str(given[part]) for part in ("host", "port") if part in given)
    location = f"postgresql://{host}/{given.get('dbname', '')}"
    ownership = _Ownership(_CLIENT_SETTINGS | {"application_name": "towline", "client_encoding": "UTF8"} | given)
    engine = create_engine("postgresql+psycopg://", creator=ownership.connect, max_overflow=32, logging_name=location)
    event.listen(engine, "handle_error", _reconnect_if_read_only)
    try:
        with ownership.begin():
            engine.pool.connect().close()  # it stays in the pool, and holds the lock from here on
    except psycopg.errors.LockNotAvailable:
        raise StoreError(f"Another coordinator is using {location}. Stop it, or choose another --database.") from None
    except psycopg.errors.ReadOnlySqlTransaction as error:
        advice = "Give --database the primary rather than a standby, or turn off default_transaction_read_only."
        raise StoreError(f"Cannot keep state in {location}: it is read-only ({cause_of(error)}). {advice}") from None
    except psycopg.Error as error:
        advice = "Check that the server is up, and the user, password and database in --database."
        raise StoreError(f"Cannot keep state in {location}: {cause_of(error)}. {advice}") from None
    try:
        yield engine
    finally:
        engine.dispose()


def _reconnect_if_read_only(context: ExceptionContext) -> None:
    """A session can stay read-only after the cause has gone, and after a failover the name leads to another server."""
    if isinstance(context.original_exception, psycopg.errors.ReadOnlySqlTransaction):
        context.is_disconnect = True


def _parse(url: str) -> dict[str, Any]:
    """An unescaped character puts part of the password where errors would quote it, so no error repeats the URL."""
    with suppress(psycopg.Error, UnicodeError):
        given = conninfo_to_dict(url)
        if not any("@" in str(given.get(part)) for part in ("host", "port", "dbname")):
            return given
    raise StoreError(
        "--database is not a URL like postgresql://USER:PASSWORD@HOST:PORT/DATABASE. "
        "In a password write @ as %40, / as %2F and % as %25, or put it in PGPASSWORD."
    )


class _Superseded(psycopg.OperationalError, Superseded):
    def __init__(self) -> None:
        super().__init__("another coordinator has used the database, or it is not as this one left it")


class _Connection(psycopg.Connection[Any]):
    ownership: "_Ownership"

    def commit(self) -> None:
        self.ownership.commit(self)


class _Ownership:
    """One coordinator's exclusive ownership of the database."""

    def __init__(self, settings: dict[str, Any]) -> None:
        self._settings = settings
        self._mark = secrets.randbits(63)
        self._marking = threading.Lock()

    @contextmanager
    def begin(self) -> Iterator[None]:
        with self._open() as db:
            if (encoding := db.info.parameter_status("server_encoding")) != "UTF8":
                raise StoreError(f"The database's encoding is {encoding}. Make one with: createdb -E UTF8 -T template0")
            db.execute("SET lock_timeout = '2s'")  # the connections of one that was just killed take a moment to go
            db.execute("SELECT pg_advisory_lock(%s)", [_LOCK])
            with db.transaction():
                db.execute("CREATE TABLE IF NOT EXISTS towline_owner (mark bigint NOT NULL)")
                db.execute("DELETE FROM towline_owner")
                db.execute("INSERT INTO towline_owner VALUES (%s)", [self._mark])
            db.execute("SELECT pg_advisory_lock_shared(%s)", [_LOCK])
            db.execute("SELECT pg_advisory_unlock(%s)", [_LOCK])
            yield

    def connect(self) -> _Connection:
        db = _Connection.connect(**self._settings, autocommit=True, prepare_threshold=None)
        try:
            db.execute(_SERVER_SETTINGS)
            db.execute("SELECT pg_advisory_lock_shared(%s)", [_LOCK])
            with self._marking:
                if db.execute("SELECT mark FROM towline_owner").fetchone() != (self._mark,):
                    raise _Superseded
        except BaseException:
            db.close()
            raise
        db.ownership, db.autocommit = self, False
        return db

    def commit(self, db: _Connection) -> None:
        """The core takes an error to mean that nothing was written, so a lost answer is not yet an error."""
        with self._marking:
            mark = secrets.randbits(63)
            if not db.execute("UPDATE towline_owner SET mark = %s WHERE mark = %s", [mark, self._mark]).rowcount:
                db.close()
                raise _Superseded
            try:
                psycopg.Connection.commit(db)
            except psycopg.OperationalError:
                if not (db.broken and self._has_committed(mark)):
                    raise
            self._mark = mark

    def _has_committed(self, mark: int) -> bool:
        """If the server stays away and the commit did land, `connect` will find a mark that it does not know."""
        deadline = time.monotonic() + _IN_DOUBT_SECONDS
        while time.monotonic() < deadline:
            with suppress(psycopg.OperationalError), self._open() as db:
                db.execute("SET lock_timeout = '2s'")  # the row is locked for as long as that commit is undecided
                return db.execute("SELECT mark FROM towline_owner FOR SHARE").fetchone() == (mark,)
            time.sleep(0.2)
        return False

    def _open(self) -> psycopg.Connection[Any]:
        return psycopg.connect(**self._settings, autocommit=True)
