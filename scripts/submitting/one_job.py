"""`towline submit PROMPT`: one job, from submitting it to printing its answer."""

import json
import sys
from pathlib import Path
from typing import IO

import typer

from ...client import Result, TowlineError
from ...client.records import ONLY_REASONING, Json, read_job
from ...client.request import Submission
from ...client.routes import Backoff, Routes
from ..console import INTERRUPTED, CommandError, escape_line, escape_text, note

_POLL_SECONDS = 1.0


def start_one(routes: Routes, request: Json, as_json: bool) -> None:
    id = routes.submit(Submission.of(request))
    print(json.dumps({"id": id}) if as_json else id)


def answer_one(routes: Routes, request: Json, as_json: bool, output: Path | None, overwrite: bool) -> None:
    if output is not None and output.is_file() and output.stat().st_size and not overwrite:
        raise CommandError(f"{output} already exists. Choose another --output, or pass --overwrite.")
    result = _wait(routes, routes.submit(Submission.of(request)))
    if result.error is not None:
        raise CommandError(escape_line(f"{result.job_id} has no answer: {result.error.message}"))
    if result.reasoning and not as_json:
        typer.secho(f"Thinking: {escape_text(result.reasoning)}\n", dim=True, err=True)
    if output is None:
        _print(result, as_json, sys.stdout)
    else:
        try:
            with output.open("w", encoding="utf-8") as file:
                _print(result, as_json, file)
        except OSError as error:
            remedy = f"`towline status {result.job_id}` shows the answer"
            raise CommandError(f"Cannot write {output}: {error.strerror}. {remedy}.") from error
    if result.choices[0].only_reasoning:
        note(ONLY_REASONING)
    elif result.choices[0].finish_reason == "length" and "max_tokens" not in request and sys.stderr.isatty():
        note("The answer was cut short. --max-tokens sets its length.")


def _wait(routes: Routes, id: str) -> Result:
    reported = None
    try:
        while (job := read_job(routes.job(id, _POLL_SECONDS))).result is None:
            if job.waiting_for not in (None, reported):
                note(f"{id} is waiting for {job.waiting_for}. Ctrl-C cancels it.")
            reported = job.waiting_for
    except KeyboardInterrupt:
        try:
            note(f"{id} is {routes.cancel(id, Backoff(0))['status']}.")
        except TowlineError as error:
            note(f"{error} To cancel the job later: towline cancel {id}")
        raise typer.Exit(INTERRUPTED) from None
    except TowlineError as error:
        raise CommandError(f"{error} To look for the job later: towline status {id}") from error
    return job.result


def _print(result: Result, as_json: bool, file: IO[str]) -> None:
    if as_json:
        print(json.dumps(result.reply, indent=2), file=file)
        return
    lines = [result.text] if result.text or not result.tool_calls else []
    text = "\n".join([*lines, *(f"Call: {call}" for call in result.tool_calls)])
    # A pipe or a file gets exactly what the model wrote.
    print(escape_text(text) if file.isatty() else text, file=file)
    if result.choices[0].tokens:
        from ..display.tables import show, token_table

        print(file=file)
        show(token_table(result.choices[0]), file)
