"""`towline models`: the list of models, and how far one has come, as bars on a terminal and as lines elsewhere."""

import math
import sys
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass

import msgspec
from rich.console import Group, RenderableType
from rich.live import Live
from rich.text import Text

from ...client.records import Json
from ..console import escape_line, note, unwind_on_signals
from .tables import console, table

_BAR_CELLS = 20
_LINE_SECONDS = 5.0  # between two lines on a worker of which only the figures change


@dataclass(frozen=True)
class _Worker:
    id: str
    state: str
    detail: str
    progress: float | None

    @property
    def bar(self) -> str:
        if self.progress is None:
            return ""
        return f"{'━' * int(self.progress * _BAR_CELLS):<{_BAR_CELLS}} {self.progress:4.0%}"


@dataclass(frozen=True)
class ModelEntry:
    """The fields of `/cluster/models` that are shown."""

    name: str
    model: str
    requested: bool
    stages: int | None
    state: str
    detail: str
    system_fingerprint: str | None
    workers: list[_Worker]
    replacement: "ModelEntry | None"

    @classmethod
    def read(cls, data: Json) -> "ModelEntry":
        return msgspec.convert(data, cls)

    @property
    def headline(self) -> str:
        if self.detail.startswith(self.state) or not self.detail:
            return f"{self.name}: {self.detail or self.state}"
        return f"{self.name}: {self.state}, {self.detail}"


def models_table(entries: Sequence[ModelEntry]) -> RenderableType:
    def row(entry: ModelEntry, name: str) -> list[str]:
        source = entry.model if entry.requested else "its workers' --model"
        busy = [f"{each.id} {each.state} {each.detail}" for each in entry.workers if each.progress is not None]
        detail = "; ".join(busy) or entry.detail
        return [name, source, entry.state, str(entry.stages or "-"), str(len(entry.workers)), detail]

    rows = []
    for entry in entries:
        rows += [row(entry, entry.name), *([row(entry.replacement, "  replacement")] if entry.replacement else [])]
    return table(("NAME", "FROM", "STATE", "STAGES", "WORKERS", "DETAIL"), rows)


@contextmanager
def showing_progress() -> Iterator[Callable[[ModelEntry], None]]:
    """On standard error, apart from the command's result."""
    if not sys.stderr.isatty():
        yield _Lines().show
        return
    unwind_on_signals()  # or the terminal would be left with no cursor
    with Live(console=console(sys.stderr), auto_refresh=False, transient=True) as live:
        yield lambda entry: live.update(_view(entry), refresh=True)


def _view(entry: ModelEntry) -> RenderableType:
    rows = [(worker.id, worker.state, worker.bar, worker.detail) for worker in entry.workers]
    workers = [table(("WORKER", "STATE", "PROGRESS", "DETAIL"), rows)] if rows else []
    return Group(Text(escape_line(entry.headline)), *workers)


class _Lines:
    def __init__(self) -> None:
        self._headline = ""
        self._shown: dict[str, tuple[_Worker, float]] = {}  # by id, with the time

    def show(self, entry: ModelEntry) -> None:
        if entry.headline != self._headline:
            note(entry.headline)
        self._headline, now = entry.headline, time.monotonic()
        for worker in entry.workers:
            last, at = self._shown.get(worker.id, (None, -math.inf))
            is_news = last is None or last.state != worker.state or (last.progress is None) != (worker.progress is None)
            if is_news or (worker != last and now >= at + _LINE_SECONDS):
                share = "" if worker.progress is None else f" ({worker.progress:.0%})"
                note(f"  {worker.id}: {', '.join(filter(None, [worker.state, worker.detail]))}{share}")
                self._shown[worker.id] = worker, now
