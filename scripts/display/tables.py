"""Tables that fit the terminal's width. Cells are plain text, never Rich markup."""

import sys
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import IO

from rich.console import Console, ConsoleOptions, RenderableType, RenderResult
from rich.table import Table
from rich.text import Text

from ...client import Choice
from ..console import escape_line

_UNLIMITED = 10_000
_MIN_WRAPPED_WIDTH = 10
_GAP = 2


def console(file: IO[str] | None = None) -> Console:
    """Output that is not to a terminal is never wrapped."""
    width = None if (file or sys.stdout).isatty() else _UNLIMITED
    return Console(file=file, width=width, markup=False, emoji=False, highlight=False)


def show(view: RenderableType, file: IO[str] | None = None) -> None:
    screen = console(file)
    with screen.capture() as captured:
        screen.print(view)
    # Rich pads every line to the width of its table.
    print("\n".join(line.rstrip(" ") for line in captured.get().splitlines()), file=file, flush=True)


def table(headers: Sequence[str], rows: Iterable[Sequence[str | Text]], wrapping: str | None = None) -> RenderableType:
    """On a narrow screen only the `wrapping` column wraps, by default the last, so that the others stay whole."""
    cells = [[cell if isinstance(cell, Text) else Text(escape_line(cell)) for cell in row] for row in rows]
    return _Table(headers, cells, wrapping or headers[-1])


@dataclass(frozen=True)
class _Table:
    headers: Sequence[str]
    rows: Sequence[Sequence[Text]]
    wrapping: str

    def __rich_console__(self, _: Console, options: ConsoleOptions) -> RenderResult:
        if self._min_width() > options.max_width:  # Rich would cut figures short, and drop whole columns
            yield from map(self._labelled_row, self.rows)
            return
        grid = Table(box=None, pad_edge=False, header_style="bold")
        for header in self.headers:
            grid.add_column(header, no_wrap=header != self.wrapping, overflow="fold")
        for row in self.rows:
            grid.add_row(*row)
        yield grid

    def _min_width(self) -> int:
        widths = {
            header: max([len(header), *(row[column].cell_len for row in self.rows)])
            for column, header in enumerate(self.headers)
        }
        widths[self.wrapping] = min(widths[self.wrapping], _MIN_WRAPPED_WIDTH)
        return sum(widths.values()) + _GAP * (len(widths) - 1)

    def _labelled_row(self, row: Sequence[Text]) -> Text:
        named = (Text.assemble((header, "bold"), " ", cell) for header, cell in zip(self.headers, row, strict=True))
        return Text("  ").join(named)


def token_table(choice: Choice) -> RenderableType:
    rows = [
        (
            f'"{token.text}"',
            "" if token.logprob is None else f"{token.logprob:7.3f}",
            "  ".join(f'"{text}" {logprob:.2f}' for text, logprob in token.alternatives.items()),
        )
        for token in choice.tokens
    ]
    return table(("TOKEN", "LOGPROB", "LIKELIEST"), rows)
