"""A progress bar for many jobs, on stderr or in a notebook. Imported lazily, since rich is slow to import."""

from typing import Self

from rich.console import Console
from rich.progress import BarColumn, MofNCompleteColumn, Progress, TextColumn, TimeRemainingColumn
from rich.table import Column

from .records import Job, Result


class ProgressBar:
    """With `shown` None, it shows only where it can be redrawn. A `transient` one is wiped at its end."""

    def __init__(self, total: int, shown: bool | None, transient: bool = False) -> None:
        console = Console(stderr=True, markup=False, emoji=False, highlight=False)
        self.shown = (console.is_terminal or console.is_jupyter) if shown is None else shown
        self.num_failed = 0
        self._progress = Progress(
            BarColumn(),
            MofNCompleteColumn(),
            TimeRemainingColumn(elapsed_when_finished=True),
            TextColumn("{task.description}", markup=False, table_column=Column(no_wrap=True)),
            console=console,
            refresh_per_second=4,
            transient=transient,
            redirect_stdout=False,
        )
        self._task = self._progress.add_task("", total=total)

    def __enter__(self) -> Self:
        if self.shown:
            self._progress.start()
        return self

    def __exit__(self, *_: object) -> None:
        if self.shown:
            self._progress.stop()

    def count(self, result: Result) -> None:
        self.num_failed += result.error is not None
        self._progress.advance(self._task)
        self._describe(None)

    def wait(self, job: Job) -> None:
        self._describe(job.waiting_for)

    def queue_full(self) -> None:
        self._describe("room in the queue")

    def _describe(self, waiting_for: str | None) -> None:
        notes = [f"{self.num_failed} failed"] if self.num_failed else []
        notes += ["waiting for " + "".join(filter(str.isprintable, waiting_for))] if waiting_for else []
        self._progress.update(self._task, description=", ".join(notes))
