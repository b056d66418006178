"""Prompts in one column of a CSV file, as spreadsheets and people save it."""

import codecs
import csv
import io
import re
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

from ..console import CommandError
from .rows import CsvStyle, Row, Sheet, read_text, same_name

_DELIMITERS = ",;\t|"
_NO_DELIMITER = "\0"  # which `read_text` never lets through
_HEADER_WITHIN = 20  # lines; titles may come first
_EXCEL_HINT = re.compile(r"sep=.\s*")


@dataclass(frozen=True)
class _Header:
    line: int
    end: int  # its last line, since a quoted name may span several
    names: list[str]
    delimiter: str
    padded: bool  # typed by hand, with a space after each delimiter


def read_csv(path: Path, column: str) -> Sheet:
    text = read_text(path)
    csv.field_size_limit(2**31 - 1)
    lines = io.StringIO(text, newline="\n").readlines()
    header = _find_header(path, lines, column)
    exact = [index for index, name in enumerate(header.names) if name == column]
    places = exact or [index for index, name in enumerate(header.names) if same_name(name, column)]
    if len(places) > 1:
        raise CommandError(f"{path}, line {header.line}: {len(places)} columns are called {column!r}. Rename one.")
    names, remarks = _unique(header.names), []
    rows: list[Row] = []
    for line, cells in _records(path, lines, header):
        if cells is None:
            problem = "A quoted cell goes on after its closing quote. Quote the whole cell, and double its own quotes."
            rows.append(Row(line, {}, problem=problem))
        elif len(header.names) > 1 and [cell.strip() for cell in cells] == header.names:
            remarks.append(f"Line {line} repeats the header, and is left out.")
        elif any(cell.strip() for cell in cells):
            rows.append(_row(line, cells, names, places[0], header.delimiter))
    above = [line for line in lines[: header.line - 1] if line.strip(f"{_DELIMITERS} \n")]
    if not all(map(_EXCEL_HINT.fullmatch, above)):
        remarks.insert(0, f"The header is on line {header.line}. What is above it is left out.")
    # A spreadsheet may save empty columns beyond its last.
    spare = [n for n, given in zip(names, header.names, strict=True) if not given and not _used(n, rows)]
    for row in rows:
        for name in spare:
            row.fields.pop(name, None)
    with path.open("rb") as file:
        bom = file.read(3) == codecs.BOM_UTF8
    return Sheet(rows, CsvStyle(header.delimiter.replace(_NO_DELIMITER, ","), bom), remarks)


def _find_header(path: Path, lines: list[str], column: str) -> _Header:
    """The first line that names the column, and so also the delimiter: the one that sets that name apart."""
    for start in range(min(len(lines), _HEADER_WITHIN)):
        for header in _readings(lines, start):
            if any(same_name(name, column) for name in header.names) and _only_titles_above(header, lines):
                return header
    first = next((n for n, line in enumerate(lines) if line.strip() and not _EXCEL_HINT.fullmatch(line)), None)
    if first is None:
        raise CommandError(f"{path} holds no prompts.")
    found = ", ".join(repr(name[:40]) for name in _readings(lines, first)[0].names[:20])
    raise CommandError(
        f"{path} has no column called {column!r}. Line {first + 1} has {found}. "
        "Name the prompts' column with --column, or add a header line."
    )


def _only_titles_above(header: _Header, lines: list[str]) -> bool:
    """Under a line that is as full, it is rather a row in which a cell happens to hold the column's name."""
    above = csv.reader(lines[: header.line - 1], delimiter=header.delimiter)
    width = max(2, sum(map(bool, header.names)))
    return all(sum(bool(cell.strip()) for cell in cells) < width for cells in above)


def _readings(lines: list[str], start: int) -> list[_Header]:
    """A line as a header under each delimiter, those with the most names first."""
    headers = []
    for delimiter in _NO_DELIMITER + _DELIMITERS:  # under a lone name, a comma is part of the prompt
        reader = csv.reader(lines[start : start + _HEADER_WITHIN], delimiter=delimiter, skipinitialspace=True)
        names = [name.strip() for name in next(reader)]
        padded = 0 < lines[start].count(f"{delimiter} ") == lines[start].count(delimiter)
        headers.append(_Header(start + 1, start + reader.line_num, names, delimiter, padded))
    return sorted(headers, key=lambda header: -len(header.names))


def _records(path: Path, lines: list[str], header: _Header) -> Iterator[tuple[int, list[str] | None]]:
    """Each with the line that it starts on. None stands for one whose quotes are wrong."""
    reader = csv.reader(lines[header.end :], delimiter=header.delimiter, skipinitialspace=header.padded, strict=True)
    while (line := header.end + reader.line_num + 1) <= len(lines):
        try:
            yield line, next(reader)
        except csv.Error:
            if header.end + reader.line_num > line:  # it swallowed other rows, and where it should end is unknown
                raise CommandError(
                    f"{path}, line {line}: a quote opens a cell and is not closed properly. "
                    'Close it, and double any quote inside the cell ("").'
                ) from None
            yield line, None


def _row(line: int, cells: list[str], names: list[str], place: int, delimiter: str) -> Row:
    fields = dict.fromkeys(names, "") | dict(zip(names, cells, strict=False))
    prompt = fields[names[place]]
    if any(cell.strip() for cell in cells[len(names) :]):
        problem = f"It has {len(cells)} cells and the header has {len(names)}. Quote cells that hold {delimiter!r}."
        return Row(line, fields, problem=problem)
    if not prompt.strip():
        return Row(line, fields, problem=f"Its {names[place]!r} cell is empty.")
    return Row(line, fields, {"prompt": prompt})


def _unique(names: list[str]) -> list[str]:
    unique: list[str] = []
    for number, name in enumerate(names, 1):
        while not name or name in unique:
            name = f"{name or 'column'}_{number}"
        unique.append(name)
    return unique


def _used(name: str, rows: list[Row]) -> bool:
    return any(row.fields.get(name, "").strip() for row in rows)
