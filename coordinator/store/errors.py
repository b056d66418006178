"""Errors of the store, and which of the drivers' errors count as an outage."""

from sqlalchemy.engine import ExceptionContext
from sqlalchemy.exc import DBAPIError, OperationalError

from ..errors import Problem

# SQLite reports a quota or a limit on file size as a plain failure to write.
_NO_ROOM = {"SQLITE_FULL", "SQLITE_IOERR_WRITE", "SQLITE_IOERR_SHMSIZE", "53100"}
# The store's own troubles, which the drivers class with a program's mistakes: a read-only server, a privilege that was
# revoked, a transaction that the server timed out, and damage. Each is the start of a name or of an SQLSTATE.
_OUTAGES = ("25006", "42501", "25P03", "25P04", "XX", "SQLITE_CORRUPT", "SQLITE_NOTADB")


class StoreError(Exception):
    """The coordinator cannot run on this store."""


class Superseded(Exception):
    """The database is no longer as this coordinator left it, so what it remembers may be wrong."""


def cause_of(error: BaseException) -> str:
    """The driver's first line. SQLAlchemy's own text would quote users' data."""
    return str(getattr(error, "orig", error)).strip().partition("\n")[0].rstrip(".")


def as_outage(context: ExceptionContext) -> OperationalError | None:
    """Reclassifies an outage as `OperationalError`, which requests answer with a 503 and background work waits out."""
    error = context.original_exception
    if _code_of(error).startswith(_OUTAGES):
        return OperationalError(context.statement, None, error, connection_invalidated=context.is_disconnect)
    return None


def store_problem(error: DBAPIError) -> Problem:
    if _code_of(error.orig) in _NO_ROOM:
        return no_room(cause_of(error))
    return Problem(503, f"The coordinator cannot use its store: {cause_of(error)}. Try again later.", "store_failed")


def no_room(cause: str) -> Problem:
    message = f"The coordinator cannot store this: its disk is full or failing ({cause}). Make room, then try again."
    return Problem(503, message, "store_full")


def _code_of(error: BaseException | None) -> str:
    return getattr(error, "sqlite_errorname", None) or getattr(error, "sqlstate", None) or ""
