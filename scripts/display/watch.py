"""`towline status --watch`: a report fetched over and over, through outages."""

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
from ..console import INTERRUPTED, unwind_on_signals
from .plain import note, one_line
from .tables import console, show

_LOOK_SECONDS = 0.5
_MEASURE_SECONDS = 10.0


class Report(Protocol):
    data: Json  # as the coordinator gave it
    exit_code: int | None  # None while there is more to watch
    active: bool  # so its measurements are more than noise

    def view(self) -> RenderableType: ...

    def lines(self) -> dict[str, str]:
        """One line for each thing in it, under a key that stays the same while the thing changes."""

    def measurements(self) -> list[str]:
        """Lines that are never quite the same twice."""


# The latest report, and the outage if it is out of date.
Look = tuple[Report, Unavailable | None]


class Pacer:
    """Says when measurements are due: at first, now and then while there is work, and once more after it."""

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
        last = display(_looks(first, fetch))
    except KeyboardInterrupt:
        return INTERRUPTED
    if not as_json:
        show(last.view())
    return last.exit_code or 0


def _looks(report: Report, fetch: Callable[[], Report]) -> Iterator[Look]:
    yield report, None
    while report.exit_code is None:
        time.sleep(_LOOK_SECONDS)
        try:
            report, outage = fetch(), None
        except Unavailable as error:
            outage = error
        yield report, outage


def _live(looks: Iterable[Look]) -> Report:
    unwind_on_signals()  # or the terminal would be left on its other screen, with no cursor
    with Live(console=console(), auto_refresh=False, screen=True) as live:
        for report, outage in looks:
            heading = f"{outage} Trying again." if outage else f"{time.strftime('%H:%M:%S')}  Ctrl-C stops watching."
            live.update(Group(Text(one_line(heading), "red" if outage else "dim"), Text(), report.view()), refresh=True)
    return report


def _plain_lines(looks: Iterable[Look]) -> Report:
    told: dict[str, str] = {}
    pacer = Pacer()
    for report, outage in looks:
        coordinator = "coordinator not answering, trying again" if outage else "coordinator answering"
        lines = {"coordinator": coordinator} | report.lines()
        news = [line for key, line in lines.items() if told.get(key) != line]
        if not outage and pacer.is_due(report.active, time.monotonic()):
            news += report.measurements()
        for line in news:
            print(time.strftime("%H:%M:%S"), one_line(line), flush=True)
        told = lines
    return report


def _json_lines(looks: Iterable[Look]) -> Report:
    told, was_out, pacer = None, False, Pacer()
    for report, outage in looks:
        if outage and not was_out:
            note(f"{outage} Trying again.")
        lines = report.lines()
        if (not outage and pacer.is_due(report.active, time.monotonic())) or lines != told:
            print(json.dumps(report.data), flush=True)
        told, was_out = lines, outage is not None
    return report
