"""Formats each row's answer for a .jsonl, .csv or .txt file."""

import csv
import io
import json
import re
from pathlib import Path
from typing import Any, Protocol

from ...client import Result
from ...client.records import Json
from ..console import CommandError
from .read_prompts import CsvStyle, PromptFile, Row

_ADDED = ("text", "finish_reason", "error", "reply")
_MESSAGE_FIELDS = ("reasoning_content", "tool_calls")  # added once an answer has them
_CLASH_PREFIX = "towline_"
# Legal in JSON, but some readers end a line at them, a terminal obeys them, or UTF-8 cannot hold them.
_ESCAPED_IN_JSON = re.compile(r"[\x7f-\x9f\u2028\u2029\ud800-\udfff]")
_ESCAPED_IN_TEXT = re.compile(r"[\\\n-\r\x1c-\x1e\x85\u2028\u2029]")
_FORMULA = re.compile(r"[\t\r]|\s*[-+=@\uff0b\uff0d\uff1d\uff20]")


class Format(Protocol):
    holds_reasoning: bool = True

    def heading(self) -> bytes:
        """Changes if an `entry` needed a new column. All that was written must then be written again."""

    def entry(self, row: Row, result: Result) -> bytes:
        """Ends with a newline."""


def choose_format(path: Path | None, prompts: PromptFile, whole_replies: bool, with_tools: bool) -> Format:
    match ".jsonl" if path is None else path.suffix.lower():
        case ".jsonl":
            return _JsonLines(_Columns(prompts, whole_replies))
        case ".csv":
            return _Csv(_Columns(prompts, whole_replies), prompts.style)
        case ".txt" if not (whole_replies or with_tools):
            return _Lines()
        case ".txt":
            unfit = "tool calls" if with_tools else "logprobs, token ids, several choices or --json"
            raise CommandError(f"{path} has no room for {unfit}. Use .jsonl or .csv.")
    raise CommandError(f"Cannot tell what format to give {path}. Its name must end in .jsonl, .csv or .txt.")


class _Columns:
    """The input's fields, then ours, which get a prefix if a name would clash."""

    def __init__(self, prompts: PromptFile, whole_replies: bool) -> None:
        self.kept = list(dict.fromkeys(name for row in prompts.rows for name in row.fields))
        self.added = list(_ADDED if whole_replies else _ADDED[:-1])
        self._taken = {name.casefold() for name in self.kept}
        while self._taken & {*self.added}:
            self.added = [_CLASH_PREFIX + name for name in self.added]
        self._prefix = self.added[0].removesuffix(_ADDED[0])

    def answer(self, result: Result) -> Json:
        if result.error is not None:
            return dict(zip(self.added, (None, None, result.error.message, None), strict=False))
        first = result.choices[0]
        answer = dict(zip(self.added, (first.text, first.finish_reason, None, result.reply), strict=False))
        return answer | {self._name(field): value for field, value in first.message.items() if field in _MESSAGE_FIELDS}

    def _name(self, field: str) -> str:
        """A clash renames only this column, so that the others' names do not depend on the answers."""
        name = self._prefix + field
        while name in self._taken:
            name = _CLASH_PREFIX + name
        return name


class _JsonLines(Format):
    def __init__(self, columns: _Columns) -> None:
        self._columns = columns

    def heading(self) -> bytes:
        return b""

    def entry(self, row: Row, result: Result) -> bytes:
        answer = _batch_answer(result) if row.batch_line else self._columns.answer(result)
        return f"{_json(row.fields | answer)}\n".encode()


class _Csv(Format):
    def __init__(self, columns: _Columns, style: CsvStyle | None) -> None:
        self._columns = columns
        self._from_csv = style is not None
        self._style = style or CsvStyle(",", bom=False)
        self._added = dict.fromkeys(columns.added)

    def heading(self) -> bytes:
        bom = "\ufeff".encode() if self._style.bom else b""
        return bom + self._record([*map(self._kept, self._columns.kept), *self._added])

    def entry(self, row: Row, result: Result) -> bytes:
        kept = [self._kept(row.fields.get(name)) for name in self._columns.kept]
        answer = self._columns.answer(result)
        self._added |= dict.fromkeys(answer)
        return self._record([*kept, *(_cell(answer.get(name)) for name in self._added)])

    def _kept(self, value: Any) -> str:
        """Cells of a CSV input are copied without escaping."""
        return (value or "") if self._from_csv else _cell(value)

    def _record(self, cells: list[str]) -> bytes:
        text = io.StringIO()
        # All quoted, since a spreadsheet may split at more delimiters than ours, and so start a cell inside an answer.
        csv.writer(text, delimiter=self._style.delimiter, quoting=csv.QUOTE_ALL).writerow(cells)
        return text.getvalue().encode(errors="backslashreplace")


class _Lines(Format):
    holds_reasoning = False

    def heading(self) -> bytes:
        return b""

    def entry(self, row: Row, result: Result) -> bytes:
        text = "" if result.error else result.text
        return _ESCAPED_IN_TEXT.sub(lambda match: match[0].encode("unicode_escape").decode(), text).encode() + b"\n"


def _batch_answer(result: Result) -> Json:
    """As a line of the output file of OpenAI's batch API."""
    response = result.reply and {"status_code": 200, "request_id": result.job_id, "body": result.reply}
    error = result.error and {"code": result.error.code, "message": result.error.message}
    return {"id": result.job_id, "response": response, "error": error}


def _cell(value: Any) -> str:
    """A spreadsheet runs a cell that looks like a formula, unless an apostrophe comes first."""
    if not isinstance(value, str):
        return "" if value is None else _json(value)
    return f"'{value}" if _FORMULA.match(value) else value


def _json(value: Any) -> str:
    return _ESCAPED_IN_JSON.sub(lambda match: f"\\u{ord(match[0]):04x}", json.dumps(value, ensure_ascii=False))
