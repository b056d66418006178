"""Shows how far a download or hashing has come: as a bar on a terminal, as log lines elsewhere, and in the status."""

import time
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager

from loguru import logger
from rich.console import Console
from rich.filesize import decimal
from rich.progress import BarColumn, Progress, TextColumn, TimeRemainingColumn, TransferSpeedColumn

_REPORT_SECONDS = 0.25
_REPORT_SHARE = 0.05
_LINE_SECONDS = 10.0

# Called with the bytes of one file that remain, and the reason for a stall or "". It may raise to cancel.
OnProgress = Callable[[int, str], None]


class _Meter:
    def __init__(self, title: str, remaining: Mapping[str, int], report: Callable[[str], None], bar: Progress) -> None:
        self._title = title
        self._remaining = dict(remaining)  # by file
        self._total = sum(remaining.values())
        self._report = report
        self._bar = bar
        self._task = bar.add_task("", total=self._total)
        self._reported = self._logged = float("-inf")  # times
        self._last = (0, "")

    def update(self, file: str, remaining: int, stall: str) -> None:
        self._remaining[file] = remaining
        done, now = self._total - sum(self._remaining.values()), time.monotonic()
        finished = done == self._total
        due = now >= self._reported + _REPORT_SECONDS or done >= self._last[0] + _REPORT_SHARE * self._total
        progressed = done != self._last[0] if finished else due
        if not progressed and stall == self._last[1]:
            return
        detail = f"{decimal(done)} of {decimal(self._total)}" + (f", {stall}" if stall else "")
        self._reported, self._last = now, (done, stall)
        self._bar.update(self._task, completed=done, description=detail)
        if self._bar.disable and (finished or now >= self._logged + _LINE_SECONDS):
            self._logged = now
            logger.info("{}: {}", self._title, detail)
        self._report(detail)


@contextmanager
def show_progress(
    verb: str, model: str, remaining: Mapping[str, int], report: Callable[[str], None]
) -> Iterator[_Meter]:
    console = Console(stderr=True)
    text = TextColumn(verb + " {task.description}", markup=False)
    columns = text, BarColumn(), TransferSpeedColumn(), TimeRemainingColumn()
    with Progress(*columns, console=console, disable=not console.is_terminal) as bar:
        yield _Meter(f"{verb} {model}", remaining, report, bar)
