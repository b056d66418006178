"""Reads a file of prompts by its extension."""

from pathlib import Path

from ..console import CommandError
from .read_csv import read_csv
from .read_jsonl import read_jsonl
from .rows import Sheet, numbered_lines, prompt_row, read_text


def read_prompts(path: Path, column: str | None) -> Sheet:
    match path.suffix.lower():
        case ".csv":
            sheet = read_csv(path, column or "prompt")
        case ".jsonl":
            sheet = read_jsonl(path, column)
        case ".txt" if column is None:
            sheet = Sheet([prompt_row(*line) for line in numbered_lines(read_text(path))])
        case ".txt":
            raise CommandError(f"{path} has no columns: each line is a prompt. Leave out --column.")
        case _:
            raise CommandError(f"Cannot tell the format of {path}. Its name must end in .txt, .jsonl or .csv.")
    if not sheet.rows:
        raise CommandError(f"{path} holds no prompts.")
    if all(row.problem for row in sheet.rows):
        raise CommandError(f"No row of {path} can be used. Line {sheet.rows[0].line}: {sheet.rows[0].problem}")
    return sheet
