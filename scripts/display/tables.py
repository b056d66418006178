"""Tables whose cells are only ever text, and a job's answer laid out with them."""

import sys
from collections.abc import Iterable, Sequence
from typing import IO

from rich.console import Console, RenderableType
from rich.table import Table
from rich.text import Text

from ...client import Choice
from .plain import one_line

_UNLIMITED = 10_000


def console(file: IO[str] | None = None) -> Console:
    """Only a terminal has a width to fit."""
    width = None if (file or sys.stdout).isatty() else _UNLIMITED
    return Console(file=file, width=width, markup=False, emoji=False, highlight=False)


def show(view: RenderableType, file: IO[str] | None = None) -> None:
    screen = console(file)
    with screen.capture() as captured:
        screen.print(view)
    # Rich pads every line to the width of its table.
    print("\n".join(line.rstrip(" ") for line in captured.get().splitlines()), file=file, flush=True)


def table(headers: Sequence[str], rows: Iterable[Sequence[str | Text]], yielding: str | None = None) -> Table:
    """On a narrow screen one column gives way, by default the last, so that the others stay whole."""
    grid = Table(box=None, pad_edge=False, header_style="bold")
    for header in headers:
        grid.add_column(header, no_wrap=header != (yielding or headers[-1]), overflow="fold")
    for row in rows:
        grid.add_row(*(cell if isinstance(cell, Text) else Text(one_line(cell)) for cell in row))
    return grid


def token_table(choice: Choice) -> Table:
    rows = [
        (
            f'"{token.text}"',
            "" if token.logprob is None else f"{token.logprob:7.3f}",
            "  ".join(f'"{text}" {logprob:.2f}' for text, logprob in token.alternatives.items()),
        )
        for token in choice.tokens
    ]
    return table(("TOKEN", "LOGPROB", "LIKELIEST"), rows)
