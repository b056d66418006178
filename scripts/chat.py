"""`towline chat`: a conversation with a job for each message, read from a keyboard or a pipe."""

import io
import sys
from collections.abc import Generator, Mapping
from contextlib import closing, suppress
from dataclasses import dataclass

import typer

from ..client import Failure, JobFailed, Refused, TowlineError
from ..client.records import read_choices, read_job
from ..client.request import Submission, make_request
from ..client.routes import Routes, follow
from .console import INTERRUPTED, CommandError, escape_text, note, unwind_on_signals

_NEW = "/new"
_PROMPT = ">>> "


class _ContextFull(CommandError):
    """The conversation has no room for the message."""


@dataclass(frozen=True)
class _Notice:
    """A message for the user that is not part of the reply."""

    text: str


_RESET = _Notice("That reply was lost with a worker. It starts again:")


def choose_model(routes: Routes, name: str | None) -> str:
    """Fails before the first message if there is no model with a chat template."""
    try:
        tokenizer = routes.tokenizer_info(name)
    except Refused as error:
        raise CommandError(f"{error} Choose one with --model." if error.status == 400 else str(error)) from error
    # Fix the name now, so that a model which joins later does not make requests ambiguous.
    name = name or str(routes.models()[0]["id"])
    if tokenizer["chat_template"] is None:
        raise CommandError(f"{name} has no chat template. Give it a text to go on from, with `towline submit`.")
    return name


class Conversation:
    def __init__(self, routes: Routes, model: str, system: str | None, options: Mapping[str, object]) -> None:
        self.model = model
        self._routes = routes
        self._options = {**options, "model": model}
        self._system = [{"role": "system", "content": system}] if system else []
        self._turns: list[dict[str, str]] = []

    def forget(self) -> None:
        self._turns = []

    def answer(self, message: str) -> Generator[str | _Notice, None, None]:
        """Streams the reply. Closing the generator cancels the job. An unanswered message is left out of history."""
        asked, pieces = {"role": "user", "content": message}, []
        try:
            with closing(self._run([*self._system, *self._turns, asked])) as reply:
                for piece in reply:
                    if isinstance(piece, str):
                        pieces.append(piece)
                    elif piece is _RESET:
                        pieces.clear()
                    yield piece
        except (Refused, JobFailed) as error:
            failure = error.error if isinstance(error, JobFailed) else Failure(str(error), error.code)
            if failure.code != "context_length_exceeded":
                raise
            raise _ContextFull(f"The context is full. {failure.message.partition(' Shorten')[0]}") from error
        finally:
            if pieces:
                self._turns += [asked, {"role": "assistant", "content": "".join(pieces)}]

    def _run(self, messages: list[dict[str, str]]) -> Generator[str | _Notice, None, None]:
        routes, submission = self._routes, Submission.of(make_request(messages, self._options))
        id, ended = None, False
        try:
            id = routes.submit(submission)
            with closing(follow(routes, id)) as events:
                for event in events:
                    if event.name == "tokens":
                        yield from (choice.text for choice in read_choices(event.data))
                    elif event.name == "reset":
                        yield _RESET
                    elif event.name == "end":
                        ended, result = True, read_job(event.data).result
                        assert result is not None
                        if result.choices[0].finish_reason == "length":  # `choices` raises if the job failed
                            limit = "--max-tokens" if self._options.get("max_tokens") else "the end of the context"
                            yield _Notice(f"The reply was cut short by {limit}.")
                    elif event.data["status"] == "submitted":  # also when its pipeline has broken
                        cause = read_job(routes.job(id)).waiting_for
                        if cause not in (None, "its turn"):
                            yield _Notice(f"Waiting for {cause}. Ctrl-C stops waiting.")
        finally:
            if not ended:
                with suppress(TowlineError):
                    routes.try_cancel(id or submission)


def run_chat(conversation: Conversation) -> None:
    if sys.stdin is None:
        raise CommandError("Standard input is closed. Type the messages at a terminal, or pipe them in.")
    unwind_on_signals()  # so that the job under way is cancelled
    if sys.stdin.isatty():
        _run_interactive(conversation)
    else:
        _run_piped(conversation)


def report_outage(error: TowlineError) -> None:
    if sys.stderr.isatty():  # a reply may be in the middle of a line
        print(file=sys.stderr)
    note(f"{error} Trying again.")


def _run_interactive(conversation: Conversation) -> None:
    with suppress(ImportError):
        import readline  # noqa: F401  # gives `input` editing and history
    note(f"Talking to {conversation.model}.")
    note(f"Ctrl-C stops a reply, {_NEW} starts afresh, and Ctrl-D leaves.")
    while (line := _read_line()) is not None:
        try:
            _handle_line(conversation, line)
        except KeyboardInterrupt:
            note("Stopped.")
        except _ContextFull as error:
            note(f"{error} Send a shorter message, or {_NEW} to start afresh.")
        except TowlineError as error:
            note(f"Error: {error}")


def _read_line() -> str | None:
    """None at the end of input."""
    print(file=sys.stderr)
    try:
        if sys.stdout.isatty():
            return input(_PROMPT)
        print(_PROMPT, end="", file=sys.stderr, flush=True)  # `input` would put it among the replies
        return input()
    except KeyboardInterrupt:
        note("  (Ctrl-D leaves)")
        return ""
    except UnicodeDecodeError as error:
        note(f"That line is not {error.encoding}. Type it again.")
        return ""
    except EOFError:
        print(file=sys.stderr)
        return None


def _run_piped(conversation: Conversation) -> None:
    try:
        for line in io.TextIOWrapper(sys.stdin.buffer, encoding="utf-8-sig"):
            _handle_line(conversation, line.removesuffix("\n"))
    except UnicodeDecodeError:
        raise CommandError("The input is not UTF-8. Save it as UTF-8, with one message on each line.") from None
    except _ContextFull as error:
        raise CommandError(f"{error} Shorten the messages, or start afresh with a line that says {_NEW}.") from error
    except KeyboardInterrupt:
        raise typer.Exit(INTERRUPTED) from None


def _handle_line(conversation: Conversation, line: str) -> None:
    if line.strip() == _NEW:
        conversation.forget()
    elif line.strip():
        _print_reply(conversation, line)


def _print_reply(conversation: Conversation, message: str) -> None:
    """Control characters are escaped even in a pipe, which may well end at a terminal."""
    begun = False  # whether a newline is still owed
    try:
        with closing(conversation.answer(message)) as reply:
            for piece in reply:
                if not isinstance(piece, _Notice):
                    begun = True
                    print(escape_text(piece), end="", flush=True)
                    continue
                if begun and sys.stdout.isatty():
                    begun = False
                    print(flush=True)
                note(piece.text)
    finally:
        if begun:
            print(flush=True)
