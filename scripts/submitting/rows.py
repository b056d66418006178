"""The rows of a file of prompts, whatever its format."""

from dataclasses import dataclass, field
from pathlib import Path

from ...client.records import Json
from ..console import CommandError


@dataclass(frozen=True)
class Row:
    line: int | None  # where it starts; None for a prompt from the command line
    fields: Json  # all that it held, to copy to the output
    request: Json = field(default_factory=dict)  # what it asks for, before the command's options are added
    problem: str | None = None  # why it cannot be sent
    batch_line: bool = False  # from a file for OpenAI's batch API


@dataclass(frozen=True)
class CsvStyle:
    """An output is saved as its input was, so that the same program opens both."""

    delimiter: str
    bom: bool


@dataclass(frozen=True)
class Sheet:
    rows: list[Row]
    style: CsvStyle | None = None
    remarks: list[str] = field(default_factory=list)  # how it was read, where its user might expect otherwise


def prompt_row(line: int | None, prompt: str) -> Row:
    return Row(line, {"prompt": prompt}, {"prompt": prompt})


def read_text(path: Path) -> str:
    """With every line end as a newline."""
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


def numbered_lines(text: str) -> list[tuple[int, str]]:
    """Those that are not blank. `splitlines` would also split at U+2028 and its like, inside a prompt."""
    lines = (line.removeprefix("\ufeff") for line in text.split("\n"))  # files joined with `cat` keep their BOMs
    return [(number, line) for number, line in enumerate(lines, 1) if line.strip()]


def same_name(first: str, second: str) -> bool:
    return first.strip().casefold() == second.strip().casefold()
