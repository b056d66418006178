"""Cuts an input file into lines, a slice at a time."""

import io
from dataclasses import dataclass
from typing import IO

from msgspec import Struct

MAX_LINE_BYTES = 4 * 2**20
_SLICE_BYTES = 2**20


class Cursor(Struct, frozen=True):
    """The place after a line: in bytes, and that line's number."""

    offset: int = 0
    line: int = 0


@dataclass(frozen=True)
class Line:
    data: bytes | None  # None if it is too long to hold
    end: Cursor


@dataclass(frozen=True)
class Slice:
    lines: list[Line]  # those that are not blank
    end: Cursor
    last: bool


def read_slice(source: IO[bytes], at: Cursor, limit: int) -> Slice:
    """Up to `limit` lines from `source`, which stands at `at`."""
    # Latin-1 passes bytes through as they are. So only LF, CRLF and CR end a line, and a bad byte spoils only its own.
    text = io.TextIOWrapper(source, "latin-1", newline="")
    lines: list[Line] = []
    offset, number = at.offset, at.line
    while len(lines) < limit and offset - at.offset < _SLICE_BYTES:
        piece = text.readline(MAX_LINE_BYTES + 2)
        if not piece:
            return Slice(lines, Cursor(offset, number), last=True)
        offset, number = offset + len(piece), number + 1
        if len(piece.rstrip("\r\n")) > MAX_LINE_BYTES:
            while piece and piece[-1] not in "\r\n":
                piece = text.readline(_SLICE_BYTES)
                offset += len(piece)
            lines.append(Line(None, Cursor(offset, number)))
        # Files that were joined have a byte order mark at the start of each.
        elif (data := piece.encode("latin-1").removeprefix(b"\xef\xbb\xbf")).strip():
            lines.append(Line(data, Cursor(offset, number)))
    return Slice(lines, Cursor(offset, number), last=False)
