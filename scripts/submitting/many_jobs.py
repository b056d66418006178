"""`towline submit --file`: a job for each row, with the answers written in the rows' order."""

import hashlib
import json
import sys
import time
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass, replace
from pathlib import Path
from typing import BinaryIO

import typer

from ...client import Failure, Job, Result, Unavailable
from ...client.progress import ProgressBar
from ...client.records import ONLY_REASONING, Json, identifies_weights
from ...client.request import Submission, asks_for_token_data, for_chat
from ...client.routes import Routes
from ...client.window import Window
from ..console import INTERRUPTED, CommandError, note
from .journal import Journal, open_journal
from .read_prompts import PromptFile, Row
from .write_answers import choose_format

_MAX_PASSES = 3
_FAILURES_SHOWN = 20
_LOG_SECONDS = 10


@dataclass(frozen=True)
class _Task:
    row: Row
    request: Json
    key: str


class ManyJobs:
    def __init__(
        self, routes: Routes, prompts: PromptFile, options: Json, chat: bool, output: Path | None, as_json: bool
    ) -> None:
        self._routes = routes
        self._output = output
        self._tasks = list(_tasks(prompts, options, chat))
        whole_replies = as_json or any(_asks_for_more_than_text(task.request) for task in self._tasks)
        with_tools = any(task.request.get("tools") for task in self._tasks)
        self._format = choose_format(output, prompts, whole_replies, with_tools)
        # A bar would garble answers that go to the same screen.
        self._with_bar = sys.stderr.isatty() and not (output is None and sys.stdout.isatty())
        self._start_pass()

    def _start_pass(self) -> None:
        self._progress = _Progress(len(self._tasks), self._with_bar)
        self._window = Window(self._routes, on_wait=self._progress.wait, on_full=self._progress.queue_full)

    def run(self, overwrite: bool) -> None:
        self._routes.check_reachable()  # before any file is touched
        if self._output is None:
            self._run_to_stdout()
        else:
            self._run_to_file(self._output, overwrite)
        progress, where = self._progress, f" in {self._output}" if self._output else ""
        summary = f"{progress.num_rows - progress.num_failed} of {progress.num_rows} rows are answered{where}."
        if progress.num_failed:
            remedy = " The same command tries only those again." if self._output else ""
            raise CommandError(f"{summary} {progress.num_failed} failed.{remedy}")
        note(summary)

    def _run_to_stdout(self) -> None:
        try:
            self._answer(sys.stdout.buffer, None)
        except KeyboardInterrupt:
            note("Stopped, and cancelling the jobs that are left. With --output, a run can be taken up again.")
            raise typer.Exit(INTERRUPTED) from None
        finally:
            self._window.abandon()  # without a journal, no rerun could find the jobs

    def _run_to_file(self, output: Path, overwrite: bool) -> None:
        resume = "Run the same command to go on."
        try:
            with open_journal(output, overwrite) as journal:
                self._resume(journal, output)
                self._fill(journal, output)
        except KeyboardInterrupt:
            position = f"{self._progress.num_done} of {self._progress.num_rows} rows"
            note(f"Stopped at {position}. Submitted jobs keep running. {resume}")
            raise typer.Exit(INTERRUPTED) from None
        except Unavailable as error:
            raise CommandError(f"{error} Nothing is lost. {resume}") from error
        except OSError as error:
            raise CommandError(f"Cannot write {output}: {error.strerror}. Once that is mended: {resume}") from error

    def _resume(self, journal: Journal, output: Path) -> None:
        sendable = [task for task in self._tasks if not task.row.problem]
        if (model := self._only_model()) and any("model" not in task.request for task in sendable):
            if journal.default_model not in (None, model):
                note(f"The earlier answers came from {journal.default_model}, and the model is now {model}.")
                journal.forget()
            journal.set_default_model(model)
        num_discarded, _ = self._check_weights(journal)
        if kept := sum(journal.has(task.key) for task in sendable):
            note(f"{kept} of {len(self._tasks)} rows were answered before.")
        elif not num_discarded and output.exists() and output.stat().st_size:
            note(f"Nothing in {output} answers these prompts with these options, so it is written anew.")

    def _fill(self, journal: Journal, output: Path) -> None:
        """Repeats if any answer came from old weights, after a change mid-run or from an earlier run's job."""
        for _ in range(_MAX_PASSES):
            with journal.start_output() as file:
                self._answer(file, journal)
            num_discarded, num_unverified = self._check_weights(journal)
            if not num_discarded:
                if num_unverified:
                    note(
                        f"{num_unverified} of the answers were kept without a check of their weights: an earlier "
                        "release made them, or no worker serves their model now. Run this again once one does, or to "
                        f"redo them all, delete {output}."
                    )
                return
            self._start_pass()
        raise CommandError(f"The weights keep changing, and {output} mixes their answers. Run the same command again.")

    def _check_weights(self, journal: Journal) -> tuple[int, int]:
        """Discards answers from weights no longer served. Returns their number, and that of unverifiable answers."""
        served, fingerprints, default = self._routes.served(), self._routes.fingerprints(), self._only_model()
        stale: list[str] = []
        num_unverified = 0
        for task in self._tasks:
            if (answer := journal.answer(task.key)) and answer.reply:
                model = task.request.get("model") or default or answer.reply["model"]
                if model not in fingerprints or not identifies_weights(answer.system_fingerprint):
                    num_unverified += 1
                elif answer.system_fingerprint != fingerprints[model]:
                    stale.append(task.key)
                elif model not in served:
                    num_unverified += 1
        if stale:
            note(f"{len(stale)} of the answers came from other weights than are served now, so those rows are redone.")
            journal.discard(stale)
        return len(stale), num_unverified

    def _only_model(self) -> str | None:
        served = self._routes.served()
        return served.pop() if len(served) == 1 else None

    def _answer(self, file: BinaryIO, journal: Journal | None) -> None:
        def write(data: bytes) -> None:
            if journal is not None:
                journal.will_write(data)
            file.write(data)
            file.flush()

        fingerprints: dict[str, str | None] = {}  # of the last answer, by model
        failures: dict[str, Result] = {}  # which the journal does not keep
        write(heading := self._format.heading())
        with self._progress:
            results = self._window.run(_start(task, journal) for task in self._tasks)
            for number, (task, result) in enumerate(zip(self._tasks, map(self._usable, results), strict=True)):
                if journal is not None:
                    if result.reply and "model" not in task.request and journal.default_model is None:
                        journal.set_default_model(result.reply["model"])  # no worker had joined at the start
                    journal.record(task.key, result)
                elif result.reply:  # what went to stdout cannot be taken back
                    model, fingerprint = result.reply["model"], result.system_fingerprint
                    if fingerprints.setdefault(model, fingerprint) != fingerprint:
                        note(f"Line {task.row.line} was answered by other weights of {model} than the row before.")
                        fingerprints[model] = fingerprint
                named = _with_line_number(task.row, result)
                if named.error is not None:
                    failures[task.key] = named
                entry = self._format.entry(task.row, named)
                if journal is not None and self._format.heading() != heading:  # the first reasoning, or the first call
                    journal.rewind_output(file)
                    write(heading := self._format.heading())
                    for earlier in self._tasks[:number]:
                        write(self._format.entry(earlier.row, journal.answer(earlier.key) or failures[earlier.key]))
                write(entry)
                self._progress.count(named)

    def _usable(self, result: Result) -> Result:
        """Where reasoning is not written, a reply that has nothing else would pass for an empty answer."""
        if self._format.holds_reasoning or result.error or not result.choices[0].only_reasoning:
            return result
        message = f"{ONLY_REASONING} `towline status {result.job_id}` shows the reasoning."
        return Result(job_id=result.job_id, error=Failure(message, "only_reasoning"))


def _tasks(prompts: PromptFile, options: Json, chat: bool) -> Iterator[_Task]:
    seen: Counter[str] = Counter()
    for row in prompts.rows:
        request = options | row.request
        if chat and isinstance(request.get("prompt"), str) and not row.batch_line:
            request["messages"] = [{"role": "user", "content": request.pop("prompt")}]
        if "messages" in request:
            request = for_chat(request)
        # Keyed by content, so that rows may be added or moved. The counter keeps equal rows' samples independent.
        digest = hashlib.sha256(json.dumps(request).encode()).hexdigest()[:32]
        seen[digest] += 1
        yield _Task(row, request, f"{digest}-{seen[digest]}")


def _start(task: _Task, journal: Journal | None) -> Submission | Result:
    if task.row.problem:
        return Result(error=Failure(task.row.problem, "invalid_row"))
    if journal is None:
        return Submission.of(task.request)
    return journal.answer(task.key) or Submission.of(task.request, journal.idempotency_key(task.key))


def _with_line_number(row: Row, result: Result) -> Result:
    if result.error is None or row.line is None:
        return result
    return replace(result, error=replace(result.error, message=f"Line {row.line}: {result.error.message}"))


def _asks_for_more_than_text(request: Json) -> bool:
    prompt = request.get("prompt")
    several_prompts = isinstance(prompt, list) and len(prompt) > 1 and not isinstance(prompt[0], int)
    return several_prompts or request.get("n", 1) != 1 or asks_for_token_data(request)


class _Progress(ProgressBar):
    """A progress bar that also prints failures to stderr. If the bar is hidden, it logs a line at intervals."""

    def __init__(self, num_rows: int, shown: bool) -> None:
        super().__init__(num_rows, shown, transient=True)
        self.num_rows = num_rows
        self.num_done = 0
        self._waiting_for: str | None = None
        self._reported_full = False
        self._logged = time.monotonic()

    def count(self, result: Result) -> None:
        super().count(result)
        self.num_done += 1
        if result.error is not None:
            if self.num_failed <= _FAILURES_SHOWN:
                note(result.error.message)
            elif self.num_failed == _FAILURES_SHOWN + 1:
                note("More rows have failed, and are not listed here.")
        if not self.shown and time.monotonic() - self._logged >= _LOG_SECONDS:
            self._logged = time.monotonic()
            note(f"{self.num_done} of {self.num_rows} rows are done.")

    def queue_full(self) -> None:
        super().queue_full()
        if not self.shown and not self._reported_full:
            self._reported_full = True
            note("The coordinator's queue is full. Rows go in as it makes room.")

    def wait(self, job: Job) -> None:
        super().wait(job)
        if not self.shown and job.waiting_for not in (None, self._waiting_for):
            self._waiting_for = job.waiting_for
            note(f"The next row is waiting for {job.waiting_for}.")
