"""`towline chat`: a conversation with a job for each message, read from a keyboard or a pipe."""

import io
import sys
from collections.abc import Generator, Mapping
from contextlib import closing, suppress
from dataclasses import dataclass
from typing import Any

import typer

from ..client import Choice, Failure, JobFailed, Refused, ToolCall, TowlineError
from ..client.records import Json, assistant_message, read_choices, read_job
from ..client.request import Submission, make_request
from ..client.routes import Routes, follow
from .console import INTERRUPTED, CommandError, escape_line, escape_text, note, unwind_on_signals
from .flags.chat import switched_effort

_NEW = "/new"
_THINK = "/think"
_PROMPT = ">>> "


class _ContextFull(CommandError):
    """The conversation has no room for the message."""


@dataclass(frozen=True)
class _Notice:
    """A message for the user that is not part of the reply."""

    text: str


_RESET = _Notice("That reply was lost with a worker. It starts again:")


def choose_model(routes: Routes, name: str | None) -> Json:
    """Its entry in the list of models. Fails before the first message if there is none with a chat template."""
    try:
        tokenizer = routes.tokenizer_info(name)
    except Refused as error:
        raise CommandError(f"{error} Choose one with --model." if error.status == 400 else str(error)) from error
    # Fix the name now, so that a model which joins later does not make requests ambiguous.
    model = next(model for model in routes.models() if name in (None, model["id"]))
    if tokenizer["chat_template"] is None:
        raise CommandError(f"{model['id']} has no chat template. Give it a text to go on from, with `towline submit`.")
    return model


class Conversation:
    def __init__(
        self, routes: Routes, model: str, system: str | None, options: Mapping[str, Any], thinking: bool | None = None
    ) -> None:
        self.model = model
        self.thinking = thinking  # None leaves it to the template
        self._routes = routes
        self._options = {**options, "model": model}
        self._system = [{"role": "system", "content": system}] if system else []
        self.forget()

    def forget(self) -> None:
        self._turns: list[Json] = []
        self._calls: list[ToolCall] = []  # of the last reply
        self._results: list[Json] = []  # for the first so many of them

    @property
    def open_call(self) -> ToolCall | None:
        """The call whose result is to come next."""
        return self._calls[len(self._results)] if self._calls else None

    def answer(self, line: str) -> Generator[Choice | _Notice, None, None]:
        """Takes a message or the open call's result, and streams the reply once no call is open.

        Closing the generator cancels the job. What gets no reply is left out of history.
        """
        if (call := self.open_call) is None:
            asked = [{"role": "user", "content": line}]
        else:
            self._results.append(call.result(line))
            if len(self._results) < len(self._calls):
                return
            asked, self._results = self._results, []
        pieces: list[Choice] = []
        try:
            with closing(self._run([*self._system, *self._turns, *asked])) as reply:
                for piece in reply:
                    if isinstance(piece, Choice):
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
            if any(piece.text or piece.reasoning or piece.tool_calls or piece.finish_reason for piece in pieces):
                self._turns += [*asked, assistant_message(pieces)]
                self._calls = [call for piece in pieces for call in piece.tool_calls]

    def _run(self, messages: list[Json]) -> Generator[Choice | _Notice, None, None]:
        effort = switched_effort(self.thinking, self._options.get("reasoning_effort"))
        request = make_request(messages, self._options | {"reasoning_effort": effort})
        routes, submission = self._routes, Submission.of(request)
        id, ended = None, False
        try:
            id = routes.submit(submission)
            with closing(follow(routes, id)) as events:
                for event in events:
                    if event.name == "tokens":
                        yield from read_choices(event.data)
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
    note(f"Ctrl-C stops a reply, {_NEW} starts afresh, {_THINK} on|off switches reasoning, and Ctrl-D leaves.")
    while (line := _read_line(conversation.open_call)) is not None:
        try:
            _handle_line(conversation, line)
        except KeyboardInterrupt:
            note("Stopped.")
        except _ContextFull as error:
            note(f"{error} Send a shorter message, or {_NEW} to start afresh.")
        except TowlineError as error:
            note(f"Error: {error}")


def _read_line(call: ToolCall | None) -> str | None:
    """None at the end of input."""
    while True:
        print(file=sys.stderr)
        if call is not None:
            note(f"Type the result of {call}")
        try:
            if sys.stdout.isatty():
                return input(_PROMPT)
            print(_PROMPT, end="", file=sys.stderr, flush=True)  # `input` would put it among the replies
            return input()
        except KeyboardInterrupt:
            note("  (Ctrl-D leaves)")
        except UnicodeDecodeError as error:
            note(f"That line is not {error.encoding}. Type it again.")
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
    elif line.split() in ([_THINK, "on"], [_THINK, "off"]):
        conversation.thinking = line.split()[1] == "on"
        note(f"Thinking is {line.split()[1]}, if the model's template has that switch.")
    elif line.strip() or conversation.open_call:  # a tool may give nothing
        _print_reply(conversation, line)


def _print_reply(conversation: Conversation, line: str) -> None:
    with closing(_ReplyPrinter()) as printer, closing(conversation.answer(line)) as reply:
        for piece in reply:
            if isinstance(piece, _Notice):
                printer.notice(piece.text)
            else:
                printer.write(piece)


class _ReplyPrinter:
    """Answers and calls go to stdout, and reasoning to stderr.

    Control characters are escaped even in a pipe, which may well end at a terminal.
    """

    def __init__(self) -> None:
        self._thinking = False
        self._answering = False  # whether stdout is owed a newline
        self._printed = False

    def write(self, piece: Choice) -> None:
        if piece.reasoning:
            self._think(piece.reasoning)
        if piece.text or piece.tool_calls:
            self._end_thinking()
            self._printed = True
        if piece.text:
            self._answering = True
            print(escape_text(piece.text), end="", flush=True)
        for call in piece.tool_calls:
            self._end_answer()
            print(escape_line(f"Call: {call}"), flush=True)
        if piece.finish_reason and not self._printed and not sys.stdout.isatty():
            self._answering = True  # a pipe gets a line even for an empty answer

    def notice(self, text: str) -> None:
        self._end_thinking()
        if sys.stdout.isatty():
            self._end_answer()
        note(text)

    def close(self) -> None:
        self._end_thinking()
        self._end_answer()

    def _think(self, reasoning: str) -> None:
        if not self._thinking:
            if sys.stdout.isatty():
                self._end_answer()
            self._thinking, reasoning = True, f"Thinking: {reasoning}"
        # Without colour, only the margin tells reasoning from the answer.
        shown = escape_text(reasoning).replace("\n", "\n  ")
        typer.secho(shown, dim=True, nl=False, err=True)

    def _end_thinking(self) -> None:
        if self._thinking:
            self._thinking = False
            print("\n", file=sys.stderr, flush=True)

    def _end_answer(self) -> None:
        if self._answering:
            self._answering = False
            print(flush=True)
