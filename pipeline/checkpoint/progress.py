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

# Told the bytes of one file that are still to come, and why none are coming, if so. It may raise to give up.
Watcher = Callable[[int, str], None]


class Meter:
    def __init__(self, title: str, lacking: Mapping[str, int], report: Callable[[str], None], bar: Progress) -> None:
        self._title = title
        self._lacking = dict(lacking)  # by file
        self._total = sum(lacking.values())
        self._report = report
        self._bar = bar
        self._task = bar.add_task("", total=self._total)
        self._reported = self._logged = float("-inf")  # when
        self._said = (0, "")

    def update(self, file: str, lacking: int, holdup: str) -> None:
        self._lacking[file] = lacking
        done, now = self._total - sum(self._lacking.values()), time.monotonic()
        finished = done == self._total
        news = finished or holdup != self._said[1]
        if not news and now < self._reported + _REPORT_SECONDS and done < self._said[0] + _REPORT_SHARE * self._total:
            return
        if (done, holdup) == self._said and finished:
            return
        detail = f"{decimal(done)} of {decimal(self._total)}" + (f", {holdup}" if holdup else "")
        self._reported, self._said = now, (done, holdup)
        self._bar.update(self._task, completed=done, description=detail)
        if self._bar.disable and (finished or now >= self._logged + _LINE_SECONDS):
            self._logged = now
            logger.info("{}: {}", self._title, detail)
        self._report(detail)


@contextmanager
def metering(verb: str, model: str, lacking: Mapping[str, int], report: Callable[[str], None]) -> Iterator[Meter]:
    console = Console(stderr=True)
    text = TextColumn(verb + " {task.description}", markup=False)
    columns = text, BarColumn(), TransferSpeedColumn(), TimeRemainingColumn()
    with Progress(*columns, console=console, disable=not console.is_terminal) as bar:
        yield Meter(f"{verb} {model}", lacking, report, bar)
