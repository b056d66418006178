"""Throughput, queue and time to first token: how they stand, and how they have lately gone."""

from collections.abc import Sequence
from dataclasses import dataclass
from math import ceil
from statistics import fmean

from rich.console import Console, ConsoleOptions, RenderableType, RenderResult
from rich.table import Table
from rich.text import Text

from .cluster_records import Sample

PLOTTED_SAMPLES = 45
_SMOOTHED_SAMPLES = 3  # tokens that nobody is reading come in lumps
_BARS = " ▁▂▃▄▅▆▇█"


class Load:
    def __init__(self, samples: Sequence[Sample], queue_length: int) -> None:
        self._samples = samples
        self._queue_length = queue_length
        self.throughput = fmean([sample.tokens_per_second for sample in samples[-_SMOOTHED_SAMPLES:]] or [0])
        waits = (sample.first_token_seconds for sample in reversed(samples))
        self._first_token = next((wait for wait in waits if wait is not None), None)

    def view(self) -> RenderableType:
        grid, samples = Table.grid(padding=(0, 2)), self._samples
        grid.add_column(style="bold", no_wrap=True)
        grid.add_column(min_width=15, no_wrap=True)  # so that the plots stay still
        grid.add_row("Throughput", self._rate, _Plot([sample.tokens_per_second for sample in samples]))
        grid.add_row("Queue", f"{self._queue_length:,} waiting", _Plot([sample.queue_length for sample in samples]))
        grid.add_row("First token", seconds(self._first_token), _Plot([s.first_token_seconds or 0 for s in samples]))
        return grid

    def line(self) -> str:
        return f"throughput {self._rate}, queue {self._queue_length}, first token {seconds(self._first_token)}"

    @property
    def _rate(self) -> str:
        return f"{self.throughput:,.{int(0 < self.throughput < 10)}f} tokens/s"


def seconds(value: float | None) -> str:
    if value is None:
        return "-"
    return f"{value:.1f} s" if value >= 1 else f"{value * 1000:.{int(value < 0.01)}f} ms"


@dataclass(frozen=True)
class _Plot:
    """As many of the newest values as fit."""

    values: Sequence[float]

    def __rich_console__(self, _: Console, options: ConsoleOptions) -> RenderResult:
        shown = self.values[-options.max_width :]
        top = max(shown, default=0) or 1
        yield Text("".join(_BARS[ceil(value / top * (len(_BARS) - 1))] for value in shown), "cyan")
