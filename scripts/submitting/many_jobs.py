"""`towline submit --file`: a job for each row, with the answers written in the rows' order."""

import hashlib
import json
import sys
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass, replace
from pathlib import Path
from typing import BinaryIO

import typer

from ...client import Failure, Result, Unavailable
from ...client.records import Json, names_weights
from ...client.request import Submission, for_chat
from ...client.routes import Routes
from ...client.window import Window
from ..console import INTERRUPTED, CommandError
from ..display.plain import note
from .journal import Journal, open_journal
from .rows import Row, Sheet
from .tally import Tally
from .write_answers import choose_format

_MOST_PASSES = 3


@dataclass(frozen=True)
class _Task:
    row: Row
    request: Json
    key: str


class ManyJobs:
    def __init__(
        self, routes: Routes, sheet: Sheet, options: Json, chat: bool, output: Path | None, as_json: bool
    ) -> None:
        self._routes = routes
        self._output = output
        self._tasks = list(_tasks(sheet, options, chat))
        whole_replies = as_json or any(_asks_for_more_than_text(task.request) for task in self._tasks)
        self._format = choose_format(output, sheet, whole_replies)
        # A bar would garble answers that go to the same screen.
        self._with_bar = sys.stderr.isatty() and not (output is None and sys.stdout.isatty())
        self._start_pass()

    def _start_pass(self) -> None:
        self._tally = Tally(len(self._tasks), self._with_bar)
        self._window = Window(self._routes, on_wait=self._tally.wait, on_full=self._tally.queue_full)

    def run(self, overwrite: bool) -> None:
        self._routes.greet()  # before any file is touched
        if self._output is None:
            self._run_to_stdout()
        else:
            self._run_to_file(self._output, overwrite)
        tally, place = self._tally, f" in {self._output}" if self._output else ""
        summary = f"{tally.total - tally.failed} of {tally.total} rows are answered{place}."
        if tally.failed:
            remedy = " The same command tries only those again." if self._output else ""
            raise CommandError(f"{summary} {tally.failed} failed.{remedy}")
        note(summary)

    def _run_to_stdout(self) -> None:
        try:
            self._answer(sys.stdout.buffer, None)
        except KeyboardInterrupt:
            note("Stopped, and cancelling the jobs that are left. With --output, a run can be taken up again.")
            raise typer.Exit(INTERRUPTED) from None
        finally:
            self._window.abandon()  # nothing could ever find them again

    def _run_to_file(self, output: Path, overwrite: bool) -> None:
        resume = "Run the same command to go on."
        try:
            with open_journal(output, overwrite) as journal:
                self._take_up(journal, output)
                self._fill(journal, output)
        except KeyboardInterrupt:
            note(f"Stopped at {self._tally.done} of {self._tally.total} rows. Submitted jobs keep running. {resume}")
            raise typer.Exit(INTERRUPTED) from None
        except Unavailable as error:
            raise CommandError(f"{error} Nothing is lost. {resume}") from error
        except OSError as error:
            raise CommandError(f"Cannot write {output}: {error.strerror}. Once that is mended: {resume}") from error

    def _take_up(self, journal: Journal, output: Path) -> None:
        sendable = [task for task in self._tasks if not task.row.problem]
        if (model := self._only_model()) and any("model" not in task.request for task in sendable):
            if journal.default_model not in (None, model):
                note(f"The earlier answers came from {journal.default_model}, and the model is now {model}.")
                journal.forget()
            journal.set_default_model(model)
        discarded, _ = self._check_weights(journal)
        if kept := sum(journal.has(task.key) for task in sendable):
            note(f"{kept} of {len(self._tasks)} rows were answered before.")
        elif not discarded and output.exists() and output.stat().st_size:
            note(f"Nothing in {output} answers these prompts with these options, so it is written anew.")

    def _fill(self, journal: Journal, output: Path) -> None:
        """Writes it again if the weights changed under it, or an earlier run's jobs brought answers of the old ones."""
        for _ in range(_MOST_PASSES):
            with journal.start_output() as file:
                self._answer(file, journal)
            discarded, unproven = self._check_weights(journal)
            if not discarded:
                if unproven:
                    note(
                        f"{unproven} of the answers were kept without a check of their weights: an earlier release "
                        "made them, or no worker serves their model now. Run this again once one does, or to redo "
                        f"them all, delete {output}."
                    )
                return
            self._start_pass()
        raise CommandError(f"The weights keep changing, and {output} mixes their answers. Run the same command again.")

    def _check_weights(self, journal: Journal) -> tuple[int, int]:
        """Discards the answers of other weights than are served now. Counts them, and those it cannot judge."""
        served, fingerprints, default = self._routes.served(), self._routes.fingerprints(), self._only_model()
        stale: list[str] = []
        unproven = 0
        for task in self._tasks:
            if (answer := journal.answer(task.key)) and answer.reply:
                model = task.request.get("model") or default or answer.reply["model"]
                if model not in fingerprints or not names_weights(answer.system_fingerprint):
                    unproven += 1
                elif answer.system_fingerprint != fingerprints[model]:
                    stale.append(task.key)
                elif model not in served:
                    unproven += 1
        if stale:
            note(f"{len(stale)} of the answers came from other weights than are served now, so those rows are redone.")
            journal.discard(stale)
        return len(stale), unproven

    def _only_model(self) -> str | None:
        served = {worker["model"] for worker in self._routes.cluster()["workers"]}
        return served.pop() if len(served) == 1 else None

    def _answer(self, file: BinaryIO, journal: Journal | None) -> None:
        def write(data: bytes) -> None:
            if journal is not None:
                journal.will_write(data)
            file.write(data)
            file.flush()

        fingerprints: dict[str, str | None] = {}  # of the last answer, by model
        write(self._format.heading())
        with self._tally:
            results = self._window.run(_start(task, journal) for task in self._tasks)
            for task, result in zip(self._tasks, results, strict=True):
                if journal is not None:
                    if result.reply and "model" not in task.request and journal.default_model is None:
                        journal.set_default_model(result.reply["model"])  # no worker was there to say at the start
                    journal.record(task.key, result)
                elif result.reply:  # what went to stdout cannot be taken back
                    model, fingerprint = result.reply["model"], result.system_fingerprint
                    if fingerprints.setdefault(model, fingerprint) != fingerprint:
                        note(f"Line {task.row.line} was answered by other weights of {model} than the row before.")
                        fingerprints[model] = fingerprint
                named = _name_line(task.row, result)
                write(self._format.entry(task.row, named))
                self._tally.count(named)


def _tasks(sheet: Sheet, options: Json, chat: bool) -> Iterator[_Task]:
    seen: Counter[str] = Counter()
    for row in sheet.rows:
        request = options | row.request
        if chat and isinstance(request.get("prompt"), str) and not row.batch_line:
            request["messages"] = [{"role": "user", "content": request.pop("prompt")}]
        if "messages" in request:
            request = for_chat(request)
        # By content and not by line, so that rows may be added or moved. Equal rows are still sampled apart.
        digest = hashlib.sha256(json.dumps(request).encode()).hexdigest()[:32]
        seen[digest] += 1
        yield _Task(row, request, f"{digest}-{seen[digest]}")


def _start(task: _Task, journal: Journal | None) -> Submission | Result:
    if task.row.problem:
        return Result(error=Failure(task.row.problem, "invalid_row"))
    if journal is None:
        return Submission.of(task.request)
    return journal.answer(task.key) or Submission.of(task.request, journal.idempotency_key(task.key))


def _name_line(row: Row, result: Result) -> Result:
    if result.error is None or row.line is None:
        return result
    return replace(result, error=replace(result.error, message=f"Line {row.line}: {result.error.message}"))


def _asks_for_more_than_text(request: Json) -> bool:
    prompt, logprobs = request.get("prompt"), request.get("logprobs", False)
    several_prompts = isinstance(prompt, list) and len(prompt) > 1 and not isinstance(prompt[0], int)
    return several_prompts or request.get("n", 1) != 1 or logprobs is not False
