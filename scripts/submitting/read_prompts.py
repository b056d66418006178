"""Reads a .txt, .jsonl or .csv file of prompts into rows.

A JSON line is a string, an object, or a line for OpenAI's batch API. CSV is read as spreadsheets and people save it.
"""

import codecs
import csv
import io
import json
import math
import re
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path

from ...client.records import Json
from ...coordinator.protocol.bodies import ChatBody, CompletionBody
from ..console import CommandError

_PROMPTS = ("prompt", "messages")
# Includes unsupported options, so that the coordinator refuses them by name and they are not silently ignored.
_OPTIONS = {*CompletionBody.model_fields, *ChatBody.model_fields, *ChatBody.neutral} - {*_PROMPTS}
_BATCH_URLS = ("/v1/completions", "/v1/chat/completions", "/completions", "/chat/completions")
_DELIMITERS = ",;\t|"
_NO_DELIMITER = "\0"  # which `_read_text` never lets through
_HEADER_WITHIN = 20  # lines; titles may come first
_EXCEL_HINT = re.compile(r"sep=.\s*")


@dataclass(frozen=True)
class Row:
    line: int | None  # where it starts; None for a prompt from the command line
    fields: Json  # all of its input fields, to copy to the output
    request: Json = field(default_factory=dict)  # its request, before the command's options are added
    problem: str | None = None  # why it cannot be sent
    batch_line: bool = False  # from a file for OpenAI's batch API


@dataclass(frozen=True)
class CsvStyle:
    """An output is saved as its input was, so that the same program opens both."""

    delimiter: str
    bom: bool


@dataclass(frozen=True)
class PromptFile:
    rows: list[Row]
    style: CsvStyle | None = None
    notices: list[str] = field(default_factory=list)  # anything surprising about how it was read


def prompt_row(line: int | None, prompt: str) -> Row:
    return Row(line, {"prompt": prompt}, {"prompt": prompt})


def read_prompts(path: Path, column: str | None) -> PromptFile:
    match path.suffix.lower():
        case ".csv":
            prompts = _read_csv(path, column or "prompt")
        case ".jsonl":
            prompts = _read_jsonl(path, column)
        case ".txt" if column is None:
            prompts = PromptFile([prompt_row(*line) for line in _numbered_lines(_read_text(path))])
        case ".txt":
            raise CommandError(f"{path} has no columns: each line is a prompt. Leave out --column.")
        case _:
            raise CommandError(f"Cannot tell the format of {path}. Its name must end in .txt, .jsonl or .csv.")
    if not prompts.rows:
        raise CommandError(f"{path} holds no prompts.")
    if all(row.problem for row in prompts.rows):
        raise CommandError(f"No row of {path} can be used. Line {prompts.rows[0].line}: {prompts.rows[0].problem}")
    return prompts


def _read_text(path: Path) -> str:
    """Converts every line ending to a newline."""
    remedy = 'Save it as UTF-8 (in a spreadsheet, as "CSV UTF-8").'
    try:
        text = path.read_text(encoding="utf-8-sig")
    except OSError as error:
        raise CommandError(f"Cannot read {path}: {error.strerror}.") from error
    except UnicodeDecodeError as error:
        line = error.object.count(b"\n", 0, error.start) + 1
        raise CommandError(f"{path}, line {line}: this is not UTF-8 text. {remedy}") from error
    if "\0" in text:
        line = text.count("\n", 0, text.index("\0")) + 1
        raise CommandError(f"{path}, line {line}: there is a NUL byte, so this is not UTF-8 text. {remedy}")
    return text


def _numbered_lines(text: str) -> list[tuple[int, str]]:
    """Skips blank lines. `splitlines` would also split inside a prompt, at U+2028 and similar characters."""
    lines = (line.removeprefix("\ufeff") for line in text.split("\n"))  # files joined with `cat` keep their BOMs
    return [(number, line) for number, line in enumerate(lines, 1) if line.strip()]


def _same_name(first: str, second: str) -> bool:
    return first.strip().casefold() == second.strip().casefold()


def _read_jsonl(path: Path, column: str | None) -> PromptFile:
    lines = _numbered_lines(_read_text(path))
    if lines and lines[0][1].strip() in ("[", "{", "[{"):
        # Some of its lines would pass for prompts.
        raise CommandError(
            f"{path}, line {lines[0][0]}: this JSON spans several lines. Put each prompt or object on one line, "
            "with no brackets around them and no commas between."
        )
    wanted = (column,) if column else _PROMPTS
    rows = [_jsonl_row(number, line, wanted) for number, line in lines]
    seen = dict.fromkeys(name for row in rows if not (row.problem or row.batch_line) for name in row.fields)
    extra = [
        name for name in seen if name not in _OPTIONS and not any(_same_name(name, w) for w in (*wanted, "prompt"))
    ]
    # A misspelt option looks like any other field, so say which are not options.
    return PromptFile(
        rows, notices=[f"Copied to the output, not sent to the model: {', '.join(extra)}"] if extra else []
    )


def _jsonl_row(number: int, line: str, wanted: tuple[str, ...]) -> Row:
    try:
        value = json.loads(line, strict=False)  # a tab inside a string can mean only a tab
    except json.JSONDecodeError as error:
        cause = f"{error.msg.removesuffix(' at')} at column {error.colno}"
        return Row(number, {}, problem=f"This is not valid JSON ({cause}).")
    except (ValueError, RecursionError):
        return Row(number, {}, problem="This JSON is nested too deeply, or has too long a number.")
    if isinstance(value, str):
        return prompt_row(number, value)
    if not isinstance(value, dict):
        return Row(number, {}, problem="Each line must be one JSON string or one object.")
    if "custom_id" in value and isinstance(value.get("body"), dict):
        return _batch_row(number, value)
    given = _clean_fields(value)
    names = [name for name in wanted if name in given] or [n for n in given if any(_same_name(n, w) for w in wanted)]
    if len(names) > 1:
        return Row(number, value, problem=f"It has both `{names[0]}` and `{names[1]}`. Choose one with --column.")
    if not names:
        missing = " or ".join(f"`{name}`" for name in wanted)
        return Row(number, value, problem=f"It has no {missing}. --column names the field that holds the prompt.")
    prompt = given.pop(names[0])
    chat = _same_name(names[0], "messages") or (isinstance(prompt, list) and any(isinstance(p, dict) for p in prompt))
    options = {name: field for name, field in given.items() if name in _OPTIONS}
    return Row(number, value, {"messages" if chat else "prompt": prompt} | options)


def _batch_row(number: int, line: Json) -> Row:
    url = line.get("url", _BATCH_URLS[0])
    problem = None if url in _BATCH_URLS else f"`url` must be {_BATCH_URLS[0]} or {_BATCH_URLS[1]}, not {url!r}."
    return Row(number, {"custom_id": line["custom_id"]}, _clean_fields(line["body"]), problem, batch_line=True)


def _clean_fields(fields: Json) -> Json:
    """Undoes how a data frame saves a column with gaps: 16.0 for 16, and null or NaN for a missing value."""
    return {
        name: int(field) if isinstance(field, float) and field.is_integer() else field
        for name, field in fields.items()
        if not (field is None or (isinstance(field, float) and math.isnan(field)))
    }


@dataclass(frozen=True)
class _Header:
    line: int
    end: int  # its last line, since a quoted name may span several
    names: list[str]
    delimiter: str
    padded: bool  # typed by hand, with a space after each delimiter


def _read_csv(path: Path, column: str) -> PromptFile:
    text = _read_text(path)
    csv.field_size_limit(2**31 - 1)
    lines = io.StringIO(text, newline="\n").readlines()
    header = _find_header(path, lines, column)
    exact = [index for index, name in enumerate(header.names) if name == column]
    indices = exact or [index for index, name in enumerate(header.names) if _same_name(name, column)]
    if len(indices) > 1:
        raise CommandError(f"{path}, line {header.line}: {len(indices)} columns are called {column!r}. Rename one.")
    names, notices = _unique(header.names), []
    rows: list[Row] = []
    for line, cells in _records(path, lines, header):
        if cells is None:
            problem = "A quoted cell goes on after its closing quote. Quote the whole cell, and double its own quotes."
            rows.append(Row(line, {}, problem=problem))
        elif len(header.names) > 1 and [cell.strip() for cell in cells] == header.names:
            notices.append(f"Line {line} repeats the header, and is left out.")
        elif any(cell.strip() for cell in cells):
            rows.append(_csv_row(line, cells, names, indices[0], header.delimiter))
    above = [line for line in lines[: header.line - 1] if line.strip(f"{_DELIMITERS} \n")]
    if not all(map(_EXCEL_HINT.fullmatch, above)):
        notices.insert(0, f"The header is on line {header.line}. What is above it is left out.")
    # A spreadsheet may save empty columns beyond its last.
    spare = [n for n, given in zip(names, header.names, strict=True) if not given and not _used(n, rows)]
    for row in rows:
        for name in spare:
            row.fields.pop(name, None)
    with path.open("rb") as file:
        bom = file.read(3) == codecs.BOM_UTF8
    return PromptFile(rows, CsvStyle(header.delimiter.replace(_NO_DELIMITER, ","), bom), notices)


def _find_header(path: Path, lines: list[str], column: str) -> _Header:
    """The header is the first line that names the column. The delimiter is the one that isolates that name."""
    for start in range(min(len(lines), _HEADER_WITHIN)):
        for header in _header_candidates(lines, start):
            if any(_same_name(name, column) for name in header.names) and _only_titles_above(header, lines):
                return header
    first = next((n for n, line in enumerate(lines) if line.strip() and not _EXCEL_HINT.fullmatch(line)), None)
    if first is None:
        raise CommandError(f"{path} holds no prompts.")
    found = ", ".join(repr(name[:40]) for name in _header_candidates(lines, first)[0].names[:20])
    raise CommandError(
        f"{path} has no column called {column!r}. Line {first + 1} has {found}. "
        "Name the prompts' column with --column, or add a header line."
    )


def _only_titles_above(header: _Header, lines: list[str]) -> bool:
    """If a line above has as many cells, this is a data row that happens to hold the column's name."""
    above = csv.reader(lines[: header.line - 1], delimiter=header.delimiter)
    width = max(2, sum(map(bool, header.names)))
    return all(sum(bool(cell.strip()) for cell in cells) < width for cells in above)


def _header_candidates(lines: list[str], start: int) -> list[_Header]:
    """Parses a line as a header with each delimiter. Those with the most names come first."""
    headers = []
    for delimiter in _NO_DELIMITER + _DELIMITERS:  # with a single column, a comma is part of the prompt
        reader = csv.reader(lines[start : start + _HEADER_WITHIN], delimiter=delimiter, skipinitialspace=True)
        names = [name.strip() for name in next(reader)]
        padded = 0 < lines[start].count(f"{delimiter} ") == lines[start].count(delimiter)
        headers.append(_Header(start + 1, start + reader.line_num, names, delimiter, padded))
    return sorted(headers, key=lambda header: -len(header.names))


def _records(path: Path, lines: list[str], header: _Header) -> Iterator[tuple[int, list[str] | None]]:
    """Yields each record's first line number and its cells, or None if its quoting is malformed."""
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


def _csv_row(line: int, cells: list[str], names: list[str], index: int, delimiter: str) -> Row:
    fields = dict.fromkeys(names, "") | dict(zip(names, cells, strict=False))
    prompt = fields[names[index]]
    if any(cell.strip() for cell in cells[len(names) :]):
        problem = f"It has {len(cells)} cells and the header has {len(names)}. Quote cells that hold {delimiter!r}."
        return Row(line, fields, problem=problem)
    if not prompt.strip():
        return Row(line, fields, problem=f"Its {names[index]!r} cell is empty.")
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
