"""`towline status --watch`: polls a report, through outages, and shows it live or as lines."""

import json
import math
import sys
import time
from collections.abc import Callable, Iterable, Iterator
from typing import Protocol

from rich.console import Group, RenderableType
from rich.live import Live
from rich.text import Text

from ...client import Unavailable
from ...client.records import Json
from ..console import INTERRUPTED, escape_line, note, unwind_on_signals
from .tables import console, show

_POLL_SECONDS = 0.5
_MEASURE_SECONDS = 10.0


class Report(Protocol):
    data: Json  # as the coordinator gave it
    exit_code: int | None  # None while there is more to watch
    active: bool  # whether there is work, without which measurements are noise

    def view(self) -> RenderableType: ...

    def lines(self) -> dict[str, str]:
        """A line for each worker, pipeline, job and so on, under a stable key, so that changes can be found."""

    def measurements(self) -> list[str]:
        """Lines that change at every poll, and so are printed only at intervals."""


# The latest report, and the outage if it is out of date.
Poll = tuple[Report, Unavailable | None]


class MeasurementTimer:
    """Measurements are due at the start, at intervals while there is work, and once after it."""

    def __init__(self) -> None:
        self._next = -math.inf
        self._owed = True

    def is_due(self, active: bool, now: float) -> bool:
        self._owed |= active
        if not self._owed or now < self._next:
            return False
        self._owed, self._next = active, now + _MEASURE_SECONDS
        return True


def watch_reports(fetch: Callable[[], Report], as_json: bool) -> int:
    """Returns the command's exit code. The first fetch has to succeed, so that a wrong URL is not watched for ever."""
    first = fetch()
    display = _json_lines if as_json else _live if sys.stdout.isatty() else _plain_lines
    try:
        last = display(_polls(first, fetch))
    except KeyboardInterrupt:
        return INTERRUPTED
    if not as_json:
        show(last.view())
    return last.exit_code or 0


def _polls(report: Report, fetch: Callable[[], Report]) -> Iterator[Poll]:
    yield report, None
    while report.exit_code is None:
        time.sleep(_POLL_SECONDS)
        try:
            report, outage = fetch(), None
        except Unavailable as error:
            outage = error
        yield report, outage


def _live(polls: Iterable[Poll]) -> Report:
    unwind_on_signals()  # or the terminal would be left on its alternate screen, with no cursor
    with Live(console=console(), auto_refresh=False, screen=True) as live:
        for report, outage in polls:
            heading = f"{outage} Trying again." if outage else f"{time.strftime('%H:%M:%S')}  Ctrl-C stops watching."
            live.update(
                Group(Text(escape_line(heading), "red" if outage else "dim"), Text(), report.view()), refresh=True
            )
    return report


def _plain_lines(polls: Iterable[Poll]) -> Report:
    printed: dict[str, str] = {}
    timer = MeasurementTimer()
    for report, outage in polls:
        coordinator = "coordinator not answering, trying again" if outage else "coordinator answering"
        lines = {"coordinator": coordinator} | report.lines()
        changed = [line for key, line in lines.items() if printed.get(key) != line]
        if not outage and timer.is_due(report.active, time.monotonic()):
            changed += report.measurements()
        for line in changed:
            print(time.strftime("%H:%M:%S"), escape_line(line), flush=True)
        printed = lines
    return report


def _json_lines(polls: Iterable[Poll]) -> Report:
    printed, was_out, timer = None, False, MeasurementTimer()
    for report, outage in polls:
        if outage and not was_out:
            note(f"{outage} Trying again.")
        lines = report.lines()
        if (not outage and timer.is_due(report.active, time.monotonic())) or lines != printed:
            print(json.dumps(report.data), flush=True)
        printed, was_out = lines, outage is not None
    return report
