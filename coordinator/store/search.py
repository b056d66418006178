"""Finding jobs by their text, with the same result on both kinds of store."""

from collections.abc import Iterable
from functools import reduce
from typing import Any

from sqlalchemy import ColumnElement, LargeBinary, cast, func, literal, or_

from .schema import jobs

_WHITE_SPACE = " \t\n\r\f\u00a0\u202f\u2028\u2029\u3000"
_ID_CHARACTERS = 4  # a shorter part would be found in many ids by chance


def mentions(text: str, dialect: str) -> ColumnElement[bool]:
    """Whether it is a part of the job's id, or of its preview. In bytes, for either may hold NUL.

    The case of ASCII letters is ignored, and so is white space, which a list shows differently from how it was sent.
    """
    part = literal(text.translate(dict.fromkeys(map(ord, _WHITE_SPACE))).encode().lower(), LargeBinary)
    if dialect == "sqlite":
        in_preview = func.instr(cast(_folded(jobs.c.preview, _WHITE_SPACE), LargeBinary), part)
        in_id = func.instr(jobs.c.id, text.lower())
    else:
        preview = func.decode(_folded(func.encode(jobs.c.preview, "escape"), map(_escaped, _WHITE_SPACE)), "escape")
        in_preview = func.pg_catalog.position(preview, part)
        in_id = func.strpos(jobs.c.id, literal(text.lower(), jobs.c.id.type))
    return or_(in_preview > 0, in_id > 0) if len(text) >= _ID_CHARACTERS else in_preview > 0


def _folded(text: ColumnElement[Any], spaces: Iterable[str]) -> ColumnElement[Any]:
    lowered: ColumnElement[Any] = func.lower(text)
    return reduce(lambda folded, space: func.replace(folded, space, ""), spaces, lowered)


def _escaped(character: str) -> str:
    """As in PostgreSQL's escape format."""
    return character if character.isascii() else "".join(f"\\{byte:o}" for byte in character.encode())
