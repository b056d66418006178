"""What is said when the store cannot be used."""

from sqlalchemy.exc import DBAPIError

from ..errors import Problem

# SQLite reports a quota or a limit on file size as a plain failure to write.
_NO_ROOM = {"SQLITE_FULL", "SQLITE_IOERR_WRITE", "SQLITE_IOERR_SHMSIZE", "53100"}


class StoreError(Exception):
    """The coordinator cannot run on this store."""


class Superseded(Exception):
    """The database is no longer as this coordinator left it, so what it remembers may be wrong."""


def cause_of(error: BaseException) -> str:
    """The driver's first line. SQLAlchemy's own text would quote users' data."""
    return str(getattr(error, "orig", error)).strip().partition("\n")[0].rstrip(".")


def store_problem(error: DBAPIError) -> Problem:
    if (getattr(error.orig, "sqlite_errorname", None) or getattr(error.orig, "sqlstate", None)) in _NO_ROOM:
        return no_room(cause_of(error))
    return Problem(503, f"The coordinator cannot use its store: {cause_of(error)}. Try again later.", "store_failed")


def no_room(cause: str) -> Problem:
    message = f"The coordinator cannot store this: its disk is full or failing ({cause}). Make room, then try again."
    return Problem(503, message, "store_full")
