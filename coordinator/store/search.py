"""Finding jobs by their text, with the same result on both kinds of store."""

from sqlalchemy import ColumnElement, LargeBinary, cast, func, literal, or_

from .schema import jobs


def mentions(text: str, dialect: str) -> ColumnElement[bool]:
    """It is the job's id, or in its preview whatever the case of ASCII letters. In bytes, for either may hold NUL."""
    part = literal(text.encode().lower(), LargeBinary)
    if dialect == "sqlite":
        place = func.instr(cast(func.lower(jobs.c.preview), LargeBinary), part)
    else:
        place = func.pg_catalog.position(func.decode(func.lower(func.encode(jobs.c.preview, "escape")), "escape"), part)
    return or_(jobs.c.id == text, place > 0)
